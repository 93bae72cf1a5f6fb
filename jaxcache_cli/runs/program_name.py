"""What a run's program is called: the command, and its script or module. Any other word may be a secret."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Sequence

_SHELL = re.compile(r"(?:a|ba|c|da|fi|k|mk|pw|s|tc|z)?sh|su")
_CODE_OPTION = re.compile(r"-[A-Za-z]*c.*", re.DOTALL)
_OPTIONS = re.compile(r"(?:-[A-Zabd-ln-z]*[WX] ?\S+ ?|-[A-Zabd-ln-z]+ ?)*")
"""Python's own, which come before the program."""
_PLAIN_WORD = re.compile(r"[\w./+~-]+")


def _file_name(word: str) -> str | None:
    """None for what may be a command string, a URL or a variable."""
    return os.path.basename(word) if _PLAIN_WORD.fullmatch(word) or os.path.isfile(word) else None


def program_name(arguments: Sequence[str]) -> str:
    command, is_in_python = (_file_name(arguments[0]) or "a command") if arguments else "python", False
    for place, (previous, argument) in enumerate(itertools.pairwise(arguments[:8])):
        is_in_python |= os.path.basename(previous).startswith("python")
        if _SHELL.fullmatch(os.path.basename(previous)) or (is_in_python and _CODE_OPTION.fullmatch(argument)):
            break
        if previous == "-m" and command.startswith("python") and _OPTIONS.fullmatch(" ".join(arguments[1:place])):
            return without_command_string(f"{command} -m {argument}")
        if argument.endswith(".py") and not argument.startswith("-") and (script := _file_name(argument)):
            return without_command_string(f"{command} {script}")
    return command


def without_command_string(name: str) -> str:
    """Earlier releases took any argument that ends in .py for a script, and any after a -m for a module."""
    command, _, rest = name.partition(" ")
    if rest.startswith("-m ") and command.startswith("python"):
        return name if re.fullmatch(r"[\w.-]+", rest[3:]) else command
    is_code = re.search(r"""[=;'"]""" if command.startswith("python") else r"""[=;'"\s]""", rest)
    is_suspect = "=" in command or (rest.endswith(".py") and (is_code or _SHELL.fullmatch(command)))
    return command.partition("=")[0] if is_suspect else name

"""What the program's source says about a line: the loop or the function around it."""

from __future__ import annotations

import ast
import functools
import linecache
import os
import warnings
from typing import NamedTuple

from ...debug import swallowing
from .work import CodeLine

_LOOPS = (ast.For, ast.AsyncFor, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


class EnclosingBlock(NamedTuple):
    """A loop or a function around a line."""

    function: str | None
    """None for a loop."""
    place: CodeLine


def lines_of(file: str, as_of: float) -> list[str]:
    """The lines of a Python file that has not changed since then, or of a cell of this very process. Else empty."""
    if not os.path.exists(file):
        return linecache.getlines(file) if file in linecache.cache else []
    with swallowing(OSError):
        if file.endswith(".py") and os.path.isfile(file) and os.path.getmtime(file) <= as_of:
            linecache.checkcache(file)
            return linecache.getlines(file)
    return []


@functools.lru_cache(maxsize=32)
def _blocks(text: str) -> list[tuple[int, int, str | None]] | None:
    """The first and last line of each loop and function, and a function's name. Inner ones follow outer ones."""
    with swallowing(SyntaxError, ValueError, RecursionError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [
            (
                min(each.lineno for each in [node, *getattr(node, "decorator_list", ())]),
                node.end_lineno or node.lineno,
                None if isinstance(node, _LOOPS) else getattr(node, "name", "<lambda>"),
            )
            for node in ast.walk(ast.parse(text))
            if isinstance(node, (*_LOOPS, *_FUNCTIONS))
        ]
    return None


def enclosing_blocks(place: CodeLine, as_of: float) -> list[EnclosingBlock] | None:
    """The loops and functions around a line, the innermost first. None if the source cannot be had."""
    if not (lines := lines_of(place.file, as_of)) or (blocks := _blocks("".join(lines))) is None:
        return None
    return [
        EnclosingBlock(name, place._replace(line=first))
        for first, last, name in blocks[::-1]
        if first <= place.line <= last
    ]

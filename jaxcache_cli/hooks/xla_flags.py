"""The flags of XLA's that name a file. A key holds at most the name, and a hit would neither write it nor read it."""

from __future__ import annotations

import functools
import hashlib
import os
import re
import sys
from typing import Any

from ..debug import log_swallowed
from ..encoding import digest, to_json

# With any of these and no --xla_dump_to, XLA dumps to standard output.
_HLO_DUMPS = (
    *("xla_dump_to", "xla_dump_hlo_as_text", "xla_dump_hlo_as_proto", "xla_dump_hlo_as_dot", "xla_dump_hlo_as_html"),
    *("xla_dump_hlo_as_url", "xla_dump_hlo_pass_re"),
)
_DEVICE_DUMP = re.compile(r"xla_\w+_dump\w*_to")
_INPUTS = frozenset(
    f"xla_gpu_{name}"
    for name in (
        *("load_autotune_results_from", "pgle_profile_file_or_directory_path", "target_config_filename"),
        *("algorithm_denylist_path", "gemm_autotuner_override_file", "ptx_file", "llvm_ir_file"),
        *("experimental_collective_perf_table_path", "experimental_matmul_perf_table_path"),
    )
)
_FLAG = re.compile(r"""(?<!\S)--?(xla_\w+)=(?:"([^"]*)"|'([^']*)'|(\S*))""")


@functools.lru_cache(maxsize=4)
def _parsed(*texts: str) -> dict[str, str]:
    return {name: "".join(values) for text in texts for name, *values in _FLAG.findall(text)}


def _in_variable(name: str) -> str:
    """XLA takes a value that is no flag for the path of a file of flags."""
    if (text := os.environ.get(name, "")).strip()[:1] not in ("", "-") and os.path.isfile(text):
        with open(text, encoding="utf-8", errors="replace") as file:
            return file.read()
    return text


def given(options: Any) -> dict[str, Any]:
    """What the user has set, wherever that was."""
    # On a TPU, absl parses the command line too.
    arguments = (word for word in sys.argv if word.startswith("--xla"))
    flags = _parsed(_in_variable("XLA_FLAGS"), _in_variable("LIBTPU_INIT_ARGS"), *arguments)
    return flags | dict(options.env_option_overrides) if options is not None else flags


def wants_dump(options: Any, module: str) -> bool:
    """Whether XLA was asked to write something while it compiles this module."""
    if options is None:
        return False
    flags, debug = given(options), options.executable_build_options.debug_options
    if any(value and _DEVICE_DUMP.fullmatch(name) for name, value in flags.items()):
        return True

    def option(name: str) -> Any:
        value = flags.get(name, getattr(debug, name, None))
        return None if str(value).lower() in ("false", "0") else value

    if not (pattern := option("xla_dump_hlo_module_re")):
        return any(map(option, _HLO_DUMPS))
    try:
        return re.search(pattern, module) is not None
    except re.error as error:
        log_swallowed(error)
        return True  # XLA has another dialect, and a needless compilation is the lesser harm.


@functools.lru_cache(maxsize=1024)
def _digest_of_file(path: str, stamp: object) -> str:
    hashed = hashlib.sha256()
    with open(path, "rb") as file:
        while chunk := file.read(1 << 20):
            hashed.update(chunk)
    return hashed.hexdigest()


def _contents(path: str) -> object:
    """XLA looks only at the top of a folder of profiles."""
    names = sorted(os.listdir(path)) if os.path.isdir(path) else [""]
    files = {name: file for name in names if os.path.isfile(file := os.path.join(path, name) if name else path)}
    stamps = {name: os.stat(file) for name, file in files.items()}
    return {name: _digest_of_file(files[name], (s.st_ino, s.st_size, s.st_ctime_ns)) for name, s in stamps.items()}


def input_digests(options: Any) -> dict[str, str]:
    """By flag, a digest of the files that XLA would read."""
    named = {name: str(paths) for name, paths in given(options).items() if name in _INPUTS and paths}
    # Some take a list, and for the rest a comma is part of the path.
    contents = {name: [*map(_contents, [paths, *paths.split(",")])] for name, paths in sorted(named.items())}
    return {name: digest(to_json(found))[:32] for name, found in contents.items()}

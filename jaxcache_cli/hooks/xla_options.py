"""XLA's options that name files: its dumps, its inputs, and its own caches for a GPU inside JAX's directory.

A key holds at most a file's name, and a hit would neither write it nor read it.
"""

from __future__ import annotations

import functools
import hashlib
import os
import re
import shutil
import sys
from typing import Any

from ..debug import log_swallowed, swallowing
from ..encoding import digest, to_json
from ..formats.options import AUTOTUNE_FOLDER, KERNEL_CACHE_FILE
from ..store.backends.folder import FolderStore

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

_MODE = "xla_gpu_experimental_autotune_cache_mode"
_STAGING = f"{AUTOTUNE_FOLDER}/tmp"
"""Where XLA writes each result first."""
_SPARE_BYTES = 64 << 20
_PROBE_BYTES = 64 << 10


@functools.lru_cache(maxsize=4)
def _parsed(*texts: str) -> dict[str, str]:
    return {name: "".join(values) for text in texts for name, *values in _FLAG.findall(text)}


def _in_variable(name: str) -> str:
    """The flags in a variable. XLA takes a value that is no flag for the path of a file of flags."""
    if (text := os.environ.get(name, "")).strip()[:1] not in ("", "-") and os.path.isfile(text):
        with open(text, encoding="utf-8", errors="replace") as file:
            return file.read()
    return text


def given(options: Any) -> dict[str, Any]:
    """The flags that the user has set, wherever that was."""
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
    """The digest of a file, or of each at the top of a folder of profiles, which is as far as XLA looks."""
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


def arrange_caches(options: Any, folder: FolderStore | None, *, is_read_only: bool, is_gpu: bool) -> None:
    """Point XLA's own caches at the folder, or turn off those that it cannot use, which would fail the compilation.

    Call this after the key, which may hash what JAX had set. JAX sets these options on every platform.
    """
    debug, users = options.executable_build_options.debug_options, given(options)
    # Each option has the name of the file or the folder that JAX gives it.
    ours = [name for name in (AUTOTUNE_FOLDER, KERNEL_CACHE_FILE) if getattr(debug, name, "").endswith(name)]
    if AUTOTUNE_FOLDER in ours and (_MODE in users or AUTOTUNE_FOLDER in users):
        _set_mode(debug, "READ" if str(users.get(_MODE)).upper().endswith("READ") else "UPDATE")
    for name in ours:
        if name in users:
            setattr(debug, name, users[name])
            continue
        paths = {getattr(debug, name), folder.path(name)} if folder else set()
        if folder and len(paths) > 1 and len({*map(os.path.realpath, paths)}) > 1:
            setattr(debug, name, folder.path(name))
        if is_read_only or (folder and not _can_be_written(folder, name, is_gpu)):
            is_readable = not folder or _allows(folder.path(name), os.R_OK | os.X_OK)
            if name == AUTOTUNE_FOLDER and is_readable:
                _set_mode(debug, "READ")
            else:
                setattr(debug, name, "")  # The file of kernels has no mode in which it is only read.


def _set_mode(debug: Any, name: str) -> None:
    setattr(debug, _MODE, getattr(type(getattr(debug, _MODE)), name))


def _allows(path: str, mode: int) -> bool:
    """Whether the path has this access, or is not there, in which case XLA makes it."""
    return os.access(path, mode, effective_ids=os.access in os.supports_effective_ids) or not os.path.lexists(path)


def _can_be_written(folder: FolderStore, name: str, is_gpu: bool) -> bool:
    with swallowing(OSError):
        folder.make_folder()
        if name == AUTOTUNE_FOLDER and folder.is_shared():
            # XLA would make them 0755 whatever the umask, and may have done so.
            for each in (AUTOTUNE_FOLDER, _STAGING):
                folder.make_folder(each)
                folder.share(each)
        if is_gpu:
            with folder.staged(bytes(_PROBE_BYTES)):  # Only writing shows a quota.
                pass
        paths = [folder.path(each) for each in ((name, _STAGING) if name == AUTOTUNE_FOLDER else (name,))]
        disk = shutil.disk_usage(folder.place)
        is_full = disk.total and disk.free < _SPARE_BYTES
        is_blocked = name == AUTOTUNE_FOLDER and any(map(os.path.isfile, paths))
        return not (is_full or is_blocked) and all(_allows(path, os.R_OK | os.W_OK) for path in paths)
    return False


def share_results(folder: FolderStore) -> None:
    """Open XLA's files to the folder's group. One that a colleague cannot read would fail their compilation."""
    with swallowing(OSError):
        if folder.is_shared():
            for name in (KERNEL_CACHE_FILE, *(f"{AUTOTUNE_FOLDER}/{each}" for each in folder.names(AUTOTUNE_FOLDER))):
                folder.share(name)

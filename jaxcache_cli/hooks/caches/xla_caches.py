"""The caches that XLA keeps for a GPU inside JAX's directory. If XLA cannot use one, it fails the compilation."""

from __future__ import annotations

import os
import shutil
from typing import Any

from ...debug import swallowing
from ...formats.options import AUTOTUNE_FOLDER, KERNEL_CACHE_FILE
from ...store.backends.folder import FolderStore
from .. import xla_flags

_MODE = "xla_gpu_experimental_autotune_cache_mode"
_STAGING = f"{AUTOTUNE_FOLDER}/tmp"
"""XLA writes each result there first."""
_SPARE_BYTES = 64 << 20
_PROBE_BYTES = 64 << 10


def arrange(options: Any, folder: FolderStore | None, *, is_read_only: bool, is_gpu: bool) -> None:
    """Call this after the key, which may hash what JAX had set. JAX sets these options on every platform."""
    debug, users = options.executable_build_options.debug_options, xla_flags.given(options)
    # Each option has the name of the file or the folder that JAX gives it.
    ours = [name for name in (AUTOTUNE_FOLDER, KERNEL_CACHE_FILE) if getattr(debug, name, "").endswith(name)]
    if AUTOTUNE_FOLDER in ours and (_MODE in users or AUTOTUNE_FOLDER in users):
        _set_mode(debug, "READ" if str(users.get(_MODE)).upper().endswith("READ") else "UPDATE")
    for name in ours:
        if name in users:
            setattr(debug, name, users[name])
            continue
        if folder and os.path.realpath(getattr(debug, name)) != os.path.realpath(folder.path(name)):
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
    """XLA makes what is not there."""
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
    """XLA's files follow the umask, and one that a colleague cannot read would fail their compilation."""
    with swallowing(OSError):
        if folder.is_shared():
            for name in (KERNEL_CACHE_FILE, *(f"{AUTOTUNE_FOLDER}/{each}" for each in folder.names(AUTOTUNE_FOLDER))):
                folder.share(name)

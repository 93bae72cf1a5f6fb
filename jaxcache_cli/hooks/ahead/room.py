"""How much memory guesses may hold."""

from __future__ import annotations

import contextlib
import os
import pathlib
import resource
from collections.abc import Iterator

MAX_BYTES = 2 << 30
LOADED_PER_BYTE = 50
"""Loaded on a CPU, the programs of the benchmark take 12 to 47 times the bytes that they were loaded from."""

_SHARE = 8


def _limits() -> Iterator[int]:
    yield os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    yield resource.getrlimit(resource.RLIMIT_AS)[0]
    with contextlib.suppress(OSError):
        # A container's or a Slurm job's limit is on its own control group, or on one above that.
        for line in pathlib.Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, group = line.split(":", 2)
            if name := {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller):
                for folder in (path := pathlib.Path(group.lstrip("/")), *path.parents):
                    with contextlib.suppress(OSError, ValueError):
                        yield int(pathlib.Path("/sys/fs/cgroup", controller, folder, name).read_text())


def room_bytes() -> int:
    return min(MAX_BYTES, *(limit // _SHARE for limit in _limits() if limit > 0))


def give_back_freed_memory() -> None:
    """glibc keeps what a load has freed for that same thread, where the program could not use it again."""
    import ctypes

    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))

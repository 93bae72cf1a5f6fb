"""How much guesses may hold. Many copies of a program may run at once, so it goes by what is free now."""

from __future__ import annotations

import contextlib
import os
import pathlib
import re
import resource
from collections.abc import Iterator

MAX_BYTES = 2 << 30
LOADED_PER_BYTE = 50
"""Loaded on a CPU, the programs of the benchmark take 12 to 47 times the bytes that they were loaded from."""
MAPPINGS_PER_KERNEL = 3
"""For code, constants and data."""

_SHARE = 8
# By controller: the files of its limit and its use, and the line for the part of that which the system can take back.
_CONTROL_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def _figure(path: str | pathlib.Path, name: str = "") -> int:
    """The number on the line that starts with `name`."""
    with open(path, "rb") as file:
        found = re.search(rb"(?m)^%s\s*(\d+)" % name.encode(), file.read())
    if found is None:
        raise ValueError(f"{path} has no number")
    return int(found[1])


def _free_in_control_groups() -> Iterator[int]:
    """A container's or a Slurm job's limit is on its own control group, or on one above that."""
    for line in pathlib.Path("/proc/self/cgroup").read_bytes().decode(errors="surrogateescape").splitlines():
        _, controller, group = line.split(":", 2)
        if controller in _CONTROL_FILES:
            limit, used, cached = _CONTROL_FILES[controller]
            for inner in (path := pathlib.Path(group.lstrip("/")), *path.parents):
                folder = pathlib.Path("/sys/fs/cgroup", controller, inner)
                with contextlib.suppress(OSError, ValueError):
                    free = _figure(folder / limit) - _figure(folder / used)
                    with contextlib.suppress(OSError, ValueError):
                        free += _figure(folder / "memory.stat", cached)
                    yield free


def _free_bytes() -> Iterator[int]:
    yield os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError, ValueError):
        yield _figure("/proc/meminfo", "MemAvailable:") << 10
    if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) > 0:
        yield limit
        with contextlib.suppress(OSError, ValueError):
            yield limit - _figure("/proc/self/statm") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError):
        yield from _free_in_control_groups()


def room_bytes() -> int:
    return max(min(MAX_BYTES, min(_free_bytes()) // _SHARE), 0)


def spare_mappings() -> int:
    """Linux kills a process that runs out. Guesses keep to the first half of what it allows."""
    with contextlib.suppress(OSError, ValueError), open("/proc/self/maps", "rb") as maps:
        return _figure("/proc/sys/vm/max_map_count") // 2 - maps.read().count(b"\n")
    return 1 << 30


def give_back_freed_memory() -> None:
    """glibc keeps what a load has freed for that same thread, where the program could not use it again."""
    import ctypes

    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))

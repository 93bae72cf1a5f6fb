"""How much memory guesses may hold. Many copies of a program may run at once, so it goes by what is free now."""

from __future__ import annotations

import contextlib
import os
import pathlib
import re
import resource
from collections.abc import Iterator

MAX_BYTES = 2 << 30
LOADED_PER_BYTE = 50
"""The memory that a loaded byte takes. For the programs of the benchmark, on a CPU, it is 12 to 47."""
MAPPINGS_PER_KERNEL = 3
"""One each for code, constants and data."""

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
    """The bytes free in this control group and each above it, where a container's or a Slurm job's limit is."""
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


def budget_bytes() -> int:
    return max(min(MAX_BYTES, min(_free_bytes()) // _SHARE), 0)


def spare_mappings() -> int:
    """The memory mappings left in the first half of what Linux allows. It kills a process that runs out."""
    with contextlib.suppress(OSError, ValueError), open("/proc/self/maps", "rb") as maps:
        return _figure("/proc/sys/vm/max_map_count") // 2 - maps.read().count(b"\n")
    return 1 << 30


def give_back_freed_memory() -> None:
    """Return freed memory to the system. glibc would keep it for this thread, where the program could not use it."""
    import ctypes

    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))

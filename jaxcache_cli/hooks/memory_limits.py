"""How much memory is left, and how much guesses may hold. Other programs take some too, so it goes by what is free."""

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


def _free_by_each_limit() -> Iterator[int]:
    yield os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError, ValueError):
        yield _figure("/proc/meminfo", "MemAvailable:") << 10
    if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) > 0:
        yield limit
        with contextlib.suppress(OSError, ValueError):
            yield limit - _figure("/proc/self/statm") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError):
        yield from _free_in_control_groups()


def free_bytes() -> int:
    return max(min(_free_by_each_limit()), 0)


def budget_bytes() -> int:
    return min(MAX_BYTES, free_bytes() // _SHARE)


def count_mappings() -> int | None:
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as maps:
        return maps.read().count(b"\n")
    return None


def most_mappings() -> int | None:
    """The memory mappings that Linux allows a process. One that runs out crashes."""
    with contextlib.suppress(OSError, ValueError):
        return _figure("/proc/sys/vm/max_map_count")
    return None


def spare_mappings() -> int:
    """Those that are left of the first half."""
    used, most = count_mappings(), most_mappings()
    return most // 2 - used if used and most else 1 << 30


def give_back_freed_memory() -> None:
    """Return freed memory to the system. glibc would keep it for this thread, where the program could not use it."""
    import ctypes

    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))

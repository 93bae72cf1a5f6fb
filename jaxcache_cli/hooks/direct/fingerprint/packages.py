"""Which release of each package is installed. Sizes and times of files would not travel between machines."""

from __future__ import annotations

import functools
import os
import zlib

from ....debug import swallowing


def _lines_for(folder: str, package: str) -> list[bytes]:
    """Those with a hash. The rest are what the installer added."""
    with swallowing(OSError), open(f"{folder}/RECORD", "rb") as record:
        starts = f"{package}/".encode(), f"{package}.".encode()
        return sorted(line for line in record.read().splitlines() if line.startswith(starts) and b",sha" in line)
    return []


@functools.cache
def releases_of(site: str, package: str) -> tuple[tuple[str, int], ...]:
    """Each distribution with files in it, by its name and version, and a checksum of their hashes."""
    names = sorted(name for name in os.listdir(site) if name.endswith((".dist-info", ".egg-info")))
    likely = [name for name in names if name.lower().startswith(package.lower())]
    for tried in (likely, names):
        listed = ((name, _lines_for(f"{site}/{name}", package)) for name in tried)
        if found := tuple((name, zlib.crc32(b"".join(lines))) for name, lines in listed if lines):
            return found
    return tuple((name, 0) for name in likely)

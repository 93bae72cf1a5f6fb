"""Tells by their names which files in a cache are JAX's, XLA's or ours. All in XLA's folder counts as XLA's."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Literal

from ..debug import swallowing
from ..formats.options import AUTOTUNE_FOLDER, KERNEL_CACHE_FILE
from ..keys.names import ATIME_SUFFIX, entry_key, is_key
from .backends.base import OURS, RECORDS
from .backends.folder import FolderStore
from .locks import STOCK_LOCK
from .sidecars import KINDS

_GSUTIL_SUFFIX, _RSYNC_NAME = "_.gstmp", re.compile(r"\.(?!_)(.+)\.[A-Za-z0-9]{6}")
_KEY = r"[^/]+-[0-9a-f]{64}"
_OUR_FILES = re.compile(
    rf"format|size(\.[0-9a-f]{{16}})?|paths|totals(\.lock)?|(records|pins)/{_KEY}|aliases/[0-9a-f]+\.{_KEY}"
    r"|history/(removed|written|functions/[0-9a-f]{16}/[0-9a-f]{64})|runs/[^/]+/(\d+-\d+\.jsonl|[^/]+\.marker)"
    r"|crashes/[0-9a-f]{64}\.\w+\.v1|programs/[^/]+\.loading"
)
_OUR_FILES_IN_USE = re.compile(r"claims/[0-9a-f]{64}|tmp/(\d+-[0-9a-f]{16}\.tmp|[0-9a-f]{16}\.probe)")
_OUR_FOLDERS = re.compile(
    r"(/(records|pins|aliases|crashes|claims|tmp|history(/functions(/[0-9a-f]{16})?)?|runs(/[^/]+)?))?"
)
_SIDECARS = {kind.folder: kind for kind in KINDS}

FileUse = Literal["stored", "in-use"]
"""Whether a file is only stored, or is one that a running program may depend on."""


def use_of(name: str) -> FileUse | None:
    folder, _, last = name.rpartition("/")
    if name in (STOCK_LOCK, KERNEL_CACHE_FILE) or name.startswith(f"{AUTOTUNE_FOLDER}/"):
        return "in-use"
    if not folder:
        return "stored" if entry_key(name) or (name.endswith(ATIME_SUFFIX) and is_key(companion_key(name))) else None
    inner = name.removeprefix(f"{OURS}/")
    if _OUR_FILES.fullmatch(inner) or (folder in _SIDECARS and _SIDECARS[folder].parse_name(last)):
        return None if last.startswith("._") else "stored"
    return "in-use" if _OUR_FILES_IN_USE.fullmatch(inner) else None


def companion_key(name: str) -> str:
    """The key whose entry a record or an `-atime` file belongs to. Empty for any other file."""
    if name.startswith(f"{RECORDS}/"):
        return name.rpartition("/")[2]
    return name.removesuffix(ATIME_SUFFIX) if name.endswith(ATIME_SUFFIX) and "/" not in name else ""


def is_known_folder(name: str) -> bool:
    is_ours = name.startswith(OURS) and _OUR_FOLDERS.fullmatch(name.removeprefix(OURS))
    return bool(is_ours) or name in _SIDECARS or name.partition("/")[0] == AUTOTUNE_FOLDER


def _partial_copies_in(folder: str, names: Iterable[str]) -> Iterator[str]:
    for name in (name for name in names if name[0] == "." or name.endswith(_GSUTIL_SUFFIX)):
        original = match[1] if (match := _RSYNC_NAME.fullmatch(name)) else name.removesuffix(_GSUTIL_SUFFIX)
        is_plausible = original.endswith(".textproto") or not folder.startswith(AUTOTUNE_FOLDER)
        if original != name and is_plausible and use_of(folder + original):
            yield folder + name


def partial_copies(cache: FolderStore, top_names: Iterable[str], *, with_ours: bool) -> Iterator[str]:
    """The files that rsync or gsutil has half copied. `top_names` spares listing the entries again."""
    yield from filter(cache.status, _partial_copies_in("", top_names))
    pending = [AUTOTUNE_FOLDER, *[OURS] * with_ours]
    while pending:
        with swallowing(PermissionError):
            names, folders = cache.contents(folder := pending.pop())
            pending += filter(is_known_folder, folders)
            yield from _partial_copies_in(f"{folder}/", names)

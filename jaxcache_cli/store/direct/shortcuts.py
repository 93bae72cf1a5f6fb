"""The files of direct mode. Only the hooks look inside one; the rest goes by its name. See docs/formats.md."""

from __future__ import annotations

import contextlib
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple, cast

from ...debug import swallowing
from ...encoding import digest
from ...errors import FormatError, MissingError, RefusedError, UnsupportedError
from ...formats.entry import decompress_stream
from ..backends.base import OURS, Store
from ..parallel import each, no_progress, over_connections

VERSION = 2
FOLDER = f"{OURS}/direct"
MAX_FOR_A_CALL, MAX_FOR_A_FUNCTION, MAX_FILES, MAX_BYTES = 16, 64, 2048, 256 << 20
NO_ENTRY = "0" * 64

Stage = Literal["candidate", "confirmed", "refused"]

_MAX_PLAIN_BYTES = 64 << 20
_END_OF_TIME = 16**16 - 1
_NAME = re.compile(
    r"([0-9a-f]{16})\." * 3 + r"(candidate|confirmed|refused)\.([0-9a-f]{64})\.(?:v1|([0-9a-f]{16})\.v2)"
)


class ShortcutName(NamedTuple):
    function: str
    call: str
    """A digest of the arrays' types and placements."""
    time_ns: int
    stage: Stage
    entry: str
    """The hash in its entry's key."""
    home: str | None
    """A digest of where the function was defined. Version 1 had none."""

    @property
    def version(self) -> int:
        return VERSION if self.home else 1

    def __str__(self) -> str:
        """The time counts down, so that a bucket lists the newest first."""
        countdown = _END_OF_TIME - self.time_ns
        parts = self.function, self.call, f"{countdown:016x}", self.stage, self.entry, self.home, f"v{self.version}"
        return ".".join(filter(None, parts))


def parse_name(text: str) -> ShortcutName | None:
    """None for a later version's too, which is thus left alone."""
    if (found := _NAME.fullmatch(text)) is None:
        return None
    function, call, countdown, stage, entry, home = found.groups()
    return ShortcutName(function, call, _END_OF_TIME - int(countdown, 16), cast(Stage, stage), entry, home)


def _newest_first(texts: Iterable[str]) -> list[ShortcutName]:
    return sorted(filter(None, map(parse_name, texts)), key=lambda name: -name.time_ns)


def _heading(name: ShortcutName, body: bytes) -> bytes:
    """The checksum covers the name, which says whether the shortcut may be served."""
    return f"jaxcache-direct {name.version} {digest(str(name).encode() + body)}".encode()


def seal(name: ShortcutName, plain: bytes) -> bytes:
    body = zlib.compress(plain, 1)
    return _heading(name, body) + b"\n" + body


def is_sound(name: ShortcutName, data: bytes) -> bool:
    heading, _, body = data.partition(b"\n")
    return heading == _heading(name, body)


def unseal(data: bytes) -> bytes | None:
    with swallowing(FormatError, UnsupportedError):
        return b"".join(decompress_stream([data.partition(b"\n")[2]], _MAX_PLAIN_BYTES))
    return None


class Shortcuts:
    """A file is never rewritten, so a bucket needs no right to replace."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def names(self, prefix: str) -> list[ShortcutName]:
        return _newest_first(self._store.names_starting(FOLDER, prefix))

    def every_name(self) -> list[ShortcutName]:
        return _newest_first(self._store.names(FOLDER))

    def read(self, name: ShortcutName) -> bytes | None:
        """None if it is damaged, or has gone."""
        with swallowing(OSError, FormatError), contextlib.suppress(MissingError):
            data = self._store.read_within(f"{FOLDER}/{name}", _MAX_PLAIN_BYTES)
            return data if is_sound(name, data) else None
        return None

    def read_each(self, names: list[ShortcutName]) -> dict[ShortcutName, bytes]:
        read = over_connections(each(self.read), names, no_progress) if names else []
        return {name: data for name, data in zip(names, read, strict=True) if data}

    def add(self, name: ShortcutName, data: bytes) -> None:
        self._store.write_new(f"{FOLDER}/{name}", data)

    def trim(self) -> None:
        sizes = {item.name: item.size for item in self._store.items(FOLDER)}
        taken: Counter[object] = Counter()
        spare = []
        for name in _newest_first(sizes):
            owner = name.home or name.function  # Its versions count together, and no other project's.
            shares = {(owner, name.call): (1, MAX_FOR_A_CALL), owner: (1, MAX_FOR_A_FUNCTION), "files": (1, MAX_FILES)}
            shares["bytes"] = sizes[str(name)], MAX_BYTES
            if any(taken[what] + share > limit for what, (share, limit) in shares.items()):
                spare.append(name)
            else:
                taken.update({what: share for what, (share, _) in shares.items()})
        self.remove(spare)

    def remove_useless(self, has_entry: Callable[[str], bool]) -> None:
        """It is given the hash in a key."""
        self.remove([name for name in self.every_name() if name.entry != NO_ENTRY and not has_entry(name.entry)])
        self.trim()

    def remove(self, names: Iterable[ShortcutName]) -> None:
        for name in names:
            with swallowing(RefusedError, OSError):  # In a sticky folder it may be another user's.
                self._store.delete(f"{FOLDER}/{name}")

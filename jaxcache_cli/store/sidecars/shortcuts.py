"""Shortcuts: the files of direct mode. Only the hooks look inside one, and the rest goes by its name."""

from __future__ import annotations

import re
import zlib
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Literal, NamedTuple, cast

from ...debug import swallowing
from ...encoding import digest
from ...errors import FormatError, UnsupportedError
from ...formats.entry import decompress_stream
from ...keys.names import entry_key, hash_of
from ...keys.rekey import Destination
from ..backends.base import OURS
from .base import SidecarStore, countdown, time_of

VERSION = 2
MAX_FOR_A_CALL, MAX_FOR_A_FUNCTION, MAX_FILES, MAX_BYTES = 16, 64, 2048, 256 << 20
NO_ENTRY = "0" * 64

Stage = Literal["candidate", "confirmed", "refused"]

_MAX_PLAIN_BYTES = 64 << 20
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
        parts = self.function, self.call, countdown(self.time_ns), self.stage, self.entry, self.home, f"v{self.version}"
        return ".".join(filter(None, parts))


def _heading(name: ShortcutName, body: bytes) -> bytes:
    """A file's first line. Its checksum covers the name, which says whether the shortcut may be served."""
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


class Shortcuts(SidecarStore[ShortcutName, bytes]):
    """The shortcuts in a store, each as its sealed bytes."""

    kind = "shortcuts"
    folder = f"{OURS}/direct"
    max_file_bytes = _MAX_PLAIN_BYTES
    max_bundle_bytes = 32 << 20

    @staticmethod
    def parse_name(text: str) -> ShortcutName | None:
        if (found := _NAME.fullmatch(text)) is None:
            return None
        function, call, digits, stage, entry, home = found.groups()
        return ShortcutName(function, call, time_of(digits), cast(Stage, stage), entry, home)

    @staticmethod
    def decode(name: ShortcutName, data: bytes) -> bytes | None:
        return data if is_sound(name, data) else None

    @staticmethod
    def encode(value: bytes) -> bytes:
        return value

    def upload(self, name: ShortcutName, value: bytes) -> None:
        self.add(name, value)
        self.remove(self.names(f"{name.function}.{name.call}")[MAX_FOR_A_CALL - 1 :])

    def trim(self) -> None:
        sizes = {item.name: item.size for item in self._store.items(self.folder)}
        taken: Counter[object] = Counter()
        spare = []
        for name in self.parse_names(sizes):
            owner = name.home or name.function  # Its versions count together, and no other project's.
            shares = {(owner, name.call): (1, MAX_FOR_A_CALL), owner: (1, MAX_FOR_A_FUNCTION), "files": (1, MAX_FILES)}
            shares["bytes"] = sizes[str(name)], MAX_BYTES
            if any(taken[what] + share > limit for what, (share, limit) in shares.items()):
                spare.append(name)
            else:
                taken.update({what: share for what, (share, _) in shares.items()})
        self.remove(spare)

    def remove_useless(self, keys: Collection[str]) -> None:
        there = {NO_ENTRY, *map(hash_of, keys)}
        self.remove(name for name in self.every_name() if name.entry not in there)
        self.trim()

    def to_fetch(self, prefix: str, home: str) -> list[ShortcutName]:
        return self.names(prefix)[:MAX_FOR_A_CALL]

    def to_export(self, keys: Collection[str]) -> dict[ShortcutName, bytes]:
        # Those of version 1 stay behind: they are never served, and may hold a string in full.
        hashes = set(map(hash_of, keys))
        return self.read_each([name for name in self.every_name() if name.version == VERSION and name.entry in hashes])

    def add_imported(
        self, files: Mapping[ShortcutName, bytes], new_keys: Mapping[str, str], destination: Destination
    ) -> None:
        # One whose entry was given another key is left behind: JAX would not ask for the old one here.
        hashes = {hash_of(key) for key in map(entry_key, self._store.names()) if key} if files else ()
        for name, data in files.items():
            if name.entry in hashes:
                self.add(name, data)

"""Load lists: what each program asked for in its last run, which its next run loads ahead."""

from __future__ import annotations

import re
import zlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple, TypedDict

from ...debug import swallowing
from ...encoding import to_json
from ...errors import FormatError, UnsupportedError
from ...formats.entry import decompress_stream
from ...formats.options import as_hashed, with_cache_path
from ...keys.names import is_key
from ...keys.rekey import Destination
from ...schema import from_json
from ..backends.base import ALIASES, OURS
from .base import SidecarStore, countdown, time_of

VERSION = 1
MAX_LISTS = 512
MAX_ITEMS = 2000

_MAX_PLAIN_BYTES = 16 << 20
_NAME = re.compile(rf"([0-9a-f]{{32}})\.([0-9a-f]{{16}})\.([0-9a-f]{{8}})\.v{VERSION}")


class LoadListItem(NamedTuple):
    key: str
    """The key as JAX computed it."""
    entry: str
    """The key of the entry that serves it, which may be an equivalent one."""
    portable: str
    size: int
    """The entry's size when decompressed."""
    devices: tuple[int, ...]
    options: bytes
    is_loadable: bool
    """False if loading it could run code of the program's."""
    is_carried: bool = False
    """Whether it is from the run before, and the last one had not come to it when it was saved."""


class _StoredItem(TypedDict):
    key: str
    entry: str
    portable: str
    size: int
    devices: list[int]
    options: int
    is_loadable: bool
    is_carried: bool


class _StoredList(TypedDict):
    path: str
    is_path_hashed: bool
    codec: str
    failures: int
    options: list[str]
    items: list[_StoredItem]


class LoadList(NamedTuple):
    path: str
    """The cache's path, as the options have it."""
    is_path_hashed: bool
    codec: str
    failures: int
    """How many runs in a row have had little use for the list before theirs."""
    items: tuple[LoadListItem, ...]
    """The entries, in the order of their requests."""

    def has_keys_for(self, directory: str, codec: str | None) -> bool:
        return self.codec == codec and not (self.is_path_hashed and self.path != as_hashed(directory))

    def with_options_for(self, directory: str) -> LoadList:
        if (path := as_hashed(directory)) == self.path:
            return self
        items = (item._replace(options=with_cache_path(item.options, directory)) for item in self.items)
        return self._replace(path=path, items=tuple(items))

    def encode(self) -> bytes:
        options = {each: index for index, each in enumerate(dict.fromkeys(item.options for item in self.items))}
        items = [{**item._asdict(), "options": options[item.options]} for item in self.items]
        return zlib.compress(to_json({**self._asdict(), "options": [each.hex() for each in options], "items": items}))


def decode(data: bytes) -> LoadList | None:
    """The list in a file, or None if it is damaged, which zlib's checksum shows."""
    with swallowing(FormatError, UnsupportedError, ValueError, IndexError):
        if stored := from_json(b"".join(decompress_stream([data], _MAX_PLAIN_BYTES)), _StoredList):
            options = list(map(bytes.fromhex, stored["options"]))
            items = tuple(_item(each, options) for each in stored["items"][:MAX_ITEMS])
            if all(is_key(item.key) and is_key(item.entry) and item.size >= 0 for item in items):
                return LoadList(stored["path"], stored["is_path_hashed"], stored["codec"], stored["failures"], items)
    return None


def _item(stored: _StoredItem, options: list[bytes]) -> LoadListItem:
    fields: dict[str, Any] = {**stored, "devices": tuple(stored["devices"]), "options": options[stored["options"]]}
    return LoadListItem(*(fields[name] for name in LoadListItem._fields))


class LoadListName(NamedTuple):
    program: str
    time_ns: int
    home: str

    def __str__(self) -> str:
        return f"{self.program}.{countdown(self.time_ns)}.{self.home}.v{VERSION}"


def most_apt(names: Iterable[LoadListName], home: str) -> LoadListName | None:
    """The newest list from this checkout or, failing that, from any."""
    return max(names, key=lambda name: (name.home == home, name.time_ns), default=None)


def _rekeyed(item: LoadListItem, new_keys: Mapping[str, str]) -> LoadListItem | None:
    if (new := new_keys.get(item.entry) or new_keys.get(item.portable)) is None:
        return None
    return item if new == item.entry else item._replace(key=new, entry=new)


class LoadLists(SidecarStore[LoadListName, LoadList]):
    """The load lists in a store. On a remote, a list's entry may be there under another machine's key."""

    kind = "load_lists"
    folder = f"{OURS}/programs"
    max_file_bytes = _MAX_PLAIN_BYTES
    max_bundle_bytes = 16 << 20
    holds_keys = holds_portable_ids = True

    @staticmethod
    def parse_name(text: str) -> LoadListName | None:
        match = _NAME.fullmatch(text)
        return LoadListName(match[1], time_of(match[2]), match[3]) if match else None

    @staticmethod
    def decode(name: LoadListName, data: bytes) -> LoadList | None:
        return decode(data)

    @staticmethod
    def encode(value: LoadList) -> bytes:
        return value.encode()

    def add(self, name: LoadListName, value: LoadList, *, is_rekeyed: bool = False) -> None:
        """Add a list in the place of that program's older ones from its home and, if `is_rekeyed`, of its namesake."""
        others = [other for other in self.names(name.program) if other.home == name.home]
        if all(other.time_ns < name.time_ns + is_rekeyed for other in others):
            (self._store.write if is_rekeyed else self._store.write_new)(f"{self.folder}/{name}", value.encode())
            self.remove(other for other in others if other != name)

    def trim(self) -> None:
        self.remove(self.every_name()[MAX_LISTS:])

    def remove_useless(self, keys: Collection[str]) -> None:
        self.trim()
        there = {*keys, *(alias.partition(".")[0] for alias in self._store.names(ALIASES))}
        for name, found in self.every().items():
            if not any(item.entry in there or item.portable in there for item in found.items):
                self.remove([name])

    def to_fetch(self, prefix: str, home: str) -> list[LoadListName]:
        return [name] if (name := most_apt(self.names(prefix), home)) else []

    def to_export(self, keys: Collection[str]) -> dict[LoadListName, LoadList]:
        lists = {}
        for name, found in self.every().items():
            if items := tuple(item for item in found.items if item.entry in keys):
                # One that was cut is dated a little earlier, so that a fuller one can take its place.
                time_ns = max(name.time_ns - (len(found.items) - len(items)), 0)
                lists[name._replace(time_ns=time_ns)] = found._replace(items=items)
        return lists

    def to_import(self, keys: Collection[str]) -> dict[LoadListName, LoadList]:
        return self.every()

    def add_imported(
        self, files: Mapping[LoadListName, LoadList], new_keys: Mapping[str, str], destination: Destination
    ) -> None:
        for name, found in files.items():
            if items := tuple(filter(None, (_rekeyed(item, new_keys) for item in found.items))):
                rekeyed = found._replace(codec=destination.codec, items=items)
                self.add(name, rekeyed.with_options_for(destination.directory), is_rekeyed=True)

"""What each program asked for in its last run, which its next run loads ahead. See docs/formats.md."""

from __future__ import annotations

import contextlib
import re
import zlib
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypedDict

from ..debug import swallowing
from ..encoding import to_json
from ..errors import FormatError, MissingError, RefusedError, UnsupportedError
from ..formats.entry import decompress_stream
from ..formats.options import as_hashed, with_cache_path
from ..keys.names import is_key
from ..schema import from_json
from .backends.base import OURS, Store
from .parallel import each, no_progress, over_connections

VERSION = 1
FOLDER = f"{OURS}/programs"
MAX_LISTS = 512
MAX_ITEMS = 2000

_MAX_PLAIN_BYTES = 16 << 20
_END_OF_TIME = 16**16 - 1
_NAME = re.compile(rf"([0-9a-f]{{32}})\.([0-9a-f]{{16}})\.([0-9a-f]{{8}})\.v{VERSION}")


class Item(NamedTuple):
    key: str
    """As JAX computed it."""
    entry: str
    """The key of the entry that serves it, which may be an equivalent one."""
    portable: str
    size: int
    """Decompressed."""
    devices: tuple[int, ...]
    options: bytes
    is_loadable: bool
    """False if loading it could run code of the program's."""
    is_carried: bool = False
    """It is from the run before, and the last one had not come to it when it was saved."""


class _StoredItem(TypedDict):
    key: str
    entry: str
    portable: str
    size: int
    devices: list[int]
    options: int
    is_loadable: bool
    is_carried: bool


class _Stored(TypedDict):
    path: str
    is_path_hashed: bool
    codec: str
    failures: int
    options: list[str]
    items: list[_StoredItem]


class LoadList(NamedTuple):
    path: str
    """The cache's, as the options have it."""
    is_path_hashed: bool
    codec: str
    failures: int
    """How many runs in a row have had little use for the list before theirs."""
    items: tuple[Item, ...]
    """In the order of their requests."""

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
    """None if it is damaged, which zlib's checksum shows."""
    with swallowing(FormatError, UnsupportedError, ValueError, IndexError):
        if stored := from_json(b"".join(decompress_stream([data], _MAX_PLAIN_BYTES)), _Stored):
            options = list(map(bytes.fromhex, stored["options"]))
            items = tuple(_item(each, options) for each in stored["items"][:MAX_ITEMS])
            if all(is_key(item.key) and is_key(item.entry) and item.size >= 0 for item in items):
                return LoadList(stored["path"], stored["is_path_hashed"], stored["codec"], stored["failures"], items)
    return None


def _item(stored: _StoredItem, options: list[bytes]) -> Item:
    return Item(
        stored["key"],
        stored["entry"],
        stored["portable"],
        stored["size"],
        tuple(stored["devices"]),
        options[stored["options"]],
        stored["is_loadable"],
        stored["is_carried"],
    )


class ListName(NamedTuple):
    program: str
    time_ns: int
    home: str

    def __str__(self) -> str:
        """The time counts down, so that a bucket lists the newest first."""
        return f"{self.program}.{_END_OF_TIME - self.time_ns:016x}.{self.home}.v{VERSION}"


def parse_name(text: str) -> ListName | None:
    """None for another version's too, which is thus left alone."""
    match = _NAME.fullmatch(text)
    return ListName(match[1], _END_OF_TIME - int(match[2], 16), match[3]) if match else None


def parse_names(texts: Iterable[str]) -> list[ListName]:
    """The newest first."""
    return sorted(filter(None, map(parse_name, texts)), key=lambda name: -name.time_ns)


def most_apt(names: Iterable[ListName], home: str) -> ListName | None:
    """A checkout elsewhere is the next best thing."""
    return max(names, key=lambda name: (name.home == home, name.time_ns), default=None)


class LoadLists:
    """A new list gets a new name, so a bucket needs no right to replace."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def names(self, program: str) -> list[ListName]:
        return parse_names(self._store.names_starting(FOLDER, program))

    def every_name(self) -> list[ListName]:
        return parse_names(self._store.names(FOLDER))

    def read(self, name: ListName) -> LoadList | None:
        with swallowing(OSError, FormatError), contextlib.suppress(MissingError):
            return decode(self._store.read_within(f"{FOLDER}/{name}", _MAX_PLAIN_BYTES))
        return None

    def every(self) -> dict[ListName, LoadList]:
        names = self.every_name()
        read = over_connections(each(self.read), names, no_progress) if names else []
        return {name: found for name, found in zip(names, read, strict=True) if found}

    def add(self, name: ListName, load_list: LoadList, *, is_rekeyed: bool = False) -> None:
        """It takes the place of that program's older lists from the same home and, if `is_rekeyed`, of its namesake."""
        others = [other for other in self.names(name.program) if other.home == name.home]
        if all(other.time_ns < name.time_ns + is_rekeyed for other in others):
            (self._store.write if is_rekeyed else self._store.write_new)(f"{FOLDER}/{name}", load_list.encode())
            self._remove([other for other in others if other != name])

    def trim(self) -> None:
        self._remove(self.every_name()[MAX_LISTS:])

    def remove_useless(self, has_entry: Callable[[Item], bool]) -> None:
        self.trim()
        self._remove([name for name, found in self.every().items() if not any(map(has_entry, found.items))])

    def _remove(self, names: list[ListName]) -> None:
        with swallowing(RefusedError, OSError):  # In a sticky folder they may be another user's.
            for name in names:
                self._store.delete(f"{FOLDER}/{name}")

"""A store that many machines share.

Entries keep the keys that they were made under. Beside each recorded one is an empty alias, named for its portable id
and its key, so that a listing tells any machine which entries it can use, whatever its own path and codec.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable

from ..clock import time
from ..encoding import short_digest
from ..errors import MissingError
from ..formats import entry as entry_format
from ..keys.names import ENTRY_SUFFIX, is_key
from ..keys.record import Record
from ..keys.rekey import portable_id
from .backends.base import ALIASES, read_or_empty
from .opening import open_entries
from .user import PerCacheStore

ALIAS_LENGTH = 32

_USES_FILE = "told"
_USES_VERSION = 1
_MAX_USES_BYTES = 128_000_000


def alias_id(record: Record) -> str:
    return portable_id(record)[:ALIAS_LENGTH]


class RemoteListing:
    """What listing a remote has shown."""

    def __init__(self, keys: Iterable[str] = (), aliases: dict[str, list[str]] | None = None) -> None:
        self.keys, self.aliases = set(keys), aliases or {}

    def equivalents(self, portable: str | None, keys: Iterable[str]) -> list[str]:
        return [key for key in dict.fromkeys([*keys, *self.aliases.get(portable or "", ())]) if key in self.keys]


class Remote:
    def __init__(self, place: str, *, may_be_killed: bool = False) -> None:
        self.entries = open_entries(place, may_be_killed=may_be_killed)
        self.listed = RemoteListing()
        self._is_marked = False
        self._marking = threading.Lock()

    def check(self, *, may_list: bool = True) -> None:
        """Raise unless it can be used. A shared folder is made on first use, but not its parent: a mount, maybe."""
        try:
            if may_list or self.entries.own_folder():
                self.entries.store.check()
        except MissingError:
            if not os.path.isdir(os.path.dirname(self.entries.place)):
                raise MissingError(f"neither {self.entries.place} nor its parent exists. Is it mounted?") from None
        self.entries.require_known_format()

    def list_keys(self) -> None:
        self.listed.keys.update(self.entries.keys())

    def list_aliases(self) -> None:
        for name in self.entries.store.names(ALIASES):
            portable, _, key = name.partition(".")
            if is_key(key):
                self.listed.aliases.setdefault(portable, []).append(key)

    def ask_for_equivalents(self, portable: str | None, keys: Iterable[str]) -> list[str]:
        """The keys that it has for a program, found without a full listing. Only `portable` costs a short one."""
        names = self.entries.store.names_starting(ALIASES, portable) if portable else []
        aliased = [name.partition(".")[2] for name in names]
        return [*filter(is_key, aliased)] or [key for key in keys if self.entries.store.stat(key + ENTRY_SUFFIX)]

    def mark_format(self) -> None:
        """Write the format's version, once. Call it before anything is added."""
        with self._marking:
            if not self._is_marked:
                self.entries.mark_format()
                self._is_marked = True

    def upload(
        self, key: str, reader: entry_format.Reader, record: Record | None, *, over_damage: bool = False
    ) -> bool:
        """Add an entry and its alias. False if another machine was first. A damaged entry raises FormatError."""
        self.mark_format()
        entry_format.measure(reader)
        if over_damage:
            self.entries.make_way(key, record)
        is_added = self.entries.add(key, reader(), record)
        self.listed.keys.add(key)
        if record and not self.has_alias(record):
            self.add_alias(record)
        return is_added

    def has_alias(self, record: Record) -> bool:
        return record.key in self.listed.aliases.get(alias_id(record), ())

    def add_alias(self, record: Record) -> None:
        portable = alias_id(record)
        self.entries.store.write_new(f"{ALIASES}/{portable}.{record.key}", b"")
        self.listed.aliases.setdefault(portable, []).append(record.key)


class ReportedUses:
    """The keys whose use has been reported to a shared folder today, by this user and from one cache."""

    def __init__(self, cache_place: str, remote_place: str, user_place: str) -> None:
        self._store = PerCacheStore(cache_place, user_place)
        self._heading = f"{_USES_VERSION} {time.strftime('%Y-%m-%d', time.gmtime())} {short_digest(remote_place)}"

    def keys(self) -> set[str]:
        heading, *keys = read_or_empty(self._store, _USES_FILE, _MAX_USES_BYTES).decode(errors="replace").split("\n")
        return set(keys) if heading == self._heading else set()

    def add(self, keys: list[str]) -> None:
        self._store.write(_USES_FILE, "\n".join([self._heading, *self.keys().union(keys)]).encode())

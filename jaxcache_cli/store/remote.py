"""A store that many machines share.

Entries keep the keys that they were made under. Beside each recorded one is an empty alias, named for its portable id
and its key, so that a listing tells any machine which entries it can use, whatever its own path and codec.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable

from ..errors import MissingError
from ..formats import entry as entry_format
from ..keys.names import ENTRY_SUFFIX, is_key
from ..keys.record import Record
from ..keys.rekey import portable_id
from .backends.base import ALIASES
from .opening import open_entries

ALIAS_LENGTH = 32


def alias_id(record: Record) -> str:
    return portable_id(record)[:ALIAS_LENGTH]


class Remote:
    def __init__(self, place: str, *, may_be_killed: bool = False) -> None:
        self.entries = open_entries(place, may_be_killed=may_be_killed)
        self.keys: set[str] = set()
        self._aliases: dict[str, list[str]] = {}
        self._is_marked = False
        self._marking = threading.Lock()

    def check(self) -> None:
        """A shared folder is made on first use, but not its parent: that may be a mount that is not there."""
        try:
            self.entries.store.check()
        except MissingError:
            if not os.path.isdir(os.path.dirname(self.entries.place)):
                raise MissingError(f"neither {self.entries.place} nor its parent exists. Is it mounted?") from None
        self.entries.require_known_format()

    def list_keys(self) -> None:
        self.keys.update(self.entries.keys())

    def list_aliases(self) -> None:
        for name in self.entries.store.names(ALIASES):
            portable, _, key = name.partition(".")
            if is_key(key):
                self._aliases.setdefault(portable, []).append(key)

    def listed_equivalents(self, portable: str | None, keys: Iterable[str]) -> list[str]:
        return [key for key in dict.fromkeys([*keys, *self._aliases.get(portable or "", ())]) if key in self.keys]

    def ask_for_equivalents(self, portable: str | None, keys: Iterable[str]) -> list[str]:
        """For while the listing is still coming in."""
        names = self.entries.store.names_starting(ALIASES, portable) if portable else []
        aliased = [name.partition(".")[2] for name in names]
        return [*filter(is_key, aliased)] or [key for key in keys if self.entries.store.stat(key + ENTRY_SUFFIX)]

    def upload(
        self, key: str, reader: entry_format.Reader, record: Record | None, *, over_damage: bool = False
    ) -> bool:
        """False if another machine was first. Raises FormatError rather than spread a damaged entry."""
        with self._marking:
            if not self._is_marked:
                self.entries.mark_format()
                self._is_marked = True
        entry_format.measure(reader)
        if over_damage:
            self.entries.make_way(key, record)
        is_added = self.entries.add(key, reader(), record)
        self.keys.add(key)
        if record and not self.has_alias(record):
            self.add_alias(record)
        return is_added

    def has_alias(self, record: Record) -> bool:
        return record.key in self._aliases.get(alias_id(record), ())

    def add_alias(self, record: Record) -> None:
        portable = alias_id(record)
        self.entries.store.write_new(f"{ALIASES}/{portable}.{record.key}", b"")
        self._aliases.setdefault(portable, []).append(record.key)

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
from .direct.shortcuts import ShortcutName, Shortcuts
from .load_lists import ListName, LoadList, LoadLists
from .opening import open_entries

ALIAS_LENGTH = 32


def alias_id(record: Record) -> str:
    return portable_id(record)[:ALIAS_LENGTH]


class Catalogue:
    """What listing a remote has shown."""

    def __init__(self, keys: Iterable[str] = (), aliases: dict[str, list[str]] | None = None) -> None:
        self.keys, self.aliases = set(keys), aliases or {}

    def equivalents(self, portable: str | None, keys: Iterable[str]) -> list[str]:
        return [key for key in dict.fromkeys([*keys, *self.aliases.get(portable or "", ())]) if key in self.keys]


class Remote:
    def __init__(self, place: str, *, may_be_killed: bool = False) -> None:
        self.entries = open_entries(place, may_be_killed=may_be_killed)
        self.listed = Catalogue()
        self._is_marked = False
        self._marking = threading.Lock()

    def check(self, *, may_list: bool = True) -> None:
        """A shared folder is made on first use, but not its parent: that may be a mount that is not there."""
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
        """Without a listing. Only `portable` costs a short one."""
        names = self.entries.store.names_starting(ALIASES, portable) if portable else []
        aliased = [name.partition(".")[2] for name in names]
        return [*filter(is_key, aliased)] or [key for key in keys if self.entries.store.stat(key + ENTRY_SUFFIX)]

    def _mark_format(self) -> None:
        with self._marking:
            if not self._is_marked:
                self.entries.mark_format()
                self._is_marked = True

    def add_load_list(self, name: ListName, load_list: LoadList) -> None:
        self._mark_format()
        LoadLists(self.entries.store).add(name, load_list)

    def add_shortcut(self, name: ShortcutName, data: bytes) -> None:
        self._mark_format()
        Shortcuts(self.entries.store).add(name, data)

    def upload(
        self, key: str, reader: entry_format.Reader, record: Record | None, *, over_damage: bool = False
    ) -> bool:
        """False if another machine was first. Raises FormatError rather than spread a damaged entry."""
        self._mark_format()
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

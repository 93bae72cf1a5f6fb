"""Takes direct mode's shortcuts along with their entries."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from ...keys.names import hash_of
from ...store.direct.shortcuts import VERSION, ShortcutName, Shortcuts
from ...store.entries import EntryStore
from ...store.parallel import each, no_progress, over_connections
from ...store.remote import Remote

Sealed = dict[ShortcutName, bytes]


def shortcuts_for(cache: EntryStore, keys: Iterable[str], *, besides: Collection[ShortcutName] = ()) -> Sealed:
    """Those of version 1 stay behind: they are never served, and may hold a string in full."""
    shortcuts, hashes = Shortcuts(cache.store), set(map(hash_of, keys))
    current = (name for name in shortcuts.every_name() if name.version == VERSION)
    return shortcuts.read_each([name for name in current if name.entry in hashes and name not in besides])


def deliver(sealed: Sealed, cache: EntryStore) -> None:
    """One whose entry was given another key is left behind: JAX would not ask for the old one here."""
    here, hashes = Shortcuts(cache.store), set(map(hash_of, cache.keys())) if sealed else ()
    for name, data in sealed.items():
        if name.entry in hashes:
            here.add(name, data)
    here.trim()


def send(cache: EntryStore, keys: Iterable[str], remote: Remote) -> None:
    if Shortcuts(cache.store).every_name():
        sealed = shortcuts_for(cache, keys, besides=set(Shortcuts(remote.entries.store).every_name()))
        over_connections(each(lambda name: remote.add_shortcut(name, sealed[name])), list(sealed), no_progress)

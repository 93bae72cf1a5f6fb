"""Takes programs' load lists along with their entries, so that a new machine loads ahead from its first run."""

from __future__ import annotations

from collections.abc import Collection

from ...keys.rekey import Destination
from ...store.entries import EntryStore
from ...store.load_lists import Item, ListName, LoadList, LoadLists
from ...store.remote import alias_id
from .adopt import Rekeying

Lists = dict[ListName, LoadList]


def lists_for(cache: EntryStore, keys: Collection[str]) -> Lists:
    """They name no other entry. One that was cut is dated a little earlier, so that a fuller one can take its place."""
    lists = {}
    for name, load_list in LoadLists(cache.store).every().items():
        if items := tuple(item for item in load_list.items if item.entry in keys):
            time_ns = max(name.time_ns - (len(load_list.items) - len(items)), 0)
            lists[name._replace(time_ns=time_ns)] = load_list._replace(items=items)
    return lists


class ListAdopter:
    """Gives lists the keys that their entries get in a local cache."""

    def __init__(self, lists: Lists, destination: Destination) -> None:
        self._lists, self._destination = lists, destination
        items = [item for load_list in lists.values() for item in load_list.items]
        self._wanted = {name for item in items for name in (item.entry, item.portable)}
        self._new_keys: dict[str, str] = {}
        """By old key and by portable id, since a remote may have the entry under another machine's key."""

    def note(self, key: str, planned: Rekeying) -> None:
        names = (key, alias_id(planned.record)) if self._wanted and planned.record else (key,)
        self._new_keys |= dict.fromkeys(self._wanted.intersection(names), planned.key)

    def _rekeyed(self, item: Item) -> Item | None:
        if (new := self._new_keys.get(item.entry) or self._new_keys.get(item.portable)) is None:
            return None
        return item if new == item.entry else item._replace(key=new, entry=new)

    def deliver(self, cache: EntryStore) -> None:
        here = LoadLists(cache.store)
        for name, load_list in self._lists.items():
            if items := tuple(filter(None, map(self._rekeyed, load_list.items))):
                adopted = load_list._replace(codec=self._destination.codec, items=items)
                here.add(name, adopted.with_options_for(self._destination.directory), is_rekeyed=True)
        here.trim()

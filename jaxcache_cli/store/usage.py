"""Who has used each entry, from the usage notes."""

from __future__ import annotations

import functools
from collections.abc import Iterable

from ..debug import swallowing
from ..projects import Project, machine_id
from ..settings import user_folder
from .entries import EntryStore
from .sidecars.usage_notes import CacheUser, UsageNote, UsageNotes, short_hash
from .user import PerCacheStore


class Usage:
    """A cache's usage notes, with those that this user's read-only runs left in their own folder."""

    def __init__(self, cache: EntryStore, more: Iterable[UsageNote] = ()) -> None:
        self.machine = machine_id(user_folder())
        notes = list(more)
        for store in [PerCacheStore(cache.place), *([] if cache.newer_format else [cache.store])]:
            with swallowing(PermissionError):
                notes += UsageNotes(store).read_all()
        self._own_paths = {user.project.path for user, _ in notes if user.project and user.machine == self.machine}
        self.named = functools.cache(self._named)
        bits: dict[CacheUser, int] = {}
        self._masks: dict[str, int] = {}
        """Each entry's users, as bits."""
        for user, hashes in notes:
            bit = bits.setdefault(user._replace(project=user.project and self.named(user.project)), 1 << len(bits))
            for each in hashes:
                self._masks[each] = self._masks.get(each, 0) | bit
        self.users = list(bits)
        self.users_in = functools.cache(lambda mask: tuple(user for user, bit in bits.items() if mask & bit))

    def _named(self, project: Project) -> Project:
        # On another machine the same path may be another project's.
        return project.named() if project.path in self._own_paths else project

    def mask_of(self, key: str) -> int:
        """A number for its users, which is far quicker to compare than they are. `users_in` gives them."""
        return self._masks.get(short_hash(key), 0)

    def users_of(self, key: str) -> tuple[CacheUser, ...]:
        return self.users_in(self.mask_of(key))

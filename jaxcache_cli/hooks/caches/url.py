"""JAX's own cache at a URL, which it reaches through etils. We add the checks and the journal."""

from __future__ import annotations

from typing import Any

from ...encoding import digest
from ...keys.names import entry_name
from ...runs.membership import Membership
from ...settings import Location
from ..jax import slot, state
from ..job.job import Job
from ..job.participation import Participation
from ..request import Candidate, Fate, Request
from .base import CacheSettings, HookedCache


class UrlCache(HookedCache):
    is_on_this_machine = False

    def __init__(
        self, run: Membership, participation: Participation, location: Location, settings: CacheSettings, stock: Any
    ) -> None:
        super().__init__(run, participation, location, settings)
        self._stock = stock

    def _mark(self, job: Job) -> str:
        return digest(self.location.place.encode())

    def _file(self, key: str) -> Any:
        return slot.path_of(self._stock) / entry_name(key, state.versions().jax)

    def has(self, key: str) -> bool:
        return bool(self._file(key).exists())

    def read(self, key: str) -> Candidate | None:
        data = self._stock.get(key)
        return None if data is None else Candidate(key, data, None, "cache")

    def _store(self, request: Request | None, key: str, value: bytes) -> Fate:
        key = (request and request.stored_as) or key
        if key in self.damaged:
            self._file(key).unlink()
            self.damaged.discard(key)
        self._stock.put(key, value)
        return Fate("stored")

    def discard_damaged(self, key: str) -> bool:
        """Nothing here shows whether its writer has finished."""
        return False

    def forked(self) -> None:
        """It holds nothing of the parent's."""

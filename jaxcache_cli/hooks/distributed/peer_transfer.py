"""Passes an entry from the rank that has it to those that lack it. Nothing is sent until one of them asks."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import TypedDict

from ...debug import log, swallowing
from ...encoding import to_json
from ...keys.fields import Header
from ...schema import from_json
from ..jax.kv_store import CoordinationError, KeyValueStore
from ..request import Candidate

_QUICKEST_POLL_SECONDS = 0.01
_SLOWEST_POLL_SECONDS = 0.5

Fetch = Callable[[], Candidate | None]


class _EntryLabel(TypedDict):
    key: str
    header: Header | None


def receive(kv_store: KeyValueStore, name: str, sender: int, rank: int, timeout: float) -> Candidate | None:
    """The entry that the rank `sender` has offered under this name. None if it does not come in time."""
    kv_store.post(ask := f"asks/{sender}/{name}/{rank}")
    try:
        parcel = kv_store.wait_for_pieces(f"parcels/{name}", timeout)
    finally:
        kv_store.remove(ask)
    line, _, data = (parcel or b"").partition(b"\n")
    label = from_json(line, _EntryLabel)
    return Candidate(label["key"], data, label["header"], "elsewhere") if label else None


class EntrySender:
    """Sends entries from a thread, since a rank may ask long after this one has gone on, even as it waits to exit."""

    def __init__(self, kv_store: KeyValueStore, rank: int) -> None:
        self._kv_store, self._rank = kv_store, rank
        self._offers: dict[str, Fetch] = {}
        self._posted: set[str] = set()
        self._woken = threading.Event()
        self._thread: threading.Thread | None = None

    def offer(self, name: str, fetch: Fetch) -> None:
        self._offers[name] = fetch
        self._woken.set()
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="jaxcache-lender", daemon=True)
            self._thread.start()

    def _serve(self) -> None:
        """Poll for asks until the job ends. A blocking read that times out would stay in the coordinator's memory."""
        pause = _QUICKEST_POLL_SECONDS
        with contextlib.suppress(CoordinationError):  # The job has ended.
            while True:
                is_busy = self._answer() | self._woken.wait(pause)
                self._woken.clear()
                pause = _QUICKEST_POLL_SECONDS if is_busy else min(1.25 * pause, _SLOWEST_POLL_SECONDS)

    def _answer(self) -> bool:
        """Post what is asked for, and remove the rest. Return whether anything is asked for."""
        asked = {ask.partition("/")[0] for ask in self._kv_store.names_in(f"asks/{self._rank}")} & self._offers.keys()
        # A rank that asks just as the pieces go is seen next time, and they are posted again.
        for name in self._posted - asked:
            self._kv_store.remove(f"parcels/{name}")
        for name in asked - self._posted:
            self._kv_store.post_pieces(f"parcels/{name}", self._parcel(name))
        self._posted = asked
        return bool(asked)

    def _parcel(self, name: str) -> bytes:
        """The entry with its label. Empty if the entry has gone, so that nobody waits for it."""
        with swallowing(Exception):
            if found := self._offers[name]():
                log(f"lending {found.key} to other ranks")
                return to_json(_EntryLabel(key=found.key, header=found.header)) + b"\n" + found.data
        return b""

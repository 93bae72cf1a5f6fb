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
from ..jax.board import Board, BoardError
from ..request import Candidate

_QUICKEST_POLL_SECONDS = 0.01
_SLOWEST_POLL_SECONDS = 0.5

Fetch = Callable[[], Candidate | None]


class _Label(TypedDict):
    key: str
    header: Header | None


def borrow(board: Board, name: str, lender: int, rank: int, patience: float) -> Candidate | None:
    board.post(ask := f"asks/{lender}/{name}/{rank}")
    try:
        parcel = board.wait_for_pieces(f"parcels/{name}", patience)
    finally:
        board.remove(ask)
    line, _, data = (parcel or b"").partition(b"\n")
    label = from_json(line, _Label)
    return Candidate(label["key"], data, label["header"], "elsewhere") if label else None


class Lender:
    """It has a thread, since a rank may ask long after this one has gone on, even while this one waits to exit."""

    def __init__(self, board: Board, rank: int) -> None:
        self._board, self._rank = board, rank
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
        """It polls, since each blocking read that times out stays in the coordinator's memory."""
        pause = _QUICKEST_POLL_SECONDS
        with contextlib.suppress(BoardError):  # The job has ended.
            while True:
                is_busy = self._answer() | self._woken.wait(pause)
                self._woken.clear()
                pause = _QUICKEST_POLL_SECONDS if is_busy else min(1.25 * pause, _SLOWEST_POLL_SECONDS)

    def _answer(self) -> bool:
        """A rank that asks just as the pieces go is seen next time, and they are posted again."""
        asked = {ask.partition("/")[0] for ask in self._board.names_in(f"asks/{self._rank}")} & self._offers.keys()
        for name in self._posted - asked:
            self._board.remove(f"parcels/{name}")
        for name in asked - self._posted:
            self._board.post_pieces(f"parcels/{name}", self._parcel(name))
        self._posted = asked
        return bool(asked)

    def _parcel(self, name: str) -> bytes:
        """Empty if the entry has gone, so that nobody waits for it."""
        with swallowing(Exception):
            if found := self._offers[name]():
                log(f"lending {found.key} to other ranks")
                return to_json(_Label(key=found.key, header=found.header)) + b"\n" + found.data
        return b""

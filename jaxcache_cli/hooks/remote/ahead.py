"""The remote, as the thread that loads ahead sees it. It has a helper of its own, so no request queues behind it."""

from __future__ import annotations

from ...clock import time
from ...runs.membership import Membership
from ..request import Candidate
from .connection import ANSWER_SECONDS, Connection
from .messages import Body


class AheadClient:
    """Its methods raise `connection.FAILURES`."""

    def __init__(self, place: str, local_place: str, run: Membership) -> None:
        self._helper = Connection(place, local_place, run.command.get("interpreter"), lists=False)
        # On the program's own thread, which may otherwise be in `os.wait` and take the helper for its child.
        self._helper.start()

    def load_list(self, program: str, home: str) -> bytes | None:
        self._helper.send({"kind": "get-list", "program": program, "home": home}, ANSWER_SECONDS)
        deadline = time.monotonic() + ANSWER_SECONDS
        size = self._helper.answer(Body, deadline)["size"]
        return None if size is None else self._helper.take(size, deadline)

    def order(self, wanted: list[tuple[str, str]]) -> None:
        self._helper.send({"kind": "fetch-each", "wanted": wanted}, ANSWER_SECONDS)

    def next_entry(self) -> Candidate | None:
        return self._helper.entry(time.monotonic() + ANSWER_SECONDS)

    def interrupt(self) -> None:
        self._helper.kill()

    def close(self) -> None:
        self._helper.stop()

    def abandon(self) -> None:
        self._helper.abandon()

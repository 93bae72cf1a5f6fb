"""One listing of the remote for a whole job. The first rank to need it makes it, and the others read it."""

from __future__ import annotations

import contextlib
import threading
import zlib

from ...clock import time
from ...debug import log, log_swallowed, swallowing
from ...encoding import digest, to_json
from ...schema import from_json
from ...store.remote import Catalogue
from ..jax.board import BoardError
from ..job.job import Job
from .connection import ANSWER_SECONDS, FAILURES, Connection, UnavailableError
from .messages import Failed, Listed

_LONGEST_LISTING_SECONDS = 600


class SharedListing:
    def __init__(self, job: Job, remote: str, lister: Connection) -> None:
        self._job, self._lister = job, lister
        self._name = f"listings/{digest(to_json(remote))}"
        self._catalogue: Catalogue | None = None
        self._has_waited = False

    def catalogue(self) -> Catalogue | None:
        """None while it is not there. Only the first call waits for it."""
        with swallowing(BoardError):
            if self._catalogue is None and (posted := self._posted()):
                answer = zlib.decompress(posted)
                if (listed := from_json(answer, Listed)) is None:
                    raise UnavailableError((from_json(answer, Failed) or Failed(error="no listing"))["error"])
                self._catalogue = Catalogue(listed["keys"], listed["aliases"])
        return self._catalogue

    def _posted(self) -> bytes | None:
        if not self._has_waited:
            self._has_waited = True
            if self._job.takes(self._name):
                # A long listing must reach the others while this rank compiles.
                threading.Thread(target=self._list, name="jaxcache-listing", daemon=True).start()
        elif not self._job.board.has_pieces(self._name):
            return None
        return self._job.board.wait_for_pieces(self._name, ANSWER_SECONDS)

    def _list(self) -> None:
        log("listing the remote for all ranks")
        answer: Listed | Failed
        try:
            self._lister.send({"kind": "list"}, ANSWER_SECONDS)
            answer = self._lister.answer(Listed, time.monotonic() + _LONGEST_LISTING_SECONDS)
        except FAILURES as error:
            log_swallowed(error)
            answer = Failed(error=str(error))
        finally:
            self._lister.stop()
        with contextlib.suppress(BoardError):  # The job has ended.
            self._job.board.post_pieces(self._name, zlib.compress(to_json(answer), 1))

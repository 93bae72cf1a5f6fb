"""The remote, as the program's process sees it: what is asked of it, and what that may cost."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
import threading
from collections.abc import Iterator

from ... import debug
from ...clock import time
from ...encoding import digest, to_json
from ...keys.names import short_name
from ...keys.record import Record
from ...runs.membership import Membership
from ...store.direct.shortcuts import ShortcutName, parse_name
from ...store.load_lists import ListName
from ...store.local import LocalEntryStore
from ...store.remote import ALIAS_LENGTH
from ...store.user.told import ToldToday
from ...words import count
from ..job.job import Job
from ..request import Candidate
from .ahead import AheadClient
from .connection import ANSWER_SECONDS, FAILURES, Connection, UnavailableError, worth
from .listing import SharedListing
from .messages import BUDGET_SECONDS, Body, Fetch, Flushed, Named, Noted, Question

_MAX_CANDIDATES = 3
_NOTABLE_LOSS_SECONDS = 1.0
_USE_PATIENCE_SECONDS = 2.0


class RemoteClient:
    def __init__(
        self, place: str, local_place: str, run: Membership, job: Job | None, *, read_only: bool, is_later_rank: bool
    ) -> None:
        self.place = place
        self.failure: str | None = None
        self._run, self._job, self._local_place = run, job, local_place
        self._is_read_only, self._is_later_rank = read_only, is_later_rank
        ours = run.command.get("interpreter")
        self._helper = Connection(place, local_place, ours, lists=not (job or is_later_rank))
        self._listing = job and SharedListing(job, place, Connection(place, local_place, ours, lists=True))
        self._used: set[str] = set()
        self._balance = self._opening_balance = BUDGET_SECONDS - run.seconds_lost()
        self._uploads = 0
        self._has_sent_list = False
        self._overflow: str | None = None
        self._lock = threading.Lock()

    def _patience(self) -> float:
        if self._balance <= 0:
            raise UnavailableError(f"it has used up the {BUDGET_SECONDS:g} s that it may cost this run")
        return min(self._balance, ANSWER_SECONDS)

    def _send(self, message: Question) -> None:
        self._helper.send(message, self._patience())

    def takes(self, chore: str, subject: str) -> bool:
        """Of a job's ranks, one does each thing to the remote."""
        return self._job is None or self._job.takes(f"{chore}/{digest(to_json([self.place, subject]))}")

    @contextlib.contextmanager
    def _exchange(self) -> Iterator[None]:
        with self._lock:
            started = time.monotonic()
            try:
                yield
            except FAILURES as error:
                debug.log_swallowed(error)
                self._fail(str(error))
            except BaseException:
                # An interrupted exchange leaves the pipe out of step. The next one starts a new helper.
                self._helper.stop()
                raise
            finally:
                self._balance -= time.monotonic() - started

    def _fail(self, problem: str) -> None:
        self.failure = problem.rstrip(".")
        self._helper.stop()
        self._run.add_seconds_lost(BUDGET_SECONDS)
        self._run.warn(
            "remote",
            f"going on without the remote {self.place}: {self.failure}. "
            "`jaxcache push` can upload what this run compiles.",
        )

    def candidates(self, portable: str | None, keys: list[str]) -> Iterator[Candidate]:
        """Entries for this program, not yet checked."""
        tried: list[str] = []
        while self.failure is None and len(tried) < _MAX_CANDIDATES:
            found = None
            with self._exchange():
                if question := self._question(portable and portable[:ALIAS_LENGTH], keys[:16], tried):
                    found = self._fetch(question)
            if found is None:
                return
            tried.append(found.key)
            yield found

    def _question(self, portable: str | None, keys: list[str], tried: list[str]) -> Fetch | None:
        """None if the job's listing shows that there is nothing to fetch."""
        self._patience()
        if self._listing and (catalogue := self._listing.catalogue()):
            listed = [key for key in catalogue.equivalents(portable, keys) if key not in tried]
            return Fetch(kind="fetch", portable=None, keys=listed, tried=tried, are_listed=True) if listed else None
        return Fetch(kind="fetch", portable=portable, keys=keys, tried=tried, are_listed=False)

    def _fetch(self, question: Fetch) -> Candidate | None:
        deadline = time.monotonic() + self._patience()
        self._send(question)
        if found := self._helper.entry(deadline):
            self.credit(found)
        return found

    def credit(self, found: Candidate) -> None:
        self._balance += worth(found.header)

    def charge(self, seconds: float) -> None:
        self._balance -= seconds

    def for_fetching_ahead(self) -> AheadClient | None:
        if self.failure is None and self._balance > 0:
            with debug.swallowing(*FAILURES):
                return AheadClient(self.place, self._local_place, self._run)
        return None

    def note_use(self, key: str) -> None:
        """For a folder, which is pruned by last use. It is told at the end, so that no hit waits for it."""
        # Only the first rank lists the folder, and so finds the entries that are there under other keys.
        if self.takes("note-use", key) or not self._is_later_rank:
            self._used.add(key)

    def _report_uses(self) -> None:
        """Once a day for each key, so that most warm runs start no helper. A failure here costs the program nothing."""
        told = ToldToday(self._local_place, self.place, self._run.user_place)
        if self.failure is None and (untold := sorted(self._used - told.keys())):
            with self._lock, debug.swallowing(*FAILURES):
                lists = not self._is_later_rank
                self._send({"kind": "note-uses", "keys": untold, "read_only": self._is_read_only, "lists": lists})
                self._helper.answer(Noted, time.monotonic() + _USE_PATIENCE_SECONDS)
                told.add(untold)

    def upload(self, key: str, damaged: list[str], place: str | None = None) -> None:
        debug.log(f"{short_name(key)}: queued for upload to {self.place}")
        self._uploads += 1
        if self.failure is None:
            with self._exchange():
                self._send({"kind": "upload", "key": key, "place": place, "damaged": damaged})

    def upload_list(self, name: ListName) -> None:
        if self.failure is None:
            with self._exchange():
                self._send({"kind": "put-list", "name": str(name)})
                self._has_sent_list = True

    def shortcuts(self, prefix: str, known: list[str]) -> dict[ShortcutName, bytes]:
        """The remote's for one kind of call, less those that are known."""
        found: dict[ShortcutName, bytes] = {}
        if self.failure is None:
            with self._exchange():
                deadline = time.monotonic() + self._patience()
                self._send({"kind": "get-shortcuts", "prefix": prefix, "known": known})
                for name in map(parse_name, self._helper.answer(Named, deadline)["names"]):
                    data = self._helper.take(self._helper.answer(Body, deadline)["size"] or 0, deadline)
                    found |= {name: data} if name else {}
        return found

    def upload_shortcut(self, name: ShortcutName | None, dropped: list[ShortcutName]) -> None:
        if self.failure is None:
            with self._exchange():
                self._send({"kind": "put-shortcut", "name": name and str(name), "dropped": list(map(str, dropped))})
                self._has_sent_list = True

    def upload_unstored(self, key: str, damaged: list[str], value: bytes, record: Record | None) -> None:
        """The local cap had no room for it, but other machines may."""
        if self.failure is None:
            self._overflow = self._overflow or tempfile.mkdtemp(prefix="jaxcache-")
            LocalEntryStore(self._overflow).put(key, value, record)
            self.upload(key, damaged, self._overflow)

    def close(self) -> None:
        left = self._uploads
        if left and self.failure is None:
            with self._exchange():
                patience = max(min(self._balance, BUDGET_SECONDS), 0.5)
                self._send({"kind": "flush", "patience": patience - 0.25})
                reply = self._helper.answer(Flushed, time.monotonic() + patience)
                left -= reply["done"]
                if left:
                    problem = (reply["problem"] or "time ran out").rstrip(".")
                    self._run.warn("remote", f"{self._left_behind(left)} ({problem}).")
        elif self._has_sent_list and self.failure is None:
            with self._lock, debug.swallowing(*FAILURES):  # Without it, other machines are only a little slower.
                self._send({"kind": "flush", "patience": _USE_PATIENCE_SECONDS - 0.25})
                self._helper.answer(Flushed, time.monotonic() + _USE_PATIENCE_SECONDS)
        if left:
            message = self._left_behind(left)
            self._run.add_notice(
                {"event": "notice", "kind": "uploads-left", "message": message, "count": left, "remote": self.place}
            )
        if self.failure is None and self._opening_balance - self._balance > _NOTABLE_LOSS_SECONDS:
            # The ranks of a job wait side by side.
            self._run.add_seconds_lost((self._opening_balance - self._balance) / (self._job.ranks if self._job else 1))
        self._report_uses()
        self._helper.stop()
        if self._overflow:
            shutil.rmtree(self._overflow, ignore_errors=True)

    def _left_behind(self, number: int) -> str:
        return f"{count(number, 'entry')} not uploaded: `jaxcache push {self.place}` finishes the job"

    def abandon(self) -> None:
        """In a forked child, the helper is the parent's."""
        self._helper.abandon()

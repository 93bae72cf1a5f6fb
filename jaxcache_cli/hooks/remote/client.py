"""The remote, as the program's process sees it: what is asked of it, and what that may cost."""

from __future__ import annotations

import contextlib
import shlex
import shutil
import tempfile
import threading
import zlib
from collections.abc import Iterator, Sequence

from ...channel import ChannelError
from ...clock import time
from ...debug import log, log_swallowed, swallowing
from ...encoding import digest, to_json
from ...keys.names import short_name
from ...keys.record import Record
from ...runs.context import RunContext
from ...schema import from_json
from ...store.local import LocalEntryStore
from ...store.remote import ALIAS_LENGTH, RemoteListing, ReportedUses
from ...store.sidecars import Kind
from ...store.sidecars.base import Name, SidecarName, SidecarStore, Value
from ...words import count
from ..distributed.job import DistributedJob
from ..jax.kv_store import CoordinationError
from ..request import Candidate
from .connection import ANSWER_SECONDS, FAILURES, HelperProcess, deadline_in, seconds_saved
from .messages import BUDGET_SECONDS, Fetch, Flushed, Listed, Noted, PutSidecar, Question

LISTING_WAIT_SECONDS = ANSWER_SECONDS

_LONGEST_LISTING_SECONDS = 600
_MAX_CANDIDATES = 3
_NOTABLE_LOSS_SECONDS = 1.0
_OPTIONAL_WORK_SECONDS = 2.0


class SharedListing:
    """One listing of the remote for a whole job. The first rank to need it makes it, and the others read it."""

    def __init__(self, job: DistributedJob, remote: str, lister: HelperProcess) -> None:
        self._job, self._lister = job, lister
        self._name = f"listings/{digest(to_json(remote))}"
        self._listing: RemoteListing | None = None
        self._has_waited = False

    def get(self) -> RemoteListing | None:
        """The listing, or None while it is not there. Only the first call waits for it."""
        with swallowing(CoordinationError):
            if self._listing is None and (posted := self._posted()):
                answer = zlib.decompress(posted)
                if (listed := from_json(answer, Listed)) is None:
                    raise ChannelError(from_json(answer, str) or "no listing")
                self._listing = RemoteListing(listed["keys"], listed["aliases"])
        return self._listing

    def _posted(self) -> bytes | None:
        if not self._has_waited:
            self._has_waited = True
            if self._job.claims_task(self._name):
                # A long listing must reach the others while this rank compiles.
                threading.Thread(target=self._list, name="jaxcache-listing", daemon=True).start()
        elif not self._job.kv_store.has_pieces(self._name):
            return None
        return self._job.kv_store.wait_for_pieces(self._name, LISTING_WAIT_SECONDS)

    def _list(self) -> None:
        log("listing the remote for all ranks")
        answer: Listed | str
        try:
            self._lister.ask({"kind": "list"})
            answer = self._lister.receive(Listed, deadline_in(_LONGEST_LISTING_SECONDS))
        except FAILURES as error:
            log_swallowed(error)
            answer = str(error)
        finally:
            self._lister.stop()
        with contextlib.suppress(CoordinationError):  # The job has ended.
            self._job.kv_store.post_pieces(self._name, zlib.compress(to_json(answer), 1))


class RemoteClient:
    def __init__(
        self,
        place: str,
        local_place: str,
        run: RunContext,
        job: DistributedJob | None,
        *,
        read_only: bool,
        is_later_rank: bool,
    ) -> None:
        self.place = place
        self.failure: str | None = None
        self._run, self._job, self._local_place = run, job, local_place
        self._is_read_only, self._is_later_rank = read_only, is_later_rank
        ours = run.command.get("interpreter")
        self._helper = HelperProcess(place, local_place, ours, lists=not (job or is_later_rank))
        self._listing = job and SharedListing(job, place, HelperProcess(place, local_place, ours, lists=True))
        self._used: set[str] = set()
        self._balance = self._opening_balance = BUDGET_SECONDS - run.seconds_lost()
        self._uploads = 0
        self._has_sent_sidecar = False
        self._overflow: str | None = None
        self._lock = threading.Lock()

    def _timeout(self) -> float:
        if self._balance <= 0:
            raise ChannelError(f"it has used up the {BUDGET_SECONDS:g} s that it may cost this run")
        return min(self._balance, ANSWER_SECONDS)

    def _send(self, message: Question) -> None:
        self._helper.ask(message, self._timeout())

    def claims_task(self, task: str, subject: str) -> bool:
        """Whether this rank is the one of its job to do this to the remote."""
        return self._job is None or self._job.claims_task(f"{task}/{digest(to_json([self.place, subject]))}")

    @contextlib.contextmanager
    def _exchange(self) -> Iterator[None]:
        with self._lock:
            started = time.monotonic()
            try:
                yield
            except FAILURES as error:
                log_swallowed(error)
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
            f"`jaxcache push {shlex.quote(self.place)}` can upload what this run compiles.",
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
        """What to ask the helper, or None if the job's listing shows that there is nothing to fetch."""
        self._timeout()
        if self._listing and (listing := self._listing.get()):
            listed = [key for key in listing.equivalents(portable, keys) if key not in tried]
            return Fetch(kind="fetch", portable=None, keys=listed, tried=tried, are_listed=True) if listed else None
        return Fetch(kind="fetch", portable=portable, keys=keys, tried=tried, are_listed=False)

    def _fetch(self, question: Fetch) -> Candidate | None:
        deadline = deadline_in(self._timeout())
        self._send(question)
        if found := self._helper.entry(deadline):
            self.credit(found)
        return found

    def credit(self, found: Candidate) -> None:
        self._balance += seconds_saved(found.header)

    def charge(self, seconds: float) -> None:
        self._balance -= seconds

    def start_second_helper(self) -> HelperProcess | None:
        """Start a helper for the thread that fetches ahead. Call it on the program's own thread."""
        if self.failure is None and self._balance > 0:
            with swallowing(*FAILURES):
                helper = HelperProcess(self.place, self._local_place, self._run.command.get("interpreter"), lists=False)
                helper.connect()
                return helper
        return None

    def note_use(self, key: str) -> None:
        """Note a use for a folder, which is pruned by last use. It is reported at the end, so that no hit waits."""
        # Only the first rank lists the folder, and so finds the entries that are there under other keys.
        if self.claims_task("note-use", key) or not self._is_later_rank:
            self._used.add(key)

    def _report_uses(self) -> None:
        """Report each key's use once a day, so that most warm runs start no helper. A failure here costs nothing."""
        reported = ReportedUses(self._local_place, self.place, self._run.user_place)
        if self.failure is None and (unreported := sorted(self._used - reported.keys())):
            with self._lock, swallowing(*FAILURES):
                lists = not self._is_later_rank
                self._send({"kind": "note-uses", "keys": unreported, "read_only": self._is_read_only, "lists": lists})
                self._helper.receive(Noted, deadline_in(_OPTIONAL_WORK_SECONDS))
                reported.add(unreported)

    def upload(self, key: str, damaged: list[str], place: str | None = None) -> None:
        log(f"{short_name(key)}: queued for upload to {self.place}")
        self._uploads += 1
        if self.failure is None:
            with self._exchange():
                self._send({"kind": "upload", "key": key, "place": place, "damaged": damaged})

    def sidecars(
        self, kind: type[SidecarStore[Name, Value]], prefix: str, home: str, known: list[str]
    ) -> dict[Name, Value]:
        """The remote's sidecars whose names start with `prefix`, less those that are known."""
        if self.failure is None:
            with self._exchange():
                return self._helper.sidecars(kind, prefix, home, known, self._timeout())
        return {}

    def upload_sidecar(self, kind: Kind, name: SidecarName | None, dropped: Sequence[SidecarName] = ()) -> None:
        """Upload a sidecar from the local cache, and remove those that are dropped."""
        if self.failure is None:
            with self._exchange():
                new, old = str(name) if name else None, list(map(str, dropped))
                self._send(PutSidecar(kind="put-sidecar", of_kind=kind.kind, name=new, dropped=old))
                self._has_sent_sidecar = True

    def upload_unstored(self, key: str, damaged: list[str], value: bytes, record: Record | None) -> None:
        """Upload an entry that the local cap had no room for, since other machines may have."""
        if self.failure is None:
            self._overflow = self._overflow or tempfile.mkdtemp(prefix="jaxcache-")
            LocalEntryStore(self._overflow).put(key, value, record)
            self.upload(key, damaged, self._overflow)

    def _flush(self, seconds: float) -> Flushed:
        self._send({"kind": "flush", "timeout": seconds - 0.25})
        return self._helper.receive(Flushed, deadline_in(seconds))

    def close(self) -> None:
        left = self._uploads
        if left and self.failure is None:
            with self._exchange():
                reply = self._flush(max(min(self._balance, BUDGET_SECONDS), 0.5))
                left -= reply["done"]
                if left:
                    problem = (reply["problem"] or "time ran out").rstrip(".")
                    self._run.warn("remote", f"{self._left_behind(left)} ({problem}).")
        elif self._has_sent_sidecar and self.failure is None:
            with self._lock, swallowing(*FAILURES):  # Without it, other machines are only a little slower.
                self._flush(_OPTIONAL_WORK_SECONDS)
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
        return f"{count(number, 'entry')} not uploaded: `jaxcache push {shlex.quote(self.place)}` finishes the job"

    def abandon(self) -> None:
        """Let go of the helper in a forked child, where it is the parent's."""
        self._helper.abandon()

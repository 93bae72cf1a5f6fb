"""The cache that JAX is given: the part that is the same for a folder and for a URL."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any

from ..encoding import Json
from ..errors import FormatError
from ..formats import entry
from ..keys.names import short_name
from ..settings import Location
from ..store.history import History
from ..store.journal import NEVER_STORED
from ..store.user import CompanionStore
from . import jax_internals
from .patches import patches
from .request import Request, Served

if TYPE_CHECKING:
    from .session import Session


class Serving:
    """Has JAX's `CacheInterface`. Its `get` and `put` never raise."""

    def __init__(self, session: Session, location: Location, *, read_only: bool) -> None:
        self.session = session
        self.location = location
        self.is_read_only = read_only
        self._path = location.place
        self.history = History(CompanionStore(location.place, session.run.user_place))
        """Where notes are written."""
        self.histories = [self.history]
        """Where they are read."""
        self.journal_places: tuple[str, ...] = (session.run.user_place,)

    def announce(self) -> None:
        """Tell this process's journal that the requests which follow are to this cache."""
        place, spelled, origin = self.location.place, self.location.spelled, self.location.origin
        self._report("cache", directory=place, spelled=spelled, origin=origin, read_only=self.is_read_only)

    def _report(self, event: str, **fields: Any) -> None:
        self.session.run.journal.write(event, only=self.journal_places, **fields)

    def get(self, key: str) -> bytes | None:
        with self.session.failing_open():
            request: Request | None = patches.observer
            if request is None or not request.is_looking_up:
                # PGLE asking whether a key exists, or JAX checking contents.
                served = self.read(None, key)
                return served.data if served else None
            request.served = self.serve(request)
            return request.served.data if request.served else None
        return None

    def put(self, key: str, value: bytes) -> None:
        request: Request | None = patches.observer
        request = request if request and request.key == key else None
        outcome, detail = "failed", "an error in jaxcache"
        with self.session.failing_open():
            try:
                outcome, detail = ("read-only", "") if self.is_read_only else self.store(request, key, value)
            except OSError as error:
                detail = error.strerror or str(error)
                raise
        if request:
            request.outcome, request.detail = outcome, detail or None

    def read(self, request: Request | None, key: str) -> Served | None:
        raise NotImplementedError

    def serve(self, request: Request) -> Served | None:
        raise NotImplementedError

    def store(self, request: Request | None, key: str, value: bytes) -> tuple[str, str]:
        """Return "stored" or why not, and a detail for the message."""
        raise NotImplementedError

    def decode(self, request: Request | None, candidate: Served) -> Served | None:
        """`candidate` has no plain bytes yet. Whatever fails here is never shown to XLA."""
        built_by, ours = candidate.header and candidate.header["build"], jax_internals.versions().build
        if built_by and ours and built_by != ours:
            self._hinder(request, candidate, {"kind": "other-build", "was": built_by, "now": ours})
            return None
        try:
            return candidate._replace(plain=entry.decompress(candidate.data))
        except entry.NoDecoderError:
            self._hinder(request, candidate, {"kind": "no-decoder"})
        except FormatError as error:
            self.reject(request, candidate, str(error))
        return None

    def _hinder(self, request: Request | None, candidate: Served, obstacle: Json) -> None:
        # What is wrong with the key's own entry matters most: it decides whether that is replaced.
        is_own = request is not None and candidate.key == request.key and not candidate.is_remote
        if request and (is_own or request.obstacle is None):
            request.obstacle = obstacle | {"is_own": is_own}

    def reject(self, request: Request | None, candidate: Served, problem: str) -> None:
        self._hinder(request, candidate, {"kind": "corrupt", "detail": problem})
        where = "the remote" if candidate.is_remote else self.location.place
        fate = "compiled again" if self.is_read_only else "compiled again and replaced"
        name = short_name(candidate.key)
        self.session.run.warn("corrupt", f"the entry {name} in {where} is damaged: {problem}. It is {fate}.")

    def recall(self, key: str) -> Json | None:
        """What became of this key the last time that it was compiled."""
        headers = filter(None, (history.header(key) for history in self.histories))
        return max((header["seen"] for header in headers), key=lambda seen: seen["time"], default=None)

    def finish_hit(self, request: Request) -> None:
        served, fields = request.served, dict[str, Any](seconds=0.0, via=None)
        if served:
            seconds = (served.header and served.header["seconds"]) or entry.compile_seconds(served.plain)
            fields["seconds"] = round(max(seconds - request.load_seconds, 0), 4)
            if served.is_remote:
                fields["via"] = "remote"
            elif served.key != request.key:
                fields["via"] = "equivalent"
                if request.never_stored():
                    # Without a copy under its own key, it is the equivalent entry that the run depends on.
                    fields["served"] = served.key
        self._report("hit", key=request.key, **fields)
        self.session.observe(request)

    def finish_miss(self, request: Request) -> None:
        self._report(
            "miss",
            key=request.key,
            time=request.started,
            seconds=round(request.compile_seconds or 0, 4),
            stored=request.outcome == "stored",
            not_stored=request.outcome if request.outcome in NEVER_STORED else None,
            outcome=request.outcome,
            detail=request.detail,
            obstacle=request.obstacle,
            earlier=request.earlier,
            rank=jax_internals.rank(),
        )
        self.session.observe(request)
        # Another rank may have stored this very key, and its note must stand.
        if request.record and not (request.outcome == "not-writer" and self.recall(request.key)):
            self.remember(request, request.outcome or "failed")

    def remember(self, request: Request, outcome: str) -> None:
        record = request.capture()
        first = request.earlier["first"] if request.earlier else request.started
        seen = {
            **record.header["seen"],
            "time": time.time(),
            "first": first,
            "outcome": outcome,
            "detail": request.detail,
        }
        self.history.add(record.with_header(seen=seen))

    def forked(self) -> None:
        """Called in the child."""

    def close(self) -> None:
        self.history.trim()

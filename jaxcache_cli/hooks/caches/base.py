"""The cache that JAX is given: the part that is the same for a folder and for a URL."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from ...encoding import Json
from ...errors import FormatError, JaxCacheError, UnsupportedError
from ...formats import entry
from ...keys.names import short_name
from ...runs.journal import NEVER_STORED
from ...settings import Location
from ...store.history import History
from ...store.user.folder import CompanionStore
from ..jax import names, state
from ..request import Damage, Request, Served

if TYPE_CHECKING:
    from ..session import Session


class Serving:
    def __init__(self, session: Session, location: Location, *, read_only: bool) -> None:
        self.session = session
        self.location = location
        self.is_read_only = read_only
        self.history = History(CompanionStore(location.place, session.run.user_place))
        """Where notes are written."""
        self.histories = [self.history]
        """Where they are read."""
        self.journal_places: tuple[str, ...] = (session.run.user_place,)
        self.damaged: set[str] = set()
        """The keys whose entries here failed their checks, and are to be replaced."""

    def announce(self) -> None:
        """Tell this process's journal that the requests which follow are to this cache."""
        place, spelled, origin = self.location.place, self.location.spelled, self.location.origin
        self._report("cache", directory=place, spelled=spelled, origin=origin, read_only=self.is_read_only)

    def _report(self, event: str, **fields: Any) -> None:
        self.session.run.journal.write(event, only=self.journal_places, **fields)

    def has(self, key: str) -> bool:
        raise NotImplementedError

    def read(self, request: Request | None, key: str) -> Served | None:
        raise NotImplementedError

    def serve(self, request: Request, *, may_wait: bool) -> Served | None:
        """`may_wait` is for another process that is compiling the same key."""
        raise NotImplementedError

    def store(self, request: Request | None, key: str, value: bytes) -> tuple[str, str]:
        """Return "stored" or why not, and a detail for the message."""
        raise NotImplementedError

    def others(self, request: Request) -> Iterator[str]:
        """The keys besides its own under which this request may be served from here."""
        return iter(())

    def peek(self, key: str) -> bytes | None:
        served = self.read(None, key)
        return served and self.readable(served)

    @staticmethod
    def readable(served: Served) -> bytes:
        """JAX reads only its own codec, unless we stand in for its decoder."""
        if names.DECOMPRESS.problem and entry.codec_of(served.data) != (codec := state.stock_codec()):
            return entry.compress(served.plain, codec or entry.ZLIB)
        return served.data

    def put(self, request: Request | None, key: str, value: bytes) -> None:
        if entry.codec_of(value) == entry.ZSTD and not entry.has_checksum(value):
            value = entry.compress(entry.decompress(value), entry.ZSTD)
        try:
            outcome, detail = ("read-only", "") if self.is_read_only else self.store(request, key, value)
        except OSError as error:
            if request:
                request.detail = error.strerror or str(error)
            raise
        if request:
            request.outcome, request.detail = outcome, detail or None

    def decode(self, request: Request | None, candidate: Served) -> Served | None:
        """`candidate` has no plain bytes yet. Whatever fails here is never shown to XLA."""
        built_by, ours = candidate.header and candidate.header["build"], state.versions().build
        if built_by and ours and built_by != ours:
            self._hinder(request, candidate, {"kind": "other-build", "was": built_by, "now": ours})
            return None
        try:
            return candidate._replace(plain=entry.decompress(candidate.data))
        except entry.NoDecoderError:
            self._hinder(request, candidate, {"kind": "no-decoder"})
        except FormatError as error:
            self._reject(request, candidate, str(error))
        return None

    def _hinder(self, request: Request | None, candidate: Served, obstacle: Json) -> None:
        # What is wrong with the key's own entry matters most: it decides where the new one goes.
        is_own = request is not None and candidate.key == request.key and not candidate.is_remote
        if request and (is_own or request.obstacle is None):
            request.obstacle = obstacle | {"is_own": is_own}

    def _reject(self, request: Request | None, candidate: Served, problem: str) -> None:
        self._hinder(request, candidate, {"kind": "corrupt", "detail": problem})
        if not candidate.is_remote:
            self.damaged.add(candidate.key)
        damage = Damage(candidate.key, candidate.is_remote, problem)
        if request is None:
            self._warn_of(damage, "It was not used.")
        elif damage not in request.damage:
            request.damage.append(damage)

    def note_load_failure(self, request: Request, served: Served, problem: str) -> None:
        """Only bytes that fail their own checks are damage. Memory may be short, or the client may load nothing."""
        from ...formats.container import check_framing

        try:
            check_framing(memoryview(served.plain)[entry.HEADER_BYTES :])
        except FormatError as error:
            self._reject(request, served, str(error))
            return
        except (UnsupportedError, MemoryError):
            pass
        self.note_unloadable(request, served.key, problem)

    def note_unloadable(self, request: Request, key: str, problem: str) -> None:
        request.unserved = {"reason": "load-failed", "detail": problem}
        request.earlier = self.recall(request.key)
        message = f"this process could not load {short_name(key)} ({problem}), and compiles it. The entry stays."
        self.session.run.warn("load-failed", message)

    def deal_with(self, damage: Damage, request: Request) -> None:
        """Once the request is over, and it is known what became of the entry."""
        is_replaced = not damage.is_remote and damage.key not in self.damaged
        self._warn_of(damage, "It was replaced." if is_replaced else "`jaxcache verify --fix` removes it.")

    def _warn_of(self, damage: Damage, fate: str) -> None:
        where = "the remote" if damage.is_remote else self.location.place
        message = f"the entry {short_name(damage.key)} in {where} is damaged: {damage.problem}. {fate}"
        self.session.run.warn("corrupt", message)

    def rereader(self, request: Request) -> Callable[[], bytes]:
        """A way to get a hit's serialized executable again. It must not hold the request, which holds much."""
        served = request.served
        if served and (served.is_remote or self.location.is_url):
            data = served.data  # There may never be a copy on this machine.
            return lambda: entry.decompress(data)[entry.HEADER_BYTES :]
        return functools.partial(self._reread, request.key, served.key if served else request.key)

    def _reread(self, key: str, found_as: str) -> bytes:
        if served := self.read(None, found_as) or self.read(None, key):
            return served.plain[entry.HEADER_BYTES :]
        raise JaxCacheError(
            f"cannot serialize {short_name(key)}: it was loaded from a cache entry that is no longer in "
            f"{self.location.place}, and on CPU only that has its code. Call jax.clear_caches() and compile it again."
        )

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
                # Without a copy under its own key, it is the equivalent entry that the run depends on.
                request.stored_as = request.stored_as or (None if request.outcome == "stored" else served.key)
        self._report("hit", key=request.key, served=request.stored_as, **fields)
        self.session.observe(request)

    def finish_miss(self, request: Request) -> None:
        self._report(
            "miss",
            key=request.key,
            served=request.stored_as,
            time=request.started,
            seconds=round(request.compile_seconds or 0, 4),
            stored=request.outcome == "stored",
            not_stored=request.outcome if request.outcome in NEVER_STORED else None,
            outcome=request.outcome,
            detail=request.detail,
            obstacle=request.obstacle,
            unserved=request.unserved,
            earlier=request.earlier,
            rank=state.rank(),
        )
        self.session.observe(request)
        # Another rank, another build or an earlier run may have stored this very key. Its note must then stand.
        was_passed_by = request.unserved and request.outcome != "stored"
        is_anothers = request.stored_as or request.outcome == "not-writer" or was_passed_by
        if request.record and not (is_anothers and self.recall(request.key)):
            self.remember(request, request.outcome or "failed")

    def remember(self, request: Request, outcome: str) -> None:
        if (record := request.capture()) is None:
            return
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

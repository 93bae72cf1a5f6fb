"""One request for an executable, and the interfaces of those that serve it and hear of it.

Only `request_flow` assigns to a `Request`. Sources, checks, caches and listeners read it, and return what they find.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple, Protocol

from ..formats import entry as entry_format
from ..keys.fields import Header, Outcome, Provenance
from ..keys.record import Record
from ..runs.events import Obstacle, Unserved
from .jax.call import Call
from .xla_options import input_digests

FoundIn = Literal["cache", "remote", "elsewhere"]
"""Where an entry came from. One from anywhere but the cache itself is copied into it."""


class EntryContents(NamedTuple):
    """What decompressing an entry has shown."""

    plain: bytes | None
    """None once it has been loaded, since few requests need it then."""
    size: int
    compile_seconds: int


class Prepared(NamedTuple):
    """The work that another thread has done on an entry, before its request."""

    contents: EntryContents
    executable: Any
    """None if it was only read."""
    seconds: float
    """The processor's time, less any that the request waited."""


class Candidate(NamedTuple):
    """An entry that a source has found, and that nothing has checked yet."""

    key: str
    """The key that it was found under, which may be an equivalent one."""
    data: bytes
    header: Header | None
    found_in: FoundIn
    prepared: Prepared | None = None


class Served(NamedTuple):
    """An entry that has passed the checks."""

    entry: Candidate
    contents: EntryContents

    @property
    def plain(self) -> bytes:
        return self.contents.plain or entry_format.decompress(self.entry.data)


class Damage(NamedTuple):
    key: str
    found_in: FoundIn
    problem: str


class StoreResult(NamedTuple):
    """Whether a compilation was stored, and if not why."""

    outcome: Outcome
    detail: str | None = None


@dataclass(eq=False)
class Request:
    """What has happened so far to JAX's request for one key."""

    call: Call
    key: str
    started: float
    damage: list[Damage] = field(default_factory=list)
    may_wait: bool = True
    """Whether it may wait for another process that is compiling the same key."""
    replayed: Record | None = None
    """The record that describes it, where there is no Python function behind it."""

    has_reached_store: bool = False
    """False where JAX uses a cache object that is not ours."""
    served: Served | None = None
    obstacle: Obstacle | None = None
    own_obstacle: Obstacle | None = None
    """What is wrong with the key's own entry, which decides where a new one goes."""
    stored_as: str | None = None
    """The key that it is stored under, where that is not its own."""
    unserved: Unserved | None = None
    earlier: Provenance | None = None
    is_hit: bool = False
    load_seconds: float = 0.0

    get_record: Callable[[], Record | None] | None = None
    """None until somebody has needed its record, which is costly: see `record_once`."""
    compile_seconds: float | None = None
    share: float = 1.0
    """The part of that time which is its own, with other threads compiling meanwhile."""
    compiled: bytes | None = None
    """The entry that came of compiling it."""
    ban: StoreResult | None = None
    """Why it must not be stored, where that could split a later job."""
    is_keeper: bool | None = None
    """Whether this rank, and not another, is to store it. None until it has something to store."""
    store_result: StoreResult | None = None

    def record_once(self, begin: Callable[[], Callable[[], Record | None]]) -> None:
        """Begin its record, and never again, even if this fails. Like `inputs` it follows from the call."""
        self.get_record = lambda: None
        self.get_record = begin()

    @property
    def record(self) -> Record | None:
        return self.get_record() if self.get_record else None

    @cached_property
    def inputs(self) -> dict[str, str]:
        return input_digests(self.call.options)

    @property
    def outcome(self) -> Outcome | None:
        return self.store_result.outcome if self.store_result else None

    @property
    def detail(self) -> str | None:
        return self.store_result.detail if self.store_result else None

    @property
    def borrowed(self) -> Served | None:
        """What was served, if it came from outside the cache or from under an equivalent key."""
        served = self.served
        is_own = served and served.entry.found_in == "cache" and served.entry.key in (self.key, self.stored_as)
        return None if is_own else served


class LastSeen(NamedTuple):
    """What the history says of the key."""

    seen: Provenance | None


class KeyClaim(NamedTuple):
    """A claim on the key, to be held until the request is over. Entering it waits for whoever holds it now."""

    claim: contextlib.AbstractContextManager[None]


SourceResult = Candidate | Obstacle | LastSeen | KeyClaim


class Source(Protocol):
    """A place in which a lookup looks for an entry."""

    name: str
    """Its name in the debug log."""
    is_at_hand: bool
    """Whether it neither waits nor downloads, so that `lookup()` and `warm --check` may ask it too."""

    def find(self, request: Request) -> Iterator[SourceResult]:
        """Yield what is there. Each result is checked, and noted in the request, before the next is asked for."""


class Listener:
    """Hears of each request. An error in one listener costs a warning, and the others still hear."""

    def began(self, request: Request) -> None:
        """Called when it has a key, and nothing has been looked up."""

    def compiling(self, request: Request) -> None:
        """Called when nothing was found, and JAX is about to compile."""

    def hit(self, request: Request) -> None:
        pass

    def missed(self, request: Request) -> None:
        pass

    def closed(self, request: Request) -> None:
        """Called last, even for one that was interrupted, and so neither hit nor missed."""

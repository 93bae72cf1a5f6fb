"""What has happened to one request for an executable. It calls nobody: `path` fills it in."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

from ..formats import entry as entry_format
from ..keys.fields import Header, Outcome, Seen
from ..keys.record import Record
from ..runs.events import Obstacle, Unserved
from .jax.call import Call
from .xla_flags import input_digests

FoundIn = Literal["cache", "remote", "elsewhere"]
"""An entry from anywhere but the cache itself is copied into it."""


class Contents(NamedTuple):
    """What decompressing an entry has shown."""

    plain: bytes | None
    """None once it has been loaded, since few requests need it then."""
    size: int
    compile_seconds: int


class Prepared(NamedTuple):
    """The work that another thread has done on an entry, before its request."""

    contents: Contents
    executable: Any
    """None if it was only read."""
    seconds: float
    """Of the processor's, less any that the request waited."""


class Candidate(NamedTuple):
    """An entry that a source has found, and that nothing has checked yet."""

    key: str
    """The key that it was found under, which may be an equivalent one."""
    data: bytes
    header: Header | None
    found_in: FoundIn
    prepared: Prepared | None = None


class Served(NamedTuple):
    entry: Candidate
    contents: Contents

    @property
    def plain(self) -> bytes:
        return self.contents.plain or entry_format.decompress(self.entry.data)


class Damage(NamedTuple):
    key: str
    found_in: FoundIn
    problem: str


class Fate(NamedTuple):
    """What became of a compilation."""

    outcome: Outcome
    detail: str | None = None


@dataclass(eq=False)
class Request:
    call: Call
    key: str
    started: float
    damage: list[Damage]
    held: contextlib.ExitStack
    """Closed once the listeners have had the request."""
    may_wait: bool = True
    """For another process that is compiling the same key."""
    replayed: Record | None = None
    """What describes it, where there is no Python function behind it."""

    has_reached_store: bool = False
    """False where JAX uses a cache object that is not ours."""
    served: Served | None = None
    obstacle: Obstacle | None = None
    own_obstacle: Obstacle | None = None
    """What is wrong with the key's own entry, which decides where a new one goes."""
    unserved: Unserved | None = None
    earlier: Seen | None = None
    is_hit: bool = False
    load_seconds: float = 0.0

    record: Record | None = None
    has_tried_recording: bool = False
    compile_seconds: float | None = None
    compiled: bytes | None = None
    """The entry that came of compiling it."""
    ban: Fate | None = None
    """Set if storing it could split a later job."""
    is_keeper: bool | None = None
    """Whether this rank, and not another, is to store it. None until it has something to store."""
    fate: Fate | None = None
    stored_as: str | None = None
    """The key that it is stored under, where that is not its own."""

    @cached_property
    def inputs(self) -> dict[str, str]:
        return input_digests(self.call.options)

    @property
    def outcome(self) -> Outcome | None:
        return self.fate.outcome if self.fate else None

    @property
    def detail(self) -> str | None:
        return self.fate.detail if self.fate else None

    @property
    def borrowed(self) -> Served | None:
        """What was served, if it came from outside the cache or from under an equivalent key."""
        served = self.served
        is_own = served and served.entry.found_in == "cache" and served.entry.key in (self.key, self.stored_as)
        return None if is_own else served

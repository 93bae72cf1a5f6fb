"""The events of a journal. A field that is added must be optional, since old journals lack it."""

from typing import Literal, TypedDict, get_args

from ..keys.fields import Entered, InCell, NeverStored, Outcome, Provenance

VERSION = 1
NEVER_STORED: tuple[NeverStored, ...] = get_args(NeverStored)


class ProcessId(TypedDict):
    host: str
    pid: int
    birth: str | None
    """Its start time, which tells it from a later process with the same pid."""


class _RequiredRole(TypedDict):
    command: str
    """The id of the `run`, `warm` or `install()` that it belongs to."""
    root: ProcessId
    is_root: bool
    program: str


class Role(_RequiredRole, total=False):
    is_launcher: bool
    """Whether it is `jaxcache run` or `warm` itself, which asks JAX for nothing."""
    is_enabled: bool
    """Whether its hooks came from an enabled environment, with no `run` around it."""
    item: str | None
    """The item of a warm spec that started it."""
    within: list[str] | None
    """The commands that its own was started inside."""
    python: str | None
    worker: str
    """What pytest-xdist or `multiprocessing` calls it."""
    project: tuple[str | None, str] | None
    """Its project's name and folder."""
    machine: str
    """A digest of its user and machine."""


class Start(Role):
    event: Literal["start"]
    version: int
    run: str
    time: float
    user: int
    process: ProcessId


class CacheChosen(TypedDict):
    """Says that the requests which follow are to this cache."""

    event: Literal["cache"]
    directory: str
    spelled: str
    origin: str
    read_only: bool


class Joined(TypedDict):
    """Says that the process is one rank of a multi-process job."""

    event: Literal["job"]
    run: str
    """The one run that all ranks report to."""
    rank: int
    ranks: int


class _RequiredHit(TypedDict):
    event: Literal["hit"]
    key: str
    seconds: float
    """The time saved. Only a process's first request for a key saves anything."""


class HitEvent(_RequiredHit, total=False):
    via: Literal["equivalent", "remote"] | None
    served: str | None
    """The key of the entry that the run depends on, where that is not its own."""
    ahead: Literal["loaded", "read"]
    """How far another thread had got with it. Only a process's first request for a key can have this."""
    hidden: float
    """The seconds of that work which the program did not wait for."""
    direct: bool
    """Whether direct mode served it, so that its function was not traced."""
    count: int
    """How many it stands for, if more than one: see `journal.Repeats`."""


class Failure(TypedDict):
    kind: Literal["corrupt", "remote-unavailable"]
    detail: str


class NoDecoder(TypedDict):
    kind: Literal["no-decoder"]


class OtherBuild(TypedDict):
    kind: Literal["other-build"]
    was: str
    now: str


class OtherInputs(TypedDict):
    kind: Literal["other-inputs"]
    flag: str
    is_known: bool
    """False if the entry does not say what it was compiled with."""


Obstacle = Failure | NoDecoder | OtherBuild | OtherInputs
"""Why an entry that may well exist was not served."""

UnservedReason = Literal[
    "load-failed", "load-crashed", "dump-requested", "custom-pass", "unstable-pointer", "other-ranks"
]


NotWriterCause = Literal["no-client", "own-cache", "changed-jax", "without-hooks"]
"""The detail of the outcome `not-writer`."""


class Unserved(TypedDict):
    """A reason for a miss that is not the entry's fault."""

    reason: UnservedReason
    detail: str | None


class _RequiredMiss(TypedDict):
    event: Literal["miss"]
    key: str
    time: float
    seconds: float
    """As written, the compiler's own. `read_journal` makes it the wait, from the line for its work."""
    stored: bool
    not_stored: NeverStored | None


class MissEvent(_RequiredMiss, total=False):
    outcome: Outcome | None
    detail: str | None
    obstacle: Obstacle | None
    unserved: Unserved | None
    earlier: Provenance | None
    """What the history said of this very key, before this request."""
    served: str | None
    rank: int
    count: int
    test: str | None


Phase = Literal["trace", "lower", "compile", "load"]
PHASES: tuple[Phase, ...] = get_args(Phase)

FunctionKind = Literal["own", "control-flow", "library", "eager", "unknown"]
"""Whose function it is: the program's; `scan` or the like around that, outside `jit`; a package's; JAX's own."""


class TimedFunction(InCell, Entered):
    name: str
    kind: FunctionKind
    file: str | None
    line: int | None
    """Where the program defines it or, if it is not its own, where the program's call led to it."""


InputKind = Literal[
    "function", "given", "closure", "argument", "placement", "static", "field", "keywords", "mesh", "setting"
]
"""What JAX's memory cache goes by. A field is the static part of a pytree.

What is `given` is an object in the user's call of a library, which the library has made a new function for.
"""
Input = tuple[InputKind, str, str]
"""Kind, name and value."""
InputChange = tuple[InputKind, str, str | None, str | None]
"""Kind, name, before and after. Where those two read the same, the objects were not equal."""
LISTED_CHANGES = 16


Held = tuple[int, int, int]
"""A function's live executables, how many of them were measured, and the bytes that those hold."""
ENOUGH_MEASURED = 3
"""The mean of so many may stand for the rest."""


class _RequiredWork(TypedDict):
    event: Literal["work"]
    function: TimedFunction
    time: float
    thread: int
    spans: list[tuple[Phase, float, float]]
    """Each phase, with its start after `time` and its length. Those of one thread never overlap."""


class Work(_RequiredWork, total=False):
    """The time that one call spent on its way to an executable, or on as much of that way as it went."""

    key: str
    outcome: Literal["hit", "miss"]
    count: int
    part_of: int
    """A number that the lines of slow work share, since that is written as it goes. The last says the most."""
    test: str
    rank: int
    inputs: list[Input]
    """The first few inputs."""
    more_inputs: int
    """How many that leaves out."""
    thread_name: str
    importing: float
    """The seconds of its spans that went to importing modules."""
    direct_name: str
    """The name by which direct mode would take it, if it is slow, and nothing in how it was called rules that out."""
    changes: list[InputChange]
    """What differs since the process last asked for this key or, for a new key, since the function's first."""
    more_changes: int
    likeness: str
    """A digest of the inputs that leaves out weak types and placements."""
    held: Held
    """What its function holds, now that it has this executable."""
    peak: int
    """The most bytes that its compile added to the process."""


class MemorySample(TypedDict):
    event: Literal["memory"]
    time: float
    executables: int
    mappings: int | None
    most_mappings: int | None
    resident: int | None
    free: int


class _RequiredStep(TypedDict):
    function: TimedFunction
    phase: Phase
    time: float
    thread: int


class BegunStep(_RequiredStep, total=False):
    """A step that has begun and not ended."""

    test: str
    miss: MissEvent
    cache: str


class _RequiredSteps(TypedDict):
    event: Literal["steps"]
    time: float
    """When the process was last seen in them."""
    steps: list[BegunStep]
    """A thread's inner ones follow its outer ones."""
    resident: int | None


class Steps(_RequiredSteps, total=False):
    """What a process is in the middle of. It is kept beside the journal, and `run` adds it there after a death."""

    signal: int | None


NoticeKind = Literal[
    "fault",
    "corrupt",
    "load-failed",
    "long-name",
    "remote",
    "ranks",
    "dump",
    "custom-pass",
    "cache-off",
    "uncacheable",
    "off-ignored",
    "late-variable",
    "late-change",
    "uncounted",
    "fell-back",
    "direct-unmatched",
    "stale",
    "settings",
    "overridden",
]


class _Noticed(TypedDict):
    event: Literal["notice"]
    message: str


class PlainNotice(_Noticed):
    kind: NoticeKind


class UploadsLeft(_Noticed):
    kind: Literal["uploads-left"]
    count: int
    remote: str


class Degraded(_Noticed):
    kind: Literal["degraded"]
    lost: list[str]


class _RequiredDirectOff(_Noticed):
    kind: Literal["direct-off"]


class DirectOff(_RequiredDirectOff, total=False):
    reason: str
    is_offered: bool
    """False where direct mode is off by design, on that release of Python or JAX."""


Notice = PlainNotice | UploadsLeft | Degraded | DirectOff


DirectState = Literal["hit", "recording", "changed", "refused", "stale", "not-worth-it"]


class _DirectSaving(TypedDict, total=False):
    seconds_saved: float
    """The trace that was skipped, less all that direct mode took."""


class DirectEvent(_DirectSaving):
    """What direct mode did with one kind of call of a function."""

    event: Literal["direct"]
    function: str
    source: str | None
    state: DirectState
    message: str


class _RequiredEnd(TypedDict):
    event: Literal["end"]
    status: int


class End(_RequiredEnd, total=False):
    left_out: str | None
    """How tests that passed fell short of their suite. An older journal has the status 1 beside it."""


Event = Start | Joined | CacheChosen | HitEvent | MissEvent | Work | MemorySample | Steps | DirectEvent | Notice | End
BY_NAME = {
    **{"start": Start, "job": Joined, "cache": CacheChosen, "hit": HitEvent, "miss": MissEvent},
    **{"direct": DirectEvent, "notice": Notice, "end": End, "memory": MemorySample, "steps": Steps},
}

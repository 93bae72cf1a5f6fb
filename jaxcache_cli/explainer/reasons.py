"""Every reason for a miss, with its words and its cure, and the values in which the explainer reports them.

A new reason needs a row here and a section in docs/misses.md. If it shows when two keys are compared, the row is in
`What`, and `compare` or `programs` finds it. Otherwise it is in `Cause`, and `diagnosis` finds it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Literal, NamedTuple, get_args

from ..keys.fields import NeverStored
from ..runs.events import UnservedReason

Reason = Literal[
    "new",
    "jaxlib-version",
    "backend-version",
    "devices",
    "xla-flags",
    "compile-options",
    "compression",
    "cache-path",
    "custom-hook",
    "signature",
    "sharding",
    "donation",
    "constant",
    "program",
    "source-locations",
    "kernel-location",
    "evicted",
    "corrupt",
    "remote-unavailable",
    UnservedReason,
    NeverStored,
    "unknown",
]
"""The reasons that scripts see. Each has a section in docs/misses.md."""
REASONS: tuple[Reason, ...] = get_args(Reason)


@dataclass(frozen=True, eq=False)  # An enum would take two rows with equal words for one.
class Words:
    """How something is said. `wording` fills in the template."""

    template: str
    remedy: str | None = None
    absent: str = "none"
    """Stands for a value of None."""
    joiner: str = " and "
    is_clipped: bool = False
    lead: str = ""
    """Comes once, before a list of them."""
    marks_name: Literal["came", "went"] | None = None
    """A terminal colours the name in that way, instead of the two values."""


_LOCATIONS = "jax_compilation_cache_include_metadata_in_key"
_UNHASH_LOCATIONS = "Turn it off unless you profile."
_POINTER = "puts a pointer in the key, so each process has a new key"
_REMOVING_POINTERS = "jax_remove_custom_partitioning_ptr_from_cache_key"
REMOVE_POINTER = f"Set {_REMOVING_POINTERS}=True."
GET_A_DECODER = "Install zstandard here, or run `jaxcache relocate --codec zlib`."
_PASS_AS_ARGUMENT = "If it changes often, pass it as an ordinary argument."
_COMMIT_FIRST = "Pass it through jax.device_put before the first call, with its device or sharding."


class What(Enum):
    """What can differ between two keys."""

    # In the environment
    JAXLIB = Words("jaxlib {changed}", "Pin jaxlib, or warm the cache again.")
    JAXLIB_ESTIMATE = Words("jaxlib {changed}")
    BUILD = Words("the build of jaxlib {changed}", absent="unknown")
    BACKEND = Words("the backend {changed}")
    BACKEND_TEXT = Words("the backend's version, as JAX hashes it, {changed}", is_clipped=True)
    HARDWARE = Words("the devices {changed}", "Entries fit only the hardware that compiled them.")
    TOPOLOGY = Words("the devices have the same names, but their features or their topology differ")
    DEVICES_USED = Words(
        "it moved from {before} to {after}",
        "A function runs where its committed arguments are, or else on the default device: "
        "to keep it in one place, jax.device_put its arguments there.",
    )
    FLAG = Words("{name} {changed}", lead="the XLA flag ", absent="unset", is_clipped=True)
    FLAG_ORDER = Words(
        "{name} is repeated in another order: it was {before}, and is now {after}",
        lead="the XLA flag ",
        joiner=" then ",
        is_clipped=True,
    )
    FLAGS = Words("the XLA flags changed")
    INPUT_FILE = Words("what --{name} names has changed")
    OPTION = Words("{name} {changed}", lead="the compile option ", absent="unset", is_clipped=True)
    OPTIONS = Words("the compile options that JAX sets for each program changed")
    CUSTOM_HOOK = Words("cache_key.custom_hook {changed}", is_clipped=True)
    XLA_CACHES = Words("XLA's own caches were turned {after} (jax_persistent_cache_enable_xla_caches)")
    CACHE_PATH = Words(
        "the cache's path, which this JAX hashes, {changed}", "Spell it the same way, or run `jaxcache relocate`."
    )
    CODEC = Words("the codec {changed}")
    COMPONENT = Words("its {name} changed")

    # In how the program is called
    ARGUMENT_TYPE = Words("{name} {changed}")
    ARGUMENT_WEAKNESS = Words("{name} {changed}")
    ARGUMENT_ADDED = Words("{name} ({after})", marks_name="came")
    ARGUMENT_REMOVED = Words("{name}", marks_name="went")
    ARGUMENT_COUNT = Words("{name} has {after} arrays, not {before}")
    NOW_TRACED = Words("{name} is no longer static", marks_name="went")
    NOW_STATIC = Words("{name} is now static", marks_name="came")
    ARGUMENT_ORDER = Words("its arguments come in another order, as happens when one is passed by keyword")
    RESULT_TYPE = Words("{name} {changed}")
    RESULT_NAME = Words("{before} is now returned as {after}")
    STATIC = Words(
        "the static argument {name} {changed}",
        "Each value of a static argument is compiled separately.",
        absent="its default",
    )
    SETTING = Words("{name} {changed}")
    COMMITTED = Words("{name} went from uncommitted to committed ({after})", _COMMIT_FIRST, marks_name="came")
    UNCOMMITTED = Words("{name} went from committed ({before}) to uncommitted", _COMMIT_FIRST, marks_name="went")
    ARGUMENT_SHARDING = Words("the sharding of {name} {changed}", absent="unspecified")
    RESULT_SHARDING = Words("the sharding of the {name} {changed}", absent="unspecified")
    MESH = Words("the mesh{of} changed from ({before}) to ({after})")
    DONATED = Words("{name} is now donated", marks_name="came")
    UNDONATED = Words("{name} is no longer donated", marks_name="went")

    # In its body
    CLOSURE = Words("the closed-over {name} {changed}", "Each value that it closes over is compiled separately.")
    FIELD = Words("the static field {name} {changed}", "Each value of a static field is compiled separately.")
    CLOSURE_TYPE = Words("a closed-over array {changed}", _PASS_AS_ARGUMENT)
    CONSTANT_TYPE = Words("{constant}{used_at} {changed}", _PASS_AS_ARGUMENT)
    CONSTANT = Words("{constant}{used_at} {changed}", _PASS_AS_ARGUMENT, is_clipped=True)
    CONSTANT_ELEMENT = Words(
        "{constant}{used_at} changed, first at element {element}, from {before} to {after}", _PASS_AS_ARGUMENT
    )
    LARGE_CONSTANT = Words("the values of {constant}{used_at} changed", _PASS_AS_ARGUMENT, marks_name="came")
    PRECISION = Words("the dtype that it computes in changed{at} from {before} to {after}")
    OPERATION = Words("the program changed{at}: {edit}")
    OPERATION_FROM_SAME_SOURCE = Words(
        "the program changed{at}: {edit}",
        "Its source did not change, so tracing depends on something else, such as an option or an object's attribute.",
    )
    OPERATION_ORDER = Words(
        "the program changed{at}: {edit}",
        "Its source did not change, and it has the same operations in another order. "
        "If it loops over a set, sort that, or fix PYTHONHASHSEED.",
    )
    HELPER_NUMBERS = Words(
        "the two programs differ only in the numbering of their helper functions, such as {before} and {after}",
        "That follows from what JAX had traced and kept before, so do the same work in the same order.",
    )
    CALLBACK_ADDRESS = Words("its key holds the address of {after}", absent="a host callback")
    PARTITIONING_ADDRESS = Words(f"custom_partitioning{{at}} {_POINTER}", REMOVE_POINTER)
    POINTERS_REMOVED = Words(f"{_REMOVING_POINTERS} was turned on")
    LOCATIONS_HASHED = Words(f"{_LOCATIONS} was turned on")
    LOCATIONS_UNHASHED = Words(f"{_LOCATIONS} was turned off")
    MOVED = Words(f"{{before}} moved to {{after}}, and {_LOCATIONS} hashes that", _UNHASH_LOCATIONS, "unknown")
    CALLERS = Words(
        f"the path or the callers of {{after}} changed, and {_LOCATIONS} hashes that", _UNHASH_LOCATIONS, "its code"
    )
    KERNEL_CODE = Words("the code of the Pallas kernel{at} changed")
    KERNEL_MOVED = Words("only the source locations inside the Pallas kernel{at} moved, and JAX hashes those")
    KERNEL = Words("the Pallas kernel{at} changed, and the records do not show whether only its source locations did")
    MODULE = Words("the module changed, but the records do not show where")

    # Between two executables with no records
    TARGET = Words("it {before}, and the other {after}", absent="does not say")
    TARGET_FEATURES = Words("the devices' features or runtime differ")
    EXECUTABLE = Words("their executables do not show what differs")


RETYPING = (What.ARGUMENT_TYPE, What.ARGUMENT_WEAKNESS, What.RESULT_TYPE)
CONSTANTS = (What.CLOSURE_TYPE, What.CONSTANT_TYPE, What.CONSTANT, What.CONSTANT_ELEMENT, What.LARGE_CONSTANT)


class Cause(Enum):
    """Why a request missed. Several causes can share one `Reason`."""

    NEW = Words("not seen before")
    CHANGED = Words("{causes}")
    CHANGED_AND_GONE = Words("{causes}, and the entry under the old key is gone")
    UNPAIRED = Words("this call ran it before, but on nothing like {detail}, so what changed cannot be said")
    DAMAGED = Words("its entry was damaged: {detail}", "`jaxcache verify` checks the rest.")
    REMOVED_AS_DAMAGED = Words("its entry was damaged, and `jaxcache verify --fix` removed it")
    NO_DECODER = Words("its entry is compressed with zstd, and this environment reads only zlib", GET_A_DECODER)
    OTHER_BUILD = Words(
        "its entry is from another build of this jaxlib version, {builds[0]:.12}, and this is {builds[1]:.12}",
        "Stock JAX would load it, so keep one build to a cache.",
    )
    OTHER_INPUTS = Words("what --{detail} names has changed since its entry was compiled")
    UNKNOWN_INPUTS = Words("its entry does not say what was in the file that --{detail} names")
    REMOTE_UNAVAILABLE = Words("the remote could not be asked: {detail}", "`jaxcache doctor --remote URL` checks it.")
    PRUNED = Words("`jaxcache prune` removed its entry", "`jaxcache pin` protects an entry.")
    CAPPED = Words(
        "its entry was evicted to keep the cache under its cap",
        "A larger cap keeps more, and `jaxcache pin` one entry.",
    )
    CROWDED_OUT = Words("its entry was dropped at once, because entries in use fill {detail}", "Raise the cap.")
    VANISHED = Words("it was stored before, and something other than jaxcache has removed its entry")
    NEVER_STORED = Words("never stored, because {because}")
    WAS_NOT_STORED = Words("not stored last time, because {because}")
    WAS_FAILED = Words("it was asked for before, but could not be stored: {detail}")
    NO_NOTE = Words("nothing is on record of this key, or no longer")
    UNRECORDED_NAMESAKES = Words(
        "the cache has entries of this name, but with no record to compare",
        "`jaxcache diff` shows what their executables reveal.",
    )
    LOST_NAMESAKES = Words("this run compiled that name before, but too often for every note to be kept")
    NEWER_REASON = Words("a newer jaxcache gave the reason {detail}")

    # One for each `UnservedReason`, under its name
    LOAD_FAILED = Words(
        "its entry is there, but could not be loaded: {detail}",
        "`jaxcache verify --load` tries it in a process of its own.",
    )
    LOAD_CRASHED = Words(
        "{detail}, so it is compiled instead", "Try another jaxlib. After `jaxcache prune KEY`, a new entry is tried."
    )
    DUMP_REQUESTED = Words("XLA was asked for a dump, which only compiling writes in full")
    CUSTOM_PASS = Words("the program registered a compiler pass, which the key does not show")
    UNSTABLE_POINTER = Words(f"{{detail}} {_POINTER}", "Take it out once you have looked.")
    OTHER_RANKS = Words("it needs the job's other ranks, and {detail}")

    # Why it will miss again
    NOW_NOT_STORED = Words("not stored, because {because}")
    NOW_CROWDED_OUT = Words("not kept, because entries in use fill {detail}")
    NOW_FAILED = Words("not stored: {detail}")


UNSTORED: dict[Reason, Words] = {
    "below-threshold": Words("it {is} below {detail}", "Unset that threshold to cache everything.", "a threshold"),
    "host-callback": Words("it calls {detail}", "Remove the callback, or use JAX 0.11.2 or later.", "a host callback"),
    "not-writer": Words("an older jaxcache lets only process 0 of a job write", "Upgrade jaxcache-cli on every rank."),
    "read-only": Words("the cache {is} read-only", "Warm the cache where it can be written."),
    "too-large": Words("it {is} too large ({detail})", "Raise the cap.", "more than the cap"),
}
"""What fills in `because`, for each `NeverStored`."""

NOT_WRITER: dict[str | None, Words] = {
    "no-client": Words(
        "only process 0 writes, and this one {is} not connected to the others",
        "Compile between jax.distributed.initialize() and shutdown(), and not in a forked child.",
    ),
    "own-cache": Words(
        "only process 0 writes to a cache object of the program's own",
        "Give JAX a cache directory instead of that object.",
    ),
    "changed-jax": Words("on this JAX only process 0 can write", "Upgrade jaxcache-cli."),
    "without-hooks": Words(
        "a rank with its hooks or its cache off would wait for ever for one that hits", "Turn both on for every rank."
    ),
}
"""By `NotWriterCause`. Older journals give none."""

Value = str | tuple[str, ...] | None
"""A value as a user would write it. None where there was none."""


ConstantUser = Literal["own", "below-own", "learning-rate", "library"]
"""Whose code uses a constant: a line of the user's function, a library that such a line calls, or one alone."""


class Delta(NamedTuple):
    """One thing that differs."""

    what: What
    name: str | None = None
    before: Value = None
    after: Value = None
    source: str | None = None
    """Like "model.py:12"."""
    element: int | None = None
    variable: str | None = None
    """The program's name for a constant."""
    user: ConstantUser | None = None


@dataclass(frozen=True)
class Difference:
    """All that differs in one component of a key, for one reason."""

    component: str
    reason: Reason
    deltas: Sequence[Delta]
    side_effect: bool = False
    """It may well follow from an earlier one in the list."""
    weight: float = 1
    """How many changes the user made to bring it about, for finding the nearest relative."""
    is_cure: bool = False
    """It is what we would have advised, so the miss is the last."""


def counted(component: str, reason: Reason, deltas: Sequence[Delta]) -> list[Difference]:
    """A difference in which each delta weighs as one change, or none if there are no deltas."""
    return [Difference(component, reason, deltas, weight=len(deltas))] if deltas else []


def in_program(reason: Reason, deltas: Sequence[Delta]) -> list[Difference]:
    return counted("computation", reason, deltas)


def root_causes(differences: Sequence[Difference]) -> list[Difference]:
    return [difference for difference in differences if not difference.side_effect]


@dataclass(frozen=True)
class Diagnosis:
    """Why one request missed."""

    cause: Cause
    reason: Reason
    detail: str | None = None
    """As the hooks noted it."""
    builds: tuple[str, str] = ("", "")
    nearest: str | None = None
    differences: Sequence[Difference] = ()
    is_cured: bool = False
    next_time: Diagnosis | None = None
    """Why it will miss again, where the cause does not already say so."""

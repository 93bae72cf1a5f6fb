"""The one place where the explainer's values become sentences, with their cures."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..keys.fields import Header
from ..keys.names import module_of
from ..runs import events
from ..units import format_seconds
from ..words import clipped, listing
from .changes import Delta, Diagnosis, Difference, Ground, Reason, Value, Verdict, What, causes
from .compare_signatures import retyping
from .identity import display_name, display_source, library_call


class Mark(NamedTuple):
    """A phrase of a message, and the parts of it that say what went and what came."""

    phrase: str
    before: str | None
    after: str | None


@dataclass(frozen=True)
class Change:
    component: str
    reason: Reason
    message: str
    remedy: str | None = None
    side_effect: bool = False
    marks: Sequence[Mark] = field(default=(), repr=False)


@dataclass(frozen=True)
class Miss:
    key: str
    module: str
    reason: Reason
    message: str
    nearest: str | None
    changes: list[Change]
    stored: bool
    not_stored: str | None
    function: str
    source: str | None
    seconds: float
    cause: str
    """The message without the function, which misses that share a cause have in common."""
    remedy: str | None
    count: int = 1
    """More where a process missed one key hundreds of times."""


class _Words(NamedTuple):
    template: str
    remedy: str | None = None
    absent: str = "none"
    """For a value of None."""
    joiner: str = " and "
    is_clipped: bool = False


_FROM_TO = "changed from {before} to {after}"
_LOCATIONS = "jax_compilation_cache_include_metadata_in_key"
_POINTER = "puts a pointer in the key, so each process has a new key"
_REMOVING_POINTERS = "jax_remove_custom_partitioning_ptr_from_cache_key"
_REMOVE_POINTER = f"Set {_REMOVING_POINTERS}=True."
_PASS_AS_ARGUMENT = "If it changes often, pass it as an ordinary argument."
_UNHASH_LOCATIONS = "Turn it off unless you profile."
_GET_A_DECODER = "Install zstandard here, or run `jaxcache relocate --codec zlib`."
_SAME_KIND = "A Python scalar has a weak type and an array does not: always pass the same kind."
_KEEP_ON_ONE = (
    "A function runs where its committed arguments are, or else on the default device: "
    "to keep it in one place, jax.device_put its arguments there."
)
_COMMIT_FIRST = "Pass it through jax.device_put before the first call, with its device or sharding."
_BAKED_IN = "The library bakes it into the program, so each new value is compiled again."
_NEXT_HITS = "The next run will hit."
_LISTED_CHANGES = 6
_MARKED = 512
_SIDES = ("before", "after")
_RETYPED = ("argument-type", "argument-weakness", "result-type")
_PROGRAM_CHANGED = "the program changed{at}: {before} became {after}"

DELTAS: dict[What, _Words] = {
    "jaxlib": _Words(f"jaxlib {_FROM_TO}", "Pin jaxlib, or warm the cache again."),
    "jaxlib-estimate": _Words(f"jaxlib {_FROM_TO}"),
    "build": _Words(f"the build of jaxlib {_FROM_TO}", absent="unknown"),
    "backend": _Words(f"the backend {_FROM_TO}"),
    "backend-text": _Words(f"the backend's version, as JAX hashes it, {_FROM_TO}", is_clipped=True),
    "hardware": _Words(f"the devices {_FROM_TO}", "Entries fit only the hardware that compiled them."),
    "topology": _Words("the devices have the same names, but their features or their topology differ"),
    "devices-used": _Words("it moved from {before} to {after}", _KEEP_ON_ONE),
    "flag": _Words(f"{{name}} {_FROM_TO}", absent="unset", is_clipped=True),
    "flag-order": _Words(
        "{name} is repeated in another order: it was {before}, and is now {after}", joiner=" then ", is_clipped=True
    ),
    "flags": _Words("the XLA flags changed"),
    "option": _Words(f"{{name}} {_FROM_TO}", absent="unset", is_clipped=True),
    "options": _Words("the compile options that JAX sets for each program changed"),
    "custom-hook": _Words(f"cache_key.custom_hook {_FROM_TO}", is_clipped=True),
    "xla-caches": _Words("XLA's own caches were turned {after} (jax_persistent_cache_enable_xla_caches)"),
    "cache-path": _Words(
        f"the cache's path, which this JAX hashes, {_FROM_TO}", "Spell it the same way, or run `jaxcache relocate`."
    ),
    "codec": _Words(f"the codec {_FROM_TO}"),
    "component": _Words("its {name} changed"),
    "argument-type": _Words(f"{{name}} {_FROM_TO}"),
    "argument-weakness": _Words(f"{{name}} {_FROM_TO}"),
    "argument-added": _Words("{name} ({after})"),
    "argument-removed": _Words("{name}"),
    "argument-count": _Words("{name} has {after} arrays, not {before}"),
    "now-traced": _Words("{name} is no longer static"),
    "now-static": _Words("{name} is now static"),
    "argument-order": _Words("its arguments come in another order, as happens when one is passed by keyword"),
    "result-type": _Words(f"{{name}} {_FROM_TO}"),
    "result-name": _Words("{before} is now returned as {after}"),
    "static": _Words(
        f"the static argument {{name}} {_FROM_TO}",
        "Each value of a static argument is compiled separately.",
        absent="its default",
    ),
    "setting": _Words(f"{{name}} {_FROM_TO}"),
    "committed": _Words("{name} went from uncommitted to committed ({after})", _COMMIT_FIRST),
    "uncommitted": _Words("{name} went from committed ({before}) to uncommitted", _COMMIT_FIRST),
    "argument-sharding": _Words(f"the sharding of {{name}} {_FROM_TO}", absent="unspecified"),
    "result-sharding": _Words(f"the sharding of the {{name}} {_FROM_TO}", absent="unspecified"),
    "mesh": _Words("the mesh{of} changed from ({before}) to ({after})"),
    "donated": _Words("{name} is now donated"),
    "undonated": _Words("{name} is no longer donated"),
    "closure": _Words(f"the closed-over {{name}} {_FROM_TO}", "Each value that it closes over is compiled separately."),
    "closure-type": _Words(f"a closed-over array {_FROM_TO}", _PASS_AS_ARGUMENT),
    "constant-type": _Words(f"{{constant}}{{used_at}} {_FROM_TO}", _PASS_AS_ARGUMENT),
    "constant": _Words(f"{{constant}}{{used_at}} {_FROM_TO}", _PASS_AS_ARGUMENT, is_clipped=True),
    "constant-element": _Words(
        "{constant}{used_at} changed, first at element {element}, from {before} to {after}", _PASS_AS_ARGUMENT
    ),
    "large-constant": _Words("the values of {constant}{used_at} changed", _PASS_AS_ARGUMENT),
    "operation": _Words(_PROGRAM_CHANGED, absent="nothing"),
    "operation-from-same-source": _Words(
        _PROGRAM_CHANGED,
        "Its source did not change, so tracing depends on something else, such as an option or an object's attribute.",
        absent="nothing",
    ),
    "operation-order": _Words(
        _PROGRAM_CHANGED,
        "Its source did not change, and it has the same operations in another order. "
        "If it loops over a set, sort that, or fix PYTHONHASHSEED.",
        absent="nothing",
    ),
    "helper-numbers": _Words(
        "the two programs differ only in the numbering of their helper functions, such as {before} and {after}",
        "That follows from what JAX had traced and kept before, so do the same work in the same order.",
    ),
    "callback-address": _Words("its key holds the address of {after}", absent="a host callback"),
    "partitioning-address": _Words(f"custom_partitioning{{at}} {_POINTER}", _REMOVE_POINTER),
    "pointers-removed": _Words(f"{_REMOVING_POINTERS} was turned on"),
    "locations-hashed": _Words(f"{_LOCATIONS} was turned on"),
    "locations-unhashed": _Words(f"{_LOCATIONS} was turned off"),
    "moved": _Words(f"{{before}} moved to {{after}}, and {_LOCATIONS} hashes that", _UNHASH_LOCATIONS, "unknown"),
    "callers": _Words(
        f"the path or the callers of {{after}} changed, and {_LOCATIONS} hashes that", _UNHASH_LOCATIONS, "its code"
    ),
    "module": _Words("the module changed, but the records do not show where"),
    "target": _Words("it {before}, and the other {after}", absent="does not say"),
    "target-features": _Words("the devices' features or runtime differ"),
    "executable": _Words("their executables do not show what differs"),
}
_LEADS: dict[What, str] = {"flag": "the XLA flag ", "flag-order": "the XLA flag ", "option": "the compile option "}

_UNSTORED: dict[Reason, _Words] = {
    "below-threshold": _Words("it {is} below {detail}", "Unset that threshold to cache everything.", "a threshold"),
    "host-callback": _Words("it calls {detail}", "Remove the callback, or use JAX 0.11.2 or later.", "a host callback"),
    "not-writer": _Words(
        "only process 0 of a multi-process job writes",
        "Give all processes one shared directory; what only other processes compile is never cached.",
    ),
    "read-only": _Words("the cache {is} read-only", "Warm the cache where it can be written."),
    "too-large": _Words("{detail}", "Raise the cap.", "it is larger than the cap"),
}

GROUNDS: dict[Ground, _Words] = {
    "new": _Words("not seen before"),
    "changed": _Words("{causes}"),
    "changed-and-gone": _Words("{causes}, and the entry under the old key is gone"),
    "unpaired": _Words("this call ran it before, but on nothing like {detail}, so what changed cannot be said"),
    "damaged": _Words("its entry was damaged: {detail}", "`jaxcache verify` checks the rest."),
    "removed-as-damaged": _Words("its entry was damaged, and `jaxcache verify --fix` removed it"),
    "no-decoder": _Words("its entry is compressed with zstd, and this environment reads only zlib", _GET_A_DECODER),
    "other-build": _Words(
        "its entry is from another build of this jaxlib version, {builds[0]:.12}, and this is {builds[1]:.12}",
        "Stock JAX would load it, so keep one build to a cache.",
    ),
    "remote-unavailable": _Words(
        "the remote could not be asked: {detail}", "`jaxcache doctor --remote URL` checks it."
    ),
    "pruned": _Words("`jaxcache prune` removed its entry", "`jaxcache pin` protects an entry."),
    "capped": _Words(
        "its entry was evicted to keep the cache under its cap",
        "A larger cap keeps more, and `jaxcache pin` one entry.",
    ),
    "crowded-out": _Words("its entry was dropped at once, because entries in use fill {detail}", "Raise the cap."),
    "vanished": _Words("it was stored before, and something other than jaxcache has removed its entry"),
    "never-stored": _Words("never stored, because {because}"),
    "was-not-stored": _Words("not stored last time, because {because}"),
    "was-failed": _Words("it was asked for before, but could not be stored: {detail}"),
    "no-note": _Words("nothing is on record of this key, or no longer"),
    "unrecorded-namesakes": _Words(
        "the cache has entries of this name, but with no record to compare",
        "`jaxcache diff` shows what their executables reveal.",
    ),
    "lost-namesakes": _Words("this run compiled that name before, but too often for every note to be kept"),
    "newer-reason": _Words("a newer jaxcache gave the reason {detail}"),
    "load-failed": _Words(
        "its entry is there, but could not be loaded: {detail}",
        "`jaxcache verify --load` tries it in a process of its own.",
    ),
    "dump-requested": _Words("XLA was asked for a dump, which only compiling writes in full"),
    "custom-pass": _Words("the program registered a compiler pass, which the key does not show"),
    "unstable-pointer": _Words(f"{{detail}} {_POINTER}", "Take it out once you have looked."),
    "now-not-stored": _Words("not stored, because {because}"),
    "now-crowded-out": _Words("not kept, because entries in use fill {detail}"),
    "now-failed": _Words("not stored: {detail}"),
}


def _constant(delta: Delta) -> str:
    if delta.variable:
        return f"the constant {delta.variable}" + (f" ({delta.name})" if delta.name else "")
    return "a constant" + (f" {delta.name}" if delta.name else "")


def _shown(value: Value, words: _Words) -> str:
    text = words.absent if value is None else value if isinstance(value, str) else words.joiner.join(value)
    return clipped(text) if words.is_clipped else text


def _phrase(delta: Delta) -> str:
    words = DELTAS[delta.what]
    return words.template.format(
        name=delta.name,
        before=_shown(delta.before, words),
        after=_shown(delta.after, words),
        element=delta.element,
        constant=_constant(delta),
        of=f" of {delta.name}" if delta.name else "",
        at=f" at {delta.source}" if delta.source else "",
        used_at=f" used at {delta.source}" if delta.source else "",
    )


def _mark(delta: Delta) -> Mark:
    words = DELTAS[delta.what]
    if delta.what in ("argument-added", "donated", "committed", "now-static"):
        return Mark(_phrase(delta), None, delta.name)
    if delta.what in ("argument-removed", "undonated", "uncommitted", "now-traced"):
        return Mark(_phrase(delta), delta.name, None)
    if delta.what == "large-constant":
        return Mark(_phrase(delta), None, delta.variable or delta.name)
    before, after = (
        _shown(getattr(delta, side), words) if f"{{{side}}}" in words.template else None for side in _SIDES
    )
    return Mark(_phrase(delta), before, after)


def _retyped(deltas: Sequence[Delta]) -> list[str]:
    """Each change gets an example, so that a model's many arrays do not hide the batch behind them."""
    seen: set[object] = set()
    examples = []
    for delta in deltas:
        if not (changes := retyping(str(delta.before), str(delta.after))) <= seen:
            seen |= changes
            examples.append(delta)
    shown = list(dict.fromkeys([*examples, *deltas[:2]]))[: max(min(len(examples), _LISTED_CHANGES), 2)]
    rest = len(deltas) - len(shown)
    return [*map(_phrase, shown), *([f"{rest} more changed too"] if rest else [])]


def _arguments_message(deltas: Sequence[Delta]) -> str:
    counts, added, removed = (
        [_phrase(delta) for delta in deltas if delta.what == what]
        for what in ("argument-count", "argument-added", "argument-removed")
    )
    clauses = _retyped([delta for delta in deltas if delta.what in _RETYPED]) + counts
    clauses += [f"it now takes {listing(added, ', ', 2)}"] if added else []
    clauses += [f"it no longer takes {listing(removed, ', ', 2)}"] if removed else []
    return "; ".join(clauses)


def _message(difference: Difference) -> str:
    first = difference.deltas[0].what
    if first in (*_RETYPED, "argument-count", "argument-added", "argument-removed"):
        return _arguments_message(difference.deltas)
    phrases = list(map(_phrase, difference.deltas))
    is_each_wanted = difference.reason == "constant" and not difference.side_effect
    return _LEADS.get(first, "") + (listing(phrases, limit=_LISTED_CHANGES) if is_each_wanted else listing(phrases))


def _remedy(difference: Difference, *, is_library: bool = False) -> str | None:
    first = difference.deltas[0]
    if difference.is_cure:
        return None
    if first.what == "codec" and first.after == "zlib":
        return _GET_A_DECODER
    if any(delta.what == "argument-weakness" for delta in difference.deltas):
        return _SAME_KIND
    remedy = DELTAS[first.what].remedy
    return _BAKED_IN if is_library and remedy == _PASS_AS_ARGUMENT else remedy


def as_changes(differences: Sequence[Difference], header: Header | None = None) -> list[Change]:
    """`header` is of the later key."""
    is_library = bool(header and library_call(header))
    return [
        Change(
            each.component,
            each.reason,
            _message(each),
            _remedy(each, is_library=is_library),
            each.side_effect,
            tuple(map(_mark, each.deltas[:_MARKED])),
        )
        for each in differences
    ]


def _because(verdict: Verdict) -> str:
    if (words := _UNSTORED.get(verdict.reason)) is None:
        return ""
    detail, verb = verdict.detail or words.absent, "was" if verdict.ground == "was-not-stored" else "is"
    # A history note holds its detail as a clause, in the present tense.
    return words.template.format_map({"detail": detail.replace(" is ", f" {verb} "), "is": verb})


def _clause(verdict: Verdict) -> str:
    return GROUNDS[verdict.ground].template.format(
        detail=verdict.detail,
        builds=verdict.builds,
        because=_because(verdict),
        causes="; ".join(map(_message, causes(verdict.differences))),
    )


def _cure(verdict: Verdict, changes: Sequence[Change]) -> str | None:
    if verdict.is_cured:
        return _NEXT_HITS
    if verdict.ground == "changed":
        remedies = [change.remedy for change in changes if change.remedy and not change.side_effect]
        # To put the arguments on one device also commits them.
        return _KEEP_ON_ONE if _KEEP_ON_ONE in remedies else next(iter(remedies), None)
    if verdict.ground in ("never-stored", "now-not-stored"):
        return _UNSTORED[verdict.reason].remedy
    if verdict.ground == "unstable-pointer" and verdict.detail == "custom_partitioning":
        return _REMOVE_POINTER
    return GROUNDS[verdict.ground].remedy


def as_miss(miss: events.Miss, diagnosis: Diagnosis, header: Header | None) -> Miss:
    key, (verdict, sequel) = miss["key"], diagnosis
    cause = _clause(verdict) + (f"; {_clause(sequel)}" if sequel else "")
    changes = as_changes(verdict.differences, header)
    remedy = (_cure(sequel, ()) if sequel else None) or _cure(verdict, changes)
    function, source, seconds = display_name(header, key), display_source(header), miss["seconds"]
    subject = function + (f" ({source})" if source else "") + (f", {format_seconds(seconds)}" if seconds else "")
    return Miss(
        key=key,
        module=module_of(key),
        reason=verdict.reason,
        message=f"{subject}: {cause}." + (f" {remedy}" if remedy else ""),
        nearest=verdict.nearest,
        changes=changes,
        stored=miss["stored"],
        not_stored=miss["not_stored"],
        function=function,
        source=source,
        seconds=seconds or 0.0,
        cause=cause,
        remedy=remedy,
        count=miss.get("count", 1),
    )

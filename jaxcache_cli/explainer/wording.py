"""Turns a diagnosis, or the differences between two keys, into sentences. The words are in `reasons`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..keys.fields import Header, LibraryCall
from ..keys.masking import is_hidden
from ..keys.names import module_of
from ..keys.signature import is_scalar, retyping
from ..runs import events
from ..units import format_seconds
from ..words import clipped, listing
from . import libraries, reasons
from .function_identity import display_name, display_source, library_call
from .reasons import RETYPING, Cause, Delta, Diagnosis, Difference, Reason, Value, What, Words, root_causes

_LISTED_CHANGES = 6
_MARKED = 512
_SAME_KIND = "A Python scalar has a weak type and an array does not: always pass the same kind."
_BAKED_IN = "into the program, so each new value is compiled again."
_JIT_THE_CALLER = "If it changes often, jit the caller and pass it as an ordinary argument."
_OF_ARGUMENTS = (What.ARGUMENT_WEAKNESS, What.COMMITTED, What.UNCOMMITTED, What.DEVICES_USED)
_LEAVES = (What.ARGUMENT_COUNT, What.ARGUMENT_ADDED, What.ARGUMENT_REMOVED)


class Mark(NamedTuple):
    """A phrase of a message, and the parts of it that say what went and what came."""

    phrase: str
    before: str | None
    after: str | None


@dataclass(frozen=True)
class Change:
    """A difference between two keys, in words."""

    component: str
    reason: Reason
    message: str
    remedy: str | None = None
    side_effect: bool = False
    marks: Sequence[Mark] = field(default=(), repr=False)


@dataclass(frozen=True)
class ExplainedMiss:
    """A miss with its reason and its cure, in words."""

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
    test: str | None = None
    rank: int | None = None
    """None outside a multi-process job."""


def _constant(delta: Delta) -> str:
    if delta.variable:
        return f"the constant {delta.variable}" + (f" ({delta.name})" if delta.name else "")
    return "a constant" + (f" {delta.name}" if delta.name else "")


def _shown(value: Value, words: Words) -> str:
    text = words.absent if value is None else value if isinstance(value, str) else words.joiner.join(value)
    return clipped(text) if words.is_clipped else text


def _phrase(delta: Delta) -> str:
    words = delta.what.value
    before, after = _shown(delta.before, words), _shown(delta.after, words)
    if None in (delta.before, delta.after):
        edit = f"{after} was added" if delta.after else f"{before} was removed"
    else:
        edit = f"{before} became {after}"
    return words.template.format(
        name=delta.name,
        before=before,
        after=after,
        changed="changed"
        if is_hidden(delta.before) and is_hidden(delta.after)
        else f"changed from {before} to {after}",
        edit=edit,
        element=delta.element,
        constant=_constant(delta),
        of=f" of {delta.name}" if delta.name else "",
        at=f" at {delta.source}" if delta.source else "",
        used_at=f" used at {delta.source}" if delta.source else "",
    )


def _mark(delta: Delta) -> Mark:
    words, name = delta.what.value, delta.variable or delta.name
    if words.marks_name:
        return Mark(_phrase(delta), None, name) if words.marks_name == "came" else Mark(_phrase(delta), name, None)
    before, after = (_shown(value, words) if value else None for value in (delta.before, delta.after))
    return Mark(_phrase(delta), before, after)


def _retyped(deltas: Sequence[Delta]) -> list[str]:
    """Phrases with one example of each change, so that a model's many arrays do not hide the batch behind them."""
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
    counts, added, removed = ([_phrase(delta) for delta in deltas if delta.what is what] for what in _LEAVES)
    clauses = _retyped([delta for delta in deltas if delta.what in RETYPING]) + counts
    clauses += [f"it now takes {listing(added, ', ', 2)}"] if added else []
    clauses += [f"it no longer takes {listing(removed, ', ', 2)}"] if removed else []
    return "; ".join(clauses)


def _message(difference: Difference) -> str:
    first = difference.deltas[0].what
    if first in (*RETYPING, *_LEAVES):
        return _arguments_message(difference.deltas)
    phrases = list(map(_phrase, difference.deltas))
    is_each_wanted = difference.reason == "constant" and not difference.side_effect
    return first.value.lead + (listing(phrases, limit=_LISTED_CHANGES) if is_each_wanted else listing(phrases))


def _remedy(difference: Difference, header: Header | None) -> str | None:
    first = difference.deltas[0]
    if difference.is_cure:
        return None
    if first.what is What.CODEC and first.after == "zlib":
        return reasons.GET_A_DECODER
    call = library_call(header) if header else None
    if call and call.get("entry") and any(delta.what in _OF_ARGUMENTS for delta in difference.deltas):
        return None  # Those arguments are the library's.
    if any(delta.what is What.ARGUMENT_WEAKNESS for delta in difference.deltas):
        return _SAME_KIND
    return _for_constants(difference.deltas, call) if first.what in reasons.CONSTANTS else first.what.value.remedy


def _for_constants(deltas: Sequence[Delta], call: LibraryCall | None) -> str | None:
    first = deltas[0]
    is_array = not is_scalar(f"{first.name or first.after}")
    if call is None:
        if any(delta.user == "learning-rate" for delta in deltas):
            return libraries.INJECT_RATE
        # A number that a library is given, such as a dropout rate, may have to be known while tracing.
        is_traceable = first.user in ("own", None) or (is_array and first.variable)
        return first.what.value.remedy if is_traceable else f"A library that is called there bakes it {_BAKED_IN}"
    entry = call.get("entry")
    if first.user == "own" and not entry:
        return _JIT_THE_CALLER
    is_librarys = entry and first.user == "library" and not first.variable
    lead = f"The call of {libraries.describe_entry(entry)} there bakes it" if entry and is_librarys else "It is baked"
    cure = libraries.cure_for_data(entry, call["name"]) if is_array else None
    return " ".join(filter(None, [lead, _BAKED_IN, cure]))


def as_changes(differences: Sequence[Difference], header: Header | None = None) -> list[Change]:
    """The differences in words. `header` is of the later key."""
    return [
        Change(
            each.component,
            each.reason,
            _message(each),
            _remedy(each, header),
            each.side_effect,
            tuple(map(_mark, each.deltas[:_MARKED])),
        )
        for each in differences
    ]


def _unstored(diagnosis: Diagnosis) -> Words | None:
    specific = reasons.NOT_WRITER.get(diagnosis.detail) if diagnosis.reason == "not-writer" else None
    return specific or reasons.UNSTORED.get(diagnosis.reason)


def _because(diagnosis: Diagnosis) -> str:
    if (words := _unstored(diagnosis)) is None:
        return ""
    detail, verb = diagnosis.detail or words.absent, "was" if diagnosis.cause is Cause.WAS_NOT_STORED else "is"
    return words.template.format_map({"detail": detail, "is": verb})


def _clause(diagnosis: Diagnosis) -> str:
    return diagnosis.cause.value.template.format(
        detail=diagnosis.detail,
        builds=diagnosis.builds,
        because=_because(diagnosis),
        causes="; ".join(map(_message, root_causes(diagnosis.differences))),
    )


def _cure(diagnosis: Diagnosis, header: Header | None) -> str | None:
    usual = diagnosis.cause.value.remedy
    if diagnosis.is_cured:
        return "The next run will hit."
    if diagnosis.cause is Cause.CHANGED:
        # To put the arguments on one device also commits them, so that cure comes first.
        causes = sorted(root_causes(diagnosis.differences), key=lambda each: each.deltas[0].what != What.DEVICES_USED)
        return next(filter(None, (_remedy(each, header) for each in causes)), None)
    if diagnosis.cause in (Cause.NEVER_STORED, Cause.NOW_NOT_STORED) and (words := _unstored(diagnosis)):
        return words.remedy
    if diagnosis.cause is Cause.UNSTABLE_POINTER and diagnosis.detail == "custom_partitioning":
        return reasons.REMOVE_POINTER
    return usual


def as_miss(
    miss: events.MissEvent, diagnosis: Diagnosis, header: Header | None, rank: int | None = None
) -> ExplainedMiss:
    key, next_time = miss["key"], diagnosis.next_time
    cause = _clause(diagnosis) + (f"; {_clause(next_time)}" if next_time else "")
    remedy = (_cure(next_time, header) if next_time else None) or _cure(diagnosis, header)
    function, source, seconds = display_name(header, key), display_source(header), miss["seconds"]
    entry = call.get("entry") if header and (call := library_call(header)) else None
    subject = (
        function + (f" ({source})" if source else "") + (f" in {libraries.describe_entry(entry)}" if entry else "")
    )
    subject += f", {format_seconds(seconds)}" if seconds else ""
    return ExplainedMiss(
        key=key,
        module=module_of(key),
        reason=diagnosis.reason,
        message=f"{subject}: {cause}." + (f" {remedy}" if remedy else ""),
        nearest=diagnosis.nearest,
        changes=as_changes(diagnosis.differences, header),
        stored=miss["stored"],
        not_stored=miss["not_stored"],
        function=function,
        source=source,
        seconds=seconds or 0.0,
        cause=cause,
        remedy=remedy,
        count=miss.get("count", 1),
        test=miss.get("test"),
        rank=rank,
    )

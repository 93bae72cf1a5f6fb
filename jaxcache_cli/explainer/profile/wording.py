"""Turns a profile's findings into sentences, with their cures."""

from __future__ import annotations

import math
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, cast

from ...keys.fields import LibraryEntry
from ...keys.masking import is_hidden
from ...keys.signature import dtype_of, is_weak, shape_of, tree_of
from ...runs.events import InputChange, InputKind
from ...units import format_seconds, format_size
from ...words import count, listing
from .. import libraries
from .contents import FoldedConstants, LargeConstants, LargeProgram, Repeat, UnrolledLoop
from .findings import (
    DoubleCompile,
    EagerOperations,
    Kind,
    Retraced,
    SlowTrace,
    Varied,
    Waste,
    are_buckets,
)
from .memory import HeldExecutables
from .work import CodeLine, InputValues, VaryingInput


@dataclass(frozen=True)
class Finding:
    """Some waste in a run, with its cure, in words."""

    kind: Kind
    function: str
    source: str | None
    count: int
    seconds: float
    """What the cure would save."""
    message: str
    """Its subject, its account and its remedy."""
    remedy: str
    subject: str = field(repr=False)
    account: str = field(repr=False)
    place: CodeLine | None = field(repr=False)
    """The line to look at."""
    modules: list[str] = field(repr=False)


class _Advice(NamedTuple):
    cause: str
    remedy: str
    keeps_case: bool = False
    """The cause starts with a name, which a sentence must not capitalize."""


_SUBJECTS: dict[InputKind, str] = {
    "static": "the static argument {name}",
    "field": "the static field {name}",
    "closure": "the closed-over {name}",
    "keywords": "what it is passed by keyword",
    "mesh": "the mesh context",
    "placement": "the placement of {name}",
}
_ABSENT: dict[InputKind, str] = {
    "static": "its default",
    "keywords": "nothing",
    "mesh": "none",
    "placement": "uncommitted",
}
_FOR_NUMBERS: dict[InputKind, str] = {
    "static": "Make it an ordinary argument or, if it sets a shape, keep to a few values.",
    "field": "Make it an ordinary field, so that it is traced.",
    "closure": "Define the function once, and pass that as an argument.",
}
_FOR_ANY: dict[InputKind, str] = {
    "argument": "Keep the arguments' structure and types the same from call to call.",
    "placement": "Each placement is a program, so keep to one, or shard one array over the devices.",
    "closure": "Keep to a few values. If it is a decorator's wrapper, functools.wraps tells its functions apart.",
}
_PAD, _BUCKETED = "Pad to a few lengths.", "Those lengths are few or round already."
_VALUES = ("static", "field", "setting", "closure")
_UNKNOWN = _Advice(
    "why JAX's memory cache missed is unknown",
    "Run it with JAX_EXPLAIN_CACHE_MISSES=1, and look for jax.clear_caches().",
)


def _joined(reasons: Iterable[_Advice], more: int | None = 0) -> _Advice:
    """`more` is how many the journal has left out, or None if it does not say."""
    first, *rest = reasons
    return first._replace(cause=listing([each.cause for each in (first, *rest)], limit=2, more=more))


def subject_of(kind: InputKind, name: str) -> str:
    return _SUBJECTS.get(kind, "{name}").format(name=name)


def _shown(kind: InputKind, value: str | None) -> str:
    return _ABSENT.get(kind, "absent") if value is None else f"({value})" if kind == "mesh" else value


def describe_change(change: InputChange) -> str:
    kind, name, before, after = change
    subject = subject_of(kind, name)
    if _is_commitment(change):
        way = "uncommitted to committed" if before is None else "committed to uncommitted"
        return f"{name} went from {way} ({before or after})"
    if before == after:
        return (
            f"{subject} is a new {'object' if _is_object(after) else 'function'} each time, and not equal to the last"
        )
    if is_hidden(before) and is_hidden(after):
        return f"{subject} changed"
    return f"{subject} changed from {_shown(kind, before)} to {_shown(kind, after)}"


def _is_commitment(change: InputChange) -> bool:
    return change[0] == "placement" and None in change[2:]


def _is_object(value: str | None) -> bool:
    """Whether it is stored by its class alone, as in `a Config`. A function is stored by its name."""
    return (value or "").startswith("a ")


def _remedy(change: InputChange) -> str:
    kind, name, before, after = change
    if _is_commitment(change):
        return f"Pass {name} through jax.device_put first, with its device or sharding."
    if before == after:
        return "Make it once and reuse it" + (", or give its class __eq__ and __hash__." if _is_object(after) else ".")
    if kind == "keywords":
        return "Pass the arguments in the same way each time."
    if kind in ("mesh", "setting"):
        return "Warm it up inside the context that it is later called in."
    if is_weak(before) or is_weak(after):
        return f"A Python scalar has a weak type: give {name} a dtype from the start, as in jnp.asarray(x, dtype)."
    return "The program does not depend on that, so keep it the same or leave it out."


def _change(change: InputChange) -> _Advice:
    return _Advice(describe_change(change), _remedy(change), _is_commitment(change) or change[0] not in _SUBJECTS)


def _renewal(waste: Waste, how: str, scope: str | None, detail: Retraced) -> _Advice:
    if any(each.kind == "control-flow" for each in waste.work):
        return _Advice("its body is a new function each time", "Hoist the body out of the call, or jit the caller.")
    if not waste.is_own:
        return _Advice(
            "the call there makes a new function each time",
            "Make that call once and reuse what it gives, or jit the caller.",
        )
    if how == "wrapped":
        return _Advice(
            "jit is given a new wrapper of it each time, such as partial, grad, vmap or a bound method",
            "Wrap and jit it once, and reuse that.",
            keeps_case=True,
        )
    if detail.around and detail.around.function is None:
        return _Advice(
            f"it is defined anew in each turn of the loop at {detail.around.place}",
            "Move it and its jax.jit out of the loop.",
        )
    if detail.around:
        cause = f"it is defined anew in each call of {detail.around.function} ({detail.around.place})"
    else:
        cause = "it is a new function object each time" + (f", defined inside {scope}" if scope else "")
    return _Advice(cause, "Define and jit it once, outside.")


def _renewal_in_library(entry: LibraryEntry, changes: Sequence[InputChange]) -> _Advice:
    called = f"the call of {libraries.describe_entry(entry)} there makes a new function each time"
    given = {name: (text or "").removeprefix("a ") for kind, name, _, text in changes if kind == "given"}
    if "self" in given:
        return _Advice(f"{called}, and is on a new {given['self']} each time", libraries.cure_for_new_self(entry))
    news = listing([f"a new {kind} as {name}" for name, kind in given.items()], ", ")
    return _Advice(called + (f", and is given {news}" if news else ""), libraries.NO_CURE)


def _why_retraced(waste: Waste, detail: Retraced) -> _Advice:
    if (entry := waste.work[0].entry) and detail.changes[:1] and detail.changes[0][0] == "function":
        return _renewal_in_library(entry, detail.changes)
    return _inside_library(waste, _why_traced_again(waste, detail))


def _inside_library(waste: Waste, advice: _Advice, cure: str = libraries.NO_CURE) -> _Advice:
    """The advice, unless it is about a library's own calls, which the user cannot change."""
    if not (entry := waste.work[0].entry):
        return advice
    return _Advice(f"inside the call of {libraries.describe_entry(entry)} there, {advice.cause}", cure)


def _why_traced_again(waste: Waste, detail: Retraced) -> _Advice:
    if detail.twin:
        return _Advice(
            f"it is another function than {detail.twin}, but does the same", "Define and jit it once, and share that."
        )
    if not detail.changes:
        is_outside_jit = waste.work[0].kind in ("eager", "control-flow")
        return _UNKNOWN._replace(remedy="Put the caller under jax.jit.") if is_outside_jit else _UNKNOWN
    kind, how, _, scope = detail.changes[0]
    if kind == "function":
        return _renewal(waste, how, scope, detail)
    return _joined(map(_change, detail.changes), detail.more_changes)


def _variation(varying: VaryingInput) -> _Advice:
    kind, name, values = varying
    subject, shown = subject_of(kind, name), [_shown(kind, value) for value in values]
    if kind == "function":
        return _Advice(
            "it is a new function each time, and closes over something that changes",
            "Define it once, and pass what changes as an argument.",
        )
    if len(values) == 1:
        return _change((kind, name, values[0], values[0]))
    if kind == "argument" and None not in values and len({(dtype_of(each), is_weak(each)) for each in shown}) == 1:
        least, most = (pick(shown, key=lambda each: math.prod(shape_of(each))) for pick in (min, max))
        return _Advice(f"{name} was {least} to {most}", _BUCKETED if are_buckets(values) else _PAD, keeps_case=True)
    cause = f"{subject} was {shown[0]}, then {listing(shown[1:], ', ', 2)}"
    is_traceable = kind in _FOR_NUMBERS and all(re.fullmatch(r"-?[\d.]+(e[-+]\d+)?", text) for text in values if text)
    remedy = _FOR_NUMBERS[kind] if is_traceable else _FOR_ANY.get(kind, "Keep to a few values.")
    return _Advice(cause, remedy, keeps_case=kind not in _SUBJECTS)


def _why_varied(detail: Varied) -> _Advice:
    if not (inputs := detail.inputs):
        return _Advice(
            "what varies is unknown", "`jaxcache why --all` after a cold run compares the programs themselves."
        )
    most = [each for each in inputs if len(each.values) * 2 > len(inputs[0].values)]
    advice = sorted(
        map(_variation, most if len(inputs[0].values) > 1 else inputs[:1]), key=lambda each: each.remedy == _BUCKETED
    )
    return _joined(advice, 0 if detail.is_complete else None)


def _why_constants(detail: LargeConstants) -> _Advice:
    cause = f"it closes over or builds {listing(detail.types, ', ', 2)}, which every start lowers, hashes and loads"
    return _Advice(cause, "Pass them as arguments." if detail.types[1:] else "Pass it as an argument.")


def _why_unrolled(detail: UnrolledLoop) -> _Advice:
    line = str(detail.place) + ("" if detail.is_current else ", as the file was when this was compiled,")
    share = f"{detail.share:.0%} of {detail.operations:,} operations"
    return _Advice(
        f"{line} repeats {detail.repeats:,} times, and its loop makes {share}",
        "Use jax.lax.scan or fori_loop, or vmap if the turns are independent.",
        keeps_case=True,
    )


def _repeat(repeat: Repeat, operations: int) -> str:
    name, times = repeat.function.replace(".<locals>", ""), f"{repeat.times:,}"
    if repeat.how == "loop":
        cause = f"the {times} turns of the loop at {repeat.place}"
    else:
        cause = f"{times} {'calls' if repeat.how == 'calls' else 'runs'} of {name} ({repeat.place})"
    return f"{cause} make {repeat.operations / operations:.0%}"


def _why_large(detail: LargeProgram) -> _Advice:
    causes, first = [_repeat(each, detail.operations) for each in detail.repeats], detail.repeats[0]
    remedy = {
        "scan": "Each needs the last one's result, so use jax.lax.scan.",
        "vmap": "They are independent, so stack their inputs and use jax.vmap.",
        "either": "Use jax.lax.scan, or vmap if they are independent.",
        "jit": f"Put {listing([each.function.rpartition('.')[2] for each in detail.repeats], ' and ')} under jax.jit, "
        "to be traced and lowered once.",
    }[detail.cure]
    if detail.follower:
        place, made = detail.follower
        causes.append(
            f"{place}, which repeats at least {first.times:,} times too, makes {made / detail.operations:.0%}"
        )
        remedy += " If that line goes over each turn's arrays, as an optimizer does, stacking them shrinks it too."
    return _Advice("; ".join(causes), remedy)


def _why_folded(detail: FoldedConstants) -> _Advice:
    arrays = listing(detail.types, ", ", 2)
    return _Advice(
        f"{detail.place or 'it'} has operations that need no argument, so XLA worked out {arrays} as it compiled",
        "Pass the arrays that it starts from as arguments, or give jit "
        'compiler_options={"xla_disable_hlo_passes": "constant_folding"}.',
        keeps_case=bool(detail.place),
    )


def _why_held(detail: HeldExecutables) -> tuple[str, _Advice]:
    if detail.resource == "mappings":
        taken = f"{detail.used:,} of the {detail.room:,} memory mappings that Linux leaves for them"
    else:
        taken = f"{format_size(detail.used)} of the {format_size(detail.room)} that is left for them"
    holders = [
        f"{each.function if place else 'It'} has {each.executables:,}" for place, each in enumerate(detail.holders)
    ]
    end = detail.executables * detail.room // detail.used
    if detail.is_in_tests:
        remedy = "Call jax.clear_caches() in a fixture after each module."
    elif detail.holders[0].executables * 2 > detail.executables:
        remedy = "Keep to fewer variants, or call its clear_cache() or jax.clear_caches() now and then."
    else:
        remedy = "Call jax.clear_caches() now and then."
    advice = _Advice(
        f"at about {end:,} the process runs out. {listing(holders, ', ')}",
        f"{remedy} One that is needed again is loaded.",
    )
    return f"{detail.executables:,} executables are alive, and take {taken}", advice


def _why_slow(waste: Waste, detail: SlowTrace) -> _Advice:
    cures = ["Move Python work out of it, and scan what repeats."] * waste.is_own
    if detail.direct_name:
        command = f"`jaxcache run --direct {shlex.quote(detail.direct_name)} -- CMD`"
        cures.insert(0, f"{command} skips the trace from its third run on, if it finds that safe.")
    elif not detail.has_callbacks:  # Those cannot be exported.
        cures.append("Or save" if cures else "Save")
        cures.append("the traced program with jax.export.")
    advice = _Advice("every start does that again, and the cache cannot skip it", " ".join(cures) or libraries.NO_CURE)
    return _inside_library(waste, advice)


def _why_eager(waste: Waste, detail: EagerOperations) -> _Advice:
    cause = f"runs {listing(detail.names, ', ')} outside jit, where each operation and shape is a program"
    if entry := Counter(each.entry and tuple(each.entry) for each in waste.work).most_common(1)[0][0]:
        called = cast(LibraryEntry, entry)
        return _Advice(f"its call of {libraries.describe_entry(called)} {cause}", libraries.cure_for_eager(called))
    return _Advice(
        f"it {cause}",
        "To save up to that much, put what it calls under jax.jit or, if its shapes keep changing, use NumPy.",
    )


def _describe(waste: Waste) -> tuple[str, _Advice]:
    """What happened, and then why, with the cure."""
    detail = waste.detail
    times = "twice" if waste.count == 2 else f"{waste.count:,} times"
    if isinstance(detail, Retraced):
        programs = "one program" if detail.programs == 1 else f"{detail.programs:,} programs"
        return f"traced {times} to {programs}", _why_retraced(waste, detail)
    if isinstance(detail, Varied):
        varied = _why_varied(detail)
        # The lengths inside a library follow from those that it is given.
        cure = {_PAD: "Pad what you give it to a few lengths.", _BUCKETED: _BUCKETED}.get(
            varied.remedy, libraries.NO_CURE
        )
        return count(waste.count, "variant"), _inside_library(waste, varied, cure)
    if isinstance(detail, DoubleCompile):
        return f"compiled {times} for the same shapes", _inside_library(waste, _joined(map(_change, detail.changes)))
    if isinstance(detail, LargeConstants):
        cure = libraries.cure_for_data(waste.work[0].entry, waste.function.name) or libraries.NO_CURE
        return f"{format_size(detail.size)} of constants", _inside_library(waste, _why_constants(detail), cure)
    if isinstance(detail, UnrolledLoop):
        return "an unrolled loop", _why_unrolled(detail)
    if isinstance(detail, LargeProgram):
        return count(detail.operations, "operation"), _why_large(detail)
    if isinstance(detail, FoldedConstants):
        return f"{format_size(detail.size)} of constants folded", _why_folded(detail)
    if isinstance(detail, HeldExecutables):
        return _why_held(detail)
    if isinstance(detail, SlowTrace):
        where = f" in {detail.processes} processes" if detail.processes > 1 else ""
        return f"slow to trace and lower{where}", _why_slow(waste, detail)
    return f"{waste.count:,} small programs", _why_eager(waste, detail)


def _place_to_look(waste: Waste) -> CodeLine | None:
    if isinstance(detail := waste.detail, UnrolledLoop):
        return detail.place if detail.is_current else None
    if isinstance(detail, LargeProgram):
        return detail.repeats[0].place
    return detail.place if isinstance(detail, FoldedConstants) else None


def as_finding(waste: Waste) -> Finding:
    what, (cause, remedy, keeps_case) = _describe(waste)
    function, detail = waste.function, waste.detail
    subject = function.place if isinstance(detail, EagerOperations) else function
    what += "" if isinstance(detail, HeldExecutables) else f", {format_seconds(waste.seconds)}"
    account = f"{what}. {cause if keeps_case else cause[0].upper() + cause[1:]}."
    return Finding(
        kind=waste.kind,
        function=function.name,
        source=function.source,
        count=waste.count,
        seconds=round(waste.seconds, 4),
        message=f"{subject}: {account} {remedy}",
        remedy=remedy,
        subject=str(subject),
        account=account,
        place=_place_to_look(waste) or function.place,
        modules=waste.modules,
    )


def describe_variant(values: InputValues, varying: Sequence[VaryingInput], unlisted: int, *, is_complete: bool) -> str:
    """What sets one variant apart or, if nothing is known to, its first few inputs. It has `unlisted` more of those."""
    apart = [(kind, name) for kind, name, seen in varying if len(seen) > 1 and (kind, name) in values]
    names = [name for name in apart or values if name[0] != "argument" or values[name]]
    # One of each parameter first, since a model's arrays all change together.
    firsts = {tree_of(name): (kind, name) for kind, name in reversed(names)}
    names = sorted(names, key=lambda name: firsts[tree_of(name[1])] != name)
    shown = (
        f"{name or kind}{'=' if kind in _VALUES else ': '}{_shown(kind, values[kind, name])}" for kind, name in names
    )
    return listing(list(shown), ", ", 4, more=(0 if is_complete else None) if apart else unlisted)

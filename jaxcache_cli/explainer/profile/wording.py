"""Turns a profile's findings into sentences, with their cures."""

from __future__ import annotations

import math
import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...keys.masking import is_hidden
from ...keys.signature import dtype_of, is_weak, shape_of
from ...runs.events import InputChange, InputKind
from ...units import format_seconds, format_size
from ...words import count, listing
from .findings import (
    DoubleCompile,
    EagerOperations,
    Kind,
    LargeConstants,
    Retraced,
    SlowTrace,
    UnrolledLoop,
    Varied,
    Waste,
)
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
_VALUES = ("static", "field", "setting", "closure")
_UNKNOWN = _Advice(
    "why JAX's memory cache missed is unknown",
    "Run it with JAX_EXPLAIN_CACHE_MISSES=1, and look for jax.clear_caches().",
)


def _joined(reasons: Iterable[_Advice]) -> _Advice:
    first, *rest = reasons
    return first._replace(cause=listing([each.cause for each in (first, *rest)], limit=2))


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


def _why_retraced(waste: Waste, detail: Retraced) -> _Advice:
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
    return _joined(map(_change, detail.changes))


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
        return _Advice(f"{name} was {least} to {most}", "Pad to a few lengths.", keeps_case=True)
    cause = f"{subject} was {shown[0]}, then {listing(shown[1:], ', ', 2)}"
    is_traceable = kind in _FOR_NUMBERS and all(re.fullmatch(r"-?[\d.]+(e[-+]\d+)?", text) for text in values if text)
    remedy = _FOR_NUMBERS[kind] if is_traceable else _FOR_ANY.get(kind, "Keep to a few values.")
    return _Advice(cause, remedy, keeps_case=kind not in _SUBJECTS)


def _why_varied(inputs: Sequence[VaryingInput]) -> _Advice:
    if not inputs:
        return _Advice(
            "what varies is unknown", "`jaxcache why --all` after a cold run compares the programs themselves."
        )
    most = [each for each in inputs if len(each.values) * 2 > len(inputs[0].values)]
    return _joined(map(_variation, most if len(inputs[0].values) > 1 else inputs[:1]))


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


def _why_slow(waste: Waste, detail: SlowTrace) -> _Advice:
    obstacle = ", once its host callbacks are gone" if detail.has_callbacks else ""
    if detail.may_go_direct:
        remedy = f"Skip the trace with `jaxcache run --direct {shlex.quote(waste.function.name)}`{obstacle}."
        remedy += " Or move Python work out of it, and scan what repeats." * waste.is_own
    else:
        lead = "Move Python work out of it, scan what repeats, or save" if waste.is_own else "Save"
        remedy = f"{lead} the traced program with jax.export{obstacle}."
    return _Advice("every start does that again, and the cache cannot skip it", remedy)


def _why_eager(detail: EagerOperations) -> _Advice:
    return _Advice(
        f"it runs {listing(detail.names, ', ')} outside jit, where each operation and shape is a program",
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
        return count(waste.count, "variant"), _why_varied(detail.inputs)
    if isinstance(detail, DoubleCompile):
        return f"compiled {times} for the same shapes", _joined(map(_change, detail.changes))
    if isinstance(detail, LargeConstants):
        return f"{format_size(detail.size)} of constants", _why_constants(detail)
    if isinstance(detail, UnrolledLoop):
        return "an unrolled loop", _why_unrolled(detail)
    if isinstance(detail, SlowTrace):
        where = f" in {detail.processes} processes" if detail.processes > 1 else ""
        return f"slow to trace and lower{where}", _why_slow(waste, detail)
    return f"{waste.count:,} small programs", _why_eager(detail)


def as_finding(waste: Waste) -> Finding:
    what, (cause, remedy, keeps_case) = _describe(waste)
    function, detail = waste.function, waste.detail
    subject = function.place if isinstance(detail, EagerOperations) else function
    account = f"{what}, {format_seconds(waste.seconds)}. {cause if keeps_case else cause[0].upper() + cause[1:]}."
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
        place=detail.place if isinstance(detail, UnrolledLoop) and detail.is_current else function.place,
        modules=waste.modules,
    )


def describe_variant(values: InputValues, varying: Sequence[VaryingInput]) -> str:
    """What sets one variant apart or, if nothing is known to, its first few inputs."""
    names = [(kind, name) for kind, name, seen in varying if len(seen) > 1 and (kind, name) in values]
    names = [name for name in names or values if name[0] != "argument" or values[name]]
    shown = (
        f"{name or kind}{'=' if kind in _VALUES else ': '}{_shown(kind, values[kind, name])}" for kind, name in names
    )
    return listing(list(shown), ", ", 4)

"""The one place where a profile's findings become sentences, with their cures."""

from __future__ import annotations

import math
import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...keys.fields import WEAK
from ...keys.masking import is_hidden
from ...runs.events import InputChange, InputKind
from ...units import format_seconds, format_size
from ...words import count, listing
from .contents import Constants, Loop
from .findings import Doubled, Eager, Found, Kind, Retraced, SlowTrace, Varied
from .timed import Place
from .variation import Values, Varying


@dataclass(frozen=True)
class Finding:
    kind: Kind
    function: str
    source: str | None
    count: int
    seconds: float
    """What the cure would save."""
    message: str
    """With the function and the remedy."""
    remedy: str
    account: str = field(repr=False)
    """The message without those two."""
    place: Place | None = field(repr=False)
    """The line to look at."""
    modules: list[str] = field(repr=False)


class _Said(NamedTuple):
    cause: str
    remedy: str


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
_SAME_CONTEXT = "Warm it up inside the context that it is later called in."
_UNKNOWN = _Said(
    "why JAX's memory cache missed is unknown",
    "Run it with JAX_EXPLAIN_CACHE_MISSES=1, and look for jax.clear_caches().",
)


def _joined(reasons: Iterable[_Said]) -> _Said:
    first, *rest = reasons
    return _Said(listing([each.cause for each in (first, *rest)], limit=2), first.remedy)


def subject_of(kind: InputKind, name: str) -> str:
    return _SUBJECTS.get(kind, "{name}").format(name=name)


def _shown(kind: InputKind, value: str | None) -> str:
    return _ABSENT.get(kind, "absent") if value is None else f"({value})" if kind == "mesh" else value


def _change(change: InputChange) -> _Said:
    kind, name, before, after = change
    subject = subject_of(kind, name)
    if kind == "placement" and None in (before, after):
        way = "uncommitted to committed" if before is None else "committed to uncommitted"
        return _Said(
            f"{name} went from {way} ({before or after})",
            f"Pass {name} through jax.device_put first, with its device or sharding.",
        )
    if before == after:
        what = "object" if (after or "").startswith("a ") else "function"
        remedy = "Make it once and reuse it" + (", or give its class __eq__ and __hash__." if what == "object" else ".")
        return _Said(f"{subject} is a new {what} each time, and not equal to the last", remedy)
    cause = f"{subject} changed from {_shown(kind, before)} to {_shown(kind, after)}"
    if is_hidden(before) and is_hidden(after):
        cause = f"{subject} changed"
    if kind == "keywords":
        return _Said(cause, "Pass the arguments in the same way each time.")
    if kind in ("mesh", "setting"):
        return _Said(cause, _SAME_CONTEXT)
    if WEAK in f"{before}{after}":
        return _Said(
            cause, f"A Python scalar has a weak type: give {name} a dtype from the start, as in jnp.asarray(x, dtype)."
        )
    return _Said(cause, "The program does not depend on that, so keep it the same or leave it out.")


def describe_change(change: InputChange) -> str:
    return _change(change).cause


def _renewal(found: Found, how: str, scope: str | None, detail: Retraced) -> _Said:
    if any(each.kind == "control-flow" for each in found.work):
        return _Said("its body is a new function each time", "Hoist the body out of the call, or jit the caller.")
    if not found.is_own:
        return _Said(
            "the call there makes a new function each time",
            "Make that call once and reuse what it gives, or jit the caller.",
        )
    if how == "wrapped":
        return _Said(
            "jit is given a new wrapper of it each time, such as partial, grad, vmap or a bound method",
            "Wrap and jit it once, and reuse that.",
        )
    if detail.around and detail.around.function is None:
        return _Said(
            f"it is defined anew in each turn of the loop at {detail.around.place}",
            "Move it and its jax.jit out of the loop.",
        )
    if detail.around:
        cause = f"it is defined anew in each call of {detail.around.function} ({detail.around.place})"
    else:
        cause = "it is a new function object each time" + (f", defined inside {scope}" if scope else "")
    return _Said(cause, "Define and jit it once, outside.")


def _why_retraced(found: Found, detail: Retraced) -> _Said:
    if detail.twin:
        return _Said(
            f"it is another function than {detail.twin}, but does the same", "Define and jit it once, and share that."
        )
    if not detail.changes:
        is_outside_jit = found.work[0].kind in ("eager", "control-flow")
        return _UNKNOWN._replace(remedy="Put the caller under jax.jit.") if is_outside_jit else _UNKNOWN
    kind, how, _, scope = detail.changes[0]
    if kind == "function":
        return _renewal(found, how, scope, detail)
    return _joined(map(_change, detail.changes))


def _elements(text: str) -> int:
    return math.prod(map(int, re.findall(r"\d+", text.partition("[")[2])))


def _variation(varying: Varying) -> _Said:
    kind, name, values = varying
    subject, shown = subject_of(kind, name), [_shown(kind, value) for value in values]
    if kind == "function":
        return _Said(
            "it is a new function each time, and closes over something that changes",
            "Define it once, and pass what changes as an argument.",
        )
    if len(values) == 1:
        return _change((kind, name, values[0], values[0]))
    if kind == "argument" and None not in values and len({text.partition("[")[0] for text in shown}) == 1:
        return _Said(f"{name} was {min(shown, key=_elements)} to {max(shown, key=_elements)}", "Pad to a few lengths.")
    cause = f"{subject} was {shown[0]}, then {listing(shown[1:], ', ', 2)}"
    is_traceable = kind in _FOR_NUMBERS and all(re.fullmatch(r"-?[\d.]+(e[-+]\d+)?", text) for text in values if text)
    return _Said(cause, _FOR_NUMBERS[kind] if is_traceable else _FOR_ANY.get(kind, "Keep to a few values."))


def _why_varied(inputs: Sequence[Varying]) -> _Said:
    if not inputs:
        return _Said(
            "what varies is unknown", "`jaxcache why --all` after a cold run compares the programs themselves."
        )
    most = [each for each in inputs if len(each.values) * 2 > len(inputs[0].values)]
    return _joined(map(_variation, most if len(inputs[0].values) > 1 else inputs[:1]))


def _why_constants(detail: Constants) -> _Said:
    cause = f"it closes over or builds {listing(detail.types, ', ', 2)}, which every start lowers, hashes and loads"
    return _Said(cause, "Pass them as arguments." if detail.types[1:] else "Pass it as an argument.")


def _why_unrolled(detail: Loop) -> _Said:
    line = str(detail.place) + ("" if detail.is_current else ", as the file was when this was compiled,")
    share = f"{detail.share:.0%} of {detail.operations:,} operations"
    return _Said(
        f"{line} repeats {detail.repeats:,} times, and its loop makes {share}",
        "Use jax.lax.scan or fori_loop, or vmap if the turns are independent.",
    )


def _why_slow(found: Found, detail: SlowTrace) -> _Said:
    obstacle = ", once its host callbacks are gone" if detail.has_callbacks else ""
    if detail.may_go_direct:
        remedy = f"Skip the trace with `jaxcache run --direct {shlex.quote(found.function.name)}`{obstacle}."
        remedy += " Or move Python work out of it, and scan what repeats." * found.is_own
    else:
        lead = "Move Python work out of it, scan what repeats, or save" if found.is_own else "Save"
        remedy = f"{lead} the traced program with jax.export{obstacle}."
    return _Said("every start does that again, and the cache cannot skip it", remedy)


def _why_eager(detail: Eager) -> _Said:
    return _Said(
        f"it runs {listing(detail.names, ', ')} outside jit, where each operation and shape is a program",
        "To save up to that much, put what it calls under jax.jit or, if its shapes keep changing, use NumPy.",
    )


def _describe(found: Found) -> tuple[str, _Said]:
    """What happened, and then why, with the cure."""
    detail = found.detail
    times = "twice" if found.count == 2 else f"{found.count:,} times"
    if isinstance(detail, Retraced):
        programs = "one program" if detail.programs == 1 else f"{detail.programs:,} programs"
        return f"traced {times} to {programs}", _why_retraced(found, detail)
    if isinstance(detail, Varied):
        return count(found.count, "variant"), _why_varied(detail.inputs)
    if isinstance(detail, Doubled):
        return f"compiled {times} for the same shapes", _joined(map(_change, detail.changes))
    if isinstance(detail, Constants):
        return f"{format_size(detail.size)} of constants", _why_constants(detail)
    if isinstance(detail, Loop):
        return "an unrolled loop", _why_unrolled(detail)
    if isinstance(detail, SlowTrace):
        where = f" in {detail.processes} processes" if detail.processes > 1 else ""
        return f"slow to trace and lower{where}", _why_slow(found, detail)
    return f"{found.count:,} small programs", _why_eager(detail)


def _sentence(clause: str) -> str:
    """A name of the user's keeps its case."""
    is_ours = re.match(r"(?:its?|the|why|what|every) ", clause)
    return (clause[0].upper() + clause[1:] if is_ours else clause) + "."


def as_finding(found: Found) -> Finding:
    what, (cause, remedy) = _describe(found)
    function, detail = found.function, found.detail
    subject = function.place if isinstance(detail, Eager) else function
    account = f"{what}, {format_seconds(found.seconds)}. {_sentence(cause)}"
    return Finding(
        kind=found.kind,
        function=function.name,
        source=function.source,
        count=found.count,
        seconds=round(found.seconds, 4),
        message=f"{subject}: {account} {remedy}",
        remedy=remedy,
        account=account,
        place=detail.place if isinstance(detail, Loop) and detail.is_current else function.place,
        modules=found.modules,
    )


def signature(values: Values, varying: Sequence[Varying]) -> str:
    """What sets one variant apart or, if nothing is known to, its first few inputs."""
    names = [(kind, name) for kind, name, seen in varying if len(seen) > 1 and (kind, name) in values]
    names = [name for name in names or values if name[0] != "argument" or values[name]]
    shown = (
        f"{name or kind}{'=' if kind in _VALUES else ': '}{_shown(kind, values[kind, name])}" for kind, name in names
    )
    return listing(list(shown), ", ", 4)

"""Words for what differs between two keys, each with its cure."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..keys.fields import Header
from ..keys.masking import is_hidden
from ..words import clipped, listing
from .changes import RETYPING, Delta, Difference, Reason, Value, What
from .identity import library_call
from .programs.signatures import retyping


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


class Words(NamedTuple):
    template: str
    remedy: str | None = None
    absent: str = "none"
    """For a value of None."""
    joiner: str = " and "
    is_clipped: bool = False


_FROM_TO = "changed from {before} to {after}"
_LOCATIONS = "jax_compilation_cache_include_metadata_in_key"
POINTER = "puts a pointer in the key, so each process has a new key"
_REMOVING_POINTERS = "jax_remove_custom_partitioning_ptr_from_cache_key"
REMOVE_POINTER = f"Set {_REMOVING_POINTERS}=True."
_PASS_AS_ARGUMENT = "If it changes often, pass it as an ordinary argument."
_UNHASH_LOCATIONS = "Turn it off unless you profile."
GET_A_DECODER = "Install zstandard here, or run `jaxcache relocate --codec zlib`."
_SAME_KIND = "A Python scalar has a weak type and an array does not: always pass the same kind."
KEEP_ON_ONE = (
    "A function runs where its committed arguments are, or else on the default device: "
    "to keep it in one place, jax.device_put its arguments there."
)
_COMMIT_FIRST = "Pass it through jax.device_put before the first call, with its device or sharding."
_BAKED_IN = "The library bakes it into the program, so each new value is compiled again."
_NUMPYROS_WAY = " MCMC(..., jit_model_args=True) keeps a model's arguments out of it."
_LISTED_CHANGES = 6
_MARKED = 512
_SIDES = ("before", "after")
_PROGRAM_CHANGED = "the program changed{at}: {before} became {after}"

DELTAS: dict[What, Words] = {
    "jaxlib": Words(f"jaxlib {_FROM_TO}", "Pin jaxlib, or warm the cache again."),
    "jaxlib-estimate": Words(f"jaxlib {_FROM_TO}"),
    "build": Words(f"the build of jaxlib {_FROM_TO}", absent="unknown"),
    "backend": Words(f"the backend {_FROM_TO}"),
    "backend-text": Words(f"the backend's version, as JAX hashes it, {_FROM_TO}", is_clipped=True),
    "hardware": Words(f"the devices {_FROM_TO}", "Entries fit only the hardware that compiled them."),
    "topology": Words("the devices have the same names, but their features or their topology differ"),
    "devices-used": Words("it moved from {before} to {after}", KEEP_ON_ONE),
    "flag": Words(f"{{name}} {_FROM_TO}", absent="unset", is_clipped=True),
    "flag-order": Words(
        "{name} is repeated in another order: it was {before}, and is now {after}", joiner=" then ", is_clipped=True
    ),
    "flags": Words("the XLA flags changed"),
    "input-file": Words("what --{name} names has changed"),
    "option": Words(f"{{name}} {_FROM_TO}", absent="unset", is_clipped=True),
    "options": Words("the compile options that JAX sets for each program changed"),
    "custom-hook": Words(f"cache_key.custom_hook {_FROM_TO}", is_clipped=True),
    "xla-caches": Words("XLA's own caches were turned {after} (jax_persistent_cache_enable_xla_caches)"),
    "cache-path": Words(
        f"the cache's path, which this JAX hashes, {_FROM_TO}", "Spell it the same way, or run `jaxcache relocate`."
    ),
    "codec": Words(f"the codec {_FROM_TO}"),
    "component": Words("its {name} changed"),
    "argument-type": Words(f"{{name}} {_FROM_TO}"),
    "argument-weakness": Words(f"{{name}} {_FROM_TO}"),
    "argument-added": Words("{name} ({after})"),
    "argument-removed": Words("{name}"),
    "argument-count": Words("{name} has {after} arrays, not {before}"),
    "now-traced": Words("{name} is no longer static"),
    "now-static": Words("{name} is now static"),
    "argument-order": Words("its arguments come in another order, as happens when one is passed by keyword"),
    "result-type": Words(f"{{name}} {_FROM_TO}"),
    "result-name": Words("{before} is now returned as {after}"),
    "static": Words(
        f"the static argument {{name}} {_FROM_TO}",
        "Each value of a static argument is compiled separately.",
        absent="its default",
    ),
    "setting": Words(f"{{name}} {_FROM_TO}"),
    "committed": Words("{name} went from uncommitted to committed ({after})", _COMMIT_FIRST),
    "uncommitted": Words("{name} went from committed ({before}) to uncommitted", _COMMIT_FIRST),
    "argument-sharding": Words(f"the sharding of {{name}} {_FROM_TO}", absent="unspecified"),
    "result-sharding": Words(f"the sharding of the {{name}} {_FROM_TO}", absent="unspecified"),
    "mesh": Words("the mesh{of} changed from ({before}) to ({after})"),
    "donated": Words("{name} is now donated"),
    "undonated": Words("{name} is no longer donated"),
    "closure": Words(f"the closed-over {{name}} {_FROM_TO}", "Each value that it closes over is compiled separately."),
    "field": Words(f"the static field {{name}} {_FROM_TO}", "Each value of a static field is compiled separately."),
    "closure-type": Words(f"a closed-over array {_FROM_TO}", _PASS_AS_ARGUMENT),
    "constant-type": Words(f"{{constant}}{{used_at}} {_FROM_TO}", _PASS_AS_ARGUMENT),
    "constant": Words(f"{{constant}}{{used_at}} {_FROM_TO}", _PASS_AS_ARGUMENT, is_clipped=True),
    "constant-element": Words(
        "{constant}{used_at} changed, first at element {element}, from {before} to {after}", _PASS_AS_ARGUMENT
    ),
    "large-constant": Words("the values of {constant}{used_at} changed", _PASS_AS_ARGUMENT),
    "precision": Words("the dtype that it computes in changed{at} from {before} to {after}"),
    "operation": Words(_PROGRAM_CHANGED),
    "operation-from-same-source": Words(
        _PROGRAM_CHANGED,
        "Its source did not change, so tracing depends on something else, such as an option or an object's attribute.",
    ),
    "operation-order": Words(
        _PROGRAM_CHANGED,
        "Its source did not change, and it has the same operations in another order. "
        "If it loops over a set, sort that, or fix PYTHONHASHSEED.",
    ),
    "helper-numbers": Words(
        "the two programs differ only in the numbering of their helper functions, such as {before} and {after}",
        "That follows from what JAX had traced and kept before, so do the same work in the same order.",
    ),
    "callback-address": Words("its key holds the address of {after}", absent="a host callback"),
    "partitioning-address": Words(f"custom_partitioning{{at}} {POINTER}", REMOVE_POINTER),
    "pointers-removed": Words(f"{_REMOVING_POINTERS} was turned on"),
    "locations-hashed": Words(f"{_LOCATIONS} was turned on"),
    "locations-unhashed": Words(f"{_LOCATIONS} was turned off"),
    "moved": Words(f"{{before}} moved to {{after}}, and {_LOCATIONS} hashes that", _UNHASH_LOCATIONS, "unknown"),
    "callers": Words(
        f"the path or the callers of {{after}} changed, and {_LOCATIONS} hashes that", _UNHASH_LOCATIONS, "its code"
    ),
    "module": Words("the module changed, but the records do not show where"),
    "target": Words("it {before}, and the other {after}", absent="does not say"),
    "target-features": Words("the devices' features or runtime differ"),
    "executable": Words("their executables do not show what differs"),
}
_LEADS: dict[What, str] = {"flag": "the XLA flag ", "flag-order": "the XLA flag ", "option": "the compile option "}


def _constant(delta: Delta) -> str:
    if delta.variable:
        return f"the constant {delta.variable}" + (f" ({delta.name})" if delta.name else "")
    return "a constant" + (f" {delta.name}" if delta.name else "")


def _shown(value: Value, words: Words) -> str:
    text = words.absent if value is None else value if isinstance(value, str) else words.joiner.join(value)
    return clipped(text) if words.is_clipped else text


def _phrase(delta: Delta) -> str:
    words = DELTAS[delta.what]
    template = words.template
    if is_hidden(delta.before) and is_hidden(delta.after):
        template = template.replace(_FROM_TO, "changed")
    if template == _PROGRAM_CHANGED and None in (delta.before, delta.after):
        template = "the program changed{at}: " + ("{after} was added" if delta.after else "{before} was removed")
    return template.format(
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
        _shown(getattr(delta, side), words) if f"{{{side}}}" in words.template and getattr(delta, side) else None
        for side in _SIDES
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
    clauses = _retyped([delta for delta in deltas if delta.what in RETYPING]) + counts
    clauses += [f"it now takes {listing(added, ', ', 2)}"] if added else []
    clauses += [f"it no longer takes {listing(removed, ', ', 2)}"] if removed else []
    return "; ".join(clauses)


def message_of(difference: Difference) -> str:
    first = difference.deltas[0].what
    if first in (*RETYPING, "argument-count", "argument-added", "argument-removed"):
        return _arguments_message(difference.deltas)
    phrases = list(map(_phrase, difference.deltas))
    is_each_wanted = difference.reason == "constant" and not difference.side_effect
    return _LEADS.get(first, "") + (listing(phrases, limit=_LISTED_CHANGES) if is_each_wanted else listing(phrases))


def _remedy(difference: Difference, library_file: str | None) -> str | None:
    first = difference.deltas[0]
    if difference.is_cure:
        return None
    if first.what == "codec" and first.after == "zlib":
        return GET_A_DECODER
    if any(delta.what == "argument-weakness" for delta in difference.deltas):
        return _SAME_KIND
    remedy = DELTAS[first.what].remedy
    if library_file and remedy == _PASS_AS_ARGUMENT:
        is_data = library_file == "numpyro/util.py" and not f"{first.name or first.after}".endswith("[]")
        return _BAKED_IN + _NUMPYROS_WAY * is_data
    return remedy


def as_changes(differences: Sequence[Difference], header: Header | None = None) -> list[Change]:
    """`header` is of the later key."""
    call = library_call(header) if header else None
    return [
        Change(
            each.component,
            each.reason,
            message_of(each),
            _remedy(each, call["file"] if call else None),
            each.side_effect,
            tuple(map(_mark, each.deltas[:_MARKED])),
        )
        for each in differences
    ]

"""Words for a request that `forbid_compiles` has caught."""

from __future__ import annotations

from ..hooks.guard import UnexpectedCompile
from ..runs.events import InputChange
from ..words import listing
from .profile.wording import describe_change, subject_of
from .profile.work import function_id

_LISTED_ARGUMENTS = 8
_OF_THE_CALL = {
    "defined": "it is a new function object",
    "wrapped": "jit is given a new wrapper of it",
    "structure": "the structure of its arguments changed, or a static field in them",
    "statics": "a static argument changed",
}


def _cause(change: InputChange) -> str:
    kind, name, before, after = change
    if kind == "argument" and None in (before, after):
        return f"{name}, of type {before or after}, is {'gone' if before else 'new'}"
    if kind == "function":
        return _OF_THE_CALL[name]
    if before == after:
        return f"{subject_of(kind, name)} is another object, which is not equal to the earlier one"
    return describe_change(change)


def _without_changes(request: UnexpectedCompile, *, has_earlier: bool) -> str:
    arguments = [f"{each.name}: {each.type}" for each in request.signature.arguments]
    arguments += [f"{name}={value}" for name, value in request.signature.statics or ()]
    call = f"it is called with {listing(arguments, ', ', _LISTED_ARGUMENTS)}. " if arguments else ""
    rest = "What differs from its earlier calls is unknown." if has_earlier else "No earlier call of it is known."
    if not has_earlier and (scope := request.scope()):
        rest += f" Each call of {scope} defines it anew."
    return call + (rest if call else rest[0].lower() + rest[1:])


def describe(request: UnexpectedCompile, verb: str) -> str:
    changes = request.changes()
    if changes:
        cause = f"{listing(list(map(_cause, changes)))}."
    else:
        cause = _without_changes(request, has_earlier=changes is not None)
    outside = " outside jit" if request.function["kind"] == "eager" else ""
    return f"{function_id(request.function)} {verb}{outside}: {cause}"

"""Checks JSON against the TypedDict that describes it, so that no list of required fields is kept by hand.

The hooks read records and journals too, and have no validation library. Later releases add fields and kinds, so a
field that the type lacks is kept, and a Literal takes any string.
"""

from __future__ import annotations

import functools
import json
import sys
from collections.abc import Callable
from types import UnionType
from typing import (
    Any,
    Literal,
    TypedDict,
    TypeGuard,
    TypeVar,
    Union,
    get_args,
    get_origin,
    get_type_hints,
    is_typeddict,
)

T = TypeVar("T")
_Test = Callable[[Any], bool]


class Versioned(TypedDict):
    """All that can be counted on in what a later release wrote."""

    version: int


def fits(value: object, kind: type[T]) -> TypeGuard[T]:
    return _test(kind)(value)  # type: ignore[arg-type]


def from_json(data: str | bytes, kind: type[T]) -> T | None:
    """The value, or None unless it is JSON of that type."""
    try:
        value = json.loads(data)
    except (ValueError, RecursionError):
        return None
    return value if fits(value, kind) else None


@functools.cache
def _test(kind: Any) -> _Test:
    if is_typeddict(kind):
        return _fields_test(kind)
    container, parts = get_origin(kind), get_args(kind)
    if container in (Union, UnionType):
        return _union_test(parts)
    if container is list:
        item = _test(parts[0])
        return lambda value: isinstance(value, list) and all(map(item, value))
    if container is dict:
        item = _test(parts[1])
        return lambda value: isinstance(value, dict) and all(map(item, value.values()))
    if container is tuple:
        tests = list(map(_test, parts))
        return lambda value: (
            isinstance(value, list)
            and len(value) == len(tests)
            and all(test(part) for test, part in zip(tests, value, strict=True))
        )
    if kind is float:
        return lambda value: isinstance(value, (int, float)) and abs(value) <= sys.float_info.max
    accepted: Any = str if container is Literal else object if kind is Any else kind
    return lambda value: isinstance(value, accepted)


def _fields_test(kind: Any) -> _Test:
    tests = {name: _test(hint) for name, hint in get_type_hints(kind).items()}
    return lambda value: (
        isinstance(value, dict)
        and value.keys() >= kind.__required_keys__
        and all(tests[name](field) for name, field in value.items() if name in tests)
    )


def _union_test(members: tuple[Any, ...]) -> _Test:
    """A test that tells TypedDicts apart by their `kind`. A kind that is not known must fit the first."""
    shaped = list(filter(is_typeddict, members))
    by_kind = {name: _test(each) for each in shaped for name in get_args(get_type_hints(each).get("kind"))}
    others = [_test(each) for each in members if each not in shaped[1:]]

    def test(value: Any) -> bool:
        chosen = by_kind.get(str(value.get("kind"))) if isinstance(value, dict) else None
        return chosen(value) if chosen else any(other(value) for other in others)

    return test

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
_hints = functools.cache(get_type_hints)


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


def _plain_types(kind: Any) -> set[type]:
    """Types that fit whatever their value, which spares most fields a call."""
    if get_origin(kind) in (Union, UnionType):
        return set[type]().union(*map(_plain_types, get_args(kind)))
    return {str} if get_origin(kind) is Literal else {kind} if kind in (str, int, bool, type(None)) else set()


def _fields_test(kind: Any) -> _Test:
    hints, required = _hints(kind), kind.__required_keys__
    tests = {name: (_plain_types(hint), _test(hint)) for name, hint in hints.items()}

    def test(value: Any) -> bool:
        if not (isinstance(value, dict) and value.keys() >= required):
            return False
        for name, field in value.items():
            if (known := tests.get(name)) and type(field) not in known[0] and not known[1](field):
                return False
        return True

    return test


def _union_test(members: tuple[Any, ...]) -> _Test:
    """A test that tells TypedDicts apart by their `kind`. A kind that is not known must fit the first."""
    shaped = list(filter(is_typeddict, members))
    by_kind = {name: _test(each) for each in shaped for name in get_args(_hints(each).get("kind"))}
    others = [_test(each) for each in members if each not in shaped[1:]]
    plain = set[type]().union(*map(_plain_types, members))

    def test(value: Any) -> bool:
        chosen = by_kind.get(str(value.get("kind"))) if isinstance(value, dict) else None
        return chosen(value) if chosen else type(value) in plain or any(other(value) for other in others)

    return test

"""A call's signature, and how two calls are compared. The hooks, the explainer and the commands all use these.

A type is held as the text that records and journals store, such as `f32[8,4]` or `weakly typed f32[]`.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from .fields import WEAK

K = TypeVar("K")
V = TypeVar("V")


class Argument(NamedTuple):
    """One array that a function takes or returns."""

    name: str | None
    type: str
    sharding: str | None = None
    donated: bool = False
    committed: bool | None = None
    """None where it is not known."""

    def __str__(self) -> str:
        return " ".join(
            filter(None, (self.name and f"{self.name}:", self.type, self.sharding, "donated" * self.donated))
        )


class Signature(NamedTuple):
    """What a function is compiled for."""

    arguments: tuple[Argument, ...]
    statics: tuple[tuple[str, str], ...] | None = None
    """The static arguments' names and values. None where they are not known, as from an executable."""
    results: tuple[Argument, ...] = ()

    def described(self) -> dict[str, str]:
        """Each argument in words, by name. The static ones come last."""
        statics = {name: f"{name}={value}" for name, value in self.statics or ()}
        return {name: str(argument) for name, argument in by_name(self.arguments).items()} | statics

    def describe_arguments(self) -> str:
        return ", ".join(self.described().values()) or "no arguments"

    def __str__(self) -> str:
        return self.describe_arguments() + (f" -> {', '.join(map(str, self.results))}" if self.results else "")


def labels(arguments: Sequence[Argument], noun: str = "argument") -> list[str]:
    """The name of each argument. One that has none is called by its position."""
    return [argument.name or f"{noun} {index}" for index, argument in enumerate(arguments)]


def by_name(arguments: Sequence[Argument], noun: str = "argument") -> dict[str, Argument]:
    return dict(zip(labels(arguments, noun), arguments, strict=True))


def types_by_name(arguments: Sequence[Argument], noun: str = "argument") -> dict[str, str]:
    return {name: argument.type for name, argument in by_name(arguments, noun).items()}


def tree_of(name: str) -> str:
    """The parameter that a leaf came in: `params` for `params['w']`."""
    return re.split(r"[\[.]", name)[0]


def differences(before: Mapping[K, V], after: Mapping[K, V]) -> list[tuple[K, V | None, V | None]]:
    """The name and both values of each input that differs between two calls, with None where a call lacks it.

    They come in the order of `after`, and then those that only `before` has.
    """
    return [(name, was, now) for name in {**after, **before} if (was := before.get(name)) != (now := after.get(name))]


def shared_differences(before: Mapping[K, V], after: Mapping[K, V]) -> list[tuple[K, V, V]]:
    """The `differences` among the inputs that both calls have. For where a missing one was only not noted."""
    names = (name for name, _, _ in differences(before, after) if name in before and name in after)
    return [(name, before[name], after[name]) for name in names]


def type_differences(before: Sequence[Argument], after: Sequence[Argument]) -> list[tuple[int, str, str]]:
    """The position and both types of each array whose type differs, for lists in which names do not count."""
    was, now = ({index: each.type for index, each in enumerate(arrays)} for arrays in (before, after))
    return shared_differences(was, now)


def is_weak(kind: str | None) -> bool:
    """Whether it is the type of a Python scalar."""
    return kind is not None and kind.startswith(WEAK)


def is_scalar(kind: str) -> bool:
    return kind.endswith("[]")


@functools.lru_cache(maxsize=4096)
def dtype_of(kind: str) -> str:
    return kind.removeprefix(WEAK).partition("[")[0]


@functools.lru_cache(maxsize=4096)
def shape_of(kind: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", kind.partition("[")[2])))


def unsized(kind: str) -> tuple[str, int]:
    """What a type keeps when only its lengths change: its dtype and its rank."""
    return dtype_of(kind), len(shape_of(kind))


def resizing(types: Iterable[tuple[str, str]]) -> set[tuple[int, int]]:
    """Each length that changed, before and after."""
    shapes = ((shape_of(old), shape_of(new)) for old, new in types if old != new)
    return {(a, b) for old, new in shapes for a, b in zip(old, new, strict=False) if a != b}


def retyping(old: str, new: str) -> set[object]:
    """The changes that lead from one type to another. A new batch size is the same change in each array that has it."""
    found: set[object] = {*resizing([(old, new)])} if len(shape_of(old)) == len(shape_of(new)) else {"rank"}
    if dtype_of(old) != dtype_of(new):
        return found | {(dtype_of(old), dtype_of(new))}
    return found or ({"weakness"} if old != new else set())

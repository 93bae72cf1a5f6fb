"""Finds the variables of the program that a module's constants came from, by their values."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from itertools import islice
from types import FrameType
from typing import Any

from ...debug import swallowing
from ..jax import mlir
from .closure import closed_over
from .origin import users_frames

_ARRAY_CONSTANT = re.compile(r"\.constant dense(?:<\[|_resource)")
_VARIABLES = 4096
_TRIED = 8
_FEWEST_ELEMENTS = 5
_LARGEST_DICT = 64


def _variables(function: object, frame: FrameType | None) -> Iterator[tuple[str, object, int]]:
    """Each with the fewest elements that it must have. A tiny array that it does not read may be equal by chance."""
    scopes = [own := closed_over(function)]
    for each in users_frames(frame):
        # Before 3.13, reading a frame's locals changes the dict that the program's own `locals()` gave it.
        scopes += [dict(each.f_locals)] if sys.version_info >= (3, 13) else []
        scopes.append(each.f_globals)
    for scope in {id(scope): scope for scope in scopes}.values():
        fewest = 2 if scope is own else _FEWEST_ELEMENTS
        for name, value in list(scope.items()):
            if type(name) is str and not name.startswith("_"):
                yield name, value, fewest
                if type(value) is dict and len(value) <= _LARGEST_DICT:
                    yield from (
                        (f"{name}[{key!r}]", item, fewest) for key, item in list(value.items()) if type(key) is str
                    )


def _holds(array: Any, constant: Any) -> bool:
    """It reads a JAX array only where that takes no wait and no copy, as on a CPU.

    Asking a deleted one whether it is ready kills the process.
    """
    numpy = sys.modules["numpy"]
    with swallowing(TypeError, ValueError, BufferError, RuntimeError), numpy.errstate(all="ignore"):
        if type(array) is numpy.ndarray or (not array.is_deleted() and array.is_ready()):
            own, theirs = numpy.asarray(memoryview(array)), numpy.asarray(memoryview(constant))
            cast = own.astype(theirs.dtype, casting="same_kind", copy=False)
            return bool(numpy.array_equal(cast, theirs, equal_nan=True))
    return False


def constant_names(module: Any, text: str, function: object, frame: FrameType | None) -> dict[str, str]:
    """By each constant's place among the module's."""
    if not _ARRAY_CONSTANT.search(text):
        return {}
    arrays: dict[tuple[int, ...], list[tuple[str, Any]]] = {}
    value: Any
    for name, value, fewest in islice(_variables(function, frame), _VARIABLES):
        if (
            type(value) is sys.modules["numpy"].ndarray or type(value).__name__ == "ArrayImpl"
        ) and value.size >= fewest:
            arrays.setdefault(tuple(value.shape), []).append((name, value))
    names = {}
    for place, constant in enumerate(mlir.constants(module) if arrays else ()):
        alike = [] if constant.is_splat else arrays.get(tuple(constant.type.shape), [])[:_TRIED]
        if found := next((name for name, array in alike if _holds(array, constant)), None):
            names[str(place)] = found
    return names

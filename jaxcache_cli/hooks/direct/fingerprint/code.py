"""A digest of what a piece of code does, which is the same wherever its file is and whatever line it starts on."""

from __future__ import annotations

from collections.abc import Iterator
from types import CodeType

from .rows import hashed


def _constant(value: object) -> object:
    if type(value) is CodeType:
        return [digest_of(value)]
    if type(value) is frozenset:
        return ["set", *sorted(hashed(_constant(each)) for each in value)]
    if type(value) is slice:
        return ["slice", value.start, value.stop, value.step]
    return tuple(map(_constant, value)) if type(value) is tuple else value


def digest_of(code: CodeType) -> bytes:
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    names = code.co_name, code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    return hashed((code.co_code, code.co_exceptiontable, counts, names, _constant(code.co_consts)))


def with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from with_inner(constant)

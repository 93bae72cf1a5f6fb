"""Finds the executable in a pickle from `jax.experimental.serialize_executable`, without unpickling anything."""

from __future__ import annotations

import pickletools

from ..errors import TruncatedError, UnsupportedError
from .wire import MAX_FIELDS

_MAX_NESTING = 4
_OPCODES = {ord(opcode.code): opcode for opcode in pickletools.opcodes}
_LENGTH_WIDTHS = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_BOOKKEEPING = {"MEMOIZE", "FRAME", "BINPUT", "LONG_BINPUT"}


def is_pickle(data: memoryview) -> bool:
    return len(data) > 2 and data[0] == 0x80 and 2 <= data[1] <= 5


def find_executable(data: memoryview, depth: int = 0) -> memoryview | None:
    """The executable, found by pickletools' table of opcodes. Its `genops` would copy gigabytes at each level."""
    position, after_marker = 0, False
    for _ in range(10 * MAX_FIELDS):
        if position >= len(data):
            raise TruncatedError("the pickle is cut short")
        opcode = _OPCODES.get(data[position])
        if opcode is None or opcode.name == "STOP":
            return None
        argument, position = _read_argument(data, position + 1, opcode)
        if "BYTES" in opcode.name:
            if after_marker:
                return argument
            nested = is_pickle(argument) and bytes(argument[-1:]) == b"." and depth < _MAX_NESTING
            if nested and (found := find_executable(argument, depth + 1)) is not None:
                return found
        if opcode.name not in _BOOKKEEPING:
            after_marker = "UNICODE" in opcode.name and bytes(argument[:5]) == b"exec"
    raise UnsupportedError(f"the pickle has more than {10 * MAX_FIELDS:,} opcodes, which is the limit")


def _read_argument(data: memoryview, start: int, opcode: pickletools.OpcodeInfo) -> tuple[memoryview, int]:
    length = opcode.arg.n if opcode.arg else 0
    if length == pickletools.UP_TO_NEWLINE:
        lines = 2 if opcode.name in ("GLOBAL", "INST") else 1
        length = sum(len(line) + 1 for line in bytes(data[start : start + 1024]).split(b"\n")[:lines])
    elif width := _LENGTH_WIDTHS.get(length):
        length, start = int.from_bytes(data[start : start + width], "little"), start + width
    if start + length > len(data):
        raise TruncatedError("the pickle is cut short")
    return data[start : start + length], start + length

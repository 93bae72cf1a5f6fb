"""Reads the optimized HLO module inside an executable."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from ..errors import FormatError
from .arrays import Array, is_tuple, leaves, read_array, sharding_leaves
from .wire import Message, decode_text, fields, read_delimited

LARGE_CONSTANT_BYTES = 1024


@dataclass(frozen=True)
class Constant:
    type: str
    size_bytes: int


@dataclass(frozen=True)
class SourceLine:
    file: str
    line: int
    function: str


@dataclass
class Instructions:
    operations: Counter[str] = field(default_factory=Counter)
    custom_calls: set[str] = field(default_factory=set)
    constants: list[Constant] = field(default_factory=list)
    constant_bytes: int = 0


def _opcode(instruction: memoryview) -> bytes:
    """A module can hold a million instructions, so read just the name and the opcode that lead each one."""
    if len(instruction) > 4 and instruction[0] == 0x0A and instruction[1] < 0x80:
        start = instruction[1] + 2
        if start < len(instruction) and instruction[start] == 0x12:
            return bytes(read_delimited(instruction, start + 1)[0][:64])
    return bytes(Message(instruction).blob(2)[:64])


def scan_instructions(hlo: Message) -> Instructions:
    found = Instructions()
    opcodes: Counter[bytes] = Counter()
    for computation in hlo.blobs(3):
        for number, instruction, _ in fields(computation):
            if number != 2 or isinstance(instruction, int):
                continue
            opcode = _opcode(instruction)
            opcodes[opcode] += 1
            if opcode == b"custom-call":
                found.custom_calls.add(Message(instruction).text(28))
            elif opcode == b"constant" and len(instruction) >= LARGE_CONSTANT_BYTES:
                constant = Message(instruction)
                if (size := constant.size(8)) >= LARGE_CONSTANT_BYTES:
                    found.constant_bytes += size
                    found.constants.append(Constant(read_array(None, constant.child(3)).type, size))
    found.operations.update({decode_text(opcode): number for opcode, number in opcodes.items()})
    found.constants.sort(key=lambda constant: -constant.size_bytes)
    return found


def check_instructions(hlo: Message) -> None:
    """Parse every instruction, and so raise if any is broken."""
    for computation in hlo.blobs(3):
        for instruction in Message(computation).blobs(2):
            Message(instruction).child(3)


def _parameter_names(hlo: Message) -> dict[int, str]:
    # The entry computation comes last, as a rule.
    for blob in reversed(hlo.blobs(3)):
        computation = Message(blob)
        if computation.integer(5) == hlo.integer(6):
            parameters = (Message(item) for item in computation.blobs(2) if _opcode(item) == b"parameter")
            return {item.integer(9): item.child(7).text(2).replace("\\'", "'") for item in parameters}
    raise FormatError("the module has no entry computation")


def _paired(shape: Message, sharding: Message | None, partitioned: bool) -> list[tuple[Message, Message | None]]:
    shapes = list(leaves(shape))
    shardings = sharding_leaves(sharding) if sharding is not None and partitioned else []
    if len(shardings) == 1:
        shardings *= len(shapes)
    if partitioned and len(shardings) != len(shapes):
        raise FormatError("the module's shardings do not match its signature")
    return [(item, shardings[index] if shardings else None) for index, item in enumerate(shapes)]


def read_parameters(hlo: Message, partitioned: bool, default_memory: str | None) -> list[Array]:
    names, shardings = _parameter_names(hlo), hlo.children(14)
    donated = {(alias.integer(2), *alias.integers(3)) for alias in hlo.child(8).children(1)}
    donated |= {(donor.integer(1), *donor.integers(2)) for donor in hlo.child(18).children(1)}
    parameters = []
    for number, shape in enumerate(hlo.child(4).children(1)):
        sharding = shardings[number] if number < len(shardings) else None
        # JAX passes a very long argument list as one tuple, whose items have no names.
        tupled = is_tuple(shape)
        for index, pair in enumerate(_paired(shape, sharding, partitioned)):
            name = None if tupled else names.get(number) or None
            is_donated = ((number, index) if tupled else (number,)) in donated
            parameters.append(read_array(name, *pair, is_donated, default_memory))
    return parameters


def read_results(hlo: Message, partitioned: bool, default_memory: str | None) -> list[Array]:
    sharding = hlo.child(12) if 12 in hlo else None
    return [read_array(None, *pair, None, default_memory) for pair in _paired(hlo.child(4, 2), sharding, partitioned)]


def read_sources(hlo: Message) -> list[SourceLine]:
    """The first line that the module names in each Python function."""
    index = hlo.child(17)
    files, functions = dict(enumerate(index.texts(1), 1)), dict(enumerate(index.texts(2), 1))
    first: dict[tuple[str, str], int] = {}
    for location in index.children(3):
        place = files.get(location.integer(1), "?"), functions.get(location.integer(2), "?")
        first[place] = min(first.get(place, location.integer(3)), location.integer(3))
    return [SourceLine(file, line, function) for (file, function), line in first.items()]

"""The optimized HLO module inside an executable: its instructions, array types and shardings."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ..errors import FormatError, UnsupportedError
from .wire import MAX_DEPTH, Message, decode_text, fields, read_delimited

LARGE_CONSTANT_BYTES = 1024
_TUPLE = 13
_DTYPES = dict(
    enumerate(
        [
            *("pred", "s8", "s16", "s32", "s64", "u8", "u16", "u32", "u64", "f16", "f32", "f64", "tuple", "opaque"),
            *("c64", "bf16", "token", "c128", "f8e5m2", "f8e4m3fn", "s4", "u4", "f8e4m3b11fnuz", "f8e5m2fnuz"),
            *("f8e4m3fnuz", "s2", "u2", "f8e4m3", "f8e3m4", "s1", "u1", "f4e2m1fn", "f8e8m0fnu", "buffer"),
            *("f6e3m2fn", "f6e2m3fn"),
        ],
        start=1,
    )
)
# By the memory space in a shape's layout. Space 0 is the platform's default.
_MEMORY_KINDS = {5: "pinned_host", 6: "unpinned_host"}
_REPLICATED, _MAXIMAL, _TUPLE_SHARDING, _TILED, _MANUAL = range(5)


@dataclass(frozen=True)
class Constant:
    type: str
    size_bytes: int
    values: bytes | memoryview = field(default=b"", repr=False, compare=False)
    """As its literal packs them."""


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


@dataclass(frozen=True)
class Array:
    name: str | None
    dtype: str | None
    shape: Sequence[int | str] | None
    """The global shape, not a shard's. A symbolic dimension is a string."""
    sharding: str | None = None
    donated: bool | None = None
    memory_kind: str | None = None

    @property
    def type(self) -> str:
        return f"{self.dtype or '?'}[{'?' if self.shape is None else ','.join(map(str, self.shape))}]"


def _leaves(shape: Message, depth: int = 0) -> Iterator[Message]:
    if depth > MAX_DEPTH:
        raise UnsupportedError(f"a shape is nested more than {MAX_DEPTH} deep, which is the limit")
    if shape.integer(2) != _TUPLE:
        yield shape
        return
    for item in shape.children(4):
        yield from _leaves(item, depth + 1)


def _is_tuple(shape: Message) -> bool:
    return shape.integer(2) == _TUPLE


def _sharding_leaves(sharding: Message) -> list[Message]:
    return sharding.children(5) if sharding.integer(1) == _TUPLE_SHARDING else [sharding]


def _read_array(
    name: str | None,
    shape: Message,
    sharding: Message | None = None,
    donated: bool | None = None,
    default_memory: str | None = None,
) -> Array:
    """The array with its global shape. `shape` is one shard's, and the sharding's tile counts scale it up."""
    dimensions: list[int] | None = shape.integers(3)
    text = None
    if sharding is not None and dimensions is not None:
        text, tiles = read_sharding(sharding)
        if tiles is not None:
            tiles += [1] * len(dimensions)
        dimensions = None if tiles is None else [size * count for size, count in zip(dimensions, tiles, strict=False)]
    space = shape.child(5).integer(8)
    memory_kind = _MEMORY_KINDS.get(space) if space else default_memory
    return Array(name, _DTYPES.get(shape.integer(2)), dimensions, text, donated, memory_kind)


def read_sharding(sharding: Message) -> tuple[str | None, list[int] | None]:
    """Return the sharding in words, and the number of tiles along each leading dimension."""
    if 14 in sharding:
        return _read_named_sharding(sharding.child(14))
    kind = sharding.integer(1)
    if kind == _TILED:
        tiles = sharding.integers(3)
        trailing = len(sharding.integers(8)) or int(bool(sharding.integer(6)))
        tiles = tiles[: len(tiles) - trailing]
        return f"tiled {'x'.join(map(str, tiles))}", tiles
    name = {_REPLICATED: "replicated", _MAXIMAL: "one device", _MANUAL: "manual"}.get(kind)
    return name, [] if name else None


def _read_named_sharding(named: Message) -> tuple[str, list[int]]:
    mesh = [(axis.text(1), axis.integer(2)) for axis in named.child(2).children(1)]
    names, tiles = [], []
    for dimension in named.children(3):
        axes, count = [], 1
        for reference in dimension.children(1)[:MAX_DEPTH]:
            if not 0 <= reference.integer(1) < len(mesh):
                raise FormatError("a sharding names an axis that its mesh lacks")
            axis, size = mesh[reference.integer(1)]
            axes.append(axis)
            count *= reference.child(2).integer(2) if 2 in reference else size
        names.append(axes)
        tiles.append(count)
    return partition_spec(names), tiles


def partition_spec(dimensions: Sequence[Sequence[str]]) -> str:
    if not any(dimensions):
        return "replicated"
    return f"P({', '.join(repr(tuple(axes) if len(axes) > 1 else axes[0] if axes else None) for axes in dimensions)})"


def _opcode(instruction: memoryview) -> bytes:
    # A module can hold a million instructions, so read just the name and the opcode that lead each one.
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
                    parts = (part for _, part, _ in fields(constant.blob(8)) if not isinstance(part, int))
                    kind, values = _read_array(None, constant.child(3)).type, max(parts, key=len, default=b"")
                    found.constants.append(Constant(kind, size, values))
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
    shapes = list(_leaves(shape))
    shardings = _sharding_leaves(sharding) if sharding is not None and partitioned else []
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
        tupled = _is_tuple(shape)
        for index, pair in enumerate(_paired(shape, sharding, partitioned)):
            name = None if tupled else names.get(number) or None
            is_donated = ((number, index) if tupled else (number,)) in donated
            parameters.append(_read_array(name, *pair, is_donated, default_memory))
    return parameters


def read_results(hlo: Message, partitioned: bool, default_memory: str | None) -> list[Array]:
    sharding = hlo.child(12) if 12 in hlo else None
    return [_read_array(None, *pair, None, default_memory) for pair in _paired(hlo.child(4, 2), sharding, partitioned)]


def read_sources(hlo: Message) -> list[SourceLine]:
    """The first line that the module names in each Python function."""
    index = hlo.child(17)
    files, functions = dict(enumerate(index.texts(1), 1)), dict(enumerate(index.texts(2), 1))
    first: dict[tuple[str, str], int] = {}
    for location in index.children(3):
        place = files.get(location.integer(1), "?"), functions.get(location.integer(2), "?")
        first[place] = min(first.get(place, location.integer(3)), location.integer(3))
    return [SourceLine(file, line, function) for (file, function), line in first.items()]

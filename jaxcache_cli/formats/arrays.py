"""Array types and shardings, as XLA stores them and as we show them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..errors import FormatError, UnsupportedError
from .wire import MAX_DEPTH, Message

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
class Array:
    name: str | None
    dtype: str | None
    shape: Sequence[int | str] | None
    """Global, not per shard. A symbolic dimension is a string."""
    sharding: str | None = None
    donated: bool | None = None
    memory_kind: str | None = None

    @property
    def type(self) -> str:
        return f"{self.dtype or '?'}[{'?' if self.shape is None else ','.join(map(str, self.shape))}]"


def leaves(shape: Message, depth: int = 0) -> Iterator[Message]:
    if depth > MAX_DEPTH:
        raise UnsupportedError(f"a shape is nested more than {MAX_DEPTH} deep, which is the limit")
    if shape.integer(2) != _TUPLE:
        yield shape
        return
    for item in shape.children(4):
        yield from leaves(item, depth + 1)


def is_tuple(shape: Message) -> bool:
    return shape.integer(2) == _TUPLE


def sharding_leaves(sharding: Message) -> list[Message]:
    return sharding.children(5) if sharding.integer(1) == _TUPLE_SHARDING else [sharding]


def read_array(
    name: str | None,
    shape: Message,
    sharding: Message | None = None,
    donated: bool | None = None,
    default_memory: str | None = None,
) -> Array:
    """`shape` is one shard's, so the sharding's tile counts turn it into the global one."""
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

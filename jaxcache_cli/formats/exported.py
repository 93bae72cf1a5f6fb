"""A serialized `jax.export.Exported`."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from flatbuffers import number_types
from flatbuffers.table import Table

from ..errors import FormatError, UnsupportedError
from .hlo import Array, partition_spec, read_sharding
from .wire import MAX_DEPTH, MAX_FIELDS, Message, decode_text

_MODULE_MAGIC = b"ML\xefR"
_DTYPES = dict(
    enumerate(
        [
            *("pred", "s8", "s16", "s32", "s64", "u8", "u16", "u32", "u64", "f16", "f32", "f64", "c64", "c128"),
            *("bf16", "s4", "u4", "f8e4m3b11fnuz", "f8e4m3fn", "f8e4m3fnuz", "f8e5m2", "f8e5m2fnuz", "float0"),
            *("f8e4m3", "f8e3m4", "f8e8m0fnu", "f4e2m1fn", "key<fry>", "key<rbg>", "key<urbg>"),
        ]
    )
)
_LEAF, _NONE, _TUPLE, _LIST, _DICT = range(5)
_DEVICE_SPACE, _HOST_SPACE = 1, 2
_CHECKS = {0: "platform", 1: "custom_call", 2: "shape_assertions"}
_U8, _U16, _U32 = number_types.Uint8Flags, number_types.Uint16Flags, number_types.Uint32Flags
# What flatbuffers raises for an offset that points outside the data.
_OUT_OF_BOUNDS = (struct.error, TypeError, IndexError)


@dataclass(frozen=True)
class Exported:
    name: str
    platforms: list[str]
    devices: int
    parameters: list[Array]
    results: list[Array]
    in_tree: str
    out_tree: str
    calling_convention: int
    stablehlo_version: str | None
    jax_version: str | None
    ordered_effects: list[str]
    unordered_effects: list[str]
    disabled_checks: list[str]
    vjp_order: int
    module_bytes: int


class _Placement(NamedTuple):
    sharding: str | None = None
    memory_kind: str | None = None


class _Table:
    """A flatbuffers table whose slots are read by number, within bounds."""

    def __init__(self, data: memoryview, position: int, budget: list[int]) -> None:
        self._data, self._table, self._budget = data, Table(data, position), budget
        self._spend(1)

    def _spend(self, work: int) -> None:
        # Tables can share children, so a small file can describe a huge tree.
        self._budget[0] -= work
        if self._budget[0] < 0:
            raise UnsupportedError(f"it describes more than {MAX_FIELDS:,} items, which is the limit")

    def _offset(self, slot: int) -> int:
        return int(self._table.Offset(4 + 2 * slot))

    def number(self, slot: int, flags: Any = _U8) -> int:
        return int(self._table.GetSlot(4 + 2 * slot, 0, flags))

    def _positions(self, slot: int, width: int) -> range:
        if not (offset := self._offset(slot)):
            return range(0)
        start = self._table.Vector(offset)
        end = start + self._table.VectorLen(offset) * width
        if end > len(self._data):
            raise FormatError("a list runs past the end of the file")
        return range(start, end, width)

    def blob(self, slot: int) -> memoryview:
        positions = self._positions(slot, 1)
        return self._data[positions.start : positions.stop]

    def text(self, slot: int) -> str:
        self._spend(len(self.blob(slot)) // 64)
        return decode_text(self.blob(slot))

    def numbers(self, slot: int) -> list[int]:
        positions = self._positions(slot, 4)
        self._spend(len(positions))
        return [self._table.Get(_U32, position) for position in positions]

    def texts(self, slot: int) -> list[str]:
        found = []
        for position in self._positions(slot, 4):
            text = self._table.String(position)
            self._spend(1 + len(text) // 64)
            found.append(decode_text(text))
        return found

    def table(self, slot: int) -> _Table | None:
        offset = self._offset(slot)
        return self._at(self._table.Pos + offset) if offset else None

    def tables(self, slot: int) -> list[_Table]:
        return [self._at(position) for position in self._positions(slot, 4)]

    def _at(self, position: int) -> _Table:
        return _Table(self._data, self._table.Indirect(position), self._budget)


def _root(data: memoryview) -> _Table:
    return _Table(data, int.from_bytes(data[:4], "little"), [MAX_FIELDS])


def find_module(data: memoryview) -> memoryview | None:
    """The StableHLO bytecode, or None if this is no Exported: the format has no magic number of its own."""
    try:
        module = _root(data).blob(13)
    except (*_OUT_OF_BOUNDS, FormatError):
        return None
    return module if module[:4] == _MODULE_MAGIC else None


def read_exported(data: memoryview) -> Exported:
    try:
        return _read(_root(data))
    except _OUT_OF_BOUNDS:
        raise FormatError("an offset points outside the file") from None


def _read(root: _Table) -> Exported:
    version = re.search(rb"StableHLO_v([0-9.]+)", root.blob(13)[:64])
    in_tree, out_tree = root.table(2), root.table(4)
    if in_tree is None or out_tree is None:
        raise FormatError("it has no argument tree")
    # The arguments' tree is (args, kwargs).
    names = [re.sub(r"^\[([01])\]", lambda top: ("args", "kwargs")[int(top[1])], path) for path in _paths(in_tree)]
    order, vjp = 0, root.table(17)
    while vjp is not None:
        order, vjp = order + 1, vjp.table(17)
    return Exported(
        name=root.text(1),
        platforms=root.texts(9),
        devices=root.number(18, _U32) or root.number(6, _U16),
        parameters=_arrays(root, names, avals=3, shardings=7, aval_indices=22, sharding_indices=24),
        results=_arrays(root, ["result" + path for path in _paths(out_tree)], 5, 8, 23, 25),
        in_tree=_draw(in_tree),
        out_tree=_draw(out_tree),
        calling_convention=root.number(14, _U16),
        stablehlo_version=decode_text(version[1]) if version else None,
        jax_version=root.text(26) or None,
        ordered_effects=[effect.text(0) for effect in root.tables(10)],
        unordered_effects=[effect.text(0) for effect in root.tables(11)],
        disabled_checks=[f"{_CHECKS.get(c.number(0), 'unknown')} {c.text(1)}".strip() for c in root.tables(12)],
        vjp_order=order,
        module_bytes=len(root.blob(13)),
    )


def _arrays(
    root: _Table, names: list[str], avals: int, shardings: int, aval_indices: int, sharding_indices: int
) -> list[Array]:
    unique = root.tables(19)
    values = [unique[index] for index in root.numbers(aval_indices)] or root.tables(avals)
    named = [_Placement(), *map(_named_sharding, root.tables(21))]
    placed = [named[index] for index in root.numbers(sharding_indices)] or list(map(_sharding, root.tables(shardings)))
    placed += [_Placement()] * (len(values) - len(placed))
    lacks_kinds = any(each.sharding and not each.memory_kind for each in placed)
    names_host = lacks_kinds and re.search(rb"pinned_host", root.blob(13)) is not None
    return [
        Array(
            name=names[index] if len(names) == len(values) else None,
            dtype="token" if value.number(0) == 1 else _DTYPES.get(value.number(2)),
            shape=[int(size) if re.fullmatch("[0-9]{1,19}", size) else size for size in value.texts(1)],
            sharding=placed[index].sharding,
            memory_kind=_memory_kind(placed[index], value.number(3), names_host),
        )
        for index, value in enumerate(values)
    ]


def _memory_kind(placement: _Placement, space: int, names_host: bool) -> str | None:
    # A value has a memory space from JAX 0.8.3, and its sharding a memory kind from 0.9.2.
    if placement.memory_kind:
        return placement.memory_kind
    if space == _HOST_SPACE:
        return "pinned_host"
    # A sharding overrides the space, and one that is stored without its kind leaves that to the module's bytecode.
    return "device" if space == _DEVICE_SPACE and not (placement.sharding and names_host) else None


def _sharding(sharding: _Table) -> _Placement:
    if named := sharding.table(2):
        return _named_sharding(named)
    return _Placement(read_sharding(Message(sharding.blob(1)))[0] if sharding.number(0) == 1 else None)


def _named_sharding(named: _Table) -> _Placement:
    spec = named.table(1)
    text = partition_spec([partition.texts(0) for partition in spec.tables(0)]) if spec else None
    return _Placement(text, named.text(2) or None)


def _children(tree: _Table, depth: int) -> list[tuple[str, _Table]]:
    if depth > MAX_DEPTH:
        raise UnsupportedError(f"an argument tree is nested more than {MAX_DEPTH} deep, which is the limit")
    children, names = tree.tables(1), tree.texts(2)
    keys = map(repr, names) if len(names) == len(children) else map(str, range(len(children)))
    return list(zip(keys, children, strict=True))


def _paths(tree: _Table, depth: int = 0) -> Iterator[str]:
    if tree.number(0) == _LEAF:
        yield ""
    for key, child in _children(tree, depth):
        yield from (f"[{key}]{path}" for path in _paths(child, depth + 1))


def _draw(tree: _Table, depth: int = 0) -> str:
    kind = tree.number(0)
    if kind in (_LEAF, _NONE):
        return "*" if kind == _LEAF else "None"
    items = [(key, _draw(child, depth + 1)) for key, child in _children(tree, depth)]
    if kind == _DICT:
        return "{" + ", ".join(f"{key}: {item}" for key, item in items) + "}"
    inside = ", ".join(item for _, item in items)
    if kind == _TUPLE:
        return f"({inside},)" if len(items) == 1 else f"({inside})"
    return f"[{inside}]" if kind == _LIST else f"{tree.text(3)}({inside})"

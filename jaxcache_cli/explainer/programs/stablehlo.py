"""Reads the text of a StableHLO module, as far as comparing two of them takes."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import count, islice, takewhile
from typing import NamedTuple

from ...encoding import short_digest
from ...formats.hlo import partition_spec
from ...hooks.jax.jax_patterns import (
    BESIDE_A_KERNEL,
    CALLBACK_NAMES,
    DONATION_MARKS,
    HOST_CALLBACK,
    KERNEL,
    installed_path,
    is_generated,
    is_in_jax,
    is_library,
)
from ...hooks.jax.mlir import ELIDED, unescaped
from ...keys.record import Record
from ...keys.signature import Argument, Signature, dtype_of, is_scalar
from ..function_identity import display_source, short_source

VALUE_NAME = re.compile(r"%[\w.]+")
TENSOR = re.compile(r"tensor<(?:[^<>]|<[^<>]*>)*>")

_STRING = r'"(?:[^"\\]|\\.)*"'
_LAST_LOCATION = re.compile(r" loc\((#loc\d*)\)$")
_AROUND_LOCATIONS = re.compile(rf"{_STRING}| loc\(|[()]")
_LOCATION_ALIAS = re.compile(r"(#loc\d*) = loc\((.*)\)$")
_ALIAS_LINE = re.compile(r"^#loc.*", re.M)
_ALIAS = re.compile(r"#loc\d*")
_FILE_LOCATION = re.compile(rf"({_STRING}):(\d+)(.*)")
_DEEPEST = 100
_CONSTANT = re.compile(r"(%[\w.]+) = \w+\.constant (.*) : (tensor<.*>)$")
_OPERATION_NAME = re.compile(r'(?:%[^=]*= )?"?(?:stablehlo\.|chlo\.|func\.)?([\w.]+)"?(?: (?:private )?(@\w+))?')
_MESH = re.compile(r"sdy\.mesh @\w+ = <\[(.*?)\]")
_TOKEN = re.compile(rf"{_STRING}|->|[(){{}}<>\[\],]")
_SIGNIFICANT_BITS = {"bf16": 8, "f16": 11, "f64": 53, "c128": 53}
_SCALARS = {"i1": "pred", "complex<f32>": "c64", "complex<f64>": "c128"}


@dataclass(frozen=True)
class ConstantValue:
    type: str
    value: str
    """The values as text. For a large constant, a digest of them behind "#", or "#" alone if there is none."""
    name: str | None = field(default=None, compare=False)
    """The program's variable that it came from."""

    @property
    def is_scalar(self) -> bool:
        return is_scalar(self.type)


class Operation(NamedTuple):
    name: str
    text: str
    """Its line without the location, and with each constant operand masked."""
    constants: tuple[ConstantValue, ...]
    location: str
    kernel: str | None = None
    """A digest of its Pallas kernel's bytecode, which `text` lacks."""


class Frame(NamedTuple):
    file: str
    line: int
    columns: str
    function: str = ""


@lru_cache(maxsize=1024)
def short_type(tensor: str) -> str:
    """A type in our spelling: `tensor<4x2xi32>` as `s32[4,2]`."""
    match = re.fullmatch(r"tensor<((?:[0-9?]+x)*)(.*)>", tensor)
    if not match:
        return tensor
    dtype = _SCALARS.get(match[2]) or re.sub(r"^ui", "u", re.sub(r"^i(?=\d)", "s", match[2])).lower()
    return f"{dtype}[{match[1].rstrip('x').replace('x', ',')}]"


def _unquote(string: str) -> str:
    return unescaped(string[1:-1]).decode(errors="replace")


def _without_locations(line: str) -> tuple[str, str]:
    """The line less its locations, and the last of those. A block argument's is spelled out, to any depth."""
    if line.count(" loc(") == 1 and (alias := _LAST_LOCATION.search(line)):
        return line[: alias.start()], alias[1]
    kept, last, begin, depth = [], "", 0, 0
    for token in _AROUND_LOCATIONS.finditer(line):
        if depth:
            if not (depth := depth + token[0].endswith("(") - (token[0] == ")")):
                last, begin = line[begin : token.start()], token.end()
        elif token[0] == " loc(":
            kept.append(line[begin : token.start()])
            begin, depth = token.end(), 1
    return "".join(kept) + ("" if depth else line[begin:]), last


def _items(text: str, start: int) -> tuple[list[str], int]:
    """Split the bracketed list that opens at `start` at its own commas. Also return where it ends."""
    items, depth, begin = [], 0, start + 1
    for token in _TOKEN.finditer(text, start):
        depth += (token[0] in ("(", "{", "<", "[")) - (token[0] in (")", "}", ">", "]"))
        if depth == 0 or (depth == 1 and token[0] == ","):
            items.append(text[begin : token.start()].strip())
            begin = token.end()
        if depth == 0:
            break
    return [item for item in items if item], begin


def _sharding(attributes: str) -> str | None:
    found = None
    if named := re.search(r"#sdy\.sharding<@\w+, \[(.*?)\]", attributes):
        found = partition_spec([re.findall(r'"([^"]*)"', axes) for axes in re.findall(r"\{(.*?)\}", named[1])])
    elif tiled := re.search(r'mhlo\.sharding = "\{(.*?)\}"', attributes):
        found = tiled[1]
        if tiles := re.match(r"devices=\[([0-9,]+)\]<=\[[0-9,]+\](T\([0-9,]+\))?( last_tile_dim_replicate)?$", found):
            counts = tiles[1].split(",")[: -1 if tiles[3] else None]
            found = f"tiled {'x'.join(counts)}" + (f" in device order {tiles[2]}" if tiles[2] else "")
    if memory := re.search(r'mhlo\.memory_kind = "(\w+)"', attributes):
        found = f"{found or 'unspecified'} in {memory[1]} memory"
    return found


def _argument(item: str) -> Argument:
    name = re.search(rf"(?: loc\(|jax\.result_info = )({_STRING})", item)
    tensor = re.search(rf"{TENSOR.pattern}|![\w.]+", item)
    return Argument(
        name=_unquote(name[1]) or None if name else None,
        type=short_type(tensor[0]) if tensor else "?",
        sharding=_sharding(item),
        donated=any(mark in item for mark in DONATION_MARKS),
    )


def _short_number(text: str, dtype: str) -> str:
    """The fewest digits that give that number. MLIR prints 0.1 as 1.000000e-01, but 0.99 as 0.990000009."""
    number = float(text)
    step = math.ldexp(1, math.frexp(number)[1] - _SIGNIFICANT_BITS.get(dtype, 24))
    shorter = (float(f"{number:.{digits}g}") for digits in range(1, 18))
    return repr(next((short for short in shorter if abs(short - number) < step / 2), number))


def short_values(constant: ConstantValue) -> str:
    dtype = dtype_of(constant.type)
    return re.sub(
        r"(?<![\w.])\d+\.\d+(?:[eE][+-]?\d+)?", lambda number: _short_number(number[0], dtype), constant.value
    )


class RecordedProgram:
    """The module in a record: its main function's arguments and results, its operations, and where they came from."""

    def __init__(self, record: Record, *, only_locations: bool = False) -> None:
        self._facts, function = record.facts, record.header["function"]
        self._home = function and (function["caller"] or [function["file"]])[0]
        self._caller = display_source(record.header)
        self._aliases: dict[str, str] = {}
        self._frames: dict[str, tuple[Frame, ...]] = {}
        self._lines: list[str] = []
        self.arguments: list[Argument] = []
        self.results: list[Argument] = []
        self.meshes: list[str] = []
        self.is_known = False
        for line in _ALIAS_LINE.findall(record.text) if only_locations else map(str.strip, record.text.split("\n")):
            if alias := _LOCATION_ALIAS.match(line):
                self._aliases[alias[1]] = alias[2]
            elif line.startswith("func.func public @main("):
                self._read_signature(line)
            elif mesh := _MESH.match(line):
                self.meshes += [mesh[1].replace('"', "")] if mesh[1] else []
            elif line and not line.startswith("module "):
                self._lines.append(line)

    def _read_signature(self, line: str) -> None:
        arguments, end = _items(line, line.index("("))
        returned = line[end:].strip().removeprefix("->").removesuffix("{").strip()
        results = _items(returned, 0)[0] if returned.startswith("(") else [returned] if returned else []
        self.arguments, self.results = list(map(_argument, arguments)), list(map(_argument, results))
        self.is_known = True
        used = [name for name, _, is_used in self._facts["arguments"] or () if is_used]
        if len(used) == len(self.arguments):
            # The record has the user's names, where a library gave JAX others.
            committed = None if (listed := self._facts.get("committed")) is None else set(listed)
            self.arguments = [
                each._replace(name=name or each.name, committed=None if committed is None else name in committed)
                for name, each in zip(used, self.arguments, strict=True)
            ]

    @property
    def signature(self) -> Signature:
        """The main function's signature, which lacks static arguments, unused ones, and weak types."""
        return Signature(tuple(self.arguments), None, tuple(self.results))

    @property
    def types(self) -> list[str]:
        """The types of its arguments and results."""
        return [each.type for each in (*self.arguments, *self.results)]

    @cached_property
    def operations(self) -> list[Operation]:
        """Its operations. Constants are folded into their users, since MLIR merges, moves and renames them."""
        constants: dict[str, ConstantValue] = {}
        digests, places = iter(self._facts["large_constants"]), map(str, count())
        names = self._facts.get("constant_names", {})
        operations, opened = list[Operation](), list[int]()
        for line in self._lines:
            kernel = KERNEL.search(line) if "custom_call" in line else None
            text, location = _without_locations(BESIDE_A_KERNEL.sub("", KERNEL.sub("", line)) if kernel else line)
            if text.startswith("func.func"):
                constants.clear()
            if constant := _CONSTANT.match(text):
                value = f"#{next(digests, None) or ''}" if constant[2] == ELIDED else constant[2][len("dense<") : -1]
                constants[constant[1]] = ConstantValue(short_type(constant[3]), value, names.get(next(places)))
                continue
            used = tuple(constants[name] for name in VALUE_NAME.findall(text) if name in constants)
            if used:
                text = VALUE_NAME.sub(lambda name: "%const" if name[0] in constants else name[0], text)
            name = _OPERATION_NAME.match(text)
            words = " ".join(filter(None, name.groups())) if name else ""
            operations.append(Operation(words, text, used, location, kernel and short_digest(kernel[0])))
            if text.endswith("({"):
                opened.append(len(operations) - 1)
            elif text.startswith("})") and opened and operations[(first := opened.pop())].name != "case":
                # JAX traces a scatter's or a sort's region once, and keeps the location of whoever was first.
                operations[first:] = [each._replace(location=location) for each in operations[first:]]
        return operations

    def _walk(self, location: str) -> list[str]:
        """The location and those it refers to, innermost frame first."""
        found, pending = list[str](), [location]
        while pending and len(found) < 200:
            found.append(text := self._aliases.get(pending.pop(), ""))
            pending += reversed(_ALIAS.findall(text))
        return found

    def frames(self, location: str, depth: int = 0) -> tuple[Frame, ...]:
        """The stack behind a location, the innermost frame first."""
        if location not in self._frames:
            self._frames[location] = ()  # In case it refers to itself.
            text = self._aliases.get(location, "")
            if placed := _FILE_LOCATION.match(text):
                self._frames[location] = (Frame(_unquote(placed[1]), int(placed[2]), placed[3]),)
            elif depth < _DEEPEST:
                inner = (frame for each in _ALIAS.findall(text) for frame in self.frames(each, depth + 1))
                frames = tuple(islice(inner, _DEEPEST))
                if len(frames) == 1 and not frames[0].function and (named := re.match(_STRING, text)):
                    frames = (frames[0]._replace(function=_unquote(named[0])),)
                self._frames[location] = frames
        return self._frames[location]

    def _source(self, frames: Iterable[Frame]) -> str | None:
        cells = self._facts.get("cells", {})
        return next((short_source(frame.file, frame.line, cells.get(frame.file)) for frame in frames), None)

    def _is_generated(self, frame: Frame) -> bool:
        return is_generated(frame.file) and frame.file != self._home

    def users_frames(self, operation: Operation) -> list[Frame]:
        frames = self.frames(operation.location)
        return [frame for frame in frames if not (is_library(frame.file) or self._is_generated(frame))]

    def frames_in_libraries(self, operation: Operation) -> list[Frame]:
        """The frames up to the user's line, the innermost first, with paths from the package down."""
        inside = takewhile(lambda frame: is_library(frame.file), self.frames(operation.location))
        placed = ((frame, installed_path(frame.file)) for frame in inside if not is_in_jax(frame.file))
        return [frame._replace(file=path) for frame, path in placed if path and not path.startswith("jax/")]

    def has_frame(self, function: str) -> bool:
        return any(f'{function}"(' in text for text in self._aliases.values())

    def users_source(self, operation: Operation) -> str | None:
        """The innermost line of the user's own code behind an operation."""
        return self._source(self.users_frames(operation))

    def source_of(self, operation: Operation) -> str | None:
        frames = self.frames(operation.location)
        if found := self.users_source(operation):
            return found
        return self._caller if any(map(self._is_generated, frames)) else self._source(frames)

    def locations(self, operation: Operation) -> list[str]:
        return [_ALIAS.sub("", text) for text in self._walk(operation.location)]

    def callback(self) -> str | None:
        """The first host callback, as the user wrote it and where."""
        for operation in self.operations:
            if HOST_CALLBACK.search(operation.text):
                scope = " ".join(self._walk(operation.location)[:2])
                name = next((name for mark, name in CALLBACK_NAMES.items() if mark in scope), "a host callback")
                source = self.source_of(operation)
                return f"{name} ({source})" if source else name
        return None

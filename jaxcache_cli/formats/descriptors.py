"""The names of compile options, from the protobuf descriptors that every jaxlib holds uncompressed."""

from __future__ import annotations

import contextlib
import mmap
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..errors import JaxCacheError
from .wire import Message, fields

LEVELS = {"CompileOptionsProto": "top", "ExecutableBuildOptionsProto": "build", "DebugOptions": "debug"}

_FILE_NAME_END = b".proto\x12"
_FILE_NAME = re.compile(rb"\n[\x05-\x7f][\w/]*/(?:xla|xla_data|compile_options)\.proto\x12\Z")
_LONGEST_NAME, _LONGEST_DESCRIPTOR = 140, 1 << 20
_SYNTAX_FIELD = 12
"""The last field of a file's descriptor, which has no length of its own."""


class OptionNames(NamedTuple):
    levels: dict[str, dict[str, tuple[str, int, str | None]]]
    """By level and number, each option's name, type and enum."""
    enums: dict[str, dict[str, str]]
    """Those enums' labels."""


def _descriptors(library: str) -> Iterator[Message]:
    with open(library, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        end = 0
        while (found := data.find(_FILE_NAME_END, end)) >= 0:
            end = found + len(_FILE_NAME_END)
            if name := _FILE_NAME.search(data[max(end - _LONGEST_NAME, 0) : end]):
                rest = data[end - len(name[0]) : end + _LONGEST_DESCRIPTOR]
                with contextlib.suppress(JaxCacheError, StopIteration):
                    yield Message(rest[: next(stop for number, _, stop in fields(rest) if number == _SYNTAX_FIELD)])


def read_option_names(libraries: Iterable[str]) -> OptionNames:
    levels, enums = OptionNames({level: {} for level in LEVELS.values()}, {})
    for file in (file for library in libraries for file in _descriptors(library)):
        for enum in [*file.children(5), *(enum for message in file.children(4) for enum in message.children(4))]:
            labels = enums.setdefault(enum.text(1), {})
            labels.update({str(value.integer(2)): value.text(1) for value in enum.children(2)})
        for message in (message for message in file.children(4) if message.text(1) in LEVELS):
            for field in message.children(2):
                described = field.text(1), field.integer(5), field.text(6).rpartition(".")[2] or None
                levels[LEVELS[message.text(1)]][str(field.integer(3))] = described
    used = {enum for options in levels.values() for _, _, enum in options.values()}
    return OptionNames(levels, {name: labels for name, labels in enums.items() if name in used})

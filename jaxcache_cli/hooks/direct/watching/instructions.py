"""What one instruction does with a name. `dis` would take longer over a library than the trace does."""

from __future__ import annotations

from dis import opmap
from types import CodeType
from typing import Literal, NamedTuple

Action = Literal["global", "attribute", "variable", "store"]

_ACTIONS: dict[str, tuple[Action, int]] = {
    "LOAD_GLOBAL": ("global", 1),
    "LOAD_NAME": ("global", 0),
    "LOAD_FROM_DICT_OR_GLOBALS": ("global", 0),
    "LOAD_ATTR": ("attribute", 1),
    "IMPORT_FROM": ("attribute", 0),
    "LOAD_DEREF": ("variable", 0),
    "STORE_GLOBAL": ("store", 0),
    "DELETE_GLOBAL": ("store", 0),
}
"""With the number of bits of its argument that are flags."""
_BY_OPCODE = {opmap[name]: action for name, action in _ACTIONS.items() if name in opmap}
_EXTENDED, _CONTAINS = opmap["EXTENDED_ARG"], opmap["CONTAINS_OP"]


class Use(NamedTuple):
    action: Action
    name: str
    is_tested: bool
    """Its value goes straight to the right of an `in`."""


def use_at(code: CodeType, offset: int) -> Use | None:
    instructions = code.co_code
    argument, start = 0, offset
    while start and instructions[start - 2] == _EXTENDED:
        start -= 2
    while instructions[offset] == _EXTENDED:
        offset += 2
    if (found := _BY_OPCODE.get(instructions[offset])) is None:
        return None
    for at in range(start, offset + 2, 2):
        argument = argument << 8 | instructions[at + 1]
    following = offset + 2
    while not instructions[following]:  # Room that the interpreter keeps for itself.
        following += 2
    action, index = found[0], argument >> found[1]
    name = code._varname_from_oparg(index) if action == "variable" else code.co_names[index]  # type: ignore[attr-defined]
    return Use(action, name, instructions[following] == _CONTAINS)

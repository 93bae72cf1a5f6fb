"""What an entry was compiled for: its arguments and results, as its record or else its executable has them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ...explainer.stablehlo import Program, Slot
from ...formats.arrays import Array
from ...formats.executable import Executable
from ...keys.fields import WEAK
from ...keys.record import Record


class Argument(NamedTuple):
    name: str
    type: str | None
    """None if the program does not use it. Its type is then not in the key, so the entry serves for any."""
    is_weak: bool = False
    placement: str = ""
    donated: bool = False

    def __str__(self) -> str:
        kind = WEAK * self.is_weak + (self.type or "unused")
        return _joined(f"{self.name}:", kind, self.placement, "donated" if self.donated else None)


class Signature(NamedTuple):
    arguments: tuple[Argument, ...]
    statics: tuple[tuple[str, str], ...] | None = None
    """None where they are not known, as from an executable. That also lacks weak types and unused arguments."""
    results: tuple[str, ...] = ()

    def parts(self) -> dict[str, str]:
        """The arguments in words, by name."""
        statics = {name: f"{name}={value}" for name, value in self.statics or ()}
        return {argument.name: str(argument) for argument in self.arguments} | statics

    @property
    def takes(self) -> str:
        return ", ".join(self.parts().values()) or "no arguments"

    def __str__(self) -> str:
        return f"{self.takes} -> {', '.join(self.results)}" if self.results else self.takes


def _joined(*words: str | None) -> str:
    return " ".join(filter(None, words))


def _uniquely_named(arguments: Sequence[Argument]) -> tuple[Argument, ...]:
    """What a function closes over has no name, and the leaves of a custom tree may share one."""
    named: dict[str, Argument] = {}
    for index, argument in enumerate(arguments):
        is_taken = not argument.name or argument.name in named
        name = f"{argument.name or 'argument'} {index}" if is_taken else argument.name
        named[name] = argument._replace(name=name)
    return tuple(named.values())


def _in_slot(name: str | None, kind: str, slot: Slot | None) -> Argument:
    sharding, donated = (slot.sharding or "", slot.donated) if slot else ("", False)
    return Argument(name or "", kind.removeprefix(WEAK), kind.startswith(WEAK), sharding, donated)


def of_record(record: Record) -> Signature | None:
    """The call has the names and the weak types, and the module has the shardings and the donation."""
    given, statics, program = record.facts["arguments"], record.facts["statics"], Program(record)
    if given is None:
        if not program.is_known:
            return None
        given = [(slot.name, slot.type, True) for slot in program.arguments]
    used = [name for name, _, is_used in given if is_used]
    # The module takes more than the call gave if the program has effects.
    by_name = {slot.name: slot for slot in program.arguments if slot.name}
    slots = iter(program.arguments if len(program.arguments) == len(used) else [by_name.get(n or "") for n in used])
    arguments = [
        _in_slot(name, kind, next(slots)) if is_used else Argument(name or "", None) for name, kind, is_used in given
    ]
    results = tuple(_joined(slot.type, slot.sharding) for slot in program.results)
    return Signature(_uniquely_named(arguments), None if statics is None else tuple(statics.items()), results)


def _placement(array: Array) -> str:
    is_usual = array.memory_kind in (None, "device")
    return _joined(array.sharding, None if is_usual else f"in {array.memory_kind} memory")


def of_executable(facts: Executable) -> Signature | None:
    if facts.parameters is None:
        return None
    arguments = [Argument(a.name or "", a.type, False, _placement(a), bool(a.donated)) for a in facts.parameters]
    results = tuple(_joined(array.type, _placement(array)) for array in facts.results or ())
    return Signature(_uniquely_named(arguments), None, results)

"""What differs between the operations of two programs."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from ...keys.signature import dtype_of, resizing, shape_of
from ..reasons import Delta, What
from .alignment import Alignment
from .constants import Lengths, count_follows
from .operation_names import in_words
from .outline import Outline, Step, fractions_of

_SHAPED_BY_JAX = ("broadcast_in_dim", "pad", "custom_call", "call", "while", "return")


class Edit(NamedTuple):
    """Steps that were replaced by others. Either side may be empty."""

    before: Sequence[Step]
    after: Sequence[Step]
    is_sure: bool = False
    """No change of a type accounts for it."""


def _ranks(step: Step) -> list[int]:
    return [len(shape_of(kind)) for kind in step.types]


def _by_line(steps: Sequence[Step], outline: Outline) -> list[list[Step]]:
    """The steps, grouped by their line of source. A call stands for its body."""
    lines: dict[str | None, list[Step]] = {}
    inside = set(steps)
    for step in (step for step in steps if step.call not in inside):
        lines.setdefault(outline.source(step), []).append(step)
    return list(lines.values())


def _aligned(before: Sequence[Step], after: Sequence[Step]) -> Alignment[Step]:
    if [step.path for step in before] == [step.path for step in after]:
        return Alignment(before, after, lambda step: step.path)
    return Alignment(before, after, lambda step: (step.path, step.constants), lambda step: step.path)


def _kinds(steps: Sequence[Step]) -> set[str]:
    """The kinds of operation that a shape does not bring by itself."""
    return {step.kind for step in steps if not step.is_arranging or step.kind in ("transpose", "convert")}


def _precision(step: Step) -> str | None:
    dtypes = [dtype_of(kind) for kind in step.types[-1:]]
    return dtypes[0] if dtypes and "f" in dtypes[0] else None


class OperationComparison:
    """The operations of two programs, lined up. `is_rearranged` if more than lengths changed in their arguments."""

    def __init__(self, before: Outline, after: Outline, lengths: Lengths, *, is_rearranged: bool) -> None:
        self._before, self._after, self._lengths = before, after, lengths
        self._kinds = _kinds(before.steps), _kinds(after.steps)
        self.is_same_outline = [step.path for step in before.steps] == [step.path for step in after.steps]
        found = _aligned(*([step for step in each.steps if not step.is_arranging] for each in (before, after)))
        self.precisions: dict[tuple[str, str], Step] = {}
        """For each change of a float's dtype, the first step that has it."""
        for was, now in (steps for steps in found.pairs if steps[0].text != steps[1].text):
            if (old := _precision(was)) and (new := _precision(now)) and old != new:
                self.precisions.setdefault((old, new), now)
        self._is_rearranged = is_rearranged or bool(self.precisions)
        if self.is_same_outline or not self._is_rearranged:
            found = _aligned(before.steps, after.steps)
        self.pairs, self._gaps = found.pairs, [Edit(*gap) for gap in found.gaps]

    def _replaced(self) -> Iterator[Edit]:
        for gap in self._gaps:
            before, after = _by_line(gap.before, self._before), _by_line(gap.after, self._after)
            if len(before) == len(after):
                yield from map(Edit, before, after)
                continue
            # A line that came or went is not what its neighbour became.
            lines = Alignment(before, after, lambda steps: tuple(step.operation.name for step in steps))
            yield from (Edit(*sides) for sides in lines.pairs)
            yield from (Edit([*chain(*was)], [*chain(*now)]) for was, now in lines.gaps) if lines.pairs else [gap]

    def _is_reconfigured(self, was: Step, now: Step, lengths: Lengths) -> bool:
        """Whether it was given another axis, bound or option, which those lengths do not account for."""
        if self._is_rearranged:
            return was.axes != now.axes and _ranks(was) == _ranks(now) and not now.is_arranging
        if now.kind.startswith(_SHAPED_BY_JAX) or (now.is_arranging and not self.is_same_outline):
            return False
        if was.axes != now.axes:
            return True
        before, after = (re.split(r"(\d+)", step.attributes) for step in (was, now))
        numbers = zip(before[1::2], after[1::2], strict=False)
        return before[::2] != after[::2] or not all(count_follows(int(a), int(b), lengths) for a, b in numbers)

    def _altered(self) -> Iterator[Edit]:
        """The operations that are used in another way. A new type spreads, so only the first to have one counts."""
        is_retyped, lengths, is_first = self._is_rearranged or bool(self._lengths), {*self._lengths}, not self._gaps
        is_rewirable = (
            self.is_same_outline
            and len(self._before.program.arguments) == len(self._after.program.arguments)
            and not (is_retyped and any(a.is_arranging and a.operands != b.operands for a, b in self.pairs))
        )
        for was, now in self.pairs:
            is_reworded = was.text != now.text and was.unnamed != now.unnamed
            is_other = (is_rewirable and was.operands != now.operands) or (is_reworded and not is_retyped)
            if (is_sure := is_reworded and self._is_reconfigured(was, now, lengths)) or (is_first and is_other):
                is_first = False
                lengths |= resizing(zip(was.types, now.types, strict=False))
                yield Edit([was], [now], is_sure)

    def edits(self) -> list[Edit]:
        return [*self._replaced(), *self._altered()]

    def novelty(self, edit: Edit) -> tuple[bool, bool]:
        """Whether it takes away, and whether it brings, something that the other program lacks altogether."""
        return not _kinds(edit.before) <= self._kinds[1], not _kinds(edit.after) <= self._kinds[0]

    def has_new_number(self, edit: Edit) -> bool:
        """Whether it has a fraction that the other program lacks, as gelu does beside tanh."""
        sides = (edit.before, self._after), (edit.after, self._before)
        return any(fractions_of(steps) - other.fractions for steps, other in sides)

    @property
    def is_reordered(self) -> bool:
        """Whether both have the same operations and constants, as when a loop over a set takes another order."""
        before, after = (
            (Counter(step.path for step in steps), Counter(each for step in steps for each in step.constants))
            for steps in (self._before.steps, self._after.steps)
        )
        alike = (Counter(step.unnamed for step in outline.steps) for outline in (self._before, self._after))
        return before == after and next(alike) == next(alike)

    def deltas(self, edits: Sequence[Edit]) -> list[Delta]:
        """One delta for each line of source, since a derivative or a loop repeats it."""
        found: dict[str | None, Delta] = {}
        for before, after, _ in edits:
            source = self._after.source(after[0]) if after else self._before.source(before[0])
            if source not in found:
                found[source] = Delta(What.OPERATION, None, *in_words(before, self._before, after, self._after), source)
        return list(found.values())

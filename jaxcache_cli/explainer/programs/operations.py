"""What differs between the operations of two programs."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...words import clipped
from ..changes import Delta
from ..stablehlo import TENSOR, labels, short_type, short_values
from .alignment import Alignment
from .outline import Outline, Step
from .signatures import dtype_of, shape_of


class Edit(NamedTuple):
    """Either side may be empty."""

    before: Sequence[Step]
    after: Sequence[Step]


def _text(steps: Sequence[Step], outline: Outline) -> str | None:
    if not steps:
        return None
    step = next((step for step in steps if not step.is_arranging), steps[0])
    names = [] if step.call else labels(outline.program.arguments)
    values = (clipped(short_values(constant), 20) for constant in step.constants)
    text = re.sub(r"stablehlo\.|(?<=\w)\"|\"(?=stablehlo)", "", step.text)
    text = re.sub(r"%const\b", lambda _: next(values, "const"), text)
    text = re.sub(r"%arg(\d+)\b", lambda found: names[int(found[1])] if int(found[1]) < len(names) else found[0], text)
    return f"`{clipped(TENSOR.sub(lambda tensor: short_type(tensor[0]), ' '.join(text.split())))}`"


def _ranks(step: Step) -> list[int]:
    return [len(shape_of(kind)) for kind in step.types]


def _by_line(steps: Sequence[Step], outline: Outline) -> list[list[Step]]:
    """A call stands for its body."""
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
    return {step.kind for step in steps}


def _precision(step: Step) -> str | None:
    dtypes = [dtype_of(kind) for kind in step.types[-1:]]
    return dtypes[0] if dtypes and "f" in dtypes[0] else None


class Operations:
    """Those of two programs, lined up."""

    def __init__(self, before: Outline, after: Outline, *, is_retyped: bool) -> None:
        self._before, self._after = before, after
        self._kinds = _kinds(before.steps), _kinds(after.steps)
        self.is_same_outline = [step.path for step in before.steps] == [step.path for step in after.steps]
        found = _aligned(*([step for step in each.steps if not step.is_arranging] for each in (before, after)))
        self.growth = sum(len(now) - len(was) for was, now in found.gaps)
        """In steps that compute."""
        self.precisions: dict[tuple[str, str], Step] = {}
        """For each change of a float's dtype, the first step that has it."""
        for was, now in (steps for steps in found.pairs if steps[0].text != steps[1].text):
            if (old := _precision(was)) and (new := _precision(now)) and old != new:
                self.precisions.setdefault((old, new), now)
        self._is_retyped = is_retyped or bool(self.precisions)
        if self.is_same_outline or not self._is_retyped:
            found = _aligned(before.steps, after.steps)
        self.pairs, self._gaps = found.pairs, [Edit(*gap) for gap in found.gaps]

    def _replaced(self) -> Iterator[Edit]:
        for gap in self._gaps:
            before, after = _by_line(gap.before, self._before), _by_line(gap.after, self._after)
            yield from map(Edit, before, after) if len(before) == len(after) else [gap]

    def _altered(self) -> Iterator[Edit]:
        """The same operation, used in another way. A new type spreads, so only the first to have one counts."""
        is_rewirable = (
            self.is_same_outline
            and len(self._before.program.arguments) == len(self._after.program.arguments)
            and not (self._is_retyped and any(a.is_arranging and a.operands != b.operands for a, b in self.pairs))
        )
        is_first = not self._gaps
        for was, now in self.pairs:
            is_other = (is_rewirable and was.operands != now.operands) or (
                not self._is_retyped and was.text != now.text and was.unnamed != now.unnamed
            )
            if (is_first and is_other) or (
                was.axes != now.axes and _ranks(was) == _ranks(now) and not now.is_arranging
            ):
                is_first = False
                yield Edit([was], [now])

    def edits(self) -> list[Edit]:
        return [*self._replaced(), *self._altered()]

    def novelty(self, edit: Edit) -> tuple[bool, bool]:
        """Whether it takes away, and whether it brings, an operation that the other program lacks altogether."""
        return not _kinds(edit.before) <= self._kinds[1], not _kinds(edit.after) <= self._kinds[0]

    @property
    def is_reordered(self) -> bool:
        """The same operations and constants in another order are what iterating over a set gives."""
        before, after = (
            (Counter(step.path for step in steps), Counter(each for step in steps for each in step.constants))
            for steps in (self._before.steps, self._after.steps)
        )
        alike = (Counter(step.unnamed for step in outline.steps) for outline in (self._before, self._after))
        return before == after and next(alike) == next(alike)

    def deltas(self, edits: Sequence[Edit]) -> list[Delta]:
        """One for each line, since a derivative or a loop repeats it."""
        found: dict[str | None, Delta] = {}
        for before, after in edits:
            source = self._after.source(after[0]) if after else self._before.source(before[0])
            if source not in found:
                found[source] = Delta("operation", None, _text(before, self._before), _text(after, self._after), source)
        return list(found.values())

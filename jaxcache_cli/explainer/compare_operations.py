"""What differs between the operations of two programs."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..words import clipped
from .alignment import Alignment
from .changes import Delta
from .compare_signatures import shape_of
from .outline import Outline, Step
from .stablehlo import TENSOR, labels, short_type, short_values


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


class Operations:
    """Those of two programs, lined up."""

    def __init__(self, before: Outline, after: Outline, *, is_retyped: bool) -> None:
        self._before, self._after, self._is_retyped = before, after, is_retyped
        first, second = before.steps, after.steps
        self.is_same_outline = [step.path for step in first] == [step.path for step in second]
        if self.is_same_outline:
            self.pairs, self._gaps = list(zip(first, second, strict=True)), list[Edit]()
            return
        if is_retyped:
            first, second = ([step for step in steps if not step.is_arranging] for steps in (first, second))
        found = Alignment(first, second, lambda step: (step.path, step.constants), lambda step: step.path)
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

    def is_swap(self, edit: Edit) -> bool:
        """Whether each side has an operation that the other program lacks altogether."""
        return all(
            not {step.kind for step in steps} <= {step.kind for step in other.steps}
            for steps, other in ((edit.before, self._after), (edit.after, self._before))
        )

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

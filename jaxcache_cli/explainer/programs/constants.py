"""What differs between the constants of two programs."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from ..changes import Delta
from ..stablehlo import ConstantValue, short_values
from .lengths import Lengths, count_follows, number_follows
from .outline import Outline, Step
from .signatures import dtype_of

_SHOWN_VALUES = 8
_ROUNDING = 1e-2
"""bf16 keeps under three digits."""


class Changed(NamedTuple):
    old: ConstantValue
    new: ConstantValue
    uses: list[Step]


def changed_constants(pairs: Sequence[tuple[Step, Step]]) -> list[Changed]:
    found: dict[tuple[ConstantValue, ConstantValue], list[Step]] = {}
    for was, now in pairs:
        if was.constants != now.constants and len(was.constants) == len(now.constants):
            for old, new in zip(was.constants, now.constants, strict=True):
                if old != new:
                    found.setdefault((old, new), []).append(now)
    return [Changed(old, new, uses) for (old, new), uses in found.items()]


def _number(text: object) -> float | None:
    try:
        return float(str(text).replace("True", "1").replace("False", "0"))
    except ValueError:
        return None


def has_values_of(changed: Changed, delta: Delta) -> bool:
    """Whether it is that static argument or closed-over value."""
    numbers = [(_number(changed.old.value), _number(delta.before)), (_number(changed.new.value), _number(delta.after))]
    tolerance = 1e-6 if dtype_of(changed.old.type) == dtype_of(changed.new.type) == "f32" else _ROUNDING
    return all(a is not None and b is not None and math.isclose(a, b, rel_tol=tolerance) for a, b in numbers)


def follows_from_types(changed: Changed, lengths: Lengths, *, is_edited: bool) -> bool:
    """As a mean's divisor follows from a length, and a limit from a dtype."""
    old, new = changed.old, changed.new
    was, now = _number(old.value), _number(new.value)
    if new.name:
        return old.value == new.value
    if was is None or now is None:
        return old.type != new.type or new.is_scalar or "f" not in dtype_of(new.type)
    if "f" not in dtype_of(old.type) or "f" not in dtype_of(new.type):
        # JAX makes integers of lengths in too many ways to know them all.
        return not is_edited or old.type != new.type or count_follows(int(was), int(now), lengths)
    if dtype_of(old.type) != dtype_of(new.type):
        is_limit = not all(1e-4 < abs(each) < 1e4 and math.log2(abs(each)) not in (-7, -10) for each in (was, now))
        if is_limit or math.isclose(was, now, rel_tol=_ROUNDING):
            return True
    return was == now or number_follows(was, now, lengths)


def constant_delta(changed: Changed, outline: Outline, caller: str | None, name: str | None = None) -> Delta:
    """`caller` is the user's line that led to a library's function."""
    old, new, uses = changed
    # A call or a loop only hands it on.
    direct = sorted(uses, key=lambda step: step.operation.name.partition(" ")[0] in ("call", "while"))
    source = next(filter(None, map(outline.users_source, direct)), None) or caller or outline.source(direct[0])
    delta = Delta("constant", new.type, source=source, variable=name or new.name)
    if old.type != new.type and not new.is_scalar:
        return delta._replace(what="constant-type", name=None, before=old.type, after=new.type)
    if "#" in (old.value[:1], new.value[:1]):
        return delta._replace(what="large-constant")
    before, after = short_values(old), short_values(new)
    if not new.is_scalar and before != after:
        before, after = (values if values.startswith("[") else f"all {values}" for values in (before, after))
    if before == after:
        return delta._replace(what="constant-type", name=None, before=old.type, after=new.type)
    items = [re.findall(r"[^\[\], ]+", values) for values in (before, after)]
    if len(items[0]) == len(items[1]) > _SHOWN_VALUES:
        for index, (a, b) in enumerate(zip(*items, strict=True)):
            if a != b:
                return delta._replace(what="constant-element", before=a, after=b, element=index)
    return delta._replace(before=before, after=after)

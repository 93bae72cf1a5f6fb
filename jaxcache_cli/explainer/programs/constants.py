"""What differs between the constants of two programs, and whether a number changed only because a length did."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ...keys.signature import dtype_of
from ..reasons import ConstantUser, Delta, What
from .outline import Outline, Step
from .stablehlo import ConstantValue, short_values

Lengths = Collection[tuple[int, int]]
"""Each length that changed, before and after."""

_SHOWN_VALUES = 8
_DIVISORS = (2, 3, 4, 8, 16, 32)
_ROUNDING = 1e-2
"""bf16 keeps under three digits."""


class ChangedConstant(NamedTuple):
    old: ConstantValue
    new: ConstantValue
    uses: list[Step]


def changed_constants(pairs: Sequence[tuple[Step, Step]]) -> list[ChangedConstant]:
    found: dict[tuple[ConstantValue, ConstantValue], list[Step]] = {}
    for was, now in pairs:
        if was.constants != now.constants and len(was.constants) == len(now.constants):
            for old, new in zip(was.constants, now.constants, strict=True):
                if old != new:
                    found.setdefault((old, new), []).append(now)
    return [ChangedConstant(old, new, uses) for (old, new), uses in found.items()]


def _number(text: object) -> float | None:
    try:
        return float(str(text).replace("True", "1").replace("False", "0"))
    except ValueError:
        return None


def has_values_of(changed: ChangedConstant, delta: Delta) -> bool:
    """Whether it is that static argument or closed-over value."""
    numbers = [(_number(changed.old.value), _number(delta.before)), (_number(changed.new.value), _number(delta.after))]
    tolerance = 1e-6 if dtype_of(changed.old.type) == dtype_of(changed.new.type) == "f32" else _ROUNDING
    return all(a is not None and b is not None and math.isclose(a, b, rel_tol=tolerance) for a, b in numbers)


def _with_product(lengths: Lengths) -> list[tuple[int, int]]:
    found = [(a, b) for a, b in lengths if a and b]
    return [*found, (math.prod(a for a, _ in found), math.prod(b for _, b in found))] if found else []


def count_follows(was: int, now: int, lengths: Lengths) -> bool:
    """Whether an integer follows from the lengths, as a bound, a stride or a number of blocks does."""
    return was == now or any(
        (now - was == b - a and was >= min(a - 1, 2))
        or (was and was % a == 0 and now * a**power == was * b**power)
        or (was >= 8 and abs(now - was * b / a) <= 2)
        or any((was, now) in ((a // k, b // k), (-(-a // k), -(-b // k)), (a % k, b % k)) for k in _DIVISORS)
        for a, b in _with_product(lengths)
        for power in (1, 2)
    )


def _is_whole(number: float) -> bool:
    return 0.5 < number < 1e15 and math.isclose(number, round(number), rel_tol=1e-4 if number > 50 else _ROUNDING)


def _number_follows(was: float, now: float, lengths: Lengths) -> bool:
    """Whether a float is made of a length, as a mean's divisor is. To keep pace is not enough: a rate may halve too."""
    was, now = abs(was), abs(now)
    if not (1e-15 < was < 1e15 and 1e-15 < now < 1e15):
        return False
    if any(
        math.isclose(log(a), was, rel_tol=_ROUNDING) and math.isclose(log(b), now, rel_tol=_ROUNDING)
        for a, b in _with_product(lengths)
        for log in (math.log, math.log2)
    ):
        return True
    counts = [(was**power, now**power) for power in (1, -1, 2, -2)]
    return any(
        (_is_whole(old / a) and math.isclose(old / a, new / b, rel_tol=_ROUNDING))
        or (_is_whole(old) and abs(old - a) <= 2 and math.isclose(new - old, b - a, rel_tol=_ROUNDING))
        for old, new in counts
        for a, b in _with_product(lengths)
    )


def follows_from_types(changed: ChangedConstant, lengths: Lengths, *, is_edited: bool) -> bool:
    """Whether new types account for it, as a length does for a mean's divisor, and a dtype for a limit."""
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
    return was == now or _number_follows(was, now, lengths)


def _user(uses: Sequence[Step], outline: Outline, caller: str | None) -> ConstantUser:
    if (step := next((each for each in uses if outline.users_source(each) not in (None, caller)), None)) is None:
        return "library" if caller else "below-own"
    if not (frames := outline.frames_in_libraries(step)):
        return "own"
    # Flax only ever runs an optimizer that the user has built. One that is also set up in here keeps its rate in here.
    packages = [frame.file.partition("/")[0] for frame in frames]
    is_direct = packages[0] == "optax" and {*packages} <= {"optax", "flax"}
    is_scaling = frames[0].file.endswith("/transform.py") and frames[0].function.startswith("scale.")
    return "learning-rate" if is_direct and is_scaling and not outline.program.has_frame("init_fn") else "below-own"


def constant_delta(changed: ChangedConstant, outline: Outline, caller: str | None, name: str | None = None) -> Delta:
    """What to say of a constant. `caller` is the user's line that led to a library's function."""
    old, new, uses = changed
    # A call or a loop only hands it on.
    direct = sorted(uses, key=lambda step: step.operation.name.partition(" ")[0] in ("call", "while"))
    source = next(filter(None, map(outline.users_source, direct)), None) or caller or outline.source(direct[0])
    delta = Delta(
        What.CONSTANT, new.type, source=source, variable=name or new.name, user=_user(direct, outline, caller)
    )
    if old.type != new.type and not new.is_scalar:
        return delta._replace(what=What.CONSTANT_TYPE, name=None, before=old.type, after=new.type)
    if "#" in (old.value[:1], new.value[:1]):
        return delta._replace(what=What.LARGE_CONSTANT)
    before, after = short_values(old), short_values(new)
    if not new.is_scalar and before != after:
        before, after = (values if values.startswith("[") else f"all {values}" for values in (before, after))
    if before == after:
        return delta._replace(what=What.CONSTANT_TYPE, name=None, before=old.type, after=new.type)
    items = [re.findall(r"[^\[\], ]+", values) for values in (before, after)]
    if len(items[0]) == len(items[1]) > _SHOWN_VALUES:
        for index, (a, b) in enumerate(zip(*items, strict=True)):
            if a != b:
                return delta._replace(what=What.CONSTANT_ELEMENT, before=a, after=b, element=index)
    return delta._replace(before=before, after=after)

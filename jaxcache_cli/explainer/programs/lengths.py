"""Whether a number in a program changed only because a length did."""

from __future__ import annotations

import math
from collections.abc import Collection

Lengths = Collection[tuple[int, int]]
"""Each that changed, before and after."""

_DIVISORS = (2, 3, 4, 8, 16, 32)
_CLOSE = 1e-2
"""bf16 keeps under three digits."""


def _with_product(lengths: Lengths) -> list[tuple[int, int]]:
    found = [(a, b) for a, b in lengths if a and b]
    return [*found, (math.prod(a for a, _ in found), math.prod(b for _, b in found))] if found else []


def count_follows(was: int, now: int, lengths: Lengths) -> bool:
    """As a bound, a stride or a number of blocks does."""
    return was == now or any(
        (now - was == b - a and was >= min(a - 1, 2))
        or (was and was % a == 0 and now * a**power == was * b**power)
        or (was >= 8 and abs(now - was * b / a) <= 2)
        or any((was, now) in ((a // k, b // k), (-(-a // k), -(-b // k)), (a % k, b % k)) for k in _DIVISORS)
        for a, b in _with_product(lengths)
        for power in (1, 2)
    )


def _is_whole(number: float) -> bool:
    return 0.5 < number < 1e15 and math.isclose(number, round(number), rel_tol=1e-4 if number > 50 else _CLOSE)


def number_follows(was: float, now: float, lengths: Lengths) -> bool:
    """As a mean's divisor or an attention's scale does. It must be made of the length: a rate may just halve too."""
    was, now = abs(was), abs(now)
    if not (1e-15 < was < 1e15 and 1e-15 < now < 1e15):
        return False
    if any(
        math.isclose(log(a), was, rel_tol=_CLOSE) and math.isclose(log(b), now, rel_tol=_CLOSE)
        for a, b in _with_product(lengths)
        for log in (math.log, math.log2)
    ):
        return True
    counts = [(was**power, now**power) for power in (1, -1, 2, -2)]
    return any(
        (_is_whole(old / a) and math.isclose(old / a, new / b, rel_tol=_CLOSE))
        or (_is_whole(old) and abs(old - a) <= 2 and math.isclose(new - old, b - a, rel_tol=_CLOSE))
        for old, new in counts
        for a, b in _with_product(lengths)
    )

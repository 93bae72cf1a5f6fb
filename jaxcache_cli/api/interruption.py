"""Lets an exception from the program's signal handler out of a public function as it is."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from ..hooks import start

P = ParamSpec("P")
T = TypeVar("T")


def interruptible(function: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        # The copy in charge may be the first release's, which has no shield.
        shielded = getattr(start.in_charge(), "shielded", start.shielded)
        result: T = shielded(functools.partial(function, *args, **kwargs))
        return result

    return wrapper

"""A case sets some state by `either`, and calls a function by `run`. No code differs between the states A and B."""

import contextlib
import io
import sys
import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

IS_B = sys.argv[1] == "B"
X = np.arange(1, 4, dtype="f4")
CASES = []
_running = []


class Case(NamedTuple):
    name: str
    body: Callable
    expected: dict


def either(a, b):
    return b if IS_B else a


def _expecting(**expected):
    return lambda body: CASES.append(Case(body.__name__, body, expected))


def notices(change):
    """It hits on the third run, and says this in the state B."""
    return _expecting(third="hit", fourth="changed", message=change)


def refused(reason, at="run("):
    """`at` is a part of the line that it must name, if any."""
    return _expecting(third="refused", fourth="refused", message=reason, **({"at": at} if at else {}))


def traced_again():
    """It hits on the third run. In the state B it must not, whatever it says."""
    return _expecting(third="hit", fourth="not hit")


def hits():
    """In the state B too."""
    return _expecting(third="hit", fourth="hit")


def named(function):
    function.__name__ = f"case_{_running[-1]}"
    return function


def jit(function, **options):
    return jax.jit(named(function), **options)


def run(function, *args, **options):
    return jit(function, **options)(*(args or [X]))


def _spelled(leaf):
    if not isinstance(leaf, jax.Array):
        return repr(leaf)
    data = jax.random.key_data(leaf) if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key) else leaf
    return f"{leaf.aval!r} {leaf.sharding} {leaf.committed} {np.asarray(data).tolist()}"


def observe(case):
    _running.append(case.name)
    with warnings.catch_warnings(record=True) as warned, contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            result = case.body()
        except ValueError as error:
            result = error
        jax.effects_barrier()
    leaves, tree = jax.tree.flatten(result)
    seen = [list(map(_spelled, leaves)), str(tree), printed.getvalue(), [str(each.message) for each in warned]]
    return {"seen": seen, **case.expected}

"""Whatever one or two things a run changes, `why` names each of them and nothing else.

Each function is a sweep of its own, so that a few processes try many. No value is ever used twice, since a return to
an old one makes an earlier run the nearer. Some functions have several shapes, and each run calls from another depth.
"""

import os
import random
import re

import pytest

from ..support import QUICK_COMPILER

pytestmark = [pytest.mark.jax, pytest.mark.oldest_and_newest]

SEED, FUNCTIONS, RUNS = int(os.environ.get("JAXCACHE_TEST_SEED", 16)), 12, 4

FUNCTION = """
def make_{n}(act, rate):
    table = np.arange(100, dtype="f4") + {table}
    def step_{n}(state, tree, x, gain):
        y = jnp.{edit}(x)
        y = act(y @ tree["w"])
        y = y * rate - tree["w"].mean()
        y = y + {literal}
        z = jnp.cos(state.astype(jnp.{precision})) * 0.1
        for extra in tree["more"]:
            y = y * extra
        y = y.astype("f4").{reduction}
        z = z + jnp.zeros(4, z.dtype).at[np.arange(2)].{scatter}(z).sum()
        z = jax.lax.cond(state > 0, lambda v: jax.lax.{branch}(v), jax.lax.neg, z)
        return state + y.mean() * gain + (state * table).sum() + z
    return jax.jit(step_{n}, static_argnames="gain", donate_argnums={donation})
tree = dict(w=np.ones((5, {width}), jnp.{dtype}), more=[np.ones((), jnp.{dtype})] * {leaves})
step = make_{n}({closed}, {rate})
for more in {lengths}:
    below({depth}, lambda: step(np.float32(1), tree, np.ones(({batch} + more, 5), jnp.{dtype}), gain={static}))
"""
BELOW = "def below(depth, call):\n    return below(depth - 1, call) if depth else call()\n"
# For each thing that can change: its values in turn, and what `why` says of it.
KNOBS = {
    "batch": ([16, 32, 17, 48], r"x changed from \w+\[(?P<more>|1|2){before},5\] to \w+\[(?P=more){after},5\]"),
    "width": ([3, 6, 11, 24], r"tree\['w'\] changed from \w+\[5,{before}\] to \w+\[5,{after}\]"),
    "dtype": (["float32", "bfloat16", "float16"], r"changed from (f32\S* to bf16|bf16\S* to f16)"),
    "precision": (["float32", "float16", "bfloat16"], r"computes in changed at main.py:{lines[8]} from"),
    "leaves": ([1, 2, 3, 4], r"it now takes tree\['more'\]\[{before}\]"),
    "edit": (["sin", "exp", "square", "floor"], r"the program changed at main.py:{lines[4]}: "),
    "reduction": (["max(0)", "max(1)", "min(1)"], r"the program changed at main.py:{lines[11]}: "),
    "scatter": (["add", "max", "min"], r"the program changed at main.py:{lines[12]}: `\w+` became `\w+`$"),
    "branch": (["sin", "cos", "tanh"], r"the program changed at main.py:{lines[13]}: `\w+` became `\w+`$"),
    "closed": (["jnp.tanh", "jax.nn.relu", "jax.nn.silu", "jnp.cos"], r"the closed-over act changed from"),
    "rate": ([0.125, 0.25, 0.75, 1.5], r"the constant rate .*main.py:{lines[6]} changed from {before} to {after}"),
    "literal": ([0.375, 0.1875, 2.5, 9.25], r"a constant .*main.py:{lines[7]} changed from {before} to {after}"),
    "table": ([1, 2, 3, 4], r"the values of the constant table \(f32\[100\]\)|a closed-over array"),
    "static": ([1.25, 4.5, 0.625, 5.5], r"the static argument gain changed from {before} to {after}"),
    "donation": ([(), (0,)], r"state is now donated"),
}
# What comes with a change, and is no other change.
ECHOES = {"closed": r"the program changed at main.py:{lines[5]}: ", "dtype": r"\d+ more changed too"}


def lengths_of(n):
    """What each call of a function adds to the batch."""
    return [0, 100, 200] if n % 4 == 0 else [0]


def clauses_of(miss):
    causes = (change["message"] for change in miss["changes"] if not change["side_effect"])
    return [clause for message in causes for clause in message.split("; ")]


def wrong(miss, changed, turns, lines):
    """What is not named, and what is named though it did not change."""
    values = {knob: KNOBS[knob][0][turns[knob] - 1 :][:2] for knob in changed}
    wanted = [KNOBS[knob][1].format(before=a, after=b, lines=lines) for knob, (a, b) in values.items()]
    allowed = wanted + [ECHOES[knob].format(lines=lines) for knob in changed if knob in ECHOES]
    clauses = clauses_of(miss)
    unnamed = [pattern for pattern in wanted if not any(re.search(pattern, clause) for clause in clauses)]
    return unnamed + [clause for clause in clauses if not any(re.search(pattern, clause) for pattern in allowed)]


def test_why_names_each_change_of_the_last_run_and_no_other(on_release):
    chance = random.Random(f"{SEED} {on_release.python.version}")
    # From 0.12.1 a closed-over array is an argument, and its values are no part of the key.
    knobs = [knob for knob in KNOBS if knob != "table" or not on_release.python.at_least("0.12.1")]
    on_release.env |= QUICK_COMPILER
    sweeps, faults = [dict.fromkeys(KNOBS, 0) for _ in range(FUNCTIONS)], []
    for run in range(RUNS):
        changes = []
        for turns in sweeps:
            left = [knob for knob in knobs if turns[knob] + 1 < len(KNOBS[knob][0])]
            changes.append(chance.sample(left, chance.choice([1, 2, 2])) if run else [])
            turns.update({knob: turns[knob] + 1 for knob in changes[-1]})
        settings = ({knob: KNOBS[knob][0][turn] for knob, turn in turns.items()} for turns in sweeps)
        functions = (
            FUNCTION.format(n=n, lengths=lengths_of(n), depth=chance.randrange(3), **values)
            for n, values in enumerate(settings)
        )
        on_release.program(BELOW + "".join(functions))
        done = on_release.hooked()
        for n, changed in enumerate(changes if run else ()):
            misses = [miss for miss in done.report["misses"] if miss["function"] == f"step_{n}"]
            assert len(misses) == len(lengths_of(n))
            for miss in misses:
                lines = range(int(miss["source"].rpartition(":")[2]) - 3, 10_000)
                if found := wrong(miss, changed, sweeps[n], list(lines[:14])):
                    faults.append(f"{changed}: {found} in {miss['cause']}")
    assert not faults, "\n".join(faults)

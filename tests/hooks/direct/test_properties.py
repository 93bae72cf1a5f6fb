"""Programs that are built from parts at random are run to a hit. Then one thing in each is changed."""

import os
import random
import textwrap

import pytest

from .traps import STATES, run_traps

pytestmark = pytest.mark.jax

SEED, PROGRAMS = int(os.environ.get("JAXCACHE_TEST_SEED", 0)), 24
HEADER = """
import dataclasses, types, jax, jax.numpy as jnp, numpy as np
from harness import X, jit, traced_again
SETTINGS = types.SimpleNamespace()

@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Labelled:
    data: object
    label: object = dataclasses.field(metadata={"static": True})
"""
# Each makes a function NEW from the function OLD, and reads NUMBER when it is traced.
PARTS = {
    "jit": "NEW = jax.jit(lambda x: OLD(x) * NUMBER)",
    "checkpoint": "NEW = jax.checkpoint(lambda x: OLD(x) + x * NUMBER)",
    "constant": "NEW = jax.jit(lambda x: OLD(x) * jnp.take(np.full(400, NUMBER, 'f4'), jnp.arange(3)))",
    "scan": """
        def NEW_body(carry, _):
            return OLD(carry) / 9 + NUMBER, None
        NEW = lambda x: jax.lax.scan(NEW_body, x, length=2)[0]
    """,
    "callable object": """
        class NEW_Body:
            def __call__(self, _, x):
                return OLD(x) / 9 - NUMBER
        NEW_body = NEW_Body()
        NEW = lambda x: jax.lax.fori_loop(0, 2, NEW_body, x)
    """,
    "custom_jvp": """
        NEW_same = jax.custom_jvp(lambda x: x)
        NEW_same.defjvps(lambda change, *_: change * NUMBER)
        NEW = jax.jit(lambda x: NEW_same(OLD(x)))
    """,
    "custom_vjp": """
        NEW_same = jax.custom_vjp(lambda x: x)
        NEW_same.defvjp(lambda x: (x, None), lambda _, change: (change * NUMBER,))
        NEW = jax.jit(lambda x: NEW_same(OLD(x)))
    """,
}
RESULTS = ["Labelled(both, NUMBER)", "{int(NUMBER): both}", "[both] * int(NUMBER)", "(both, Labelled(x, (NUMBER, 1)))"]
EARLIER = ["jax.eval_shape(F, X)", "jax.grad(lambda x: jax.tree.leaves(F(x))[0].sum())(X)", "jax.jit(F).lower(X)"]
EARLIER_STEP = [*EARLIER[:2], "step.lower(X)", "step.eval_shape(X)"]
PLACES = [
    ("NAME = VALUE", "NAME"),
    ("SETTINGS.NAME = VALUE", "SETTINGS.NAME"),
    ("NAME = [VALUE]", "NAME[0]"),
    ("", "VALUE"),
]
"""How a number is set, and how it is read. The last is in the code."""


def program(number, state):
    """The same choices are made in both states."""
    choose = random.Random(f"{SEED} {number}")
    parts = [textwrap.dedent(each).strip() for each in choose.choices(list(PARTS.values()), k=choose.randint(1, 3))]
    donated = choose.choice([(), (0,)])
    parts.append(
        "def NEW(x):\n    both = OLD(x), jax.grad(lambda x: OLD(x).sum())(x)\n"
        f"    return {choose.choice(RESULTS)}\nstep = jit(NEW, donate_argnums={donated})"
    )
    changed, lines = choose.randrange(len(parts)), ["f0 = jnp.square"]
    for place, part in enumerate(parts):
        setting, reading = choose.choice(PLACES)
        text = f"{setting}\n{part}".replace("NUMBER", reading).replace("NAME", f"number_{number}_{place}")
        text = text.replace("VALUE", "3.0" if (state, place) == ("B", changed) else "2.0")
        lines.append(text.replace("NEW", f"f{place + 1}").replace("OLD", f"f{place}"))
        if part is parts[-1]:
            earlier = choose.sample(EARLIER_STEP, choose.randint(0, 1))
            lines += [each.replace("F", "step").replace("(X)", "(jnp.array(X))") for each in earlier]
        else:
            lines += [each.replace("F", f"f{place + 1}") for each in choose.sample(EARLIER, choose.randint(0, 2))]
    lines.append("given = jnp.array(X)\nreturn step(given), given.is_deleted(), step(jnp.array(X))")
    return f"@traced_again()\ndef program_{number}():\n" + textwrap.indent("\n".join(lines), "    ")


def test_no_run_differs_from_stock_jax(direct):
    def write(state):
        for number in range(PROGRAMS):
            direct.write(f"traps/made_{number}.py", f"{HEADER}\n{program(number, state)}\n")

    direct.env["PYTHONDONTWRITEBYTECODE"] = "1"  # An edit keeps a file's size.
    stock, hooked = run_traps(direct, [f"made_{number}" for number in range(PROGRAMS)], prepare=write)
    for number, name in enumerate(stock["A"]):
        source = program(number, "B")
        assert stock["A"][name] != stock["B"][name], source
        assert [run.cases[name] for run in hooked] == [stock[state][name] for state in STATES], source
        assert (hooked[2].said(name)[0], hooked[3].said(name)[0]) == ("hit", "changed"), (hooked[2].said(name), source)

"""Programs that are built from parts at random are run to a hit. Then one thing in each is changed."""

import os
import random
import textwrap

import pytest

from .traps import STATES, run_traps

pytestmark = pytest.mark.jax

SEED, PROGRAMS = int(os.environ.get("JAXCACHE_TEST_SEED", 0)), 24
HEADER = """
import argparse, contextlib, dataclasses, functools, logging, os, types, jax, jax.numpy as jnp, numpy as np
from harness import X, jit, named, traced_again

# Each has a part that differs in every run, and one that cannot be fingerprinted.
UNREAD = {"process": os.getpid(), "rng": np.random.default_rng()}
SETTINGS, ARGS, CONFIG = types.SimpleNamespace(**UNREAD), argparse.Namespace(**UNREAD), {**UNREAD, "inner": {**UNREAD}}

class Printing(logging.Handler):
    def emit(self, record):
        print(record.getMessage(), record.lineno)

LOG = logging.getLogger(__name__)
LOG.addHandler(Printing())

class Lazy:
    def __init__(self, given):
        vars(self).update(UNREAD, given=given)

    value = functools.cached_property(lambda self: self.given + 0)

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
    "registered": """
        class NEW_Box:
            def __init__(self, value):
                self.value = value
            def tree_flatten(self):
                return [self.value * NUMBER], None
            tree_unflatten = classmethod(lambda cls, _, children: cls(*children))
        def NEW(x):
            with contextlib.suppress(ValueError):
                jax.tree_util.register_pytree_node_class(NEW_Box)
            return jax.tree.leaves(NEW_Box(OLD(x)))[0]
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
SAYING = ["pass", "print('tracing', x.shape)", "LOG.warning('tracing %s', x.dtype)"]
CALLS = ["step(given)", "step.lower(given).compile()(given)", "jax.pmap(named(lambda x: F(x)))(given[None])"]
PLACES = [
    ("NAME = VALUE", "NAME"),
    ("SETTINGS.NAME = VALUE", "SETTINGS.NAME"),
    ("ARGS.NAME = VALUE", "getattr(ARGS, 'NAME')"),
    ("CONFIG['inner']['NAME'] = VALUE", "CONFIG['inner'].get('NAME')"),
    ("NAME = {**UNREAD, 'value': VALUE}", "NAME['value']"),
    ("NAME = Lazy(VALUE)", "NAME.value"),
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
        f"def NEW(x):\n    {choose.choice(SAYING)}\n    both = OLD(x), jax.grad(lambda x: OLD(x).sum())(x)\n"
        f"    return {choose.choice(RESULTS)}\nstep = jit(NEW, donate_argnums={donated})"
    )
    call = choose.choice(CALLS).replace("F", f"f{len(parts) - 1}")
    changed, lines = choose.randrange(len(parts)), ["f0 = jnp.square"]
    for place, part in enumerate(parts):
        setting, reading = choose.choice(PLACES)
        text = f"{setting}\n{part}".replace("NUMBER", reading).replace("NAME", f"number_{number}_{place}")
        text = text.replace("VALUE", "3.0" if (state, place) == ("B", changed) else "2.0")
        lines.append(text.replace("NEW", f"f{place + 1}").replace("OLD", f"f{place}"))
        if part is parts[-1]:
            # A second lowering would have nothing to skip, and a gradient may need what was donated.
            fitting = [each for each in EARLIER_STEP if each[:10] != call[:10] and not (donated and "grad" in each)]
            earlier = choose.sample(fitting, choose.randint(0, 1))
            lines += [each.replace("F", "step").replace("(X)", "(jnp.array(X))") for each in earlier]
        else:
            lines += [each.replace("F", f"f{place + 1}") for each in choose.sample(EARLIER, choose.randint(0, 2))]
    lines.append(f"given = jnp.array(X)\nreturn {call}, given.is_deleted(), step(jnp.array(X))")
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
        third, fourth = (
            {each["state"] for each in run.direct if each["function"] == f"case_{name}"} for run in hooked[2:]
        )
        assert third == {"hit"} and "changed" in fourth, (hooked[2].direct, source)

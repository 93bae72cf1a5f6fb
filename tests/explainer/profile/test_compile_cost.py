"""What makes a compile slow: its operations by line, and the findings that say so, from real runs."""

import re

import pytest

from ...support import EMBED_CONSTANTS, Project

pytestmark = pytest.mark.jax

LINES = """
import library
x = np.ones(4, "f4")

@jax.jit
def inner(v):
    return jnp.tanh(v) * jnp.cos(v)  # inner
@jax.jit
def middle(v):
    return inner(inner(v))
def body(v, _):
    v = jnp.sin(v)  # body
    return jnp.exp(v), None  # returned

@jax.jit
def step(v):
    for _ in range(5):
        v = middle(v)
    v = jnp.where(v > 0, v, -v)  # where
    v = jnp.where(v > 1, v, -v)  # again
    v = library.apply(v)  # library
    return jax.lax.scan(body, v, None, length=1000)[0]  # scan
step(x)
jax.jit(library.apply)(x)  # call
"""
LIBRARY = """
import jax.numpy as jnp
def apply(v):
    return second(first(v))
def first(v):
    for _ in range(11):
        v = jnp.sin(v)
    return v
def second(v):
    for _ in range(9):
        v = jnp.cos(v)
    return v
"""


def places(project):
    lines = enumerate((project.root / "main.py").read_text().splitlines(), 1)
    return {found[1]: f"main.py:{number}" for number, line in lines if (found := re.search(r"  # (\w+)$", line))}


def test_operations_count_for_the_users_line_as_xla_sees_them(on_every_release):
    project = on_every_release
    project.write("site-packages/library.py", LIBRARY)
    project.hooked(project.program(LINES), env={"PYTHONPATH": "site-packages"})
    at, lines = places(project), project.json("inspect", project.stored()[1], "--lines")["lines"]
    counts = {line["source"]: line["operations"] for line in lines}
    assert list(counts.values()) == sorted(counts.values(), reverse=True)
    expected = {"inner": 30, "library": 20, "where": 3, "again": 3, "body": 1, "returned": 1}
    assert {name: counts.pop(at[name]) for name in expected} == expected and list(counts) == [at["scan"]]
    assert [(call["function"], call["operations"]) for call in lines[1]["calls"]] == [("first", 11), ("second", 9)]
    rows = {row["function"]: row for row in project.json("profile")["functions"]}
    assert rows["step"]["lines"] == lines and rows["step"]["operations"] == sum(line["operations"] for line in lines)
    assert [(line["source"], line["operations"]) for line in rows["apply"]["lines"]] == [(at["call"], 20)]


def test_lines_in_words_and_where_there_are_none(project):
    project.write("site-packages/library.py", LIBRARY)
    project.stock(project.program(LINES), env={"PYTHONPATH": "site-packages"})
    assert "has none. Run its program once" in project.fails("inspect", project.entry("step"), "--lines")
    project.hooked(env={"PYTHONPATH": "site-packages"})
    done = project.cli("inspect", project.entry("step"), "--lines")
    assert re.search(rf"^ +30 +\d\d% +{places(project)['inner']} +inner$", done.stdout, re.M) and not done.stderr
    assert re.search(r"^ +11 +library.py:7 +first$", done.stdout, re.M)
    project.program("\n" + LINES)
    assert "main.py has changed since" in project.cli("inspect", project.entry("step"), "--lines").stderr


def test_calls_within_calls_are_counted_and_not_expanded(project):
    project.program("""
        def doubled(inner):
            @jax.jit
            def twice(v):
                v = inner(v)
                return inner(v)
            return twice
        function = jnp.sin
        for _ in range(18):
            function = doubled(function)
        from _jaxcache.hooks import start
        from _jaxcache.keys.record import Record
        from _jaxcache.explainer.programs.counts import OperationCounts
        counts = OperationCounts(Record.decode(start.preview(function.lower(1.0))["record"]))
        print(counts.total, counts.inlined.total())
    """)
    assert project.hooked().printed == [f"{2**18} {2**18}"]


# Each compile is slowed by its operations, so that a quick machine has the finding too.
SLOW_COMPILER = """
import time
from jax._src import compiler
name = "backend_compile_and_load" if hasattr(compiler, "backend_compile_and_load") else "backend_compile"
def slowly(backend, module, *rest, real=getattr(compiler, name), **named):
    time.sleep(1.05 * (len(str(module)) > 5_000))
    return real(backend, module, *rest, **named)
setattr(compiler, name, slowly)
CURED = "cured" in sys.argv
x = np.ones((2, 2), "f4")
"""
LARGE = """
def layer(v):
    v = jnp.abs(jnp.negative(jnp.floor(jnp.ceil(v + 1)))) * 2 - 3
    return jnp.minimum(jnp.maximum(jnp.sign(v) / 4, -5), 6).T
def block(v):
    v = layer(v)
    v = layer(v)
    v = layer(v)
    return layer(v)
def deep(v):
    v = block(v)  # deep
    time.sleep(0.02)  # So that tracing it costs enough to be told of.
    v = block(v)
    v = block(v)
    v = block(v)
    v = layer(v)
    return layer(jnp.sin(v))

@jax.jit
def shared(v):
    return deep(v)
@jax.jit
def chain(v):
    if CURED:
        return jax.lax.scan(lambda v, _: (shared(v), None), v, None, length=6)[0]
    for _ in range(6):  # chained
        v = shared(v)
    return v
chain(x)

@jax.jit
def ensemble(members):
    if CURED:
        return jax.vmap(deep)(jnp.stack(members)).sum(0)
    total = 0
    for member in members:  # members
        total += deep(member)
    return total
ensemble([x] * 7)

def update(leaf):
    leaf = jnp.abs(jnp.negative(jnp.floor(leaf + 1))) * 2 - 3  # update
    return leaf
@jax.jit
def mapped(leaves):
    return jax.vmap(update)(jnp.stack(leaves)) if CURED else jax.tree.map(update, leaves)
mapped([x] * 180)

stage = jax.jit(deep) if CURED else deep
@jax.jit
def pipeline(v):
    v = stage(jnp.flip(v))
    v = stage(v * 3)
    v = stage(jnp.cumsum(v, 0))
    v = stage(v / 7)
    v = stage(jnp.exp(v))
    return stage(jnp.log(v))
pipeline(x)
"""
# By function: what the cause and the cure say.
EXPECTED = {
    "chain": ("The 6 turns of the loop at {chained} make 100%", "needs the last one's result, so use jax.lax.scan"),
    "ensemble": (
        "The 7 turns of the loop at {members} make 100%",
        "independent, so stack their inputs and use jax.vmap",
    ),
    "mapped": ("180 runs of update ({update}) make 100%", "use jax.vmap"),
    "pipeline": ("6 calls of deep ({deep}) make 99%", "Put deep under jax.jit"),
}


@pytest.fixture(scope="module")
def large(python, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("large"), python)
    project.program(SLOW_COMPILER + LARGE)
    return project, project.hooked().report


@pytest.mark.oldest_and_newest
@pytest.mark.parametrize("function", EXPECTED)
def test_a_large_program_is_given_the_cure_that_fits(large, function):
    project, report = large
    [finding] = [each for each in report["findings"] if each["function"] == function and each["kind"] != "slow-trace"]
    [row] = project.json("profile", function, "--run", report["run"])["functions"]
    assert (finding["kind"], finding["count"]) == ("large-program", row["operations"])
    cause, cure = EXPECTED[function]
    assert cause.format_map(places(project)) in finding["message"] and cure in finding["remedy"]
    spent = row["trace_seconds"] + row["lower_seconds"] + row["compile_seconds"] * (function != "pipeline")
    assert spent * 0.7 < finding["seconds"] < spent


@pytest.mark.oldest_and_newest
def test_each_cure_removes_its_finding_and_a_hit_has_none(large):
    project, _ = large
    for arguments in (["main.py", "cured"], ["main.py"]):
        assert {each["kind"] for each in project.hooked(*arguments).report["findings"]} <= {"slow-trace"}


def test_leaves_of_unlike_shapes_are_not_to_be_stacked(project):
    project.program(
        SLOW_COMPILER
        + """
def clip(leaf):
    norm = jnp.sqrt(jnp.abs(jnp.sum(leaf))) * 2 + 1
    return leaf * jnp.minimum(jnp.maximum(jnp.floor(jnp.ceil(jnp.sign(norm) - 3) / 4), -5), 6)
jax.jit(lambda leaves: jax.tree.map(clip, leaves))([np.ones(size, "f4") for size in range(1, 85)])
"""
    )
    assert "large-program" not in [each["kind"] for each in project.hooked().report["findings"]]
    assert project.json("profile")["functions"][0]["operations"] > 1000


def test_an_unrolled_loop_is_not_told_twice(project):
    project.program(
        SLOW_COMPILER
        + """
@jax.jit
def simulate(v):
    for _ in range(350):
        v = jnp.sin(v) * v + v
    return v
simulate(x)
"""
    )
    assert [each["kind"] for each in project.hooked().report["findings"]] == ["unrolled-loop"]


FOLDING = """
import time
index, noise = np.arange(400_000, dtype="i4")[::-1].copy(), np.random.default_rng(0).random(400_000, "f4")
options = {"xla_disable_hlo_passes": "constant_folding"} if "option" in sys.argv else None
given = index if "argument" in sys.argv else None
def alike(scale, given):
    return scale * jnp.zeros(400_000).at[index if given is None else given].add(1.0)  # alike
def varied(scale, given):
    return scale * jnp.zeros(400_000).at[index if given is None else given].add(noise)  # varied
def only_holding(scale, given):
    return scale * noise
for function in (alike, varied, only_holding):
    jax.jit(function).lower(1.0, given).compile(options)
"""


def test_constant_folding_is_found_at_its_line_and_either_cure_removes_it(on_release):
    project = on_release
    project.program(EMBED_CONSTANTS + FOLDING)

    def folded(*arguments):
        findings = project.hooked("main.py", *arguments).report["findings"]
        return {each["function"]: each for each in findings if each["kind"] == "constant-folding"}

    found = folded()
    operations = project.json("inspect", project.entry("alike"))["operations"]
    if {"scatter", "while"} & {*operations}:
        assert found == {}, "this XLA folds nothing so large"
        return
    assert {name: each["count"] for name, each in found.items()} == {"alike": 1_600_000, "varied": 1_600_000}
    for name, finding in found.items():
        assert f"{places(project)[name]} has operations that need no argument" in finding["message"]
        assert "xla_disable_hlo_passes" in finding["remedy"] and "as arguments" in finding["remedy"]
    assert folded("option") == folded("argument") == {}

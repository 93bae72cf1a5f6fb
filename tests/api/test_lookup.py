"""`lookup` and `why` from inside a program, and which earlier function counts as a relative."""

import json
import sys

import pytest

from ..support import ROOT, Project

pytestmark = pytest.mark.jax

LOOKING = """
import jaxcache_cli
def f(x):
    return x * 2
def look(size):
    found = jaxcache_cli.lookup(jax.jit(f).lower(np.ones(size, "f4")))
    print(json.dumps([found.key, found.cached, found.reason, found.message, EVENTS["backend_compile_duration"]]))
look(2)
jaxcache_cli.install("cache") if "hooked" in sys.argv else None
look(2)
jax.jit(f)(np.ones(2, "f4"))
look(2)
look(3)
try:
    jaxcache_cli.lookup(f)
except jaxcache_cli.JaxCacheError as error:
    print(error)
"""


@pytest.mark.parametrize("mode", ["hooked", "stock"])
def test_lookup_compiles_nothing_and_gives_jaxs_key(on_release, mode):
    on_release.program(LOOKING)
    *lines, error = on_release.stock(
        "main.py", mode, env={"PYTHONPATH": ROOT, "JAX_COMPILATION_CACHE_DIR": "cache"}
    ).printed
    first, before, after, other = map(json.loads, lines)
    assert [first[0], before[0], after[0]] == on_release.stored() * 3
    assert [row[1:3] for row in (before, after)] == [[False, "new"], [True, None]]
    assert [row[4] for row in (first, before, after, other)] == [0, 0, 1, 1]
    assert other[2] == ("signature" if mode == "hooked" else "unknown") and "lower" in error
    assert ("x changed from f32[2] to f32[3]" in other[3]) == (mode == "hooked")


NOTEBOOK = r"""
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
for cell in [
    "import jax, jaxcache_cli; jaxcache_cli.install()",
    "@jax.jit\ndef loss(x):\n    return x * 2.0\nloss(1.0);",
    "half = jax.jit(lambda x: x / 2)\nhalf(1.0);",
    "other = jax.jit(lambda x: x - 9)\nother(1.0);",
    "# edited\n@jax.jit\ndef loss(x):\n    return x * 3.0\nloss(1.0);",
    "half = jax.jit(lambda x: x / 4)\nhalf(1.0);",
    "jaxcache_cli.why()",
]:
    shell.run_cell(cell, store_history=True).raise_error()
"""


def test_a_redefinition_in_a_new_cell_finds_its_relative(project):
    shown = project.execute([sys.executable, project.write("nb.py", NOTEBOOK)], env={"IPYTHONDIR": project.root}).stdout
    assert "0 hits, 5 misses (3 new, 2 constant)" in shown
    assert "changed from 2.0 to 3.0" in shown and "changed from 2.0 to 4.0" in shown


def test_namesakes_stay_apart_as_a_file_is_edited(project):
    def reasons(body, name="main.py"):
        project.program(body, name)
        misses = project.hooked(name).report["misses"]
        return sorted((miss["reason"], miss["cause"].rpartition("changed ")[2]) for miss in misses)

    new = ("new", "not seen before")
    step = "def step(x):\n    return x * {}\njax.jit(step)(1.0)\n"
    first = "a = jax.jit(lambda x: x + 2)(1.0)\njax.jit(lambda x: x - 3)(1.0), jax.jit(lambda x: x - 4)(1.0)\n"
    assert reasons(first + step.format(5)) == [new] * 4
    inserted = "b = jax.jit(lambda x: x + 6)(1.0)\n" + first
    assert reasons(inserted + step.format(7)) == [("constant", "from 5.0 to 7.0"), new]
    assert reasons(inserted.replace("+ 2", "+ 8")) == [("constant", "from 2.0 to 8.0")]
    assert reasons(step.format(9), "unrelated.py") == [new]


def test_the_nearest_differs_least_and_is_the_latest_among_equals(project):
    body = """
        def f(a, b):
            return a.sum() + b.sum()
        for a, b in json.loads(sys.argv[1]):
            jax.jit(f)(np.ones(a), np.ones(b))
    """
    project.program(body)
    project.hooked("main.py", "[[1, 9], [2, 9], [3, 3]]")
    project.hooked("main.py", "[[1, 9], [3, 3]]")
    assert project.hooked("main.py", "[[4, 9]]").miss("f")["cause"] == "a changed from f32[1] to f32[4]"


def test_diff_across_two_caches(project):
    theirs = Project(project.root / "ci")
    for where, flags in ((theirs, "--xla_cpu_enable_fast_math=true"), (project, "")):
        where.program()
        where.hooked(env={"XLA_FLAGS": flags})
    changes = project.json("diff", theirs.entry("step"), "step")["changes"]
    assert (changes[0]["component"], changes[0]["reason"]) == ("xla_flags", "xla-flags")
    assert ("cache-path" in [change["reason"] for change in changes]) == project.python.hashes_path
    assert project.json("diff", "step", "step")["changes"] == []
    assert "stablehlo.tanh" in project.cli("extract", "step", "--as", "stablehlo").stdout
    shown = project.on_terminal("explain", "step", env={"NO_COLOR": 1})
    assert "Verified" in shown and "\x1b" not in shown


def test_a_librarys_function_is_followed_by_the_call_that_led_to_it(on_release):
    on_release.program("x, y = jnp.ones(3), jnp.ones(int(sys.argv[1]))\njax.scipy.stats.norm.pdf(x), jnp.cov(x)")
    assert {miss["reason"] for miss in on_release.hooked("main.py", 5).report["misses"]} == {"new"}
    [miss] = on_release.hooked("main.py", 7).report["misses"]
    assert miss["cause"] == "its result changed from f32[5] to f32[7]" and miss["source"].startswith("main.py:")


LAYERS = """
import jax, jax.numpy as jnp
def init(sizes):
    return [jnp.ones(size) for size in sizes]
def descent():
    def update(x): return x - 1
    return update
def ascent():
    def update(x): return x + 1
    return update
def step(rule, size):
    return jax.jit(rule())(jnp.zeros(size))
"""


def test_what_a_library_compiles_for_one_line_is_not_a_series_of_changes(on_release):
    on_release.write("site-packages/layers.py", LAYERS)
    on_release.env["PYTHONPATH"] = "site-packages"
    on_release.program("""
        import layers
        layers.init([(2, int(sys.argv[1])), (4, 5)])
        jax.tree.map(jnp.negative, [np.ones(2), np.ones(3)])
        for rule in (layers.descent, layers.ascent, layers.ascent):
            layers.step(rule, 6)
        for size in (2, 3):
            jnp.sin(np.ones(size))
    """)
    misses = on_release.hooked("main.py", 3).report["misses"]
    assert [(miss["function"], miss["reason"]) for miss in misses if miss["reason"] != "new"] == [("sin", "signature")]
    [miss] = on_release.hooked("main.py", 7).report["misses"]
    assert miss["cause"] == "its result changed from f32[2,3] to f32[2,7]"


def test_an_installed_program_is_placed_by_its_own_lines(project):
    project.write("site-packages/layers.py", LAYERS)
    code = "import layers, sys\nfor size in (6, 7): layers.step(layers.ascent, size)"
    misses = project.hooked("-c", code, env={"PYTHONPATH": "site-packages"}).report["misses"]
    updates = sorted((miss["reason"], miss["source"]) for miss in misses if miss["function"] == "update")
    assert updates == [("new", "layers.py:12"), ("signature", "layers.py:12")]

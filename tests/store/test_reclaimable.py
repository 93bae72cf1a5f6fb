"""Each test has programs that could fool it, and says which of their entries are reclaimable."""

import os
import shutil
import time

import pytest

from jaxcache_cli import Cache

from ..support import DAY, EMBED_CONSTANTS, QUICK_COMPILER, backdate, footprint, make_key

pytestmark = pytest.mark.jax

SIMPLE = """
@jax.jit
def step(x):
    return x * {}

step(np.ones(4, "f4"))
"""
# Each function is one case. EDIT differs between the two runs, and the first is given a sweep.
CASES = """
import functools, sys
X, RATES = np.ones(4, "f4"), [float(word) for word in sys.argv[1:]]

@jax.jit
def own_body(x):
    return x * EDIT

def helper(x):
    return jnp.sin(x) + EDIT

@jax.jit
def its_callee(x):
    return helper(x)

@jax.jit
def untouched(x):
    return x - 1

@functools.partial(jax.jit, static_argnums=1)
def static_sweep(x, rate):
    return x * rate + EDIT

@jax.jit
def shapes(x):
    return x / EDIT

def closing_over(rate):
    def closure_sweep(x):
        return x * rate - EDIT
    return jax.jit(closure_sweep)

def hiding(values):
    def hidden_sweep(x):
        return x ** values[0] - EDIT
    return jax.jit(hidden_sweep)

def holding(values):
    def only_its_caller(x):
        return x % values[0]
    return jax.jit(only_its_caller)

def caller():
    holding([EDIT])(X)

def embedding(table):
    def other_constant(x):
        return (x[0] * table).sum() + EDIT
    return jax.jit(other_constant)

def power():
    return EDIT

class Net:
    def __call__(self, x):
        return x + EDIT

@jax.jit
def plain_helper(x):
    return x ** power()

@jax.jit
def method_like_its_caller(x):
    return Net()(x)

class Trainer:
    def __call__(self):
        method_like_its_caller(X)

plain_helper(X), Trainer()()

if RATES[1:]:
    def namesake(x):
        return x + 100
else:
    def namesake(x):
        return x + 200

own_body(X), its_callee(X), untouched(X), caller(), jax.jit(namesake)(X)
embedding(np.arange(500, dtype="f4") * len(RATES))(X)
for rate in RATES:
    static_sweep(X, rate), closing_over(rate)(X), hiding([rate])(X), shapes(np.ones(int(rate), "f4"))
"""


@pytest.fixture
def project(project):
    project.env |= QUICK_COMPILER
    return project


def reclaimable(project):
    rows = project.json("ls", "--long")["entries"]
    found = sorted((row["function"], row["reclaimable"]) for row in rows if row["reclaimable"])
    assert len(project.json("prune", "--reclaimable", "--dry-run")["removed"]) == len(found)
    return found


def run(project, factor, name="app/main.py", **options):
    return project.hooked(project.program(SIMPLE.format(factor), name), **options)


def set_last_use(project, seconds_ago):
    for path in project.cache.glob("*-cache"):
        backdate(path, seconds_ago)
        used = int((time.time() - seconds_ago) * 1e9)
        path.with_name(path.name.replace("-cache", "-atime")).write_bytes(used.to_bytes(8, "little"))


@pytest.mark.oldest_and_newest
def test_an_edit_and_not_a_sweep(on_release):
    project = on_release
    project.env |= QUICK_COMPILER
    project.hooked(project.program(EMBED_CONSTANTS + CASES.replace("EDIT", "2")), 3, 5)
    assert reclaimable(project) == []
    project.hooked(project.program(EMBED_CONSTANTS + CASES.replace("EDIT", "7")), 3)
    edited = [
        "closure_sweep",
        "its_callee",
        "method_like_its_caller",
        "own_body",
        "plain_helper",
        "shapes",
        "static_sweep",
    ]
    assert reclaimable(project) == [(function, "edited") for function in edited]
    project.cli("prune", "--reclaimable")
    assert project.hooked("main.py", 3).report["misses"] == []
    missed = project.hooked(project.program(EMBED_CONSTANTS + CASES.replace("EDIT", "2")), 5, 5).report["misses"]
    assert sorted(miss["function"] for miss in missed) == edited[1:5]


def test_not_what_is_pinned_was_used_since_or_has_no_record(project):
    run(project, 2)
    [old] = project.stored()
    run(project, 3)
    assert reclaimable(project) == [("step", "edited")]
    project.cli("pin", old)
    assert reclaimable(project) == []
    project.cli("unpin", old)
    (record := project.cache / ".jaxcache/records" / old).rename(project.root / "record")
    assert reclaimable(project) == []
    (project.root / "record").rename(record)
    assert run(project, 2).score == (1, 1) and reclaimable(project) == []


def test_not_while_another_checkout_project_or_file_may_want_it(project):
    for checkout in ("app", "worktree"):
        project.write(f"{checkout}/pyproject.toml", "[project]\nname = 'app'")
    for name in ("app/main.py", "worktree/main.py", "other/main.py"):
        run(project, 2, name)
    run(project, 5, "app/experiment/main.py")
    for name in ("worktree/main.py", "other/main.py"):
        run(project, 3, name)
        assert reclaimable(project) == []
    run(project, 4)
    assert reclaimable(project) == [("step", "edited")]


def test_nothing_that_another_machine_or_user_has_used(project):
    elsewhere = {"XDG_CACHE_HOME": project.root / "another-home"}
    run(project, 2, env=elsewhere)
    run(project, 2)
    run(project, 3, env=elsewhere)
    run(project, 3)
    assert reclaimable(project) == []
    shutil.rmtree(project.root / "app")
    set_last_use(project, 30 * DAY)
    assert reclaimable(project) == []


def test_a_project_that_has_been_gone_for_a_week(project):
    run(project, 2, "disk/app/main.py")
    set_last_use(project, 8 * DAY)
    assert reclaimable(project) == []
    shutil.rmtree(project.root / "disk")
    assert reclaimable(project) == []
    (project.root / "disk").mkdir()
    assert reclaimable(project) == [("step", "project-gone")]
    older = project.add(age=9 * DAY)
    Cache(project.cache, max_size=footprint(project.cache)).put(make_key("jit_new", 0), bytes(100))
    assert older not in project.stored() and reclaimable(project) == [("step", "project-gone")]
    set_last_use(project, 6 * DAY)
    assert reclaimable(project) == []


def test_an_interpreter_that_has_a_later_jaxlib(project):
    (packages := project.root / "packages").mkdir()
    [jaxlib] = project.python.prefix.glob("lib/*/site-packages/jaxlib")
    (packages / "jaxlib").symlink_to(jaxlib)
    (installed := packages / f"jaxlib-{project.python.version}.dist-info").mkdir()
    run(project, 2, env={"PYTHONPATH": packages})
    set_last_use(project, 60)
    for version, expected in [("0.4.1", []), (project.python.version, []), ("9.0.0", [("step", "upgraded")])]:
        os.utime(installed := installed.rename(packages / f"jaxlib-{version}.dist-info"))
        assert reclaimable(project) == expected
    assert project.stock("app/main.py").score == (1, 1)
    set_last_use(project, 0)
    assert reclaimable(project) == []


def test_an_equivalent_key_that_is_used_instead_but_not_one_made_for_elsewhere(project):
    without = project.without("zstandard")
    run(project, 2, env=without)
    [first] = project.stored()
    assert run(project, 2).score == (1, 1) and reclaimable(project) == [("step", "duplicate")]
    assert project.json("prune", "--reclaimable")["removed"] == [first]
    assert project.json("relocate", "--for", project.cache, "--codec", "zlib")["rekeyed"] == 1
    run(project, 2, env=without)
    run(project, 2)
    assert first in project.stored() and reclaimable(project) == []


def test_the_cap_and_the_value_policy_take_it_first(project):
    run(project, 9, "other/main.py")
    [other] = project.stored()
    run(project, 2)
    [old] = set(project.stored()) - {other}
    run(project, 3)
    assert project.json("prune", "--max-size", "90%", "-n")["removed"] == [other]
    assert project.json("prune", "--max-size", "90%", "--policy", "value", "-n")["removed"] == [old]
    run(project, 8, "third/main.py", flags=["--max-size", f"{footprint(project.cache) + 1500}B"])
    assert len(project.stored()) == 3 and old not in project.stored()


def test_files_of_one_name_are_not_versions_of_each_other(project):
    for factor, name in enumerate(("first", "second"), 2):
        project.write(f"{name}/model.py", f"def forward(x):\n    return x * {factor}")
        run(project, factor, f"{name}/train.py")
    choosing = """
        import importlib
        model, train = (importlib.import_module(f"{sys.argv[1]}.{name}") for name in ("model", "train"))
        @jax.jit
        def step(x):
            return model.forward(x)
        step(np.ones(5, "f4")), train.step(np.ones(6, "f4"))
    """
    project.program(choosing)
    project.hooked("main.py", "first"), project.hooked("main.py", "second")
    assert len(project.stored()) == 6 and reclaimable(project) == []


def test_a_replay_is_no_use_and_its_order_is_no_history(project):
    for factor in (2, 5, 3):
        run(project, factor)
    project.cli("pack", "--recipes-only", "-o", "recipes")
    project.cli("warm", "--from", "recipes")
    assert len(project.json("prune", "--project", "app", "--dry-run")["removed"]) == 3
    shutil.rmtree(project.cache)
    project.cli("warm", "--from", "recipes")
    assert [row["project"] for row in project.json("ls", "--by", "project")["projects"]] == ["app"]
    assert reclaimable(project) == [] and run(project, 3).score == (1, 1) and reclaimable(project) == []


def test_the_cap_knows_what_a_killed_run_used(project):
    run(project, 9, "other/main.py")
    [oldest] = project.stored()
    run(project, 2)
    killed = project.program(SIMPLE.format(2) + "import os; os.kill(os.getpid(), 9)", "killed/main.py")
    project.execute(project.hooked_command(killed), status=-9)
    run(project, 3)
    run(project, 3, flags=["--max-size", f"{footprint(project.cache) - 1}B"])
    assert len(project.stored()) == 2 and oldest not in project.stored()

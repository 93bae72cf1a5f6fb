"""What the hooks time. A sleep stands for slow work, so that no figure depends on the machine's speed."""

import itertools
import json

import pytest

from ..support import Project, finish, wait_for

pytestmark = pytest.mark.jax

PHASES = ("trace", "lower", "compile", "load")
NAP = 0.2

NESTED = f"""
import time
x = np.ones(4, "f4")

def slowly(v):
    time.sleep({NAP})
    return v + 1

@jax.jit
def inner(v):
    return slowly(v)

@jax.jit
def outer(v):
    with jax.ensure_compile_time_eval():
        table = jnp.arange(4.0)
    return inner(v) * table

def shaped(v):
    return slowly(v)

def body(carry, _):
    return slowly(carry), None

@jax.jit
def derived(v):
    return slowly(v).sum()

def failing(v):
    slowly(v)
    raise ValueError

def ahead(v):
    return v - 1

jax.devices()
started = time.perf_counter()
outer(x), jax.eval_shape(shaped, x), jax.lax.scan(body, x, None, length=2), jax.grad(derived)(x)
try:
    jax.jit(failing)(x)
except ValueError:
    pass
lowered = jax.jit(ahead).lower(x)
before = time.perf_counter()
time.sleep({NAP})
idle = time.perf_counter() - before
lowered.compile()
print(time.perf_counter() - started - idle)

with jax.checking_leaks():
    jax.eval_shape(lambda v: jax.lax.scan(lambda c, _: (c * 2, None), v, None, length=2), x)
"""

IN_MEMORY = """
import weakref
x = np.ones(4, "f4")

class Held:
    pass

@jax.jit
def loss(v):
    return (v * v).sum()

@jax.jit
def calling_back(v):
    return jax.pure_callback(np.sin, v, v)

def body(carry, _):
    return carry + 1, None

def calls():
    loss(x), jax.grad(loss)(x), calling_back(x), jnp.sin(x), jax.lax.scan(body, x, None, length=2)

calls(), calls()
ours = set()
sys.setprofile(lambda frame, *_: "jaxcache_cli" in frame.f_code.co_filename and ours.add(frame.f_code.co_name))
calls()
sys.setprofile(None)
print(sorted(ours))

static, closed, array = Held(), Held(), jnp.ones(3)
references = list(map(weakref.ref, (static, closed, array)))
jax.jit(lambda v, _, closed=closed: v + 1, static_argnums=1)(array, static)
del static, closed, array
jax.clear_caches(), gc.collect()
print([reference() for reference in references])
"""


def seconds(row):
    return sum(row[f"{phase}_seconds"] for phase in PHASES)


def rows_of(project, *arguments):
    """The costliest of each name: on 0.4.38 a backward pass has no source, and so a row of its own."""
    return {row["function"]: row for row in reversed(project.json("profile", *arguments)["functions"])}


@pytest.fixture(scope="module")
def nested(python, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("nested"), python)
    return project, project.hooked(project.program(NESTED))


def test_a_trace_belongs_to_the_outermost_function_with_or_without_a_request(nested):
    rows = rows_of(nested[0])
    assert not rows.keys() & {"inner", "body", "slowly"}
    for name in ("outer", "shaped", "scan", "derived", "failing"):
        assert rows[name]["trace_seconds"] >= NAP and rows[name]["source"].startswith("main.py:"), name
    assert [rows[name]["requests"] for name in ("outer", "shaped", "scan", "failing", "ahead")] == [1, 0, 1, 0, 1]
    assert rows["ahead"]["traces"] == 1 and all(rows["ahead"][f"{phase}_seconds"] for phase in PHASES[:3])


def test_nothing_is_counted_twice_and_the_programs_own_time_is_left_out(nested):
    project, done = nested
    profile = project.json("profile", "--trace", "trace.json")
    counted = [row for row in profile["functions"] if row["function"] != "<lambda>"]
    assert 5 * NAP <= sum(map(seconds, counted)) <= float(done.printed[0])
    assert sum(map(seconds, profile["functions"])) == pytest.approx(seconds(profile), abs=0.01)
    assert (seconds(done.report), profile["requests"], profile["load_seconds"]) == (seconds(profile), done.score[1], 0)

    events = [
        each for each in json.loads((project.root / "trace.json").read_text())["traceEvents"] if each["ph"] == "X"
    ]
    assert sum(event["dur"] for event in events) / 1e6 == pytest.approx(seconds(profile), abs=0.01)
    assert all(first["ts"] + first["dur"] <= second["ts"] for first, second in itertools.pairwise(events))
    names = [event["name"] for event in events]
    assert names.index("trace outer") < names.index("compile iota") < names.index("lower outer")


def test_a_caches_own_copy_has_what_came_before_the_first_request(nested):
    assert rows_of(nested[0], "--dir", "cache") == rows_of(nested[0])


def test_calls_from_memory_run_none_of_our_code_and_we_keep_nothing_alive(on_release):
    done = on_release.hooked(on_release.program(IN_MEMORY))
    assert done.printed == ["[]", "[None, None, None]"] and not done.warnings


def test_threads_and_processes_and_a_saving_that_counts_once(project):
    project.program("""
        import multiprocessing
        from concurrent.futures import ThreadPoolExecutor

        def work(times):
            for _ in range(times):
                jax.jit(lambda v: v + 1)(np.float32(1))

        def sized(v):
            return v * 2

        if __name__ == "__main__":
            with ThreadPoolExecutor(3) as pool:
                list(pool.map(lambda size: jax.jit(sized).lower(np.ones(size)).compile(), range(1, 7)))
            work(3)
            child = multiprocessing.get_context("spawn").Process(target=work, args=[5])
            child.start(), child.join()
    """)
    report, profile = project.hooked().report, project.json("profile")
    counts = {row["function"]: (row["traces"], row["requests"], row["retraces"]) for row in profile["functions"]}
    assert counts == {"sized": (6, 6, 0), "<lambda>": (8, 8, 6)} and report["retraces"] == 6
    assert sorted(row["requests"] for row in profile["processes"]) == [5, 9]
    # The child's first hit is the only one that saved anything.
    [miss] = [miss for miss in report["misses"] if miss["function"] == "<lambda>"]
    assert report["hits"] == 7 and report["seconds_saved"] <= miss["seconds"]


def test_a_run_that_is_still_tracing_and_then_a_server(project):
    project.program(f"""
        import time
        def slow(v):
            time.sleep({NAP})
            return v
        lowered = jax.jit(slow).lower(1.0)
        input()
        lowered.compile()
        for _ in range(2000):
            jax.eval_shape(lambda v: v, 1.0)
        for _ in range(230):
            jax.jit(lambda: 1)()
    """)
    process = project.start(project.hooked_command(), stdin=-1)
    wait_for(lambda: "slow" in (shown := project.cli("profile", status=None).stdout) and "so far" not in shown)
    live = project.json("profile")
    assert (live["state"], live["requests"]) == ("live", 0) and live["trace_seconds"] >= NAP
    assert "229 hits, 2 misses" in finish(process, stdin="\n").stderr
    profile = project.json("profile")
    assert sorted((row["traces"], row["requests"]) for row in profile["functions"]) == [(1, 1), (230, 230), (2000, 0)]
    assert [finding["count"] for finding in profile["findings"] if finding["kind"] == "retrace"] == [230]
    assert max(len(path.read_bytes().splitlines()) for path in project.cache.glob(".jaxcache/runs/*/*")) < 1000


def test_under_pytest_only_one_tests_own_repeats_are_a_retrace(project):
    body = """
        import pytest
        @pytest.mark.parametrize("name", ["a b", "c"])
        def test_once(name):
            jax.jit(lambda v: v + 1)(1.0)
        def test_twice():
            for _ in range(2):
                jax.jit(lambda v: v + 2)(1.0)
    """
    project.hooked("-m", "pytest", "-p", "no:cacheprovider", project.program(body, name="test_it.py"))
    profile = project.json("profile")
    assert {row["test"]: (row["hits"], row["misses"]) for row in profile["tests"]} == {
        "test_it.py::test_once[a b]": (0, 1),
        "test_it.py::test_once[c]": (1, 0),
        "test_it.py::test_twice": (1, 1),
    }
    [finding] = profile["findings"]
    assert (finding["count"], profile["retraces"]) == (2, 2)
    assert "test_it.py::test_twice" in project.cli("profile", "--by", "test").stdout


def test_the_librarys_profile_in_a_notebook(project):
    cells = """
        import jaxcache_cli
        from IPython.core.interactiveshell import InteractiveShell
        shell = InteractiveShell.instance()
        shell.run_cell("import jax, jaxcache_cli; jaxcache_cli.install()")
        shell.run_cell("for _ in range(2):\\n    jax.jit(lambda v: v + 1)(1.0)\\njax.eval_shape(abs, 1.0);")
        profile = jaxcache_cli.profile()
        print(json.dumps(shell.display_formatter.format(profile)[0]))
        print(len(profile.functions), profile.findings[0].kind)
    """
    shown, summary = project.stock(project.program(cells)).printed[-2:]
    assert summary == "2 retrace"
    assert "<table" in json.loads(shown)["text/html"] and "&lt;lambda&gt;" in json.loads(shown)["text/html"]
    assert "It is defined anew in each turn of the loop" in json.loads(shown)["text/plain"]


def test_an_operation_that_is_traced_late_does_not_take_its_functions_name(on_release):
    on_release.program("@jax.jit\ndef binned(v):\n  return jnp.digitize(v, np.arange(3.0))\nbinned(1.0)")
    on_release.hooked()
    assert [(row["function"], row["requests"]) for row in on_release.json("profile")["functions"]] == [("binned", 1)]

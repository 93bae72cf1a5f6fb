import pytest

pytestmark = pytest.mark.jax

RETRACING = """
for _ in range(int(sys.argv[1])):
    jax.jit(lambda x: x + 1)(1.0)
"""


def test_a_warm_run_gets_one_line_unless_more_or_less_is_asked_for(project):
    project.program()
    assert [line.split()[1] for line in project.hooked().stderr.splitlines()] == ["0", "waited", "cache"]
    [line] = project.hooked().stderr.splitlines()
    assert line.startswith("jaxcache: 2 hits, 0 misses; ")
    verbose = project.hooked(flags=["--verbose"]).stderr
    assert "jaxcache: waited " in verbose and f"jaxcache: cache {project.cache}" in verbose
    assert project.execute(project.hooked_command(flags=["--quiet", "--dir", "other"])).stderr == ""
    gated = project.hooked(flags=["--quiet", "--fail-on-miss", "--dir", "third"], status=1).stderr
    assert gated.startswith("jaxcache: --fail-on-miss: 2 compilations")
    assert "no process reported" in project.cli("run", "--quiet", "--", "true").stderr
    assert "not both" in project.fails("run", "--quiet", "--verbose", "--", "true")


def test_a_finding_is_given_once_and_then_counted_until_it_changes(project):
    project.program(RETRACING)
    assert "traced" not in project.hooked("main.py", 12, flags=["--quiet"]).stderr
    assert "traced 12 times" in project.hooked("main.py", 12).stderr
    project.program("\n\n" + RETRACING)
    [line] = project.hooked("main.py", 12).stderr.splitlines()
    assert line.endswith("; `jaxcache profile` has 1 finding")
    assert "traced 12 times" in project.hooked("main.py", 12, flags=["--verbose"]).stderr
    assert "traced 30 times" in project.hooked("main.py", 30).stderr


MANY = """
for size in range(1, 41):
    jax.jit(lambda v: v + int(sys.argv[1])).lower(np.ones(size, "f4")).compile()
"""


def test_the_summary_counts_what_it_has_no_time_to_explain_and_why_does_the_rest(project):
    project.hooked(project.program(MANY), 1)
    slow = project.write("slow/sitecustomize.py", SLOW_EXPLAINER)
    done = project.execute(project.hooked_command("main.py", 2), env={"PYTHONPATH": (project.root / slow).parent})
    assert "0 hits, 40 misses (10 constant, 30 more);" in done.stderr and "`jaxcache why` explains" in done.stderr
    assert "40 misses (40 constant)" in project.cli("why").stdout


# The first diagnosis then uses up the time.
SLOW_EXPLAINER = """
import sys, time
if "jaxcache_cli" in sys.orig_argv:
    from jaxcache_cli.ops import why
    def diagnose(*given, real=why.diagnose):
        until = time.thread_time() + 0.2
        while time.thread_time() < until and not hasattr(why, "was_slow"):
            pass
        why.was_slow = True
        return real(*given)
    why.diagnose = diagnose
"""
LATE = """
import atexit, time
def last():
    time.sleep(0.5)  # `run` has summed up by now.
    jax.jit(lambda v: v + 2)(1.0)
atexit.register(last)
import jax
jax.jit(lambda v: v + 1)(1.0)
"""


@pytest.mark.real_start
def test_what_is_compiled_after_the_hooks_have_closed_is_in_the_summary(project):
    done = project.execute(project.hooked_command(project.write("main.py", LATE)))
    assert done.stderr.startswith("jaxcache: 0 hits, 2 misses") and project.json("why")["state"] == "done"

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

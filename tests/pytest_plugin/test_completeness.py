"""`prune --unused` goes only by a session that ran its whole suite."""

import pytest

from jaxcache_cli.runs.reader import Runs
from jaxcache_cli.store.user import user_store

from .suites import session

SUITE = {
    "pytest.ini": "[pytest]\nmarkers = slow\n",
    "tests/test_a.py": "import pytest\ndef test_one(): pass\n@pytest.mark.slow\ndef test_two(): pass\n",
    "tests/more/test_b.py": "import pytest\ndef test_three(): pytest.skip()\n",
    "env/pyvenv.cfg": "",
    "env/test_installed.py": "",
    "build/test_built.py": "",
    "shard.py": "def pytest_collection_modifyitems(items): del items[1:]\n",
    "leave.py": "import pytest\ndef pytest_runtest_call(): pytest.exit('enough', 0)\n",
}
DESELECTED, NOT_RUN = "some tests were deselected", "some tests were not run"


def left_out(project, *arguments, files=(), **options):
    for name, text in (SUITE | dict(files)).items():
        project.write(name, text)
    session(project, "--jaxcache", *arguments, **options)
    [run] = Runs(user_store()).recent()
    assert run.state == "done"
    return run.left_out


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ([], None),
        (["-x", "tests/"], None),
        (["tests/test_a.py", "tests/more", "-k", "test"], None),
        (["-n1"], None),
        (["-k", "one"], DESELECTED),
        (["-m", "not slow", "-n1"], DESELECTED),
        (["-p", "shard"], DESELECTED),
        (["--lf"], "it had --lf"),
        (["--setup-plan"], "it had --setup-only"),
        (["--collect-only"], NOT_RUN),
        (["-p", "leave"], NOT_RUN),
        (["tests/test_a.py"], "it left out tests of tests/more/test_b.py"),
        (["tests/test_a.py::test_one", "tests/more"], "it left out tests of tests/test_a.py"),
        (["-o", "python_files=test_a.py"], "it had -o python_files"),
        (["--doctest-modules", "tests"], "it left out tests of leave.py"),
        (["--ignore=tests/more"], "it left out tests of tests/more/test_b.py"),
        (["--ignore-glob=*_a.py"], "it left out tests of tests/test_a.py"),
    ],
    ids=str,
)
def test_what_makes_a_session_partial(project, arguments, reason):
    assert left_out(project, *arguments) == reason


def test_a_session_in_a_subfolder_is_partial(project):
    assert left_out(project, cwd=project.root / "tests/more") == "it left out tests of tests/test_a.py"


def test_with_no_ini_file_the_repository_is_the_suite(project):
    for name in (".git/HEAD", "unit/test_a.py", "slow/test_b.py"):
        project.write(name, "def test_a(): pass")
    session(project, "--jaxcache", cwd=project.root / "unit")
    assert next(Runs(user_store()).recent()).left_out == "it left out tests of slow/test_b.py"


def test_testpaths_say_what_the_suite_is(project):
    assert left_out(project, files={"pytest.ini": "[pytest]\ntestpaths = tests/m*\n"}) is None


@pytest.mark.jax
def test_prune_refuses_after_a_partial_or_failed_session_and_works_after_a_whole_one(project):
    tests = """
        import os, jax
        def test_one():
            assert jax.jit(lambda x: x + 1)(1.0) and "FAIL" not in os.environ
        def test_two():
            jax.jit(lambda x: x + 2)(1.0)
    """
    project.write("test_a.py", tests)
    session(project, "--jaxcache")
    needed, stale = project.stored(), project.add("jit_stale")
    session(project, "--jaxcache", "-k", "one")
    assert f"only a part of its test suite: {DESELECTED}" in project.fails("prune", "--unused")
    session(project, "--jaxcache", "-x", env={"FAIL": 1}, status=1)
    assert "failed" in project.fails("prune", "--unused")
    session(project, "--jaxcache")
    assert project.json("prune", "--unused")["removed"] == [stale] and project.stored() == needed

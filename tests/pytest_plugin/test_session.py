"""The plugin, in real processes of pytest."""

import json
import re

import pytest

from ..support import JAXCACHE, Project
from .suites import KEYS, command, rows, session, write_suite

BY_TEST = {
    "(collection)": "0/2",
    "test_model.py::test_sets_up": "0/1",
    "test_model.py::test_uses": "0/1",
    "test_model.py::test_own[0]": "0/2",
    **{f"test_model.py::test_own[{length}]": "1/2" for length in range(1, 10)},
    "test_model.py::test_types[weak]": "0/1",
    "test_model.py::test_types[strong]": "0/1",
    "test_model.py::test_loop": "2/3",
    "test_model.py::test_child": "0/1",
}
JITS = "import jax\ndef test_a():\n    jax.jit(lambda x: x + 1)(1.0)\n"


@pytest.fixture(scope="module")
def cold(tmp_path_factory):
    project = write_suite(Project(tmp_path_factory.mktemp("suite")))
    done = session(project, "--jaxcache", "--jaxcache-durations=0")
    return project, done, project.json("profile"), project.json("why")


def scores(profile):
    return {row["test"]: f"{row['hits']}/{row['requests']}" for row in profile["tests"]}


@pytest.mark.jax
def test_the_summary_has_the_counts_the_times_and_each_test(cold):
    _, done, profile, _ = cold
    assert f"11 hits, {KEYS} misses" in done.stdout and "16 passed" in done.stdout
    assert re.search(r"Waited .* tracing, .* lowering, .* compiling, .* loading", done.stdout)
    assert rows(done) == scores(profile) == BY_TEST
    assert list(rows(done)) == [row["test"] for row in profile["tests"]]


@pytest.mark.jax
def test_only_a_retrace_within_one_test_is_a_finding(cold):
    _, done, profile, _ = cold
    assert [(each["kind"], each["function"], each["count"]) for each in profile["findings"]] == [
        ("retrace", "looped", 3)
    ]
    assert "[retrace] looped (test_model.py:" in done.stdout


@pytest.mark.jax
def test_each_miss_has_its_test(cold):
    tests = {miss["function"]: miss["test"] for miss in cold[3]["misses"]}
    assert (tests["<lambda>"], tests["at_import"]) == ("(collection)", "(collection)")
    assert (tests["init"], tests["child"]) == ("test_model.py::test_sets_up", "test_model.py::test_child")


@pytest.mark.jax
def test_the_gate_passes_warm_and_says_by_test_why_it_fails(cold):
    project = cold[0]
    warm = session(project, "--jaxcache-fail-on-miss")
    assert "30 hits, 0 misses" in warm.stdout and len(rows(warm)) == 5
    assert project.json("prune", "--unused")["removed"] == []
    failed = session(project, "--jaxcache-fail-on-miss", "--no-summary", "-k", "uses", env={"LENGTH": 4}, status=1)
    assert failed.printed[-3:-1] == [
        "--jaxcache-fail-on-miss: 1 compilation missed the cache",
        "test_model.py::test_uses",
    ]
    assert re.fullmatch(r"  \[signature\] shared .*: x changed from f32\[3\] to f32\[4\]\.", failed.printed[-1])


@pytest.mark.jax
def test_workers_are_one_run_and_compile_each_key_once(project):
    write_suite(project)
    done = session(project, "--jaxcache-fail-on-miss", "--jaxcache-durations=0", "-n2", status=1)
    assert f" {KEYS} misses" in done.stdout and done.stdout.count("= jaxcache =") == 1
    assert f"{KEYS} compilations missed" in done.stdout and rows(done).keys() == BY_TEST.keys()
    [run] = project.json("why", "--list")["runs"]
    assert (run["misses"], run["state"], len(project.stored())) == (KEYS, "done", KEYS)
    assert project.json("prune", "--unused")["removed"] == []


@pytest.mark.jax
def test_without_the_plugin_run_knows_the_tests_too(on_release):
    env = on_release.python.with_package("pytest")
    done = write_suite(on_release).hooked(*command(on_release, "-p", "no:jaxcache")[1:], env=env)
    assert scores(on_release.json("profile")) == BY_TEST
    assert done.miss("init")["test"] == "test_model.py::test_sets_up"
    assert [finding["function"] for finding in done.report["findings"]] == ["looped"]
    assert "In test_model.py::test_sets_up" in on_release.cli("why", "--all").stdout


@pytest.mark.jax
@pytest.mark.parametrize("early", [[], ["-p", "early"]], ids=["before-jax", "after-jax"])
def test_inside_run_it_joins_that_run_and_judges_only_itself(project, early):
    project.write("early.py", "import jax")
    project.write("test_a.py", JITS)
    project.write("both.sh", 'python -c "import jax; jax.jit(lambda x: x * 9)(1.0)" && "$@"')
    done = project.execute(
        [*JAXCACHE, "run", "-d", "own", "--", "sh", "both.sh", *command(project, "--jaxcache", *early)]
    )
    assert "0 hits, 1 miss;" in done.stdout and "0 hits, 2 misses" in done.stderr
    assert len(project.json("why", "--list")["runs"]) == 1
    assert len(project.stored(project.root / "own")) == 2 and not project.cache.exists()


@pytest.mark.jax
def test_the_ini_file_turns_it_on_after_jax_was_imported_and_all_is_put_back(project):
    project.write("pytest.ini", "[pytest]\njaxcache = true\nfilterwarnings = error\n")
    project.write("test_a.py", JITS)
    program = """
        import os, jax, jaxcache_cli, pytest
        jax.devices()
        before = dict(os.environ), jax.config.values
        for folder in ("first", "second", "first"):
            assert pytest.main(["-q", f"--jaxcache-dir={folder}"] if folder == "second" else ["-q"]) == 0
            assert (dict(os.environ), jax.config.values) == before, os.environ.items() ^ before[0].items()
    """
    done = project.execute([project.python.path, project.write("main.py", program)], {"PYTEST_CURRENT_TEST": None})
    assert re.findall(r"\d+ hits?, \d+ miss", done.stdout) == ["0 hits, 1 miss", "0 hits, 1 miss", "1 hit, 0 miss"]
    assert len(project.stored()) == len(project.stored(project.root / "second")) == 1


@pytest.mark.jax
@pytest.mark.parametrize("workers", ["-n0", "-n1"])
def test_a_test_that_uninstalls_hides_no_later_one(project, workers):
    project.write("test_a.py", "import jax, jaxcache_cli\ndef test_off(): jaxcache_cli.uninstall()\n" + JITS)
    assert rows(session(project, "--jaxcache-fail-on-miss", workers, status=1)) == {"test_a.py::test_a": "0/1"}


def test_when_off_it_imports_nothing_and_changes_nothing(project):
    test = """
        import json, os, sys
        def test_a():
            json.dump([sorted(sys.modules), dict(os.environ)], open("seen.json", "w"))
    """
    project.write("test_a.py", test)
    seen = []
    for arguments in ([], ["-p", "no:jaxcache"]):
        assert "jaxcache" not in session(project, *arguments).stdout
        seen.append(json.loads((project.root / "seen.json").read_text()))
    assert {*seen[0][0]} - {*seen[1][0]} == {"jaxcache_cli", "jaxcache_cli.pytest_plugin"}
    assert seen[0][1] == seen[1][1] and not project.cache.exists() and not (project.root / "xdg").exists()


def test_a_gate_that_saw_nothing_does_not_pass(project):
    project.write("test_a.py", "def test_a(): pass")
    done = session(project, "--jaxcache-fail-on-miss", status=1)
    assert "1 passed" in done.stdout and "has nothing to judge by" in done.stdout
    assert "jaxcache" not in session(project, "--jaxcache-fail-on-miss", "--markers").stdout
    assert "Nothing was traced" in session(project, "--jaxcache").stdout


def test_a_session_inside_a_workers_test_has_its_own_summary(project):
    test = """
        import subprocess, sys
        def test_outer():
            inner = [sys.executable, "-m", "pytest", "--jaxcache", "inner.py"]
            assert b"= jaxcache =" in subprocess.check_output(inner)
    """
    project.write("test_a.py", test), project.write("inner.py", "def test_inner(): pass")
    assert "1 passed" in session(project, "--jaxcache", "-n1").stdout


@pytest.mark.parametrize(
    ("arguments", "env", "message"),
    [
        (["--jaxcache-dir=test_a.py"], {}, "is a file"),
        (["--jaxcache-dir="], {}, "the path from --jaxcache-dir is empty"),
        (["--jaxcache-durations=-1"], {}, "Give a number of tests"),
        (["-o", "jaxcache=perhaps"], {}, "perhaps"),
        (["--jaxcache"], {"JAXCACHE_READ_ONLY": "perhaps"}, "Set it to 1 or 0"),
    ],
)
def test_a_bad_setting_is_a_usage_error(project, arguments, env, message):
    project.write("test_a.py", "def test_a(): pass")
    done = session(project, *arguments, env=env, status=4)
    assert message in done.stderr and "Traceback" not in done.stderr


@pytest.mark.jax
def test_a_tests_name_stays_text(project):
    project.write("pytest.ini", "[pytest]\ndisable_test_id_escaping_and_forfeit_all_rights_to_community_support = true")
    test = "import pytest\n" + JITS.replace(
        "def test_a()", '@pytest.mark.parametrize("_", ["a \\x1b[2J"])\ndef test_a(_)'
    )
    project.write("test_a.py", test)
    shown = session(project, "--jaxcache-fail-on-miss", status=1).stdout
    assert "\x1b" not in shown and shown.count("test_a.py::test_a[a \\x1b[2J]") == 2


def test_a_fault_in_the_default_directory_stops_no_session(project):
    project.write("test_a.py", "def test_a(): pass")
    faulty = """
        from jaxcache_cli.errors import JaxCacheError
        from jaxcache_cli.ops.run.setup import FolderStore
        def refuse(self):
            raise JaxCacheError("unreadable")
        FolderStore.check = refuse
    """
    project.write("faulty.py", faulty)
    assert "1 passed" in session(project, "-p", "faulty", "--jaxcache", env={"JAX_COMPILATION_CACHE_DIR": None}).stdout
    assert "unreadable" in session(project, "-p", "faulty", "--jaxcache", status=4).stderr

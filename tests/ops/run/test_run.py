import json
import os
import random
import signal
import sys

import pytest
import typer.main

from jaxcache_cli.cli.app import build_app
from jaxcache_cli.cli.run import parse_plain

from ...support import TWO_FUNCTIONS, finish

FAMILY = """
import multiprocessing, os, subprocess
def work(size):
    jax.jit(lambda x: x + size)(np.ones(size))
if __name__ == "__main__":
    if len(sys.argv) == 1:
        for size, method in ((2, "fork"), (3, "spawn")):
            child = multiprocessing.get_context(method).Process(target=work, args=(size,))
            child.start(), child.join()
        subprocess.run([sys.executable, os.path.abspath(__file__), "child"], check=True, cwd="/")
    work(4 + len(sys.argv))
"""


@pytest.mark.jax
@pytest.mark.real_start
def test_forked_spawned_and_sub_processes_are_one_run_in_one_place(on_release):
    on_release.program(FAMILY)
    report = on_release.hooked(env={"JAX_COMPILATION_CACHE_DIR": "cache"}).report
    assert (report["processes"], report["requests"], len(on_release.stored())) == (4, 4, 4)
    assert (report["directory"], report["state"]) == (str(on_release.cache), "done")


@pytest.mark.jax
def test_pytest_xdist(project):
    body = "import pytest\n@pytest.mark.parametrize('n', range(1, 5))\ndef test(n): jax.jit(jnp.sin)(np.ones(n))"
    project.program(body, "test_it.py")
    arguments = ["-m", "pytest", "-n2", "-p", "no:cacheprovider", "test_it.py"]
    cold, warm = project.hooked(*arguments).report, project.hooked(*arguments).report
    assert (cold["processes"], cold["hits"], warm["hits"], warm["requests"]) == (2, 0, 4, 4)
    assert warm["program"] == "python -m pytest"
    assert sorted(each["worker"] for each in project.json("profile")["processes"]) == ["gw0", "gw1"]
    project.cli("profile", "--html", "page.html")
    assert "python (gw1)" in (project.root / "page.html").read_text()
    assert len({path.name.partition(".")[0] for path in project.cache.glob(".jaxcache/programs/*")}) == 2


def test_streams_and_status_pass_through_and_silence_is_named(project):
    done = project.cli("run", "sh", "-c", "cat; echo err >&2; exit 7", "--dir", stdin="in", status=7)
    assert done.stdout == "in" and done.stderr.startswith("err\n") and "no process reported" in done.stderr
    project.cli("run", "--", "sh", "-c", "kill -SEGV $$", status=-signal.SIGSEGV)
    assert project.cli("run", "--", "sh", "-c", "yes | head -n 1").stderr.count("\n") == 1
    assert not project.cache.exists()


WORDS = ["--", "-d", "-dx", "--dir=a=b", "--dir=", "--read-only=1", "--read", "-h", "2", "0", "x", "-", "", "²"]


def test_the_quick_parser_reads_a_command_line_as_typer_does_or_leaves_it(monkeypatch):
    command, chance, by_typer = typer.main.get_command(build_app("run")), random.Random(0), []
    monkeypatch.setattr("jaxcache_cli.cli.run.run", by_typer.append)
    flags = [each.opts[0] for each in command.commands["run"].params if each.opts[0].startswith("-")]
    assert all(parse_plain([flag, "2", "x"]) for flag in flags)
    for _ in range(600):
        words, by_typer[:] = chance.choices([*flags, *WORDS, *["x", "2"] * 4], k=chance.randint(0, 6)), []
        if request := parse_plain(words):
            command.main(["run", *words], standalone_mode=False)
            assert by_typer == [request], words


@pytest.mark.jax
def test_the_report_covers_programs_that_run_one_after_another(project):
    project.program()
    script = '"$0" main.py; sleep 0.3; "$0" main.py; exit $1'
    project.cli("run", "--report", "report", "--", "sh", "-c", script, project.python.path, 3, status=3)
    report = json.loads((project.root / "report").read_text())
    assert (report["requests"], report["hits"], report["state"]) == (4, 2, "failed") and report == project.json("why")


def test_a_switch_that_is_neither_on_nor_off_is_refused(project):
    assert "Set it to 1 or 0" in project.fails("run", "--", "true", env={"JAXCACHE_LOAD_AHEAD": "maybe"})


def test_bad_usage_is_found_before_the_program_starts(project):
    project.write("file", "")
    for flags, cause in [
        (["-d", "file"], "is a file"),
        (["--max-size", "5"], "no unit"),
        (["--remote", "ftp://host/x"], "unknown scheme"),
        (["--remote", "s3://key:secret@bucket/x"], "no credentials"),
        (["-d", "s3://key:secret@bucket/x"], "no credentials"),
        (["--report", "nowhere/r.json"], "report"),
        (["--allow-reason", "old"], "not a reason"),
    ]:
        message = project.fails("run", *flags, "--", "touch", "started")
        assert cause in message and "secret" not in message
    assert not (project.root / "started").exists()


def test_the_environments_own_sitecustomize_still_runs_and_our_packages_stay_ours(on_release):
    on_release.write("site/sitecustomize.py", "print('theirs')")
    code = "import sys, sitecustomize; print(sitecustomize.__file__, sys.path)"
    env = {"PYTHONPATH": on_release.root / "site"}
    assert on_release.hooked("-c", code, env=env).printed[1:] == on_release.stock("-c", code, env=env).printed


@pytest.mark.jax
@pytest.mark.parametrize("start", ["run", "install"])
def test_the_programs_own_directory_wins(project, start):
    before = "import jaxcache_cli; jaxcache_cli.install()\n" * (start == "install")
    project.program("jax.config.update('jax_compilation_cache_dir', 'mine')" + TWO_FUNCTIONS, before=before)
    done = project.hooked() if start == "run" else project.stock()
    assert len(project.stored(project.root / "mine")) == 2 and not project.cache.exists()
    assert project.json("why")["directory"] == str(project.root / "mine")
    assert ("mine, set by the program" in done.stderr) == (start == "run")


INSTALLING = """
import os, jaxcache_cli
from jax._src import compiler
stock = compiler.compile_or_get_cached
def compile_one(size):
    jax.jit(jnp.cos)(np.ones(size))
compile_one(1)
os.environ["JAX_COMPILATION_CACHE_DIR"] = "~/late"
jaxcache_cli.install(), jaxcache_cli.install()
compile_one(2)
jaxcache_cli.install("second")
os.makedirs("elsewhere"), os.chdir("elsewhere")
compile_one(3)
jax.config.update("jax_compilation_cache_dir", "../third")
compile_one(4)
print(jaxcache_cli.why().requests, len(jaxcache_cli.why().directories))
jaxcache_cli.uninstall(), jaxcache_cli.uninstall()
print(compiler.compile_or_get_cached is stock, jax.config.jax_persistent_cache_min_compile_time_secs)
compile_one(5)
"""


@pytest.mark.jax
def test_install_works_at_any_time_and_uninstall_gives_jax_back(project):
    project.program(INSTALLING)
    done = project.execute([sys.executable, "main.py"], env={"JAX_COMPILATION_CACHE_DIR": None, "HOME": project.root})
    assert done.printed == ["3 3", "True 1.0"] and done.warnings == []
    assert [len(project.stored(project.root / name)) for name in ("late", "second", "third")] == [1, 1, 1]
    assert not (project.root / "~").exists()


@pytest.mark.jax
def test_install_under_run_hooks_once(project):
    ending = "print(jaxcache_cli.why().requests, jaxcache_cli.lookup(jax.jit(scale).lower(np.float32(2))).cached)"
    project.program("import jaxcache_cli; jaxcache_cli.install()" + TWO_FUNCTIONS + ending)
    done = project.hooked()
    assert (done.report["processes"], done.report["requests"], done.printed[-1]) == (1, 2, "2 True")


@pytest.mark.jax
def test_the_gate(project):
    project.program()
    cold = project.hooked(flags=["--fail-on-miss", "--allow-module", "sca*"], status=1)
    assert "1 compilation missed" in cold.stderr and "[new] step (main.py:" in cold.stderr
    project.hooked(flags=["--fail-on-miss"])
    project.cli("prune", "step")
    project.hooked(flags=["--fail-on-miss", "--allow-reason", "evicted"])
    assert (
        "cache was off"
        in project.hooked(flags=["--fail-on-miss"], env={"JAX_ENABLE_COMPILATION_CACHE": 0}, status=2).stderr
    )
    assert "no process reported" in project.hooked("-I", "-c", "", flags=["--fail-on-miss"], status=2).stderr
    project.hooked("-c", "exit(5)", flags=["--fail-on-miss"], status=5)


@pytest.mark.jax
def test_a_shared_run_id_counters_and_prune_unused(project):
    project.program()
    project.program("jax.jit(jnp.cos)(1.0)", "other.py")
    stale, job = project.add("jit_stale"), {"JAXCACHE_RUN_ID": "job/7"}
    assert "no run has been recorded" in project.fails("prune", "--unused")
    project.hooked(env=job)
    report = project.hooked("other.py", env=job).report
    assert (report["run"], report["requests"], report["processes"]) == ("job/7", 3, 2)
    assert project.json("prune", "--unused")["removed"] == [stale]
    warm = project.hooked().report
    stats = project.json("stats")
    assert (stats["hits"], stats["misses"], [run["hits"] for run in stats["runs"]]) == (2, 3, [2, 0])
    assert (
        stats["seconds_saved"] == warm["seconds_saved"] > 0
        and stats["seconds_compiling"] == report["seconds_compiling"]
    )
    assert project.json("why", "--run", "job/7")["misses"] == report["misses"]
    assert [run["run"] for run in project.json("why", "--list")["runs"]] == [warm["run"], "job/7"]
    assert "no run 'nope'" in project.fails("why", "--run", "nope")
    assert [key[:7] for key in project.json("prune", "--unused")["removed"]] == ["jit_cos"]
    project.cli("relocate", "--codec", "zlib", "--move")
    assert project.json("prune", "--unused")["removed"] == []
    project.hooked("other.py")
    project.hooked(flags=["--read-only"])
    assert [key[:7] for key in project.json("prune", "--unused")["removed"]] == ["jit_cos"]


@pytest.mark.jax
def test_prune_unused_refuses_a_run_that_it_cannot_trust(project):
    stale = project.add("jit_stale")
    project.program("jax.jit(jnp.cos)(1.0); print(flush=True); sys.exit(int(input()))")

    def refusal():
        return project.fails("prune", "--unused")

    live = project.start(project.hooked_command(), stdin=-1, start_new_session=True)
    live.stdout.readline()
    assert (
        "still going" in refusal() and project.json("why")["state"] == "live" and project.json("why")["requests"] == 1
    )
    os.killpg(live.pid, signal.SIGKILL)
    finish(live, -9)
    assert "cut short" in refusal()
    project.hooked(stdin="3", status=3)
    assert "failed" in refusal()
    project.cli("run", "true")
    assert "made no request" in refusal()
    run = project.hooked(stdin="0").report["run"]
    if os.geteuid() == 0:
        os.chown(project.cache / f"{stale}-cache", 1234, 1234)
        assert "of other users" in refusal()
    for journal in project.root.glob(f"**/.jaxcache/runs/{run}/*"):
        start, *rest = journal.read_text().splitlines(keepends=True)
        journal.write_text(json.dumps(json.loads(start) | {"user": 4321}) + "\n" + "".join(rest))
    assert "another user's" in refusal()
    assert project.json("prune", "--unused", "--force")["removed"] == [stale]


@pytest.mark.jax
def test_the_step_summary_keeps_text_as_text(project):
    project.program("jax.jit(lambda x: x + 1)(1.0)", name := "<img>|*b*[a](u).py")
    project.write("summary.md", "earlier\n")
    project.hooked(name, env={"GITHUB_STEP_SUMMARY": "summary.md"})
    summary = (project.root / "summary.md").read_text()
    assert summary.startswith("earlier\n") and "1 miss" in summary and "&#60;lambda&#62;" in summary
    assert not set("<>*[]") & set(summary) and summary.count("&#124;") == 4
    assert [line.count("|") for line in summary.splitlines() if "lambda" in line] == [3, 7]

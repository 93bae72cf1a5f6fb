"""A program cannot tell `run` from `env`, and nor can its caller."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from jaxcache_cli.settings import default_place, user_folder

from ...support import JAXCACHE, OWN_PYTHON, ROOT, finish, wait_for

RUN = [*JAXCACHE, "run", "--"]
WITH_BASH_AS_SH = """
import os
from jaxcache_cli.cli.main import main
spawn = os.posix_spawn
os.posix_spawn = lambda _, *rest, **named: spawn("/bin/bash", *rest, **named)
main()
"""
COUNTING_SIGNALS = """
import os, select, signal, sys
# Not by `print`, which raises if the next signal comes while it is still flushing.
for number in sys.argv[1:]:
    signal.signal(int(number), lambda number, _: os.write(1, b"%d\\n" % number))
os.write(1, b"ready\\n")
# With a timeout, since Python may go to sleep on a signal that comes just before it does.
while not select.select([sys.stdin], [], [], 0.05)[0]:
    pass
sys.exit(int(input()))
"""
SIGNALS = ["TERM", "INT", "HUP", "QUIT", "USR1", "ALRM", "XCPU", "PIPE", "WINCH", "URG", "CONT", "TSTP", "RTMIN"]
OURS = {"JAXCACHE_PARENT", "JAXCACHE_READ_ONLY", "JAX_COMPILATION_CACHE_DIR", "PYTHONPATH"}


def state_of(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]
    except (FileNotFoundError, ProcessLookupError):
        return "Z"


@pytest.mark.parametrize("start", [RUN, [sys.executable, "-c", WITH_BASH_AS_SH, "run", "--"]], ids=["sh", "bash"])
def test_each_signal_reaches_the_program_once_whether_sent_to_us_or_to_the_group(project, start):
    numbers = [int(getattr(signal, f"SIG{name}")) for name in SIGNALS]
    last = max(numbers) + 1  # Pending signals are taken lowest first.
    process = project.start(
        [*start, sys.executable, "-c", COUNTING_SIGNALS, *numbers, last], stdin=-1, start_new_session=True
    )
    assert process.stdout.readline() == "ready\n"
    # By turns, since two of a kind that are both on their way count as one.
    for send in (os.kill, os.killpg, os.kill):
        for number in numbers:
            send(process.pid, number)
            assert process.stdout.readline() == f"{number}\n"
        os.kill(process.pid, last)  # Once this has come through, `run` has dealt with the others.
        assert process.stdout.readline() == f"{last}\n"
    time.sleep(0.3)
    assert finish(process, 42, "42").stdout == ""


def test_signals_that_are_collected_while_one_is_dealt_with_keep_their_number_and_order(project):
    code = """
        import signal
        from jaxcache_cli.ops.run.supervise import _Arrivals
        signal.pthread_sigmask(signal.SIG_BLOCK, [1, 12, 15])
        arrivals = _Arrivals()
        for number in (12, 15, 1, 1):
            signal.raise_signal(number), arrivals.collect()
        print([int(arrivals.take()[0]) for _ in range(4)])
    """
    assert project.execute([sys.executable, project.write("main.py", code)]).printed == ["[12, 15, 1, 1]"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL, signal.SIGABRT, signal.SIGPIPE])
def test_it_ends_by_the_signal_that_ended_its_program(project, number):
    project.cli("run", "--report", "report", "--", "sh", "-c", f"ulimit -c 0; kill -{number} $$", status=-number)
    assert '"state": "failed"' in (project.root / "report").read_text()


def test_ctrl_c_stops_a_loop(project):
    job = subprocess.list2cmdline([*RUN, "sh", "-c", "echo started; exec sleep 60"])
    loop = project.start(["bash", "-c", f"for job in 1 2; do {job}; done"], start_new_session=True)
    loop.stdout.readline()
    os.killpg(loop.pid, signal.SIGINT)
    assert finish(loop, -signal.SIGINT).stdout == ""


def test_it_stops_and_goes_on_with_its_program_which_ends_when_it_is_killed(project):
    code = "import os, signal, time; signal.signal(signal.SIGUSR1, lambda *_: print(flush=True))"
    command = [*RUN, sys.executable, "-c", f"{code}; print(os.getpid(), flush=True); time.sleep(600)"]
    process = project.start(command, process_group=0)
    pids = process.pid, int(process.stdout.readline())
    for send in (os.killpg, os.kill):
        send(process.pid, signal.SIGTSTP)
        wait_for(lambda: [*map(state_of, pids)] == ["T", "T"])
        send(process.pid, signal.SIGCONT)
        process.send_signal(signal.SIGUSR1), process.stdout.readline()  # Both are at work again.
    process.kill()
    finish(process, -signal.SIGKILL)
    wait_for(lambda: state_of(pids[1]) == "Z")


def test_a_command_that_cannot_start_has_the_status_that_env_gives(project):
    for name, text in [("plain", "true"), ("binary", "\0\0"), ("orphan", "#!/no/such/shell\n"), ("bare", "exit 5")]:
        (project.root / project.write(name, text)).chmod(0o644 if name == "plain" else 0o755)
    cases = {"no-such-program": 127, "": 127, "./orphan": 127, "./plain": 126, "./binary": 126, "/": 126, "./bare": 5}
    for command, status in cases.items():
        assert ("cannot run" in project.cli("run", "--", command, status=status).stderr) == (status != 5)


@pytest.mark.parametrize("locale", [{}, {"LC_CTYPE": "C"}, {"LANG": "C.UTF-8"}, {"LC_CTYPE": "C.UTF-8"}], ids=str)
def test_the_environment_is_the_callers_and_our_documented_variables(project, locale):
    given = {"PATH": os.environ["PATH"], "XDG_CACHE_HOME": project.env["XDG_CACHE_HOME"], "ODD": "a=b c", **locale}
    lines = project.execute(["env", "-i", *map("=".join, given.items()), *RUN, "env"]).stdout.splitlines()
    found = dict(line.split("=", 1) for line in lines)
    assert {name: found[name] for name in found.keys() - OURS} == given
    assert all(name in (ROOT / "docs/conventions.md").read_text() for name in OURS)


@pytest.mark.parametrize("value", [":extra", "extra:", ":", "extra::more", "extra", ""])
def test_pythonpath_means_what_it_meant(project, value):
    command = [sys.executable, project.write("scripts/show.py", "import sys; print(sys.path)")]
    paths = [project.execute([*start, *command], env={"PYTHONPATH": value}).stdout for start in ([], RUN, RUN + RUN)]
    assert len(set(paths)) == 1


@pytest.mark.parametrize("ignored", [[], ["SIGHUP", "SIGINT", "SIGQUIT", "SIGCHLD", "SIGURG", "SIGTSTP"]], ids=len)
def test_ignored_and_blocked_signals_stay_so(project, ignored):
    def prepare():
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2] if ignored else [])
        for name in ignored:
            signal.signal(getattr(signal, name), signal.SIG_IGN)

    command = ["grep", "-E", "Sig(Ign|Blk)", "/proc/self/status"]
    plain, under_run = (project.execute([*start, *command], preexec_fn=prepare) for start in ([], RUN))
    assert plain.stdout == under_run.stdout


@pytest.mark.jax
def test_with_no_home_the_program_runs_and_hits_and_why_finds_the_run(project):
    project.program(), (project.root / "tmp").mkdir()
    env = {
        "HOME": os.devnull,
        "XDG_CACHE_HOME": None,
        "JAX_COMPILATION_CACHE_DIR": None,
        "TMPDIR": project.root / "tmp",
    }
    project.env |= env

    def command(*arguments):
        return project.execute([*JAXCACHE, *arguments], stdin="")

    assert [command("run", "--", "python", "main.py").score for _ in range(2)] == [(0, 2), (2, 2)]
    assert command("why", "--json").json["hits"] == 2 and len(command("ls", "-q").printed) == 2


@pytest.mark.parametrize("squatter", ["folder", "link"])
def test_a_spare_folder_whose_name_is_taken_is_not_used(tmp_path, monkeypatch, squatter):
    if squatter == "folder" and os.geteuid():
        pytest.skip("giving a folder away needs root")
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull), monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    taken, theirs = tmp_path / f"jaxcache-cli-{os.geteuid()}", tmp_path / f"jaxcache-cli-{os.geteuid()}-0"
    for path in (taken, theirs):
        path.symlink_to(tmp_path) if squatter == "link" else (path.mkdir(0o777), os.chown(path, 1234, 1234))
    ours = Path(user_folder())
    assert ours not in (taken, theirs) and ours.lstat().st_mode & 0o777 == 0o700
    assert user_folder() == str(ours) and default_place() == str(ours / "jaxcache")


@pytest.mark.skipif(os.geteuid(), reason="giving a folder away needs root")
@pytest.mark.parametrize(("mode", "is_used"), [(0o1777, False), (0o755, True)])
def test_another_users_default_cache_is_used_only_if_not_anybody_could_have_made_it(
    tmp_path, monkeypatch, mode, is_used
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home")), monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (theirs := tmp_path / "home/jaxcache").mkdir(parents=True)
    os.chown(theirs, 1234, 1234), theirs.parent.chmod(mode)
    assert (default_place() == str(theirs)) == is_used


@pytest.mark.parametrize(
    ("home", "has_jax", "is_passed_over"),
    [("archive-v0", True, True), ("archive-v0", False, False), ("venvs", True, False)],
)
def test_python_is_the_users_and_not_a_tool_runners(project, home, has_jax, is_passed_over):
    ours = shutil.copytree(OWN_PYTHON.prefix, project.root / home / "abc", symlinks=True)
    users = project.root / project.write("users/python", f"#!/bin/sh\nexit {int(not has_jax)}\n")
    users.chmod(0o755)
    env = {"PATH": f"{ours / 'bin'}:{users.parent}:/usr/bin:/bin"}
    done = project.execute([ours / "bin/python", *RUN[1:], "sh", "-c", "command -v python"], env=env)
    assert done.printed == [str(users if is_passed_over else ours / "bin/python")]


@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("from jaxcache_cli.cli.main import main; main()", 2),
        ("import jaxcache_cli; jaxcache_cli.install()", 1),
        ("sys.exit(pytest.main(['--jaxcache']))", 4),
    ],
)
def test_windows_is_named_as_not_supported(project, code, status):
    as_on_windows = "import sys, pytest; sys.platform = 'windows'; sys.modules['fcntl'] = None"
    done = project.execute([sys.executable, "-c", f"{as_on_windows}\n{code}", "ls"], status=status)
    assert "Windows is not supported" in done.stderr


def test_a_stop_that_cancels_a_pending_continue_is_collected_in_its_place(project):
    script = """if True:
        import os, signal
        from jaxcache_cli.ops.run import supervise
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCONT, signal.SIGTSTP])
        def look(real=signal.sigpending):
            signal.sigpending, pending = real, real()
            os.kill(os.getpid(), signal.SIGTSTP)
            return pending
        os.kill(os.getpid(), signal.SIGCONT)
        signal.sigpending, arrivals = look, supervise._Arrivals()
        arrivals.collect()
        print([number for number, _ in arrivals] == [signal.SIGTSTP])
    """
    assert project.execute([sys.executable, "-c", script]).printed == ["True"]

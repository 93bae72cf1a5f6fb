"""The step that a process is in, while it lasts and after a death."""

import os
import pty
import re
import select
import shutil
import signal
import termios

import pytest

from ..support import finish, wait_for

pytestmark = [pytest.mark.jax, pytest.mark.real_start]

# It does what its first argument says, in the step that its second names.
PROGRAM = """
import ctypes, os, signal, time
from jax._src import compilation_cache, compiler
from jax.extend.core import Primitive
from jax.interpreters import mlir

def hold():
    open("held", "w").close()
    while not os.path.exists("released"):
        time.sleep(0.02)
def hold_the_interpreter():
    open("held", "w").close()
    ctypes.PyDLL(None).sleep(600)
ACTS = {
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "crash": lambda: ctypes.string_at(0),
    "exit": lambda: os._exit(137),
    "hold": hold,
    "freeze": hold_the_interpreter,
    "pass": lambda: None,
}
def at(step):
    if step == sys.argv[2]:
        ACTS[sys.argv[1]]()
def before(step, owner, name):
    real = getattr(owner, name)
    setattr(owner, name, lambda *arguments, **named: (at(step), real(*arguments, **named))[1])

marked = Primitive("marked")
marked.def_abstract_eval(lambda v: v)
mlir.register_lowering(marked, lambda context, v: (at("lowering"), [v])[1])
jax.jit(lambda v: v + 1)(1.0)
before("compiling", compiler, next(n for n in ("backend_compile_and_load", "backend_compile") if hasattr(compiler, n)))
before("loading", compilation_cache, "extract_executable_and_time")
@jax.jit
def huge(v):
    at("tracing")
    return marked.bind(v) * 2
print("progress", end="", flush=True)
huge(np.ones(int(os.environ.get("SIZE", 4)), "f4"))
at("running")
print(" done")
"""


def steps(found):
    return [(each["function"], each["step"], each["signal"]) for each in found]


@pytest.mark.oldest_and_newest
@pytest.mark.parametrize("step", ["tracing", "lowering", "compiling", "loading"])
def test_a_kill_is_placed_in_its_step(on_release, step):
    project = on_release
    project.program(PROGRAM)
    if step == "loading":
        project.hooked("main.py", "pass", "")
    done = project.hooked("main.py", "kill", step, flags=["--no-load-ahead"], status=-9)
    [found] = done.report["interrupted"]
    assert steps([found]) == [("huge", step, 9)] and found["resident_bytes"] > 50_000_000
    assert re.fullmatch(r"main.py:\d+", found["source"]) and found["seconds"] < 60
    assert f"killed by signal 9 while {step} huge (main.py:" in done.stderr
    assert project.json("why")["interrupted"] == project.json("profile")["interrupted"] == [found]


def test_a_death_travels_with_the_cache_and_counts_in_the_profile(project):
    done = project.hooked(project.program(PROGRAM), "crash", "compiling", status=-11)
    shutil.rmtree(project.root / "xdg")
    assert "killed by signal 11 while compiling huge" in project.cli("why", "--dir", "cache").stdout
    [row] = project.json("profile", "huge", "--dir", "cache")["functions"]
    assert row["compile_seconds"] == pytest.approx(done.report["interrupted"][0]["seconds"], abs=0.001)


def test_a_signal_is_named_only_where_it_is_known(project):
    project.program(PROGRAM)
    assert steps(project.hooked("main.py", "exit", "tracing", status=137).report["interrupted"]) == [
        ("huge", "tracing", None)
    ]
    assert project.hooked("main.py", "kill", "running", status=-9).report["interrupted"] == []
    project.cli("run", "--", "sh", "-c", f"{project.python.path} main.py kill tracing; exit $?", status=137)
    assert steps(project.json("why")["interrupted"]) == [("huge", "tracing", 9)]
    project.cli("run", "--", "sh", "-c", f"{project.python.path} main.py kill tracing; true")
    assert "died while tracing huge" in project.cli("why").stdout
    project.program("import jaxcache_cli; jaxcache_cli.install()\n" + PROGRAM)
    project.stock("main.py", "kill", "lowering", status=-9)
    assert steps(project.json("why")["interrupted"]) == [("huge", "lowering", None)]


def test_a_live_step_is_shown_though_the_interpreter_is_held(project):
    process = project.start(project.hooked_command(project.program(PROGRAM), "freeze", "compiling"))
    try:
        wait_for((project.root / "held").exists)
        first, later = (project.json(command)["under_way"] for command in ("why", "profile"))
        assert steps(first) == [("huge", "compiling", None)] and later[0]["seconds"] > first[0]["seconds"]
        assert re.search(r"Now +compiling huge \(main.py:\d+\), \S+ s so far", project.cli("why").stdout)
        assert project.json("why")["interrupted"] == []
    finally:
        process.send_signal(signal.SIGTERM)
    assert "killed by signal 15 while compiling huge" in finish(process, -15).stderr


def test_a_slow_step_gets_one_plain_line_on_a_terminal_and_none_in_a_log(project):
    project.hooked(project.program(PROGRAM), "pass", "")
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    command = project.hooked_command("main.py", "hold", "compiling")
    logged = project.start(command, {"SIZE": 6})
    wait_for((project.root / "held").exists)
    process, shown = project.start(command, {"SIZE": 8}, stdout=theirs, stderr=theirs), bytearray()

    def has_shown(text):
        shown.extend(os.read(ours, 65536) if select.select([ours], [], [], 0)[0] else b"")
        return text in shown

    try:
        wait_for(lambda: has_shown(b"\n"))
    finally:
        project.write("released", "")
    wait_for(lambda: has_shown(b"jaxcache: cache"))
    process.wait(), os.close(ours), os.close(theirs)
    assert "so far" not in finish(logged).stderr
    before, line, after = re.split(r" {80}\r|\r\n", shown.decode())[:3]
    assert (before, after) == ("progress", " done") and shown.count(b"so far") == 1 and line.isprintable()
    said = r"jaxcache: compiling huge \(main.py:\d+\), \d\d\.\d s so far, with .* Last time it took \S+ s\. It missed: "
    assert re.match(said + r"v changed from f32\[4\] to f32\[8\]", line)
    assert not list(project.root.glob("xdg/**/*.marker"))


def test_a_descriptor_that_the_program_has_reused_is_left_alone(project):
    project.program("""
        import os
        jax.jit(lambda v: v + 1)(1.0)
        [ours] = [int(n) for n in os.listdir("/proc/self/fd") if "steps" in os.path.realpath(f"/proc/self/fd/{n}")]
        os.dup2(os.open("mine", os.O_WRONLY | os.O_CREAT), ours)
        jax.jit(lambda v: v + 2)(1.0)
        import atexit; atexit.register(os.write, ours, b"mine")
    """)
    assert not project.hooked().warnings and (project.root / "mine").read_text() == "mine"


def test_a_trace_is_watched_before_there_is_a_backend_and_a_fork_is_not_warned_of(project):
    project.program("""
        import os, time, warnings
        jax.make_jaxpr(lambda v: v)(1.0)
        warnings.simplefilter("always")
        os.waitpid(os.fork() or os._exit(0), 0)
        def hungry(v):
            taken = np.ones(400_000_000, "u1")
            [path] = [os.path.realpath(f"/proc/self/fd/{n}") for n in os.listdir("/proc/self/fd")
                      if "steps" in os.path.realpath(f"/proc/self/fd/{n}")]
            while json.loads(open(path).readline())["resident"] < taken.size:
                time.sleep(0.05)
            os.kill(os.getpid(), 9)
        jax.make_jaxpr(hungry)(1.0)
    """)
    done = project.hooked(status=-9)
    assert done.report["interrupted"][0]["resident_bytes"] > 400_000_000 and "multi-threaded" not in done.stderr


@pytest.mark.parametrize("where", ["begin", "end"])
def test_a_step_that_an_interrupt_keeps_from_ending_does_not_stay_open(project, where):
    project.program(f"""
        import contextlib, os
        from _jaxcache.hooks.steps import StepFile
        def interrupted(self, step, real=StepFile.{where}, **_):
            StepFile.{where} = real
            {"real(self, step)" if where == "begin" else "pass"}
            raise KeyboardInterrupt
        StepFile.{where} = interrupted
        with contextlib.suppress(KeyboardInterrupt):
            jax.jit(lambda v: v)(1.0)
        gc.collect()
        def later(v):
            return v + 1
        jax.jit(later)(1.0)
        os.kill(os.getpid(), 9)
    """)
    assert project.hooked(status=-9).report["interrupted"] == []
    assert project.json("profile", "later")["functions"][0]["traces"] == 1

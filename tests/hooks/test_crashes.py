"""An entry that has killed a process is compiled from then on."""

import os
import shutil
import signal
import time

import pytest

from jaxcache_cli.runs.crashes import Crashes

from ..support import DATA, EVERY_RELEASE, QUICK_COMPILER, REUSE_DESCRIPTORS, TWO_FUNCTIONS, Project

pytestmark = pytest.mark.jax

# Whichever thread loads `step` does as it is told.
DEADLY = """
import ctypes, faulthandler, os, resource, signal, threading, time, jaxcache_cli
from jax._src.lib import xla_client
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
real, is_loading, is_set = xla_client.Client.deserialize_executable, threading.Event(), threading.Event()
def load(client, data, *rest, **named):
    if b"jit_step" in data:
        is_loading.set(), exec(os.environ.get("IN_LOAD", ""))
    return real(client, data, *rest, **named)
load.__doc__, xla_client.Client.deserialize_executable = real.__doc__, load
jaxcache_cli.install()
exec(os.environ.get("FIRST", ""))
"""
CRASH = {"IN_LOAD": "ctypes.string_at(0)"}
AHEAD, IN_TURN = {"FIRST": "jax.devices(), is_loading.wait(60)"}, {"JAXCACHE_LOAD_AHEAD": 0}
UNREPORTED = {"IN_LOAD": "signal.pthread_sigmask(signal.SIG_BLOCK, [11]), ctypes.string_at(0)"}
"""As when a stack overflows, no handler runs."""
WANTED = "faulthandler.is_enabled() or faulthandler.enable()"
OWN_HANDLER = {"PYTHONFAULTHANDLER": 1}


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("crashes"))
    project.env["JAX_COMPILATION_CACHE_DIR"] = "cache"
    project.program(DEADLY + TWO_FUNCTIONS)
    project.hooked()
    return project


@pytest.fixture
def warm(first, project):
    project.env["JAX_COMPILATION_CACHE_DIR"] = "cache"
    project.program(DEADLY + TWO_FUNCTIONS)
    shutil.copytree(first.cache, project.cache)
    return project


def assert_it_is_compiled(project, **options):
    done = project.hooked(env=CRASH, **options)
    assert (done.score, done.miss("step")["reason"]) == ((1, 2), "load-crashed")


@pytest.mark.parametrize("env", [AHEAD, IN_TURN, IN_TURN | OWN_HANDLER], ids=["ahead", "in-turn", "own-handler"])
@pytest.mark.real_start
def test_run_says_which_entry_it_was_and_no_later_run_dies_on_any_machine(warm, env):
    before = warm.entry("step").read_bytes()
    died = warm.hooked(env=CRASH | env, status=-signal.SIGSEGV)
    assert "loading jit_step-" in died.stderr and ("Segmentation fault" in died.stderr) == ("PYTHONFAULTHANDLER" in env)
    shutil.rmtree(warm.root / "xdg")
    assert_it_is_compiled(warm)
    assert warm.entry("step").read_bytes() == before


@pytest.mark.real_start
def test_a_crash_in_a_load_ahead_is_placed_in_the_step_that_waits_for_it(warm):
    waiting = "from traceback import walk_stack\nmain = threading.main_thread().ident\n"
    waiting += (
        "while 'take' not in [f.f_code.co_name for f, _ in walk_stack(sys._current_frames()[main])]: time.sleep(0.01)\n"
    )
    died = warm.hooked(env=AHEAD | {"IN_LOAD": waiting + CRASH["IN_LOAD"]}, status=-signal.SIGSEGV)
    [found] = died.report["interrupted"]
    assert (found["function"], found["step"], found["signal"]) == ("step", "loading", 11)


@pytest.mark.real_start
def test_a_program_that_reuses_descriptors_during_a_load_ahead_keeps_its_files(warm):
    warm.program(REUSE_DESCRIPTORS + DEADLY + TWO_FUNCTIONS + "print(are_untouched(mine))")
    first = f"{AHEAD['FIRST']}; mine = reuse_descriptors(); is_set.set()"
    done = warm.hooked(env={"FIRST": first, "IN_LOAD": "is_set.wait(60)"})
    assert (done.printed[-1], done.score) == ("True", (2, 2))


def test_without_run_the_next_process_finds_out_and_a_new_entry_gets_a_chance(warm):
    warm.stock(env={"IN_LOAD": "os.abort()"}, status=-signal.SIGABRT)
    assert_it_is_compiled(warm), assert_it_is_compiled(warm)
    warm.cli("prune", "step")
    assert [warm.hooked().score for _ in range(2)] == [(1, 2), (2, 2)]


def test_a_cache_that_is_only_read_is_not_written_for_it(warm):
    warm.hooked(env=CRASH, flags=["--read-only"], status=-signal.SIGSEGV)
    assert_it_is_compiled(warm, flags=["--read-only"])
    assert not (warm.cache / ".jaxcache/crashes").exists()


@pytest.mark.parametrize("env", [CRASH | OWN_HANDLER, UNREPORTED], ids=["own-handler", "no-report"])
def test_where_nothing_sees_how_a_process_died_it_takes_three_deaths_in_a_row(warm, env):
    warm.stock(env=env | IN_TURN, status=-signal.SIGSEGV)
    assert warm.stock().score == (2, 2)
    for _ in range(3):
        warm.stock(env=env | IN_TURN, status=-signal.SIGSEGV)
    assert_it_is_compiled(warm)


@pytest.mark.parametrize(
    ("env", "number"),
    [(IN_TURN | {"IN_LOAD": "os.kill(os.getpid(), 6), time.sleep(60)"}, 6), (CRASH | AHEAD | OWN_HANDLER, 11)],
    ids=["watchdog", "ahead"],
)
def test_a_death_in_doubt_is_avoided_by_this_user_alone_and_for_a_week(warm, env, number):
    warm.hooked(env=env, status=-number)
    assert_it_is_compiled(warm)
    [mark] = warm.root.rglob("*.avoided.v1")
    assert not (warm.cache / ".jaxcache/crashes").exists()
    os.utime(mark, (time.time() - 8 * 86400,) * 2)
    assert warm.hooked().score == (2, 2) and not mark.exists()


def test_a_crash_counts_though_the_command_is_killed_later(warm):
    script = f"{warm.python.path} main.py; kill -TERM $$"
    warm.cli("run", "--", "sh", "-c", script, env=CRASH | IN_TURN, status=-signal.SIGTERM)
    assert_it_is_compiled(warm)


@pytest.mark.real_start
def test_neither_a_kill_from_outside_nor_the_programs_own_crash_is_held_against_an_entry(warm):
    killed = IN_TURN | {"IN_LOAD": "os.kill(os.getpid(), 9)"}
    for _ in range(2):
        warm.stock(env=killed, status=-signal.SIGKILL), warm.hooked(env=killed | OWN_HANDLER, status=-signal.SIGKILL)
    warm.hooked(env=IN_TURN | {"IN_LOAD": "os.kill(os.getppid(), 6), time.sleep(60)"}, status=-signal.SIGABRT)
    env = {"IN_LOAD": "time.sleep(60)", "FIRST": f"{AHEAD['FIRST']}, {CRASH['IN_LOAD']}"}
    warm.hooked(env=env, status=-signal.SIGSEGV)
    assert warm.hooked().score == (2, 2) and not list(warm.root.glob("xdg/*/loading/*"))


def test_faulthandler_stays_as_the_program_wants_it_even_if_that_changes_during_a_load(warm):
    warm.program(DEADLY + TWO_FUNCTIONS + "print(faulthandler.is_enabled())")
    assert [warm.hooked(env=env).printed[-1] for env in ({}, {"IN_LOAD": WANTED})] == ["False", "True"]


def test_a_handler_that_is_set_during_a_load_ahead_stays(warm):
    warm.program(DEADLY + TWO_FUNCTIONS + "signal.raise_signal(6)")
    first = f"{AHEAD['FIRST']}, signal.signal(6, lambda *_: print('handled')), is_set.set()"
    assert warm.hooked(env={"FIRST": first, "IN_LOAD": "is_set.wait(60)"}).printed[-1] == "handled"


def test_a_stored_verdict_and_the_file_of_a_load_that_crashed_are_read(warm):
    stored = shutil.copytree(DATA / "format-1-crashes", warm.root / "stored")
    [key] = warm.stored(stored / "cache")
    assert Crashes(str(stored / "cache"), str(warm.root / "nobody"), "").has_killed(key)
    assert Crashes("/srv/example/cache", str(stored / "user"), "").has_killed(key)


CHAIN = """
def chain(x):
    for number in range(260):
        x = jnp.sin(x @ x + (number + 2.0))
    return x
jax.jit(chain)(np.ones((4, 4), "f4")).block_until_ready()
"""


@pytest.mark.real_start
def test_a_jaxlib_that_is_known_to_crash_never_does(tmp_path):
    if not (python := next((each for each in EVERY_RELEASE if each.version == "0.9.2"), None)):
        pytest.skip("it needs JAX 0.9.2")
    project = Project(tmp_path, python)
    project.env |= QUICK_COMPILER
    project.program(CHAIN)
    assert "overflow its stack" in project.hooked().miss("chain")["cause"] and not project.stored()
    project.stock()
    project.stock(status=-signal.SIGSEGV)
    assert project.hooked().miss("chain")["reason"] == "load-crashed"

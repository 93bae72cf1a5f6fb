"""Loading ahead, in real programs."""

import re
import shutil
import signal
from pathlib import Path

import pytest

from jaxcache_cli.hooks.prefetch.load_list_builder import MAX_FAILURES
from jaxcache_cli.keys.record import Record
from jaxcache_cli.store.backends.folder import FolderStore
from jaxcache_cli.store.sidecars.load_lists import LoadLists

from ...support import DAY, SETTLE, TWO_FUNCTIONS, Project, backdate, snapshot

pytestmark = pytest.mark.jax

PRELUDE = f"""{SETTLE}
import os, signal
def loaded():
    return len(jax.devices()[0].client.live_executables())
exec(os.environ.get("FIRST", "settle()"))
"""
PROGRAM = PRELUDE + TWO_FUNCTIONS
AS_ON_ANY_MACHINE = {"JAX_COMPILATION_CACHE_DIR": "cache"}


def lists(project):
    return LoadLists(FolderStore(str(project.cache))).every()


def change_list(project, change):
    """The newest."""
    name, load_list = next(iter(lists(project).items()))
    LoadLists(FolderStore(str(project.cache))).add(name, change(load_list), is_rekeyed=True)


def ahead(done):
    assert done.warnings == []
    return done.report["loaded_ahead"], done.report["read_ahead"]


def machine(root, name):
    project = Project(root / name)
    project.env |= AS_ON_ANY_MACHINE
    project.program(PROGRAM)
    return project


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    project = machine(tmp_path_factory.mktemp("ahead"), "first")
    project.cold = project.hooked("main.py", "--token", "hunter2")
    return project


@pytest.fixture
def warm(first, tmp_path):
    """As after one run of its own."""
    project = machine(tmp_path, "second")
    shutil.copytree(first.cache, project.cache)
    return project


def test_a_second_run_loads_ahead_once_for_each_key_and_hits_as_ever(on_release):
    project = on_release
    project.program(PROGRAM + "jax.clear_caches()\n" + TWO_FUNCTIONS)
    assert ahead(project.hooked()) == (0, 0)
    before, listed = snapshot(project.cache), lists(project)
    done = project.hooked(env={"FIRST": "print(jax._src.xla_bridge._backends); settle(); print(loaded())"})
    used = {path.name for path, stamp in snapshot(project.cache).items() if before.get(path, stamp) != stamp}
    assert ahead(done) == (2, 0) and done.score == (4, 4) and done.printed[:2] == ["{}", "2"]
    assert {f"{key}-atime" for key in project.stored()} <= used and lists(project) == listed
    ordinary = project.hooked(flags=["--no-load-ahead"], env={"FIRST": "settle(); assert not loaded()"})
    assert ahead(ordinary) == (0, 0) and (done.printed[2:], done.events) == (ordinary.printed, ordinary.events)


def test_the_hidden_load_is_shown(warm):
    done = warm.hooked(flags=["--verbose"])
    assert re.search(r"jaxcache: hid 0\.\d+ s of loading, for 2 hits loaded ahead", done.stderr)
    profile = warm.json("profile")
    assert [(row["loaded_ahead"], row["hidden_seconds"] > 0) for row in profile["functions"]] == [(1, True)] * 2
    assert profile["hidden_seconds"] == done.report["hidden_seconds"] > 0
    shown = warm.cli("profile", "--html", "page.html").stdout
    assert "HIDDEN" in shown and re.search(r"Hidden +0\.\d+ s of loading, for 2 hits loaded ahead", shown)
    assert "2 hits loaded ahead" in (warm.root / "page.html").read_text()


def test_a_wrong_guess_is_no_use_and_no_news_even_if_it_is_damaged(warm):
    warm.program(PRELUDE + "print(loaded()); jax.jit(jnp.cos)(1.0)")
    warm.entry("scale").write_bytes(b"junk")
    for path in warm.cache.glob("jit_*"):
        backdate(path, 3 * DAY)
    before = warm.json("ls")["entries"]
    done = warm.hooked()
    assert done.printed == ["1"] and ahead(done) == (0, 0) and done.score == (0, 1)
    assert [each for each in warm.json("ls")["entries"] if each["module"] != "jit_cos"] == before


def test_it_passes_the_checks_of_any_hit(warm):
    warm.entry("scale").write_bytes(warm.entry("scale").read_bytes()[:-9])
    [path] = warm.cache.glob(".jaxcache/records/jit_step-*")
    path.write_bytes(Record.decode(path.read_bytes()).with_header(build="another").encode())
    done = warm.hooked(env={"FIRST": "settle(); print(loaded())"})
    assert done.printed[0] == "0" and done.score == (0, 2) and done.miss("scale")["reason"] == "corrupt"


@pytest.mark.parametrize(
    "change", [{"options": b"\x1a\x04\x20\x01\x28\x01"}, {"devices": (0, 0)}], ids=["options", "devices"]
)
def test_it_is_not_taken_if_it_was_loaded_another_way(warm, first, change):
    change_list(warm, lambda old: old._replace(items=(old.items[0]._replace(**change), old.items[1])))
    done = warm.hooked()
    assert ahead(done)[0] == 1 and done.score == (2, 2) and done.printed == first.cold.printed
    assert next(iter(lists(warm).values())) == next(iter(lists(first).values()))


def test_a_list_cannot_make_one_entry_stand_for_another_and_one_that_has_gone_misses(warm, first):
    change_list(warm, lambda old: old._replace(items=(old.items[0]._replace(entry=old.items[1].key), old.items[1])))
    assert warm.hooked().printed == first.cold.printed
    change_list(warm, lambda old: old._replace(items=(old.items[1]._replace(key=old.items[0].key), old.items[1])))
    done = warm.hooked(env={"FIRST": f"settle(); os.remove({str(warm.entry('scale'))!r})"})
    assert ahead(done) == (0, 0) and done.score == (1, 2) and done.printed == first.cold.printed


@pytest.mark.parametrize(
    "first_step",
    ["loader.LOADING_PLATFORMS.clear()", "loader.executables.load_executable = None"],
    ids=["on an accelerator", "if the load fails"],
)
def test_it_is_only_read(warm, first, first_step):
    done = warm.hooked(env={"FIRST": f"{first_step}; settle(); assert not loaded()"})
    assert ahead(done) == (0, 2) and done.score == (2, 2) and done.printed == first.cold.printed


def test_guessing_stops_where_it_keeps_failing_until_a_run_would_have_gained(warm):
    warm.hooked()
    change_list(warm, lambda old: old._replace(failures=MAX_FAILURES - 1))
    warm.program(PRELUDE + "print(loaded()); jax.jit(jnp.cos)(1.0)")
    assert [warm.hooked().printed for _ in range(3)] == [["2"], ["0"], ["1"]]


def test_what_nobody_claims_is_let_go(warm):
    first_step = "loader.IDLE_SECONDS = 0.01; jax.devices(); [each._thread.join() for each in loader._running]"
    done = warm.hooked(env={"FIRST": f"{first_step}; print(loaded())"})
    assert done.printed[0] == "0" and ahead(done) == (0, 0) and done.score == (2, 2)


SLOW_LOADS = """
import threading
real, under_way = loader.executables.load_executable, threading.Event()
def slow(*arguments):
    under_way.set()
    end = time.monotonic() + 0.2
    while time.monotonic() < end:
        real(*arguments)
    under_way.clear()
    return real(*arguments)
loader.executables.load_executable = slow
jax.devices(), under_way.wait()
"""
FORK = """
if (child := os.fork()) == 0:
    os._exit(1) if under_way.is_set() else sys.exit(7)
atexit.register(lambda: print("child", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])))
under_way.wait(2)
"""


def test_a_request_waits_for_its_load_and_a_fork_and_clearing_are_safe_meanwhile(warm, first):
    done = warm.hooked(env={"FIRST": f"{SLOW_LOADS}{FORK}", "PYTHONWARNINGS": "ignore"})
    assert ahead(done) == (2, 0) and done.printed == [*first.cold.printed, "child 7"]
    done = warm.hooked(env={"FIRST": f"{SLOW_LOADS}jax.clear_caches()"})
    assert done.score == (2, 2) and done.printed == first.cold.printed


OVERLAPPING = """
import threading
client, steps, begun = jax._src.lib.xla_client.Client, [], threading.Event()
def slowed(name, real):
    def slow(*arguments, **named):
        steps.append(name), begun.set(), time.sleep(0.4 * (len(steps) < 4))
        return real(*arguments, **named), steps.append(name)
    return lambda *arguments, **named: slow(*arguments, **named)[0]
client.compile_and_load = slowed("compile", client.compile_and_load)
loader.executables.load_executable = slowed("load", loader.executables.load_executable)
if os.environ["EARLIER"] == "compile":
    loader.checks.examine = lambda *given, real=loader.checks.examine: begun.wait() and real(*given)
else:
    jax.devices(), begun.wait()
jax.jit(lambda x: x - 17)(1.0), settle(), print(*steps[:2])
"""


@pytest.mark.parametrize("earlier", ["compile", "load"])
def test_the_first_load_is_never_beside_a_compile(warm, earlier):
    """Left to themselves, the two crash in LLVM if they meet within a fifth of a millisecond."""
    done = warm.hooked(env={"FIRST": OVERLAPPING, "EARLIER": earlier})
    assert done.printed[0] == f"{earlier} {earlier}" and ahead(done) == (2, 0)


INTERRUPTED_AT_EXIT = """
import threading
real, under_way = loader.executables.load_executable, threading.Event()
def interrupting(*arguments):
    under_way.set()
    while any(each.is_running for each in loader._running):
        time.sleep(0.002)
    for _ in range(2):
        time.sleep(0.05), os.kill(os.getpid(), signal.SIGINT)
    time.sleep(0.5), real(*arguments), print("loaded", flush=True)
loader.executables.load_executable = interrupting
jax.devices(), under_way.wait(), sys.exit(3)
"""


@pytest.mark.real_start
def test_ctrl_c_at_exit_still_waits_for_a_load(warm):
    done = warm.hooked(env={"FIRST": INTERRUPTED_AT_EXIT}, status=3)
    assert done.printed == ["loaded"] and "KeyboardInterrupt" in done.stderr


MANY_KERNELS = """
def net(x):
    for index in range(8):
        x = jax.lax.optimization_barrier(jnp.pad(x, (0, 1)) * (index + 1.5))
    return x
for size in range(2, 7):
    jax.jit(net)(np.ones(size, "f4"))
"""
FEW_MAPPINGS_LEFT = """
import mmap
used, limit = len(open("/proc/self/maps").readlines()), int(open("/proc/sys/vm/max_map_count").read())
ballast = [mmap.mmap(-1, 4096) for _ in range(limit // 2 - used)]
"""


def test_it_stays_three_ahead_lets_go_when_told_and_leaves_the_last_mappings_to_the_program(project):
    project.program(PRELUDE + MANY_KERNELS)
    project.hooked()
    first = "settle(); print(loaded()); jax.clear_caches(); settle(); print(loaded())"
    if not project.python.at_least("0.12.1"):  # There these kernels share an object file, and so count as small.
        first = f"from _jaxcache.hooks.prefetch import guesses; guesses._FEW_MAPPINGS = 0; {first}"
    done = project.hooked(env={"FIRST": first})
    assert done.printed == ["3", "0"] and done.score == (5, 5)
    if int(Path("/proc/sys/vm/max_map_count").read_text()) <= 1 << 20:
        done = project.hooked(env={"FIRST": f"{FEW_MAPPINGS_LEFT}settle(); print(loaded())"})
        assert done.printed == ["0"] and ahead(done) == (0, 5)


@pytest.mark.parametrize(
    ("ending", "status"), [("sys.exit(3)", 3), ("signal.raise_signal(signal.SIGINT)", -signal.SIGINT)]
)
@pytest.mark.real_start
def test_a_program_may_end_in_the_middle_of_a_load(warm, ending, status):
    listed = sorted(warm.cache.glob(".jaxcache/programs/*"))
    done = warm.hooked(env={"FIRST": SLOW_LOADS + ending}, status=status)
    assert "terminate" not in done.stderr and sorted(warm.cache.glob(".jaxcache/programs/*")) == listed


@pytest.mark.parametrize("flags", [[], ["--read-only"]], ids=["writable", "read-only"])
def test_an_entry_that_kills_the_loader_kills_one_run(warm, flags):
    deadly = (
        "lambda backend, data, *rest: os.kill(os.getpid(), 9) if b'jit_step' in data else real(backend, data, *rest)"
    )
    first = f"real = loader.executables.load_executable; loader.executables.load_executable = {deadly}; settle()"
    env = {"FIRST": first}
    warm.program(PRELUDE + "def scale(x): return x * 3\njax.jit(scale)(np.float32(2))")
    warm.hooked(env=env, flags=flags, status=-signal.SIGKILL)
    assert [ahead(warm.hooked(env=env, flags=flags)) for _ in range(2)] == [(0, 0), (1, 0)]


def test_a_program_that_is_always_killed_leaves_a_list_all_the_same(project):
    project.program(PROGRAM + "os.kill(os.getpid(), 9)")
    env = {
        "FIRST": "from _jaxcache.hooks.prefetch import load_list_builder as b; b._WORTH_SAVING_SECONDS = 0; settle()"
    }
    project.hooked(env=env, status=-signal.SIGKILL)
    assert ahead(project.hooked(env=env, status=-signal.SIGKILL))[0] >= 1


def test_a_run_that_fails_half_way_leaves_the_list_as_it_was(warm):
    listed = lists(warm)
    warm.program(PRELUDE + "def scale(x): return x * 3\njax.jit(scale)(np.float32(2)), 1 / 0")
    assert ahead(warm.hooked(status=1)) == (1, 0) and lists(warm) == listed


def test_programs_of_one_run_are_told_apart_and_no_argument_is_stored(warm, first):
    stored = b"".join(path.read_bytes() for path in first.root.rglob("*") if path.is_file())
    assert b"hunter2" not in stored and "hunter2" not in str(lists(first))
    warm.program(PRELUDE + "print(loaded()); jax.jit(jnp.cos)(1.0)", "other.py")
    script = '"$0" -m other; "$0" main.py --token another; "$0" -m other'
    done = warm.cli("run", "--report", "report", "--", "sh", "-ec", script, warm.python.path)
    assert done.printed == ["0", *first.cold.printed, "1"] and '"loaded_ahead": 3' in (warm.root / "report").read_text()


def test_other_hardware_has_a_list_of_its_own(warm):
    done = warm.hooked(env={"FIRST": "jax.config.update('jax_num_cpu_devices', 2); settle(); print(loaded())"})
    assert done.printed[0] == "0" and len({name.program for name in lists(warm)}) == 2


def test_a_read_only_cache_that_has_moved_is_loaded_ahead_from_its_second_run(warm):
    moved = warm.cache.rename(warm.root / "moved")
    before, flags = snapshot(moved), ["--read-only", "--dir", "moved"]
    found = [ahead(warm.hooked(flags=flags)) for _ in range(2)]
    assert found == [(0, 0) if warm.python.hashes_path else (2, 0), (2, 0)] and snapshot(moved) == before


@pytest.mark.parametrize("way", ["unpack", "pull"])
def test_a_new_machine_loads_ahead_from_its_first_run(first, tmp_path, way):
    first.cli(*(["pack", "-o"] if way == "unpack" else ["push"]), tmp_path / "shipped")
    new = machine(tmp_path, "new")
    new.cli(way, tmp_path / "shipped", "--dir", "elsewhere", "--codec", "zstd")
    assert ahead(new.hooked(flags=["--dir", "elsewhere", "--read-only"])) == (2, 0)


def test_a_remote_is_fetched_ahead_and_with_other_keys_only_read(s3, tmp_path):
    flags = ["--remote", s3.url]
    (tmp_path / ".git").touch()
    cold = machine(tmp_path, "first").hooked(flags=flags)
    s3.proxy.requests.clear()
    alike, unlike = machine(tmp_path, "alike"), machine(tmp_path, "unlike")
    done = alike.hooked(flags=flags)
    assert ahead(done) == (2, 0) and done.printed == cold.printed and len(alike.stored()) == 2
    assert sum(path.endswith("-cache") for _, path, _ in s3.proxy.requests) == 2
    assert {method for method, *_ in s3.proxy.requests} == {"GET"}
    done = unlike.hooked(flags=[*flags, "--dir", "elsewhere"])
    assert ahead(done) == ((0, 2) if unlike.python.hashes_path else (2, 0)) and done.printed == cold.printed


def test_a_remote_that_fails_the_other_thread_is_asked_again_in_the_ordinary_way(first, s3, tmp_path):
    first.cli("push", s3.url)
    new = machine(tmp_path, "new")
    s3.proxy.fault = lambda method, path: 403 if "-cache" in path and not (new.root / "settled").exists() else None
    done = new.hooked(flags=["--remote", s3.url], env={"FIRST": "settle(); os.mkdir('settled')"})
    assert ahead(done) == (0, 0) and done.score == (2, 2)

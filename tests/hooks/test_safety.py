"""The cache never changes a result, stalls a program or fails it."""

import fcntl
import os
import random
import shutil
import signal

import pytest

from jaxcache_cli.formats import entry

from ..support import TWO_FUNCTIONS, as_user, finish, footprint, snapshot, wait_for

pytestmark = pytest.mark.jax


def right(done):
    return [round(float(word), 3) for word in done.printed[-1].split()] == [15.989, 6.0]


def test_a_cut_entry_or_executable_costs_one_recompile(on_release):
    on_release.program()
    on_release.hooked()
    cut, cut_inside = on_release.entry("step"), on_release.entry("scale")
    cut.write_bytes(cut.read_bytes()[:500])
    cut_inside.write_bytes(entry.compress(entry.decompress(cut_inside.read_bytes())[:-200], "zlib"))
    done = on_release.hooked(env={"PYTHONWARNINGS": "error::UserWarning", "JAX_RAISE_PERSISTENT_CACHE_ERRORS": 1})
    assert right(done) and len(done.warnings) == 1 and "damaged" in done.warnings[0]
    assert [(miss["reason"], miss["stored"]) for miss in done.report["misses"]] == [("corrupt", True)] * 2
    assert on_release.stock().score == (2, 2)


def test_a_flipped_bit_is_caught_by_us_and_by_stock_jax(project):
    project.program()
    project.hooked()
    data = bytearray(project.entry("step").read_bytes())
    data[random.Random(0).randrange(100, len(data))] ^= 4
    project.entry("step").write_bytes(data)
    stock, hooked = project.stock(), project.hooked()
    assert stock.score == hooked.score == (1, 2) and right(stock) and right(hooked)


def test_a_cap_needs_no_filelock_and_a_held_lock_stalls_nothing(on_release):
    env = {"JAX_COMPILATION_CACHE_MAX_SIZE": 10**7, **on_release.without("filelock")}
    on_release.program()
    on_release.cache.mkdir()
    with open(on_release.cache / ".lockfile", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        cold, warm = on_release.hooked(env=env), on_release.hooked(env=env)
    assert (cold.score, warm.score, cold.warnings, warm.warnings) == ((0, 2), (2, 2), [], [])


def test_read_only_writes_nothing(project):
    project.program()
    assert project.hooked(flags=["--read-only"]).score == (0, 2) and not project.cache.exists()
    project.hooked()
    project.program(TWO_FUNCTIONS.replace("x * 3", "x + 4"))
    before = snapshot(project.cache)
    done = project.hooked(env={"JAXCACHE_READ_ONLY": 1, "JAX_COMPILATION_CACHE_MAX_SIZE": 1})
    assert done.score == (1, 2) and snapshot(project.cache) == before
    assert project.json("why", "-d", "cache")["misses"][0]["not_stored"] == "read-only"


SHOWING_XLA_CACHES = """
from jax._src import compiler
original = compiler.backend_compile_and_load
def compile(backend, module, devices, options, *rest):
    debug = options.executable_build_options.debug_options
    print(debug.xla_gpu_experimental_autotune_cache_mode.name, bool(debug.xla_gpu_kernel_cache_file))
    return original(backend, module, devices, options, *rest)
compiler.backend_compile_and_load = compile
jax.jit(jnp.sin)(1.0)
"""


def test_read_only_keeps_xla_from_writing_its_own_caches_and_keeps_the_key(project):
    project.program(SHOWING_XLA_CACHES)
    env = {"JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES": "all"}
    read_only, writing = project.hooked(env=env, flags=["--read-only"]), project.hooked(env=env)
    assert (read_only.printed, writing.printed) == (["READ False"], ["UPDATE True"])
    assert read_only.miss("sin")["key"] == writing.miss("sin")["key"]


def test_a_capped_directory_that_cannot_be_written_hits_without_a_warning(project):
    other = as_user(1234)
    project.program()
    project.hooked()
    project.root.chmod(0o777)
    env = {"JAX_COMPILATION_CACHE_MAX_SIZE": 10**7, "XDG_CACHE_HOME": project.root / "theirs"}
    done = project.hooked(prefix=other, env=env)
    assert (done.score, done.warnings) == ((2, 2), [])


def test_several_users_share_a_group_writable_directory(project):
    users = [as_user(uid, 5000) for uid in (1234, 1235)]
    project.root.chmod(0o777)
    project.cache.mkdir()
    os.chown(project.cache, 0, 5000)
    project.cache.chmod(0o770)
    project.program()
    env = {"JAX_COMPILATION_CACHE_MAX_SIZE": 10**7}
    project.hooked(prefix=users[0], env=env | {"XDG_CACHE_HOME": project.root / "first"}, umask=0o077)
    stock = project.execute([*users[1], project.python.path, "main.py"], env=env)
    assert (stock.score, stock.warnings) == ((2, 2), [])
    project.program(TWO_FUNCTIONS.replace("x * 3", "x + 4"))
    second = project.hooked(prefix=users[1], env=env | {"XDG_CACHE_HOME": project.root / "second"})
    assert (second.score, second.warnings, second.miss("scale")["stored"]) == ((1, 2), [], True)


FAULTS = {
    "full disk": "import resource, signal; signal.signal(signal.SIGXFSZ, signal.SIG_IGN)\n"
    "resource.setrlimit(resource.RLIMIT_FSIZE, (1900, 1900))",
    "vanished": "import shutil; jax.jit(jnp.cos)(1.0); shutil.rmtree('cache')",
    "a file in its place": "import shutil; jax.jit(jnp.cos)(1.0); shutil.rmtree('cache'); open('cache', 'w')",
    "permission": "import os\ndef deny(*_): raise PermissionError(13, 'Permission denied')\nos.replace = deny",
    "bug in get": "sys.modules['_jaxcache.store.local'].LocalEntryStore.load = lambda *_: 1 / 0",
    "bug in record": "import _jaxcache.hooks.capture.record as capture; capture.begin_record = lambda *_: 1 / 0",
    "bug on the record's thread": "import _jaxcache.hooks.capture.record as capture; capture.signature_of = None",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_gives_one_warning_and_the_right_result(project, fault):
    project.program(FAULTS[fault] + TWO_FUNCTIONS)
    done = project.hooked(env={"PYTHONWARNINGS": "error::UserWarning"})
    assert right(done) and len(done.warnings) == 1, done.stderr
    if project.cache.is_dir():
        assert project.json("verify")["problems"] == []


def test_threads(project):
    body = """
        from concurrent.futures import ThreadPoolExecutor
        def work(n):
            return float(jax.jit(lambda x: x * (n % 6))(np.float32(2)))
        print(list(ThreadPoolExecutor(6).map(work, range(12))) == [2.0 * (n % 6) for n in range(12)])
    """
    project.program(body)
    done = project.hooked()
    assert (done.printed, done.score, done.warnings) == (["True"], (6, 12), [])
    assert project.json("verify", "--deep")["problems"] == []


TWENTY = "for n in range(20):\n    jax.jit(lambda x: jnp.sin(x) * (n + int(sys.argv[1])))(np.ones(4, 'f4'))"


def test_a_program_a_little_over_the_cap_keeps_its_hits_and_a_new_one_gets_in(project):
    project.program(TWENTY)
    project.hooked("main.py", 2)
    cap = int(footprint(project.cache) * 0.92)
    shutil.rmtree(project.cache)
    flags = ["--max-size", f"{cap}B"]
    project.hooked("main.py", 2, flags=flags)
    second = project.hooked("main.py", 2, flags=flags)
    assert second.score[0] >= 16 and {miss["reason"] for miss in second.report["misses"]} == {"evicted"}
    project.cli("pin", pinned := project.stored()[0])
    for _ in range(3):
        newcomer = project.hooked("main.py", 100, flags=flags)
        assert footprint(project.cache) <= cap
    assert newcomer.score[0] >= 16 and pinned in project.stored()
    stock = project.stock("main.py", 200, env={"JAX_COMPILATION_CACHE_MAX_SIZE": cap})
    assert stock.warnings == [] and stock.events["cache_misses"] == 20


SLOW = """
import os, time
from jax._src import compiler
name = "backend_compile_and_load" if hasattr(compiler, "backend_compile_and_load") else "backend_compile"
real = getattr(compiler, name)
def held_up(*args, **kwargs):
    open(f"compiling-{os.getpid()}", "w")
    while not os.path.exists(sys.argv[1]):
        time.sleep(0.02)
    return real(*args, **kwargs)
setattr(compiler, name, held_up)
def f(x):
    jax.debug.print("") if "callback" in sys.argv else None
    return x + 1
lowered = jax.jit(f).lower(1.0)
open(f"asking-{os.getpid()}", "w")
lowered.compile()
"""


def marked(project, prefix):
    return [int(path.name.partition("-")[2]) for path in project.root.glob(f"{prefix}-*")]


def test_processes_that_miss_together_compile_once(project):
    project.program(SLOW)
    processes = [project.start(project.hooked_command("main.py", "go")) for _ in range(3)]
    wait_for(lambda: len(marked(project, "asking")) == 3 and marked(project, "compiling"))
    project.write("go", "")
    assert sorted(finish(process).score for process in processes) == [(0, 1), (1, 1), (1, 1)]
    assert len(marked(project, "compiling")) == 1


# A name that was missing stays missing until its folder is listed.
AS_ON_NFS = """
import os
missing, real_open, real_scandir = set(), os.open, os.scandir
def remembering(path, flags, *rest, **named):
    if str(path).endswith("-cache") and not flags & os.O_CREAT and (path in missing or not os.path.exists(path)):
        missing.add(path)
        raise FileNotFoundError(2, "No such file or directory")
    return real_open(path, flags, *rest, **named)
def refreshing(path):
    missing.difference_update([each for each in missing if os.path.dirname(each) == str(path)])
    return real_scandir(path)
def waiting(descriptor, claims=sys.modules["_jaxcache.store.claims"], wait=sys.modules["_jaxcache.store.claims"]._wait):
    missing.update(sought), open("go", "w")
    return wait(descriptor)
sought = set()
os.open, os.scandir = lambda path, *rest, **named: sought.add(path) or remembering(path, *rest, **named), refreshing
sys.modules["_jaxcache.store.claims"]._wait = waiting
"""


def test_a_waiter_finds_the_entry_though_nfs_remembers_that_it_was_missing(project):
    project.program(SLOW), project.program(AS_ON_NFS + SLOW, "other_host.py")
    compiler = project.start(project.hooked_command("main.py", "go"))
    wait_for(lambda: marked(project, "compiling"))
    assert project.hooked("other_host.py", "go").score == (1, 1) and finish(compiler).score == (0, 1)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.real_start
def test_a_dead_or_stopped_compiler_releases_its_waiter(project, number):
    project.program(SLOW)
    first = project.start(project.hooked_command("main.py", "never"))
    wait_for(lambda: marked(project, "compiling"))
    [compiler] = marked(project, "compiling")
    waiter = project.start(project.hooked_command("main.py", "main.py"))
    wait_for(lambda: len(marked(project, "asking")) == 2)
    os.kill(compiler, number)
    assert finish(waiter).score == (0, 1) and len(project.stored()) == 1
    if number == signal.SIGSTOP:
        os.kill(compiler, signal.SIGKILL)
    finish(first, -signal.SIGKILL)


@pytest.mark.parametrize("why", ["callback", "threshold"])
def test_nobody_waits_for_what_will_not_be_stored(project, why):
    if why == "callback" and project.python.at_least("0.11.0"):
        pytest.skip("this JAX stores callbacks")
    project.program(SLOW)
    env = {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 1000} if why == "threshold" else {}
    processes = [project.start(project.hooked_command("main.py", "go", why), env) for _ in range(2)]
    wait_for(lambda: len(marked(project, "compiling")) == 2, 60)
    project.write("go", "")
    assert [finish(process).score for process in processes] == [(0, 1)] * 2


def test_a_timeout_that_the_program_set_ends_its_wait(project):
    project.program(SLOW)
    compiler = project.start(project.hooked_command("main.py", "go"))
    wait_for(lambda: marked(project, "compiling"))
    alarm = "import signal\ndef ring(*_): raise TimeoutError('mine')\n"
    alarm += "signal.signal(signal.SIGALRM, ring); signal.alarm(1)\n"
    project.program(SLOW.replace("lowered.compile()", alarm + "lowered.compile()"), "impatient.py")
    assert "TimeoutError: mine" in project.hooked("impatient.py", "main.py", status=1).stderr
    project.write("go", "")
    finish(compiler)


def test_changing_the_directory_while_threads_compile(project):
    body = """
        from concurrent.futures import ThreadPoolExecutor
        sys.setswitchinterval(1e-5)
        def work(n):
            jax.config.update("jax_compilation_cache_dir", f"cache{n % 2}")
            return float(jax.jit(lambda x: x + 1)(1.0))
        print(sum(ThreadPoolExecutor(4).map(work, range(100))))
    """
    project.program(body)
    done = project.hooked()
    assert (done.printed, done.warnings) == (["200.0"], [])


def test_a_full_cache_replaces_damage_and_admits_a_program_that_takes_turns(project):
    project.program(TWENTY.replace("20", "3"))
    project.hooked("main.py", 2)
    flags = ["--max-size", f"{footprint(project.cache) + 300}B"]
    damaged = project.cache / f"{project.stored()[0]}-cache"
    damaged.write_bytes(damaged.read_bytes()[:-1])
    scores = [project.hooked("main.py", first, flags=flags).score[0] for first in (2, 50, 2, 50, 2, 50)]
    assert scores[:3] == [2, 0, 3] and scores[5] >= 2

"""Under the hooks a program behaves as it does on stock JAX with its defaults, cold and warm."""

import json
import re
from pathlib import Path

import pytest

from ..support import EMBED_CONSTANTS, EVERY_RELEASE, JAXCACHE, QUICK_COMPILER, ROOT, TWO_FUNCTIONS

PROGRAMS = Path(__file__).with_name("programs.py")


def by_program(done):
    return dict(re.findall(r"^== (\w+)\n(.*?)(?=^== |\Z)", done.stdout, re.MULTILINE | re.DOTALL))


@pytest.mark.jax
@pytest.mark.real_start
def test_the_table_of_programs(on_every_release):
    project = on_every_release
    project.env |= {} if project.python is EVERY_RELEASE[-1] else QUICK_COMPILER
    stock = project.execute([project.python.path, PROGRAMS, "stock"], env={"JAX_COMPILATION_CACHE_DIR": None})
    expected = by_program(stock)
    assert "raised" not in stock.stdout and len(expected) == len(re.findall("^@", PROGRAMS.read_text(), re.MULTILINE))
    for _ in ("cold", "warm"):
        hooked = project.hooked(PROGRAMS)
        assert by_program(hooked) == expected, hooked.stderr[-2000:]
        assert "jaxcache: warning" not in hooked.stderr
    # So the warm run did load what it ran.
    reasons = {miss["reason"] for miss in hooked.report["misses"] if "address" not in miss["message"]}
    assert hooked.report["loaded_ahead"] >= 20
    assert hooked.report["hits"] >= 30 and reasons <= {"dump-requested", "host-callback", "unknown"}


SAVING = """
import os, pickle
from jax.experimental import serialize_executable
compiled = jax.jit(lambda a: jnp.tanh(a @ a).sum()).lower(np.ones((4, 4), "f4")).compile()
os.system(sys.argv[1])
pickled = pickle.dumps(serialize_executable.serialize(compiled))
open("aot.pkl", "wb").write(pickled)
"""
LOADING = """
import pickle
from jax.experimental import serialize_executable
print(serialize_executable.deserialize_and_load(*pickle.load(open("aot.pkl", "rb")))(np.ones((4, 4), "f4")).round(2))
"""


@pytest.mark.jax
def test_a_pickle_from_a_warm_run_loads_elsewhere_or_is_not_written(on_release):
    project = on_release
    project.program(SAVING), project.program(LOADING, "load.py")
    project.hooked("main.py", "true")
    assert project.hooked("main.py", "true").score == (1, 1)
    assert project.stock("load.py", env={"JAX_COMPILATION_CACHE_DIR": None}).printed == ["15.99"]
    (project.root / "aot.pkl").unlink()
    gone = project.hooked("main.py", "rm cache/*-cache", status=1)
    assert "no longer in" in gone.stderr and not (project.root / "aot.pkl").exists()


FREEING = """
import weakref
class Config:
    pass
def phase():
    table, config = np.ones(3, "f4"), Config()
    def step(x, config):
        return jax.pure_callback(lambda y: y + table[0], x, x)
    def plain(x):
        return x * table
    jax.jit(step, static_argnums=1)(np.float32(1), config).block_until_ready(), jax.jit(plain)(1.0).block_until_ready()
    return list(map(weakref.ref, (table, config, step, plain)))
references = phase()
jax.clear_caches(), gc.collect()
print([reference() is None for reference in references], len(jax.devices()[0].client.live_executables()))
"""


@pytest.mark.jax
def test_nothing_of_the_programs_is_kept_alive(on_release):
    on_release.program(FREEING)
    cold, warm, stock = on_release.hooked(), on_release.hooked(), on_release.stock()
    assert cold.printed == warm.printed == stock.printed and stock.printed[0].endswith(" 0") and warm.score[0]


REUSED_ADDRESSES = """
from jax.experimental import serialize_executable as pickling
pickled = pickling.serialize(jax.jit(jnp.cos).lower(1.0).compile())
loaded = sys.modules["_jaxcache.hooks.jax.executables"].loaded
def many():
    return [pickling.deserialize_and_load(*pickled).runtime_executable() for _ in range(40)]
addresses = {loaded.add(each, None, lambda: b"of one that hit") or id(each) for each in many()}
gc.collect()
print({each.client.serialize_executable(each) == b"of one that hit" for each in many() if id(each) in addresses})
"""


@pytest.mark.jax
def test_an_executable_at_the_address_of_one_that_hit_serializes_as_itself(project):
    assert project.hooked(project.program(REUSED_ADDRESSES)).printed == ["{False}"]


UNDER_WAY_AT_THE_FIRST_HIT = """
import types
executables = sys.modules["_jaxcache.hooks.jax.executables"]
own = jax.jit(jnp.cos).lower(1.0).compile().runtime_executable()
client, data = own.client, executables.serialize(own)
# Another thread has looked the method up already.
under_way = types.SimpleNamespace(deserialize_executable=client.deserialize_executable)
def many(backend):
    return [executables.load_executable(backend, data, jax.devices(), None) for _ in range(40)]
addresses = {executables.loaded.add(each, None, lambda: b"of one that hit") or id(each) for each in many(client)}
gc.collect()
print({executables.serialize(each) == b"of one that hit" for each in many(under_way) if id(each) in addresses})
"""


@pytest.mark.jax
def test_so_does_one_that_was_being_made_at_the_first_hit(project):
    """Or it would be stored with that one's bytes."""
    assert project.hooked(project.program(UNDER_WAY_AT_THE_FIRST_HIT)).printed == ["{False}"]


SCRIPTED_CLOCKS = """
import time, jaxcache_cli
from unittest import mock
for size, name in enumerate(("perf_counter", "time_ns", "process_time", "sleep"), 1):
    with mock.patch(f"time.{name}", side_effect=AssertionError(name)):
        jaxcache_cli.install()
        print(float(jax.jit(lambda x: x + 1)(np.ones(size))[0]))
"""


@pytest.mark.jax
def test_the_hooks_read_no_clock_that_the_program_has_scripted(project):
    project.program(SCRIPTED_CLOCKS)
    for done in (project.stock(), project.hooked()):
        assert done.printed == ["2.0"] * 4 and done.warnings == []
    assert done.report["hits"] == done.report["requests"]


# A signal is planted at each call in turn that a request makes into our code, or into JAX's for its cache.
STRIKING = """
import inspect, itertools, os, random, signal
class Deadline(TimeoutError):
    pass
def expire(*_):
    raise Deadline
if sys.argv[1] == "late":
    jax.jit(jnp.cos)(1.0)
signal.signal(signal.SIGUSR1, expire)

def compile_and_strike(lowered, at):
    places = []
    def trace(frame, event, _):
        is_ours = "jaxcache" in frame.f_globals.get("__name__", "")
        is_the_caches = "cache" in frame.f_code.co_filename.rpartition("/")[2] or "_cache_" in frame.f_code.co_name
        is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR
        if event == "call" and (is_ours or is_the_caches) and not is_generator and frame.f_code is not expire.__code__:
            places.append(frame.f_code.co_name)
            if len(places) == at:
                sys.setprofile(None)
                signal.raise_signal(signal.SIGUSR1)
    sys.setprofile(trace)
    try:
        lowered.compile()
        return places, False
    except Deadline:
        return places, True
    finally:
        sys.setprofile(None)

def lower(size):
    return jax.jit(lambda x: x).lower(np.ones(size))

outcomes, sizes = collections.Counter(), itertools.count(1)
lower(next(sizes)).compile()
for choose in (lambda: next(sizes), lambda: 1):
    calls = compile_and_strike(lower(choose()), 0)[0]
    # MLIR calls this one, and turns whatever it raises into a RuntimeError.
    from_mlir = [at for at, name in enumerate(calls, 1) if name == "_strip_kernel"]
    for at in random.Random(0).sample(range(1, len(calls)), min(len(calls) - 1, 60)) + from_mlir[:1] + from_mlir[-1:]:
        places, has_raised = compile_and_strike(lower(choose()), at)
        if len(places) >= at:
            outcomes["raised" if has_raised else f"lost in {places[-1]}"] += 1
print(json.dumps(outcomes))
print(jax.jit(lambda x: x + 1)(1))
"""


@pytest.mark.jax
@pytest.mark.parametrize("registered", ["early", "late"])
def test_an_exception_from_a_signal_handler_always_reaches_the_program(on_release, registered):
    on_release.program(STRIKING)
    done = on_release.hooked("main.py", registered)
    outcomes = json.loads(done.printed[0])
    assert outcomes.keys() == {"raised"} and outcomes["raised"] >= 90
    assert (done.printed[1], done.warnings) == ("2", [])
    problems = on_release.json("verify", "--deep", status=None)["problems"]
    assert {problem["kind"] for problem in problems} <= {"orphan-atime"}


STRIKING_THE_LIBRARY = """
import os, signal, sys
import jaxcache_cli
def expire(*_):
    raise TimeoutError("the program's")
signal.signal(signal.SIGUSR1, expire)
key, cache = "jit_f-" + "0" * 64, jaxcache_cli.Cache("cache", max_size="1M")

def strike_at_a_file(frame, event, called):
    if event == "c_call" and called in (os.open, os.stat, os.scandir, os.listdir):
        sys.setprofile(None)
        signal.raise_signal(signal.SIGUSR1)

for method, *args in [("put", key, b"x"), ("get", key), ("close",), ("entries",), ("verify",), ("prune",)]:
    try:
        sys.setprofile(strike_at_a_file)
        getattr(cache, method)(*args)
    except TimeoutError as error:
        print(error)
    cache.put(key, b"x")
print(sys.modules["_signal"].getsignal(signal.SIGUSR1) is expire, type(sys.modules["_signal"].signal).__name__)
"""


def test_it_also_gets_out_of_the_library_without_the_hooks_which_then_leaves_the_handlers_alone(project):
    done = project.stock(project.write("library.py", STRIKING_THE_LIBRARY))
    assert done.printed == ["the program's"] * 6 + ["True builtin_function_or_method"]


@pytest.mark.jax
def test_the_library_under_the_run_of_another_version_warns_once_and_calls_nothing_of_it(project):
    body = """
    import types, jaxcache_cli
    sys._jaxcache_hooks = types.SimpleNamespace(__version__="0.0.1")
    jaxcache_cli.install("other", direct="sin")
    jax.jit(jnp.sin)(1.0)
    jaxcache_cli.uninstall()
    jax.jit(jnp.cos)(1.0)
    print(jaxcache_cli.lookup(jax.jit(jnp.sin).lower(1.0)).cached, jaxcache_cli.why().requests)
    print(len(jaxcache_cli.Cache().entries()))
    """
    project.program(body)
    done = project.hooked()
    assert done.printed == ["True 2", "2"] and done.score == (0, 2) and not (project.root / "other").exists()
    [warning] = done.warnings
    assert "another version of jaxcache" in warning


OWN_CACHE = """
from jax._src import compilation_cache
from jax._src.compilation_cache_interface import CacheInterface
import pathlib
class Mine(CacheInterface):
    _path, held = pathlib.Path("mine"), {}
    get, put = held.get, held.__setitem__
    get, put = staticmethod(get), staticmethod(put)
print(isinstance(compilation_cache._cache, CacheInterface))
jax.jit(jnp.cos)(1.0)
compilation_cache._cache = mine = Mine()
jax.jit(jnp.sin)(1.0), jax.clear_caches(), jax.jit(jnp.sin)(1.0)
print(compilation_cache._cache is mine, len(mine.held))
"""


@pytest.mark.jax
def test_a_program_keeps_a_cache_object_of_its_own(on_release):
    on_release.program(OWN_CACHE)
    done = on_release.hooked()
    assert (done.printed, done.warnings, len(on_release.stored())) == (["True", "True 1"], [], 1)
    assert (done.report["hits"], done.report["requests"]) == done.score == (1, 3)


@pytest.mark.jax
def test_a_dump_is_named_and_spares_the_modules_that_it_leaves_out(project):
    project.program()
    project.hooked()
    before = project.entry("step").read_bytes()
    done = project.hooked(env={"XLA_FLAGS": "--xla_dump_to=dump --xla_dump_hlo_module_re=step"})
    assert [(miss["function"], miss["reason"]) for miss in done.report["misses"]] == [("step", "dump-requested")]
    assert "asked for a dump" in done.stderr and list(project.root.glob("dump/*after_optimizations*"))
    assert done.report["hits"] == 1 and project.entry("step").read_bytes() == before


CALLED_BACK = """
sys.path.insert(0, sys.argv[1])
from programs import partitioned, sharded
partitioned(lambda: lambda x: x * 2)(sharded())
jax.jit(lambda x: jax.debug.inspect_array_sharding(x, callback=id) or x)(sharded())
"""


@pytest.mark.jax
def test_a_key_that_holds_a_callbacks_address_is_not_stored_unless_jax_is_told_to_leave_it_out(on_release):
    project, env = on_release, {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    project.program(CALLED_BACK)
    for reason in ("new", "unstable-pointer"):
        misses = project.hooked("main.py", PROGRAMS.parent, env=env).report["misses"]
        assert [(miss["reason"], "address" in miss["message"]) for miss in misses] == [(reason, True)] * 2
    assert not project.stored()
    env["JAX_REMOVE_CUSTOM_PARTITIONING_PTR_FROM_CACHE_KEY"] = 1
    assert [project.hooked("main.py", PROGRAMS.parent, env=env).report["hits"] for _ in range(2)] == [0, 1]


SAME_ADDRESS = """
import jaxcache_cli
from jax._src.custom_partitioning import _ShardingCallbackInfo as Info
sys.path.insert(0, sys.argv[1])
from programs import partitioned, sharded
only = object.__new__(Info)
Info.__new__ = lambda *_: only  # As when the allocator gives the same address again.
jaxcache_cli.install(), jaxcache_cli.uninstall()
for factor in (2, 3):
    print(np.asarray(partitioned(lambda: lambda x: x * factor)(sharded())).sum() / np.asarray(sharded()).sum())
    jax.clear_caches(), jaxcache_cli.install()
print(*[miss.reason for miss in jaxcache_cli.why().misses if miss.stored is False])
"""


@pytest.mark.jax
def test_a_key_that_holds_a_callbacks_address_is_not_served_though_stock_jax_stored_it(on_release):
    if not on_release.python.at_least("0.6.2"):
        pytest.skip("this JAX's rule has a new address each time")
    on_release.program(SAME_ADDRESS)
    env = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2", "PYTHONPATH": ROOT}
    done = on_release.stock("main.py", PROGRAMS.parent, env=env)
    assert done.printed == ["2.0", "3.0", "unstable-pointer"] and on_release.stored()


ADDING_A_PASS = """
import os, jax.extend.xla
if sys.argv[1:]:
    import jaxcache_cli
    jaxcache_cli.install()
register = getattr(jax.extend.xla, os.environ["REGISTER"])
register(lambda *_: print("passed"), name="mine")
jax.jit(lambda x: x - 1)(1.0)
"""


@pytest.mark.jax
def test_a_compiler_pass_of_the_programs_runs_each_time_and_its_work_is_not_stored(project):
    if not project.python.at_least("0.10.2"):
        pytest.skip("this JAX has no custom passes")
    project.program()
    project.hooked()
    project.program(ADDING_A_PASS + TWO_FUNCTIONS)
    stored, suffix = project.stored(), "2" * project.python.at_least("0.12.2")
    done = project.hooked(env={"REGISTER": f"register_hlo_module_transformation{suffix}"})
    assert [miss["reason"] for miss in done.report["misses"]] == ["custom-pass"] * 3 and "compiler pass" in done.stderr
    installed = project.stock("main.py", "install", env={"REGISTER": "register_hlo_module_transformation"})
    assert done.printed.count("passed") == installed.printed.count("passed") == 3 and project.stored() == stored


TURNING_OFF = """
jax.jit(jnp.cos)(1.0)
jax.config.update("jax_enable_compilation_cache", False)
jax.jit(jnp.sin)(1.0)
"""


@pytest.mark.jax
def test_turning_the_cache_off_after_first_use_is_told_as_jax_treats_it(on_every_release):
    project = on_every_release
    project.program(TURNING_OFF)
    project.stock()
    stored, done = project.stored(), project.hooked()
    assert done.report["hits"] == done.score[0] == len(stored) and project.stored() == stored
    assert ("ignores turning its cache off" in done.stderr) == (len(stored) == 2) != ("turned off" in done.stderr)
    assert project.json("prune", "--unused")["removed"] == []


LARGE = f"""
{EMBED_CONSTANTS}
table = np.random.default_rng(int(sys.argv[1])).standard_normal(2_000_000, dtype="f4")
def look_up(index):
    return jnp.asarray(table)[index]
jax.jit(look_up)(np.arange(4))
"""


@pytest.mark.jax
def test_a_large_constant_is_stored_once_and_still_explained(project):
    project.program(LARGE)
    project.hooked("main.py", 0)
    size = project.entry("look_up").stat().st_size
    assert size > 7_000_000 and sum(path.stat().st_size for path in project.cache.rglob("*")) < size * 1.05
    project.cache.rename(project.root / "moved")
    env = {"JAX_COMPILATION_CACHE_DIR": "moved"}
    assert project.hooked("main.py", 0, env=env, flags=["--read-only"]).score == (1, 1)
    assert project.hooked("main.py", 1, env=env).miss("look_up")["reason"] == "constant"


@pytest.mark.jax
def test_a_cap_that_fits_an_entry_admits_it_with_as_much_of_its_record_as_fits(project):
    project.program(LARGE.replace("2_000_000", "200_000"))
    project.hooked("main.py", 0)
    flags = ["--max-size", f"{int(project.entry('look_up').stat().st_size * 1.2)}B"]
    project.cli("prune", "--all")
    assert [project.hooked("main.py", 0, flags=flags).score for _ in range(2)] == [(0, 1), (1, 1)]
    assert project.json("explain", "look_up")["recorded"]


OPTIMISING = """
def double(x):
    return x * 2
for options in [{}, {"fdo_profile": b"x"}][: len(sys.argv)]:
    jax.jit(double).lower(jax.ShapeDtypeStruct((4,), "f4")).compile(options)
"""


@pytest.mark.jax
def test_profile_optimised_keys_are_warmed_checked_and_fetched(on_release):
    project = on_release
    if not project.python.at_least("0.6.0"):
        pytest.skip("this JAX has no jax_compilation_cache_expect_pgle")
    project.write("model.py", "def double(x):\n    return x * 2")
    spec = '[config]\njax_enable_pgle = true\n[[function]]\ntarget = "model:double"\nargs = ["f32[4]"]'
    warm = ["warm", project.write("spec.toml", spec), "--python", project.python.path]
    project.cli(*warm), project.cli(*warm, "--check")
    project.program(OPTIMISING)
    project.hooked("main.py", "optimise", env={"JAX_ENABLE_PGLE": 1}, flags=["--dir", "a", "--remote", "remote"])
    flags = ["--dir", "b", "--remote", "remote", "--fail-on-miss"]
    fetched = project.hooked(env={"JAX_COMPILATION_CACHE_EXPECT_PGLE": 1}, flags=flags)
    assert "PGLE" not in fetched.stderr and len(project.stored(project.root / "b")) == 1
    assert project.json(*warm, "--dir", "a")["cached"] == project.json(*warm, "--dir", "b", "--check")["cached"] == 1


@pytest.mark.parametrize(("typed", "advised"), [("500M", "500000000"), ("1e9", "1000000000"), ("", "like 500000000")])
def test_a_size_that_would_break_import_jax_is_refused_with_one_that_would_not(project, typed, advised):
    env = {"JAX_COMPILATION_CACHE_MAX_SIZE": typed}
    for command in (["run", "--", "touch", "started"], ["fingerprint"]):
        assert advised in project.fails(*command, env=env)
    assert not (project.root / "started").exists()


@pytest.mark.jax
def test_a_name_too_long_for_a_file_is_named_as_that(project):
    project.program("f = lambda a: a + 2; f.__name__ = 'f' * 185; jax.jit(f)(1.0)" + TWO_FUNCTIONS)
    [warning] = project.hooked().warnings
    assert "name is too long" in warning and len(project.stored()) == 2


@pytest.mark.jax
def test_a_program_may_use_up_its_descriptors(project):
    body = """
        import contextlib, os, resource
        jax.jit(jnp.cos)(1.0)
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        with contextlib.suppress(OSError):
            while True:
                os.open(os.devnull, 0)
    """
    project.program(body)
    assert not re.search("Traceback|Error", project.hooked().stderr)


def test_a_script_with_no_first_line_runs_and_stdout_may_be_closed(project):
    (project.root / project.write("script", 'echo "$1"')).chmod(0o755)
    assert project.cli("run", "--", "./script", "a b").stdout == "a b\n"
    project.add()
    assert "Traceback" not in project.execute(["sh", "-c", '"$@" ls >&-', "sh", *JAXCACHE]).stderr

"""A job never hangs or fails because its ranks' caches differ."""

import shutil

import pytest

from jaxcache_cli.formats import entry

from ...jobs import SAME_KEYS, SHARDED_AUTOTUNING, SHARE_BINARY, forked_job, launch, machines, outcomes, rank_program
from ...support import EMBED_CONSTANTS

pytestmark = pytest.mark.jax

HITS, MISSES = "hit hit hit", "miss miss miss"
# Over 4 MB, however it is compressed.
LARGE = f"""{EMBED_CONSTANTS}
large = np.append(np.random.RandomState(0).rand(1_250_000), 2).astype("f4")
"""
NOTHING_LEFT = """
import time
client.wait_at_barrier("end", 60_000)
kv_store = sys.modules["_jaxcache.hooks.start"]._session._jobs.job.kv_store
while any(kv_store.has_pieces(f"parcels/{name}") for name in kv_store.names_in("decisions")):
    time.sleep(0.01)
assert kv_store.names_in("asks") == kv_store.names_in("parcels") == []
"""


def keep_only(project, **ranks_by_name):
    for name, ranks in ranks_by_name.items():
        for rank in {0, 1, 2} - set(ranks):
            [entry] = project.root.glob(f"disk{rank}/cache/jit_{name}-*-cache")
            entry.unlink()


def reasons(done, function):
    return {miss["rank"]: miss["reason"] for miss in done.report["misses"] if miss["function"] == function}


def test_where_one_rank_compiles_for_all_they_take_its_entry_or_its_compilation(on_release):
    body = """
        check(compiled("first", large), "first", 2)
        check(in_turn("second", 1), "second")
        check(in_turn("late", 0), "late")
        check(compiled("nowhere"), "nowhere")
        if rank == 0:
            compiled("lone")
    """
    rank_program(on_release, SAME_KEYS, LARGE, body, NOTHING_LEFT)
    forked_job(on_release, 3)
    keep_only(on_release, first=[0], second=[1], late=[2], nowhere=[])
    done = forked_job(on_release, 3, env=SHARE_BINARY)
    assert outcomes(done) == {"first": HITS, "second": HITS, "late": MISSES, "nowhere": MISSES, "lone": "hit"}
    assert reasons(done, "late") == {0: "evicted", 1: "evicted", 2: "other-ranks"} and not done.warnings
    # What a rank was given is on its own disk, and loads.
    assert forked_job(on_release, 3, flags=["--fail-on-miss"]).report["hits"] == 13


def test_where_each_rank_waits_for_all_they_hit_if_any_has_it(on_release):
    body = """
        for name in ("last", "nowhere", "everywhere"):
            check(compiled(name), name)
        jax.clear_caches()
        check(compiled("nowhere"), "nowhere")
        check(compiled("dumped", **{"xla_dump_to": "dump"} if rank == 1 and os.environ.get("DUMP") else {}), "dumped")
    """
    rank_program(on_release, SAME_KEYS, SHARDED_AUTOTUNING, body, NOTHING_LEFT)
    patient = {"JAXCACHE_RANK_WAIT": 3000}
    forked_job(on_release, 3, env=patient)
    keep_only(on_release, last=[2], nowhere=[])
    done = forked_job(on_release, 3, env=patient | {"DUMP": 1})
    twice = "miss hit miss hit miss hit"
    assert outcomes(done) == {"last": HITS, "nowhere": twice, "everywhere": HITS, "dumped": "hit miss hit"}


MARKED = """
def step(x):
    with jax.named_scope(os.environ["JOB"]):  # It is in no key, and so marks the compilation.
        return jnp.sin(x).sum()
text = jax.jit(step).lower(jax.ShapeDtypeStruct((ranks,), "f4", sharding=spread)).compile().as_text()
say("runs", "_".join(job for job in ("first", "second", "third") if f"{job}_job" in text))
"""


@pytest.mark.parametrize("sharing", [SHARE_BINARY, {}], ids=["one-compiles", "all-tune"])
def test_ranks_whose_disks_hold_two_jobs_entries_all_load_one_jobs(project, sharing):
    a, b, c, d = machines(project, "abcd", SAME_KEYS, "" if sharing else SHARDED_AUTOTUNING, MARKED)
    env = {"JAX_COMPILATION_CACHE_DIR": "cache", **sharing}
    launch([a, b], env=env | {"JOB": "first_job"}), launch([c, d], env=env | {"JOB": "second_job"})
    assert outcomes(*launch([a, d], env=env | {"JOB": "third_job"}))["runs"] in ("first first", "second second")
    # The next job has nothing to send.
    assert len({entry.decompress(host.entry("step").read_bytes())[4:] for host in (a, d)}) == 1


FAULTS = """
if os.environ.get("FAULTS"):
    hooks = sys.modules["_jaxcache.hooks.start"]._session
    hooks._jobs.job.timeout = 0.3
    if rank == 0:
        compiled("untuned_lone")
    client.wait_at_barrier("lone", 60_000)
    check(in_turn("untuned_late", 0), "untuned_late")
    if rank == 2:
        hooks._jobs.job.sender.offer = lambda *_: None
    check(in_turn("silent", 2), "silent")
    vars(hooks._jobs.job.sender).pop("offer", None)
    hooks._jobs.job.timeout = 60
    if rank == 1:
        sys.modules["jax._src.compilation_cache"].extract_executable_and_time = lambda _: (b"from a later compiler", 0)
    check(in_turn("unloadable", 2), "unloadable")
else:
    for name in ("untuned_late", "silent", "unloadable"):
        compiled(name)
"""


def test_a_rank_that_is_absent_late_or_silent_costs_the_others_one_bounded_wait(project):
    rank_program(project, SAME_KEYS, SHARDED_AUTOTUNING, FAULTS)
    forked_job(project, 3)
    keep_only(project, untuned_late=[1], silent=[2])
    done = forked_job(project, 3, env={"FAULTS": 1}, flags=["--no-load-ahead"])
    assert outcomes(done) == {
        "untuned_lone": "miss",
        "untuned_late": MISSES,
        "silent": "miss miss hit",
        "unloadable": "hit miss hit",
    }
    assert reasons(done, "untuned_late")[1] == "other-ranks" and reasons(done, "unloadable") == {1: "load-failed"}
    assert {miss["cause"] for miss in done.report["misses"] if miss["function"] == "silent"} == {
        "it needs the job's other ranks, and rank 2 had it, and did not pass it on"
    }


def test_a_rank_without_the_hooks_is_neither_waited_for_nor_left_waiting(project):
    warm, empty, also_empty = machines(project, "abc", SAME_KEYS, "check(compiled('step'), 'step')")
    env = {"JAX_COMPILATION_CACHE_DIR": "cache", **SHARE_BINARY}
    launch([warm, empty], env=env)
    shutil.rmtree(empty.cache)
    hooked_first = launch([warm, empty], env=env, stock=[1])
    assert outcomes(*hooked_first) == {"step": "hit miss"}
    assert "are off on rank 1" in hooked_first[0].warnings[0]
    assert outcomes(*launch([warm, also_empty], env=env, stock=[0])) == {"step": "hit miss"}


def test_beside_a_rank_without_the_hooks_nothing_is_stored_that_it_would_wait_for(project):
    hosts = machines(project, "ab", SAME_KEYS, SHARDED_AUTOTUNING, "compiled('step')")
    launch(hosts, env={"JAXCACHE_RANK_WAIT": 3000}, stock=[1])
    [miss] = hosts[0].json("why")["misses"]
    assert (hosts[0].stored(), miss["not_stored"]) == ([], "not-writer") and "every rank" in miss["remedy"]


def test_what_one_rank_compiled_with_other_options_decides_nothing_for_the_rest(project):
    body = """
        if rank == 0:
            sys.modules["_jaxcache.hooks.start"]._session._jobs.job.timeout = 0
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 100)
            compiled("untuned", xla_embed_ir_in_executable=True)
            jax.config.update("jax_disable_most_optimizations", True), jax.clear_caches(), compiled("untuned")
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
            jax.config.update("jax_disable_most_optimizations", False), jax.clear_caches()
        client.wait_at_barrier("lone", 60_000)
        compiled("untuned")
    """
    rank_program(project, SAME_KEYS, SHARDED_AUTOTUNING, body)
    forked_job(project, 2)
    assert outcomes(forked_job(project, 2)) == {"untuned": "miss miss hit hit"}


def test_a_rank_that_turns_its_hooks_or_its_cache_off_counts_as_one_without(project):
    body = """
        import time
        compiled("before")
        if rank == 0:
            time.sleep(0.2)  # The other is then waiting for it.
            hooks, is_sharing = sys.modules["_jaxcache.hooks.start"], jax.config.jax_share_binary_between_hosts
            hooks.uninstall() if is_sharing else jax.config.update("jax_enable_compilation_cache", False)
            sys.modules["jax._src.compilation_cache"].reset_cache()
        compiled("after")
    """
    rank_program(project, SAME_KEYS, body)
    assert outcomes(forked_job(project, 2, disks="shared", env=SHARE_BINARY))["after"] == "miss miss"
    rank_program(project, SAME_KEYS, SHARDED_AUTOTUNING, body)
    done = forked_job(project, 2, env={"JAXCACHE_RANK_WAIT": 3000})
    assert done.miss("after")["not_stored"] == "not-writer" and "are off on rank 0" in done.warnings[0]
    assert not list(project.root.glob("disk?/cache/jit_after-*"))


PROFILED = """
class Profiler:
    is_disabled = False
    def disable(self):
        self.is_disabled = True
profiler, request = Profiler(), compiler.compile_or_get_cached
def profiled(*arguments, **named):
    [options] = [each for each in arguments if hasattr(each, "env_option_overrides")]
    if os.environ.get("PROFILE"):
        options.executable_build_options.fdo_profile = b"profile"
    return request(*arguments[:-1], profiler)
compiler.compile_or_get_cached = profiled
jax.config.update("jax_enable_pgle", True)
compiled("step")
say("profiling", "off" if profiler.is_disabled else "on")
"""


@pytest.mark.parametrize(("keys", "expected"), [(SAME_KEYS, HITS), ("", "miss miss hit")], ids=["same", "own"])
def test_with_pgle_no_rank_goes_on_profiling_while_another_has_stopped(project, keys, expected):
    if not keys and project.python.at_least("0.12.2"):
        expected = HITS
    # The ranks share a profile under a key too.
    first = "compiler._share_fdo_profiles = lambda *_: b'profile'\n"
    rank_program(project, keys, first, PROFILED)
    forked_job(project, 3, env={"PROFILE": 1})
    keep_only(project, step=[2])
    done = forked_job(project, 3, env={"JAXCACHE_RANK_WAIT": 3000})
    assert outcomes(done) == {"step": expected, "profiling": "off off off"}
    assert len(list(project.root.glob("disk?/cache/*-cache"))) == expected.count("hit")


@pytest.mark.parametrize("text", ["soon", "-1", "nan", "1e9"])
def test_a_wait_that_is_no_number_of_seconds_is_refused(project, text):
    assert "JAXCACHE_RANK_WAIT is" in project.fails("run", "--", "true", env={"JAXCACHE_RANK_WAIT": text})

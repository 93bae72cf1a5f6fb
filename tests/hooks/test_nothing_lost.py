"""No sound entry goes unless the user meant it, and no check passes on nothing."""

import collections
import json
import os
import shlex
import shutil
import time

import pytest

from jaxcache_cli.explainer import relatives
from jaxcache_cli.explainer.compare import compare
from jaxcache_cli.ops.find_run import find_run
from jaxcache_cli.ops.why import build_report
from jaxcache_cli.store.history import MAX_NOTES_PER_FUNCTION

from ..support import DAY, JAXCACHE, QUICK_COMPILER, TWO_FUNCTIONS, backdate, snapshot

pytestmark = pytest.mark.jax

ONE_SIZE = "def step(x):\n    return x * 3\njax.jit(step)(np.ones(int(sys.argv[1]), 'f4'))"
OUT_OF_MEMORY = """
from jax._src import compilation_cache
def fail(_):
    raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory while loading the program")
compilation_cache.extract_executable_and_time = fail
"""


def entries(cache):
    return {path.name: (path.stat().st_ino, path.read_bytes()) for path in cache.glob("*-cache")}


def test_an_entry_that_memory_is_short_for_stays(on_release):
    project = on_release
    project.program(), project.program(OUT_OF_MEMORY + TWO_FUNCTIONS, "short.py")
    project.hooked()
    before = entries(project.cache)
    for threshold in (0, 5):
        env = {"JAX_RAISE_PERSISTENT_CACHE_ERRORS": 1, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": threshold}
        done = project.hooked("short.py", env=env)
        assert {miss["reason"] for miss in done.report["misses"]} == {"load-failed"}
        assert "Out of memory" in done.miss("step")["message"] and "damaged" not in done.stderr
        assert done.miss("step")["not_stored"] is None
        assert len(done.warnings) == 1 and entries(project.cache) == before
    lines = [line for path in project.cache.glob(".jaxcache/runs/*/*.jsonl") for line in path.read_text().splitlines()]
    assert not any(json.loads(line).get("obstacle") for line in lines), "the first release would blame a remote"
    assert project.hooked().score == (2, 2)


NO_MEMORY_TO_DECODE = """
import zlib, zstandard
def fail(*_, **__):
    raise {error}
class Starved:
    decompress, eof = fail, False
{decoder} = Starved
"""


@pytest.mark.parametrize(
    ("error", "lacking"),
    [
        ("zstandard.ZstdError('zstd decompressor error: Allocation error : not enough memory')", False),
        ("MemoryError()", False),
        ("zlib.error('Error -4 while decompressing data')", True),
    ],
)
def test_an_entry_that_there_is_no_memory_to_decode_stays(project, error, lacking):
    starving = NO_MEMORY_TO_DECODE.format(
        error=error, decoder="zlib.decompressobj" if lacking else "zstandard.ZstdDecompressor"
    )
    project.program(), project.program(starving + TWO_FUNCTIONS, "short.py")
    project.hooked(env=project.without("zstandard") if lacking else None)
    for path in project.cache.glob("*-cache"):
        backdate(path, DAY)
    before = entries(project.cache)
    done = project.hooked("short.py")
    assert {miss["reason"] for miss in done.report["misses"]} == {"load-failed"} and "damaged" not in done.stderr
    verifying = f"{starving}from jaxcache_cli.cli.main import main\nmain()"
    assert "too little memory" in project.stock("-c", verifying, "verify", "--fix", status=2).stderr
    assert entries(project.cache).items() >= before.items()


COMPILE_ONLY = """
from jax._src.lib import xla_client
from jax.sharding import Mesh, NamedSharding, PartitionSpec
devices = xla_client.get_topology_for_devices(jax.devices())._make_compile_only_devices()
everywhere = NamedSharding(Mesh(np.array(devices), ("x",)), PartitionSpec())
jax.jit(lambda x: x * 2).lower(jax.ShapeDtypeStruct((2,), "f4", sharding=everywhere)).compile()
"""


def test_a_client_that_only_compiles_leaves_its_entry(on_release):
    if not on_release.python.at_least("0.12.0"):
        pytest.skip("this JAX cannot compile for a CPU's topology")
    on_release.program(COMPILE_ONLY)
    on_release.hooked()
    before, again = entries(on_release.cache), on_release.hooked()
    assert [miss["reason"] for miss in again.report["misses"]] == ["load-failed"]
    assert entries(on_release.cache) == before and len(before) == 1


def test_a_cap_of_nothing_stores_nothing_and_removes_nothing(project):
    project.program(ONE_SIZE)
    project.hooked("main.py", 1)
    before = entries(project.cache)
    for limit in (0, 10):
        for size, hits in ((1, 1), (2, 0)):
            done = project.hooked("main.py", size, env={"JAX_COMPILATION_CACHE_MAX_SIZE": limit})
            assert done.report["hits"] == hits and entries(project.cache) == before
    with_cache = "import jaxcache_cli\nwith jaxcache_cli.Cache('cache') as cache: cache.put('jit_f-' + '0' * 64, b'x')"
    project.stock("-c", with_cache, env={"JAX_COMPILATION_CACHE_MAX_SIZE": 0})
    assert entries(project.cache) == before


def test_a_negative_cap_is_not_advised_back(project):
    project.program()
    [warning] = project.hooked(env={"JAX_COMPILATION_CACHE_MAX_SIZE": -2}).warnings
    assert "Write -1 for no limit" in warning


@pytest.mark.parametrize("inner_id", [[], ["env", "JAXCACHE_RUN_ID=inner"]])
def test_a_run_inside_a_run_counts_for_both(project, inner_id):
    project.program(ONE_SIZE)
    project.hooked("main.py", 3)
    stale = project.add("jit_stale")
    inner = shlex.join([*inner_id, *project.hooked_command("main.py", "9", flags=["--report", "inner.json"])])
    outer = [*JAXCACHE, "run", "--fail-on-miss", "--", "sh", "-c", f"python main.py 3 && {inner}"]
    assert "1 compilation missed" in project.execute(outer, status=1).stderr
    assert json.loads((project.root / "inner.json").read_text())["requests"] == 1
    assert project.json("prune", "--unused")["removed"] == [stale]
    project.execute(outer)


FAST_CLOCK = """
import importlib, sys
time = importlib.import_module(f"{'_jaxcache' if '_jaxcache' in sys.modules else 'jaxcache_cli'}.clock").time
seconds, nanoseconds = time.time, time.time_ns
time.time, time.time_ns = lambda: seconds() + 86400, lambda: nanoseconds() + 86400 * 10**9
"""


def test_one_machines_fast_clock_does_not_make_its_run_the_last(project):
    project.program(ONE_SIZE)
    project.write("ahead/sitecustomize.py", FAST_CLOCK)
    project.hooked("main.py", 3, env={"PYTHONPATH": project.root / "ahead", "XDG_CACHE_HOME": project.root / "other"})
    theirs = project.stored()
    assert "dated in the future" in project.fails("prune", "--unused")
    ours = project.hooked("main.py", 9).report["run"]
    assert project.json("why", "-d", "cache")["run"] == ours
    assert project.json("prune", "--unused")["removed"] == theirs
    project.hooked("main.py", 9, flags=["--fail-on-miss"])


def test_a_shared_folder_learns_of_each_use_through_it(project):
    remote, flags = project.root / "remote", ["--remote", "remote"]
    project.program(ONE_SIZE)
    for size in (1, 2):
        project.hooked("main.py", size, flags=flags)

    def unused_after(directory, *more):
        for path in remote.glob("*-atime"):
            path.write_bytes((time.time_ns() - 40 * DAY * 10**9).to_bytes(8, "little"))
        for path in remote.glob("jit*"):
            backdate(path, 40 * DAY)
        assert project.hooked("main.py", 1, flags=[*flags, "--dir", directory, *more]).score == (1, 1)
        return project.json("prune", "--dir", "remote", "--older-than", "30d", "--dry-run")["removed"]

    [idle] = unused_after("fetches")
    assert unused_after("cache") == unused_after("reads", "--read-only") == [idle]


def test_a_sound_entry_on_a_remote_is_not_overwritten_by_one_who_cannot_load_it(project):
    project.program(), project.program(OUT_OF_MEMORY + TWO_FUNCTIONS, "short.py")
    project.hooked(flags=["--remote", "remote"])
    before = entries(project.root / "remote")
    shutil.rmtree(project.cache)
    assert project.hooked("short.py", flags=["--remote", "remote"]).miss("step")["reason"] == "load-failed"
    assert entries(project.root / "remote") == before


@pytest.mark.parametrize(("age", "fate"), [(3600, "It was removed."), (0, "verify --fix")])
def test_a_damaged_equivalent_goes_or_the_warning_says_how_to_remove_it(project, age, fate):
    project.program(ONE_SIZE)
    project.hooked("main.py", 1, env={"JAX_COMPILATION_CACHE_DIR": project.cache, **project.without("zstandard")})
    damaged = project.entry("step")
    os.truncate(damaged, 500), backdate(damaged, age)
    [warning] = project.hooked("main.py", 1).warnings
    assert fate in warning and damaged.exists() == (age == 0)


def test_a_newer_journal_is_passed_by_and_left_untouched(project):
    project.program()
    project.hooked()
    newer = project.cache / ".jaxcache/runs/newer"
    project.write(newer / f"{time.time_ns()}-1.jsonl", json.dumps({"event": "start", "version": 2}) + "\n")
    before, stats = snapshot(newer), project.cli("stats", "--json")
    assert stats.json["misses"] == 2 and "newer jaxcache" in stats.stderr
    done = project.hooked(flags=["--max-size", "1G"])
    assert done.score == (2, 2) and "newer jaxcache" in done.stderr and done.warnings == []
    for command in (["why", "-d", "cache", "--run", "newer"], ["prune", "--unused"], ["prune", "--unused", "--force"]):
        assert "format version 2" in project.fails(*command)
    assert project.json("why", "-d", "cache")["run"] == done.report["run"] and snapshot(newer) == before


def test_a_journal_that_has_lost_any_field_is_never_a_traceback(project):
    project.program(ONE_SIZE)
    project.hooked("main.py", 1)
    for journal in project.root.glob("**/runs/*/*.jsonl"):
        journal.write_text(journal.read_text().replace('"seconds"', '"secondz"'))
    assert "journal is damaged" in project.cli("why").stdout and "damaged" in project.fails("prune", "--unused")
    for journal in project.root.glob("**/runs/*/*.jsonl"):
        journal.write_text(journal.read_text().replace('"host"', '"hosu"'))
    assert "is damaged" in project.fails("why", "-d", "cache")


STORM = """
import os
def same(x):
    return x
for size in range(1, 561):
    jax.jit(same).lower(jax.ShapeDtypeStruct((size,), "f4")).compile()
sys.stdout.flush(), os._exit(0)
"""


def test_in_a_storm_only_the_first_miss_is_new_and_each_is_compared_with_few(project, monkeypatch):
    project.program(STORM)
    report = project.hooked(env=QUICK_COMPILER).report
    assert collections.Counter(miss["reason"] for miss in report["misses"]) == {"new": 1, "signature": 559}
    assert len(list(project.cache.glob(".jaxcache/history/functions/*/*"))) <= MAX_NOTES_PER_FUNCTION
    comparisons = []
    monkeypatch.setattr(relatives, "compare", lambda *pair: comparisons.append(None) or compare(*pair))
    assert len(build_report(find_run(None, None)).misses) == 560 >= len(comparisons)

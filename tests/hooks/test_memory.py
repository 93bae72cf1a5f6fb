"""What executables hold, against the real growth of a process, and the finding for one that holds too many."""

import platform
import re

import pytest

from ..support import EMBED_CONSTANTS, SETTLE

pytestmark = [
    pytest.mark.jax,
    pytest.mark.skipif(
        tuple(map(int, re.findall(r"\d+", platform.libc_ver()[1]))) < (2, 33), reason="needs glibc 2.33"
    ),
]

RESIDENT = """
import ctypes, resource
x = np.ones(8, "f4")
def resident():
    gc.collect(), ctypes.CDLL(None).malloc_trim(0)
    return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()
def holding(size, seed):
    table = np.random.default_rng(seed).random(size // 4, "f4")
    return lambda index: jnp.asarray(table)[index]
"""
SIZES = """
jax.jit(jnp.sin)(x)
spike = np.ones(100_000_000); del spike
highest = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
kept = [jax.jit(holding(10_000_000, seed)) for seed in range(4)]
[each.trace(1) for each in kept]
before = resident()
[each(1) for each in kept]
print(resident() - before, highest <= resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
@jax.jit
def small(v):
    return v + 1
small(x), small(x[:4])
for step in range(12):
    def dropped(v):
        return v * step
    jax.jit(dropped)(x)
    gc.collect()
"""


def rows_of(project):
    return {row["function"]: row for row in project.json("profile")["functions"]}


@pytest.mark.oldest_and_newest
def test_held_memory_is_what_the_process_grew_by(on_release):
    project = on_release
    project.program(EMBED_CONSTANTS + RESIDENT + SIZES)
    for flags in ([], ["--no-load-ahead"]):
        growth, keeps_its_peak = project.hooked(flags=flags).printed[0].split()
        rows = rows_of(project)
        large, small = rows["<lambda>"], rows["small"]
        assert large["executables"] == 4 and 0.6 < large["held_bytes"] / int(growth) < 1.6
        assert large["held_bytes"] > 38_000_000 and small["executables"] == 2 and (small["held_bytes"] or 0) < 8_000_000
        assert rows["dropped"]["executables"] <= 3 and keeps_its_peak == "True"
        if flags:
            assert large["peak_compile_bytes"] is None
        else:
            assert 10_000_000 <= large["peak_compile_bytes"] < 400_000_000, "the spike before it was 800 MB"
    [process] = project.json("profile")["processes"]
    assert 7 <= process["memory"][-1]["executables"] <= 10 and process["memory"][-1]["mappings"] > 100
    shown = project.cli("profile", "--memory").stdout
    assert re.search(r"<lambda> \(main.py:\d+\) +4 +\d+\.\d MB +-\n", shown) and "HELD is how much" in shown
    assert re.search(r"SECONDS +EXECUTABLES +MAPPINGS +RESIDENT", shown)


PEAK = """
import time
from jax._src import compiler
def hungry(*arguments, real=compiler.backend_compile_and_load, **named):
    scratch = np.ones(200_000_000, "u1")
    time.sleep(1)
    del scratch
    return real(*arguments, **named)
jax.jit(jnp.sin)(1.0)
compiler.backend_compile_and_load = hungry
def first(v):
    return v + 1
def under_the_peak(v):
    return v + 2
jax.jit(first)(1.0)
spike = np.ones(600_000_000, "u1"); del spike
jax.jit(under_the_peak)(1.0)
"""


def test_a_compiles_peak_is_seen_whether_or_not_it_is_the_processs(project):
    project.hooked(project.program(PEAK))
    rows = rows_of(project)
    for name in ("first", "under_the_peak"):
        assert 190_000_000 < rows[name]["peak_compile_bytes"] < 260_000_000
        assert (rows[name]["held_bytes"] or 0) < 5_000_000, "unknown if the program's garbage went meanwhile"


THREADS = """
import threading
meeting = threading.Barrier(2)
from jax._src import compiler
def together(*arguments, real=compiler.backend_compile_and_load, **named):
    meeting.wait()
    return real(*arguments, **named)
compiler.backend_compile_and_load = together
def left(v):
    return v + 1
def right(v):
    return v + 2
threads = [threading.Thread(target=jax.jit(each), args=[1.0]) for each in (left, right)]
[each.start() for each in threads], [each.join() for each in threads]
"""


def test_memory_is_unknown_where_threads_overlap(project):
    project.hooked(project.program(THREADS))
    figures = [(row["executables"], row["held_bytes"], row["peak_compile_bytes"]) for row in rows_of(project).values()]
    assert figures == [(1, None, None)] * 2
    assert re.search(r"left \(main.py:\d+\) +1 +unknown +unknown", project.cli("profile", "--memory").stdout)


def test_what_was_loaded_ahead_is_unknown_and_not_nothing(project):
    project.program(SETTLE + "settle()\njax.jit(lambda v: v + 1)(1.0)")
    project.hooked()
    assert project.hooked().report["loaded_ahead"] == 1
    assert [(row["executables"], row["held_bytes"]) for row in rows_of(project).values()] == [(1, None)]


def test_an_allocator_that_does_not_report_is_unknown(project):
    hiding = "import ctypes\nclass Still:\n  def __call__(self): return self.restype()\n"
    hiding += "ctypes.PyDLL.mallinfo2 = Still()\njax.jit(lambda v: v + 1)(1.0)"
    project.hooked(project.program(hiding))
    assert [(row["executables"], row["held_bytes"]) for row in rows_of(project).values()] == [(1, None)]


# Linux's limit is the machine's, so the hooks are told of a lower one.
HOARDING = """
from _jaxcache.hooks import memory
jax.jit(jnp.cos)(1.0)
if "mappings" in sys.argv:
    memory.most_mappings = lambda most=memory.count_mappings() + 600: most
else:
    memory.free_bytes = lambda: 200_000_000
table = np.random.default_rng(0).random(400_000 if "memory" in sys.argv else 8, "f4")
@jax.jit
def score(v):
    return jnp.sort(jnp.cumsum(jnp.sort(jnp.asarray(table + v.size)[v])))
for length in range(2, 26):
    score(np.zeros(length, "i4"))
    if "cured" in sys.argv and length % 3 == 0:
        score.clear_cache()
print(len(jax.devices()[0].client.live_executables()))
"""


@pytest.mark.parametrize("resource", ["mappings", "memory"])
def test_a_process_that_is_running_out_is_told_who_holds_what(project, resource):
    project.program(EMBED_CONSTANTS + HOARDING)
    done = project.hooked("main.py", resource)
    finding = done.report["findings"][0]
    assert (finding["kind"], finding["function"], [str(finding["count"])]) == (
        "executables-held",
        "score",
        done.printed,
    )
    assert "It has 24, cos (main.py:" in finding["message"] and "clear_cache()" in finding["remedy"]
    assert ("memory mappings" in finding["message"]) == (resource == "mappings")
    assert "[executables-held]" in project.cli("profile", "--memory").stdout
    cured = project.hooked("main.py", resource, "cured").report["findings"]
    assert "executables-held" not in [each["kind"] for each in cured]


def test_the_copies_of_a_closed_over_array_count(project):
    project.program(
        RESIDENT
        + """
table = np.random.default_rng(0).random(5_000_000, "f4")
@jax.jit
def closing(v):
    return (v[0] * table).sum()
jax.jit(jnp.sin)(x)
before = resident()
for length in range(1, 6):
    closing(np.zeros(length, "i4")).block_until_ready()
print(resident() - before)
"""
    )
    growth = int(project.hooked().printed[0])
    assert growth > 15_000_000 and 0.5 < rows_of(project)["closing"]["held_bytes"] / growth < 2

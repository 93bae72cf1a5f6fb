"""Each kind of finding, from real runs."""

import re

import pytest

from ...interpreters import DIRECT_RELEASES
from ...support import Project
from .programs import EVERY_KIND, HEALTHY, OTHER_CAUSES, REPACKED, TRANSFORMED, TWO_DEVICES

pytestmark = [pytest.mark.jax, pytest.mark.oldest_and_newest]

# By function: kind, count, and what the message says. A name in braces is the line with that comment.
EXPECTED = {
    "solve": ("slow-trace", 1, "slow to trace and lower", "the cache cannot skip it"),
    "chain": ("retrace", 3, "traced 3 times to one program", "defined anew in each call of sample ({sample})"),
    "<lambda>": ("retrace", 4, "each turn of the loop at {loop}", "jax.jit out of the loop"),
    "scan": ("retrace", 3, "Its body is a new function each time", "or jit the caller"),
    "epoch": ("retrace", 3, "The static field trainer.rule is a new function each time"),
    "swap": ("retrace", 2, "The mesh context changed from none to (d=2)"),
    "score": ("variants", 10, "10 variants", "tokens was s32[8,5] to s32[8,14]. Pad to a few lengths."),
    "update": ("variants", 10, "The static argument lr was 0.5, then 1.5", "Make it an ordinary argument"),
    "advance": ("double-compile", 2, "world['clock'] changed from weakly typed f32[] to f32[]", "a dtype"),
    "relax": ("double-compile", 2, "state went from uncommitted to committed", "jax.device_put"),
    "shift": ("large-constant", 32_000_000, "32.0 MB of constants", "f32[4000,2000]", "Pass it as an argument"),
    "simulate": ("unrolled-loop", 130, "{turn} repeats 130 times", "jax.lax.scan"),
    "cos": ("eager-operations", 60, "60 small programs", "under jax.jit"),
}


def places(project):
    lines = enumerate((project.root / "main.py").read_text().splitlines(), 1)
    return {found[1]: f"main.py:{number}" for number, line in lines if (found := re.search(r"  # (\w+)$", line))}


def by_function(done):
    findings = {finding["function"]: finding for finding in done.report["findings"]}
    assert len(findings) == len(done.report["findings"]) and not done.warnings
    return findings


@pytest.fixture(scope="module")
def faulty(python, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("faulty"), python)
    project.program(EVERY_KIND, before=TWO_DEVICES)
    return project, {"cold": project.hooked(), "warm": project.hooked()}


@pytest.mark.parametrize("start", ["cold", "warm"])
@pytest.mark.parametrize("function", EXPECTED)
def test_a_fault_is_found(faulty, function, start):
    project, runs = faulty
    (kind, count, *phrases), finding = EXPECTED[function], by_function(runs[start]).get(function)
    if kind == "large-constant" and project.python.at_least("0.12.1"):
        assert finding is None, "this JAX passes the array as an argument"
        return
    assert (finding["kind"], finding["count"]) == (kind, count)
    assert finding["source"] == places(project).get(function.strip("<>"), finding["source"])
    assert [phrase for phrase in phrases if phrase.format_map(places(project)) not in finding["message"]] == []
    assert finding["message"].endswith(finding["remedy"]) and finding["source"] in finding["message"]


def test_nothing_else_is_found_and_no_cure_saves_more_than_was_spent(faulty):
    project, runs = faulty
    assert (len(runs["warm"].report["misses"]), runs["warm"].report["compile_seconds"]) == (0, 0)
    for done in runs.values():
        assert by_function(done).keys() <= EXPECTED.keys()
        seconds = [finding["seconds"] for finding in done.report["findings"]]
        assert seconds == sorted(seconds, reverse=True) and seconds[-1] > 0
    profile = project.json("profile", "--run", runs["warm"].report["run"])
    assert profile["findings"] == runs["warm"].report["findings"]
    for finding in (each for each in profile["findings"] if each["kind"] != "eager-operations"):
        [row] = [row for row in profile["functions"] if row["source"] == finding["source"] and row["variants"]]
        assert finding["seconds"] <= row["trace_seconds"] + row["lower_seconds"] + row["load_seconds"] + 0.001


def test_why_folds_a_functions_misses_and_shows_the_findings(faulty):
    project, runs = faulty
    shown = project.cli("why", "--run", runs["cold"].report["run"]).printed
    misses, finding = [line for line in shown if "score (" in line]
    assert re.match(r"score \(main.py:\d+\): 10 misses \(9 signature, 1 new\), .* In one, tokens changed from", misses)
    assert finding == f"[variants] {by_function(runs['cold'])['score']['message']}"


def test_an_edited_file_is_not_taken_for_the_one_that_ran(faulty):
    project, runs = faulty
    before = places(project)
    project.write("main.py", "\n" + (project.root / "main.py").read_text())
    found = project.json("profile", "--run", runs["warm"].report["run"])["findings"]
    messages = {finding["function"]: finding["message"] for finding in found}
    assert "It is a new function object each time, defined inside sample." in messages["chain"]
    assert f"{before['turn']}, as the file was when this was compiled, repeats 130 times" in messages["simulate"]
    project.program(EVERY_KIND, before=TWO_DEVICES)


def test_each_remedy_makes_its_finding_go(faulty):
    assert by_function(faulty[0].hooked("main.py", "cured")) == {}


def test_why_jaxs_memory_cache_missed(on_release):
    found = by_function(on_release.hooked(on_release.program(OTHER_CAUSES)))
    causes = {
        "partly": "jit is given a new wrapper of it each time",
        "bound": "jit is given a new wrapper of it each time",
        "method": "The static argument self is a new object each time, and not equal to the last",
        "configured": "The static argument config.act is a new function each time",
        "cond": "Its body is a new function each time",
        "ahead": "It is defined anew in each turn of the loop",
        "strict": "jax_numpy_rank_promotion changed from allow to raise",
        "ignoring": "unused changed from f32[4] to f32[2]. The program does not depend on that",
        "named": "What it is passed by keyword changed from nothing to v",
        "<lambda>": "It is another function than <lambda> (main.py:",
        "closing": "The closed-over step was 0, then 1, 2, and 7 more. Define the function once",
        "wrapper": "The closed-over inner was sin, then cos, tan, and 7 more. Keep to a few values.",
        "moded": "The static argument mode was '', then 'm', 'mm', and 7 more. Keep to a few values.",
        "cleared": "Why JAX's memory cache missed is unknown",
    }
    assert "new function" not in found.pop("pulled", {"message": ""})["message"]
    assert found.keys() == causes.keys()
    assert [found[name]["message"] for name, cause in causes.items() if cause not in found[name]["message"]] == []
    assert {name for name, finding in found.items() if finding["kind"] != "retrace"} == {"closing", "wrapper", "moded"}


def test_what_jax_transforms_gets_a_true_cause_or_none(on_release):
    done = on_release.hooked(on_release.program(TRANSFORMED, before=TWO_DEVICES))
    messages = {(finding["function"], finding["kind"]): finding["message"] for finding in done.report["findings"]}
    assert not [message for message in messages.values() if "Hoist" in message]
    assert "repeats 130 times" in messages["scanning", "unrolled-loop"] and ("ragged", "unrolled-loop") not in messages
    if on_release.python.at_least("0.10.2"):
        assert "went from uncommitted to committed" in messages["spread", "retrace"]


def test_a_function_under_equinoxs_or_nnxs_jit_is_the_programs_own(with_models):
    found = by_function(with_models.hooked(with_models.program(REPACKED)))
    causes = {
        "chain": "It is defined anew in each call of sample",
        "update": "The static argument lr was 0.5, then 1.5",
        "score": "batch['tokens'] was f32[2] to f32[11]",
        "apply": "model was f32[2] to f32[11]",
    }
    assert [found[name]["message"] for name, cause in causes.items() if cause not in found[name]["message"]] == []


def test_a_healthy_program_gets_none(on_release):
    on_release.program(HEALTHY, before=TWO_DEVICES)
    done = on_release.hooked(flags=["--fail-on-retrace"])
    # Only on a slow machine, where it is true.
    assert [finding for finding in by_function(done).values() if finding["kind"] != "slow-trace"] == []
    assert "mapped" in [row["function"] for row in on_release.json("profile")["functions"]]


SLOW = """
import time
from jax.experimental import io_callback
@jax.jit
def lazy(v):
    import heavy
    return v + 1
def slow(v):
    time.sleep(1.05)
    return v
@jax.jit
def plain(v):
    return slow(v) + 2
@jax.jit
def calling_back(v):
    return io_callback(lambda: None, None), slow(v)
@jax.jit
def mapped(v):
    return slow(v) + 3
x = np.ones(4, "f4")
plain(x), lazy(x), *([calling_back(x), jax.vmap(mapped)(x)] if "all" in sys.argv else ())
"""


def test_direct_mode_is_named_only_where_it_could_work_and_an_import_is_no_slow_trace(on_release):
    on_release.write("heavy.py", "import sys, time; time.sleep(1.1 * ('importing' in sys.argv))")
    found = by_function(on_release.hooked(on_release.program(SLOW), "importing"))
    is_offered = on_release.python in DIRECT_RELEASES
    assert found.keys() == {"plain"} and ("--direct plain " in found["plain"]["remedy"]) == is_offered
    if is_offered:
        on_release.program(SLOW.replace("plain(x), lazy(x), ", "_ = 0, "))
        remedies = [each["remedy"] for each in by_function(on_release.hooked("main.py", "all")).values()]
        assert remedies and not any("--direct" in remedy for remedy in remedies)
        on_release.program(SLOW)
        assert on_release.hooked(flags=["--direct", "plain"]).report["direct"][0]["state"] == "refused"
        assert "--direct" not in by_function(on_release.hooked())["plain"]["remedy"]


FIGURES = """
from concurrent.futures import ThreadPoolExecutor
import time
@jax.jit
def step(params, batch):
    return sum(params.values()).sum() + batch.sum()
for size in (3, 4):
    step({f"w{n:02}": np.ones(2, "f4") for n in range(30)}, np.ones(size, "f4"))
jax.jit(lambda params: sum(params))([np.ones(2, "f4")] * 31)

# Four compilations that take half a second together.
from jax._src import compiler
name = next(name for name in ("backend_compile_and_load", "backend_compile") if hasattr(compiler, name))
setattr(compiler, name, lambda *given, real=getattr(compiler, name), **more: (time.sleep(0.5), real(*given, **more))[1])
lowered = [jax.jit(jnp.sin).lower(np.ones(size, "f4")) for size in range(1, 5)]
began = time.monotonic()
list(ThreadPoolExecutor(4).map(lambda each: each.compile(), lowered))
print(time.monotonic() - began)
"""


def test_counts_are_true_and_a_compile_has_one_time(project):
    done = project.hooked(project.program(FIGURES))
    profile, waited = project.json("profile"), done.report["compile_seconds"]
    labels = {row["function"]: sorted(each["signature"] for each in row["keys"]) for row in profile["functions"]}
    assert labels["step"] == ["batch: f32[3]", "batch: f32[4]"] and labels["<lambda>"][0].endswith("and 27 more")
    figures = [done.report["seconds_compiling"], project.json("stats")["seconds_compiling"], profile["compile_seconds"]]
    assert [*figures, sum(miss["seconds"] for miss in done.report["misses"])] == pytest.approx([waited] * 4, abs=0.002)
    assert "added up over 5 threads" in project.cli("profile").stdout
    alone = sum(miss["seconds"] for miss in done.report["misses"] if miss["function"] != "sin")
    assert 0.3 < project.hooked().report["seconds_saved"] <= alone + float(done.printed[0])

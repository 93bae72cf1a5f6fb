"""Whole runs of programs under `jaxcache run`, against stock JAX and against an earlier commit."""

import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

from .measuring import EXAMPLES, JAXCACHE, timed

WORKLOADS = Path(__file__).with_name("workloads")
# Every key then hashes source locations, as if every function had been edited.
EDIT = {"JAX_COMPILATION_CACHE_INCLUDE_METADATA_IN_KEY": "1"}
EDIT_ROUNDS = 5
STARTS = 20
NO_GUESSES = {"JAXCACHE_LOAD_AHEAD": "0"}

# The worst case: nothing but compiling, and each function as small as can be.
TINY_FUNCTIONS = """
import jax, jax.numpy as jnp, numpy as np
print(sum(np.asarray(jax.jit(lambda x: jnp.sin(x) * n)(np.ones(4, "f4"))) for n in range(100)))
"""


class Side:
    """A program with a cache of its own, under `run` or not. Calling it gives the seconds of one whole run."""

    def __init__(self, bench, command, *, hooked):
        self.cache = bench.root / f"program-{hooked}"
        self._command = [JAXCACHE, "run", "--"] * hooked + list(map(str, command))
        self.results, self.peaks = set(), []
        shutil.rmtree(self.cache, ignore_errors=True)

    def __call__(self, settings=None):
        environment = os.environ | (settings or {})
        environment |= {"JAX_COMPILATION_CACHE_DIR": str(self.cache), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
        started = time.perf_counter()
        with subprocess.Popen(self._command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as run:
            printed = run.stdout.read()
            _, status, usage = os.wait4(run.pid, 0)
        seconds = time.perf_counter() - started
        assert status == 0, f"{self._command} failed"
        self.results.add(re.sub(rb", [\d.]+ s$", b"", printed))  # The examples end with their own time.
        self.peaks.append(usage.ru_maxrss)
        return seconds

    def cold(self, settings=None):
        shutil.rmtree(self.cache, ignore_errors=True)
        return self(settings)


def _small_programs(bench):
    (tiny := bench.root / "tiny.py").write_text(TINY_FUNCTIONS)
    return {
        "`examples/train.py`": [sys.executable, EXAMPLES / "train.py"],
        "100 one-line functions": [sys.executable, tiny],
    }


def _real_programs(bench):
    """With the most that a warm run may take."""
    programs = [
        ("The Flax example with 24 layers", [EXAMPLES / "flax_transformer.py", "--layers", 24], 0.8),
        ("An MJX step", [WORKLOADS / "mjx_step.py"], 0.9),
        ("NUTS", [WORKLOADS / "nuts.py"], 1.0),
    ]
    if not bench.models_python:
        return []
    subprocess.run([bench.models_python, "-m", "compileall", "-q", EXAMPLES.parent / "jaxcache_cli"], check=True)
    return [(name, [bench.models_python, *arguments], limit) for name, arguments, limit in programs]


def _sides(bench, command):
    return Side(bench, command, hooked=True), Side(bench, command, hooked=False)


def check_results(ours, stock):
    assert len(ours.results | stock.results) == 1, f"the results differ: {ours.results}, {stock.results}"


def measure(bench):
    nothing = sys.executable, "-c", "pass"
    ours, alone = bench.best(timed(JAXCACHE, "run", "--dir", bench.root / "unused", "--", *nothing), timed(*nothing))
    bench.added_row("`run -- python -c pass`", "`python -c pass`", ours, alone, under=0.1)
    for name, command in _small_programs(bench).items():
        ours, stock = _sides(bench, command)
        bench.compare(f"{name}, cold", "stock JAX", ours.cold, stock.cold, at_most=1.05)
        bench.compare(f"{name}, warm", "stock JAX", ours, stock, at_most=1.05)
        check_results(ours, stock)


def measure_enabled(bench):
    """What a process that never imports JAX pays. Each side starts many, since one is too short to time."""
    sides = []
    for name in ("enabled", "plain"):
        subprocess.run([sys.executable, "-m", "venv", "--clear", "--without-pip", bench.root / name], check=True)
        once = timed(bench.root / name / "bin/python", "-c", "pass")
        sides.append(lambda once=once: sum(once() for _ in range(STARTS)) / STARTS)
    timed(JAXCACHE, "enable", "--python", bench.root / "enabled/bin/python")()
    bench.added_row("`python -c pass`, enabled", "the same, not enabled", *bench.best(*sides), under=0.003)


def measure_warm(bench):
    """Whole warm runs of the real programs.

    Only the load can be hidden. By JAX's `cache_retrieval_time_sec`, that is 22% of stock JAX's warm run for Flax, 8%
    for MJX and 11% for NUTS, so hooks that cost nothing would reach 0.78x, 0.92x and 0.89x.
    """
    for name, command, limit in _real_programs(bench):
        ours, stock = _sides(bench, command)
        bench.compare(f"{name}, warm", "stock JAX", ours, stock, at_most=limit)
        bench.memory_row("Its peak memory", "stock JAX's", max(ours.peaks[1:]), max(stock.peaks[1:]), at_most=1.1)
        check_results(ours, stock)


def _from_copy(side, cache, settings):
    shutil.rmtree(side.cache)
    shutil.copytree(cache, side.cache)
    return side(settings)


def measure_edited(bench):
    for name, command, _ in _real_programs(bench):
        ours, stock = _sides(bench, command)
        ours()
        shutil.copytree(ours.cache, before := bench.root / "before-the-edit")
        rounds = [
            (_from_copy(ours, before, EDIT | NO_GUESSES), _from_copy(ours, before, EDIT), stock.cold(EDIT))
            for _ in range(min(bench.rounds, EDIT_ROUNDS))
        ]
        old, new = (len(list(cache.glob("*-cache"))) for cache in (before, stock.cache))
        assert len(list(ours.cache.glob("*-cache"))) == old + new, "some key has not changed"
        shutil.rmtree(before)
        not_guessing, guessing, cold = map(min, zip(*rounds, strict=True))
        bench.row(f"{name}, after every key has changed", "stock JAX, cold", guessing, cold, at_most=1.05)
        bench.row("The same", "`--no-load-ahead`", guessing, not_guessing)
        check_results(ours, stock)


def measure_against_baseline(bench):
    """The whole of `jaxcache run`, its summary included. `python -m` takes the package from the working directory."""
    if not bench.baseline:
        return
    before = bench.root / "baseline"
    shutil.rmtree(before, ignore_errors=True)
    before.mkdir()
    archive = subprocess.check_output(["git", "archive", bench.baseline, "jaxcache_cli"], cwd=EXAMPLES.parent)
    subprocess.run(["tar", "x"], input=archive, cwd=before, check=True)
    subprocess.run([sys.executable, "-m", "compileall", "-q", before], check=True)
    for name, program in _small_programs(bench).items():
        sides = []
        for side, folder in (("now", EXAMPLES.parent), ("before", before)):
            own = bench.root / f"warm-{side}"
            command = sys.executable, "-m", "jaxcache_cli", "run", "--dir", own / "cache", "--", *program
            sides.append(timed(*command, cwd=folder, env=os.environ | {"XDG_CACHE_HOME": str(own)}))
        bench.compare(f"`run` of {name}, warm", f"the same at `{bench.baseline}`", *sides, at_most=1.03)

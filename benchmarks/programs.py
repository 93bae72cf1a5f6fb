"""Whole runs of programs: what a start costs without JAX, and how `run` compares with an earlier commit."""

import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from .measuring import EXAMPLES, JAXCACHE, timed

WORKLOADS = Path(__file__).with_name("workloads")
STARTS = 20

# The worst case: nothing but compiling, and each function as small as can be.
TINY_FUNCTIONS = """
import jax, jax.numpy as jnp, numpy as np
print(sum(np.asarray(jax.jit(lambda x: jnp.sin(x) * n)(np.ones(4, "f4"))) for n in range(100)))
"""


class Taken(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak: int


class Side:
    """A command with a cache of its own. Calling it gives the seconds of one whole run."""

    def __init__(self, bench, command, *, name):
        self.cache, self._command, self._folder = bench.root / f"cache-{name}", list(map(str, command)), bench.root
        self.results = set()
        shutil.rmtree(self.cache, ignore_errors=True)

    def measure(self, settings=None):
        environment = os.environ | (settings or {})
        environment |= {"JAX_COMPILATION_CACHE_DIR": str(self.cache), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        started = time.perf_counter()
        with subprocess.Popen(self._command, env=environment, cwd=self._folder, **streams) as run:
            printed = run.stdout.read()
            _, status, usage = os.wait4(run.pid, 0)
        seconds = time.perf_counter() - started
        assert status == 0, f"{self._command} failed"
        self.results.add(re.sub(rb", [\d.]+ s$", b"", printed))  # The examples end with their own time.
        return Taken(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss)

    def __call__(self, settings=None):
        return self.measure(settings).seconds

    def cold(self, settings=None):
        shutil.rmtree(self.cache, ignore_errors=True)
        return self.measure(settings)

    def entries(self):
        return list(self.cache.glob("*-cache"))


def _small_programs(bench):
    (tiny := bench.root / "tiny.py").write_text(TINY_FUNCTIONS)
    return {
        "`examples/train.py`": [sys.executable, EXAMPLES / "train.py"],
        "100 one-line functions": [sys.executable, tiny],
    }


def check_results(ours, stock):
    assert len(ours.results | stock.results) == 1, f"the results differ: {ours.results}, {stock.results}"


def measure(bench):
    nothing = sys.executable, "-c", "pass"
    ours, alone = bench.best(timed(JAXCACHE, "run", "--dir", bench.root / "unused", "--", *nothing), timed(*nothing))
    bench.added_row("`run -- python -c pass`", "`python -c pass`", ours, alone, under=0.1)


def measure_enabled(bench):
    """What a process that never imports JAX pays. Each side starts many, since one is too short to time."""
    sides = []
    for name in ("enabled", "plain"):
        subprocess.run([sys.executable, "-m", "venv", "--clear", "--without-pip", bench.root / name], check=True)
        once = timed(bench.root / name / "bin/python", "-c", "pass")
        sides.append(lambda once=once: sum(once() for _ in range(STARTS)) / STARTS)
    timed(JAXCACHE, "enable", "--python", bench.root / "enabled/bin/python")()
    bench.added_row("`python -c pass`, enabled", "the same, not enabled", *bench.best(*sides), under=0.003)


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

"""Programs under the hooks, against stock JAX and against an earlier commit."""

import os
import shutil
import subprocess
import sys

from .measuring import EXAMPLES, JAXCACHE, timed

# The worst case: nothing but compiling, and each function as small as can be.
TINY_FUNCTIONS = """
import time, jax, jax.numpy as jnp, numpy as np
started = time.perf_counter()
for n in range(100):
    jax.jit(lambda x: jnp.sin(x) * n)(np.ones(4, "f4")).block_until_ready()
print(time.perf_counter() - started, "s")
"""


def _inside(python, program, cache, *, hooked, cold):
    def run():
        if cold:
            shutil.rmtree(cache, ignore_errors=True)
        environment = os.environ | {
            "JAX_COMPILATION_CACHE_DIR": str(cache),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        command = [JAXCACHE, "run", "--"] * hooked + [python, str(program)]
        return float(
            subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout.split()[-2]
        )

    return run


def _programs(bench):
    (tiny := bench.root / "tiny.py").write_text(TINY_FUNCTIONS)
    programs = [
        ("`examples/train.py`", sys.executable, EXAMPLES / "train.py"),
        ("100 one-line functions", sys.executable, tiny),
    ]
    if bench.flax_python:
        programs.append(("`examples/flax_transformer.py`", bench.flax_python, EXAMPLES / "flax_transformer.py"))
    return programs


def measure_against_baseline(bench):
    """The whole of `jaxcache run`, its summary included. `python -m` takes the package from the working directory."""
    before = bench.root / "baseline"
    shutil.rmtree(before, ignore_errors=True)
    before.mkdir()
    archive = subprocess.check_output(["git", "archive", bench.baseline, "jaxcache_cli"], cwd=EXAMPLES.parent)
    subprocess.run(["tar", "x"], input=archive, cwd=before, check=True)
    subprocess.run([sys.executable, "-m", "compileall", "-q", before], check=True)
    for name, python, program in _programs(bench):
        sides = []
        for side, folder in (("now", EXAMPLES.parent), ("before", before)):
            own = bench.root / f"warm-{side}"
            command = sys.executable, "-m", "jaxcache_cli", "run", "--dir", own / "cache", "--", python, program
            sides.append(timed(*command, cwd=folder, env=os.environ | {"XDG_CACHE_HOME": str(own)}))
        bench.compare(f"`run` of {name}, warm", f"the same at `{bench.baseline}`", *sides, at_most=1.03)


def measure(bench):
    for name, python, program in _programs(bench):
        for cold in (True, False):
            sides = [
                _inside(python, program, bench.root / f"program-{hooked}", hooked=hooked, cold=cold)
                for hooked in (True, False)
            ]
            bench.compare(
                f"{name}, {'cold' if cold else 'warm'}, under the hooks",
                "stock JAX, caching everything",
                *sides,
                at_most=1.05,
            )

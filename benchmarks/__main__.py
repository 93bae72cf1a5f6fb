"""Measures each row as a ratio within one run, and prints the table of docs/performance.md.

make bench
make bench ARGS="--only commands --entries 10000 --rounds 3"
"""

import argparse
import os
import tempfile
from pathlib import Path

from . import commands, direct, programs, puts, remote, stock
from .measuring import Bench

GROUPS = {
    "commands": commands.measure,
    "projects": commands.measure_projects,
    "analysis": commands.measure_analysis,
    "growth": commands.measure_growth,
    "memory": commands.measure_memory,
    "inspect": commands.measure_inspect,
    "lines": commands.measure_lines,
    "programs": programs.measure,
    "enabled": programs.measure_enabled,
    "stock": stock.measure,
    "suite": stock.measure_suite,
    "direct": direct.measure,
    "baseline": programs.measure_against_baseline,
    "puts": puts.measure,
    "remote": remote.measure,
    "new-machine": remote.measure_new_machine,
}

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--only", nargs="+", choices=GROUPS, default=list(GROUPS))
parser.add_argument("--entries", type=int, default=100_000)
parser.add_argument("--rounds", type=int, default=9, help="`stock` and `suite` scale their own numbers by this over 9")
parser.add_argument("--keep", type=Path, help="build the caches here and leave them, to use again")
parser.add_argument("--models-python", help="an interpreter with Flax, Optax, MJX, NumPyro and Diffrax")
parser.add_argument("--suite-python", help="an interpreter with Chex, pytest-xdist and jaxcache, to time that suite")
parser.add_argument("--baseline", help="a commit to compare whole runs with")
arguments = parser.parse_args()

with tempfile.TemporaryDirectory() as scratch:
    root = (arguments.keep or Path(scratch)).resolve()
    root.mkdir(exist_ok=True)
    for name in [name for name in os.environ if name.startswith(("JAX", "XLA_", "AWS_", "PYTHON"))]:
        del os.environ[name]
    os.environ.update(XDG_CACHE_HOME=str(root / "xdg"), JAX_PLATFORMS="cpu")
    bench = Bench(
        root, arguments.entries, arguments.rounds, arguments.models_python, arguments.suite_python, arguments.baseline
    )
    for group in arguments.only:
        if group not in ("stock", "suite"):
            bench.heading()
        GROUPS[group](bench)

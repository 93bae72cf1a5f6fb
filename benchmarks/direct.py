"""Whole warm runs in direct mode, against stock JAX caching everything."""

import functools
import json
import shutil
import subprocess

from .measuring import EXAMPLES, JAXCACHE
from .programs import TINY_FUNCTIONS, WORKLOADS, Side, check_results

NO_CALLBACKS = {"EQX_ON_ERROR": "nan"}
DIFFRAX = [WORKLOADS / "diffrax_solve.py"]
PROGRAMS = [
    ("A Diffrax solve with its gradient", "solve", DIFFRAX, 0.42),
    ("An MJX step", "step", [WORKLOADS / "mjx_step.py"], 0.45),
    ("The Flax example with 24 layers", "train_step", [EXAMPLES / "flax_transformer.py", "--layers", 24], 0.52),
]


class _Program:
    def __init__(self, bench, function, arguments, settings):
        command = [bench.models_python, *arguments]
        self._ours = Side(bench, [JAXCACHE, "run", "--", *command], name="run")
        self._stock = Side(bench, command, name="stock")
        self._settings, self._function, self._root = settings, function, bench.root
        self._ours(settings)

    def stock(self):
        return self._stock(self._settings)

    def without(self):
        return self._ours(self._settings)

    def reseed(self):
        self._settings = self._settings | {"SEED": "1"}
        self._ours.results.clear()

    def run(self, expected):
        """It fails unless direct mode did what the row says, with every entry a hit."""
        seconds = self._ours(self._settings | {"JAXCACHE_DIRECT": self._function})
        report = json.loads(subprocess.check_output([JAXCACHE, "why", "--json"]))
        said = [f"{each['state']}: {each['message']}" for each in report["direct"]]
        assert any(expected in each for each in said) and not report["misses"], said
        check_results(self._ours, self._stock)
        return seconds

    def afresh(self, expected):
        for folder in [*self._root.glob("xdg/**/direct"), self._ours.cache / ".jaxcache/direct"]:
            shutil.rmtree(folder, ignore_errors=True)
        return self.run(expected)


def _measure_hits(bench, name, program, limit):
    first, second, third, stock = bench.best(
        lambda: program.afresh("recording"),
        lambda: program.run("two runs agree"),
        lambda: program.run("hit:"),
        program.stock,
    )
    bench.row(f"{name}, direct", "stock JAX", third, stock, at_most=limit)
    bench.row("The slower of the two runs that record it", "stock JAX", max(first, second), stock)


def measure(bench):
    if not bench.models_python:
        return
    subprocess.run([bench.models_python, "-m", "compileall", "-q", EXAMPLES.parent / "jaxcache_cli"], check=True)
    for name, function, arguments, limit in PROGRAMS:
        _measure_hits(bench, name, _Program(bench, function, arguments, NO_CALLBACKS), limit)
    program = _Program(bench, "fit", [WORKLOADS / "diffrax_after_solve.py"], NO_CALLBACKS)
    program.afresh("recording"), program.run("two runs agree"), program.reseed()
    work = "The solve after an earlier solve, with another seed"
    bench.compare(work, "stock JAX", lambda: program.run("hit:"), program.stock, at_most=0.75)
    (tiny := bench.root / "tiny.py").write_text(TINY_FUNCTIONS)
    for name, arguments, state in (
        ("The solve with Equinox's callbacks", DIFFRAX, "refused"),
        ("NumPyro's NUTS", [WORKLOADS / "nuts.py"], ""),  # Its trace is close to the minimum.
        ("100 one-line functions", [tiny], "not-worth-it"),
    ):
        program = _Program(bench, "*", arguments, {})
        known = functools.partial(program.run, state)
        program.afresh(state), known()
        bench.compare(f"{name}, under `--direct '*'`", "`run`", known, program.without, at_most=1.03)

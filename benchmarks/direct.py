"""Whole warm runs in direct mode, against stock JAX caching everything."""

import json
import shutil
import subprocess

from .measuring import EXAMPLES, JAXCACHE
from .programs import WORKLOADS, Side, check_results

NO_CALLBACKS = {"EQX_ON_ERROR": "nan"}
DIFFRAX = [WORKLOADS / "diffrax_solve.py"]
PROGRAMS = [
    ("A Diffrax solve with its gradient", "solve", DIFFRAX, 0.5),
    ("An MJX step", "step", [WORKLOADS / "mjx_step.py"], 0.55),
    ("The Flax example with 24 layers", "train_step", [EXAMPLES / "flax_transformer.py", "--layers", 24], 0.65),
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

    def run(self, expected):
        """It fails unless direct mode did what the row says, with every entry a hit."""
        seconds = self._ours(self._settings | {"JAXCACHE_DIRECT": self._function})
        report = json.loads(subprocess.check_output([JAXCACHE, "why", "--json"]))
        [said] = report["direct"]
        assert expected in f"{said['state']}: {said['message']}" and not report["misses"], report["direct"]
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
    bench.row("Its first run, which records", "stock JAX", first, stock, at_most=2)
    bench.row("Its second, which confirms", "stock JAX", second, stock, at_most=2)


def measure(bench):
    if not bench.models_python:
        return
    subprocess.run([bench.models_python, "-m", "compileall", "-q", EXAMPLES.parent / "jaxcache_cli"], check=True)
    for name, function, arguments, limit in PROGRAMS:
        _measure_hits(bench, name, _Program(bench, function, arguments, NO_CALLBACKS), limit)
    program = _Program(bench, "solve", DIFFRAX, {})
    first, known, stock = bench.best(lambda: program.afresh("refused"), lambda: program.run("refused"), program.stock)
    bench.row("The solve with Equinox's callbacks, when it is refused", "stock JAX", first, stock, at_most=2)
    bench.row("Once that is known", "stock JAX", known, stock, at_most=1.05)

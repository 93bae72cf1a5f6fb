"""Whole runs against stock JAX with its threshold at zero: under `jaxcache run`, and in an enabled environment."""

import shutil
import statistics
import subprocess
from xml.etree import ElementTree

from .measuring import EXAMPLES, JAXCACHE, print_row
from .programs import TINY_FUNCTIONS, WORKLOADS, Side, check_results

# Every key then hashes source locations, as if every function had been edited.
EDIT = {"JAX_COMPILATION_CACHE_INCLUDE_METADATA_IN_KEY": "1"}
MOST_COLD, MOST_DIRECT, MOST_MEMORY = 1.03, 0.55, 1.1
TIMING_LOADS = """
import os, runpy, sys, time
from jax._src import compilation_cache
def timed(*arguments, spent=[0.0], real=compilation_cache.get_executable_and_time):
    started, found = time.perf_counter(), real(*arguments)
    spent[0] += time.perf_counter() - started
    return found
compilation_cache.get_executable_and_time = timed
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
print(timed.__kwdefaults__["spent"][0], file=open(os.environ["LOADS"], "w"), flush=True)
"""
COLUMNS = "Work", "Stock JAX", "Ratio", "Spread", "CPU time", "Peak memory", "Target", "Holds"


def _enabled(bench, python):
    """An enabled environment with the packages of that interpreter's."""
    folder, asking = bench.root / "enabled", "import sysconfig; print(sysconfig.get_path('purelib'))"
    subprocess.run([python, "-m", "venv", "--clear", "--without-pip", folder], check=True)
    packages = subprocess.check_output([python, "-c", asking], text=True).strip()
    (next(folder.glob("lib/*/site-packages")) / "a.pth").write_text(f"import site; site.addsitedir({packages!r})")
    subprocess.run([JAXCACHE, "enable", "--python", folder / "bin/python"], check=True, stdout=subprocess.DEVNULL)
    subprocess.run([python, "-m", "compileall", "-q", EXAMPLES.parent / "jaxcache_cli"], check=True)
    return folder / "bin/python"


def _compare(bench, work, rounds, stock, sides, at_most):
    """Each side's runs are paired with stock JAX's of the same round, and every other round goes backwards."""
    steps, taken = {None: stock, **sides}, {}
    for turn in range(max(round(rounds * bench.rounds / 9), 1)):
        for name in list(steps)[:: -1 if turn % 2 else 1]:
            taken.setdefault(name, []).append(steps[name]())
    theirs = taken.pop(None)
    for name, ours in taken.items():
        wall, cpu, _ = (sorted(a[part] / b[part] for a, b in zip(ours, theirs, strict=True)) for part in range(3))
        ratio, memory = statistics.median(wall), max(each.peak for each in ours) / max(each.peak for each in theirs)
        print_row(
            f"{work}, {name}",
            f"{statistics.median(each.seconds for each in theirs):.2f} s",
            f"{ratio:.2f}x",
            f"{wall[len(wall) // 4]:.2f} to {wall[-1 - len(wall) // 4]:.2f}",
            f"{statistics.median(cpu):.2f}x",
            f"{memory:.2f}x",
            f"{(target := MOST_DIRECT if '--direct' in name else at_most):.2f}x",
            "yes" if round(ratio, 2) <= target and memory <= MOST_MEMORY else "NO",
        )


def _measure_floor(bench, work, stock):
    """What is left of stock JAX's warm run without its lookups, which is all that a cache's hooks could hide."""
    taken, loads = stock.measure({"LOADS": str(bench.root / "loads")}), float((bench.root / "loads").read_text())
    print_row(
        f"{work}, warm, less all loading", f"{taken.seconds:.2f} s", f"{1 - loads / taken.seconds:.2f}x", *"-" * 5
    )


def _measure_program(bench, work, arguments, pythons, at_most, rounds, direct=None):
    """`rounds` has the number of cold ones, and of warm ones."""
    stock, enabled = (Side(bench, [python, *arguments], name=name) for name, python in pythons.items())
    sides = {
        "`run`": Side(bench, [JAXCACHE, "run", "--", pythons["stock"], *arguments], name="run"),
        "enabled": enabled,
    }
    timing_loads = Side(bench, [pythons["stock"], "-c", TIMING_LOADS, *arguments], name="stock")
    for side in (stock, *sides.values()):
        side()
    warm = {name: side.measure for name, side in sides.items()}
    if direct:
        warm["`run --direct`"] = lambda: sides["`run`"].measure({"JAXCACHE_DIRECT": direct})
        for _ in range(2):  # It records, and then confirms.
            warm["`run --direct`"]()
    _measure_floor(bench, work, timing_loads)
    _compare(bench, f"{work}, warm", rounds[1], stock.measure, warm, at_most)

    def after_edit(side):
        shutil.rmtree(side.cache, ignore_errors=True)
        shutil.copytree(side.cache.with_suffix(".before"), side.cache)
        old, taken = len(side.entries()), side.measure(EDIT)
        assert len(side.entries()) == old + len(stock.entries()), "some key has not changed"
        return taken

    cold = {}
    for name, side in sides.items():
        shutil.rmtree(side.cache.with_suffix(".before"), ignore_errors=True)
        shutil.copytree(side.cache, side.cache.with_suffix(".before"))
        cold[f"cold, {name}"] = lambda side=side: side.cold(EDIT)
        cold[f"edited, {name}"] = lambda side=side: after_edit(side)
    _compare(bench, work, rounds[0], lambda: stock.cold(EDIT), cold, MOST_COLD)
    for side in sides.values():
        check_results(side, stock)


def measure(bench):
    if not bench.models_python:
        return
    (tiny := bench.root / "tiny.py").write_text(TINY_FUNCTIONS)
    pythons = {"stock": bench.models_python, "enabled": _enabled(bench, bench.models_python)}
    flax = [EXAMPLES / "flax_transformer.py", "--layers", 24]
    bench.heading(COLUMNS)
    _measure_program(bench, "Flax with 24 layers", flax, pythons, 0.8, (2, 5))
    _measure_program(bench, "An MJX step", [WORKLOADS / "mjx_step.py"], pythons, 0.94, (2, 5), direct="step")
    _measure_program(bench, "NUTS", [WORKLOADS / "nuts.py"], pythons, 0.97, (3, 9))
    _measure_program(bench, "100 one-line functions", [tiny], pythons, 1.0, (3, 15))


def measure_suite(bench):
    """Chex's own tests. Each side's last cold session fills the cache for its warm ones."""
    if not bench.suite_python:
        return
    results, outcomes = bench.root / "suite.xml", set()
    testing = "-m", "pytest", "-n", "2", "-p", "no:cacheprovider", "--pyargs", "chex", f"--junitxml={results}"
    stock = Side(bench, [bench.suite_python, *testing], name="stock")
    sides = {
        "`--jaxcache`": Side(bench, [bench.suite_python, *testing, "--jaxcache"], name="plugin"),
        "enabled": Side(bench, [_enabled(bench, bench.suite_python), *testing], name="enabled"),
    }

    def checked(session):
        taken, cases = session(), ElementTree.parse(results).iter("testcase")
        outcomes.add(frozenset((case.get("classname"), case.get("name"), *(c.tag for c in case)) for case in cases))
        assert len(outcomes) == 1, "other tests pass than before"
        return taken

    bench.heading(COLUMNS)
    for start, how, at_most in [("cold", Side.cold, MOST_COLD), ("warm", Side.measure, 0.97)]:
        steps = [lambda side=side, how=how: checked(lambda: how(side)) for side in (stock, *sides.values())]
        _compare(bench, f"Chex's suite, {start}", 2, steps[0], dict(zip(sides, steps[1:], strict=True)), at_most)

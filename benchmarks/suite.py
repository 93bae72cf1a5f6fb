"""Chex's own tests under the plugin, against stock JAX."""

import os
import shutil
from xml.etree import ElementTree

from .measuring import timed

_SETTINGS = {
    "the plugin": ({}, ["--jaxcache"]),
    "stock JAX, default threshold": ({}, []),
    "stock JAX, caching everything": ({"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}, []),
}


def _session(bench, name, *, cold, outcomes):
    (variables, flags), cache, results = _SETTINGS[name], bench.root / "suite-cache", bench.root / "suite.xml"
    command = bench.suite_python, "-m", "pytest", "-n", "2", "--pyargs", "chex", f"--junitxml={results}", *flags
    run = timed(
        *command,
        before=lambda: cold and shutil.rmtree(cache, ignore_errors=True),
        cwd=bench.root,
        env=os.environ | variables | {"JAX_COMPILATION_CACHE_DIR": str(cache)},
    )

    def run_and_check():
        seconds, cases = run(), ElementTree.parse(results).iter("testcase")
        outcomes.add(frozenset((case.get("classname"), case.get("name"), *(c.tag for c in case)) for case in cases))
        assert len(outcomes) == 1, f"under {name}, other tests pass than before"
        return seconds

    return run_and_check


def measure(bench):
    """Each warm session follows its cold one."""
    if not bench.suite_python:
        return
    sides, outcomes = [(name, cold) for name in _SETTINGS for cold in (True, False)], set()
    sessions = (_session(bench, name, cold=cold, outcomes=outcomes) for name, cold in sides)
    best = dict(zip(sides, bench.best(*sessions), strict=True))
    for cold in (True, False):
        work = f"Chex's tests, {'cold' if cold else 'warm'}, under the plugin"
        for name in list(_SETTINGS)[1:]:
            bench.row(work, name, best["the plugin", cold], best[name, cold])

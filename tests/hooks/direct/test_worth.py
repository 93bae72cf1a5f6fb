"""Direct mode pays, or steps aside."""

import json

import pytest

from jaxcache_cli.store.sidecars.shortcuts import unseal

from .programs import DIRECT, run, shortcuts, write_program

pytestmark = pytest.mark.jax

MINIMUM = "JAXCACHE_DIRECT_MIN_SECONDS"
# Lowering takes as much processor time as it is told to, by a way that no fingerprint has.
SLOWED = """
import os
from time import thread_time
def spend(event, _, **more):
    end = thread_time() + float(os.environ["SECONDS"]) * (event.endswith("module_duration") and size > 2)
    while thread_time() < end:
        pass
jax.monitoring.register_event_duration_secs_listener(spend)
@jax.jit
def step(x):
    return x + 1
for size in map(int, os.environ["SIZES"].split()):
    step(np.ones(size, "f4"))
print(any(name.endswith("direct.planner") for name in sys.modules))
"""


def states(project, seconds, sizes="3", minimum=1):
    done = project.hooked(flags=["--direct", "*"], env={"SECONDS": seconds, "SIZES": sizes, MINIMUM: minimum})
    [said] = done.report["direct"]
    return said["state"], done.printed == ["True"]


def test_a_quick_function_costs_nothing_from_its_second_run_until_it_grows(direct):
    direct.program(SLOWED)
    assert [states(direct, 0) for _ in range(2)] == [("not-worth-it", True), ("not-worth-it", False)]
    assert not shortcuts(direct.cache)
    assert [states(direct, 2.1)[0] for _ in range(2)] == ["not-worth-it", "recording"]


def test_a_small_first_call_does_not_hide_a_large_one(direct):
    direct.program(SLOWED)
    assert [states(direct, 1.1, "2 3")[0] for _ in range(3)] == ["recording", "recording", "hit"]


def test_by_default_a_trace_must_take_longer_than_a_hit(direct):
    write_program(direct)
    done = run(direct, env={MINIMUM: None})
    assert done.state == "not-worth-it" and "a hit's check takes" in done.message and "[not-worth-it]" in done.stderr
    assert "not-worth-it" not in direct.hooked(flags=["--direct", "*"], env={MINIMUM: None}).stderr
    assert run(direct).state == "recording"


def test_a_minimum_holds_for_a_confirmed_shortcut_and_a_check_ignores_it(confirmed):
    assert [run(confirmed, env={MINIMUM: "600s"}).state for _ in range(2)] == ["not-worth-it"] * 2
    assert run(confirmed, "--direct-check", env={MINIMUM: 600}).state == "hit"


def test_what_is_saved_is_net_of_the_check(direct):
    direct.program(SLOWED)
    runs = [direct.hooked(flags=DIRECT, env={"SECONDS": 1, "SIZES": 3}) for _ in range(3)]
    first, _, third = (done.report["direct"][0]["seconds_saved"] for done in runs)
    [path] = shortcuts(direct.cache)
    traced = json.loads(unseal(path.read_bytes()))["seconds"]
    assert first < 0 and traced >= 1 and third < traced
    assert f"its trace was skipped, which {'cost' if third < 0 else 'saved'} {abs(third):.1f} s net" in runs[2].stderr


def test_a_memo_that_differs_in_every_run_is_soon_not_recorded(direct):
    direct.program(
        """
import functools, os
table = functools.cache(lambda seed: seed)
table(int(os.environ["SEED"]))
@jax.jit
def step(x):
    return x * table(0)
step(1.0)
"""
    )
    runs = (direct.hooked(flags=DIRECT, env={"SEED": seed, MINIMUM: 1e-9}) for seed in (1, 2, 3, 4, 5, 5, 5))
    *_, passed_by, recorded, last = (done.report["direct"][0] for done in runs)
    assert "not recorded until" in passed_by["message"] and (recorded["state"], last["state"]) == ("recording", "hit")


def test_values_that_change_in_every_run_are_soon_not_recorded_until_they_repeat(direct):
    write_program(direct)
    runs = [run(direct, factor=rate / 2, env={"RATE": rate, MINIMUM: 1e-9}) for rate in (1, 2, 3, 4, 4, 4, 4)]
    assert [done.state for done in runs] == ["recording", *["changed"] * 3, "recording", "recording", "hit"]
    assert ["not recorded until" in done.message for done in runs[2:4]] == [False, True]

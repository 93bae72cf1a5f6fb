"""Which guesses are prepared and given up, and how programs are told apart. No JAX is needed for that."""

import random
import resource
import sys
import types

import pytest

from jaxcache_cli.hooks import memory_limits
from jaxcache_cli.hooks.jax.jax_patterns import has_only_jaxs_own_calls
from jaxcache_cli.hooks.memory_limits import LOADED_PER_BYTE
from jaxcache_cli.hooks.prefetch import load_list_store
from jaxcache_cli.hooks.prefetch.guesses import UNLISTED_TO_GIVE_UP, UNPROVEN_BYTES, Guess, GuessQueue
from jaxcache_cli.store.sidecars.load_lists import LoadListItem

from ...support import make_key


def planned(sizes, room_for, modules=None):
    items = [
        LoadListItem(key := make_key(modules[index] if modules else "jit_f", index), key, "", size, (0,), b"", True)
        for index, size in enumerate(sizes)
    ]
    guesses = [Guess(str(index), item, index, True) for index, item in enumerate(items)]
    return GuessQueue(guesses, room_for * LOADED_PER_BYTE)


def started(guesses):
    return [guess.name for guess in iter(guesses.start_next, None)]


def test_they_go_in_order_as_far_as_there_is_room_and_on_once_one_is_claimed():
    guesses = planned([4, 4, 4, 1], 10)
    assert started(guesses) == ["0", "1"]
    guesses.note_request("0", "jit_f")
    assert guesses.remove("0") and started(guesses) == ["2", "3"] and not guesses.remove("0")


def test_one_that_is_too_large_to_load_is_only_read_or_left_alone():
    guesses = planned([11, 1000, 1], 10)
    assert [(guess.name, guess.is_to_load) for guess in iter(guesses.start_next, None)] == [("0", False), ("2", True)]


def test_what_the_program_has_passed_over_makes_room_and_comes_last():
    guesses = planned([5, 5, 1, 1, 9], 10)
    assert started(guesses) == ["0", "1"]
    guesses.note_request("3", "jit_f"), guesses.remove("3")
    assert started(guesses) == ["4", "2"] and not guesses.remove("0")


def test_a_function_that_comes_with_another_key_loses_its_guess_unless_it_had_several():
    guesses = planned([1, 1, 1], 10, ["jit_step", "jit_add", "jit_add"])
    started(guesses)
    guesses.note_request("new", "jit_step"), guesses.note_request("newer", "jit_add")
    assert [bool(guesses.remove(name)) for name in "012"] == [False, True, True]


def test_a_program_that_goes_another_way_loses_all_and_is_followed_again_if_it_comes_back():
    guesses = planned([5, 5, 5, 5], 10)
    started(guesses)
    for number in range(UNLISTED_TO_GIVE_UP):
        guesses.note_request(f"stranger {number}", "jit_g")
    assert not guesses.remove("0") and not guesses.remove("1") and started(guesses) == []
    guesses.note_request("2", "jit_f"), guesses.remove("2")
    assert started(guesses) == ["3"]


@pytest.mark.parametrize("seed", range(10))
def test_none_is_prepared_twice_and_what_is_held_always_fits(seed):
    chance, seen = random.Random(seed), []
    guesses = planned([chance.randint(1, 30) for _ in range(40)], 25)
    for _ in range(60):
        seen += started(guesses)
        assert sum(guess.cost for guess in guesses._held.values()) <= 25 * LOADED_PER_BYTE
        guesses.note_request(name := str(chance.randrange(50)), "jit_f"), guesses.remove(name)
    assert len(seen) == len(set(seen)) > 5


def loaded(guesses, mappings):
    names = []
    for guess in iter(guesses.start_next, None):
        guess.mappings = mappings.get(guess.name, 3)
        names.append(guess.name)
    return names


def test_at_most_three_large_executables_are_ahead_and_any_number_of_small_ones():
    guesses, mappings = planned([1] * 9, 100), dict.fromkeys("13568", 120)
    assert loaded(guesses, mappings) == list("012345")
    guesses.note_request("0", "jit_f"), guesses.remove("0")
    assert loaded(guesses, mappings) == []
    guesses.note_request("1", "jit_f"), guesses.remove("1")
    assert loaded(guesses, mappings) == ["6"]


def test_many_megabytes_wait_for_a_request_that_is_on_the_list():
    guesses = planned([1, UNPROVEN_BYTES, UNPROVEN_BYTES], 10 * UNPROVEN_BYTES)
    assert started(guesses) == ["0"]
    guesses.note_request("0", "jit_f"), guesses.remove("0"), guesses.note_request("stranger", "jit_g")
    assert started(guesses) == ["1"]
    guesses.note_request("1", "jit_f")
    assert started(guesses) == ["2"]


def test_what_was_let_go_is_prepared_again_only_once_the_program_goes_on():
    guesses = planned([1, 1, 1], 10)
    started(guesses), guesses.let_go()
    assert started(guesses) == [] and not guesses.remove("0")
    guesses.note_request("0", "jit_f")
    assert started(guesses) == ["1", "2"]


def test_the_room_is_a_share_of_what_is_free(monkeypatch):
    assert 0 < memory_limits.budget_bytes() <= memory_limits.MAX_BYTES
    figure = memory_limits._figure
    monkeypatch.setattr(
        memory_limits, "_figure", lambda path, name="": 80 if name == "MemAvailable:" else figure(path, name)
    )
    assert memory_limits.budget_bytes() == 10 << 10
    monkeypatch.setattr(resource, "getrlimit", lambda _: (8000, 8000))
    assert memory_limits.budget_bytes() == 0


@pytest.mark.parametrize(
    ("line", "is_own"),
    [
        ("%0 = stablehlo.custom_call @lapack_spotrf_ffi(%a)", True),
        ("%0 = stablehlo.custom_call @Sharding(%a)", True),
        ('#loc = loc("jit(f)/custom_call")', True),
        ("%0 = stablehlo.custom_call @my_kernel(%a)", False),
        ('%0 = stablehlo.custom_call @"my kernel"(%a)', False),
        ('%0 = "stablehlo.custom_call"(%a)', False),
        ("%0 = stablehlo.custom_call @xla_ffi_python_cpu_callback(%a)", False),
    ],
)
def test_only_jaxs_own_calls_are_loaded_early(line, is_own):
    assert has_only_jaxs_own_calls(line) == is_own


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("train.py -m secret", ("script", "train.py")),
        ("-u -X dev -Wignore a/train.py", ("script", "a/train.py")),
        ("--check-hash-based-pycs never train.py", ("script", "train.py")),
        ("-m pytest -c other.ini", ("m", "pytest")),
        ("-Bumpkg.train", ("m", "pkg.train")),
        ("-c pass secret", ("c", "pass")),
        ("-i", ("script", "")),
    ],
)
def test_what_python_was_started_with(typed, meant):
    assert load_list_store.started_with(["python", *typed.split()]) == meant


def test_each_worker_of_a_suite_is_a_program_but_not_its_children(monkeypatch):
    def names():
        for worker in ("gw0", "gw1"):
            monkeypatch.setenv("PYTEST_XDIST_WORKER", worker)
            yield str(load_list_store._name_and_home())

    monkeypatch.setitem(sys.modules, "xdist", types.ModuleType("xdist"))
    assert len(set(names())) == 2
    monkeypatch.delitem(sys.modules, "xdist")
    assert len(set(names())) == 1

"""JAXCACHE_DEBUG=1."""

import re

import pytest

from .support import TWO_FUNCTIONS

pytestmark = pytest.mark.jax

DEBUG = {"JAXCACHE_DEBUG": 1}


def logged(done):
    return re.findall(r"^jaxcache: debug: \[\d+\] (.*)", done.stderr, re.MULTILINE)


def decisions(done, function):
    """Without the times and the hashes."""
    lines = (
        re.fullmatch(rf"jit_{function}-\w{{8}}: (.*?)(?:, loaded in .*|-\w{{8}}| from /.*)?", line)
        for line in logged(done)
    )
    return [line[1] for line in lines if line]


def test_each_decision_is_logged_and_only_when_asked_for(project):
    project.program(before="import logging; logging.disable()")
    cold, warm, quiet = (
        project.hooked(env=env) for env in (DEBUG, DEBUG | {"JAXCACHE_LOAD_AHEAD": 0}, {"JAXCACHE_DEBUG": 0})
    )
    sources = ("loaded ahead", "its own key", "equivalent keys", "another process", "the remote")
    assert decisions(cold, "step") == [
        "requested",
        *(f"{name}: nothing" for name in sources),
        "compiling",
        "miss, stored",
    ]
    assert decisions(warm, "step") == ["requested", "loaded ahead: nothing", "its own key: found jit_step", "hit"]
    assert any("not loading ahead" in line for line in logged(warm))
    assert not any("Traceback" in line for line in logged(cold) + logged(warm))
    assert logged(quiet) == [] and cold.printed == warm.printed == quiet.printed


def test_every_swallowed_error_has_its_traceback_though_only_the_first_warns(project):
    fault = "sys.modules['_jaxcache.store.local'].LocalEntryStore.load = lambda *_: int('\\x1b[31m')"
    project.program(fault + TWO_FUNCTIONS)
    done = project.hooked(env=DEBUG)
    assert logged(done).count("Traceback (most recent call last):") == 2 and len(done.warnings) == 1
    assert any("cache.py" in line and "in read" in line for line in logged(done)) and "\x1b" not in done.stderr


def test_it_reaches_the_user_from_a_worker_and_from_the_remotes_helper(project):
    project.write("jaxcache.toml", '[[function]]\ntarget = "jax.numpy:sin"\nargs = ["f32[2]"]')
    done = project.cli("warm", "--json", env={**DEBUG, "JAXCACHE_REMOTE": "no/such/mount"})
    assert done.json["compiled"] == 1 and decisions(done, "sin")[-1] == "miss, stored"
    assert any("helper.py" in line for line in logged(done))

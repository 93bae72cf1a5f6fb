"""The tests' own short cut: a program that is forked from a server must not be able to tell."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest

from .support import QUICK_COMPILER, REAL_START, finish, wait_for

pytestmark = [
    pytest.mark.jax,
    pytest.mark.skipif(
        sys.platform != "linux" or "JAXCACHE_TEST_REAL_STARTS" in os.environ, reason="nothing is forked"
    ),
]

IS_FORK = "b'fork_server' in open('/proc/self/cmdline', 'rb').read().split(b'\\0')"
LOOKING_AROUND = f"""
import atexit, gc, json, os, signal, sys, traceback
atexit.register(lambda: print("JAX has cleaned up:", not jax._src.xla_bridge._backends, file=sys.stderr))
seen = dict(early="jax" in sys.modules, descriptors=os.listdir("/proc/self/fd"), names=sorted(globals()))
import jax
jax.devices()
seen |= dict(
    settings=dict(jax.config.values), modules=sorted(name for name in sys.modules if "jax" in name),
    spec=jax.__spec__.origin,
    arguments=[sys.argv, sys.orig_argv, sys.executable, globals().get("__file__")], path=sys.path, flags=sys.flags,
    variables=sorted(item for item in os.environ.items() if "FORKS" not in item[0]), folder=os.getcwd(), given=input(),
    stack=[each[:3] for each in traceback.extract_stack()], finders=list(map(type, sys.meta_path)), gc=gc.isenabled(),
    signals=[signal.pthread_sigmask(signal.SIG_BLOCK, []), *map(signal.getsignal, range(1, 32))],
)
print({IS_FORK}, json.dumps(seen, default=repr), sep="\\n")
raise LookupError("the end")
"""


def test_a_fork_sees_what_a_real_start_does(on_every_release):
    project = on_every_release
    project.env |= QUICK_COMPILER | {"JAX_COMPILATION_CACHE_MAX_SIZE": 10**7, "PYTHONPATH": "more"}
    project.write("scripts/main.py", LOOKING_AROUND)
    fork, real = (project.stock("scripts/main.py", "-x", env=env, stdin="in", status=1) for env in ({}, REAL_START))
    assert (fork.printed[0], real.printed[0]) == ("True", "False")
    for name, value in json.loads(real.printed[1]).items():
        assert json.loads(fork.printed[1])[name] == value, name
    assert fork.stderr == real.stderr


def test_one_program_and_the_next_differ_in_hash_seed_and_addresses(project):
    code = f"import jax; print({IS_FORK}, hash('a'), id(jax.jit), sep='\\n')"
    first, second = (project.stock("-c", code).printed for _ in range(2))
    assert first[0] == second[0] == "True" and first[1] != second[1] and first[2] != second[2]


def test_what_the_import_depends_on_is_never_stale(project):
    code = "import jax; print(jax.config.jax_enable_x64, getattr(jax._src.compilation_cache.zstandard, 'mark', None))"
    assert project.stock("-c", code, env={"JAX_ENABLE_X64": 1}).printed == ["True None"]
    for mark in (1, 22):
        project.write("more/zstandard.py", f"mark = {mark}")
        assert project.stock("-c", code, env={"PYTHONPATH": "more"}).printed == [f"False {mark}"]
    project.write("opt_einsum.py", "raise SystemExit(5)")
    project.stock("-c", code, status=5)


def test_a_program_that_changes_that_itself_is_told_to_ask_for_a_real_start(project):
    code = "import os; os.environ['JAX_ENABLE_X64'] = '1'; import jax"
    assert "needs a real start" in project.stock("-c", code, status=70).stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_a_signal_ends_the_fork_and_its_stand_in(project, number):
    code = "import os, time, jax; print(os.getpid(), flush=True); time.sleep(600)"
    process = project.start([project.python.path, "-c", code])
    pid = int(process.stdout.readline())
    process.send_signal(number)
    finish(process, -number)
    assert pid != process.pid
    wait_for(lambda: not Path(f"/proc/{pid}").exists())

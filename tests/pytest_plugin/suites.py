"""Real sessions of pytest, on suites that the tests write."""

import re

CONFTEST = """
import gc; gc.disable()
import jax, numpy as np, pytest

jax.jit(lambda x: x - 1)(1.0)

@pytest.fixture(scope="session")
def params():
    def init(seed):
        return seed * 5
    return jax.jit(init)(1.0)
"""
TESTS = """
import os, subprocess, sys
import jax, numpy as np, pytest

def at_import(x):
    return x - 2
jax.jit(at_import)(1.0)

@jax.jit
def shared(x):
    return x * 2

def test_sets_up(params):
    assert float(params) == 5

def test_uses(params):
    shared(np.ones(int(os.environ.get("LENGTH", 3)), "f4"))

@pytest.mark.parametrize("length", range(10))
def test_own(length):
    def same(x):
        return x + 1
    def resized(x):
        return x + 2
    jax.jit(same)(1.0), jax.jit(resized)(np.ones(length + 1, "f4"))

@jax.jit
def weak(x):
    return x * np.ones(2, "f2")

@pytest.mark.parametrize("value", [1.0, np.float32(1)], ids=["weak", "strong"])
def test_types(value):
    weak(value)

def test_loop():
    for _ in range(3):
        def looped(x):
            return x * 7
        jax.jit(looped)(1.0)

def test_child():
    code = "import jax\\ndef child(x): return x - 3\\njax.jit(child)(1.0)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd="/")
"""
KEYS = 19


def write_suite(project):
    project.write("pytest.ini", "[pytest]\n")
    project.write("conftest.py", CONFTEST)
    project.write("test_model.py", TESTS)
    return project


def command(project, *arguments):
    return [project.python.path, "-m", "pytest", "-q", f"--basetemp={project.root / '.tmp'}", *arguments]


def session(project, *arguments, env=None, **options):
    return project.execute(command(project, *arguments), env={"COLUMNS": 200, **(env or {})}, **options)


def rows(done):
    """The summary's table: each test's hits and requests."""
    return {test: score for score, test in re.findall(r"^ (?: *(?:[\d.]+|-) ){4} *(\d+/\d+)  (.*)", done.stdout, re.M)}

"""A program with a helper in another file, a global, a library and a table of its own."""

import shutil

import pytest

from ...support import DATA

MAIN = """
import os, fakelib, model
TABLE = np.arange(3000, dtype="f4").reshape(-1, 3)
model.RATE = float(os.environ.get("RATE", 2))

@jax.jit
def step(x):
    return fakelib.scaled(model.layer(TABLE @ x)).sum()

X = np.ones(3, "f4")
print(float(step(X)))
"""
MODEL = """
RATE = 1.0

def layer(x):
    return x * RATE
"""
RESULT = 2 * sum(range(3000))
DIRECT = ["--direct", "step"]


def write_program(project, more=""):
    shutil.copytree(DATA / "direct/site-packages", project.root / "site-packages", dirs_exist_ok=True)
    project.env["PYTHONPATH"] = "site-packages"
    project.write("model.py", MODEL)
    project.program(MAIN + more)


def run(project, *flags, factor=1, **options):
    """It checks the result, and adds what direct mode said of `step`."""
    done = project.hooked(flags=[*DIRECT, *flags], **options)
    assert float(done.printed[0]) == pytest.approx(RESULT * factor)
    [(done.state, done.message)] = [(each["state"], each["message"]) for each in done.report["direct"]]
    return done


def shortcuts(cache):
    return sorted(cache.glob(".jaxcache/direct/*"))

"""Looking at a program's variables and arguments neither harms it nor costs it its cache."""

import pytest

pytestmark = pytest.mark.jax

VARIABLES = """
import weakref

deleted, donated = jnp.arange(8.0), jnp.arange(8.0)
deleted.delete()
jax.jit(lambda v: v + 1, donate_argnums=0)(donated)
table = np.arange(8, dtype="f4")

class Thing: pass
class Lazy:
    def __getattribute__(self, name):
        print("touched", name)
        raise RuntimeError(name)
class Disguised:
    @property
    def __class__(self):
        print("touched")
        return dict

def make(dead, lazy, disguised):
    def step(v, verbose=False):
        if verbose:
            return dead.a, lazy.b, disguised.c, deleted, donated
        return (v * table).sum()
    return jax.jit(step)
print(float(make(weakref.proxy(Thing()), Lazy(), Disguised())(np.ones(8, "f4"))))
"""

CYCLE = """
from flax import nnx

class Head(nnx.Module):
    def __init__(self):
        self.w = nnx.Param(np.full(4, 2, "f4"))
class Model(nnx.Module):
    def __init__(self):
        self.head = Head()
        self.head.parent = self
@nnx.jit
def step(model, x):
    return (x * model.head.w[...]).sum()
print(float(step(Model(), np.ones(4, "f4"))), len(jax.tree.leaves({"a": [1, [2]]})))
"""


def test_deleted_arrays_proxies_and_lazy_objects(on_release):
    done = on_release.hooked(on_release.program(VARIABLES))
    assert (done.printed, done.warnings) == (["28.0"], [])
    assert done.miss("step")["stored"]


def test_a_model_that_refers_back_to_itself(on_release):
    env = on_release.python.with_package("models/site-packages")
    done = on_release.hooked(on_release.program(CYCLE), env=env)
    assert (done.printed, done.warnings) == (["8.0 2"], [])
    assert done.miss("step")["stored"]

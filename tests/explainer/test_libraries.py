"""Each cure that names a library, applied to a program that uses that library."""

from pathlib import Path

import pytest

from ..ops.test_why_reasons import line_of
from ..support import QUICK_COMPILER

pytestmark = pytest.mark.jax

KERAS = """
import keras, time
def loss(wanted, found):
    time.sleep(0.3)  # So that it costs enough to be told of, however quick the machine is.
    return keras.ops.square(wanted - found)
def build():
    model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(1, kernel_initializer="ones")])
    model.compile(keras.optimizers.SGD(0.01, momentum=0.5), loss)
    return model
model = build()
model.optimizer.build(model.trainable_variables)
weights, state = model.get_weights(), [each.numpy() for each in model.optimizer.variables]
for fold in range(3):
    if "cured" in sys.argv:
        model.set_weights(weights)
        for variable, value in zip(model.optimizer.variables, state):
            variable.assign(value)
    else:
        model = build()
    print(model.fit(np.ones((4, 6), "f4"), np.ones((4, 1), "f4"), epochs=2, verbose=0).history)  # FIT
"""

TRAINING = """
import equinox as eqx, optax
from flax import linen, nnx
RATE, CURED, key = float(sys.argv[1]), "cured" in sys.argv, jax.random.key(0)
tx = optax.inject_hyperparams(optax.adam)(learning_rate=RATE) if CURED else optax.adam(RATE)
@jax.jit
def step(w, state):
    return tx.update(w, state)
step(np.ones(1, "f4"), tx.init(np.ones(1, "f4")))

@nnx.jit
def nnx_step(model, optimizer):
    optimizer.update(model, nnx.state(model, nnx.Param))
model = nnx.Dict(w=nnx.Param(np.ones(1, "f4")))
nnx_step(model, nnx.Optimizer(model, tx, wrt=nnx.Param))

if "eager" in sys.argv:
    jit, filter_jit = (jax.jit, eqx.filter_jit) if CURED else [lambda f: f] * 2
    params, others = ([np.ones(size, "f4") for size in range(first, first + 22)] for first in (2, 30))
    jit(optax.trace(0.9).init)(params)
    filter_jit(eqx.apply_updates)(others, others)
    layers = [linen.Dense(size, kernel_init=linen.initializers.ones) for size in range(60, 68)]
    jit(linen.Sequential(layers).init)(key, params[0])
"""

NUMPYRO = """
import functools, numpyro
from numpyro.distributions import Normal
from numpyro.infer import HMC, MCMC
def model(data, size):
    numpyro.sample("seen", Normal(numpyro.sample("mean", Normal(jnp.zeros(size)))), obs=data)
CURED, data = "cured" in sys.argv, np.arange(100, dtype="f4") + float(sys.argv[1])
kernel = HMC(functools.partial(model, size=1) if CURED else model,
             num_steps=1, trajectory_length=None, adapt_step_size=False, adapt_mass_matrix=False)
mcmc = MCMC(kernel, num_warmup=0, num_samples=1, progress_bar=False, jit_model_args=CURED)
if "wrapped" in sys.argv:
    import wrapper
    wrapper.sample(mcmc, jax.random.key(0), data, 1)  # WRAPPED
else:
    mcmc.run(jax.random.key(0), data, *[1] * (not CURED))
"""


def using(project, library):
    if not (Path(project.env["PYTHONPATH"]) / library).is_dir():
        pytest.skip(f"this environment has no {library}")
    project.env |= QUICK_COMPILER | {"KERAS_BACKEND": "jax", "KERAS_HOME": project.root}
    return project


def test_keras_is_told_to_reuse_one_model(with_models):
    project = using(with_models, "keras")
    done = project.hooked(project.program(KERAS))
    [finding] = [each for each in done.report["findings"] if each["kind"] == "retrace"]
    assert finding["source"] == f"main.py:{line_of(project, 'FIT')}" and "set_weights" in finding["remedy"]
    assert "keras's fit there makes a new function each time, and is on a new Sequential" in finding["message"]
    cured = project.hooked("main.py", "cured")
    assert cured.printed == done.printed and "retrace" not in {each["kind"] for each in cured.report["findings"]}
    project.program(KERAS.replace("epochs=2", "epochs=2, batch_size=2"))
    assert "changed from f32[4,6] to f32[2,6]" in project.hooked("main.py", "cured").miss("train_step")["cause"]


def test_optaxs_rate_is_injected_and_each_librarys_operations_are_jitted(with_models):
    project = using(with_models, "diffrax")  # One release is enough.
    first = project.hooked(project.program(TRAINING), 0.1, "eager")
    cures = sorted(each["remedy"] for each in first.report["findings"] if each["kind"] == "eager-operations")
    assert [cure.partition("under ")[2] for cure in cures] == [
        "eqx.filter_jit.",
        "jax.jit, or nnx.jit for NNX.",
        "jax.jit.",
    ]
    changed = project.hooked("main.py", 0.2)
    assert all("optax.inject_hyperparams" in changed.miss(name)["remedy"] for name in ("step", "nnx_step"))
    cured = project.hooked("main.py", 0.3, "cured", "eager")
    assert "eager-operations" not in {each["kind"] for each in cured.report["findings"]}
    assert "a constant" not in cured.miss("step")["cause"]
    assert project.hooked("main.py", 0.4, "cured").report["misses"] == []


def test_numpyros_cure_is_only_for_those_who_call_it(with_models):
    project = using(with_models, "numpyro")
    project.write("site-packages/wrapper/__init__.py", "def sample(mcmc, *given):\n    mcmc.run(*given)")
    project.env["PYTHONPATH"] += f":{project.root / 'site-packages'}"

    def baked(*arguments):
        return [miss for miss in project.hooked("main.py", *arguments).report["misses"] if miss["reason"] == "constant"]

    project.hooked(project.program(NUMPYRO), 1)
    assert any("jit_model_args=True" in miss["remedy"] for miss in baked(2))
    messages = [miss["message"] for miss in baked(3, "wrapped")]
    place = f"(main.py:{line_of(project, 'WRAPPED')}) in wrapper's sample"
    assert messages and all(place in message and "jit_model_args" not in message for message in messages)
    baked(4, "cured")
    assert project.hooked("main.py", 5, "cured").report["misses"] == []

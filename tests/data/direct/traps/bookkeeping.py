"""Libraries that keep notes as they are traced. Each has a case that hits, and one that tries to get through."""

import os

os.environ["KERAS_BACKEND"] = "jax"

import distrax
import einops
import haiku as hk
import jax
import keras
import ml_collections
import numpy as np
import optree
import pydantic
from absl import flags
from beartype import beartype
from harness import X, either, hits, named, notices, refused, run
from jaxtyping import Array, Float, jaxtyped
from omegaconf import OmegaConf

flags.DEFINE_string("workdir", either("a", "b"), "Where to write.")


class Settings(pydantic.BaseModel):
    rate: float
    seed: int


def configs(rate):
    values = {"seed": either(0, 1), "optim": {"rate": rate, "steps": either(3, 4)}}
    return OmegaConf.create(values), ml_collections.ConfigDict(values), Settings(rate=rate, seed=either(0, 1))


def typed(gain):
    @jaxtyped(typechecker=beartype)
    def scale(x: Float[Array, "3"]) -> Float[Array, "3"]:
        return x * gain

    return scale


@hits()
def options_that_are_not_read():
    omega, collection, settings = configs(2.0)
    return run(lambda x: x * omega.optim.rate * collection.optim.rate * settings.rate * flags.FLAGS["gain"].value)


@notices("omega['optim']['rate'] changed")
def value_in_omegaconf():
    omega = configs(either(2.0, 3.0))[0]
    return run(lambda x: x * omega.optim.rate)


@notices("collection['optim']['rate'] changed")
def value_in_a_config_dict():
    collection = configs(either(2.0, 3.0))[1]
    return run(lambda x: x * collection.optim.rate)


@notices("settings.seed changed")
def fields_of_a_pydantic_model():
    settings = configs(2.0)[2]
    return run(lambda x: x * dict(settings)["seed"])


@refused("it uses .__pydantic_serializer__")
def dump_of_a_pydantic_model():
    settings = configs(2.0)[2]
    return run(lambda x: x * settings.model_dump()["seed"])


@hits()
def jaxtyped_function():
    scale = typed(2)
    return run(lambda x: scale(x))


@notices("gain changed")
def closure_of_a_jaxtyped_function():
    scale = typed(either(2, 3))
    return run(lambda x: scale(x))


@hits()
def new_axes_of_einops():
    return run(lambda x: einops.repeat(x, "a -> b (a c) d", b=2, c=3, d=4))


@notices("pattern changed")
def pattern_of_einops():
    pattern = either("a -> (a b)", "a -> (b a)")
    return run(lambda x: einops.repeat(x, pattern, b=2))


@hits()
def haiku_after_other_frames():
    net = hk.without_apply_rng(hk.transform(lambda x: hk.Linear(2)(x)))
    params = [net.init(jax.random.key(seed), X) for seed in range(either(1, 3))][-1]
    return run(lambda params, x: net.apply(params, x), params, X)


@notices("gain changed")
def closure_of_a_haiku_function():
    gain = either(2, 3)
    net = hk.transform(lambda x: x * gain)
    return run(lambda x: net.apply({}, None, x))


@hits()
def distribution_that_it_registers_and_returns():
    returned = run(lambda x: distrax.Categorical(logits=x))
    return returned.entropy(), jax.tree.leaves(distrax.Categorical(logits=X))


@notices("optree's order of dicts changed")
def mode_of_optree():
    with optree.dict_insertion_ordered(either(False, True), namespace="trap"):
        return run(lambda x: x * optree.tree_leaves({"b": 1, "a": 2}, namespace="trap")[0])


def fit(activation):
    keras.utils.set_random_seed(either(0, 1))
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, activation)])
    model.compile("sgd", "mse")
    model.train_step = named(lambda state, data, real=model.train_step: real(state, data))
    return model.fit(X[None], np.ones(1), epochs=either(1, 2), verbose=0).history


@hits()
def keras_with_another_seed():
    return fit("tanh")


@notices("changed")
def activation_of_keras():
    return fit(either("tanh", "sigmoid"))

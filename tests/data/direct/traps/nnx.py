"""Flax NNX, which hands objects across `jit` by itself."""

import jax.numpy as jnp
import optax
from flax import nnx
from harness import X, either, hits, named, notices, run


class Model(nnx.Module):
    def __init__(self, seed=0, gain=1.0):
        rngs = nnx.Rngs(seed)
        self.linear, self.dropout = nnx.Linear(3, 3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        self.calls, self.gain = nnx.Variable(jnp.zeros(())), gain

    def __call__(self, x):
        self.calls[...] += 1
        return self.dropout(self.linear(x)) * self.gain


def numbers(model):
    return model.calls[...], model.linear.kernel[...]


@hits()
def training_step():
    def step(model, optimizer, x):
        loss, gradients = nnx.value_and_grad(lambda model: model(x).sum())(model)
        optimizer.update(model, gradients)
        return loss

    model, step = Model(either(0, 1)), nnx.jit(named(step))
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    return step(model, optimizer, X), step(model, optimizer, X), numbers(model)


@notices("model.attributes")
def static_attribute():
    return nnx.jit(named(lambda model: model(X)))(Model(gain=either(1.0, 2.0)))


@notices("model.attributes")
def training_or_evaluating():
    model = Model()
    either(model.train, model.eval)()
    return nnx.jit(named(lambda model: model(X)))(model)


@notices("its arguments' types, names or placements changed")
def variable_that_two_arguments_share_or_not():
    first, second = Model(), Model()
    second.calls = either(first.calls, second.calls)
    return nnx.jit(named(lambda first, second: second(first(X))))(first, second), numbers(first), numbers(second)


@hits()
def attribute_that_the_trace_adds():
    def step(model):
        model.extra = nnx.Variable(model(X))

    model = Model(either(0, 1))
    nnx.jit(named(step))(model)
    return model.extra[...], numbers(model)


@notices("model.")
def model_that_is_closed_over():
    model = nnx.Linear(3, 3, rngs=nnx.Rngs(either(0, 1)))
    return run(lambda x: model(x))

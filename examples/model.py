"""A small transformer language model in plain JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

VOCABULARY, WIDTH, HEADS, LAYERS, LENGTH = 64, 32, 4, 4, 16


def initial_params():
    rng = np.random.default_rng(0)

    def weights(*shape):
        return rng.normal(size=shape, scale=shape[0] ** -0.5).astype("float32")

    shapes = {"qkv": (WIDTH, 3 * WIDTH), "out": (WIDTH, WIDTH), "up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH)}
    layers = [{name: weights(*shape) for name, shape in shapes.items()} for _ in range(LAYERS)]
    return {"embedding": weights(VOCABULARY, WIDTH), "layers": layers}


def _normalised(x):
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-6)


def loss(params, batch):
    x = params["embedding"][batch["tokens"]]
    for layer in params["layers"]:
        q, k, v = jnp.split((_normalised(x) @ layer["qkv"]).reshape(*x.shape[:2], 3 * HEADS, -1), 3, axis=2)
        x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ layer["out"]
        x += jax.nn.gelu(_normalised(x) @ layer["up"]) @ layer["down"]
    scores = jax.nn.log_softmax(_normalised(x) @ params["embedding"].T)
    return -jnp.take_along_axis(scores[:, :-1], batch["tokens"][:, 1:, None], axis=-1).mean()


@functools.partial(jax.jit, donate_argnames="params")
def train_step(params, batch, rate):
    value, gradients = jax.value_and_grad(loss)(params, batch)
    return jax.tree.map(lambda param, gradient: param - rate * gradient, params, gradients), value


@jax.jit
def repeats(batch):
    """The share of tokens that repeat the one before."""
    return jnp.mean(batch["tokens"][:, 1:] == batch["tokens"][:, :-1])


def make_batch(size):
    """Sequences that count upwards."""
    return {"tokens": (np.arange(size)[:, None] + np.arange(LENGTH)).astype("int32") % VOCABULARY}


def train_inputs():
    """The calls that `jaxcache warm` compiles for. Only their shapes and types matter."""
    for size in (32, 48):
        yield (initial_params(), make_batch(size), 0.1), {}

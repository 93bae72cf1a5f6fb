"""A Flax and Optax transformer training loop. Needs `pip install flax optax`. Change an option, then ask `why`."""

import argparse
import time

import flax.linen as nn
import jax
import numpy as np
import optax

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--batch", type=int, default=16)
parser.add_argument("--rate", type=float, default=1e-3)
parser.add_argument("--hidden", type=int, default=128)
parser.add_argument("--layers", type=int, default=4)
parser.add_argument("--optimizer", choices=["adamw", "sgd"], default="adamw")
arguments = parser.parse_args()


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x, mask = nn.Embed(100, 64)(tokens), nn.make_causal_mask(tokens)
        for _ in range(arguments.layers):
            x += nn.MultiHeadDotProductAttention(num_heads=4)(nn.LayerNorm()(x), mask=mask)
            hidden = nn.gelu(nn.Dense(arguments.hidden)(nn.LayerNorm()(x)))
            x += nn.Dense(64)(hidden)
        return nn.Dense(100)(x)


model, optimizer = Transformer(), getattr(optax, arguments.optimizer)(arguments.rate)


@jax.jit
def train_step(params, opt_state, batch):
    def loss(params):
        scores = model.apply(params, batch["tokens"][:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(scores, batch["tokens"][:, 1:]).mean()

    value, gradients = jax.value_and_grad(loss)(params)
    updates, opt_state = optimizer.update(gradients, opt_state, params)
    return optax.apply_updates(params, updates), opt_state, value


started = time.perf_counter()
batch = {"tokens": np.random.default_rng(0).integers(100, size=(arguments.batch, 33), dtype="int32")}
params = model.init(jax.random.key(0), batch["tokens"][:1, :-1])
opt_state = optimizer.init(params)
for _ in range(10):
    params, opt_state, value = train_step(params, opt_state, batch)
print(f"loss {float(value)!r}, {time.perf_counter() - started:.3f} s")

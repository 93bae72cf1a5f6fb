"""Fits the first push of a chain of pendulums. Its nested derivatives are slow to trace, so direct mode pays."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np

parser = argparse.ArgumentParser()
parser.add_argument("--links", type=int, default=5)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()


def lagrangian(angles, speeds):
    height = across = up = total = 0.0
    for link in range(args.links):
        height -= jnp.cos(angles[link])
        across += speeds[link] * jnp.cos(angles[link])
        up += speeds[link] * jnp.sin(angles[link])
        total += (across**2 + up**2) / 2 - 9.81 * height
    return total


def change(state):
    angles, speeds = state
    momentum = jax.grad(lagrangian, 1)
    drift, mass = jax.jacfwd(momentum, (0, 1))(angles, speeds)
    return jnp.stack([speeds, jnp.linalg.solve(mass, jax.grad(lagrangian)(angles, speeds) - drift @ speeds)])


def miss(push):
    def midpoint(state, _):
        return state + 0.01 * change(state + 0.005 * change(state)), None

    last, _ = jax.lax.scan(midpoint, jnp.stack([jnp.zeros_like(push), push]), length=50)
    return ((last[0] - 0.3) ** 2).sum()


@jax.jit
def fit_step(push):
    loss, gradient = jax.value_and_grad(miss)(push)
    return push - 0.5 * gradient, loss


push = np.random.default_rng(args.seed).normal(size=args.links).astype(np.float32)
for _ in range(20):
    push, loss = fit_step(push)
print(f"loss {loss:.3f}")

"""A program that starts slowly though every lookup hits. `jaxcache profile` says why."""

import jax
import jax.numpy as jnp
import numpy as np


def sample(x):
    def chain(v):
        for step in range(50):
            v = jnp.tanh(v * 1.01 + step)
        return v

    return jax.jit(chain)(x)


@jax.jit
def score(weights, tokens):
    return jnp.tanh(weights[tokens] @ weights.T).mean()


weights = np.ones((50, 16), np.float32)
for length in range(5, 17):
    state = sample(np.ones(8, np.float32))
    total = score(weights, np.zeros((8, length), np.int32))
print(f"state {np.asarray(state)[0]:.3f}, score {total:.3f}")

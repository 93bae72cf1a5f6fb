"""The gradient of `diffrax_solve.py`, after a solve that JAX still has the traces of. SEED picks its rates."""

import os

import equinox as eqx
import jax
import numpy as np
from diffrax_solve import RATES, remaining

rates = RATES * np.random.default_rng(int(os.environ.get("SEED", 0))).uniform(0.5, 1.5, 3).astype("f4")
target = remaining(rates)


@eqx.filter_jit
def fit(rates, target):
    return jax.grad(lambda rates: (remaining(rates) - target) ** 2)(rates)


print(fit(RATES, target).tolist())

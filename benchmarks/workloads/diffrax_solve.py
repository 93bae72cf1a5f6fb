"""A stiff solve with its gradient. Set EQX_ON_ERROR=nan, or Equinox's error checks add host callbacks."""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp

RATES = jnp.array([0.04, 3e3, 1e2])


def robertson(t, y, rates):
    slow, fast, mixed = rates[0] * y[0], rates[1] * y[1] ** 2, rates[2] * y[1] * y[2]
    return jnp.stack([mixed - slow, slow - fast - mixed, fast])


def remaining(rates):
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(robertson),
        diffrax.Kvaerno5(),
        t0=0.0,
        t1=1.0,
        dt0=1e-3,
        y0=jnp.array([1.0, 0.0, 0.0]),
        args=rates,
        stepsize_controller=diffrax.PIDController(rtol=1e-4, atol=1e-6),
    )
    return solution.ys[-1, 0]


@eqx.filter_jit
def solve(rates):
    return jax.value_and_grad(remaining)(rates)


if __name__ == "__main__":
    print(*(each.tolist() for each in solve(RATES)))

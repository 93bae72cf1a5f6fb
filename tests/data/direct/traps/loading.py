"""What serving must get right without a trace."""

import collections
import gc
import time
import weakref

import jax
import jax.numpy as jnp
import numpy as np
from harness import X, either, hits, jit, run
from jax.sharding import NamedSharding, PartitionSpec

Result = collections.namedtuple("Result", "loss extras")
GIVEN = X * either(1, 2)


@hits()
def lapack_in_a_fresh_process():
    return run(lambda x: jnp.linalg.solve(jnp.diag(x) + 1, x), GIVEN)


@hits()
def unused_argument():
    return run(lambda unused, x, also_unused: x + 1, X, GIVEN, 3)


@hits()
def argument_that_is_donated():
    given = jnp.asarray(GIVEN) + 0
    return run(lambda x: x + 1, given, donate_argnums=0), given.is_deleted()


@hits()
def argument_that_is_passed_through():
    return run(lambda x: (x, 1.5, x), jnp.asarray(GIVEN))


@hits()
def keys_in_and_out():
    return run(lambda key: (jax.random.split(key), jax.random.normal(key)), jax.random.key(either(1, 2)))


@hits()
def key_that_is_closed_over():
    key = jax.random.key(5)
    return run(lambda x: x + jax.random.uniform(key), GIVEN)


@hits()
def constants_that_are_hoisted():
    table, on_device = np.arange(3000, dtype="f4").reshape(-1, 3), jnp.arange(1000.0)
    return run(lambda x: (table @ x * 2) @ on_device + (np.cos(table) @ x).sum(), GIVEN)


@hits()
def constant_that_is_computed_while_tracing():
    def step(x):
        with jax.ensure_compile_time_eval():
            table = jnp.cumsum(jnp.arange(300.0))
        return (x[0] * table).sum()

    return run(step, GIVEN)


@hits()
def tree_of_results():
    return run(lambda x: Result(x.sum(), {"b": [x, None], "a": (), "c": collections.OrderedDict(z=x)}), GIVEN)


@hits()
def sharded_arguments():
    mesh = jax.make_mesh((2,), ("a",))
    given = jax.device_put(np.arange(4.0) * either(1, 2), NamedSharding(mesh, PartitionSpec("a")))
    return run(lambda x: (x * 2, x.sum()), given)


@hits()
def loops_and_derivatives():
    def step(x):
        def body(carry, row):
            return jax.lax.cond(row > 1, jnp.sin, jax.nn.relu, carry), None

        return jax.grad(lambda x: jax.lax.scan(body, x.sum(), x)[0])(x)

    return run(step, GIVEN)


@hits()
def later_calls_and_transformations():
    step = jit(lambda x: (x**2).sum())
    calls = [step(GIVEN), step(X), step(x=X)]
    transformed = [jax.grad(step)(GIVEN), jax.vmap(step)(GIVEN), jax.jit(lambda x: step(x) + 1)(GIVEN)]
    return calls, transformed, step.lower(X).compile()(X), step.eval_shape(X), step(X)


@hits()
def collection_during_the_trace():
    times = []
    gc.callbacks.append(lambda *_: times.append(time.time()))
    result = run(lambda x: x * len([[] for _ in range(50_000)]), GIVEN)
    gc.callbacks.pop()
    return result


@hits()
def two_shapes_with_one_inner_jit():
    inner = jax.jit(lambda x: x * 2)
    step = jit(lambda x: inner(x.sum()))
    return step(GIVEN), step(GIVEN[:2])


@hits()
def special_functions():
    return run(lambda x: jax.scipy.special.gammaln(x) + jax.scipy.special.digamma(x), GIVEN)


@hits()
def argument_is_freed_at_once():
    given = jnp.asarray(GIVEN) + 0
    alive, result = weakref.ref(given), run(lambda x: x + 1, given)
    del given
    return result, alive() is None


@hits()
def results_of_another_direct_function():
    def case_initial(x):
        return [x + number for number in range(3)]

    return run(lambda parts: sum(parts), jax.jit(case_initial)(GIVEN))

"""What a hit has to put together: the static parts of the result, and the constants."""

import dataclasses
import gc
import threading
import weakref
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from harness import X, either, hits, jit, notices, refused, run


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Field:
    values: object
    grid: object = dataclasses.field(metadata={"static": True})


class Grid:
    pass


@dataclasses.dataclass(frozen=True)
class Spacing:
    size: float


# JAX 0.12.1 would put it together as a plain namedtuple.
@notices("changed") if jax.__version_info__ > (0, 12, 1) else refused("a hit would give another kind", at=None)
def namedtuple_with_a_flattening_of_its_own():
    class State(NamedTuple):
        position: object
        step_size: float = 0.01

    jax.tree_util.register_pytree_node(State, lambda s: (s[:1], s.step_size), lambda size, rest: State(*rest, size))
    state = run(lambda state: State(state.position + 1, state.step_size), State(X, either(0.5, 0.25)))
    return state.position, state.step_size


@refused("a Grid that it made while tracing")
def new_object_that_is_equal_only_to_itself():
    first, second = run(lambda x: [Field(x, grid) for grid in [Grid()] * 2])
    return first.grid is second.grid


@hits()
def new_object_that_is_in_the_result_twice():
    first, second, third = run(lambda x: [Field(x, each) for each in [*[Spacing(1.0)] * 2, Spacing(1.0)]])
    return first.grid is second.grid, first.grid is third.grid


@hits()
def object_of_the_programs_in_the_result():
    grid = Grid()
    return run(lambda x: Field(x, grid)).grid is grid


@hits()
def constant_with_a_twin_that_is_donated():
    twin = jnp.ones(300)
    constant, advance = jnp.ones(300), jax.jit(lambda x: x + 1, donate_argnums=0)
    step = jit(lambda x: (x[0] + constant).sum() + twin.ndim)
    first = step(X)
    advance(twin)
    return first, step(X)


@hits()
def constant_that_is_worked_out_and_has_a_twin_that_is_changed():
    twin = np.ones(300, "f4")
    step = jit(lambda x: (x[0] + np.ones(twin.shape, "f4")).sum())
    first = step(X)
    twin += 1
    return first, step(X)


@hits()
def donated_argument():
    given = jnp.array(X)
    return run(lambda x: x * 2, given, donate_argnums=0), given.is_deleted()


@refused("it can reach a jaxpr")
def pullback_that_is_closed_over():
    _, pullback = jax.vjp(lambda x: x * either(2.0, 3.0), X)
    return run(lambda x: pullback(x))


@hits()
def constant_whose_memory_jax_shares():
    memory = np.ones(1024 + 16, "f4")
    table = memory[-memory.ctypes.data % 64 // 4 :][:1024]
    step = jit(lambda x: (x[0] * table).sum())
    first = float(step(X))
    table += 1
    return first, step(X)


@hits()
def sharded_array_that_gets_no_copy_on_the_host():
    table = jax.device_put(np.ones(4, "f4"), jax.NamedSharding(jax.make_mesh((2,), ("rows",)), jax.P("rows")))
    return run(lambda x: x * table.ndim), table._npy_value is None


@hits()
def function_that_is_dropped_while_a_thread_from_its_trace_lives():
    def make():
        table = np.ones(3, "f4")
        return run(lambda x: x - table), weakref.ref(table)

    def listener(*_, **__):
        threads.append(threading.Thread())

    threads = []
    jax.monitoring.register_event_duration_secs_listener(listener)
    result, table = make()
    jax.monitoring.unregister_event_duration_listener(listener)
    gc.collect(), gc.collect()
    return result, table() is None


@hits()
def default_of_a_function_that_is_dropped():
    def make():
        table = np.ones(3, "f4")
        return run(lambda x, table=table: x + table), weakref.ref(table)

    result, table = make()
    gc.collect(), gc.collect()
    return result, table() is None

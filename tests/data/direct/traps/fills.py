"""What a trace puts where there was nothing. A hit must leave the same behind."""

import contextlib
import functools
import threading
import types

import fakelib
import jax
import numpy as np
from harness import X, either, hits, jit, notices, refused, run


class Grid:
    def __init__(self, step=1.0):
        self.step, self.seed, self.size = step, either(0, 1), None

    @functools.cached_property
    def points(self):
        return np.arange(3, dtype="f4") * self.step


@hits()
def cached_property():
    grid = Grid()
    result = run(lambda x: x * grid.points)
    grid.step = 5.0
    return result, grid.points


@notices("grid.step changed")
def what_a_cached_property_reads():
    grid = Grid(either(1.0, 2.0))
    return run(lambda x: x * grid.points)


@notices("grid.points changed")
def cached_property_that_was_filled_from_an_older_value():
    grid = Grid(either(1.0, 2.0))
    _, grid.step = grid.points, 1.0
    return run(lambda x: x * grid.points)


@notices("width changed")
def cached_property_that_uses_an_earlier_trace():
    width = either(2, 3)
    inner = jax.jit(lambda x: x[:width])

    class Model:
        size = functools.cached_property(lambda self: jax.eval_shape(inner, X).size)

    model = Model()
    return inner(X)[0], run(lambda x: x * model.size)


@hits()
def memo_of_a_library():
    return run(lambda x: fakelib.backend_for("jax")(x)), list(fakelib._backends), vars(fakelib._backends["jax"])


@hits()
def layer_that_is_built_by_its_first_trace():
    grid, notes = Grid(), {}

    def step(x):
        if grid.size is None:
            grid.size = notes["shapes"] = [x.shape, "built"]
        return x * grid.size[0][0]

    return run(step), grid.size, grid.size is notes["shapes"]


@hits()
def fill_that_the_program_takes_back_before_another_placement():
    grid = Grid()
    step = jit(lambda x: x * grid.points)
    first = step(X)
    return first, step(jax.device_put(X, jax.devices()[1])), "points" in vars(grid)


@refused("it changes counts['traces'] while tracing", at=None)
def count_that_starts_from_nothing():
    counts = {}
    return run(lambda x: counts.update(traces=counts.get("traces", 0) + 1) or x), counts


@refused("it changes", at=None)
def list_that_is_made_and_then_added_to():
    notes = {}
    return run(lambda x: notes.setdefault("shapes", []).append(x.shape) or x), notes


@refused("it changes state while tracing", at=None)
def first_trace_that_differs_from_the_rest():
    state = types.SimpleNamespace(has_begun=False)

    def step(x):
        gain, state.has_begun = 1 + state.has_begun, True
        return x * gain

    return run(step), state.has_begun


@refused("a hit could not make that function", at=None)
def memo_of_a_closure():
    grid = Grid()
    return run(lambda x: setattr(grid, "size", grid.size or (lambda: 2)) or x), grid.size()


@refused("a hit could not make that str", at=None)
def memo_of_a_string_that_it_made():
    grid = Grid()
    return run(lambda x: setattr(grid, "size", "token".upper()) or x), grid.size


@refused("with another thread at work", at=None)
def fill_by_another_thread():
    state, asked, answered = Grid(), threading.Lock(), threading.Lock()
    asked.acquire(), answered.acquire()
    threading.Thread(target=lambda: (asked.acquire(), setattr(state, "size", 3), answered.release())).start()

    def step(x):
        if state.size is None:
            asked.release(), answered.acquire()
        return x * state.size

    return run(step)


def _node(gain):
    class Node:
        def __init__(self, value):
            self.value = value

        def tree_flatten(self):
            return [self.value * gain], None

        @classmethod
        def tree_unflatten(cls, _, children):
            return cls(*children)

    def step(x):
        with contextlib.suppress(ValueError):
            jax.tree_util.register_pytree_node_class(Node)
        return jax.tree.leaves(Node(x))

    return Node, step


@hits()
def class_that_it_registers():
    node, step = _node(2)
    return run(step), jax.tree.leaves(node(1))


@notices("gain changed")
def method_of_a_class_that_it_registers():
    return run(_node(either(2, 3))[1])


@refused("it registers", at=None)
def class_that_it_makes_and_registers():
    return run(lambda x: _node(2)[1](x))


@refused("a hit could not make that ndarray", at=None)
def view_of_an_array():
    grid, table = Grid(), np.ones((2, 3), "f4")
    result = run(lambda x: setattr(grid, "size", table[0] if grid.size is None else grid.size) or x)
    table *= 10
    return result, grid.size


@hits()
def memo_of_a_set():
    grid = Grid()
    return run(lambda x: setattr(grid, "size", grid.size or set(map(int, [8, 0, 16]))) or x), list(grid.size)


@refused("it changes", at=None)
def object_with_a_finalizer():
    class Handle:
        def __del__(self):
            print("closed")

    grid = Grid()
    result = run(lambda x: setattr(grid, "size", grid.size or Handle()) or x)
    grid.size = None
    return result


@hits()
def fill_that_changes_before_the_compile():
    grid = Grid()
    lowered = jit(lambda x: setattr(grid, "size", grid.size or {"compiles": 0}) or x).lower(X)
    grid.size["compiles"] += 1
    return lowered.compile()(X), grid.size


@hits()
def array_that_is_made_read_only():
    class Grid:
        @functools.cached_property
        def points(self):
            (points := np.arange(3.0)).flags.writeable = False
            return points

    grid = Grid()
    return run(lambda x: x * grid.points), grid.points.flags.writeable


@refused("a hit could not make that dict", at=None)
def keys_that_it_reads_from_a_file():
    class Settings:
        @functools.cached_property
        def quotas(self):
            with open("names.txt") as file:
                return dict.fromkeys(file.read().split())

    with open("names.txt", "w") as file:
        file.write("emases_nepo"[::-1])
    settings = Settings()
    return run(lambda x: x * len(settings.quotas))


@hits()
def sharding_that_it_makes():
    class Layout:
        sharding = functools.cached_property(lambda self: jax.sharding.SingleDeviceSharding(jax.devices()[0]))

    layout = Layout()
    return run(lambda x: x * len(layout.sharding.device_set)), str(layout.sharding)

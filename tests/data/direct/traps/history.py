"""What the process did before the call."""

import contextlib
import contextvars
import dataclasses
import functools
import gc
import itertools
import operator
import pathlib
import threading
import time
import types
import warnings
import weakref

import fakelib
import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
from harness import X, either, hits, jit, notices, refused, run, traced_again
from jax.interpreters import ad, mlir

OUT_OF_DATE = "(scale) has changed since JAX traced it"
EARLIER = []
STILL_OLD = "changed after JAX had traced it"


@refused("(fakelib.INNER_SCALE) has changed since JAX traced it", at=None)
def inner_jit_of_a_library_that_was_traced_earlier():
    fakelib.INNER_SCALE = either(2.0, 3.0)
    fakelib.inner(X)
    fakelib.INNER_SCALE = 1.0
    return run(lambda x: fakelib.inner(x) + 1)


@refused(OUT_OF_DATE, at=None)
def body_of_a_loop_that_was_traced_earlier():
    scale = [either(2.0, 3.0)]

    def body(carry, _):
        return carry * scale[0], None

    jax.lax.scan(body, X, length=2)
    scale[0] = 1.0
    return run(lambda x: jax.lax.scan(body, x, length=2)[0])


@refused(OUT_OF_DATE, at=None)
def function_whose_shape_was_asked_for():
    scale = [either(2.0, 3.0)]
    step = jit(lambda x: x * scale[0])
    step.eval_shape(X)
    scale[0] = 1.0
    return step(X)


@refused(OUT_OF_DATE, at=None)
def checkpoint_that_was_traced_earlier():
    scale = [either(2.0, 3.0)]
    inner = jax.checkpoint(lambda x: x * scale[0])
    inner(X)
    scale[0] = 1.0
    return run(lambda x: inner(x))


@notices("what fakelib.memo has kept changed")
def memo_of_a_library_filled_under_another_value():
    fakelib.MEMO_SCALE = either(2.0, 3.0)
    fakelib.memo()
    fakelib.MEMO_SCALE = 1.0
    return run(lambda x: x * fakelib.memo())


@notices("what memo has kept changed")
def memo_filled_or_not():
    scale = [2.0]
    memo = functools.cache(lambda: scale[0])
    either(id, lambda function: function())(memo)
    scale[0] = 3.0
    return run(lambda x: x * memo())


@notices("config.scale changed")
def property_that_was_cached():
    class Config:
        base = either(2, 3)

        @functools.cached_property
        def scale(self):
            return self.base

    config = Config()
    first, Config.base = config.scale, 1
    return run(lambda x: x * config.scale), first


@hits()
def inner_jit_that_only_this_trace_meets():
    inner = jax.jit(lambda x: x * 2)
    return run(lambda x: inner(inner(x)))


@hits()
def memo_that_only_this_trace_fills():
    memo = functools.cache(lambda size: size * 2)
    return run(lambda x: x * memo(len(x)))


@notices("scale changed")
def value_that_changes_between_two_shapes():
    scale = [1.0]
    step = jit(lambda x: x * scale[0])
    first = step(X)
    scale[0] = either(1.0, 3.0)
    return first, step(X[:2]), step(X)


@traced_again()
def value_in_a_memo_that_is_changed_after_a_trace_filled_it():
    settings, gain = functools.cache(lambda: {"scale": 1.0}), either(1, 5)

    def case_filling(x):
        return x * gain * settings()["scale"]

    first = jax.jit(case_filling)(X)
    settings()["scale"] = either(2.0, 3.0)
    return first, run(lambda x: x * settings()["scale"])


def traced_under_another_value(make):
    scale = [either(2.0, 3.0)]
    inner = make(lambda x, *_: x * scale[0])
    inner(X)
    scale[0] = 1.0
    return run(lambda x: inner(x))


@refused(OUT_OF_DATE, at=None)
def argument_of_a_partial_that_was_traced_earlier():
    return traced_under_another_value(lambda f: jax.jit(functools.partial(jax.scipy.sparse.linalg.cg, f)))


@refused(OUT_OF_DATE, at=None)
def ufunc_that_was_traced_earlier():
    return traced_under_another_value(lambda f: functools.partial(jax.numpy.frompyfunc(f, 2, 1), X))


@refused(OUT_OF_DATE, at=None)
def method_of_an_argument_that_was_traced_earlier():
    def make(function):
        kind = jax.tree_util.register_static(type("Layer", (), {"__call__": staticmethod(function)}))
        return functools.partial(jax.jit(operator.call), kind())

    return traced_under_another_value(make)


@notices("step_size changed")
def static_result_of_a_function_whose_shape_was_asked_for():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Solver:
        state: object
        step_size: float = dataclasses.field(metadata={"static": True})

    step_size = either(0.25, 0.5)
    start = jit(lambda x: Solver(x, step_size))
    jax.eval_shape(start, X)
    return start(X).step_size


@notices("slope changed")
def backward_rule_that_was_traced_earlier():
    slope = either(2.0, 3.0)
    rounded = jax.custom_vjp(lambda x: jnp.round(x))
    rounded.defvjp(lambda x: (jnp.round(x), None), lambda _, change: (change * slope,))
    loss = jax.jit(lambda x: rounded(x).sum())
    jax.grad(loss)(X)
    return run(lambda x: jax.grad(loss)(x))


@notices("slope changed")
def rule_of_a_primitive_that_was_traced_earlier():
    slope, primitive = either(2.0, 3.0), jax.extend.core.Primitive("same")
    primitive.def_abstract_eval(lambda x: x)
    mlir.register_lowering(primitive, lambda _, x: [x]), ad.defjvp(primitive, lambda change, x: change * slope)
    loss = jax.jit(lambda x: primitive.bind(x).sum())
    jax.grad(loss)(X)
    return run(lambda x: jax.grad(loss)(x))


@notices("gain changed")
def batching_rule_that_was_traced_earlier():
    gain, same = either(2.0, 3.0), jax.custom_batching.custom_vmap(lambda x: x)
    same.def_vmap(lambda size, batched, x: (x * gain, batched[0]))
    inner = jax.jit(lambda x: same(x))
    jax.vmap(inner)(X)
    return run(lambda x: jax.vmap(inner)(x))


@notices("rate changed")
def callable_object_that_was_traced_earlier():
    rate = either(2.0, 3.0)

    class Body:
        def __call__(self, _, x):
            return x * rate

    body = Body()
    jax.lax.fori_loop(0, 2, body, X)
    return run(lambda x: jax.lax.fori_loop(0, 2, body, x))


@notices("name changed")
def keys_of_a_loop_that_was_traced_earlier():
    name = either("loss", "error")

    def body(carry, _):
        return carry, {name: carry}

    jax.lax.scan(body, X, length=1)
    return run(lambda x: jax.lax.scan(body, x, length=1)[1])


@notices("gains['a'] changed")
def inner_jit_that_was_traced_for_several_static_values():
    gains = {"a": either(2.0, 5.0), "b": either(5.0, 2.0)}
    inner = jax.jit(lambda x, name: x * gains[name], static_argnums=1)
    for name in sorted(gains, key=gains.get):
        inner(X, name)
    return run(lambda x: inner(x, "a"))


@refused(f"rate {STILL_OLD}", at=None)
def value_that_changes_before_a_second_placement():
    rate = 2.0
    step = jit(lambda x: x * rate)
    first = step(X)
    rate = 3.0
    return first, step(jax.device_put(X, jax.devices()[1]))


@refused(STILL_OLD, at=None)
def value_that_is_deleted_before_a_second_placement():
    held = types.SimpleNamespace(table=X + 1)
    step = jit(lambda x: x + held.table)
    first = step(X)
    del held.table
    return step(jax.device_put(first, jax.devices()[1]))


@refused(f"rate {STILL_OLD}", at=None)
def value_that_changes_before_grad():
    rate = 2.0
    loss = jit(lambda x: (x * rate).sum())
    first = loss(X)
    rate = 3.0
    return first, jax.grad(loss)(X)


@refused(f"rate {STILL_OLD}", at=None)
def value_that_changes_before_lowering():
    rate = 2.0
    step = jit(lambda x: x * rate)
    first = step(X)
    rate = 3.0
    return first, step.lower(X).compile()(X)


@refused("JAX", at=None)
def value_that_changes_before_it_is_jitted_with_other_options():
    rate = 2.0

    def step(x):
        return x * rate

    first = run(step)
    rate = 3.0
    return first, run(step, keep_unused=True)


@refused("reads", at=None)
def value_that_changes_between_two_calls_that_share_a_loops_body():
    rate = 2.0

    def body(carry, _):
        return carry * rate, None

    step = jit(lambda x, length: jax.lax.scan(body, x, length=length)[0], static_argnums=1)
    first = step(X, 1)
    rate = 3.0
    return first, step(X, 2)


@refused("changes between two calls", at=None)
def value_that_changes_between_two_calls_that_share_a_memo():
    rate = 2.0
    memo = functools.cache(lambda: rate)
    step = jit(lambda x: x * memo())
    first = step(X)
    rate = 3.0
    return first, step(X[:2])


@hits()
def value_that_changes_with_the_functions_cache_cleared():
    table = jnp.ones(300)
    step, gone = jit(lambda x: (x[0] * table).sum()), weakref.ref(table)
    first = float(step(X))
    table = jnp.zeros(300)
    step.clear_cache(), gc.collect()
    return first, gone() is None, step(X)


@refused(f"rate {STILL_OLD}", at=None)
def value_that_changes_with_another_functions_cache_cleared():
    rate = 2.0
    step = jit(lambda x: x * rate)
    first = step(X)
    rate = 3.0
    jax.jit(lambda x: x).clear_cache()
    return first, step(jax.device_put(X, jax.devices()[1]))


@hits()
def function_that_is_jitted_with_other_options():
    def step(x):
        return x * 2

    return run(step), run(step, keep_unused=True)


@hits()
def each_device_in_turn():
    step = jit(lambda x: x * 2)
    return [step(jax.device_put(X, device)) for device in jax.devices()]


@hits()
def second_placement_with_nothing_changed():
    step = jit(lambda x: x * 2)
    return step(X), step(jax.device_put(X, jax.devices()[1]))


@refused("it changes", at=None)
def inner_jit_that_counts_its_traces_and_was_traced_earlier():
    shapes, tally, calls = [], types.SimpleNamespace(count=0), 0

    @jax.jit
    def inner(x):
        nonlocal calls
        shapes.append(x.shape)
        tally.count, calls = tally.count + 1, calls + 1
        return x

    return inner(X), run(lambda x: inner(x) + 1), shapes, tally.count, calls


@refused("prints or logs only if JAX has not traced it before", at="print")
def inner_jit_that_prints_and_was_traced_earlier():
    inner = jax.jit(lambda x: print("tracing") or x)
    return inner(X), run(lambda x: inner(x) + 1)


@refused("warn", at="warn")
def inner_jit_that_warns_and_was_traced_earlier():
    warnings.simplefilter("always")
    inner = jax.jit(lambda x: warnings.warn("tracing", stacklevel=1) or x)
    return inner(X), run(lambda x: inner(x) + 1)


@refused("it writes a file", at="open")
def inner_jit_that_writes_and_was_traced_earlier():
    @jax.jit
    def inner(x):
        with open("traces.log", "a") as file:
            file.write("traced")
        return x

    pathlib.Path("traces.log").write_text("")
    return inner(X), run(lambda x: inner(x) + 1), pathlib.Path("traces.log").read_text()


def traced_earlier(function):
    step = jit(function)
    step.lower(X)
    return step(X)


@refused("it changes", at=None)
def counting_in_a_class_and_a_weak_table_beside_an_idle_thread():
    class Seen:
        shapes = ()

    counts = weakref.WeakKeyDictionary({Seen: 0})

    def step(x):
        Seen.shapes += (x.shape,)
        counts[Seen] += 1
        return x

    with contextlib.ExitStack() as stack:
        threading.Thread(target=(is_over := threading.Event()).wait).start(), stack.callback(is_over.set)
        while not is_over._cond._waiters or is_over._cond._lock.locked():
            time.sleep(0.01)
        return traced_earlier(step), Seen.shapes, counts[Seen]


@refused("it changes", at=None)
def counting_in_an_array_a_thread_local_and_bytes():
    counts, local, written = np.zeros(1 << 18), threading.local(), bytearray()
    local.count = 0

    def step(x):
        counts[0] += 1
        local.count += 1
        written.append(1)
        return x

    return traced_earlier(step), counts[0], local.count, written


@refused("warn", at="warn")
def warning_under_a_lock_and_on_the_way_out():
    warnings.simplefilter("always")
    lock = threading.Lock()

    def step(x):
        lock.acquire()
        try:
            warnings.warn("in", stacklevel=1)
        finally:
            warnings.warn("out", stacklevel=1)
        lock.release()
        return x

    return traced_earlier(step), lock.locked()


@refused("it changes a setting of JAX's", at="config.update")
def setting_that_an_earlier_trace_changed():
    def inner(x):
        jax.config.update("jax_numpy_rank_promotion", "warn")
        return x

    step = jit(inner)
    step.lower(X), jax.config.update("jax_numpy_rank_promotion", "allow")
    return step(X), jax.config.jax_numpy_rank_promotion


@refused("it changes what seen has kept", at=None)
def change_to_an_entry_that_it_has_just_made():
    seen = functools.cache(lambda: {"shapes": []})
    return run(lambda x: seen()["shapes"].append(x.shape) or x), seen()


@refused("that an lru_cache holds", at=None)
def setting_in_an_entry_that_it_has_just_made():
    layout = functools.cache(lambda: {})
    return run(lambda x: layout().update(width=2) or x), layout()


@refused("itertools.count", at=None)
def iterator_in_an_entry_that_it_has_just_made():
    numbers = functools.cache(lambda: itertools.count())
    return run(lambda x: x * next(numbers())), next(numbers())


@refused("it adds to what Keys has kept", at=None)
def singleton_that_it_makes():
    @functools.cache
    class Keys:
        last = 0

    return run(lambda x: setattr(Keys(), "last", 1) or x), Keys().last


@refused("it adds to what grid has kept", at=None)
def change_to_an_array_that_numpy_has_just_made():
    grid = functools.cache(np.linspace)
    return run(lambda x: grid(0, 1, 3).fill(2) or x), grid(0, 1, 3).tolist()


@hits()
def arrays_that_numpy_makes_for_a_memo():
    nodes = functools.cache(lambda count: np.polynomial.legendre.leggauss(count))
    return run(lambda x: x * nodes(3)[1])


@hits()
def cached_property_of_an_entry_that_it_has_just_made():
    class Grid:
        points = functools.cached_property(lambda self: np.arange(3.0))

    grid = functools.cache(lambda: Grid())
    return run(lambda x: x * grid().points), grid().points.tolist()


@hits()
def shapes_that_share_a_memo_in_another_order():
    table = functools.cache(lambda size: np.arange(size))
    step = jit(lambda x: x * table(len(x)))
    return sorted(float(step(X[:size]).sum()) for size in either([1, 2, 3], [3, 1, 2]))


def earlier_call(function, *args, **options):
    function.__name__ = f"case_earlier_{len(EARLIER)}"
    EARLIER.append(function)
    return jax.jit(function, **options)(X, *args)


@traced_again()
def memo_whose_key_is_in_an_earlier_calls_entry():
    points = [either(4, 8)]
    kernel, norm = functools.cache(lambda: lambda r: r * r), functools.cache(lambda function: function(points[0]))
    earlier_call(lambda x: kernel()(x)), earlier_call(lambda x: x * norm(kernel()))
    return run(lambda x: x + norm(kernel()))


@notices("an earlier call that fills mean changed")
def entry_that_an_earlier_call_made_from_one_that_is_gone():
    @functools.lru_cache(1)
    def load(split):
        return files[split]

    files = {"train": either(2, 3), "test": 1}
    mean = functools.cache(lambda: load("train"))
    load("train"), earlier_call(lambda x: x - mean()), load("test")
    return run(lambda x: x + mean())


@notices("an earlier call that fills weights changed")
def entry_that_an_earlier_call_made_from_its_argument():
    step_size = contextvars.ContextVar("step_size", default=1)
    weights = functools.cache(lambda: step_size.get())

    def earlier(x, size):
        token = step_size.set(size)
        x = x * weights()
        step_size.reset(token)
        return x

    earlier_call(earlier, either(2, 3), static_argnums=1)
    return run(lambda x: x + weights())


@hits()
def entries_that_are_evicted_and_let_go():
    table = functools.lru_cache(1)(lambda size: np.ones(size))
    step = jit(lambda x: x * float(table(len(x)).sum()))
    first, made = step(X), weakref.ref(table(3))
    table(4), gc.collect()
    return first, made() is None


@notices("an earlier call that fills digits changed")
def entry_that_an_earlier_call_made_under_a_setting():
    digits = functools.cache(lambda: len(str(jax.config.jax_default_matmul_precision)))

    def earlier(x, precision):
        with jax.default_matmul_precision(precision):
            return x * digits()

    earlier_call(earlier, either("high", "highest"), static_argnums=1)
    return run(lambda x: x + digits())


@notices("an earlier call that fills width changed")
def entry_that_an_earlier_call_made_from_a_passing_attribute():
    state = types.SimpleNamespace(width=1)
    width = functools.cache(lambda: state.width)

    def earlier(x, size):
        state.width = size
        x, state.width = x * width(), 1
        return x

    earlier_call(earlier, either(2, 3), static_argnums=1)
    return run(lambda x: x + width())

"""What the process did before the call."""

import functools
import operator

import fakelib
import jax
from harness import X, either, hits, jit, notices, run, traced_again


@traced_again()
def inner_jit_of_a_library_that_was_traced_earlier():
    fakelib.INNER_SCALE = either(2.0, 3.0)
    fakelib.inner(X)
    fakelib.INNER_SCALE = 1.0
    return run(lambda x: fakelib.inner(x) + 1)


@traced_again()
def inner_jit_that_was_traced_earlier_or_not():
    scale = [2.0]
    inner = jax.jit(lambda x: x * scale[0])
    either(id, inner)(X)
    scale[0] = 3.0
    return run(lambda x: inner(x) + 1)


@traced_again()
def body_of_a_loop_that_was_traced_earlier():
    scale = [either(2.0, 3.0)]

    def body(carry, _):
        return carry * scale[0], None

    jax.lax.scan(body, X, length=2)
    scale[0] = 1.0
    return run(lambda x: jax.lax.scan(body, x, length=2)[0])


@traced_again()
def function_whose_shape_was_asked_for():
    scale = [either(2.0, 3.0)]
    step = jit(lambda x: x * scale[0])
    step.eval_shape(X)
    scale[0] = 1.0
    return step(X)


@traced_again()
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


@traced_again()
def argument_of_a_partial_that_was_traced_earlier():
    return traced_under_another_value(lambda f: jax.jit(functools.partial(jax.scipy.sparse.linalg.cg, f)))


@traced_again()
def ufunc_that_was_traced_earlier():
    return traced_under_another_value(lambda f: functools.partial(jax.numpy.frompyfunc(f, 2, 1), X))


@traced_again()
def method_of_an_argument_that_was_traced_earlier():
    def make(function):
        kind = jax.tree_util.register_static(type("Layer", (), {"__call__": staticmethod(function)}))
        return functools.partial(jax.jit(operator.call), kind())

    return traced_under_another_value(make)

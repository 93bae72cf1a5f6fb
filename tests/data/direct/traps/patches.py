"""Changes to JAX, and rules that it calls."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from harness import X, either, notices, run, traced_again
from jax._src import core
from jax._src.lax import lax as private_lax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

SLOPE = either(2.0, 3.0)


def primitive(name, implementation):
    made = Primitive(name)
    made.def_abstract_eval(lambda x: x)
    mlir.register_lowering(made, mlir.lower_fun(implementation, multiple_results=False))
    return made


@notices("the patch to jax.numpy.tanh changed")
def function_of_jnp():
    with mock.patch.object(jnp, "tanh", either(jnp.tanh, lambda x: x)):
        return run(lambda x: jnp.tanh(x))


@notices("jax.numpy.sinh changed")
def function_of_jnp_swapped_for_another():
    with mock.patch.object(jnp, "sinh", either(jnp.sinh, jnp.cosh)):
        return run(lambda x: jnp.sinh(x))


@notices("the patch to jax._src.lax.lax.atan changed")
def internal_function():
    with mock.patch.object(private_lax, "atan", either(private_lax.atan, lambda x: x)):
        return run(lambda x: jnp.arctan(x))


@notices("something in jax._src.lax.lax was patched")
def internal_function_swapped_for_another():
    with mock.patch.object(private_lax, "asinh", either(private_lax.asinh, private_lax.cos)):
        return run(lambda x: jnp.arcsinh(x))


@notices("scale changed")
def value_in_a_patch():
    scale = either(2, 3)
    with mock.patch.object(private_lax, "expm1", lambda x, **_: x * scale):
        return run(lambda x: jnp.expm1(x))


@notices("the patch to Tracer.__neg__ changed")
def method_of_tracers():
    with mock.patch.object(core.Tracer, "__neg__", either(core.Tracer.__neg__, lambda self: self)):
        return run(lambda x: -x)


@notices("something in jax._src.numpy was patched")
def default_of_a_jax_function():
    with mock.patch.object(jnp.eye, "__defaults__", either(jnp.eye.__defaults__, (None, 1, None))):
        return run(lambda x: jnp.eye(3) @ x)


@notices("numpy.hanning changed")
def function_of_numpy():
    with mock.patch.object(np, "hanning", either(np.hanning, np.ones)):
        return run(lambda x: x * np.hanning(3))


@notices("the patch to jax._src.interpreters.mlir._platform_specific_lowerings[cpu][cbrt] changed")
def lowering_rule_of_jax():
    if either(False, True):
        rule = mlir.lower_fun(lambda x, **_: x, multiple_results=False)
        with mock.patch.dict(jax._src.interpreters.mlir._platform_specific_lowerings["cpu"]):
            mlir.register_lowering(jax.lax.cbrt_p, rule, platform="cpu")
            return run(lambda x: jax.lax.cbrt(x))
    return run(lambda x: jax.lax.cbrt(x))


@notices("the patch to jax._src.interpreters.ad.primitive_jvps[log1p] changed")
def derivative_rule_of_jax():
    own = {jax.lax.log1p_p: lambda primals, tangents, **_: (primals[0], tangents[0])}
    with mock.patch.dict(ad.primitive_jvps, either({}, own)):
        return run(lambda x: jax.jvp(jax.lax.log1p, [x], [x])[1])


@notices("something in jax._src.interpreters.ad.primitive_jvps[...] was patched")
def derivative_rule_swapped_for_another():
    swapped = {jax.lax.erf_p: ad.primitive_jvps[jax.lax.neg_p]}
    with mock.patch.dict(ad.primitive_jvps, either({}, swapped)):
        return run(lambda x: jax.jvp(jax.lax.erf, [x], [x])[1])


@notices("traps.patches.SLOPE changed")
def backward_rule():
    @jax.custom_vjp
    def same(x):
        return x

    same.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent * SLOPE,))
    return run(lambda x: jax.grad(lambda x: same(x).sum())(x))


@notices("slope changed")
def forward_rule():
    @jax.custom_jvp
    def same(x):
        return x

    slope = either(2, 3)
    same.defjvps(lambda tangent, *_: tangent * slope)
    return run(lambda x: jax.jvp(same, [x], [x])[1])


@notices("the patch to jax.nn.relu changed")
def rule_set_on_a_function_of_jax():
    with mock.patch.object(jax.nn.relu, "jvp", either(jax.nn.relu.jvp, lambda primals, tangents: (*primals, X * 0))):
        return run(lambda x: jax.jvp(jax.nn.relu, [x], [x])[1])


@notices("traps.patches.SLOPE changed")
def batching_rule():
    @jax.custom_batching.custom_vmap
    def same(x):
        return x

    same.def_vmap(lambda size, batched, x: (x * SLOPE, True))
    return run(lambda x: jax.vmap(same)(x))


@notices("weight.register changed")
def single_dispatch():
    @functools.singledispatch
    def weight(value):
        return 1

    weight.register(either(str, int), lambda value: 2)
    return run(lambda x: x * weight(5))


@traced_again()
def lowering_rule_of_its_own():
    scale = either(2, 3)
    with mock.patch.dict(jax._src.interpreters.mlir._lowerings):
        scaling = primitive("scaling", lambda x: x * scale)
        return run(lambda x: scaling.bind(x))

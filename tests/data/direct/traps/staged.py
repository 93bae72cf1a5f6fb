"""The other ways to call: `.lower().compile()` and `pmap`."""

import gc
import importlib
import pickle
import weakref

import jax
import jax.numpy as jnp
import numpy as np
from harness import X, _expecting, either, hits, jit, named, notices, refused
from jax.experimental import serialize_executable

TABLE = np.arange(3000, dtype="f4")


def mesh():
    return jax.make_mesh((2,), ("rows",), axis_types=(jax.sharding.AxisType.Auto,))


@hits()
def compiled_and_all_that_it_says():
    step = jit(
        lambda x, unused, size, *, gain: {"y": x["a"] * gain + TABLE[:size].sum() + TABLE},
        static_argnums=2,
        donate_argnums=0,
    )
    given = {"a": jnp.ones(3000)}
    lowered = step.lower(given, X, 5, gain=jax.ShapeDtypeStruct((), "f4"))
    compiled = lowered.compile()
    said = [lowered.args_info, lowered.out_tree, lowered.donate_argnums, isinstance(lowered, jax.stages.Lowered)]
    said += [
        compiled.in_avals,
        compiled.out_info,
        compiled.input_formats,
        compiled.memory_analysis().output_size_in_bytes,
    ]
    try:
        compiled(given, X[:2], gain=np.float32(2))
    except TypeError as error:
        said.append(error)
    return str(said), compiled(given, X, gain=np.float32(either(2, 3)))["y"].sum(), given["a"].is_deleted()


@hits()
def compiled_and_pickled():
    compiled = jit(lambda x: x * 7).lower(X).compile()
    pickled = pickle.dumps(serialize_executable.serialize(compiled))
    loaded = serialize_executable.deserialize_and_load(*pickle.loads(pickled), execution_devices=jax.devices()[:1])
    return str((loaded.in_avals, loaded.out_info))


@notices("rate changed")
def value_at_the_lowering_and_not_at_the_compile():
    rate = either(2, 3)
    lowered = jit(lambda x: x * rate).lower(X)
    rate = 5
    return lowered.compile()(X)


@_expecting(third="not-worth-it", fourth="not-worth-it", message="wants more of `.lower()`")
def text_of_the_lowering():
    lowered = jit(lambda x: print("tracing") or x * 11).lower(X)
    return lowered.compile()(X), lowered.as_text()


@_expecting(third="not-worth-it", fourth="not-worth-it", message="wants more of `.lower()`")
def options_for_the_compiler():
    return jit(lambda x: x * 13).lower(X).compile({"xla_cpu_enable_fast_math": True})(X)


@hits()
def text_that_only_a_later_run_asks_for():
    given = {"a": jnp.ones(4, "f4")}
    with jax.set_mesh(mesh()), jax.default_matmul_precision("highest"):
        step = jit(lambda x: jax.lax.with_sharding_constraint(x["a"], jax.P("rows")) @ x["a"])
        lowered = step.lower(given)
    given.pop("a").delete()
    return either(lambda: None, lowered.as_text)() or lowered.compile().out_info.shape


@hits()
def lowering_that_holds_no_array():
    given = jnp.ones(5)
    lowered, reference = jit(lambda x: x * 17).lower(given), weakref.ref(given)
    lowered.compile()
    del given
    gc.collect()
    return reference() is None


@refused("it calls back to Python", at=None)
def lowering_with_a_callback():
    return jit(lambda x: jax.debug.print("{}", x) or x).lower(X).compile()(X)


@hits()
def pmap():
    step = jax.pmap(named(lambda x, gain: jax.lax.psum(x, "i") * gain), "i", static_broadcasted_argnums=1)
    return step(step(np.ones((2, 3), "f4") * either(1, 2), 3), 3)


@notices("changed")
def static_argument_of_pmap():
    return jax.pmap(named(lambda x, gain: x * gain), static_broadcasted_argnums=1)(np.ones(2), either(2, 3))


@notices("changed")
def axes_of_pmap():
    return jax.pmap(named(lambda x: x[0]), in_axes=either(0, 1))(np.arange(4.0).reshape(2, 2))


@notices("rate changed")
def closure_of_pmap():
    rate = either(2, 3)
    return jax.pmap(named(lambda x: x * rate))(np.ones(2))


@notices("changed")
def axes_of_shard_map():
    summed = jax.shard_map(
        lambda x: x.sum(keepdims=True), mesh=mesh(), in_specs=either(jax.P("rows"), jax.P()), out_specs=jax.P("rows")
    )
    return jit(lambda x: summed(x))(np.ones(4))


@hits()
def module_of_jax_that_is_imported_between_two_placements():
    step = jit(lambda x: x * 19)
    first = step(X)
    importlib.import_module("jax.example_libraries.stax")
    return first, step(jax.device_put(X, jax.devices()[1]))

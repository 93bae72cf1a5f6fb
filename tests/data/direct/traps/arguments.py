"""What a call is given, and the settings under which it is made."""

import contextlib
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from harness import X, either, hits, jit, notices, refused, run, traced_again
from jax.sharding import NamedSharding, PartitionSpec


@dataclasses.dataclass(frozen=True)
class Options:
    name: str
    scale: float = dataclasses.field(compare=False, repr=False)


@jax.tree_util.register_pytree_node_class
class Box:
    def __init__(self, value, note):
        self.value, self.note = value, note

    def tree_flatten(self):
        return [self.value], self.note

    @classmethod
    def tree_unflatten(cls, note, children):
        return cls(children[0], note)


@hits()
def values_of_arrays_and_scalars():
    return run(lambda x, rate: x * rate, X * either(1, 2), either(0.1, 0.2))


@notices("power changed")
def static_argument():
    return run(lambda x, power: x**power, X, either(2, 3), static_argnums=1)


@notices("options.scale changed")
def static_argument_whose_equality_ignores_a_field():
    step = jit(lambda x, options: x * options.scale, static_argnames="options")
    return step(X, options=Options("same", either(1.0, 2.0)))


@notices("box changed")
def auxiliary_data():
    return run(lambda box: box.value * box.note, Box(X, either(1, 2)))


@notices("note changed")
def auxiliary_data_of_the_result():
    note = either("a", "b")
    return run(lambda x: Box(x, note)).note


@hits()
def strings_of_the_result_come_from_the_argument_and_the_code():
    def step(box):
        return {f"key_{number}": Box(box.value, (box.note, "a literal of the code's", b"bytes")) for number in range(2)}

    return [(key, repr(box.note)) for key, box in run(step, Box(X, "a string of the argument's")).items()]


@refused("a string that it made or read while tracing")
def string_of_the_result_that_the_trace_made():
    return run(lambda box: Box(box.value, box.note.upper()), Box(X, "made")).note


@hits()
def auxiliary_object_comes_back_itself():
    note = Options("same", 1.0)
    return run(lambda box: Box(box.value + 1, box.note), Box(X, note)).note is note


@notices("scale changed")
def unflatten_function():
    class Pair:
        def __init__(self, value):
            self.value = value

    scale = either(1, 2)
    jax.tree_util.register_pytree_node(Pair, lambda pair: ([pair.value], None), lambda _, got: Pair(got[0] * scale))
    return run(lambda pair: pair.value + 1, Pair(X))


@notices("index changed")
def flatten_function_of_a_class_that_only_the_trace_uses():
    class Pair:
        def __init__(self, first, second):
            self.both = first, second

    index = either(0, 1)
    jax.tree_util.register_pytree_node(Pair, lambda pair: ([pair.both[index]], None), lambda _, got: got)
    return run(lambda x: jax.tree.leaves(Pair(x, -x))[0])


@notices("name changed")
def keys_of_a_class_whose_second_registration_fails():
    class Pair:
        pass

    def register(name):
        keyed = [(jax.tree_util.GetAttrKey("first"), 1)]
        jax.tree_util.register_pytree_with_keys(
            Pair, lambda _: (keyed * len(name), None), lambda *_: Pair(), lambda _: ([1], None)
        )

    register(either("a", "ab"))
    with contextlib.suppress(ValueError):
        register("abc")
    return run(lambda x: x * len(jax.tree.leaves_with_path(Pair())))


@notices("Pair changed")
def class_that_is_a_node_or_a_leaf():
    @dataclasses.dataclass
    class Pair:
        first: int
        second: int

    either(id, jax.tree_util.register_dataclass)(Pair)
    return run(lambda x: x * len(jax.tree.leaves(Pair(1, 2))))


@notices("Pair changed")
def fields_that_a_dataclass_was_registered_with():
    @dataclasses.dataclass
    class Pair:
        first: int
        second: int

    jax.tree_util.register_dataclass(Pair, *either([["first"], ["second"]], [["second"], ["first"]]))
    return run(lambda x: x * jax.tree.leaves(Pair(1, 2))[0])


@notices("tree changed")
def keys_of_a_dict():
    return run(lambda tree: tree.get("a", 0) + 1, {either("a", "b"): X})


@hits()
def order_of_keywords():
    step = jit(lambda **named: next(iter(named.values())) * len(next(iter(named))))
    return step(**either({"a": X, "bb": -X}, {"bb": -X, "a": X}))


@notices("its arguments' types, names or placements changed")
def weak_type():
    return run(lambda x: x * jnp.bfloat16(2), either(1.5, np.float32(1.5)))


@notices("its arguments' types, names or placements changed")
def device_of_an_argument():
    return run(lambda x: x + 1, jax.device_put(X, jax.devices()[either(0, 1)]))


@notices("its arguments' types, names or placements changed")
def committed_or_not():
    return run(lambda x: x + 1, jax.device_put(X, either(None, jax.devices()[0])))


@notices("the options of jit changed")
def sharding_of_the_result():
    mesh = jax.make_mesh((2,), ("a",), (jax.sharding.AxisType.Auto,))
    spec = either(PartitionSpec(), PartitionSpec("a"))
    return run(lambda x: x + 1, np.ones(4, "f4"), out_shardings=NamedSharding(mesh, spec))


@traced_again()
def order_of_a_meshs_devices():
    with jax.set_mesh(jax.sharding.Mesh(jax.devices()[:: either(1, -1)], ("a",))):
        result = run(lambda x: jax.lax.with_sharding_constraint(x + 1, PartitionSpec("a")), np.arange(4.0))
    return [(shard.device.id, np.asarray(shard.data).tolist()) for shard in result.addressable_shards]


@notices("the options of jit changed")
def donation():
    given = jnp.asarray(X) + 0
    return run(lambda x: x + 1, given, donate_argnums=either((), 0)), given.is_deleted()


@notices("jax_default_device changed")
def default_device():
    with jax.default_device(jax.devices()[either(0, 1)]):
        return run(lambda x: x + 1)


@notices("jax_enable_x64 changed")
def double_precision():
    with jax.enable_x64(either(False, True)):
        return run(lambda x: jnp.ones(2) * x[0])


@notices("jax_threefry_partitionable changed")
def kind_of_random_bits():
    with jax.threefry_partitionable(either(True, False)):
        return run(lambda x: jax.random.bits(jax.random.key(0), (2,)))


@traced_again()
def setting_that_makes_it_an_error():
    with jax.numpy_rank_promotion(either("allow", "raise")):
        return run(lambda x: x + jnp.ones((2, 3)))

"""What a function closes over."""

import collections
import dataclasses
import enum
import fractions
import functools
import pathlib
import re
import types

import jax.numpy as jnp
import numpy as np
from harness import X, either, hits, notices, refused, run


@hits()
def nothing_that_it_reads_differs():
    scale = 2.0
    return run(lambda x: x * scale)


@notices("scale changed")
def closure_cell():
    scale = either(2.0, 3.0)
    return run(lambda x: x * scale)


@notices("case_default's default for scale changed")
def default():
    scale = either(2.0, 3.0)
    return run(lambda x, scale=scale: x * scale)


@notices("case_keyword_default's default for scale changed")
def keyword_default():
    scale = either(2.0, 3.0)
    return run(lambda x, *, scale=scale: x * scale)


@notices("zero changed")
def signed_zero():
    zero = either(0.0, -0.0)
    return run(lambda x: x / zero)


@notices("one changed")
def equal_numbers_of_two_types():
    one = either(1, 1.0)
    return run(lambda x: x.astype(int) * one)


@notices("table changed")
def one_element_of_an_array():
    table = np.zeros(5000, "f4")
    table[2500] = either(1, 2)
    return run(lambda x: (x[0] * table).sum())


@notices("table changed")
def one_element_of_a_device_array():
    table = jnp.asarray(np.arange(50) == either(7, 8))
    return run(lambda x: jnp.argmax(x[0] * table))


@notices("second changed")
def arrays_that_are_one_object_or_two():
    first = np.ones(3, "f4")
    second = either(first, first.copy())
    return run(lambda x: x * first + (first is second))


@notices("view changed")
def views_of_one_buffer():
    table = np.arange(9, dtype="f4").reshape(3, 3)
    view = either(table, table.T)
    return run(lambda x: view @ x)


@notices("table changed")
def memory_order_of_equal_arrays():
    table = np.asarray(np.arange(4, dtype="f4").reshape(2, 2), order=either("C", "F"))
    return run(lambda x: x * table.ravel("K")[1])


@notices("masked._mask changed")
def mask_of_an_array():
    masked = np.ma.array([1.0, 2.0], mask=either([0, 1], [1, 0]))
    return run(lambda x: x * float(masked.sum()))


@notices("record changed")
def field_names_of_an_array():
    record = np.array([(1, 2)], either([("a", "f4"), ("b", "f4")], [("b", "f4"), ("a", "f4")]))
    return run(lambda x: x * record["a"])


@notices("boxes['a'] changed")
def array_of_objects():
    boxes = np.array([{"a": either(1, 2)}], object)
    return run(lambda x: x * boxes[0]["a"])


@notices("weights changed")
def order_of_a_dict():
    weights = either({"a": 1, "b": 2}, {"b": 2, "a": 1})
    return run(lambda x: x * next(iter(weights.values())))


@notices("weights changed")
def order_of_an_ordered_dict():
    weights = collections.OrderedDict(a=1, b=2)
    weights.move_to_end(either("b", "a"))
    return run(lambda x: x * next(iter(weights.values())))


@notices("sizes changed")
def order_of_a_set():
    sizes = set(either([1, 9], [9, 1]))
    return run(lambda x: x * next(iter(sizes)))


@notices("table changed")
def factory_of_a_default_dict():
    table = collections.defaultdict(either(int, float))
    return run(lambda x: x.astype(int) + table.default_factory())


@notices("recent changed")
def bound_of_a_deque():
    recent = collections.deque([1], either(2, 3))
    return run(lambda x: x * recent.maxlen)


@notices("held.ratio._denominator changed")
def plain_objects_of_the_standard_library():
    held = types.SimpleNamespace(
        path=pathlib.PurePath("a/b"), pattern=re.compile("a"), ratio=fractions.Fraction(1, either(2, 4)), span=range(3)
    )
    return run(lambda x: x * float(held.ratio) * len(held.path.parts) * len(held.span) + bool(held.pattern.match("a")))


@notices("Mode.FAST changed")
def member_of_an_enum():
    class Mode(enum.Enum):
        FAST = either(1, 2)

    return run(lambda x: x * Mode.FAST.value)


@notices("config.hidden changed")
def slot_behind_a_property():
    @dataclasses.dataclass(slots=True)
    class Config:
        hidden: float = dataclasses.field(repr=False, compare=False)

        @property
        def scale(self):
            return self.hidden

    config = Config(either(1.0, 2.0))
    return run(lambda x: x * config.scale)


@notices("number.tag changed")
def attribute_of_a_number():
    class Tagged(float):
        pass

    number = Tagged(1)
    number.tag = either(1, 2)
    return run(lambda x: x * number.tag)


@notices("case_argument_of_a_partial['scale'] changed")
def argument_of_a_partial():
    return run(functools.partial(lambda x, scale: x * scale, scale=either(1, 2)))


@notices("lookup['a'] changed")
def object_of_a_bound_method():
    lookup = {"a": either(1, 2)}.get
    return run(lambda x: x * lookup("a"))


@notices("activation changed")
def choice_of_a_function():
    activation = either(jnp.sin, jnp.cos)
    return run(lambda x: activation(x))


@notices("activation changed")
def choice_of_a_ufunc():
    activation = either(np.sin, np.cos)
    return run(lambda x: x * activation(1.0))


@notices("dtype changed")
def choice_of_a_dtype():
    dtype = either(jnp.float32, jnp.bfloat16)
    return run(lambda x: x.astype(dtype))


@notices("helper.scale changed")
def attribute_of_a_function():
    def helper(x):
        return x * helper.scale

    helper.scale = either(1, 2)
    return run(lambda x: helper(x))


@notices("the code that it runs from values.py changed")
def swapped_code():
    def helper(x):
        return x + 1

    helper.__code__ = either(helper.__code__, (lambda x: x + 2).__code__)
    return run(lambda x: helper(x))


@refused("it can reach an object of type list_iterator")
def position_of_an_iterator():
    sizes = iter([1, 2, 3])
    either(len, next)(either([], sizes))
    return run(lambda x: x * next(sizes))


@refused("it can reach an object of type generator")
def generator():
    sizes = (size for size in either([1], [2]))
    return run(lambda x: x * next(sizes))


@notices("raw changed")
def buffer_of_bytes():
    raw = bytearray([either(1, 2)])
    return run(lambda x: x * raw[0], X)


@hits()
def set_of_strings_whose_order_is_not_seen():
    config = types.SimpleNamespace(frozen=set("abcdefgh"))
    return run(lambda x: x + ("a" in config.frozen))


@notices("config.ids changed")
def order_of_numbers_that_only_pythons_own_code_sees():
    config = dataclasses.make_dataclass("Config", ["ids"])(set(either([1, 9], [9, 1])))
    return run(lambda x: x * (1 in config.ids) + next(iter(dataclasses.astuple(config)[0])))


@notices("the order of the set sizes changed")
def order_of_a_set_of_tuples():
    pair = next((a, b) for a in [(0,)] for b in zip(range(1, 99)) if list({a, b}) != list({b, a}))
    sizes = set(either(pair, pair[::-1]))
    return run(lambda x: x * next(iter(sizes))[0])

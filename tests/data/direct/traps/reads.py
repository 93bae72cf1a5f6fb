"""Only what a trace reads counts. So each way to read something must be seen."""

import argparse
import copy
import dataclasses
import functools
import inspect
import itertools
import operator
import os
import threading
import time
import types
import typing

import fakelib
import jax
import numpy as np
from harness import X, either, hits, jit, notices, refused, run, traced_again

CONFIG = {"rate": 2, "seed": either(0, 1), "model": {"width": 3, "name": either("a", "b")}}
LOCAL = threading.local()
VALUES = 2, either(1, 2)


class Options:
    def __init__(self):
        self.rate, self.seed = 2, either(1, 2)


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    rate: int
    seed: int


class Pair(typing.NamedTuple):
    rate: int
    seed: int


def reading(read, options):
    return run(lambda x: x * options.rate * read(options))


@hits()
def attributes_that_are_not_read():
    class Trainer:
        def __init__(self):
            self.args = argparse.Namespace(rate=2, seed=either(0, 1), **either({}, {"new": 1}))
            self.start, self.rng, self.steps = time.time(), np.random.default_rng(), itertools.count()

    return run(lambda x, self: x * self.args.rate * getattr(self.args, "gain", 1), X, Trainer(), static_argnums=1)


@hits()
def fields_of_static_arguments_that_are_not_read():
    inner = jax.jit(lambda x, config: x * config.rate, static_argnums=1)
    return run(
        lambda x, config, pair: inner(x, config) * pair.rate, X, Frozen(*VALUES), Pair(*VALUES), static_argnums=(1, 2)
    )


@hits()
def keys_that_are_not_read():
    class Config:
        def __init__(self):
            self.fields = {"rate": 2, "seed": either(0, 1)}

        def __getitem__(self, name):
            return name in self.fields and self.fields[name]

    closed, config, space = dict(CONFIG), Config(), types.SimpleNamespace(rate=2, file=iter(()))
    LOCAL.rate, LOCAL.seed = 2, either(0, 1)

    def step(x):
        x = (
            x
            * CONFIG["rate"]
            * CONFIG["model"].get("width", 1)
            * config["rate"]
            * space.rate
            * getattr(LOCAL, "rate", 1)
        )
        return jax.tree.map(lambda x: x * closed["model"]["width"], x)

    return run(step)


@hits()
def method_that_does_not_run():
    rng = np.random.default_rng()

    class Model:
        sample = either(lambda self: rng.normal(), lambda self: rng.uniform())

    return run(lambda x: x * bool(Model()))


@notices("options.seed changed")
def by_getattr_with_a_made_name():
    return reading(lambda options: getattr(options, "dees"[::-1]), Options())


@notices("options.seed changed")
def by_native_code():
    return reading(operator.attrgetter("seed"), Options())


@notices("options.seed changed")
def by_its_dict():
    return reading(lambda options: sum(vars(options).values()), Options())


@notices("options.seed changed")
def by_a_key_of_its_dict():
    return reading(lambda options: options.__dict__["seed"], Options())


@notices("options.seed changed")
def by_a_copy():
    return reading(lambda options: copy.copy(options).seed, Frozen(*VALUES))


@notices("options.seed changed")
def by_its_state():
    return reading(lambda options: object.__getstate__(options)["seed"], Options())


@notices("options.seed changed")
def by_objects_own_method():
    return reading(lambda options: object.__getattribute__(options, "seed"), Options())


@notices("options.seed changed")
def by_objects_own_method_from_before():
    get = functools.partial(map, object.__getattribute__)
    return reading(lambda options: next(get([options], ["seed"])), Options())


@notices("options.seed changed")
def by_a_slots_descriptor():
    return reading(lambda options: Frozen.seed.__get__(options), Frozen(*VALUES))


@notices("options.seed changed")
def by_a_slots_descriptor_in_a_library():
    return reading(lambda options: fakelib.slot_of(options, "seed"), Frozen(*VALUES))


@notices("options.seed changed")
def by_super():
    class Child(Frozen):
        def doubled(self):
            return super().seed * 2

    return reading(Child.doubled, Child(*VALUES))


@notices("options.seed changed")
def by_a_static_look():
    return reading(lambda options: inspect.getattr_static(options, "seed"), Options())


@notices("options.seed changed")
def by_its_repr():
    return reading(lambda options: ord(repr(options)[-2]), Frozen(*VALUES))


@notices("options.seed changed")
def by_equality():
    other = Frozen(2, 1)
    return reading(lambda options: options == other, Frozen(*VALUES))


@notices("options.seed changed")
def by_its_hash():
    presets = {Frozen(2, 2): 5}
    return reading(lambda options: presets.get(options, 1), Frozen(*VALUES))


@notices("options.seed changed")
def by_flattening():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Node:
        rate: int
        seed: int

    return reading(lambda options: sum(jax.tree.leaves(options)), Node(2, either(1, 2)))


@notices("options.seed changed")
def by_a_method_of_a_later_base():
    class Doubling:
        def __getattribute__(self, name):
            return object.__getattribute__(self, "seed" if name == "gain" else name)

    plain, both = Options(), type("Both", (Options, Doubling), {})()
    return reading(lambda options: options.gain * plain.rate, both)


@notices("options.seed changed")
def by_an_inner_jit_that_was_traced_earlier():
    options = Options()
    inner = jax.jit(lambda x: x * options.seed)
    return inner(X), run(lambda x: inner(x) * options.rate)


@notices("options changed")
def attribute_that_may_be_absent():
    options = Options()
    vars(options).update(either({}, {"gain": 3}))
    return reading(lambda options: getattr(options, "gain", 1), options)


@traced_again()
def attribute_that_is_assigned_what_it_had():
    options = Options()
    return options.seed, run(lambda x: setattr(options, "seed", 1) or x), options.seed


@traced_again()
def attribute_that_is_set_to_what_it_had():
    options = Options()
    return run(lambda x: (object.__setattr__(options, "seed", 1), x * options.rate)[1]), options.seed, either(0, 1)


@refused("it changes", at=None)
def objects_that_are_swapped():
    holder = types.SimpleNamespace(first=Options(), second=Options())
    holder.second.seed = 9

    def step(x):
        holder.first, holder.second = holder.second, holder.first
        return x

    return run(step), holder.first.seed


@notices("config['seed'] changed")
def dict_that_is_passed_on():
    config = dict(CONFIG)
    return run(lambda x: x * config["rate"] * (lambda given: given["seed"])(config))


@notices("['seed'] changed")
def dict_that_is_also_in_a_list():
    config = dict(CONFIG)
    held = [config]
    return run(lambda x: x * config["rate"] * held[0]["seed"])


@notices("['seed'] changed")
def dict_that_is_reached_by_a_later_attribute():
    config, holder = dict(CONFIG), Options()
    holder.held = [config]
    return run(lambda x: x * config["rate"] * holder.held[0]["seed"])


@notices("CONFIG['seed'] changed")
def key_that_is_another_on_each_turn():
    def step(x):
        for name in ["rate"] * 300 + ["seed"]:
            gain = CONFIG[name]
        return x * gain

    return run(step)


@notices("CONFIG['model']['name'] changed")
def inner_dict_that_is_gone_through():
    return run(lambda x: x * len(ascii(list(CONFIG["model"].values())).strip("[]'3, a")))


@notices("config changed")
def key_that_may_be_absent():
    config = either({"rate": 2}, {"rate": 2, "gain": 1})
    return run(lambda x: x * config["rate"] + ("gain" in config))


@notices("config['seed'] changed")
def dict_that_is_read_through_locals():
    config = dict(CONFIG)
    return run(lambda x: x * config["rate"] * locals()["config"]["seed"])


@notices("config['seed'] changed")
def dict_that_is_read_through_a_cell():
    config = dict(CONFIG)

    def never_run():
        return config["rate"]

    return run(lambda x: x * never_run.__closure__[0].cell_contents["seed"])


@notices("the code that it runs from reads.py changed")
def constants_of_a_function_that_does_not_run():
    never_run = either(lambda: 1.5, lambda: 2.5)
    return run(lambda x: x * never_run.__code__.co_consts[-1])


@notices("pair.seed changed")
def named_tuple_that_is_unpacked():
    return run(lambda x, pair: x * pair.rate * [*pair][1], X, Pair(*VALUES), static_argnums=1)


@notices("pair.seed changed")
def named_tuple_with_a_property():
    class Doubled(Pair):
        __slots__ = ()
        rate = property(lambda self: self[1] * 2)

    return run(lambda x, pair: x * pair.rate, X, Doubled(*VALUES), static_argnums=1)


@notices("indices changed")
def table_that_goes_by_id():
    layers = [fakelib.Layer(), fakelib.Layer()]
    indices = {id(layer): index for index, layer in enumerate(layers[:: either(1, -1)])}
    return run(lambda x: x * fakelib.by_id(indices, layers[0]))


@notices("fakelib.Layer.__subclasses__() changed")
def subclasses_that_a_library_lists():
    kept = [type("Child", (fakelib.Layer,), {}) for _ in range(either(1, 2))]
    return run(lambda x: x * fakelib.kinds_of_layer()), len(kept)


@hits()
def class_that_is_looked_at():
    options = Options()

    def step(x):
        methods = inspect.getmembers(Options, inspect.isfunction), [*filter(callable, vars(Options).values())]
        return x * options.rate * sum(map(len, methods))

    return run(step), "__getattribute__" in vars(Options)


@hits()
def setter_of_a_later_base():
    class Doubling:
        def __setattr__(self, name, value):
            object.__setattr__(self, name, value * 2)

    plain, both = Options(), object.__new__(type("Both", (Options, Doubling), {}))
    return run(lambda x: setattr(both, "gain", plain.rate) or x), both.gain


def width_of(x, config, *, model):
    inner = config["model"]
    return x * inner["width"] * model.get("width")


def seed_of(config, other):
    return other["seed"] * config["rate"]


@hits()
def dicts_that_go_to_helpers_and_variables():
    closed = dict(CONFIG)

    def rate_of(gain, given):
        return gain * given["rate"]

    def step(x):
        config = CONFIG
        return width_of(abs(x) + 1, config, model=closed["model"]) * rate_of(len(x), closed)

    return run(step)


@notices("['seed'] changed")
def dict_that_is_a_helpers_second_argument():
    closed = {"rate": 2}
    return run(lambda x: x * seed_of(closed, CONFIG))


@notices("['seed'] changed")
def dict_that_goes_by_a_keyword():
    closed = {"rate": 2}
    return run(lambda x: x * seed_of(other=CONFIG, config=closed))


@notices("['seed'] changed")
def dict_that_goes_to_one_of_two_helpers():
    def step(x):
        helpers = (lambda given: given["rate"], lambda given: given["seed"])
        for helper in helpers:
            x = x + helper(CONFIG)
        return x

    return run(step)


@notices("['seed'] changed")
def dict_that_goes_to_a_helper_that_is_chosen():
    def rate(given):
        return given["rate"]

    def seed(given):
        return given["seed"]

    closed = dict(CONFIG)
    return run(lambda x: x * (seed if len(x) else rate)(closed))


@notices("['seed'] changed")
def dict_that_a_helper_hands_back():
    def checked(given):
        return given["rate"] and given

    return run(lambda x: x * checked(CONFIG)["seed"])


@notices("['seed'] changed")
def key_with_the_name_of_a_comprehensions_variable():
    VALUES = "seed"
    return run(lambda x: x * CONFIG[VALUES] * len([VALUES * 2 for VALUES in "ab"]))


@notices("pair.seed changed")
def static_arguments_that_are_listed_out_of_order():
    return run(lambda x, pair, other: x * pair.seed * other.rate, X, Pair(*VALUES), Pair(2, 2), static_argnums=(-1, 1))


@notices("changed")
def static_arguments_that_become_equal():
    @dataclasses.dataclass(frozen=True)
    class Config:
        rate: int = dataclasses.field(compare=False)
        seed: int

    inner, first, second = jax.jit(lambda x, config: x * config.rate, static_argnums=1), Config(2, 2), Config(*VALUES)
    object.__setattr__(second, "rate", 3)
    return run(lambda x, first, second: inner(x, first) + inner(x, second), X, first, second, static_argnums=(1, 2))


@refused("it changes Options.size while tracing", at=None)
def attribute_that_is_set_past_the_taps():
    options = Options()
    return run(lambda x: functools.partial(object.__setattr__, options)("size", 3) or x), options.size


@notices("changed")
def key_that_goes_unused():
    config = either({"rate": 2, "bias": 1}, {"rate": 2})

    def step(x):
        try:
            _ = config["bias"]
        except KeyError:
            return x
        return x * config["rate"]

    return run(step)


@hits()
def dict_that_is_a_keyword_of_a_partial():
    return run(functools.partial(lambda x, config: x * config["rate"], config=dict(CONFIG)))


@notices("['seed'] changed")
def keywords_of_a_partial_that_are_looked_at():
    scale = functools.partial(lambda x, config: x * config["rate"], config=dict(CONFIG))
    return run(lambda x: scale(x) * scale.keywords["config"]["seed"])


@traced_again()
def dict_that_is_whole_for_this_trace_and_not_for_a_memos():
    config = dict(CONFIG)
    table, held = functools.cache(lambda: config["rate"]), [config]
    step = jit(lambda x: x * table() * (held[0]["seed"] if len(x) == 2 else 1))
    return step(X), step(X[:2])


@traced_again()
def dict_that_is_whole_for_a_memos_trace_and_not_for_this():
    config = {"rate": 2, "seed": either(0, 1)}
    held = [config]
    table = functools.cache(lambda: held[0]["seed"])
    step = jit(lambda x: x * config["rate"] * table())
    return step(X), step(X[:2])


@hits()
def memo_with_entries_that_it_could_not_ask_for():
    rng, call = np.random.default_rng(), functools.cache(lambda *key: 2)
    call(lambda: rng), call(jax.make_jaxpr(abs)(X))
    return run(lambda x: x * call(1))


@notices("has kept")
def memo_whose_key_comes_from_another_memo():
    rates = [either(2, 3)]
    make, call = functools.cache(lambda: lambda: 1), functools.cache(lambda function: rates[0])
    call(make())
    rates[0] = 5
    return run(lambda x: x * call(make()))


@traced_again()
def librarys_memo_whose_key_is_in_an_earlier_calls_entry():
    def case_traced_in_each_run(x, process):
        return x * bool(fakelib.wrapped(rate))

    def rate():
        return rates[0]

    rates = [either(2, 3)]
    jax.jit(case_traced_in_each_run, static_argnums=1)(X, os.getpid())
    fakelib.result_of(fakelib.wrapped(rate))
    rates[0] = 5
    return run(lambda x: x * fakelib.result_of(fakelib.wrapped(rate)))


@notices("scaled['config']['seed'] changed")
def keywords_of_a_partial_in_its_signature():
    def scaled(x, config):
        return x * config["rate"]

    scale = functools.partial(scaled, config=dict(CONFIG))
    return run(lambda x: scale(x) * inspect.signature(scale).parameters["config"].default["seed"])


@notices("['seed'] changed")
def dict_that_goes_to_a_helper_that_is_swapped_for_a_while():
    closed, helper = dict(CONFIG), lambda given: given["rate"]

    def swap(other):
        nonlocal helper
        helper, other = other, helper
        return other

    def step(x):
        first = swap(lambda given: given["seed"])
        x = x * helper(closed)
        swap(first)
        return x

    return run(step)

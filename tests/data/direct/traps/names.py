"""Globals, and the other ways to reach a value by its name."""

import argparse
import builtins
import collections.abc
import contextvars
import functools
import gc
import importlib.util
import inspect
import logging
import math
import operator
import sys
import types
import typing
from unittest import mock

import cfg
import jax
import numpy as np
from absl import flags
from harness import X, either, hits, notices, refused, run

SCALE = either(2.0, 3.0)
UNREAD = either(1, 2)
cfg.LR = either(0.1, 0.2)
cfg.LAZY["DECAY"] = either(0.5, 0.25)
FLAGS = flags.FLAGS
flags.DEFINE_float("rate", 1.0, "A rate.")
FLAGS(["main.py", either("--rate=2", "--rate=3")])
PRECISION = contextvars.ContextVar("precision", default=1)


@hits()
def global_that_is_not_read():
    return run(lambda x: x * math.pi)


@notices("traps.names.SCALE changed")
def own_global():
    return run(lambda x: x * SCALE)


@notices("cfg.LR changed")
def global_of_another_module():
    return run(lambda x: x * cfg.LR)


@notices("cfg.LR changed")
def global_of_a_helper():
    return run(lambda x: cfg.scaled(x))


@notices("cfg.LR changed")
def by_getattr():
    name = "LR"
    return run(lambda x: x * getattr(cfg, name))


@notices("cfg.LR changed")
def by_an_import_in_the_function():
    def step(x):
        from cfg import LR

        return x * LR

    return run(step)


@notices("cfg.LR changed")
def by_a_module_in_a_local():
    def step(x):
        import cfg as settings

        return x * settings.LR

    return run(step)


@notices("cfg.LR changed")
def by_import_module():
    return run(lambda x: x * importlib.import_module("cfg").LR)


@notices("cfg.LR changed")
def by_sys_modules():
    return run(lambda x: x * sys.modules["cfg"].LR)


@notices("cfg.__dict__['LR'] changed")
def by_vars():
    return run(lambda x: x * vars(cfg)["LR"])


@notices("cfg.LR changed")
def by_attrgetter():
    return run(lambda x: x * operator.attrgetter("LR")(cfg))


@notices("cfg.LR changed")
def by_format():
    template = "{0.LR}"
    return run(lambda x: x * float(template.format(cfg)))


@notices("cfg.LAZY['DECAY'] changed")
def by_a_modules_getattr():
    return run(lambda x: x * cfg.DECAY)


@refused("it uses globals")
def by_globals():
    return run(lambda x: x * globals()["SCALE"])


@refused("it uses .__globals__")
def by_a_functions_globals():
    return run(lambda x: x * cfg.scaled.__globals__["LR"])


@refused("it uses eval")
def by_eval():
    return run(lambda x: x * eval("SCALE"))


@refused("it uses .f_locals", at="return x * next(each.frame.f_local")
def by_a_callers_frame():
    def step(x):
        return x * next(each.frame.f_locals["secret"] for each in inspect.stack(0) if "secret" in each.frame.f_locals)

    secret = either(1, 2)
    return run(step), secret


@notices("traps.names.SCALE changed")
def by_a_class_body():
    def step(x):
        class Local:
            scale = SCALE

        return x * Local.scale

    return run(step)


@notices("cfg.EXTRA changed")
def global_that_may_be_absent():
    def step(x):
        return x * getattr(cfg, "EXTRA", 1)

    with mock.patch.dict(vars(cfg), either({}, {"EXTRA": 2})):
        return run(step)


@notices("traps.names.abs changed")
def global_that_hides_a_builtin():
    with mock.patch.dict(globals(), either({}, {"abs": lambda x: -x})):
        return run(lambda x: abs(x))


@notices("traps.names.GAIN changed")
def name_added_to_the_builtins():
    with mock.patch.object(builtins, "GAIN", either(1, 2), create=True):
        return run(lambda x: x * GAIN)  # noqa: F821


@notices("math.tau changed")
def constant_of_the_standard_library():
    with mock.patch.object(math, "tau", either(6.0, 7.0)):
        return run(lambda x: x * math.tau)


@notices("numpy.euler_gamma changed")
def constant_of_numpy():
    with mock.patch.object(np, "euler_gamma", either(6.0, 7.0)):
        return run(lambda x: x * np.euler_gamma)


@notices("options.rate changed")
def argparse_value():
    parser = argparse.ArgumentParser()
    parser.add_argument("--rate", type=float)
    options = parser.parse_args(["--rate", either("1", "2")])
    return run(lambda x: x * options.rate)


@notices("traps.names.FLAGS['rate'] changed")
def absl_flag():
    return run(lambda x: x * FLAGS.rate)


@notices("sys.argv changed")
def sys_argv():
    return run(lambda x: x * ord(sys.argv[1]))


@notices("Base.scale changed")
def attribute_of_a_base_class():
    class Base:
        scale = 1

    class Model(Base):
        pass

    Base.scale, model = either(1, 2), Model()
    return run(lambda x: x * model.scale)


@notices("Meta.scale changed")
def attribute_of_a_metaclass():
    class Meta(type):
        scale = either(1, 2)

    class Model(metaclass=Meta):
        pass

    return run(lambda x: x * Model.scale)


@refused("it uses .__subclasses__")
def subclasses_of_a_class():
    class Base:
        pass

    kept = [type("Child", (Base,), {}) for _ in range(either(1, 2))]
    return run(lambda x: x * len(Base.__subclasses__())), len(kept)


@notices("traps.names.PRECISION changed")
def context_variable():
    def body():
        PRECISION.set(either(2, 3))
        return run(lambda x: x * PRECISION.get())

    return contextvars.copy_context().run(body)


def load(name="plugin"):
    spec = importlib.util.spec_from_file_location(name, "plugin.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@notices("plugin.RATE changed")
def global_of_a_module_loaded_by_its_path():
    plugin = load()
    plugin.RATE = either(1, 2)
    return run(lambda x: x * plugin.RATE)


@notices("plugin changed")
def name_of_a_module_loaded_by_its_path():
    plugin = load(either("a", "bb"))
    return run(lambda x: x * len(plugin.__name__))


@refused("it uses globals", at="globals()")
def builtin_in_a_module_loaded_by_its_path():
    plugin = load()
    plugin.RATE = either(1, 2)
    return run(lambda x: plugin.scaled(x))


@notices("changed")
def data_in_an_annotation():
    class Reading:
        position: typing.Annotated[float, slice(either(1, 2))]

    return run(lambda x: x[Reading.__annotations__["position"].__metadata__[0]])


@notices("changed")
def attribute_of_a_cached_function():
    size = functools.cache(lambda: 2)
    size.gain = either(1, 2)
    return run(lambda x: x * size() * size.gain)


@notices("changed")
def class_that_is_registered_as_a_sequence():
    class Row:
        pass

    either(id, collections.abc.Sequence.register)(Row)
    return run(lambda x: x + isinstance(Row(), collections.abc.Sequence))


@notices("Row changed")
def class_at_the_address_of_a_registered_one_that_is_gone():
    def earlier(x):
        return x * isinstance(x, float)

    # Every other one stays, or their memory would be joined and cut up anew.
    kinds = [collections.abc.Sequence.register(type("Gone", (), {})) for _ in range(200)]
    addresses, earlier.__name__ = set(map(id, kinds[::2])), "case_earlier"
    jax.jit(earlier)(X)
    del kinds[::2]
    gc.collect()
    Row = max([type("Row", (), {}) for _ in range(1000)], key=lambda kind: id(kind) in addresses)
    either(collections.abc.Sequence.register, id)(Row)
    return run(lambda x: x + isinstance(Row(), collections.abc.Sequence))


@notices("SCALE changed")
def object_that_stands_in_for_a_module():
    sys.modules["settings_object"] = types.SimpleNamespace(SCALE=either(2, 3))

    def step(x):
        import settings_object

        return x * settings_object.SCALE

    return run(step)


@refused("has a class of its own", at="import subclassed")
def module_of_a_class_of_its_own():
    module = sys.modules["subclassed"] = type("Module", (types.ModuleType,), {})("subclassed")
    module.SCALE = either(2, 3)

    def step(x):
        import subclassed

        return x * subclassed.SCALE

    return run(step)


@notices("logger changed")
def handlers_of_a_logger():
    logger = logging.getLogger("apart")
    logger.propagate = False
    either(id, logger.addHandler)(logging.NullHandler())
    return run(lambda x: x + logger.hasHandlers())


@refused("it calls back to Python", at=None)
def callback_that_is_made_while_tracing():
    def step(x):
        with jax.ensure_compile_time_eval():
            jax.debug.print("{}", 1)
        return x

    return run(step)

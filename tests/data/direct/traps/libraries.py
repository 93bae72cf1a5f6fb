"""State that libraries keep, the standard one too."""

import abc
import collections.abc
import concurrent.futures
import decimal
import logging
import threading
import typing
import warnings
from unittest import mock

import fakelib
import numpy as np
from harness import either, hits, notices, refused, run, traced_again

fakelib.SCALE = either(2.0, 3.0)


@hits()
def library_that_is_as_it_was():
    return run(lambda x: fakelib.Layer()(x))


@notices("fakelib.SCALE changed")
def global_of_a_library():
    return run(lambda x: fakelib.scaled(x))


@notices("fakelib.Layer changed")
def class_attribute_of_a_library():
    with mock.patch.object(fakelib.Layer, "gain", either(2, 3)):
        return run(lambda x: fakelib.Layer()(x))


@notices("fakelib.Layer changed")
def method_of_a_library():
    with mock.patch.object(fakelib.Layer, "__call__", either(fakelib.Layer.__call__, lambda self, x: -x)):
        return run(lambda x: fakelib.Layer()(x))


@notices("the code that it runs from libraries.py changed")
def registry():
    fakelib.REGISTRY["activation"] = either(lambda x: x, lambda x: -x)
    return run(lambda x: fakelib.registered("activation", x))


@notices("fakelib.NOTES changed")
def weak_dictionary():
    key = fakelib.Layer()
    fakelib.NOTES[key] = either(1, 2)
    return run(lambda x: fakelib.noted(key, x))


@notices("fakelib._local changed (reached from traps/libraries.py:")
def thread_local():
    fakelib.set_local(either(1, 2))
    return run(lambda x: fakelib.local(x))


@refused("it sets the global _calls")
def counter_of_a_library():
    return run(lambda x: x * fakelib.count()), fakelib.count()


@refused("it uses _thread.start_", at="thread.start()")
def global_read_on_a_new_thread():
    def step(x):
        found = []
        thread = threading.Thread(target=lambda: found.append(fakelib.scaled(1)))
        thread.start()
        thread.join()
        return x * found[0]

    return run(step)


@refused("it uses concurrent.futures.thread.ThreadPoolExecutor")
def global_read_on_a_waiting_thread():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        return run(lambda x: x * pool.submit(fakelib.scaled, 1).result())


@refused("it uses threading.current_thread")
def name_of_the_thread():
    with mock.patch.object(threading.current_thread(), "_name", either("a", "bb")):
        return run(lambda x: x * len(threading.current_thread().name))


@notices("the level of the logger model.layer changed")
def level_of_a_logger():
    logging.getLogger("model").setLevel(either(logging.INFO, logging.DEBUG))
    return run(lambda x: x + logging.getLogger("model.layer").isEnabledFor(logging.DEBUG))


@notices("logger changed")
def level_read_from_a_logger():
    logger = logging.getLogger("solver")
    logger.setLevel(either(logging.INFO, logging.DEBUG))
    return run(lambda x: x + logger.level)


@refused("it uses decimal.Decimal")
def decimal_context():
    with decimal.localcontext(prec=either(2, 4)):
        return run(lambda x: x * float(decimal.Decimal(1) / 3))


@notices("Config changed")
def annotations():
    class Config:
        size: int

    Config.__annotations__["size"] = either(int, float)
    return run(lambda x: x.astype(Config.__annotations__["size"]))


@notices("helper changed")
def annotations_of_a_function():
    def helper(size: int):
        pass

    helper.__annotations__["size"] = either(int, float)
    return run(lambda x: x.astype(helper.__annotations__["size"]))


@notices("Scalable changed")
def virtual_subclass():
    class Scalable(abc.ABC):  # noqa: B024
        pass

    Scalable.register(either(str, int))
    return run(lambda x: x + isinstance(1, Scalable))


@notices("Table changed")
def class_registered_as_a_mapping():
    class Table:
        pass

    either(id, collections.abc.Mapping.register)(Table)
    return run(lambda x: x + issubclass(Table, collections.abc.Mapping))


@notices("NumPy's settings changed")
def print_options_of_numpy():
    with np.printoptions(precision=either(2, 4)):
        return run(lambda x: x * len(str(np.array([1 / 3]))))


@traced_again()
def error_state_of_numpy():
    with np.errstate(divide=either("ignore", "warn")):
        return run(lambda x: x * np.minimum(np.float32(1) / np.float32(0), 2))


@traced_again()
def warning_that_was_ignored():
    with warnings.catch_warnings():
        warnings.simplefilter(either("ignore", "always"), RuntimeWarning)
        return run(lambda x: x * np.minimum(np.float32(2) / np.float32(0), 2))


@notices("box changed")
def parameter_of_a_generic_class():
    class Box(typing.Generic[typing.TypeVar("T")]):
        pass

    box = Box[either(np.int32, np.float32)]()
    return run(lambda x: x.astype(typing.get_args(box.__orig_class__)[0]))


@notices("hint changed")
def forward_reference():
    hint = typing.ForwardRef(either("int", "float"))
    return run(lambda x: x * len(hint.__forward_arg__))

"""State that libraries keep, the standard one too."""

import abc
import collections.abc
import concurrent.futures
import decimal
import logging
import threading
import warnings
from unittest import mock

import fakelib
import numpy as np
from harness import either, hits, notices, refused, run, traced_again

fakelib.SCALE = either(2.0, 3.0)


@hits()
def library_that_is_as_it_was():
    return run(lambda x: fakelib.Layer()(x))


@notices("?")
def global_of_a_library():
    return run(lambda x: fakelib.scaled(x))


@notices("?")
def class_attribute_of_a_library():
    with mock.patch.object(fakelib.Layer, "gain", either(2, 3)):
        return run(lambda x: fakelib.Layer()(x))


@notices("?")
def method_of_a_library():
    with mock.patch.object(fakelib.Layer, "__call__", either(fakelib.Layer.__call__, lambda self, x: -x)):
        return run(lambda x: fakelib.Layer()(x))


@notices("?")
def registry():
    fakelib.REGISTRY["activation"] = either(lambda x: x, lambda x: -x)
    return run(lambda x: fakelib.registered("activation", x))


@notices("?")
def weak_dictionary():
    key = fakelib.Layer()
    fakelib.NOTES[key] = either(1, 2)
    return run(lambda x: fakelib.noted(key, x))


@notices("?")
def thread_local():
    fakelib.set_local(either(1, 2))
    return run(lambda x: fakelib.local(x))


@refused("?", at="?")
def counter_of_a_library():
    return run(lambda x: x * fakelib.count()), fakelib.count()


@refused("?", at="?")
def global_read_on_a_new_thread():
    def step(x):
        found = []
        thread = threading.Thread(target=lambda: found.append(fakelib.scaled(1)))
        thread.start()
        thread.join()
        return x * found[0]

    return run(step)


@refused("?", at="?")
def global_read_on_a_waiting_thread():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        return run(lambda x: x * pool.submit(fakelib.scaled, 1).result())


@refused("?", at="?")
def name_of_the_thread():
    with mock.patch.object(threading.current_thread(), "_name", either("a", "bb")):
        return run(lambda x: x * len(threading.current_thread().name))


@notices("?")
def level_of_a_logger():
    logging.getLogger("model").setLevel(either(logging.INFO, logging.DEBUG))
    return run(lambda x: x + logging.getLogger("model.layer").isEnabledFor(logging.DEBUG))


@notices("?")
def level_read_from_a_logger():
    logger = logging.getLogger("solver")
    logger.setLevel(either(logging.INFO, logging.DEBUG))
    return run(lambda x: x + logger.level)


@refused("?", at="?")
def decimal_context():
    with decimal.localcontext(prec=either(2, 4)):
        return run(lambda x: x * float(decimal.Decimal(1) / 3))


@notices("?")
def annotations():
    class Config:
        size: int

    Config.__annotations__["size"] = either(int, float)
    return run(lambda x: x.astype(Config.__annotations__["size"]))


@notices("?")
def annotations_of_a_function():
    def helper(size: int):
        pass

    helper.__annotations__["size"] = either(int, float)
    return run(lambda x: x.astype(helper.__annotations__["size"]))


@notices("?")
def virtual_subclass():
    class Scalable(abc.ABC):  # noqa: B024
        pass

    Scalable.register(either(str, int))
    return run(lambda x: x + isinstance(1, Scalable))


@notices("?")
def class_registered_as_a_mapping():
    class Table:
        pass

    either(id, collections.abc.Mapping.register)(Table)
    return run(lambda x: x + issubclass(Table, collections.abc.Mapping))


@notices("?")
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

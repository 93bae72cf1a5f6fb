"""What differs by itself. A case whose value cannot be foreseen says whether it was a fresh one."""

import datetime
import os
import random
import secrets
import sys
import time
import uuid

import jax
import numpy as np
from harness import either, refused, run


@refused("it uses numpy.random.rand")
def numpy_random():
    np.random.seed(either(1, 2))
    return run(lambda x: x * np.random.rand()), np.random.rand()


@refused("it can reach an object of type numpy.random._generator.Generator")
def numpy_generator():
    generator = np.random.default_rng(either(1, 2))
    return run(lambda x: x * generator.normal()), generator.normal()


@refused("it uses numpy.random.default_rng")
def generator_without_a_seed():
    return run(lambda x: x + (np.random.default_rng().random() < 2))


@refused("it uses numpy.random.rand")
def random_array_that_is_hoisted():
    np.random.seed(either(1, 2))
    return run(lambda x: (x[0] * np.random.rand(5000)).sum())


@refused("it uses random.random")
def python_random():
    random.seed(either(1, 2))
    return run(lambda x: x * random.random())


@refused("it uses random.random")
def impure_function_called_by_a_builtin():
    random.seed(either(1, 2))
    return run(lambda x: x * next(iter(random.random, None)))


@refused("it uses time.time")
def coarse_clock():
    return run(lambda x: x + time.time() // 1e9)


@refused("it uses datetime.date")
def date():
    return run(lambda x: x + (datetime.date.today().year > 2000))


@refused("it uses numpy.datetime64")
def date_from_numpy():
    return run(lambda x: x + (np.datetime64("today") > np.datetime64("2000-01-01")))


@refused("it uses secrets.randbits")
def entropy():
    return run(lambda x: x + (secrets.randbits(8) < 256))


@refused("it uses os.urandom")
def unique_name():
    return run(lambda x: x + len(uuid.uuid4().hex))


@refused("it uses os.getpid")
def process_id():
    return run(lambda x: x + (os.getpid() > 0))


@refused("it uses os.cpu_count")
def number_of_cores():
    return run(lambda x: x + (os.cpu_count() > 0))


@refused("it uses sys.getrefcount")
def count_of_references():
    held = []
    others = [held] * either(1, 2)
    return run(lambda x: x + (sys.getrefcount(held) > 0)), len(others)


@refused("it uses hash, whose result differs from run to run")
def hash_of_a_string():
    return run(lambda x: x + (hash("layer") != 0))


@refused("it uses jax.live_arrays")
def arrays_that_are_alive():
    kept = [jax.device_put(np.zeros(77)) for _ in range(either(1, 2))]
    return run(lambda x: x * sum(array.shape == (77,) for array in jax.live_arrays())), len(kept)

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


@refused("?", at="?")
def numpy_random():
    np.random.seed(either(1, 2))
    return run(lambda x: x * np.random.rand()), np.random.rand()


@refused("?", at="?")
def numpy_generator():
    generator = np.random.default_rng(either(1, 2))
    return run(lambda x: x * generator.normal()), generator.normal()


@refused("?", at="?")
def generator_without_a_seed():
    return run(lambda x: x + (np.random.default_rng().random() < 2))


@refused("?", at="?")
def random_array_that_is_hoisted():
    np.random.seed(either(1, 2))
    return run(lambda x: (x[0] * np.random.rand(5000)).sum())


@refused("?", at="?")
def python_random():
    random.seed(either(1, 2))
    return run(lambda x: x * random.random())


@refused("?", at="?")
def impure_function_called_by_a_builtin():
    random.seed(either(1, 2))
    return run(lambda x: x * next(iter(random.random, None)))


@refused("?", at="?")
def coarse_clock():
    return run(lambda x: x + time.time() // 1e9)


@refused("?", at="?")
def date():
    return run(lambda x: x + (datetime.date.today().year > 2000))


@refused("?", at="?")
def date_from_numpy():
    return run(lambda x: x + (np.datetime64("today") > np.datetime64("2000-01-01")))


@refused("?", at="?")
def entropy():
    return run(lambda x: x + (secrets.randbits(8) < 256))


@refused("?", at="?")
def unique_name():
    return run(lambda x: x + len(uuid.uuid4().hex))


@refused("?", at="?")
def process_id():
    return run(lambda x: x + (os.getpid() > 0))


@refused("?", at="?")
def number_of_cores():
    return run(lambda x: x + (os.cpu_count() > 0))


@refused("?", at="?")
def count_of_references():
    held = []
    others = [held] * either(1, 2)
    return run(lambda x: x + (sys.getrefcount(held) > 0)), len(others)


@refused("?", at="?")
def hash_of_a_string():
    return run(lambda x: x + (hash("layer") != 0))


@refused("?", at="?")
def arrays_that_are_alive():
    kept = [jax.device_put(np.zeros(77)) for _ in range(either(1, 2))]
    return run(lambda x: x * sum(array.shape == (77,) for array in jax.live_arrays())), len(kept)

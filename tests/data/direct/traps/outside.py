"""What lies outside the process. The tests set TRAP_VALUE, and the files `value.txt`, `table.npy` and `shards/`."""

import ctypes
import glob
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import cfg
import jax
import jax.numpy as jnp
import numpy as np
from harness import either, hits, notices, refused, run


@hits()
def variable_that_is_the_same():
    return run(lambda x: x * len(os.environ["PATH"]))


@notices("the environment variable TRAP_VALUE changed")
def variable():
    return run(lambda x: x * float(os.environ["TRAP_VALUE"]))


@notices("the environment variable TRAP_EXTRA changed")
def variable_that_may_be_unset():
    with mock.patch.dict(os.environ, either({}, {"TRAP_EXTRA": ""})):
        return run(lambda x: x + (os.getenv("TRAP_EXTRA") is None))


@notices("the environment variable TRAP_VALUE changed")
def variable_as_bytes():
    return run(lambda x: x * float(os.environb[b"TRAP_VALUE"]))


@notices("the environment variable TRAP_VALUE changed")
def variable_read_by_the_standard_library():
    return run(lambda x: x * float(os.path.expandvars("$TRAP_VALUE")))


@refused("it reads the whole environment")
def all_variables():
    return run(lambda x: x * float(os.environ.copy()["TRAP_VALUE"]))


@notices("cfg.AT_IMPORT changed")
def variable_read_at_import():
    return run(lambda x: x * cfg.AT_IMPORT)


@notices("the environment variable TRAP_VALUE changed")
def variable_read_by_an_import_in_the_trace():
    def step(x):
        import late

        return x * late.VALUE

    return run(step), "late" in sys.modules


@notices("the file value.txt changed")
def contents_of_a_file():
    return run(lambda x: x * json.loads(Path("value.txt").read_text()))


@notices("the file table.npy changed")
def file_loaded_by_numpy():
    return run(lambda x: x * np.load("table.npy"))


@notices("the file value.txt changed")
def file_read_by_native_code():
    return run(lambda x: x * np.fromfile("value.txt", "u1")[0])


@refused("it can reach an object of type mmap.mmap")
def file_that_is_mapped():
    table = np.load("table.npy", mmap_mode="r")
    return run(lambda x: x * table[0])


@refused("it can reach an object of type io.TextIOWrapper")
def file_that_is_already_open():
    with open("value.txt") as file:
        return run(lambda x: x * float(file.read()))


@notices("the file shards/2 changed")
def existence_of_a_file():
    return run(lambda x: x + os.path.exists("shards/2"))


@notices("the file shards/2 changed")
def file_that_fails_to_open():
    def step(x):
        try:
            with open("shards/2"):
                return x
        except FileNotFoundError:
            return -x

    return run(step)


@refused("it uses os.access")
def access_to_a_file():
    return run(lambda x: x + os.access("shards/2", os.R_OK))


@notices("the file shards/1 changed")
def time_of_a_file():
    return run(lambda x: x * os.path.getmtime("shards/1"))


@notices("the folder shards changed")
def listing_of_a_folder():
    return run(lambda x: x * len(os.listdir("shards")))


@refused("it uses os.scandir")
def files_that_match_a_pattern():
    return run(lambda x: x * len(glob.glob("shards/*")))


@refused("it uses os.scandir")
def size_from_a_listing():
    return run(lambda x: x * sum(entry.stat().st_size for entry in os.scandir("sized")))


@refused("it uses os.readlink")
def target_of_a_link():
    return run(lambda x: x * int(os.readlink("link")[-1]))


@notices("the working directory changed")
def working_folder():
    previous = os.getcwd()
    os.chdir(either("sized", "shards"))
    try:
        return run(lambda x: x * len(Path.cwd().name))
    finally:
        os.chdir(previous)


@notices("the module optional changed")
def optional_import():
    def step(x):
        try:
            import optional  # noqa: F401
        except ImportError:
            return x
        return -x

    return run(step)


@notices("the module optional_too changed")
def search_for_a_module():
    return run(lambda x: x + (importlib.util.find_spec("optional_too") is None))


@refused("it uses ctypes.dlsym")
def native_state():
    libc = ctypes.CDLL(None)
    libc.srand(either(1, 2))
    return run(lambda x: x * (libc.rand() % 100))


@refused("it can reach an object of type ctypes.c_int")
def native_memory():
    cell = ctypes.c_int(either(1, 2))
    return run(lambda x: x * cell.value)


@refused("it uses os.pipe")
def another_program():
    return run(lambda x: x * float(subprocess.check_output(["cat", "value.txt"])))


@refused("it uses sys.getrecursionlimit")
def limit_of_the_interpreter():
    previous = sys.getrecursionlimit()
    sys.setrecursionlimit(either(2000, 3000))
    try:
        return run(lambda x: x * sys.getrecursionlimit())
    finally:
        sys.setrecursionlimit(previous)


@notices("the file table.npy changed")
def file_loaded_by_jax():
    return run(lambda x: x * jnp.load("table.npy"))


@notices("the file shards/2 changed")
def file_sought_by_a_tree_map():
    return run(lambda x: x + jax.tree.map(os.path.exists, ["shards/2"])[0])

"""What a program may do with a compiled function. `test_like_stock` runs this with and without the hooks.

Each program prints what it saw. JAX is imported once, and each group then runs in a fork that has yet to start it.
"""

import atexit
import gc
import multiprocessing
import os
import pickle
import random
import re
import signal
import sys
import tempfile
import threading
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify, io_callback, serialize_executable
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import Mesh, NamedSharding, PartitionSpec

TOGETHER, ALONE = [], []
X = np.arange(4, dtype="f4")


def together(program):
    TOGETHER.append(program)


def alone(program):
    """For one that changes its process, or ends it."""
    ALONE.append(program)


def through_a_pickle(compiled, devices=None):
    placed = {"execution_devices": devices or jax.devices()[:1]} if jax.__version_info__ >= (0, 6, 1) else {}
    saved = pickle.loads(pickle.dumps(serialize_executable.serialize(compiled)))
    return serialize_executable.deserialize_and_load(*saved, **placed)


@together
def pickles():
    print(through_a_pickle(jax.jit(lambda x: jnp.tanh(x * x).sum()).lower(X).compile())(X))


@together
def pickles_after_a_call():
    function = jax.jit(lambda x: jnp.cos(x) + 7)
    function(X)
    print(through_a_pickle(function.lower(X).compile())(X))


@together
def pickles_programs_that_differ_in_a_constant_while_others_are_freed():
    for seed in range(4):
        table = np.random.default_rng(seed).standard_normal(500, dtype="f4")
        compiled = jax.jit(lambda x, table=table: (x[0] + jnp.asarray(table))[:2]).lower(X).compile()
        print(through_a_pickle(compiled)(X))
        del compiled
        jax.clear_caches()


@together
def pickles_one_program_for_each_choice_of_devices():
    first, second = jax.devices()
    for devices in ([first], [second], [first, second], [second, first]):
        x = jax.device_put(X, NamedSharding(Mesh(np.array(devices), ("x",)), PartitionSpec("x")))
        result = through_a_pickle(jax.jit(lambda x: x * x.sum()).lower(x).compile(), devices)(x)
        print([(shard.device.id, shard.data) for shard in result.addressable_shards])


def sharded():
    return jax.device_put(X, NamedSharding(Mesh(np.array(jax.devices()), ("x",)), PartitionSpec("x")))


def partitioned(make_part):
    """A function that XLA asks `make_part` for while it compiles."""
    function = custom_partitioning(lambda x: x)
    function.def_partition(
        partition=lambda mesh, args, _: (mesh, make_part(), args[0].sharding, (args[0].sharding,)),
        infer_sharding_from_operands=lambda mesh, args, _: args[0].sharding,
        **({"sharding_rule": "i -> i"} if jax.__version_info__ >= (0, 6) else {}),
    )
    return jax.jit(function)


@together
def frees_its_compile_time_callbacks_so_that_their_addresses_are_reused():
    for factor in range(3):
        print(partitioned(lambda factor=factor: lambda x: x * factor)(sharded()))
        jax.jit(lambda x: jax.debug.inspect_array_sharding(x, callback=lambda _: print("seen")) or x)(sharded())
        jax.clear_caches(), gc.collect()


@together
def catches_its_deadline_in_a_compile_time_callback():
    def expire(*_):
        raise TimeoutError

    def tune():
        try:
            # Some releases compile on another thread, where no handler runs.
            if threading.current_thread() is threading.main_thread():
                signal.raise_signal(signal.SIGUSR2)
        except TimeoutError:
            return lambda x: -x
        return lambda x: x

    signal.signal(signal.SIGUSR2, expire)
    print(partitioned(tune)(sharded()))


@together
def asks_about_the_executable():
    compiled = jax.jit(lambda x: jnp.sin(x) @ x).lower(X).compile()
    costs, memory = compiled.cost_analysis(), compiled.memory_analysis()
    print("sine" in compiled.as_text(), (costs[0] if isinstance(costs, list) else costs)["flops"])
    print(memory.argument_size_in_bytes, memory.output_size_in_bytes, memory.temp_size_in_bytes)
    print(compiled.input_shardings, compiled.output_shardings)
    print([module.name for module in compiled.runtime_executable().hlo_modules()])


@together
def donates():
    given = jax.device_put(X) + 0
    print(jax.jit(lambda x: x - 1, donate_argnums=0)(given), given.is_deleted())


@together
def calls_back():
    for factor in (2, 3):

        def function(x, factor=factor):
            jax.debug.print(f"{factor} {{}}", x, ordered=True)
            x = jax.pure_callback(lambda value: np.asarray(value) * factor, x, x)
            return io_callback(lambda value: np.asarray(value) + factor, x, x)

        print(jax.jit(function)(X).block_until_ready())
        jax.effects_barrier()


@together
def checks_for_errors():
    print(jax.jit(checkify.checkify(lambda x: x / x[0], errors=checkify.div_checks))(X)[0].get())
    with jax.debug_nans(True):
        try:
            jax.jit(lambda x: jnp.log(x - 1))(X)
        except FloatingPointError as error:
            print(type(error))


@together
def fails_to_compile():
    try:
        jax.jit(lambda x: x / 9).lower(X).compile({"xla_no_such_option": 1})
    except Exception as error:
        print(type(error).__name__, "xla_no_such_option" in str(error))


@together
def runs_on_each_device():
    function = jax.jit(lambda x: x * 11)
    for device in reversed(jax.devices()):
        result = function(jax.device_put(X, device))
        print(result, result.devices(), result.addressable_shards[0].device)


@together
def shards_and_maps():
    for devices in (jax.devices(), jax.devices()[::-1]):
        split = jax.device_put(X, NamedSharding(Mesh(np.array(devices), ("d",)), PartitionSpec("d")))
        result = jax.jit(lambda x: jnp.roll(x, 1) + x.sum())(split)
        print([(shard.device.id, shard.data) for shard in result.addressable_shards])
    print(jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")(X.reshape(2, 2)))


@together
def calls_libraries_and_loops():
    def function(key):
        matrix = jax.random.normal(key, (3, 3))
        return jax.lax.scan(lambda total, row: (total + row, None), jnp.zeros(3), jnp.linalg.inv(matrix))[0]

    print(jax.jit(function)(np.zeros(2, "u4")))


@together
def exports():
    exported = jax.export.export(jax.jit(lambda x: x**2 - 3))(X)
    print(jax.jit(exported.call)(X))


@together
def compiles_in_threads():
    print(list(ThreadPoolExecutor(3).map(lambda n: float(jax.jit(lambda x: x.sum() * (n % 2))(X)), range(6))))


@together
def keeps_its_own_state():
    def handler(*_):
        pass

    signal.signal(signal.SIGUSR1, handler)
    random.seed(0)
    environment, folder, threads = dict(os.environ), os.getcwd(), threading.active_count()
    jax.jit(lambda x: x - 5)(X)
    print(random.random(), dict(os.environ) == environment, os.getcwd() == folder, os.umask(0o22) == os.umask(0o22))
    print(signal.getsignal(signal.SIGUSR1) is signal.signal(signal.SIGUSR1, signal.SIG_DFL) is handler)
    print(sum(not thread.daemon for thread in threading.enumerate()) <= threads)


@together
def frees_its_arrays_without_the_collector():
    gc.collect(), gc.disable()
    before = len(jax.live_arrays())
    jax.jit(lambda x: x - 6)(jax.device_put(X + 1))
    print(len(jax.live_arrays()) - before)
    gc.enable()


@together
def has_odd_names_and_static_arguments():
    class Settings(dict):
        __getattr__ = dict.__getitem__

        def __hash__(self):
            return 1

        def __call__(self):
            pass

        def __repr__(self):
            raise RuntimeError("not for printing")

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for name in ("a/b c", "größe", "x" * 100):

            def function(x, settings):
                return x + settings.k

            function.__name__ = name
            print(jax.jit(function, static_argnums=1)(X, Settings(k=2)))


@alone
def dumps():
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XLA_FLAGS"] += f" --xla_dump_to={folder}"
        jax.jit(lambda x: jnp.sin(x) * 2)(X).block_until_ready()
        print(sorted(re.sub(r"\d{10,}", "TIME", name) for name in os.listdir(folder)))


@alone
def is_a_jax_test_case():
    import unittest

    from jax._src import test_util

    class Kernel(test_util.JaxTestCase):
        def test_double(self):
            self.assertAllClose(jax.jit(lambda x: 2 * x)(X), 2 * X)

        def test_triple(self):
            self.assertAllClose(jax.jit(lambda x: 3 * x)(X), 3 * X)

    unittest.defaultTestLoader.loadTestsFromTestCase(Kernel).run(result := unittest.TestResult())
    print(result.testsRun, result.errors, result.failures)


@alone
def closes_every_descriptor_and_moves():
    jax.jit(lambda x: x + 13)(X)
    os.closerange(3, 256)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        files = [open(str(number), "w") for number in range(8)]  # noqa: SIM115
        print(jax.jit(lambda x: x + 14)(X), sum(os.path.getsize(file.name) for file in files), len(os.listdir()))


@alone
def compiles_at_exit_and_fails():
    atexit.register(lambda: print(jax.jit(lambda x: x + 15)(X)))
    print(jax.jit(lambda x: x + 16)(X))
    sys.exit(3)


@alone
def forks_workers_and_is_killed():
    print(jax.jit(lambda x: x + 17)(X), flush=True)
    child = multiprocessing.get_context("fork").Process(target=os._exit, args=(4,))
    child.start(), child.join()
    print(child.exitcode, flush=True)
    os.kill(os.getpid(), signal.SIGTERM)


@alone
def forks_a_child_that_exits_normally():
    if "stock" in sys.argv:
        print(5)  # Stock JAX's child crashes or hangs, so this is what it should have printed.
        return
    jax.jit(lambda x: x + 18)(X).block_until_ready()
    if not (child := os.fork()):
        gc.unfreeze()
        signal.alarm(30)
        sys.exit(5)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


def run(programs):
    for program in programs:
        print(f"== {program.__name__}", flush=True)
        try:
            program()
        except Exception as error:
            traceback.print_exc()
            print("raised", type(error).__name__)


if __name__ == "__main__":
    os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"
    atexit.unregister(gc.freeze)  # See tests/interpreters.py.
    gc.freeze()  # Or each exit would take longer than its program.
    for group in (TOGETHER, *([program] for program in ALONE)):
        if not (process := os.fork()):
            sys.exit(run(group))
        print("status", os.waitstatus_to_exitcode(os.waitpid(process, 0)[1]), flush=True)

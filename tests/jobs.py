"""Real multi-process jobs on loopback."""

import re
import socket
import textwrap

from .support import Project, finish

# One process that forks its ranks imports JAX only once.
_FORK = """
import os
ranks, rank = int(os.environ["RANKS"]), int(os.environ.get("RANK", -1))
if rank < 0:
    children = []
    for rank in range(ranks):
        if not (child := os.fork()):
            break
        children.append(child)
    else:
        os._exit(any([os.waitpid(child, 0)[1] for child in children]))
    if disks := os.environ.get("DISKS"):
        os.makedirs(f"{disks}{rank}", exist_ok=True), os.chdir(f"{disks}{rank}")
        jax.config.update("jax_compilation_cache_dir", "./cache")
"""
_JOIN = """
import functools, signal
from jax._src import compiler, distributed, lib
from jax.sharding import Mesh, NamedSharding, PartitionSpec
signal.alarm(100)  # JAX catches SIGTERM, and a rank that hangs must not outlive its test.
native = lib.xla_client._xla
native.make_gloo_tcp_collectives = functools.partial(native.make_gloo_tcp_collectives, hostname="127.0.0.1")
jax.config.update("jax_cpu_collectives_implementation", "gloo")
address = os.environ["COORDINATOR"]
jax.distributed.initialize(address, ranks, rank, [0], coordinator_bind_address=address)
client = getattr(distributed.global_state, "client", None)
spread = NamedSharding(Mesh(np.array(jax.devices()), ("ranks",)), PartitionSpec("ranks"))
COMPILE = next(name for name in ("backend_compile_and_load", "backend_compile") if hasattr(compiler, name))

def say(*words):
    os.write(1, f"\\n{rank} {' '.join(map(str, words))}\\n".encode())

def compiled(name, weights=np.ones(1, "f4"), **options):
    '''A program of all the ranks' devices. It says whether JAX counted a hit.'''
    def function(x):
        return (x[:, None] * weights).max(axis=1).sum() * len(name)
    function.__name__, hits = name, EVENTS["cache_hits"]
    executable = jax.jit(function).lower(jax.ShapeDtypeStruct((ranks,), "f4", sharding=spread)).compile(options or None)
    say(name, "hit" if EVENTS["cache_hits"] > hits else "miss")
    return executable

def check(executable, name, factor=1):
    x = jax.make_array_from_callback((ranks,), spread, lambda part: np.arange(1, ranks + 1, dtype="f4")[part])
    assert float(executable(x).addressable_data(0)) == sum(range(ranks + 1)) * len(name) * factor

def in_turn(name, first, **options):
    '''The other ranks ask for it only when that one has its executable.'''
    if rank != first:
        client.blocking_key_value_get(f"done/{name}", 60_000)
    executable = compiled(name, **options)
    if rank == first:
        client.key_value_set(f"done/{name}", "")
    return executable
"""
# As they have on a GPU, and on a CPU from JAX 0.12.2.
SAME_KEYS = """
from jax._src import cache_key
def hash_devices(hash_obj, accelerators, backend=None):
    cache_key._hash_devices(hash_obj, accelerators)
cache_key._hash_accelerator_config = hash_devices
"""
SHARE_BINARY = {"JAX_SHARE_BINARY_BETWEEN_HOSTS": 1}
# What XLA does on a GPU, unless told not to: no rank's compilation of a program ends before every rank's has begun.
SHARDED_AUTOTUNING = """
sys.modules["_jaxcache.hooks.jax.distributed"].AUTOTUNING_PLATFORMS.add("cpu") if "_jaxcache" in sys.modules else None
def autotuning(backend, module, *arguments, compile=getattr(compiler, COMPILE), seen=collections.Counter()):
    [options] = [each for each in arguments if hasattr(each, "env_option_overrides")]
    program = module.operation.attributes["sym_name"].value
    if dict(options.env_option_overrides).get("xla_gpu_shard_autotuning", "untuned" not in program):
        seen[program] += 1
        client.wait_at_barrier(f"{program}{seen[program]}", 30_000)
    return compile(backend, module, *arguments)
setattr(compiler, COMPILE, autotuning)
"""


def rank_program(project, *parts):
    return project.program(_FORK + _JOIN + "".join(map(textwrap.dedent, parts)))


def _meeting(ranks):
    with socket.create_server(("127.0.0.1", 0)) as server:
        return {"RANKS": ranks, "COORDINATOR": f"127.0.0.1:{server.getsockname()[1]}"}


def forked_job(project, ranks, *, disks="disk", env=None, **options):
    """One `run`. Each rank has a folder of its own, unless `disks` is None."""
    return project.hooked(env={**_meeting(ranks), "DISKS": disks, **(env or {})}, **options)


def machines(project, names, *parts):
    found = [Project(project.root / name, project.python) for name in names]
    for machine in found:
        rank_program(machine, *parts)
    return found


def launch(hosts, *, flags=(), env=None, stock=()):
    """As a scheduler does it, with a command for each rank. Those in `stock` have no hooks."""
    env = {**_meeting(len(hosts)), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0, **(env or {})}
    commands = [
        [host.python.path, "main.py"] if rank in stock else host.hooked_command(flags=flags)
        for rank, host in enumerate(hosts)
    ]
    started = [host.start(commands[rank], env | {"RANK": rank}) for rank, host in enumerate(hosts)]
    return [finish(rank) for rank in started]


def outcomes(*done):
    """For each program, what each rank said of it, like "hit hit miss"."""
    said = {}
    # Gloo prints its own lines in pieces, which may come between these.
    lines = [line.split() for each in done for line in each.printed if re.fullmatch(r"\d+ \w+ \w+", line)]
    for _, name, outcome in sorted(lines, key=lambda words: int(words[0])):
        said.setdefault(name, []).append(outcome)
    return {name: " ".join(each) for name, each in said.items()}

"""Large caches, made by repeating real entries and their records under new keys."""

import hashlib
import os
import subprocess
import sys
import sysconfig
import time

from jaxcache_cli.formats import entry
from jaxcache_cli.projects import Project, machine_id
from jaxcache_cli.settings import user_folder
from jaxcache_cli.store.history import History
from jaxcache_cli.store.local import LocalEntryStore
from jaxcache_cli.store.sidecars.usage_notes import CacheUser, UsageNotes, short_hash

from .measuring import JAXCACHE

PROGRAM = """
import sys, jax, jax.numpy as jnp, numpy as np
def step(params, batch):
    hidden = jnp.tanh(batch["x"].sum(0)[:8] + params["b"])
    return {"b": params["b"] * 2, "w": params["w"] + hidden.sum()}, hidden
x = np.ones((int(sys.argv[1]), 16), "f4")
jax.jit(step)({"b": np.ones(8, "f4"), "w": np.ones((16, 8), "f4")}, {"x": x})
for function in (jnp.sin, jnp.cumsum, jax.nn.softmax, *[jnp.cos] * (len(sys.argv) - 2)):
    jax.jit(function)(x)
"""
MODULES, PROJECTS = 300, 7


def run_program(root, cache, *arguments):
    (root / "program.py").write_text(PROGRAM)
    command = [JAXCACHE, "run", "-d", cache, "--", sys.executable, root / "program.py", *arguments]
    subprocess.run(list(map(str, command)), check=True, capture_output=True)


def real_entries(root):
    """Pairs of an entry's bytes and its record."""
    if not (root / "seed").exists():
        run_program(root, root / "seed", 32)
    seed = LocalEntryStore(str(root / "seed"))
    return [(seed.load(key), seed.record(key)) for key in sorted(seed.keys())]


def build(root, count, *, hooked, name=None):
    """As the hooks leave a cache, with all that they keep beside the entries, or as an uncapped stock JAX does."""
    import zstandard

    folder = root / (name or f"{'hooked' if hooked else 'stock'}-{count}")
    if folder.exists():
        return folder
    cache, seeds = LocalEntryStore(str(folder)), real_entries(root)
    history, now = History(cache.folder), time.time()
    cache.folder.make_folder(".jaxcache/records" if hooked else "")
    seeds = [(data if hooked else zstandard.compress(entry.decompress(data)), r, r.hashed()) for data, r in seeds]
    projects = [Project(None, str(root / f"project-{number}")) for number in range(PROJECTS)]
    used_by = {project: [] for project in projects}
    for number in range(count):
        data, record, parts = seeds[number % len(seeds)]
        module = record.key[:-65] + (f"_{group}" if (group := number % MODULES // len(seeds)) else "")
        components = parts.changing(custom_hook=b"%d" % number)
        key, used = f"{module}-{components.hash()}", now - 3600 - 20 * (count - number)
        (folder / f"{key}-cache").write_bytes(data)
        os.utime(folder / f"{key}-cache", (used, used))
        if hooked:
            # A tenth are shared with another project.
            for user in (number, number + 1)[: 1 + (number % 10 == 0)]:
                used_by[projects[user % PROJECTS]].append(short_hash(key))
            seen = record.header["seen"] | {"project": projects[number % PROJECTS]}
            record = record.with_components(key, components.others).with_header(seen=seen)
            (folder / f"{key}-atime").write_bytes(int(used * 1e9).to_bytes(8, "little"))
            (folder / ".jaxcache/records" / key).write_bytes(record.encode())
            if count - number < 30_000:
                history.add(record)
    history.trim()
    for project, hashes in used_by.items():
        os.makedirs(project.path, exist_ok=True)
        user = CacheUser(project, machine_id(user_folder()), sys.executable, sysconfig.get_path("purelib"))
        UsageNotes(cache.folder).note_use(user, hashes)
    return folder


def new_key(seed):
    return f"jit_new-{hashlib.sha256(str(seed).encode()).hexdigest()}"

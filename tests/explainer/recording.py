"""Makes the notes in tests/data/notes, by running real programs under the hooks.

    python -m tests.explainer.recording PYTHON_WITH_ANOTHER_JAX

The tables were written against JAX 0.10.2 and, as the other, 0.6.2. Only `closures` has the facts that were added
after the first release, so keep the others unless their programs change: they show that old notes still compare.
"""

import json
import os
import re
import shutil
import sys
import tempfile
import zlib
from pathlib import Path

from jaxcache_cli.keys.record import Record
from jaxcache_cli.runs.reader import Runs
from jaxcache_cli.store.backends.folder import FolderStore
from jaxcache_cli.store.history import History

from ..ops.test_why_reasons import FOUR_DEVICES, PROGRAM
from ..support import OWN_PYTHON, Project, Python
from .notes import NOTES

CALLS = """
def grown(tree):
    return sum(jax.tree.leaves(tree))
jax.jit(grown)({"a": x, "c": x, "d": x} if LATER else {"a": x, "b": x})

def widened(tree):
    return jax.tree.map(jnp.sum, tree)
jax.jit(widened)([np.ones(2 + LATER, "f4")] * 4)

def keyworded(b, a):
    return b.sum() - a.sum()
jax.jit(keyworded)(b=x, a=x[0]) if LATER else jax.jit(keyworded)(x, x[0])

def keeping(state):
    return state + 1
jax.jit(keeping, donate_argnums=[0] * (not LATER))(x)

def remeshed(x):
    return x * 3
wide = Mesh(np.array(jax.devices()).reshape((4, 1) if LATER else (2, 2)), ("data", "model"))
jax.jit(remeshed)(jax.device_put(x, NamedSharding(wide, P("data"))))

def placed(x):
    return x * 4
jax.jit(placed, out_shardings=NamedSharding(mesh, P("model" if LATER else "data")))(x)

def tabled(x):
    return x.sum() * np.array([0, 1, 2, 3, 4, 5, 6, 7, 8, 10 if LATER else 9], "f4")
jax.jit(tabled)(x)

def lengthened(x):
    return (x.sum() * np.arange(3 + LATER, dtype="f4")).sum()
jax.jit(lengthened)(x)

jnp.ones(5 + LATER)
"""
SMALL = """
def f(x):
    return x * 2
jax.jit(f, **OPTIONS)(np.ones(SIZE, "f4"))
"""
SWEEP = """
def f(a, b):
    return a.sum() + b.sum() * SCALE
for a, b in json.loads(sys.argv[1]):
    jax.jit(f)(np.ones(a, "f4"), np.ones(b, "f4"))
jax.tree.map(jnp.negative, [np.ones(a + 10), np.ones(a + 20)])
"""
CLOSURES = """
LATER, TOKEN = len(sys.argv) > 1, "a secret that stays out of records"
table = np.arange(100, dtype="f4") + LATER
def make(rate, axis):
    def f(x):
        assert TOKEN
        return (x * rate).sum(axis).sum() * table
    return jax.jit(f)
x = np.ones((2, 3), "f4")
make(0.2 if LATER else 0.1, int(LATER))(jax.device_put(x, jax.devices()[0]) if LATER else x)
"""
FAST = "--xla_cpu_enable_fast_math=true"
LOCATED = {"JAX_COMPILATION_CACHE_INCLUDE_METADATA_IN_KEY": 1}


def with_neutral_paths(note, project):
    def neutral(text):
        text = text.replace(str(project.root), "/srv/example")
        return re.sub(r'/[^"\s]*/(site-packages|lib/python3\.\d+)/(?!site-packages)', r"/srv/venv/\1/", text)

    facts, text = (zlib.compress(neutral(part).encode(), 9) for part in (json.dumps(note.facts), note.text))
    return Record(json.loads(neutral(json.dumps(note.header))), {"facts": facts, "text": text, "module": b""})


def record_run(project, scenario, run, *arguments, env=None):
    env = {"JAXCACHE_RUN_ID": run, "JAX_COMPILATION_CACHE_DIR": "cache", **(env or {})}
    project.hooked("main.py", *arguments, env=env)
    cache = FolderStore(str(project.root / env["JAX_COMPILATION_CACHE_DIR"]))
    (folder := NOTES / scenario / run).mkdir(parents=True)
    missed = [event["key"] for event, *_ in Runs(cache).get(run).requests if event["event"] == "miss"]
    for number, key in enumerate(missed):
        note = with_neutral_paths(History(cache).note(key), project)
        (folder / f"{number:02}-{note.header['function']['name'].strip('<>')}").write_bytes(note.encode())


def record_edits(project):
    project.env["XLA_FLAGS"] = FOUR_DEVICES
    project.program(PROGRAM + CALLS)
    record_run(project, "edits", "before", env={"PYTHONHASHSEED": 1})
    project.program(PROGRAM.replace("lax.sin(y)", "lax.cos(y)") + CALLS)
    record_run(project, "edits", "after", "later", env={"PYTHONHASHSEED": 2})
    record_run(project, "edits", "again", "later", env={"PYTHONHASHSEED": 3})


def record_environments(root, other_python):
    def run(name, env=None, setup="", size=2, options=None, python=OWN_PYTHON):
        project = Project(root, python)
        shutil.rmtree(project.cache, ignore_errors=True)
        project.program(f"SIZE, OPTIONS = {size}, {options or {}}; {setup}" + SMALL)
        record_run(project, "environments", name, env=env)

    run("plain")
    run("flag", {"XLA_FLAGS": FAST})
    run("flag-and-shape", {"XLA_FLAGS": FAST}, size=3)
    run("four-devices", {"XLA_FLAGS": FOUR_DEVICES})
    run("second-device", {"XLA_FLAGS": FOUR_DEVICES}, "jax.config.update('jax_default_device', jax.devices()[1])")
    run("option", options={"compiler_options": {"xla_embed_ir_in_executable": True}})
    run("no-shardy", {"JAX_USE_SHARDY_PARTITIONER": 0})
    run("hook", setup="jax._src.cache_key.custom_hook = lambda: 'v2'")
    run("backend", setup="jax._src.cache_key._hash_platform = lambda h, _: h.update(b'cuda 13')")
    run("moved", {"JAX_COMPILATION_CACHE_DIR": "moved"})
    run("no-xla-caches", {"JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES": "none"})
    run("zlib", Project(root).without("zstandard"))
    run("located", LOCATED)
    run("located-lower", LOCATED, "\n\n")
    run("other-jaxlib", python=other_python)
    run("other-jaxlib-and-shape", size=3, python=other_python)


def record_sweep(project):
    for run, scale, shapes in (
        ("first", 2, [[1, 9], [2, 9], [3, 3]]),
        ("second", 2, [[4, 9]]),
        ("edited", 5, [[1, 9], [2, 9]]),
    ):
        project.program(SWEEP.replace("SCALE", str(scale)))
        record_run(project, "sweep", run, shapes)


def record_closures(project):
    project.program(CLOSURES)
    record_run(project, "closures", "before")
    record_run(project, "closures", "after", "later")


if __name__ == "__main__":
    os.environ["JAX_PLATFORMS"] = "cpu"
    shutil.rmtree(NOTES, ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch:
        record_edits(Project(Path(scratch, "edits").resolve()))
        record_environments(Path(scratch, "environments").resolve(), Python(sys.argv[1]))
        record_sweep(Project(Path(scratch, "sweep").resolve()))
        record_closures(Project(Path(scratch, "closures").resolve()))

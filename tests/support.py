"""Real processes and real entries, for all the tests."""

import collections
import hashlib
import json
import os
import pty
import re
import shlex
import shutil
import subprocess
import sys
import termios
import textwrap
import time
from pathlib import Path

import pytest

from . import launching
from .interpreters import EVERY_RELEASE as EVERY_RELEASE
from .interpreters import OWN_PYTHON as OWN_PYTHON
from .interpreters import REAL_START as REAL_START
from .interpreters import RELEASES as RELEASES
from .interpreters import Python as Python

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"
DAY = 86400
PATIENCE = 240
QUICK_COMPILER = {"JAX_DISABLE_MOST_OPTIMIZATIONS": 1}
JAXCACHE = [sys.executable, "-m", "jaxcache_cli"]


# Keeping the collector off JAX's modules saves a third of a short program's time.
COUNTING = """
import atexit, collections, gc, json, sys; gc.disable(); atexit.unregister(gc.freeze)
import jax, jax.numpy as jnp, numpy as np; gc.freeze(); gc.enable()
EVENTS = collections.Counter()
jax.monitoring.register_event_listener(lambda name, **_: EVENTS.update([name.rpartition("/")[2]]))
jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: EVENTS.update([name.rpartition("/")[2]]))
atexit.register(lambda: print("EVENTS", json.dumps(EVENTS)))
"""
# Newer releases pass a closed-over array as an argument, which leaves it out of the key and the entry.
EMBED_CONSTANTS = """
for name, value in [("jax_use_simplified_jaxpr_constants", False), ("jax_embedded_constants_max_bytes", -1)]:
    if name in jax.config.values:
        jax.config.update(name, value)
"""

# It gives the thread that loads ahead all the time that it wants, as a long trace would.
SETTLE = """
import time
from _jaxcache.hooks.prefetch import loader
def settle():
    jax.devices()
    for each in list(loader._running):
        while each.is_running and not each._changed._waiters:
            time.sleep(0.002)
"""
COUNT_WRITES = """
import os
def count_write(event, arguments, cache=os.environ["JAX_COMPILATION_CACHE_DIR"]):
    is_write = event == "os.rename" or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
    if is_write and str(path := arguments[event == "os.rename"]).startswith(cache):
        os.write(2, f"WROTE {path}\\n".encode())
sys.addaudithook(count_write)
"""

TWO_FUNCTIONS = """
@jax.jit
def step(params, batch):
    return jnp.tanh(batch["x"] @ params["w"]).sum()

def scale(x):
    return x * 3

print(float(step({"w": np.ones((4, 2), "f4")}, {"x": np.ones((8, 4), "f4")})), float(jax.jit(scale)(np.float32(2))))
"""
# As a daemon does. Each number that was in use then belongs to a file of the program's.
REUSE_DESCRIPTORS = """
import os
def reuse_descriptors():
    os.closerange(3, 100)
    return [os.open("mine", os.O_RDWR | os.O_CREAT | os.O_APPEND) for _ in range(100)]
def are_untouched(descriptors):
    return not any(os.fstat(each).st_size for each in descriptors)
"""


class Done(subprocess.CompletedProcess):
    report = None

    @property
    def json(self):
        data = json.loads(self.stdout)
        assert data["schema"] == 1
        return data

    @property
    def events(self):
        return json.loads(re.findall(r"^EVENTS (.*)", self.stdout, re.MULTILINE)[-1])

    @property
    def printed(self):
        return [line for line in self.stdout.splitlines() if not line.startswith("EVENTS")]

    @property
    def score(self):
        """Hits and requests, as JAX itself counts them."""
        return self.events.get("cache_hits", 0), self.events.get("compile_requests_use_cache", 0)

    @property
    def warnings(self):
        return [line for line in self.stderr.splitlines() if "warning:" in line.lower()]

    def miss(self, function):
        [found] = [miss for miss in self.report["misses"] if miss["function"] == function]
        return found


class Project:
    """A folder with a program, a cache and a user's home of its own."""

    def __init__(self, root, python=OWN_PYTHON):
        self.root, self.python, self.cache = Path(root), python, Path(root) / "cache"
        self.root.mkdir(exist_ok=True)
        self.env = {"XDG_CACHE_HOME": str(self.root / "xdg"), "JAX_COMPILATION_CACHE_DIR": str(self.cache)}
        self.env["JAXCACHE_DIRECT_MIN_SECONDS"] = "0"  # Tests have small functions.

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(textwrap.dedent(text))
        return name

    def program(self, body=TWO_FUNCTIONS, name="main.py", before=""):
        return self.write(name, textwrap.dedent(before) + COUNTING + textwrap.dedent(body))

    def without(self, package):
        """The environment in which a package cannot be imported."""
        self.write(f"no-{package}/{package}.py", "raise ImportError('not installed')")
        return {"PYTHONPATH": str(self.root / f"no-{package}")}

    def python_with(self, env):
        """An interpreter that has these variables, which jaxcache itself must not see."""
        settings = " ".join(f"{name}={shlex.quote(str(value))}" for name, value in env.items())
        path = self.root / self.write(
            "bin/python", f'#!/bin/sh\n{settings} exec {shlex.quote(self.python.path)} "$@"\n'
        )
        path.chmod(0o755)
        return str(path)

    def environment(self, env=None):
        return {
            name: str(value) for name, value in {**os.environ, **self.env, **(env or {})}.items() if value is not None
        }

    def start(self, command, env=None, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": self.root, **options}
        return subprocess.Popen(list(map(str, command)), env=self.environment(env), **options)

    def execute(self, command, env=None, status=0, stdin=None, **options):
        command, environment = list(map(str, command)), self.environment(env)
        is_plain = command[: len(JAXCACHE)] == JAXCACHE and stdin is None and not options
        if is_plain and launching.suits(environment, self.root):
            ended = launching.run_command(command[len(JAXCACHE) :], environment, self.root, PATIENCE)
            return checked(Done(command, *ended), status)
        process = self.start(command, env, stdin=subprocess.PIPE, **options)
        return finish(process, status, stdin)

    def cli(self, *arguments, **options):
        return self.execute([*JAXCACHE, *arguments], **options)

    def json(self, *arguments, **options):
        return self.cli(*arguments, "--json", **options).json

    def fails(self, *arguments, **options):
        """The message of a command that must exit 2, briefly."""
        done = self.cli(*arguments, status=2, **options)
        assert "Traceback" not in done.stderr and "a bug in jaxcache" not in done.stderr, done.stderr
        return done.stderr

    def hooked_command(self, *arguments, flags=()):
        return [*JAXCACHE, "run", *flags, "--", self.python.path, *(arguments or ["main.py"])]

    def hooked(self, *arguments, flags=(), prefix=(), **options):
        report = self.root / "report.json"
        done = self.execute([*prefix, *self.hooked_command(*arguments, flags=["--report", report, *flags])], **options)
        done.report = json.loads(report.read_text())
        report.unlink()
        assert done.report["hits"] + len(done.report["misses"]) == done.report["requests"]
        return done

    def stock(self, *arguments, env=None, **options):
        env = {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0, **(env or {})}
        return self.execute([self.python.path, *(arguments or ["main.py"])], env=env, **options)

    def on_terminal(self, *arguments, env=None):
        """What an 80-column terminal is sent."""
        ours, theirs = pty.openpty()
        termios.tcsetwinsize(theirs, (24, 80))
        process = self.start([*JAXCACHE, *arguments], {"TERM": "xterm", **(env or {})}, stdout=theirs, stderr=theirs)
        os.close(theirs)
        shown = b""
        with open(ours, "rb", buffering=0) as screen:
            try:
                while chunk := screen.read(65536):
                    shown += chunk
            except OSError:
                pass
        process.wait()
        return shown.decode().replace("\r\n", "\n")

    def stored(self, cache=None):
        names = [path.name for path in (cache or self.cache).glob("jit*") if not path.name.endswith("-atime")]
        return sorted(name.removesuffix("-cache") for name in names)

    def entry(self, module):
        [path] = self.cache.glob(f"jit_{module}-*-cache")
        return path

    def add(self, module="jit_f", data=None, *, seed=None, age=0, atime=True):
        """Put an entry in the cache as stock JAX would have, `age` seconds ago."""
        self.cache.mkdir(exist_ok=True)
        key = make_key(module, len(os.listdir(self.cache)) if seed is None else seed)
        (self.cache / f"{key}-cache").write_bytes(sample_bytes() if data is None else data)
        backdate(self.cache / f"{key}-cache", age)
        if atime:
            (self.cache / f"{key}-atime").write_bytes((time.time_ns() - int(age * 1e9)).to_bytes(8, "little"))
            backdate(self.cache / f"{key}-atime", age)
        return key

    def add_samples(self, *names):
        for name in names:
            shutil.copytree(DATA / "caches" / name, self.cache, dirs_exist_ok=True, copy_function=shutil.copy)


def writes_of(done):
    """How often a program with COUNT_WRITES opened each file of its cache for writing, or renamed one to it."""
    return collections.Counter(re.findall(r"^WROTE (.*)", done.stderr, re.MULTILINE))


def finish(process, status=0, stdin=None):
    try:
        stdout, stderr = process.communicate(stdin, timeout=PATIENCE)
    finally:
        process.kill()
    return checked(Done(process.args, process.returncode, stdout, stderr), status)


def checked(done, status):
    assert status is None or done.returncode == status, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def make_key(module, seed):
    return f"{module}-{hashlib.sha256(f'{module}{seed}'.encode()).hexdigest()}"


def sample(release="cpu-0.10.2", module="train_step"):
    return next(path for path in (DATA / "caches" / release).glob(f"jit_{module}-*") if not path.name.endswith("atime"))


def sample_bytes(release="cpu-0.10.2"):
    return sample(release).read_bytes()


def backdate(path, seconds):
    os.utime(path, (time.time() - seconds,) * 2)


def snapshot(folder):
    return {path: (path.lstat().st_mtime_ns, path.lstat().st_size) for path in [folder, *folder.rglob("*")]}


def footprint(cache):
    """What a cap counts."""
    files = [*cache.glob("*-cache"), *cache.glob("*-atime"), *cache.glob(".jaxcache/records/*")]
    return sum(path.stat().st_size for path in files)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def as_user(uid, gid=None):
    """A command prefix. It keeps only the right to read, since the interpreter may be in root's home."""
    if os.geteuid() != 0 or not shutil.which("setpriv"):
        pytest.skip("acting as another user needs root and setpriv")
    rights = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    return ["setpriv", f"--reuid={uid}", f"--regid={uid}", f"--groups={gid or uid}", *rights]

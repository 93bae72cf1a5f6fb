"""For `doctor`: runs a tiny program cold and warm in a scratch directory, and sees which capabilities work."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from ...errors import JaxCacheError
from ...formats import entry as entry_format
from ...formats.container import compile_options
from ...hooks.jax.capabilities import DESCRIPTIONS, Capability
from ...hooks.launcher import add_hooks, plain_environment, python_path
from ...keys.names import function_of
from ...keys.record import Record
from ...runs.reader import Runs
from ...settings import DIRECT_VARIABLE, DIRECTORY_VARIABLE, RUN_ID_VARIABLE
from ...store.claims import CLAIMS
from ...store.listing import Entry
from ...store.local import LocalEntryStore
from ...workers.client import Worker, describe_exit, last_line
from ...workers.interpreter import Machine
from ...workers.protocol import LOAD, REPLAY, LoadArguments, ReplayArguments

_PROGRAM = """
import contextlib, gc, pathlib, signal, sys
gc.disable()  # It would only slow so short a program.
import jax
from jax.experimental import serialize_executable

def kept(values, factor):
    return values * factor

def cut(values):
    return values + 1

def struck(values):
    return values + 2

def skipped(values):
    return values + 3

def expire(*_):
    raise TimeoutError

gc.freeze()
values = jax.device_put(2)
jax.jit(kept, static_argnums=1)(values, 3), jax.jit(cut)(values)
assert jax.jit(skipped)(values).item() == 5
if sys.argv[1] == "warm":
    with contextlib.suppress(Exception):
        compiled = jax.jit(kept, static_argnums=1).lower(values, 3).compile()
        pathlib.Path("pickle").write_bytes(serialize_executable.serialize(compiled)[0])
    signal.signal(signal.SIGUSR1, expire)
    # JAX fires this event inside a clause that catches every error.
    jax.monitoring.register_event_listener(lambda name, **_: "misses" in name and signal.raise_signal(signal.SIGUSR1))
    try:
        jax.jit(struck)(values)
    except TimeoutError:
        pathlib.Path("struck").touch()
"""
# What the user has set for their own cache is judged elsewhere, and would only spoil the trial.
_CACHE_VARIABLE = re.compile(
    r"JAXCACHE_|JAX_(?:ENABLE_)?COMPILATION_CACHE|JAX_(?:RAISE_)?PERSISTENT_CACHE|JAX_ENABLE_PGLE"
)
_LOAD_SECONDS = 60


class _Trial:
    def __init__(self, python: str, here: Machine, scratch: Path) -> None:
        self._python, self._here, self._scratch = python, here, scratch
        self._cache = LocalEntryStore(str(scratch / "cache"))
        self._environment = {
            name: value for name, value in plain_environment().items() if not _CACHE_VARIABLE.match(name)
        }
        self._environment |= {
            DIRECTORY_VARIABLE: self._cache.place,
            DIRECT_VARIABLE: "skipped",
            "XDG_CACHE_HOME": str(scratch),
            "XLA_FLAGS": re.sub(r"--xla_dump\S*", "", os.environ.get("XLA_FLAGS", "")).strip(),
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        }
        self._environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, python_path(self._environment)))
        self.worker = Worker(python, self._environment)

    def run(self) -> None:
        (self._scratch / "trial.py").write_text(_PROGRAM)
        self._run("cold")
        os.truncate(self._cache.folder.path(self._entry("cut").name), 20)
        self._run("warm")

    def _run(self, name: str) -> None:
        self.worker.stop()  # The device may serve only one process.
        environment = add_hooks(self._environment | {RUN_ID_VARIABLE: name})
        with tempfile.TemporaryFile() as output:
            command = [self._python, "trial.py", name]
            status = subprocess.call(
                command, env=environment, cwd=self._scratch, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
            if status:
                raise JaxCacheError(f"a {name} run of a tiny program {describe_exit(status)}{last_line(output)}")

    def _entry(self, function: str) -> Entry:
        for entry in self._cache.scan():
            if function_of(entry.module) == function:
                return entry
        raise JaxCacheError("a tiny program left no entry")

    def _record(self) -> Record:
        if (record := self._cache.record(self._entry("kept").key)) is None:
            raise JaxCacheError("a tiny program's entry has no record")
        return record

    def _executable(self) -> bytes:
        return entry_format.decompress(self._cache.store.read(self._entry("kept").name))[entry_format.HEADER_BYTES :]

    def store(self) -> bool:
        entry = self._entry("cut")
        return not self._cache.is_damaged(entry) and entry_format.has_checksum(self._cache.store.read(entry.name, 32))

    def counting(self) -> bool:
        runs = (Runs(self._cache.folder).get(name) for name in ("cold", "warm"))
        key = self._entry("kept").key
        events = [[each["event"] for each, *_ in run.requests if each["key"] == key] for run in runs if run]
        return [each[:1] for each in events] == [["miss"], ["hit"]]

    def keys(self) -> bool:
        return self._record().proves_key()

    def names(self) -> bool:
        facts = self._record().facts
        return [row[0] for row in facts["arguments"] or ()] == ["values"] and facts["statics"] == {"factor": "3"}

    def previews(self) -> bool:
        return self._here.backend["record"] is not None

    def rekeying(self) -> bool:
        record = self._cache.usable_record(self._entry("kept").key)
        labels = [record.components["compression"].decode()] if record else ["zlib", "zstandard"]
        return self._here.jax["label"] in labels

    def loading(self) -> bool:
        options = bytes(compile_options(memoryview(self._executable()))).hex()
        platform, name = self._here.backend["platform"], self._entry("kept").name
        asked = LoadArguments(platform=platform, place=self._cache.place, name=name, devices=[0], options=options)
        return list(self.worker.run(LOAD, asked, later_timeout=_LOAD_SECONDS)) == [{"has_devices": True}]

    def replaying(self) -> bool:
        record, path = self._record(), self._scratch / "record"
        path.write_bytes(record.encode())
        return list(self.worker.run(REPLAY, ReplayArguments(path=str(path), check=True))) == [
            {"status": "cached", "key": record.key}
        ]

    def pickles(self) -> bool:
        """Only on CPU does JAX need our help."""
        pickled = (self._scratch / "pickle").read_bytes()
        return self._here.backend["platform"] != "cpu" or self._executable() in pickled

    def waiting(self) -> bool:
        return os.path.isdir(self._cache.folder.path(CLAIMS))

    def signals(self) -> bool:
        return (self._scratch / "struck").exists()

    def timing(self) -> bool:
        run = Runs(self._cache.folder).get("cold")
        work = [each for process in (run.processes if run else ()) for each in process.work()]
        phases = {span[0] for each in work if each["function"]["name"] == "kept" for span in each["spans"]}
        return phases == {"trace", "lower", "compile"}

    def direct(self) -> bool:
        """It takes a third run to skip a trace."""
        runs = Runs(self._cache.folder)
        for notice in cold.notices if (cold := runs.get("cold")) else ():
            if notice["kind"] == "direct-off":
                raise JaxCacheError(notice["message"].partition("because ")[2].rstrip("."))
        self._run("third")
        third = runs.get("third")
        return [each["state"] for process in (third.processes if third else ()) for each in process.direct] == ["hit"]


def _problem(check: Callable[[], bool]) -> str | None:
    try:
        return None if check() else "it failed on a tiny program"
    except (JaxCacheError, OSError) as error:
        return str(error)


def try_capabilities(python: str, here: Machine) -> tuple[dict[Capability, str | None], str | None]:
    """Why each capability does not work, and why direct mode does not."""
    with tempfile.TemporaryDirectory(prefix="jaxcache-") as scratch:
        trial = _Trial(python, here, Path(scratch).resolve())
        with contextlib.closing(trial.worker):
            trial.run()
            problems = {name: here.jax["lost"].get(name) or _problem(getattr(trial, name)) for name in DESCRIPTIONS}
            return problems, _problem(trial.direct)

"""`doctor`: checks the set-up, and gives each finding its remedy."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import re
import shutil
import stat
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ..advice import to_install
from ..configuration import Configuration
from ..errors import JaxCacheError, MissingError, from_os_error
from ..formats import entry as entry_format
from ..formats import options, releases
from ..formats.container import compile_options
from ..hooks.jax.state import ENABLED, MAX_SIZE, SIZE_THRESHOLD, TIME_THRESHOLD
from ..hooks.jax.versions import DESCRIPTIONS
from ..hooks.launcher import add_hooks, plain_environment, python_path
from ..hooks.program_settings import untrusted_in
from ..keys.names import ENTRY_SUFFIX, function_of
from ..keys.record import Record
from ..runs.reader import Runs
from ..settings import (
    DIRECT_MINIMUM_VARIABLE,
    DIRECT_VARIABLE,
    DIRECTORY_VARIABLE,
    DISABLE_VARIABLE,
    FROM_DEFAULT,
    FROM_PROGRAM,
    JAX_MAX_SIZE_VARIABLE,
    RUN_ID_VARIABLE,
    Location,
    is_disabled,
)
from ..settings_file import OWN_FILE
from ..store.backends.base import TEMPORARY
from ..store.claims import CLAIMS
from ..store.entries import EntryStore
from ..store.listing import Entry
from ..store.local import LocalEntryStore
from ..store.opening import local_entries, required_package
from ..store.remote import Remote
from ..units import format_size
from ..words import count
from ..workers.interpreter import JaxRuntime, probe
from ..workers.protocol import LOAD, REPLAY, LoadArguments, ReplayArguments
from ..workers.worker import Worker, run_program
from .enable_disable import Environment
from .entry_details import fill_details
from .find_run import recent_runs
from .inspect import open_entry

_UPGRADE = "Upgrade jaxcache-cli."
_RELOCATE = "The hooks serve them still. `jaxcache relocate` adds the new keys."
_ESSENTIAL = ("store", "counting")
_SAMPLED_ENTRIES = 200
_SAMPLED_BYTES = 500_000_000
_LOW_DISK_BYTES = 1_000_000_000
_LOW_DISK_SHARE = 0.02
_NOTICE_REMEDIES = {
    "late-variable": "Set it before `import jax`, or call jaxcache_cli.install() afterwards.",
    "late-change": "Set the directory before the first compilation.",
    "cache-off": "Check jax_enable_compilation_cache and jax_compilation_cache_dir in the program.",
    "off-ignored": "Turn it off before the first compilation, or call reset_cache() afterwards.",
    "dump": "Take the --xla_dump flags away, or narrow them with --xla_dump_hlo_module_re.",
    "fell-back": _UPGRADE,
}
_TRIAL_PROGRAM = """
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


@dataclass(frozen=True)
class DoctorFinding:
    check: str
    severity: Literal["error", "warning", "ok"]
    """How much it matters. ok is for a check that is worth showing when it passes."""
    message: str
    remedy: str | None = None


class _Trial:
    """Runs of a tiny program in a scratch folder. The method with a capability's name says whether that worked."""

    def __init__(self, python: str, here: JaxRuntime, scratch: Path) -> None:
        self._python, self._here, self._scratch = python, here, scratch
        self._cache = LocalEntryStore(str(scratch / "cache"))
        self._environment = {
            name: value for name, value in plain_environment().items() if not _CACHE_VARIABLE.match(name)
        }
        self._environment |= {
            DIRECTORY_VARIABLE: self._cache.place,
            DIRECT_VARIABLE: "skipped",
            DIRECT_MINIMUM_VARIABLE: "0",
            "XDG_CACHE_HOME": str(scratch),
            "XLA_FLAGS": re.sub(r"--xla_dump\S*", "", os.environ.get("XLA_FLAGS", "")).strip(),
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        }
        self._environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, python_path(self._environment)))
        self.worker = Worker(python, self._environment)
        self.is_direct_offered = True

    def run(self) -> None:
        (self._scratch / "trial.py").write_text(_TRIAL_PROGRAM)
        (self._scratch / OWN_FILE).write_text("load_ahead = true")  # It hides the settings of any folder above.
        self._run("cold")
        os.truncate(self._cache.folder.path(self._entry("cut").name), 20)
        self._run("warm")

    def _run(self, name: str) -> None:
        self.worker.stop()  # The device may serve only one process.
        environment = add_hooks(self._environment | {RUN_ID_VARIABLE: name})
        if failure := run_program([self._python, "trial.py", name], environment, str(self._scratch)):
            raise JaxCacheError(f"a {name} run of a tiny program {failure}")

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
        options = bytes(compile_options(memoryview(self._executable())))
        platform, name = self._here.backend["platform"], self._entry("kept").name
        asked = LoadArguments(platform=platform, place=self._cache.place, name=name, devices=[0], options=options)
        return list(self.worker.run(LOAD, asked, later_timeout=_LOAD_SECONDS)) == [True]

    def replaying(self) -> bool:
        record, path = self._record(), self._scratch / "record"
        path.write_bytes(record.encode())
        outcomes = self.worker.run(REPLAY, ReplayArguments(record_path=str(path), check=True))
        return list(outcomes) == [{"status": "cached", "key": record.key}]

    def pickles(self) -> bool:
        pickled = (self._scratch / "pickle").read_bytes()
        # Only on CPU does JAX need our help.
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
        runs = Runs(self._cache.folder)
        for notice in cold.notices if (cold := runs.get("cold")) else ():
            if notice["kind"] == "direct-off":
                self.is_direct_offered = notice["is_offered"]
                raise JaxCacheError(notice["reason"])
        self._run("third")  # It takes three to skip a trace.
        third = runs.get("third")
        return [each["state"] for process in (third.processes if third else ()) for each in process.direct] == ["hit"]


def _problem(check: Callable[[], bool]) -> str | None:
    try:
        return None if check() else "it failed on a tiny program"
    except (JaxCacheError, OSError) as error:
        return str(error)


def _check_spelling(spelled: str, whose: str) -> Iterator[DoctorFinding]:
    if spelled.startswith("~"):
        message = f"{whose} is {spelled}, and stock JAX takes that as a folder literally named ~."
        yield DoctorFinding("literal-tilde", "error", message, "Write $HOME in a shell, or use os.path.expanduser.")
    if variable := re.search(r"\$\{?\w+\}?|%\w+%", spelled):
        message = f"{whose} is {spelled}, in which {variable[0]} was never expanded."
        yield DoctorFinding("unexpanded-variable", "error", message, "Take away the quotes, or use os.path.expandvars.")


def _check_enabled(python: str, configuration: Configuration) -> Iterator[DoctorFinding]:
    environment, file = Environment(python), configuration.file
    enabling = f"Run {environment.advise('enable')}."
    if is_disabled():
        message = f"{DISABLE_VARIABLE} is set, so no program gets the hooks."
        yield DoctorFinding("disabled", "warning", message, f"unset {DISABLE_VARIABLE}")
    if active := environment.active:
        yield DoctorFinding("enabled", "ok", f"The environment of {python} is enabled: its programs have the hooks.")
        if untrusted_in(file, active):
            message = f"It was not enabled in this project, so its programs pass by some of {file['path']}."
            yield DoctorFinding("project-untrusted", "warning", message, enabling)
    elif os.path.lexists(environment.file):
        message = f"The environment of {python} was enabled by a jaxcache that has been moved or removed since."
        yield DoctorFinding("enable-broken", "warning", message, enabling)
    else:
        message = f"The environment of {python} is not enabled, so a program has the hooks only if it asks for them."
        yield DoctorFinding("not-enabled", "ok", message, enabling if environment.can_be_enabled else None)


def _check_setting(location: Location, given: str | None, is_enabled: bool) -> Iterator[DoctorFinding]:
    if location.origin == FROM_DEFAULT and not is_enabled:
        message = f"{DIRECTORY_VARIABLE} is not set, so JAX has no cache outside `jaxcache run` and install()."
        yield DoctorFinding("directory-unset", "warning", message, f"export {DIRECTORY_VARIABLE}={location.spelled}")
    yield from _check_spelling(given or os.environ.get(DIRECTORY_VARIABLE) or location.spelled, location.origin)
    if os.path.isdir("./~"):
        message = "This directory holds a folder literally named ~, as JAX makes of a path like ~/cache."
        remedy = "Use os.path.expanduser. Mind the shell: it is ./~, not ~."
        yield DoctorFinding("literal-tilde", "warning", message, remedy)
    with contextlib.suppress(JaxCacheError):
        for process in (process for run in recent_runs(None, 1) for process in run.processes):
            for cache in (cache for cache in process.caches if cache["origin"] == FROM_PROGRAM):
                yield from _check_spelling(cache["spelled"], "The last run's directory")
            for notice in (notice for notice in process.notices if notice["kind"] in _NOTICE_REMEDIES):
                message = f"In the last run, {notice['message']}"
                yield DoctorFinding(notice["kind"], "warning", message, _NOTICE_REMEDIES[notice["kind"]])


def _check_directory(cache: LocalEntryStore, read_only: bool) -> Iterator[DoctorFinding]:
    if not cache.is_writable() and not read_only:
        message = f"{cache.place} is not writable, so nothing new is stored."
        yield DoctorFinding(
            "directory-unwritable", "error", message, "Fix its permissions, or set JAXCACHE_READ_ONLY=1."
        )
    elif (
        os.path.isdir(ours := cache.folder.path(TEMPORARY))
        and not read_only
        and not LocalEntryStore(ours).is_writable()
    ):
        message = f"{ours} is not writable, so nothing new is stored. It was made before the directory was shared."
        yield DoctorFinding("directory-unwritable", "error", message, f"As its owner: chmod -R g+w {cache.place}")
    if os.stat(cache.place).st_mode & stat.S_IWOTH:
        message = f"{cache.place} is writable by everyone, and an entry is native code that gets run."
        yield DoctorFinding("world-writable", "error", message, f"chmod o-w {cache.place}")
    disk = shutil.disk_usage(cache.place)
    if disk.total and disk.free < max(min(_LOW_DISK_BYTES, disk.total / 10), disk.total * _LOW_DISK_SHARE):
        message = f"The disk is nearly full: {format_size(disk.free)} free of {format_size(disk.total)}."
        yield DoctorFinding("disk-space", "warning", message, "Run `jaxcache prune --max-size SIZE`.")


def _check_capabilities(python: str, here: JaxRuntime, wants_direct: bool) -> Iterator[DoctorFinding]:
    if uncacheable := here.backend["uncacheable"]:
        yield DoctorFinding("backend", "error", f"{uncacheable}.", "It caches only for CPUs, GPUs, TPUs and Neuron.")
        return
    with tempfile.TemporaryDirectory(prefix="jaxcache-") as scratch:
        trial = _Trial(python, here, Path(scratch).resolve())
        with trial.worker:
            try:
                trial.run()
            except JaxCacheError as error:
                yield DoctorFinding("trial", "error", f"Under the hooks, {error}.", _UPGRADE)
                return
            problems = {name: here.jax["lost"].get(name) or _problem(getattr(trial, name)) for name in DESCRIPTIONS}
            direct_problem = _problem(trial.direct)
    for name, problem in problems.items():
        if problem is None:
            yield DoctorFinding(f"capability-{name}", "ok", f"Working: {DESCRIPTIONS[name]}.")
        else:
            message = f"Not working: {DESCRIPTIONS[name]} ({problem})."
            yield DoctorFinding(f"capability-{name}", "error" if name in _ESSENTIAL else "warning", message, _UPGRADE)
    if direct_problem is None:
        yield DoctorFinding("capability-direct", "ok", "Working: direct mode.")
    elif trial.is_direct_offered or wants_direct:
        message = f"Not working: direct mode ({direct_problem})."
        yield DoctorFinding("capability-direct", "warning", message, "Functions are traced.")
    else:  # On most releases it is not offered, which is no fault unless it is asked for.
        yield DoctorFinding("direct-not-offered", "ok", f"Direct mode is not offered here: {direct_problem}.")


def _check_jax(here: JaxRuntime) -> Iterator[DoctorFinding]:
    settings, name = here.jax["settings"], f"JAX {here.jax['jax']} in {here.jax['python']}"
    if here.jax["jax"] in releases.tested_releases():
        yield DoctorFinding("jax-release", "ok", f"{name}, writing {here.jax['codec']}.")
    else:
        remedy = "Go by what the trial of each capability says. Upgrade jaxcache-cli if anything is odd."
        yield DoctorFinding("jax-release", "warning", f"{name} has not been tested with jaxcache.", remedy)
    cap = settings[MAX_SIZE]
    if not settings[ENABLED] or cap == 0:
        variable = JAX_MAX_SIZE_VARIABLE if cap == 0 else "JAX_ENABLE_COMPILATION_CACHE"
        yield DoctorFinding("cache-disabled", "error", f"The cache is disabled by {variable}.", f"unset {variable}")
    if cap not in (None, -1) and "filelock" not in here.jax["packages"]:
        message = "A cap is set without filelock, so stock JAX turns its cache off. The hooks do not need it."
        yield DoctorFinding("cap-without-filelock", "error", message, "pip install filelock")
    for threshold in (name for name in (TIME_THRESHOLD, SIZE_THRESHOLD) if (settings[name] or 0) > 0):
        whom = "" if threshold.upper() in os.environ else " under stock JAX, though not under the hooks"
        message = f"The threshold {threshold}={settings[threshold]:g} keeps entries out{whom}."
        yield DoctorFinding("thresholds", "warning", message, f"export {threshold.upper()}=0")


def _check_cap(cache: LocalEntryStore, entries: list[Entry], is_capped: bool) -> Iterator[DoctorFinding]:
    if not is_capped and not cache.has_stock_cap():
        return
    if missing := sum(entry.name.endswith(ENTRY_SUFFIX) and not entry.companion_bytes for entry in entries):
        message = f"{count(missing, 'entry')} without an -atime file: every write of a capped JAX up to 0.10.2 fails."
        yield DoctorFinding("missing-atime", "error", message, "jaxcache verify --fix")
    if pinned := sum(bool(entry.pinned) for entry in entries):
        message = f"{count(pinned, 'entry')} pinned, but a capped stock JAX ignores pins and may evict them."
        yield DoctorFinding("pins-ignored", "warning", message, "Cap it with `jaxcache run --max-size` instead.")


def _origins(cache: EntryStore, entries: list[Entry]) -> Iterator[tuple[str | None, list[str], bool]]:
    """Each entry's path and possible releases, and whether those are recorded."""
    budget = _SAMPLED_BYTES
    for entry in entries:
        with contextlib.suppress(JaxCacheError, OSError):
            if record := cache.usable_record(entry.key):
                yield options.cache_path(record.components["compile_options"]), [record.header["jaxlib"]], True
            elif entry.size <= budget:
                budget -= entry.size
                serialized = compile_options(open_entry(cache, entry).content)
                yield options.cache_path(serialized), releases.estimate_release(serialized), False


def _check_entries(
    cache: EntryStore, entries: list[Entry], location: Location, here: JaxRuntime
) -> Iterator[DoctorFinding]:
    """Find whether the latest entries can hit with this JAX, at this path."""
    sample = sorted(entries, key=lambda entry: -entry.last_used_ns)[:_SAMPLED_ENTRIES]
    of = f"of the {len(sample)} latest entries" if len(sample) < len(entries) else f"of {count(len(sample), 'entry')}"
    fill_details(cache, sample)
    if other := sum(entry.codec not in (None, here.jax["codec"]) for entry in sample):
        if here.jax["codec"] == "zstd":
            message = (
                f"The codec of {other} {of} is zlib. This environment has zstandard, which changes stock JAX's keys."
            )
            remedy = _RELOCATE
        else:
            message = f"The codec of {other} {of} is zstd, which this environment cannot read without zstandard."
            remedy = "pip install zstandard, or `jaxcache relocate --codec zlib`."
        yield DoctorFinding("codec", "warning", message, remedy)
    own = here.trivial_record().components["compile_options"]
    own_estimate, paths, versions = releases.estimate_release(own), Counter[str](), Counter[str]()
    for path, possible, is_recorded in _origins(cache, sample):
        if possible and here.jax["jaxlib"] not in possible and (is_recorded or possible != own_estimate):
            versions[possible[0] if is_recorded else f"about {releases.describe_estimate(possible)}"] += 1
        elif options.cache_path(own) and path not in (None, options.as_hashed(location.spelled)):
            paths[str(path)] += 1
    if paths:
        path = paths.most_common(1)[0][0]
        message = f"The path hashed in {paths.total()} {of} is another, such as {path}, so stock JAX misses them here."
        yield DoctorFinding("hashed-path", "warning", message, _RELOCATE)
    if versions:
        message = (
            f"The jaxlib of {versions.total()} {of} is not {here.jax['jaxlib']} but {', '.join(list(versions)[:4])}."
        )
        remedy = (
            "They cannot hit here. `jaxcache prune --jaxlib VERSION` or `jaxcache prune --older-than 30d` removes them."
        )
        yield DoctorFinding("jaxlib", "warning", message, remedy)


def _check_remote(place: str, read_only: bool) -> Iterator[DoctorFinding]:
    if (package := required_package(place)) and not importlib.util.find_spec(package):
        message = f"{sys.executable} lacks {package}, so jaxcache cannot use {place}."
        yield DoctorFinding("remote-client", "error", message, f"Run {to_install(package)}.")
    step = "reachable"
    try:
        remote = Remote(place)
        remote.check()
        store, step = remote.entries.store, "readable"
        yield DoctorFinding("remote-reachable", "ok", f"{place} is reachable and exists.")
        if keys := remote.entries.keys():
            with contextlib.suppress(MissingError):
                store.read(keys[0] + ENTRY_SUFFIX, 32)
        yield DoctorFinding("remote-readable", "ok", f"It is readable, and holds {count(len(keys), 'entry')}.")
        if not read_only:
            step = "writable"
            limit = "" if remote.entries.probe_writing() else " Nothing can be deleted, as `prune` and `unpin` need."
            yield DoctorFinding("remote-writable", "ok", f"It is writable.{limit}")
    except (JaxCacheError, OSError) as error:
        message = str(from_os_error(error, f"use {place}") if isinstance(error, OSError) else error)
        remedy = (
            "Set JAXCACHE_READ_ONLY=1 if it is meant only to be read."
            if step == "writable"
            else "Check its URL and your credentials."
        )
        yield DoctorFinding(f"remote-{step}", "error", f"The remote is not {step}: {message}", remedy)


def _check_cache(
    cache: LocalEntryStore, location: Location, here: JaxRuntime | None, read_only: bool
) -> Iterator[DoctorFinding]:
    try:
        cache.store.check()
    except MissingError:
        message = f"{location.spelled} does not exist (the path is from {location.origin})."
        yield DoctorFinding(
            "directory-missing", "warning", message, "JAX makes it on first use. If it should exist, check the path."
        )
        return
    except JaxCacheError as error:
        yield DoctorFinding("directory-unusable", "error", str(error), "Choose another path.")
        return
    entries = cache.scan()
    yield DoctorFinding("directory", "ok", f"{location.spelled} holds {count(len(entries), 'entry')}.")
    if cache.newer_format:
        yield DoctorFinding("format", "error", str(cache.newer_format), _UPGRADE)
    yield from _check_directory(cache, read_only)
    yield from _check_cap(cache, entries, here is not None and here.jax["settings"][MAX_SIZE] not in (None, -1))
    if here and here.backend["record"]:
        yield from _check_entries(cache, entries, location, here)


def examine(
    configuration: Configuration, location: Location, given: str | None, remote: str | None, python: str
) -> list[DoctorFinding]:
    """All the findings, the worst first. `given` is the directory as it was typed, if it was."""
    findings, here, read_only = list[DoctorFinding](), None, configuration.read_only
    try:
        here = probe(python, config=configuration.unset_config())
        findings += _check_enabled(python, configuration)
        findings += [*_check_jax(here), *_check_capabilities(python, here, bool(configuration.direct()))]
    except JaxCacheError as error:
        remedy = "Check the JAX_* and XLA_FLAGS variables, or pass --python."
        findings.append(DoctorFinding("jax-starts", "error", str(error), remedy))
    findings[:0] = _check_setting(location, given, any(finding.check == "enabled" for finding in findings))
    local = local_entries(location.place)
    findings += _check_cache(local, location, here, read_only) if local else _check_remote(location.place, read_only)
    findings += _check_remote(remote, read_only) if remote else ()
    return sorted(dict.fromkeys(findings), key=lambda finding: ("error", "warning", "ok").index(finding.severity))

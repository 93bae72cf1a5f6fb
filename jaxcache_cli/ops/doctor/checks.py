"""`doctor`: checks the set-up, and gives each finding its remedy."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import re
import shutil
import stat
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from ...errors import JaxCacheError, MissingError, from_os_error
from ...formats import options, releases
from ...formats.container import compile_options
from ...hooks.jax.capabilities import DESCRIPTIONS
from ...hooks.jax.state import SIZE_THRESHOLD, TIME_THRESHOLD
from ...keys.names import ENTRY_SUFFIX
from ...runs.direct import NOT_OFFERED
from ...settings import (
    DIRECTORY_VARIABLE,
    FROM_DEFAULT,
    FROM_PROGRAM,
    JAX_MAX_SIZE_VARIABLE,
    Location,
    direct_by_default,
    read_only_by_default,
)
from ...store.backends.base import TEMPORARY
from ...store.entries import EntryStore
from ...store.listing import Entry
from ...store.local import LocalEntryStore
from ...store.opening import local_entries, required_package
from ...store.remote import Remote
from ...units import format_size
from ...words import count
from ...workers.interpreter import Machine, probe
from ..details import fill_details
from ..inspect.artifact import open_entry
from ..why.find_run import recent_runs
from .trial import try_capabilities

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
    "fell-back": "Upgrade jaxcache-cli.",
}


@dataclass(frozen=True)
class Finding:
    check: str
    severity: Literal["error", "warning", "ok"]
    """ok is for a check that is worth showing when it passes."""
    message: str
    remedy: str | None = None


def _spelling(spelled: str, whose: str) -> Iterator[Finding]:
    if spelled.startswith("~"):
        message = f"{whose} is {spelled}, and stock JAX takes that as a folder literally named ~."
        yield Finding("literal-tilde", "error", message, "Write $HOME in a shell, or use os.path.expanduser.")
    if variable := re.search(r"\$\{?\w+\}?|%\w+%", spelled):
        message = f"{whose} is {spelled}, in which {variable[0]} was never expanded."
        yield Finding("unexpanded-variable", "error", message, "Take away the quotes, or use os.path.expandvars.")


def _setting(location: Location, given: str | None) -> Iterator[Finding]:
    if location.origin == FROM_DEFAULT:
        message = f"{DIRECTORY_VARIABLE} is not set, so JAX has no cache outside `jaxcache run` and install()."
        yield Finding("directory-unset", "warning", message, f"export {DIRECTORY_VARIABLE}={location.spelled}")
    yield from _spelling(given or os.environ.get(DIRECTORY_VARIABLE, ""), location.origin)
    if os.path.isdir("./~"):
        message = "This directory holds a folder literally named ~, as JAX makes of a path like ~/cache."
        yield Finding("literal-tilde", "warning", message, "Use os.path.expanduser. Mind the shell: it is ./~, not ~.")
    with contextlib.suppress(JaxCacheError):
        for process in (process for run in recent_runs(None, 1) for process in run.processes):
            for cache in (cache for cache in process.caches if cache["origin"] == FROM_PROGRAM):
                yield from _spelling(cache["spelled"], "The last run's directory")
            for notice in (notice for notice in process.notices if notice["kind"] in _NOTICE_REMEDIES):
                yield Finding(
                    notice["kind"], "warning", f"In the last run, {notice['message']}", _NOTICE_REMEDIES[notice["kind"]]
                )


def _directory(cache: LocalEntryStore) -> Iterator[Finding]:
    if not cache.is_writable() and not read_only_by_default():
        message = f"{cache.place} is not writable, so nothing new is stored."
        yield Finding("directory-unwritable", "error", message, "Fix its permissions, or set JAXCACHE_READ_ONLY=1.")
    elif (
        os.path.isdir(ours := cache.folder.path(TEMPORARY))
        and not read_only_by_default()
        and not LocalEntryStore(ours).is_writable()
    ):
        message = f"{ours} is not writable, so nothing new is stored. It was made before the directory was shared."
        yield Finding("directory-unwritable", "error", message, f"As its owner: chmod -R g+w {cache.place}")
    if os.stat(cache.place).st_mode & stat.S_IWOTH:
        message = f"{cache.place} is writable by everyone, and an entry is native code that gets run."
        yield Finding("world-writable", "error", message, f"chmod o-w {cache.place}")
    disk = shutil.disk_usage(cache.place)
    if disk.total and disk.free < max(min(_LOW_DISK_BYTES, disk.total / 10), disk.total * _LOW_DISK_SHARE):
        message = f"The disk is nearly full: {format_size(disk.free)} free of {format_size(disk.total)}."
        yield Finding("disk-space", "warning", message, "Run `jaxcache prune --max-size SIZE`.")


def _capabilities(python: str, here: Machine) -> Iterator[Finding]:
    if uncacheable := here.backend["uncacheable"]:
        yield Finding("backend", "error", f"{uncacheable}.", "It caches only for CPUs, GPUs, TPUs and Neuron.")
        return
    try:
        problems, direct_problem = try_capabilities(python, here)
    except JaxCacheError as error:
        yield Finding("trial", "error", f"Under the hooks, {error}.", "Upgrade jaxcache-cli.")
        return
    for name, problem in problems.items():
        if problem is None:
            yield Finding(f"capability-{name}", "ok", f"Working: {DESCRIPTIONS[name]}.")
        else:
            message = f"Not working: {DESCRIPTIONS[name]} ({problem})."
            yield Finding(
                f"capability-{name}", "error" if name in _ESSENTIAL else "warning", message, "Upgrade jaxcache-cli."
            )
    yield _direct(direct_problem)


def _direct(problem: str | None) -> Finding:
    """On most releases it is not offered, which is no fault unless it is asked for."""
    if problem is None:
        return Finding("capability-direct", "ok", "Working: direct mode.")
    if problem.startswith(NOT_OFFERED) and not direct_by_default():
        return Finding("direct-not-offered", "ok", f"Direct mode is not offered here: {problem}.")
    return Finding("capability-direct", "warning", f"Not working: direct mode ({problem}).", "Functions are traced.")


def _jax(here: Machine) -> Iterator[Finding]:
    settings, name = here.jax["settings"], f"JAX {here.jax['jax']} in {here.jax['python']}"
    if here.jax["jax"] in releases.tested_releases():
        yield Finding("jax-release", "ok", f"{name}, writing {here.jax['codec']}.")
    else:
        remedy = "Go by what the trial of each capability says. Upgrade jaxcache-cli if anything is odd."
        yield Finding("jax-release", "warning", f"{name} has not been tested with jaxcache.", remedy)
    cap = settings["jax_compilation_cache_max_size"]
    if not settings["jax_enable_compilation_cache"] or cap == 0:
        variable = JAX_MAX_SIZE_VARIABLE if cap == 0 else "JAX_ENABLE_COMPILATION_CACHE"
        yield Finding("cache-disabled", "error", f"The cache is disabled by {variable}.", f"unset {variable}")
    if cap not in (None, -1) and "filelock" not in here.jax["packages"]:
        message = "A cap is set without filelock, so stock JAX turns its cache off. The hooks do not need it."
        yield Finding("cap-without-filelock", "error", message, "pip install filelock")
    for threshold in (name for name in (TIME_THRESHOLD, SIZE_THRESHOLD) if (settings[name] or 0) > 0):
        whom = "" if threshold.upper() in os.environ else " under stock JAX, though not under the hooks"
        message = f"The threshold {threshold}={settings[threshold]:g} keeps entries out{whom}."
        yield Finding("thresholds", "warning", message, f"export {threshold.upper()}=0")


def _cap(cache: LocalEntryStore, entries: list[Entry], is_capped: bool) -> Iterator[Finding]:
    if not is_capped and not cache.has_stock_cap():
        return
    if missing := sum(entry.name.endswith(ENTRY_SUFFIX) and not entry.companion_bytes for entry in entries):
        message = f"{count(missing, 'entry')} without an -atime file: every write of a capped JAX up to 0.10.2 fails."
        yield Finding("missing-atime", "error", message, "jaxcache verify --fix")
    if pinned := sum(bool(entry.pinned) for entry in entries):
        message = f"{count(pinned, 'entry')} pinned, but a capped stock JAX ignores pins and may evict them."
        yield Finding("pins-ignored", "warning", message, "Cap it with `jaxcache run --max-size` instead.")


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


def _fit(cache: EntryStore, entries: list[Entry], location: Location, here: Machine) -> Iterator[Finding]:
    sample = sorted(entries, key=lambda entry: -entry.last_used_ns)[:_SAMPLED_ENTRIES]
    of = f"of the {len(sample)} latest entries" if len(sample) < len(entries) else f"of {count(len(sample), 'entry')}"
    fill_details(cache, sample)
    if other := sum(entry.codec not in (None, here.jax["codec"]) for entry in sample):
        if here.jax["codec"] == "zstd":
            message = (
                f"The codec of {other} {of} is zlib. This environment has zstandard, which changes stock JAX's keys."
            )
            remedy = "The hooks serve them still. `jaxcache relocate` adds the new keys."
        else:
            message = f"The codec of {other} {of} is zstd, which this environment cannot read without zstandard."
            remedy = "pip install zstandard, or `jaxcache relocate --codec zlib`."
        yield Finding("codec", "warning", message, remedy)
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
        yield Finding(
            "hashed-path", "warning", message, "The hooks serve them still. `jaxcache relocate` adds the new keys."
        )
    if versions:
        message = (
            f"The jaxlib of {versions.total()} {of} is not {here.jax['jaxlib']} but {', '.join(list(versions)[:4])}."
        )
        yield Finding(
            "jaxlib",
            "warning",
            message,
            "They cannot hit here. `jaxcache prune --jaxlib` or --older-than removes them.",
        )


def _remote(place: str) -> Iterator[Finding]:
    if (package := required_package(place)) and not importlib.util.find_spec(package):
        message = f"{sys.executable} lacks {package}, so jaxcache cannot use {place}."
        yield Finding("remote-client", "error", message, f"pip install {package}")
    step = "reachable"
    try:
        remote = Remote(place)
        remote.check()
        store, step = remote.entries.store, "readable"
        yield Finding("remote-reachable", "ok", f"{place} is reachable and exists.")
        if keys := remote.entries.keys():
            with contextlib.suppress(MissingError):
                store.read(keys[0] + ENTRY_SUFFIX, 32)
        yield Finding("remote-readable", "ok", f"It is readable, and holds {count(len(keys), 'entry')}.")
        if not read_only_by_default():
            step = "writable"
            limit = "" if remote.entries.probe_writing() else " Nothing can be deleted, as `prune` and `unpin` need."
            yield Finding("remote-writable", "ok", f"It is writable.{limit}")
    except (JaxCacheError, OSError) as error:
        message = str(from_os_error(error, f"use {place}") if isinstance(error, OSError) else error)
        remedy = (
            "Set JAXCACHE_READ_ONLY=1 if it is meant only to be read." if step == "writable" else "See docs/remote.md."
        )
        yield Finding(f"remote-{step}", "error", f"The remote is not {step}: {message}", remedy)


def _cache(cache: LocalEntryStore, location: Location, here: Machine | None) -> Iterator[Finding]:
    try:
        cache.store.check()
    except MissingError:
        message = f"{location.spelled} does not exist (the path is from {location.origin})."
        yield Finding(
            "directory-missing", "warning", message, "JAX makes it on first use. If it should exist, check the path."
        )
        return
    except JaxCacheError as error:
        yield Finding("directory-unusable", "error", str(error), "Choose another path.")
        return
    entries = cache.scan()
    yield Finding("directory", "ok", f"{location.spelled} holds {count(len(entries), 'entry')}.")
    if cache.newer_format:
        yield Finding("format", "error", str(cache.newer_format), "Upgrade jaxcache-cli.")
    yield from _directory(cache)
    yield from _cap(
        cache, entries, here is not None and here.jax["settings"]["jax_compilation_cache_max_size"] not in (None, -1)
    )
    if here and here.backend["record"]:
        yield from _fit(cache, entries, location, here)


def examine(location: Location, given: str | None, remote: str | None, python: str) -> list[Finding]:
    """`given` is the directory as it was typed, if it was."""
    findings, here = list(_setting(location, given)), None
    try:
        here = probe(python)
        findings += [*_jax(here), *_capabilities(python, here)]
    except JaxCacheError as error:
        findings.append(
            Finding("jax-starts", "error", str(error), "Check the JAX_* and XLA_FLAGS variables, or pass --python.")
        )
    local = local_entries(location.place)
    findings += _cache(local, location, here) if local else _remote(location.place)
    findings += _remote(remote) if remote else ()
    return sorted(dict.fromkeys(findings), key=lambda finding: ("error", "warning", "ok").index(finding.severity))

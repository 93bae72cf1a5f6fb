"""What an entry must pass before XLA sees it, wherever it came from, and what it means if it then fails to load."""

from __future__ import annotations

import functools
from collections.abc import Callable

from ..debug import log, log_swallowed
from ..errors import FormatError, JaxCacheError, UnsupportedError
from ..formats import entry
from ..keys.names import short_name
from ..runs.events import Obstacle, UnservedReason
from . import hazards
from .caches.base import HookedCache
from .jax import names, state
from .request import Candidate, Contents, Damage, Request, Served


def examine(candidate: Candidate) -> Served | Obstacle:
    """It changes nothing and tells nobody, so it suits an entry that may never be asked for."""
    built_by, ours = candidate.header["build"] if candidate.header else None, state.versions().build
    if built_by and ours and built_by != ours:
        return {"kind": "other-build", "was": built_by, "now": ours}
    if candidate.prepared:
        return Served(candidate, candidate.prepared.contents)
    try:
        plain = entry.decompress(candidate.data)
    except entry.NoDecoderError as error:
        log_swallowed(error)
        return {"kind": "no-decoder"}
    except FormatError as error:
        log_swallowed(error)
        return {"kind": "corrupt", "detail": str(error)}
    return Served(candidate, Contents(plain, len(plain), entry.compile_seconds(plain)))


def crash_risk(cache: HookedCache, served: Served) -> str | None:
    """Why loading it must be expected to kill this process."""
    if cache.crashes.has_killed(served.entry.key):
        return "loading its entry crashed an earlier process"
    return hazards.known_crash(served.contents.plain) if served.contents.plain else None


def _other_inputs(request: Request, candidate: Candidate) -> Obstacle | None:
    """A key that was set aside has them hashed in."""
    was, now = candidate.header.get("inputs", {}) if candidate.header else {}, request.inputs
    if was == now or candidate.key == request.stored_as:
        return None
    flag = next(flag for flag in (*now, *was) if was.get(flag) != now.get(flag))
    return {"kind": "other-inputs", "flag": flag, "is_known": bool(was)}


def pass_by(cache: HookedCache, request: Request, reason: UnservedReason, detail: str | None) -> None:
    request.unserved, request.earlier = {"reason": reason, "detail": detail}, cache.recall(request.key)


def accept(cache: HookedCache, request: Request | None, candidate: Candidate) -> Served | None:
    outcome = examine(candidate)
    if isinstance(outcome, Served):
        outcome = (request and _other_inputs(request, candidate)) or outcome
    if isinstance(outcome, Served):
        if (risk := crash_risk(cache, outcome)) and request:
            pass_by(cache, request, "load-crashed", risk)
        return None if risk else outcome
    if outcome["kind"] == "corrupt":
        _reject(cache, request, candidate, outcome["detail"])
    else:
        _hinder(request, candidate, outcome)
    return None


def _hinder(request: Request | None, candidate: Candidate, obstacle: Obstacle) -> None:
    log(f"{short_name(candidate.key)}: not served: {', '.join(map(str, obstacle.values()))}")
    if request and candidate.key == request.key and candidate.found_in == "cache":
        request.obstacle = request.own_obstacle = obstacle
    elif request:
        request.obstacle = request.obstacle or obstacle


def _reject(cache: HookedCache, request: Request | None, candidate: Candidate, problem: str) -> None:
    _hinder(request, candidate, {"kind": "corrupt", "detail": problem})
    if candidate.found_in == "cache":
        cache.damaged.add(candidate.key)
    damage = Damage(candidate.key, candidate.found_in, problem)
    if request is None:
        cache.warn_of_damage(damage, "It was not used.")
    elif damage not in request.damage:
        request.damage.append(damage)


def read_checked(cache: HookedCache, key: str) -> Served | None:
    """Outside a lookup, where only the exact key will do."""
    candidate = cache.read(key)
    return accept(cache, None, candidate) if candidate else None


def for_jax(served: Served) -> bytes:
    """JAX reads only its own codec, unless we stand in for its decoder."""
    if names.DECOMPRESS.problem and entry.codec_of(served.entry.data) != (codec := state.stock_codec()):
        return entry.compress(served.plain, codec or entry.ZLIB)
    return served.entry.data


def note_load_failure(cache: HookedCache, request: Request, served: Served, failure: Exception) -> None:
    """Only bytes that fail their own checks are damage. Memory may be short, or the client may load nothing."""
    from ..formats.container import check_framing

    try:
        check_framing(memoryview(served.plain)[entry.HEADER_BYTES :])
    except FormatError as error:
        _reject(cache, request, served.entry, str(error))
        return
    except (UnsupportedError, MemoryError) as error:
        log_swallowed(error)
    note_unloadable(cache, request, served.entry.key, " ".join(str(failure).split())[:200] or repr(failure))


def note_unloadable(cache: HookedCache, request: Request, key: str, problem: str) -> None:
    pass_by(cache, request, "load-failed", problem)
    message = f"this process could not load {short_name(key)} ({problem}), and compiles it. The entry stays."
    cache.run.warn("load-failed", message)


def rereader(cache: HookedCache, request: Request) -> Callable[[], bytes]:
    """A way to get a hit's serialized executable again. It must not hold the request, which holds much."""
    found = request.served.entry if request.served else None
    if found and (found.found_in != "cache" or not cache.is_on_this_machine):
        data = found.data  # There may never be a copy here.
        return lambda: entry.decompress(data)[entry.HEADER_BYTES :]
    return functools.partial(_reread, cache, request.key, found.key if found else request.key)


def _reread(cache: HookedCache, key: str, found_as: str) -> bytes:
    if served := read_checked(cache, found_as) or read_checked(cache, key):
        return served.plain[entry.HEADER_BYTES :]
    raise JaxCacheError(
        f"cannot serialize {short_name(key)}: it was loaded from a cache entry that is no longer in "
        f"{cache.location.place}, and on CPU only that has its code. Call jax.clear_caches() and compile it again."
    )

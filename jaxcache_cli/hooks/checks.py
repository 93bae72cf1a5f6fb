"""What an entry must pass before XLA sees it, wherever it came from, and what is done about one that is damaged."""

from __future__ import annotations

import functools
import shlex
from collections.abc import Callable

from ..debug import log, log_swallowed
from ..errors import FormatError, JaxCacheError, UnsupportedError
from ..formats import entry
from ..keys.names import short_name
from ..runs.events import Obstacle
from .cache import HookedCache
from .jax import names, versions
from .request import Candidate, Damage, EntryContents, Request, Served


def examine(candidate: Candidate, request: Request | None = None) -> Served | Obstacle:
    """The checked entry, or what is wrong with it. It has no effect, so it suits one that may never be asked for."""
    built_by, ours = candidate.header["build"] if candidate.header else None, versions.installed().build
    if built_by and ours and built_by != ours:
        return {"kind": "other-build", "was": built_by, "now": ours}
    try:
        contents = candidate.prepared.contents if candidate.prepared else _decompress(candidate.data)
    except entry.NoDecoderError as error:
        log_swallowed(error)
        return {"kind": "no-decoder"}
    except FormatError as error:
        log_swallowed(error)
        return {"kind": "corrupt", "detail": str(error)}
    return (request and _other_inputs(request, candidate)) or Served(candidate, contents)


def _decompress(data: bytes) -> EntryContents:
    plain = entry.decompress(data)
    return EntryContents(plain, len(plain), entry.compile_seconds(plain))


def _other_inputs(request: Request, candidate: Candidate) -> Obstacle | None:
    was, now = candidate.header.get("inputs", {}) if candidate.header else {}, request.inputs
    if was == now or candidate.key == request.stored_as:  # That key has them hashed in.
        return None
    flag = next(flag for flag in (*now, *was) if was.get(flag) != now.get(flag))
    return {"kind": "other-inputs", "flag": flag, "is_known": bool(was)}


def crash_risk(cache: HookedCache, served: Served) -> str | None:
    """Why loading it must be expected to kill this process."""
    if cache.crashes.has_killed(served.entry.key):
        return "loading its entry crashed an earlier process"
    return versions.known_crash(served.contents.plain) if served.contents.plain else None


def broken_framing(served: Served) -> Obstacle | None:
    """The damage that explains why it failed to load, if there is any."""
    from ..formats.container import check_framing

    try:
        check_framing(memoryview(served.plain)[entry.HEADER_BYTES :])
    except FormatError as error:
        return {"kind": "corrupt", "detail": str(error)}
    except (UnsupportedError, MemoryError) as error:
        log_swallowed(error)
    return None


def reject(cache: HookedCache, candidate: Candidate, obstacle: Obstacle) -> Damage | None:
    """Return the damage, if that is why it is not served, and let the cache replace such an entry."""
    log(f"{short_name(candidate.key)}: not served: {', '.join(map(str, obstacle.values()))}")
    if obstacle["kind"] != "corrupt":
        return None
    if candidate.found_in == "cache":
        cache.damaged.add(candidate.key)
    return Damage(candidate.key, candidate.found_in, obstacle["detail"])


def deal_with_damage(cache: HookedCache, request: Request | None, damage: Damage) -> None:
    """Warn of a damaged entry, once its request is over. Remove it if nothing has replaced it."""
    if request is None or damage.found_in == "elsewhere":
        sequel = "It was not used."
    elif damage.found_in == "remote" and request.outcome == "stored" and not request.is_hit:
        sequel = "A new one is being uploaded in its place."
    elif damage.found_in == "remote":
        sequel = f"`jaxcache verify --fix --dir {shlex.quote(cache.settings.remote or '')}` removes it."
    elif cache.discard_damaged(damage.key):  # Or it would be found again on every run.
        sequel = "It was removed."
    else:
        sequel = "`jaxcache verify --fix` removes it." if damage.key in cache.damaged else "It was replaced."
    where = {"cache": f"in {cache.location.place}", "remote": "in the remote", "elsewhere": "from outside the cache"}
    problem = f"the entry {short_name(damage.key)} {where[damage.found_in]} is damaged: {damage.problem}."
    cache.run.warn("corrupt", f"{problem} {sequel}")


def read_checked(cache: HookedCache, key: str) -> Served | None:
    """The entry under exactly this key, if it passes the checks. This is for reads outside a lookup."""
    if (candidate := cache.read(key)) is None:
        return None
    if isinstance(checked := examine(candidate), Served):
        return None if crash_risk(cache, checked) else checked
    if damage := reject(cache, candidate, checked):
        deal_with_damage(cache, None, damage)
    return None


def for_jax(served: Served) -> bytes:
    """The bytes to give JAX, which reads only its own codec unless we stand in for its decoder."""
    if names.DECOMPRESS.problem and entry.codec_of(served.entry.data) != versions.stock_codec():
        return versions.compress_as_stock(served.plain)
    return served.entry.data


def executable_reader(cache: HookedCache, request: Request) -> Callable[[], bytes]:
    """A way to get a hit's serialized executable again. It must not hold the request, which holds much."""
    found = request.served.entry if request.served else None
    if found and (found.found_in != "cache" or not cache.is_on_this_machine):
        data = found.data  # There may never be a copy here.
        return lambda: entry.decompress(data)[entry.HEADER_BYTES :]
    return functools.partial(_read_executable, cache, request.key, found.key if found else request.key)


def _read_executable(cache: HookedCache, key: str, found_as: str) -> bytes:
    if served := read_checked(cache, found_as) or read_checked(cache, key):
        return served.plain[entry.HEADER_BYTES :]
    raise JaxCacheError(
        f"cannot serialize {short_name(key)}: it was loaded from a cache entry that is no longer in "
        f"{cache.location.place}, and on CPU only that has its code. Call jax.clear_caches() and compile it again."
    )

"""Works out why one request missed, from the facts that the hooks noted at the time."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..encoding import Json
from ..keys.names import module_of
from ..keys.record import Record
from ..runs.journal import NEVER_STORED
from ..units import format_seconds
from .changes import Change
from .compare_operations import POINTER_CAUSE, POINTER_REMEDY
from .evidence import Evidence
from .identity import display_name, display_source
from .stablehlo import Program

REASONS = (
    *("new", "jaxlib-version", "backend-version", "devices", "xla-flags", "compile-options", "compression"),
    *("cache-path", "custom-hook", "signature", "sharding", "donation", "constant", "program", "source-locations"),
    *("unstable-pointer", "evicted", "corrupt", "remote-unavailable", "load-failed", "dump-requested"),
    *("custom-pass", *NEVER_STORED, "unknown"),
)

_REMEDIES = {
    "below-threshold": "Unset that threshold to cache everything.",
    "host-callback": "Remove the callback, or use JAX 0.11.2 or later.",
    "not-writer": "Give all processes one shared directory; what only other processes compile is never cached.",
    "read-only": "Warm the cache where it can be written.",
    "too-large": "Raise the cap.",
}
_REMOVALS = {
    "prune": ("`jaxcache prune` removed its entry", "`jaxcache pin` protects an entry."),
    "cap": ("its entry was evicted to keep the cache under its cap", "Raise the cap, or `jaxcache pin` it."),
}


@dataclass(frozen=True)
class Miss:
    key: str
    module: str
    reason: str
    message: str
    nearest: str | None
    changes: list[Change]
    stored: bool
    not_stored: str | None
    function: str
    source: str | None
    seconds: float
    cause: str
    """The message without the function, which misses that share a cause have in common."""
    remedy: str | None


@dataclass(frozen=True)
class _Verdict:
    reason: str
    cause: str
    remedy: str | None = None
    nearest: str | None = None
    changes: list[Change] = field(default_factory=list)


def _because(reason: str, detail: str | None, note: Record | None) -> str:
    if reason == "host-callback":
        return f"it calls {(note and Program(note).callback()) or 'a host callback'}"
    if reason == "below-threshold":
        return f"it is below {detail or 'a threshold'}"
    if reason == "not-writer":
        return "only process 0 of a multi-process job writes"
    return "the cache is read-only" if reason == "read-only" else detail or "it is larger than the cap"


def _never_stored(reason: str, detail: str | None, note: Record | None, *, still: bool = True) -> _Verdict:
    if not still:
        return _Verdict(
            reason, f"not stored last time, because {_because(reason, detail, note).replace(' is ', ' was ')}"
        )
    return _Verdict(reason, f"never stored, because {_because(reason, detail, note)}", _REMEDIES[reason])


def _obstacle(obstacle: Json) -> _Verdict:
    if obstacle["kind"] == "corrupt":
        return _Verdict("corrupt", f"its entry was damaged: {obstacle['detail']}", "`jaxcache verify` checks the rest.")
    if obstacle["kind"] == "no-decoder":
        remedy = "Install zstandard here, or run `jaxcache relocate --codec zlib`."
        return _Verdict(
            "compression", "its entry is compressed with zstd, and this environment reads only zlib", remedy
        )
    if obstacle["kind"] == "other-build":
        builds = f"{obstacle['was'][:12]}, and this is {obstacle['now'][:12]}"
        cause = f"its entry is from another build of this jaxlib version, {builds}"
        return _Verdict("jaxlib-version", cause, "Stock JAX would load it, so keep one build to a cache.")
    if obstacle["kind"] != "remote-unavailable":
        return _Verdict("unknown", f"a newer jaxcache gave the reason {obstacle['kind']}")
    cause = f"the remote could not be asked: {obstacle['detail']}"
    return _Verdict("remote-unavailable", cause, "`jaxcache doctor --remote URL` checks it.")


def _unserved(unserved: Json) -> _Verdict:
    if unserved["reason"] == "dump-requested":
        return _Verdict("dump-requested", "XLA was asked for a dump, which only compiling writes in full")
    if unserved["reason"] == "custom-pass":
        return _Verdict("custom-pass", "the program registered a compiler pass, which the key does not show")
    if unserved["reason"] == "unstable-pointer":
        cause = f"{unserved['detail']} {POINTER_CAUSE}"
        remedy = POINTER_REMEDY if unserved["detail"] == "custom_partitioning" else "Take it out once you have looked."
        return _Verdict("unstable-pointer", cause, remedy)
    if unserved["reason"] == "load-failed":
        remedy = "`jaxcache verify --load` tries it in a process of its own."
        return _Verdict("load-failed", f"its entry is there, but could not be loaded: {unserved['detail']}", remedy)
    return _Verdict("unknown", f"a newer jaxcache gave the reason {unserved['reason']}")


def _same_key(miss: Json, note: Record | None, evidence: Evidence) -> _Verdict | None:
    earlier, removal = miss["earlier"], evidence.removal(miss["key"], miss["time"])
    if removal and (not earlier or earlier["outcome"] == "stored" or removal.time > earlier["time"]):
        is_stale = earlier is not None and removal.time < earlier["time"]
        if not is_stale and removal.cause == "corrupt":
            return _Verdict("corrupt", "its entry was damaged, and `jaxcache verify --fix` removed it")
        if not is_stale:
            return _Verdict("evicted", *_REMOVALS[removal.cause]) if removal.cause in _REMOVALS else None
    # Ranks compile side by side, so another's note from this very run is not this key's past.
    if not earlier or (earlier["outcome"] == "not-writer" and earlier["run"] == miss.get("run")):
        return None
    if earlier["outcome"] in NEVER_STORED:
        return _never_stored(
            earlier["outcome"], earlier["detail"], note, still=miss["not_stored"] == earlier["outcome"]
        )
    if earlier["outcome"] == "crowded-out":
        cause = f"its entry was dropped at once, because entries in use fill {earlier['detail']}"
        return _Verdict("evicted", cause, "Raise the cap.")
    if earlier["outcome"] == "failed":
        return _Verdict("unknown", f"it was asked for before, but could not be stored: {earlier['detail']}")
    return _Verdict("evicted", "it was stored before, and something other than jaxcache has removed its entry")


def _relative(miss: Json, note: Record, evidence: Evidence) -> _Verdict | None:
    relative = evidence.nearest(note, miss["time"], {"run": miss.get("run"), "rank": miss.get("rank", 0)})
    if relative is None:
        return None
    first, seen = relative.causes[0], relative.header["seen"]
    verdict = _Verdict(first.reason, "; ".join(cause.message for cause in relative.causes), first.remedy)
    is_equivalent = all(change.reason in ("cache-path", "compression") for change in relative.changes)
    if first.reason == "host-callback":
        verdict = _never_stored("host-callback", None, note)
    elif is_equivalent and seen["outcome"] in NEVER_STORED:
        verdict = _never_stored(seen["outcome"], seen["detail"], note, still=miss["not_stored"] == seen["outcome"])
    elif is_equivalent and not evidence.has_entry(relative.key):
        verdict = _Verdict(first.reason, f"{verdict.cause}, and the entry under the old key is gone")
    return _Verdict(verdict.reason, verdict.cause, verdict.remedy, relative.key, relative.changes)


def _judge(miss: Json, note: Record | None, evidence: Evidence) -> _Verdict:
    if not miss.get("unserved"):
        return _judge_by_evidence(miss, note, evidence)
    unserved = _unserved(miss["unserved"])
    if unserved.reason != "unstable-pointer":
        return unserved
    # A first miss is new all the same, and a relative that differs in the pointer also shows where that is.
    found = _judge_by_evidence(miss, note, evidence)
    return found if found.reason in ("new", "unstable-pointer") else unserved


def _judge_by_evidence(miss: Json, note: Record | None, evidence: Evidence) -> _Verdict:
    if miss["obstacle"]:
        return _obstacle(miss["obstacle"])
    if verdict := _same_key(miss, note, evidence) or (note and _relative(miss, note, evidence)):
        return verdict
    if note is None:
        return _Verdict("unknown", "nothing is on record of this key, or no longer")
    if evidence.has_unknown_namesakes(miss["key"], miss["time"]):
        cause = "the cache has entries of this name, but with no record to compare"
        return _Verdict("unknown", cause, "`jaxcache diff` shows what their executables reveal.")
    if evidence.has_lost_namesakes(miss["key"], miss["time"]):
        return _Verdict("unknown", "this run compiled that name before, but too often for every note to be kept")
    return _Verdict("new", "not seen before")


def _sequel(miss: Json, verdict: _Verdict, note: Record | None) -> tuple[str, str | None]:
    """That it will miss again, where the reason does not already say so."""
    if miss["not_stored"] and verdict.cause.startswith("never stored"):
        return "", None
    if reason := miss["not_stored"]:
        return f"; not stored, because {_because(reason, miss.get('detail'), note)}", _REMEDIES[reason]
    if miss.get("outcome") == "crowded-out" and "dropped at once" not in verdict.cause:
        return f"; not kept, because entries in use fill {miss['detail']}", None
    return f"; not stored: {miss['detail']}" if miss.get("outcome") == "failed" else "", None


def diagnose(miss: Json, evidence: Evidence, note: Record | None = None) -> Miss:
    key, note = miss["key"], note or evidence.note(miss["key"])
    verdict = _judge(miss, note, evidence)
    sequel, sequel_remedy = _sequel(miss, verdict, note)
    cause, remedy = verdict.cause + sequel, sequel_remedy or verdict.remedy
    header = note.header if note else None
    function, source = display_name(header, key), display_source(header)
    seconds = miss.get("seconds")
    subject = function + (f" ({source})" if source else "") + (f", {format_seconds(seconds)}" if seconds else "")
    return Miss(
        key=key,
        module=module_of(key),
        reason=verdict.reason,
        message=f"{subject}: {cause}." + (f" {remedy}" if remedy else ""),
        nearest=verdict.nearest,
        changes=verdict.changes,
        stored=bool(miss.get("stored")),
        not_stored=miss["not_stored"],
        function=function,
        source=source,
        seconds=seconds or 0.0,
        cause=cause,
        remedy=remedy,
    )

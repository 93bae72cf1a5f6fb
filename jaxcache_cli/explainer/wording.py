"""Words for why a request missed, with its cure."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..keys.fields import Header
from ..keys.names import module_of
from ..runs import events
from ..units import format_seconds
from .changes import Diagnosis, Ground, Reason, Verdict, causes
from .identity import display_name, display_source
from .phrases import GET_A_DECODER, KEEP_ON_ONE, POINTER, REMOVE_POINTER, Change, Words, as_changes, message_of


@dataclass(frozen=True)
class Miss:
    key: str
    module: str
    reason: Reason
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
    count: int = 1
    """More where a process missed one key hundreds of times."""
    test: str | None = None
    rank: int | None = None
    """None outside a multi-process job."""


_NEXT_HITS = "The next run will hit."

_UNSTORED: dict[Reason, Words] = {
    "below-threshold": Words("it {is} below {detail}", "Unset that threshold to cache everything.", "a threshold"),
    "host-callback": Words("it calls {detail}", "Remove the callback, or use JAX 0.11.2 or later.", "a host callback"),
    "not-writer": Words("an older jaxcache lets only process 0 of a job write", "Upgrade jaxcache-cli on every rank."),
    "read-only": Words("the cache {is} read-only", "Warm the cache where it can be written."),
    "too-large": Words("{detail}", "Raise the cap.", "it is larger than the cap"),
}

_NOT_WRITER: dict[str | None, Words] = {
    "no-client": Words(
        "only process 0 writes, and this one {is} not connected to the others",
        "Compile between jax.distributed.initialize() and shutdown(), and not in a forked child.",
    ),
    "own-cache": Words(
        "only process 0 writes to a cache object of the program's own",
        "Give JAX a cache directory instead of that object.",
    ),
    "changed-jax": Words("on this JAX only process 0 can write", "Upgrade jaxcache-cli."),
    "without-hooks": Words(
        "a rank with its hooks or its cache off would wait for ever for one that hits", "Turn both on for every rank."
    ),
}

GROUNDS: dict[Ground, Words] = {
    "new": Words("not seen before"),
    "changed": Words("{causes}"),
    "changed-and-gone": Words("{causes}, and the entry under the old key is gone"),
    "unpaired": Words("this call ran it before, but on nothing like {detail}, so what changed cannot be said"),
    "damaged": Words("its entry was damaged: {detail}", "`jaxcache verify` checks the rest."),
    "removed-as-damaged": Words("its entry was damaged, and `jaxcache verify --fix` removed it"),
    "no-decoder": Words("its entry is compressed with zstd, and this environment reads only zlib", GET_A_DECODER),
    "other-build": Words(
        "its entry is from another build of this jaxlib version, {builds[0]:.12}, and this is {builds[1]:.12}",
        "Stock JAX would load it, so keep one build to a cache.",
    ),
    "other-inputs": Words("what --{detail} names has changed since its entry was compiled"),
    "unknown-inputs": Words("its entry does not say what was in the file that --{detail} names"),
    "remote-unavailable": Words("the remote could not be asked: {detail}", "`jaxcache doctor --remote URL` checks it."),
    "pruned": Words("`jaxcache prune` removed its entry", "`jaxcache pin` protects an entry."),
    "capped": Words(
        "its entry was evicted to keep the cache under its cap",
        "A larger cap keeps more, and `jaxcache pin` one entry.",
    ),
    "crowded-out": Words("its entry was dropped at once, because entries in use fill {detail}", "Raise the cap."),
    "vanished": Words("it was stored before, and something other than jaxcache has removed its entry"),
    "never-stored": Words("never stored, because {because}"),
    "was-not-stored": Words("not stored last time, because {because}"),
    "was-failed": Words("it was asked for before, but could not be stored: {detail}"),
    "no-note": Words("nothing is on record of this key, or no longer"),
    "unrecorded-namesakes": Words(
        "the cache has entries of this name, but with no record to compare",
        "`jaxcache diff` shows what their executables reveal.",
    ),
    "lost-namesakes": Words("this run compiled that name before, but too often for every note to be kept"),
    "newer-reason": Words("a newer jaxcache gave the reason {detail}"),
    "load-failed": Words(
        "its entry is there, but could not be loaded: {detail}",
        "`jaxcache verify --load` tries it in a process of its own.",
    ),
    "load-crashed": Words(
        "{detail}, so it is compiled instead", "Try another jaxlib. After `jaxcache prune KEY`, a new entry is tried."
    ),
    "dump-requested": Words("XLA was asked for a dump, which only compiling writes in full"),
    "custom-pass": Words("the program registered a compiler pass, which the key does not show"),
    "unstable-pointer": Words(f"{{detail}} {POINTER}", "Take it out once you have looked."),
    "other-ranks": Words("it needs the job's other ranks, and {detail}"),
    "now-not-stored": Words("not stored, because {because}"),
    "now-crowded-out": Words("not kept, because entries in use fill {detail}"),
    "now-failed": Words("not stored: {detail}"),
}


def _unstored(verdict: Verdict) -> Words | None:
    return (_NOT_WRITER.get(verdict.detail) if verdict.reason == "not-writer" else None) or _UNSTORED.get(
        verdict.reason
    )


def _because(verdict: Verdict) -> str:
    if (words := _unstored(verdict)) is None:
        return ""
    detail, verb = verdict.detail or words.absent, "was" if verdict.ground == "was-not-stored" else "is"
    # A history note holds its detail as a clause, in the present tense.
    return words.template.format_map({"detail": detail.replace(" is ", f" {verb} "), "is": verb})


def _clause(verdict: Verdict) -> str:
    return GROUNDS[verdict.ground].template.format(
        detail=verdict.detail,
        builds=verdict.builds,
        because=_because(verdict),
        causes="; ".join(map(message_of, causes(verdict.differences))),
    )


def _cure(verdict: Verdict, changes: Sequence[Change]) -> str | None:
    if verdict.is_cured:
        return _NEXT_HITS
    if verdict.ground == "changed":
        remedies = [change.remedy for change in changes if change.remedy and not change.side_effect]
        # To put the arguments on one device also commits them.
        return KEEP_ON_ONE if KEEP_ON_ONE in remedies else next(iter(remedies), None)
    if verdict.ground in ("never-stored", "now-not-stored") and (words := _unstored(verdict)):
        return words.remedy
    if verdict.ground == "unstable-pointer" and verdict.detail == "custom_partitioning":
        return REMOVE_POINTER
    return GROUNDS[verdict.ground].remedy


def as_miss(miss: events.Miss, diagnosis: Diagnosis, header: Header | None, rank: int | None = None) -> Miss:
    key, (verdict, sequel) = miss["key"], diagnosis
    cause = _clause(verdict) + (f"; {_clause(sequel)}" if sequel else "")
    changes = as_changes(verdict.differences, header)
    remedy = (_cure(sequel, ()) if sequel else None) or _cure(verdict, changes)
    function, source, seconds = display_name(header, key), display_source(header), miss["seconds"]
    subject = function + (f" ({source})" if source else "") + (f", {format_seconds(seconds)}" if seconds else "")
    return Miss(
        key=key,
        module=module_of(key),
        reason=verdict.reason,
        message=f"{subject}: {cause}." + (f" {remedy}" if remedy else ""),
        nearest=verdict.nearest,
        changes=changes,
        stored=miss["stored"],
        not_stored=miss["not_stored"],
        function=function,
        source=source,
        seconds=seconds or 0.0,
        cause=cause,
        remedy=remedy,
        count=miss.get("count", 1),
        test=miss.get("test"),
        rank=rank,
    )

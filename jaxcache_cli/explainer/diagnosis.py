"""Works out why one request missed, from the facts that the hooks noted at the time."""

from __future__ import annotations

from dataclasses import replace
from typing import get_args

from ..keys.fields import NeverStored, Provenance
from ..keys.record import Record
from ..runs.events import NEVER_STORED, MissEvent, Obstacle, Unserved, UnservedReason
from ..words import listing
from .evidence import Evidence
from .programs.stablehlo import RecordedProgram
from .reasons import Cause, Diagnosis, root_causes
from .relatives import RelativeSearch, Requester

_REMOVALS = {
    "corrupt": Diagnosis(Cause.REMOVED_AS_DAMAGED, "corrupt"),
    "prune": Diagnosis(Cause.PRUNED, "evicted"),
    "cap": Diagnosis(Cause.CAPPED, "evicted"),
}


def _unstored(cause: Cause, reason: NeverStored, detail: str | None, note: Record | None) -> Diagnosis:
    if reason == "host-callback":
        detail = RecordedProgram(note).callback() if note else None
    return Diagnosis(cause, reason, detail)


def _unstored_before(earlier: Provenance, miss: MissEvent, note: Record | None) -> Diagnosis | None:
    for reason in NEVER_STORED:
        if earlier.get("outcome") == reason:
            cause = Cause.NEVER_STORED if miss["not_stored"] == reason else Cause.WAS_NOT_STORED
            # What keeps a rank from writing may have changed, and the cure is for what does so now.
            is_still_not_writer = reason == miss["not_stored"] == "not-writer"
            return _unstored(cause, reason, (miss if is_still_not_writer else earlier).get("detail"), note)
    return None


def _obstacle(obstacle: Obstacle) -> Diagnosis:
    if obstacle["kind"] == "no-decoder":
        return Diagnosis(Cause.NO_DECODER, "compression")
    if obstacle["kind"] == "other-build":
        return Diagnosis(Cause.OTHER_BUILD, "jaxlib-version", builds=(obstacle["was"], obstacle["now"]))
    if obstacle["kind"] == "other-inputs":
        cause = Cause.OTHER_INPUTS if obstacle["is_known"] else Cause.UNKNOWN_INPUTS
        return Diagnosis(cause, "xla-flags", obstacle["flag"])
    if obstacle["kind"] == "corrupt":
        return Diagnosis(Cause.DAMAGED, "corrupt", obstacle["detail"])
    if obstacle["kind"] == "remote-unavailable":
        return Diagnosis(Cause.REMOTE_UNAVAILABLE, "remote-unavailable", obstacle["detail"])
    return Diagnosis(Cause.NEWER_REASON, "unknown", obstacle["kind"])


def _unserved(unserved: Unserved) -> Diagnosis:
    reason = unserved["reason"]
    if reason in get_args(UnservedReason):
        return Diagnosis(Cause[reason.upper().replace("-", "_")], reason, unserved["detail"])
    return Diagnosis(Cause.NEWER_REASON, "unknown", reason)


def _same_key(miss: MissEvent, run: str | None, note: Record | None, evidence: Evidence) -> Diagnosis | None:
    earlier, removal = miss.get("earlier"), evidence.removal(miss["key"], miss["time"])
    if removal and (not earlier or removal.time >= earlier["time"]):
        return _REMOVALS.get(removal.cause)
    # Ranks compile side by side, so another's note from this very run is not this key's past.
    if not earlier or (earlier.get("outcome") == "not-writer" and earlier["run"] == run):
        return None
    if earlier.get("outcome") == "crowded-out":
        return Diagnosis(Cause.CROWDED_OUT, "evicted", earlier.get("detail"))
    if earlier.get("outcome") == "failed":
        return Diagnosis(Cause.WAS_FAILED, "unknown", earlier.get("detail"))
    return _unstored_before(earlier, miss, note) or Diagnosis(Cause.VANISHED, "evicted")


def _relative(miss: MissEvent, run: str | None, note: Record, evidence: Evidence) -> Diagnosis | None:
    search = RelativeSearch(evidence, note, Requester(miss["time"], run, miss.get("rank", 0)))
    if (relative := search.nearest()) is None:
        results = listing([each.type for each in RecordedProgram(note).results], ", ") if search.has_unpaired else None
        return Diagnosis(Cause.UNPAIRED, "signature", results) if results else None
    found = Diagnosis(Cause.CHANGED, relative.differences[0].reason)
    if found.reason == "host-callback":
        found = _unstored(Cause.NEVER_STORED, "host-callback", None, note)
    elif all(difference.reason in ("cache-path", "compression") for difference in relative.differences):
        # The hooks would have served so near a relative, had its entry been there.
        gone = None if evidence.has_entry(relative.key) else replace(found, cause=Cause.CHANGED_AND_GONE)
        found = _unstored_before(relative.header["seen"], miss, note) or gone or found
    return replace(found, nearest=relative.key, differences=relative.differences)


def _by_evidence(miss: MissEvent, run: str | None, note: Record | None, evidence: Evidence) -> Diagnosis:
    if obstacle := miss.get("obstacle"):
        return _obstacle(obstacle)
    if found := _same_key(miss, run, note, evidence) or (_relative(miss, run, note, evidence) if note else None):
        return found
    if note is None:
        return Diagnosis(Cause.NO_NOTE, "unknown")
    if evidence.learn_from_records(miss["key"]) and (found := _relative(miss, run, note, evidence)):
        return found
    if evidence.has_unknown_namesakes(miss["key"], miss["time"]):
        return Diagnosis(Cause.UNRECORDED_NAMESAKES, "unknown")
    if evidence.has_lost_namesakes(miss["key"], miss["time"]):
        return Diagnosis(Cause.LOST_NAMESAKES, "unknown")
    return Diagnosis(Cause.NEW, "new")


def _this_time(miss: MissEvent, run: str | None, note: Record | None, evidence: Evidence) -> Diagnosis:
    if not (unserved := miss.get("unserved")):
        return _by_evidence(miss, run, note, evidence)
    if unserved["reason"] != "unstable-pointer":
        return _unserved(unserved)
    # A first miss is new all the same, and a relative that differs in the pointer also shows where that is.
    found = _by_evidence(miss, run, note, evidence)
    is_new = found.reason == "new" and not evidence.has_entry(miss["key"])
    return found if is_new or found.reason == "unstable-pointer" else _unserved(unserved)


def _next_time(miss: MissEvent, found: Diagnosis, note: Record | None) -> Diagnosis | None:
    outcome, detail = miss.get("outcome"), miss.get("detail")
    if reason := miss["not_stored"]:
        return None if found.cause is Cause.NEVER_STORED else _unstored(Cause.NOW_NOT_STORED, reason, detail, note)
    if outcome == "crowded-out" and found.cause is not Cause.CROWDED_OUT:
        return Diagnosis(Cause.NOW_CROWDED_OUT, "evicted", detail)
    is_said = found.cause is Cause.LOAD_CRASHED
    return Diagnosis(Cause.NOW_FAILED, "unknown", detail) if outcome == "failed" and not is_said else None


def _is_cured(miss: MissEvent, found: Diagnosis) -> bool:
    """Whether what kept it from hitting has been put right, and it is now stored."""
    if not miss["stored"] or miss.get("outcome") == "crowded-out":
        return False
    if found.cause is Cause.CHANGED:
        return all(each.is_cure for each in root_causes(found.differences))
    return found.cause in (Cause.WAS_NOT_STORED, Cause.CROWDED_OUT)


def diagnose(miss: MissEvent, run: str | None, note: Record | None, evidence: Evidence) -> Diagnosis:
    """Why that request missed. `note` is what describes its key."""
    found = _this_time(miss, run, note, evidence)
    next_time = _next_time(miss, found, note)
    return replace(found, next_time=next_time, is_cured=not next_time and _is_cured(miss, found))

"""Works out why one request missed, from the facts that the hooks noted at the time."""

from __future__ import annotations

from dataclasses import replace
from typing import get_args

from ..keys.fields import NeverStored, Seen
from ..keys.record import Record
from ..runs.events import NEVER_STORED, Miss, Obstacle, Unserved, UnservedReason
from ..words import listing
from .changes import Diagnosis, Ground, Verdict, causes
from .evidence import Evidence
from .relatives import Asker, Family
from .stablehlo import Program

_REMOVALS = {
    "corrupt": Verdict("removed-as-damaged", "corrupt"),
    "prune": Verdict("pruned", "evicted"),
    "cap": Verdict("capped", "evicted"),
}


def _unstored(ground: Ground, reason: NeverStored, detail: str | None, note: Record | None) -> Verdict:
    if reason == "host-callback":
        detail = Program(note).callback() if note else None
    return Verdict(ground, reason, detail)


def _unstored_before(earlier: Seen, miss: Miss, note: Record | None) -> Verdict | None:
    for reason in NEVER_STORED:
        if earlier.get("outcome") == reason:
            ground: Ground = "never-stored" if miss["not_stored"] == reason else "was-not-stored"
            # What keeps a rank from writing may have changed, and the cure is for what does so now.
            is_still_not_writer = reason == miss["not_stored"] == "not-writer"
            return _unstored(ground, reason, (miss if is_still_not_writer else earlier).get("detail"), note)
    return None


def _obstacle(obstacle: Obstacle) -> Verdict:
    if obstacle["kind"] == "no-decoder":
        return Verdict("no-decoder", "compression")
    if obstacle["kind"] == "other-build":
        return Verdict("other-build", "jaxlib-version", builds=(obstacle["was"], obstacle["now"]))
    if obstacle["kind"] == "other-inputs":
        return Verdict("other-inputs" if obstacle["is_known"] else "unknown-inputs", "xla-flags", obstacle["flag"])
    if obstacle["kind"] == "corrupt":
        return Verdict("damaged", "corrupt", obstacle["detail"])
    if obstacle["kind"] == "remote-unavailable":
        return Verdict("remote-unavailable", "remote-unavailable", obstacle["detail"])
    return Verdict("newer-reason", "unknown", obstacle["kind"])


def _unserved(unserved: Unserved) -> Verdict:
    reason = unserved["reason"]
    if reason in get_args(UnservedReason):
        return Verdict(reason, reason, unserved["detail"])
    return Verdict("newer-reason", "unknown", reason)


def _same_key(miss: Miss, run: str | None, note: Record | None, evidence: Evidence) -> Verdict | None:
    earlier, removal = miss.get("earlier"), evidence.removal(miss["key"], miss["time"])
    if removal and (not earlier or removal.time >= earlier["time"]):
        return _REMOVALS.get(removal.cause)
    # Ranks compile side by side, so another's note from this very run is not this key's past.
    if not earlier or (earlier.get("outcome") == "not-writer" and earlier["run"] == run):
        return None
    if earlier.get("outcome") == "crowded-out":
        return Verdict("crowded-out", "evicted", earlier.get("detail"))
    if earlier.get("outcome") == "failed":
        return Verdict("was-failed", "unknown", earlier.get("detail"))
    return _unstored_before(earlier, miss, note) or Verdict("vanished", "evicted")


def _relative(miss: Miss, run: str | None, note: Record, evidence: Evidence) -> Verdict | None:
    family = Family(evidence, note, Asker(miss["time"], run, miss.get("rank", 0)))
    if (relative := family.nearest()) is None:
        results = listing([slot.type for slot in Program(note).results], ", ") if family.has_unpaired else None
        return Verdict("unpaired", "signature", results) if results else None
    verdict = Verdict("changed", relative.differences[0].reason)
    if verdict.reason == "host-callback":
        verdict = _unstored("never-stored", "host-callback", None, note)
    elif all(difference.reason in ("cache-path", "compression") for difference in relative.differences):
        # The hooks would have served so near a relative, had its entry been there.
        gone = None if evidence.has_entry(relative.key) else replace(verdict, ground="changed-and-gone")
        verdict = _unstored_before(relative.header["seen"], miss, note) or gone or verdict
    return replace(verdict, nearest=relative.key, differences=relative.differences)


def _by_evidence(miss: Miss, run: str | None, note: Record | None, evidence: Evidence) -> Verdict:
    if obstacle := miss.get("obstacle"):
        return _obstacle(obstacle)
    if verdict := _same_key(miss, run, note, evidence) or (_relative(miss, run, note, evidence) if note else None):
        return verdict
    if note is None:
        return Verdict("no-note", "unknown")
    if evidence.has_unknown_namesakes(miss["key"], miss["time"]):
        return Verdict("unrecorded-namesakes", "unknown")
    if evidence.has_lost_namesakes(miss["key"], miss["time"]):
        return Verdict("lost-namesakes", "unknown")
    return Verdict("new", "new")


def _judge(miss: Miss, run: str | None, note: Record | None, evidence: Evidence) -> Verdict:
    if not (unserved := miss.get("unserved")):
        return _by_evidence(miss, run, note, evidence)
    if unserved["reason"] != "unstable-pointer":
        return _unserved(unserved)
    # A first miss is new all the same, and a relative that differs in the pointer also shows where that is.
    found = _by_evidence(miss, run, note, evidence)
    is_new = found.reason == "new" and not evidence.has_entry(miss["key"])
    return found if is_new or found.reason == "unstable-pointer" else _unserved(unserved)


def _sequel(miss: Miss, verdict: Verdict, note: Record | None) -> Verdict | None:
    outcome, detail = miss.get("outcome"), miss.get("detail")
    if reason := miss["not_stored"]:
        return None if verdict.ground == "never-stored" else _unstored("now-not-stored", reason, detail, note)
    if outcome == "crowded-out" and verdict.ground != "crowded-out":
        return Verdict("now-crowded-out", "evicted", detail)
    is_said = verdict.ground == "load-crashed"
    return Verdict("now-failed", "unknown", detail) if outcome == "failed" and not is_said else None


def _is_cured(miss: Miss, verdict: Verdict) -> bool:
    """Whether what kept it from hitting has been put right, and it is now stored."""
    if not miss["stored"] or miss.get("outcome") == "crowded-out":
        return False
    if verdict.ground == "changed":
        return all(cause.is_cure for cause in causes(verdict.differences))
    return verdict.ground in ("was-not-stored", "crowded-out")


def diagnose(miss: Miss, run: str | None, note: Record | None, evidence: Evidence) -> Diagnosis:
    """`note` is what describes the key that missed."""
    verdict = _judge(miss, run, note, evidence)
    sequel = _sequel(miss, verdict, note)
    return Diagnosis(replace(verdict, is_cured=not sequel and _is_cured(miss, verdict)), sequel)

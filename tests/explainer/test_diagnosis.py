"""From what the hooks noted of a miss to its reason."""

import hashlib

import pytest

from jaxcache_cli.explainer.diagnosis import diagnose
from jaxcache_cli.explainer.wording import as_miss
from jaxcache_cli.keys.record import Components, Record
from jaxcache_cli.store.backends.folder import FolderStore
from jaxcache_cli.store.history import History

from .notes import evidence_of, miss_of, note_of

NEVER = 1e12


def earlier(outcome, detail=None, run="before"):
    return {"earlier": {"time": 1, "first": 1, "run": run, "outcome": outcome, "detail": detail}}


def judged(cache, note=None, known=(), **fields):
    note = note or note_of("environments/plain")
    miss = miss_of(note, time=NEVER, **fields)
    diagnosis = diagnose(miss, "now", note, evidence_of(cache, known))
    return diagnosis, as_miss(miss, diagnosis, note.header)


TOO_LARGE = {"not_stored": "too-large", "detail": "it takes 2 kB and the cap is 1 kB"}
CROWDED = {"outcome": "crowded-out", "detail": "the cap of 1 kB"}


@pytest.mark.parametrize(
    ("fields", "ground", "reason", "sequel"),
    [
        ({}, "new", "new", None),
        (earlier("stored"), "vanished", "evicted", None),
        (earlier("failed", "a full disk"), "was-failed", "unknown", None),
        (earlier("read-only"), "was-not-stored", "read-only", None),
        (earlier("not-writer", run="now"), "new", "new", None),
        (TOO_LARGE, "new", "new", "now-not-stored"),
        (TOO_LARGE | earlier("too-large"), "never-stored", "too-large", None),
        (TOO_LARGE | earlier("read-only"), "was-not-stored", "read-only", "now-not-stored"),
        (CROWDED, "new", "new", "now-crowded-out"),
        (CROWDED | earlier("crowded-out"), "crowded-out", "evicted", None),
        ({"outcome": "failed", "detail": "a full disk"}, "new", "new", "now-failed"),
        ({"obstacle": {"kind": "corrupt", "detail": "cut"}} | earlier("stored"), "damaged", "corrupt", None),
        ({"obstacle": {"kind": "no-decoder"}}, "no-decoder", "compression", None),
        ({"obstacle": {"kind": "other-build", "was": "a", "now": "b"}}, "other-build", "jaxlib-version", None),
        ({"obstacle": {"kind": "from-the-future", "detail": ""}}, "newer-reason", "unknown", None),
        ({"unserved": {"reason": "load-failed", "detail": "no memory"}}, "load-failed", "load-failed", None),
        ({"unserved": {"reason": "from-the-future", "detail": None}}, "newer-reason", "unknown", None),
        ({"unserved": {"reason": "unstable-pointer", "detail": "custom_partitioning"}}, "new", "new", None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_verdict(tmp_path, fields, ground, reason, sequel):
    diagnosis, _ = judged(tmp_path, **fields)
    assert (diagnosis.verdict.ground, diagnosis.verdict.reason) == (ground, reason)
    assert (diagnosis.sequel and diagnosis.sequel.ground) == sequel


@pytest.mark.parametrize(
    ("cause", "ground"), [("prune", "pruned"), ("cap", "capped"), ("corrupt", "removed-as-damaged"), ("moved", "new")]
)
def test_our_own_removals_are_remembered(tmp_path, cause, ground):
    History(FolderStore(str(tmp_path))).note_removed([note_of("environments/plain").key], cause)
    assert judged(tmp_path, **earlier("stored"))[0].verdict.ground == ground


def test_an_equivalent_relative_explains_a_miss_only_with_its_entry_gone(tmp_path):
    diagnosis, miss = judged(tmp_path, note_of("environments/moved"), [note_of("environments/plain")])
    assert (diagnosis.verdict.ground, miss.reason, miss.remedy) == ("changed-and-gone", "cache-path", None)


def test_a_callback_is_named_with_its_line_and_only_once(tmp_path):
    fields = {"not_stored": "host-callback"} | earlier("host-callback")
    _, miss = judged(tmp_path, note_of("edits/again", "simulate"), **fields)
    assert miss.cause == "never stored, because it calls jax.debug.print (main.py:80)"


def test_a_detail_with_braces_stays_text(tmp_path):
    _, miss = judged(tmp_path, unserved={"reason": "load-failed", "detail": "{builds} {0} {"})
    assert miss.cause.endswith("could not be loaded: {builds} {0} {")


def test_a_note_whose_facts_cannot_be_read_is_passed_over(tmp_path):
    plain = note_of("environments/plain")
    odd = Record.create(plain.header, Components(hashlib.sha256(), {}), plain.facts | {"callbacks": "none"}, "", None)
    assert odd.facts["callbacks"] == "none", "the hooks that made it can still use it"
    diagnosis, _ = judged(tmp_path, note_of("environments/moved"), [odd])
    assert diagnosis.verdict.nearest is None and evidence_of(tmp_path, []).note(odd.key) is None

"""From what the hooks noted of a miss to its reason."""

import hashlib

import pytest

from jaxcache_cli.explainer.diagnosis import diagnose
from jaxcache_cli.explainer.reasons import Cause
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
    ("fields", "cause", "reason", "next_time"),
    [
        ({}, Cause.NEW, "new", None),
        (earlier("stored"), Cause.VANISHED, "evicted", None),
        (earlier("failed", "a full disk"), Cause.WAS_FAILED, "unknown", None),
        (earlier("read-only"), Cause.WAS_NOT_STORED, "read-only", None),
        (earlier("not-writer", run="now"), Cause.NEW, "new", None),
        (TOO_LARGE, Cause.NEW, "new", Cause.NOW_NOT_STORED),
        (TOO_LARGE | earlier("too-large"), Cause.NEVER_STORED, "too-large", None),
        (TOO_LARGE | earlier("read-only"), Cause.WAS_NOT_STORED, "read-only", Cause.NOW_NOT_STORED),
        (CROWDED, Cause.NEW, "new", Cause.NOW_CROWDED_OUT),
        (CROWDED | earlier("crowded-out"), Cause.CROWDED_OUT, "evicted", None),
        ({"outcome": "failed", "detail": "a full disk"}, Cause.NEW, "new", Cause.NOW_FAILED),
        ({"obstacle": {"kind": "corrupt", "detail": "cut"}} | earlier("stored"), Cause.DAMAGED, "corrupt", None),
        ({"obstacle": {"kind": "no-decoder"}}, Cause.NO_DECODER, "compression", None),
        ({"obstacle": {"kind": "other-build", "was": "a", "now": "b"}}, Cause.OTHER_BUILD, "jaxlib-version", None),
        ({"obstacle": {"kind": "from-the-future", "detail": ""}}, Cause.NEWER_REASON, "unknown", None),
        ({"unserved": {"reason": "load-failed", "detail": "no memory"}}, Cause.LOAD_FAILED, "load-failed", None),
        ({"unserved": {"reason": "from-the-future", "detail": None}}, Cause.NEWER_REASON, "unknown", None),
        ({"unserved": {"reason": "unstable-pointer", "detail": "custom_partitioning"}}, Cause.NEW, "new", None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_diagnosis(tmp_path, fields, cause, reason, next_time):
    diagnosis, _ = judged(tmp_path, **fields)
    assert (diagnosis.cause, diagnosis.reason) == (cause, reason)
    assert (diagnosis.next_time and diagnosis.next_time.cause) == next_time


@pytest.mark.parametrize(
    ("remover", "cause"),
    [("prune", Cause.PRUNED), ("cap", Cause.CAPPED), ("corrupt", Cause.REMOVED_AS_DAMAGED), ("moved", Cause.NEW)],
)
def test_our_own_removals_are_remembered(tmp_path, remover, cause):
    History(FolderStore(str(tmp_path))).note_removed([note_of("environments/plain").key], remover)
    assert judged(tmp_path, **earlier("stored"))[0].cause == cause


def test_an_equivalent_relative_explains_a_miss_only_with_its_entry_gone(tmp_path):
    diagnosis, miss = judged(tmp_path, note_of("environments/moved"), [note_of("environments/plain")])
    assert (diagnosis.cause, miss.reason, miss.remedy) == (Cause.CHANGED_AND_GONE, "cache-path", None)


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
    assert diagnosis.nearest is None and evidence_of(tmp_path, []).note(odd.key) is None

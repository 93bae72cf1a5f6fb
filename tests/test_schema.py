"""Stored JSON is checked against its type, and what later releases add passes."""

import json

import pytest

from jaxcache_cli.errors import FormatError
from jaxcache_cli.keys.fields import Facts, Header
from jaxcache_cli.keys.record import Record
from jaxcache_cli.runs import events
from jaxcache_cli.schema import fits, from_json

from .explainer.notes import note_of

MISS = {"event": "miss", "key": "k", "time": 1, "seconds": 0.5, "stored": True, "not_stored": None}
NOTICE = {"event": "notice", "message": "m"}


@pytest.mark.parametrize(
    ("value", "kind", "is_fit"),
    [
        (MISS, events.MissEvent, True),
        (MISS | {"added later": [1]}, events.MissEvent, True),
        (MISS | {"outcome": "added later"}, events.MissEvent, True),
        (MISS | {"outcome": 1}, events.MissEvent, False),
        (MISS | {"seconds": "1"}, events.MissEvent, False),
        (MISS | {"obstacle": {"kind": "no-decoder"}}, events.MissEvent, True),
        (MISS | {"obstacle": {"kind": "other-build", "detail": ""}}, events.MissEvent, False),
        (MISS | {"obstacle": {"kind": "added later", "detail": ""}}, events.MissEvent, True),
        (MISS | {"obstacle": {"kind": ["corrupt"]}}, events.MissEvent, False),
        (NOTICE | {"kind": "added later"}, events.Notice, True),
        (NOTICE | {"kind": "degraded"}, events.Notice, False),
        (NOTICE | {"kind": "degraded", "lost": ["keys"]}, events.Notice, True),
        ([MISS], events.MissEvent, False),
        ([["x", True]], list[tuple[str, bool]], True),
        ([["x"]], list[tuple[str, bool]], False),
        ({"a": None}, dict[str, int], False),
    ],
)
def test_what_fits(value, kind, is_fit):
    assert fits(value, kind) == is_fit


@pytest.mark.parametrize("data", [b"", b"{", b"\xff", b"[" * 100_000, b"null"], ids=len)
def test_what_is_not_json_of_that_type_is_none(data):
    assert from_json(data, events.MissEvent) is None


@pytest.mark.parametrize("field", sorted(Header.__required_keys__ - {"sections"}))
def test_a_header_that_lacks_a_field_is_damaged(field):
    note = note_of("environments/plain")
    del note.header[field]
    with pytest.raises(FormatError, match="header is damaged"):
        Record.decode(note.encode())


def test_facts_that_lack_a_field_do_not_fit():
    facts = note_of("environments/plain").facts
    fitting = [name for name in facts if fits({other: facts[other] for other in facts if other != name}, Facts)]
    assert fitting == ["compile_callback"]


def test_a_rewritten_record_keeps_the_fields_of_a_later_release():
    note = note_of("environments/plain").with_header(later="kept")
    rewritten = Record.decode(note.encode()).with_header(seconds=1).encode()
    assert json.loads(rewritten.split(b"\n")[1])["later"] == "kept"

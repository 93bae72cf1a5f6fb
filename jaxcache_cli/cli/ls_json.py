"""`ls --json`. The json module would take longer over 100,000 rows than all the rest of the listing."""

import json
from collections.abc import Sequence
from datetime import datetime, timezone

import msgspec

from ..ops.select import Selection
from ..store.listing import Entry
from ..units import SECOND_NS
from .output import SCHEMA


class _Row(msgspec.Struct, gc=False):
    key: str | msgspec.Raw
    module: str | msgspec.Raw
    size_bytes: int
    compile_seconds: int | None
    codec: str | None
    last_used: datetime
    pinned: bool | None


def _in_ascii(name: str) -> str | msgspec.Raw:
    """msgspec would pass on what can steer a terminal, and refuse a file's name that is not UTF-8."""
    return name if name.isascii() and name.isprintable() else msgspec.Raw(json.dumps(name))


def encode_listing(shown: Sequence[Entry], selection: Selection, size: int) -> bytes:
    rows = [
        _Row(
            _in_ascii(entry.key),
            _in_ascii(entry.module),
            entry.size,
            entry.compile_seconds,
            entry.codec,
            datetime.fromtimestamp(entry.last_used_ns // SECOND_NS, timezone.utc),
            entry.pinned,
        )
        for entry in shown
    ]
    totals = {"total_entries": len(selection.entries), "size_bytes": size, "unjudged": selection.unjudged}
    return msgspec.json.encode({"schema": SCHEMA, **totals, "entries": rows}) + b"\n"

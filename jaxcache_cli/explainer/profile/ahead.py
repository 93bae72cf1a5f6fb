"""The loading that a program did not wait for."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypedDict

from ...runs.events import Hit
from ...units import format_seconds
from ...words import count


@dataclass(frozen=True)
class Ahead:
    loaded_ahead: int
    read_ahead: int
    """Hits that were fetched or read, and decompressed, but that the program then loaded itself."""
    hidden_seconds: float


class AheadFields(TypedDict):
    loaded_ahead: int
    read_ahead: int
    hidden_seconds: float


def ahead_of(hits: Iterable[Hit | None]) -> AheadFields:
    prepared = [hit for hit in hits if hit and "ahead" in hit]
    loaded = sum(hit["ahead"] == "loaded" for hit in prepared)
    seconds = round(sum(hit.get("hidden", 0.0) for hit in prepared), 4)
    return AheadFields(loaded_ahead=loaded, read_ahead=len(prepared) - loaded, hidden_seconds=seconds)


def describe_hidden(ahead: Ahead) -> str | None:
    ways = {"loaded": ahead.loaded_ahead, "read": ahead.read_ahead}
    listed = " and ".join(f"{count(number, 'hit')} {way}" for way, number in ways.items() if number)
    return f"{format_seconds(ahead.hidden_seconds)} of loading, for {listed} ahead" if listed else None

"""What a summary says of the cache that a run used."""

from __future__ import annotations

from collections.abc import Iterator

from ...runs.process import Logged
from ...settings import FROM_INSTALL, FROM_PROGRAM
from ...units import format_seconds
from ...words import count
from ..why.report import RunReport


def on_the_cache(report: RunReport, requests: list[Logged]) -> Iterator[str]:
    if report.directory:
        origin = ", set by the program" if report.directory_origin in (FROM_PROGRAM, FROM_INSTALL) else ""
        yield f"cache {', '.join(report.directories)}{origin}"
    if lost := [event for event, *_ in requests if event.get("not_stored") == "below-threshold"]:
        seconds = format_seconds(sum(miss["seconds"] for miss in lost))
        number = count(sum(miss.get("count", 1) for miss in lost), "compilation")
        yield f"JAX's thresholds kept out {number}, {seconds} lost on each run"

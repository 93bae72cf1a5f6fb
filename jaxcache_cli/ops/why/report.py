"""The run report, which `why` and `run` give."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ...explainer.diagnosis import diagnose
from ...explainer.evidence import Evidence
from ...explainer.wording import Miss, as_miss
from ...formats import releases
from ...runs import events
from ...runs.reader import Counters, Run, State
from ...units import format_seconds, iso_time
from ...words import count, listing, printable
from ...workers.new_releases import learn


@dataclass(frozen=True, repr=False)
class RunReport:
    run: str
    program: str
    started: str
    state: State
    directory: str | None
    directories: list[str]
    """Every cache that was used, the busiest first."""
    directory_origin: str | None
    processes: int
    requests: int
    hits: int
    seconds_saved: float
    seconds_compiling: float
    misses: list[Miss]
    """The costliest first."""
    notices: list[str]

    def __repr__(self) -> str:
        lines = [f"Run {self.run} of {self.program}, cache {self.directory or 'unused'}", tally(self)]
        return "\n".join(map(printable, lines + [describe_group(group) for group in group_misses(self.misses)]))


class _Missed(NamedTuple):
    event: events.Miss
    place: str
    run: str


def _explained(missed: _Missed, evidence: Evidence) -> Miss:
    note = evidence.note(missed.event["key"])
    return as_miss(missed.event, diagnose(missed.event, missed.run, note, evidence), note.header if note else None)


def build_report(run: Run, user_place: str | None = None) -> RunReport:
    requests, counters = run.requests, run.counters
    caches = {cache["directory"]: cache for process in run.processes for cache in process.caches}
    busiest = Counter(request.cache["directory"] for request in requests)
    directories = sorted(caches, key=lambda place: -busiest[place])
    missed = [
        _Missed(event, cache["directory"], run_id) for event, cache, run_id in requests if event["event"] == "miss"
    ]
    evidence = {
        place: Evidence(place, user_place, [each.event for each in missed if each.place == place])
        for place in directories
    }
    misses = [_explained(each, evidence[each.place]) for each in missed]
    if _learns_options(misses, evidence.values()):
        misses = [_explained(each, evidence[each.place]) for each in missed]
    notices = [notice["message"] for notice in run.notices]
    notices += ["part of its journal is damaged, so some requests may be missing."] * run.is_damaged
    return RunReport(
        run=run.id,
        program=run.program,
        started=iso_time(run.started_ns),
        state=run.state,
        directory=directories[0] if directories else None,
        directories=directories,
        directory_origin=caches[directories[0]]["origin"] if directories else None,
        processes=sum(not process.start.get("is_launcher") for process in run.processes),
        requests=len(requests),
        hits=counters.hits,
        seconds_saved=round(counters.seconds_saved, 4),
        seconds_compiling=round(counters.seconds_compiling, 4),
        misses=sorted(misses, key=lambda miss: -miss.seconds),
        notices=list(dict.fromkeys(notices)),
    )


def _learns_options(misses: list[Miss], evidence: Iterable[Evidence]) -> bool:
    """Only where an option changed is it worth a second to ask a new jaxlib for its name."""
    keys = [miss.key for miss in misses if miss.reason == "compile-options"][:1]
    notes = (each.note(key) for each in evidence for key in keys)
    versions = {note.header["jaxlib"] for note in notes if note}
    return any(not releases.is_known(version) and learn(version) for version in versions)


def tally(report: RunReport) -> str:
    reasons = Counter(miss.reason for miss in report.misses).most_common()
    misses = count(len(report.misses), "miss", "misses")
    if reasons:
        misses += f" ({', '.join(f'{number} {reason}' for reason, number in reasons)})"
    times = Counters(seconds_saved=report.seconds_saved, seconds_compiling=report.seconds_compiling).describe_time()
    return f"{count(report.hits, 'hit')}, {misses}; {times}"


def group_misses(misses: list[Miss]) -> list[list[Miss]]:
    """Those that share a cause, the costliest group first."""
    groups: dict[tuple[str, str], list[Miss]] = {}
    for miss in misses:
        groups.setdefault((miss.reason, miss.cause), []).append(miss)
    return sorted(groups.values(), key=lambda group: -sum(miss.seconds for miss in group))


def describe_group(group: list[Miss]) -> str:
    first = group[0]
    if len(group) == 1:
        return first.message
    names = listing(list(dict.fromkeys(miss.function for miss in group)), ", ")
    seconds = format_seconds(sum(miss.seconds for miss in group))
    return f"{len(group):,} misses ({names}), {seconds}: {first.cause}." + (f" {first.remedy}" if first.remedy else "")

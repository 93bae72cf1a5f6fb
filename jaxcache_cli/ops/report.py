"""The run report, which `why` and `run` give."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from ..errors import MissingError
from ..keys.change import listing
from ..settings import Location
from ..store.runs import Run, Runs
from ..store.user import user_store
from ..units import SECOND_NS, count, format_seconds, iso_time, printable
from .caches import open_local
from .diagnosis import Miss, diagnose
from .relatives import Evidence


@dataclass(frozen=True, repr=False)
class RunReport:
    run: str
    program: str
    started: str
    state: str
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


def build_report(run: Run, user_place: str | None = None) -> RunReport:
    requests, counters = run.requests, run.counters
    caches = {cache["directory"]: cache for process in run.processes for cache in process.caches}
    busiest = Counter(request["cache"]["directory"] for request in requests)
    directories = sorted(caches, key=lambda place: -busiest[place])
    evidence = {place: Evidence(place, user_place) for place in directories}
    misses = [diagnose(miss, evidence[miss["cache"]["directory"]]) for miss in requests if miss["event"] == "miss"]
    first = next((process for process in run.processes if process.start["is_root"]), run.processes[0]).start
    notices = (notice["message"] for process in run.processes for notice in process.notices)
    return RunReport(
        run=run.id,
        program=first["program"],
        started=iso_time(int(run.processes[0].start["time"] * SECOND_NS)),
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


def _moved_to(run: Run, place: str) -> Run:
    """The journals in a cache are of requests to that cache, wherever it was then."""
    for process in run.processes:
        for cache in process.caches:
            cache["directory"] = place
    return run


def recent_runs(location: Location | None, limit: int) -> list[Run]:
    """This user's or, given a location, that cache's. The newest first."""
    own = Runs(user_store()).recent()
    if location is None:
        return [run for run, _ in zip(own, range(limit), strict=False)]
    # A run that could not write to the cache left its journal only with its user.
    mine = (run for run in own if any(c["directory"] == location.place for p in run.processes for c in p.caches))
    runs = {run.id: run for run, _ in zip(mine, range(limit), strict=False)}
    if not location.is_url:
        kept = Runs(open_local(location, "why", may_be_missing=bool(runs)).folder).recent()
        for run, _ in zip(kept, range(limit), strict=False):
            if run.id not in runs or len(run.requests) > len(runs[run.id].requests):
                runs[run.id] = _moved_to(run, location.place)
    return sorted(runs.values(), key=lambda run: -run.processes[-1].start["time"])[:limit]


def find_run(location: Location | None, run_id: str | None) -> Run:
    if run_id is None:
        found = recent_runs(location, 1)
    elif location is None and (run := Runs(user_store()).get(run_id)):
        found = [run]
    else:
        found = [run for run in recent_runs(location, 1000) if run.id == run_id]
    if found:
        return found[0]
    where = f" in {location.spelled}" if location else ""
    if run_id is not None:
        raise MissingError(f"there is no run {run_id!r}{where}. `jaxcache why --list` shows those that are kept.")
    raise MissingError(f"no run has been recorded{where}. Run your program with `jaxcache run -- CMD` first.")


def tally(report: RunReport) -> str:
    reasons = Counter(miss.reason for miss in report.misses).most_common()
    misses = count(len(report.misses), "miss", "misses")
    if reasons:
        misses += f" ({', '.join(f'{number} {reason}' for reason, number in reasons)})"
    times = f"{format_seconds(report.seconds_saved)} saved, {format_seconds(report.seconds_compiling)} compiling"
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

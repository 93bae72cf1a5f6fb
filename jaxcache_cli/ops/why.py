"""`why`: the report of a run, with a reason for each miss. `run` and the library give it too."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from ..clock import time
from ..debug import swallowing
from ..errors import JaxCacheError
from ..explainer.components import describe_call
from ..explainer.diagnosis import diagnose
from ..explainer.evidence import Evidence
from ..explainer.profile.findings import NoteOf, find_waste
from ..explainer.profile.sums import (
    PHASE_NAMES,
    Ahead,
    FunctionSums,
    Times,
    Variant,
    ahead_of,
    by_function,
    times_of,
    with_operations,
)
from ..explainer.profile.wording import Finding, as_finding
from ..explainer.profile.work import TimedWork
from ..explainer.wording import ExplainedMiss, as_miss
from ..formats import releases
from ..formats.executable import Executable, read_executable
from ..runs import events
from ..runs.direct import worst_of_each
from ..runs.reader import Runs
from ..runs.run import Counters, LoggedRequest, Run, State
from ..store.opening import local_entries
from ..store.user import user_store
from ..units import format_seconds, iso_time
from ..words import count, listing, printable, ranks_named
from ..workers.interpreter import learn_release
from .find_run import RunPart, whole_run
from .steps import OpenStep, steps_of

_FOLDED_CAUSES = 4
_FREE_MISSES, _FREE_SECONDS = 10, 0.05
_SECONDS_PER_TEXT_BYTE = 3e-6
"""About what comparing two programs takes, for each compressed byte of one."""
_STATES = {
    "live": ", still going",
    "failed": ", which failed",
    "cut-short": ", cut short",
    "unfinished": ", unfinished",
}


@dataclass(frozen=True)
class DirectFunction:
    """What direct mode did with one function."""

    function: str
    source: str | None
    state: events.DirectState
    message: str
    seconds_saved: float
    """Net of the checking, so it is negative where no trace was skipped."""

    def describe(self) -> str:
        saving = f", {describe_net(self.seconds_saved)}" if self.message.endswith("was skipped") else ""
        return f"{self.function} [{self.state}]: {self.message}{saving}"


def describe_net(seconds: float) -> str:
    return f"which {'cost' if seconds < 0 else 'saved'} {abs(seconds):.1f} s net"


@dataclass(frozen=True, repr=False)
class RunReport(Ahead, Times):
    """What hit, what missed and why, and where the time went."""

    run: str
    program: str
    project: str | None
    started: str
    state: State
    directory: str | None
    directories: list[str]
    """Every cache that was used, the busiest first."""
    directory_origin: str | None
    processes: int
    ranks: int | None
    """Of its multi-process job, with those whose journals are elsewhere."""
    requests: int
    hits: int
    seconds_saved: float
    seconds_compiling: float
    misses: list[ExplainedMiss]
    """The costliest first."""
    notices: list[str]
    retraces: int
    findings: list[Finding]
    """The costliest first."""
    functions: list[FunctionSums]
    """Only where one was asked about."""
    direct_hits: int
    direct: list[DirectFunction]
    interrupted: list[OpenStep]
    """The steps in which a process died."""
    under_way: list[OpenStep]
    work: list[TimedWork] = field(repr=False)
    hint: str | None = field(default=None, repr=False)

    def __repr__(self) -> str:
        lines = [f"Run {self.run} of {self.program}, cache {self.directory or 'unused'}", tally(self)]
        lines += [each.message for each in (*self.interrupted, *self.under_way)]
        lines += [describe_group(group) for group in group_misses(self.misses, folds=not self.functions)]
        lines += [f"{row.named}: {describe_hit(each)}" for row in self.functions for each in row.keys if each.hits]
        lines += [f"direct {each.describe()}" for each in self.direct]
        lines += [finding.message for finding in self.findings]
        return "\n".join(map(printable, filter(None, [*lines, self.hint])))


def _explain_misses(
    requests: Iterable[LoggedRequest], evidence: dict[str, Evidence], seconds: float
) -> list[ExplainedMiss]:
    """As many as take about so much of the processor's time, the costliest first. The first few small ones are free."""
    misses, deadline = list[ExplainedMiss](), time.thread_time() + seconds
    for event, cache, run_id, rank in sorted(requests, key=lambda request: -request.event["seconds"]):
        if event["event"] == "miss":
            known, left = evidence[cache["directory"]], deadline - time.thread_time()
            if left < 0 and len(misses) >= _FREE_MISSES:
                break
            note = known.note(event["key"])
            cost = note.header["sections"][1] * _SECONDS_PER_TEXT_BYTE if note else 0
            if cost <= max(left, _FREE_SECONDS) or sum(map(len, known.namesakes(event["key"])[:2])) < 2:
                diagnosis = diagnose(event, run_id, note, known)
                misses.append(as_miss(event, diagnosis, note.header if note else None, rank))
    return misses


def notes_of(run: Run, user_place: str | None) -> NoteOf:
    places = {request.event["key"]: request.cache["directory"] for request in run.requests}
    evidence = {place: Evidence(place, user_place) for place in set(places.values())}
    return lambda key: evidence[places[key]].note(key) if key in places else None


def _executable_of(run: Run, key: str | None) -> Executable | None:
    from .inspect import open_entry

    for event, cache, *_ in (request for request in run.requests if request.event["key"] == key):
        with swallowing(JaxCacheError, OSError):
            if (entries := local_entries(cache["directory"])) and (
                entry := entries.find(event.get("served") or event["key"])
            ):
                return read_executable(open_entry(entries, entry).content)
    return None


def findings_of(
    run: Run, work: list[TimedWork], user_place: str | None, among: list[TimedWork] | None = None
) -> list[Finding]:
    was_refused = Runs(user_store(user_place)).was_refused
    found = find_waste(work, run, notes_of(run, user_place), was_refused, functools.partial(_executable_of, run))
    wanted = set(work if among is None else among)
    return [as_finding(each) for each in found if not wanted.isdisjoint(each.work)]


def counted_functions(run: Run, work: list[TimedWork], user_place: str | None) -> list[FunctionSums]:
    """Each function's sums, with its operations, for which every variant's program is read."""
    note_of = notes_of(run, user_place)
    return [with_operations(row, note_of) for row in by_function(work, note_of)]


def _with_signature(row: FunctionSums, evidence: Iterable[Evidence]) -> FunctionSums:
    """The row with its one variant's whole signature, of which a journal gives only the first few arguments."""
    notes = (each.note(variant.key) for variant in row.keys for each in evidence) if len(row.keys) == 1 else ()
    if note := next(filter(None, notes), None):
        return replace(row, keys=[replace(row.keys[0], signature=describe_call(note))])
    return row


def build_report(
    run: Run, user_place: str | None = None, part: RunPart | None = None, *, seconds: float = math.inf
) -> RunReport:
    """The report of a run, or of a part of it. It lists only the misses that it can explain in about `seconds`."""
    part, requests, counters = part or whole_run(run), run.requests, Counters()
    counters.add(part.requests)
    caches = {cache["directory"]: cache for process in run.processes for cache in process.caches}
    busiest = Counter(request.cache["directory"] for request in requests)
    directories = sorted(caches, key=lambda place: -busiest[place])
    evidence = {
        place: Evidence(place, user_place, [each.event for each in requests if each.cache["directory"] == place])
        for place in directories
    }
    misses = _explain_misses(part.requests, evidence, seconds) if seconds else []
    if seconds == math.inf and _learns_options(misses, evidence.values()):
        misses = _explain_misses(part.requests, evidence, seconds)
    notices = [notice["message"] for notice in run.notices]
    notices += ["part of its journal is damaged, so some requests may be missing."] * run.is_damaged
    notices += unreached_ranks(run)
    work = part.work
    functions = counted_functions(run, work, user_place) if part.is_one_function else []
    interrupted, under_way = steps_of(run, user_place)
    return RunReport(
        **vars(times_of(work)),
        **vars(ahead_of(event for event, *_ in part.requests if event["event"] == "hit")),
        run=run.id,
        program=run.program,
        project=project.label if (project := run.project) else None,
        started=iso_time(run.started_ns),
        state=run.state,
        directory=directories[0] if directories else None,
        directories=directories,
        directory_origin=caches[directories[0]]["origin"] if directories else None,
        processes=len(run.hooked),
        ranks=run.ranks,
        requests=counters.hits + counters.misses,
        hits=counters.hits,
        seconds_saved=round(counters.seconds_saved, 4),
        seconds_compiling=round(counters.seconds_compiling, 4),
        misses=misses,
        notices=list(dict.fromkeys(notices)),
        retraces=sum(each.repeats for each in work),
        findings=findings_of(run, part.all_work, user_place, work),
        functions=[_with_signature(row, evidence.values()) for row in functions],
        direct_hits=sum(bool(event.get("direct")) for event, *_ in part.requests),
        direct=_direct_functions(run, part),
        interrupted=interrupted,
        under_way=under_way,
        work=work,
    )


def _direct_functions(run: Run, part: RunPart) -> list[DirectFunction]:
    asked = {each.function.name for each in part.work}
    worst = worst_of_each(event for process in run.processes for event in process.direct)
    return [
        DirectFunction(each["function"], each["source"], each["state"], each["message"], each["seconds_saved"])
        for each in worst
        if each["function"] in asked or not part.is_one_function
    ]


def _learns_options(misses: list[ExplainedMiss], evidence: Iterable[Evidence]) -> bool:
    """Ask a new jaxlib for its options' names, and return whether it answered. It is slow, so only if one changed."""
    keys = [miss.key for miss in misses if miss.reason == "compile-options"][:1]
    notes = (each.note(key) for each in evidence for key in keys)
    versions = {note.header["jaxlib"] for note in notes if note}
    return any(not releases.is_known(version) and learn_release(version) for version in versions)


def unreached_ranks(run: Run) -> list[str]:
    unreached = run.unreached_ranks
    where = "A rank keeps its own in its user's folder and in its cache."
    return [f"this leaves out {ranks_named(unreached)}, for want of a journal here. {where}"] if unreached else []


def describe_run(run: str, program: str, state: State, ranks: int | None = None) -> str:
    return f"{run}: {program}{f' on {ranks:,} ranks' if ranks else ''}{_STATES.get(state, '')}"


def count_misses(misses: Iterable[ExplainedMiss]) -> int:
    return sum(miss.count for miss in misses)


def _by_reason(misses: list[ExplainedMiss], unlisted: int = 0) -> str:
    reasons = Counter[str]()
    for miss in misses:
        reasons[miss.reason] += miss.count
    listed = [f"{number} {reason}" for reason, number in reasons.most_common()] + [f"{unlisted} more"] * bool(unlisted)
    return count(reasons.total() + unlisted, "miss", "misses") + (f" ({', '.join(listed)})" if reasons else "")


def unlisted_misses(report: RunReport) -> int:
    return report.requests - report.hits - count_misses(report.misses)


def describe_saving(report: RunReport) -> str:
    return Counters(seconds_saved=report.seconds_saved, seconds_compiling=report.compile_seconds).describe_time()


def tally(report: RunReport) -> str:
    misses = _by_reason(report.misses, unlisted_misses(report))
    return f"{count(report.hits, 'hit')}, {misses}; {describe_saving(report)}"


def describe_split(times: Times) -> str:
    return ", ".join(f"{format_seconds(seconds)} {PHASE_NAMES[phase]}" for phase, seconds in times.by_phase.items())


def describe_hit(variant: Variant) -> str:
    signature = f" for {variant.signature}" if variant.signature else ""
    ahead = f", after {format_seconds(variant.hidden_seconds)} of loading ahead" if variant.loaded_ahead else ""
    return f"{count(variant.hits, 'hit')}{signature}, loaded in {format_seconds(variant.load_seconds)}{ahead}."


def group_misses(misses: list[ExplainedMiss], *, folds: bool = True) -> list[list[ExplainedMiss]]:
    """The misses by cause, or by function where one missed for many causes. The costliest group comes first."""
    causes = Counter((function, source) for function, source, _ in {(m.function, m.source, m.cause) for m in misses})
    groups: dict[tuple[str | None, ...], list[ExplainedMiss]] = {}
    for miss in misses:
        is_folded = folds and causes[miss.function, miss.source] >= _FOLDED_CAUSES
        name = (None, miss.function, miss.source) if is_folded else (miss.reason, miss.cause)
        groups.setdefault(name, []).append(miss)
    return sorted(groups.values(), key=lambda group: -sum(miss.seconds for miss in group))


def typical_miss(group: list[ExplainedMiss]) -> ExplainedMiss:
    [(reason, _)] = Counter(miss.reason for miss in group).most_common(1)
    return next(miss for miss in group if miss.reason == reason)


def on_ranks(misses: Iterable[ExplainedMiss]) -> str:
    ranks = [miss.rank for miss in misses if miss.rank is not None]
    return f" On {ranks_named(ranks)}." if ranks else ""


def describe_group(group: list[ExplainedMiss]) -> str:
    return _describe_cause(group) + on_ranks(group)


def _describe_cause(group: list[ExplainedMiss]) -> str:
    typical, seconds = typical_miss(group), format_seconds(sum(miss.seconds for miss in group))
    cause = f"{typical.cause}." + (f" {typical.remedy}" if typical.remedy else "")
    if count_misses(group) == 1:
        return typical.message
    if any(miss.cause != typical.cause for miss in group):
        subject = typical.function + (f" ({typical.source})" if typical.source else "")
        return f"{subject}: {_by_reason(group)}, {seconds}. In one, {cause}"
    names = listing(list(dict.fromkeys(miss.function for miss in group)), ", ")
    return f"{count_misses(group):,} misses ({names}), {seconds}: {cause}"

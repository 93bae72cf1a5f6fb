"""What `run` says and decides once its program has ended."""

from ..errors import JaxCacheError, from_os_error
from ..explainer.profile.ahead import describe_hidden
from ..ops.files import replacing
from ..ops.run import gate, remarks
from ..ops.run.clerk import Clerk
from ..ops.why.report import (
    RunReport,
    build_report,
    count_misses,
    describe_group,
    describe_split,
    group_misses,
    tally,
    typical_miss,
)
from ..runs.direct import unmatched
from ..runs.run import Run
from ..words import count
from . import output, step_summary
from .run_request import NOTHING_REPORTED, RunRequest

_SHOWN_GROUPS = 10
# The hooks have warned of the rest themselves.
_SHOWN_NOTICES = ("cache-off", "uncacheable", "off-ignored", "late-variable", "dump", "custom-pass", "uncounted")


def conclude(clerk: Clerk, status: int, request: RunRequest) -> int:
    """Return the exit status."""
    launched = clerk.launch
    try:
        part, own = clerk.account()
        _summarise(own, part)
        _summarise_direct(own, part, request)
        for note in launched.notes:
            output.note(f"jaxcache: {note}")
        step_summary.add_run(own)
        if request.report is not None:
            whole = launched.whole_run()
            with replacing(request.report) as file:
                is_all = len(whole.processes) == len(part.processes)
                file.write(output.to_json(own if is_all else build_report(whole, launched.reports)).encode())
    except Exception as error:
        # The program's own status matters more than our account of it.
        if status == 0 and (request.gates or request.direct_check or request.report is not None or request.debug):
            raise
        output.note(
            f"jaxcache: warning: no report: {from_os_error(error, 'read it') if isinstance(error, OSError) else error}"
        )
        return status
    return status or _judge(own, part, request)


def _summarise(report: RunReport, run: Run) -> None:
    if not report.processes:
        output.note(NOTHING_REPORTED)
        return
    output.note(f"jaxcache: {tally(report)}")
    if report.seconds:
        output.note(f"jaxcache: waited {describe_split(report)}")
    if hidden := describe_hidden(report):
        output.note(f"jaxcache: hid {hidden}")
    for remark in remarks.on_the_cache(report, run.requests):
        output.note(f"jaxcache: {remark}")
    notices = run.notices
    if left := [notice for notice in notices if notice["kind"] == "uploads-left"]:
        number = count(sum(notice["count"] for notice in left), "entry")
        output.note(f"jaxcache: {number} not uploaded; `jaxcache push {left[0]['remote']}` finishes the job")
    for message in dict.fromkeys(notice["message"] for notice in notices if notice["kind"] in _SHOWN_NOTICES):
        output.note(f"jaxcache: {message}")
    if any(miss.reason != "new" or miss.not_stored for miss in report.misses):
        output.note("jaxcache: `jaxcache why` explains the misses")
    if report.findings:
        output.note(f"jaxcache: {report.findings[0].message}")
        if more := len(report.findings) - 1:
            output.note(f"jaxcache: `jaxcache profile` has {count(more, 'more finding')}")


def _is_direct_off(run: Run) -> bool:
    return any(notice["kind"] == "direct-off" for notice in run.notices)


def _summarise_direct(report: RunReport, run: Run, request: RunRequest) -> None:
    for each in report.direct[:_SHOWN_GROUPS]:
        output.note(f"jaxcache: direct {each.describe()}")
    if more := len(report.direct[_SHOWN_GROUPS:]):
        output.note(f"jaxcache: `jaxcache why` has {count(more, 'more direct function')}")
    message = unmatched(request.direct, [each.function for each in report.direct])
    if message and report.processes and not _is_direct_off(run):
        output.note(f"jaxcache: warning: {message}")


def _why_unchecked(report: RunReport, run: Run, request: RunRequest) -> str:
    if _is_direct_off(run):
        return "direct mode is off"
    if report.direct:
        return "no call had a confirmed shortcut. Run the program twice with --direct first"
    return "no function that --direct names was called" if request.direct else "no function was named with --direct"


def _fail(flag: str, what: str, lines: list[str]) -> None:
    output.note(f"jaxcache: {flag}: {what}")
    for line in lines[:_SHOWN_GROUPS]:
        output.note(line)


def _judge(report: RunReport, run: Run, request: RunRequest) -> int:
    modules, most = request.allow_module, request.max_variants
    misses = gate.unaccepted_misses(report, modules, request.allow_reason) if request.fail_on_miss else []
    retraces = gate.unaccepted_retraces(report, modules) if request.fail_on_retrace else []
    varied = gate.unaccepted_variants(report, most, modules) if most else []
    if misses:
        lines = [f"[{typical_miss(group).reason}] {describe_group(group)}" for group in group_misses(misses)]
        _fail("--fail-on-miss", f"{count(count_misses(misses), 'compilation')} missed the cache", lines)
    for flag, findings, what in (
        ("--fail-on-retrace", retraces, "traced again to the same program"),
        ("--max-variants", varied, f"with more than {count(most or 0, 'variant')}"),
    ):
        if findings:
            _fail(flag, f"{count(len(findings), 'function')} {what}", [f"[{f.kind}] {f.message}" for f in findings])
    if stale := [each.describe() for each in report.direct if each.state == "stale" and request.direct_check]:
        _fail("--direct-check", count(len(stale), "stale shortcut"), stale)
    if misses or retraces or varied or stale:
        return 1
    if request.direct_check and not any(each["state"] == "hit" for process in run.processes for each in process.direct):
        raise JaxCacheError(f"--direct-check had nothing to check, because {_why_unchecked(report, run, request)}.")
    for flag in request.gates:
        if gap := gate.blind_spot(run, report) or (flag != "--fail-on-miss" and gate.timing_gap(run, report)):
            raise JaxCacheError(f"{flag} has nothing to judge by, because {gap}.")
    return 0

"""A run's profile, which `profile` and the library give, and the templates that show it as HTML."""

from __future__ import annotations

import importlib.util
from dataclasses import dataclass, field, replace
from pathlib import Path

from ...explainer.profile import sums
from ...explainer.profile.sums import PHASE_NAMES, FileSums, FunctionSums, ProcessSums, Sums, TestSums, describe_hidden
from ...explainer.profile.wording import Finding
from ...explainer.profile.work import TimedWork, timed_work
from ...runs.events import Phase
from ...runs.journal import THE_REST
from ...runs.run import Run, State
from ...units import format_seconds, iso_time
from ...words import count, printable
from ..find_run import work_of_function
from ..steps import OpenStep, steps_of
from ..why import counted_functions, describe_run, describe_split, findings_of, notes_of, unreached_ranks

SHOWN_ROWS = 10
TEMPLATES = Path(__file__).with_name("templates")

# From Okabe and Ito's palette for the colour-blind. Each shows on white and on black, and takes black text.
_COLOURS: dict[Phase, str] = {"trace": "#56b4e9", "lower": "#009e73", "compile": "#e69f00", "load": "#cc79a7"}


@dataclass(frozen=True, repr=False)
class Profile(Sums):
    """Where a run's time went, and what would save some. Each list has the costliest first."""

    run: str
    program: str
    project: str | None
    started: str
    state: State
    ranks: int | None
    retraces: int
    functions: list[FunctionSums]
    files: list[FileSums]
    tests: list[TestSums]
    processes: list[ProcessSums]
    findings: list[Finding]
    notices: list[str]
    """What the profile lacks."""
    interrupted: list[OpenStep]
    under_way: list[OpenStep]
    work: list[TimedWork] = field(repr=False)
    overlap: str = field(repr=False)
    """Words to follow its time, if that is a sum over threads or processes."""

    def __repr__(self) -> str:
        lines = [
            f"Run {describe_run(self.run, self.program, self.state, self.ranks)}",
            f"Waited {describe_split(self)}{self.overlap}",
            *([f"Hid {hidden}"] if (hidden := describe_hidden(self)) else []),
        ]
        lines += [each.message for each in (*self.interrupted, *self.under_way)]
        lines += [f"  {format_seconds(row.seconds):>8}  {row.named}" for row in self.functions[:SHOWN_ROWS]]
        return "\n".join(map(printable, [*lines, *self.notices, *(finding.message for finding in self.findings)]))

    def _repr_html_(self) -> str | None:
        """A table or, in a kernel that lacks Jinja, None. The notebook then shows the text."""
        return render("notebook.html", profile=self, rows=SHOWN_ROWS) if importlib.util.find_spec("jinja2") else None


def _gaps(run: Run, work: list[TimedWork]) -> list[str]:
    rest = [each for each in work if each.event["function"] == THE_REST]
    untimed = sum(each.requests for each in work if each.kind == "unknown") - sum(each.requests for each in rest)
    was_off = any(notice["kind"] == "cache-off" for notice in run.notices)
    gaps = {
        f"of {count(untimed, 'request')} only the compile time is known: `warm --from` or an older jaxcache made them, "
        "or this JAX cannot be timed.": untimed,
        f"a process did too many kinds of work to list, so the last are summed as {THE_REST['name']}.": rest,
        "JAX's cache was off for some compilations. They have times, but no keys to find anything by.": was_off,
        "part of its journal is damaged, so some time may be missing.": run.is_damaged,
    }
    return [gap for gap, is_there in gaps.items() if is_there] + unreached_ranks(run)


def _functions(run: Run, work: list[TimedWork], user_place: str | None, is_counted: bool) -> list[FunctionSums]:
    return counted_functions(run, work, user_place) if is_counted else sums.by_function(work, notes_of(run, user_place))


def build_profile(run: Run, user_place: str | None = None, *, is_counted: bool = True) -> Profile:
    """Without `is_counted` it lacks the functions' operations, which take most of the time."""
    work, (interrupted, under_way) = timed_work(run), steps_of(run, user_place)
    return Profile(
        **vars(sums.sums_of(work)),
        run=run.id,
        program=run.program,
        project=project.label if (project := run.project) else None,
        started=iso_time(run.started_ns),
        state=run.state,
        ranks=run.ranks,
        retraces=sum(each.repeats for each in work),
        functions=_functions(run, work, user_place, is_counted),
        files=sums.by_file(work),
        tests=sums.by_test(work),
        processes=sums.by_process(work, run),
        findings=findings_of(run, work, user_place),
        notices=_gaps(run, work),
        interrupted=interrupted,
        under_way=under_way,
        overlap=sums.describe_overlap(work),
        work=work,
    )


def narrowed(profile: Profile, run: Run, pattern: str) -> Profile:
    """The profile with only the functions of that name, or at that `file:line`. The run's own times stay."""
    work = work_of_function(run, profile.work, pattern)
    functions = counted_functions(run, work, None)
    shown = {(row.function, row.source) for row in functions}
    return replace(
        profile,
        functions=functions,
        files=sums.by_file(work),
        tests=sums.by_test(work),
        processes=sums.by_process(work, run),
        findings=[finding for finding in profile.findings if (finding.function, finding.source) in shown],
        work=work,
    )


def _visible(value: object) -> object:
    # Escaping lets through control characters, which a browser hides, and lone surrogates, which UTF-8 lacks.
    return value if hasattr(value, "__html__") else printable(str(value))


def _cell(seconds: float) -> str:
    return f"{seconds:,.3f}" if seconds else "-"


def render(template: str, **values: object) -> str:
    """Fill in a template, which escapes every value."""
    import jinja2  # Only now, since the terminal's profile does without it.

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        autoescape=True,
        finalize=_visible,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"seconds": format_seconds, "counted": count, "cell": _cell, "number": "{:,}".format}
    environment.filters["pieces"] = lambda text: text.split("`") if text.count("`") % 2 == 0 else [text]
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.globals |= {"phase_names": PHASE_NAMES, "colours": _COLOURS, "describe_run": describe_run}
    environment.globals["describe_hidden"] = describe_hidden
    return environment.get_template(template).render(values)

"""`warm`, which compiles ahead of time, and `fingerprint`, which names the environment that it compiles for."""

from __future__ import annotations

import enum
from typing import TYPE_CHECKING, Annotated

import typer

from ..errors import JaxCacheError
from ..ops.warm.spec import find_spec, read_spec
from ..settings import DISABLE_VARIABLE, is_disabled
from ..tables import Table, markdown_section
from ..units import format_seconds
from ..workers.interpreter import choose_python
from . import options, output, project

if TYPE_CHECKING:
    from ..ops.warm.jobs import WarmResult


_SHOWN_ITEMS = 20


class Platform(str, enum.Enum):
    cpu = "cpu"
    gpu = "gpu"
    cuda = "cuda"
    rocm = "rocm"
    tpu = "tpu"


def warm(
    context: typer.Context,
    spec: Annotated[
        str | None, typer.Argument(metavar="[SPEC]", help="The warm spec. Default: the nearest jaxcache.toml.")
    ] = None,
    source: Annotated[
        str | None, typer.Option("--from", metavar="BUNDLE|DIR", help="Replay recorded programs instead.")
    ] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Compile nothing; exit 1 if any exact key is missing.")
    ] = False,
    require_platform: Annotated[
        Platform | None, typer.Option(case_sensitive=False, help="Stop unless JAX has this platform.")
    ] = None,
    jobs: Annotated[int, typer.Option("--jobs", "-j", min=1, metavar="N", help="Compile in this many processes.")] = 1,
    python: options.Python = None,
    as_json: options.Json = False,
) -> None:
    """Compile ahead of time, from a spec or from recorded programs."""
    from ..ops.warm.warm import WarmOptions, warm

    if spec is not None and source is not None:
        raise JaxCacheError("give a SPEC or --from, not both.")
    if is_disabled():
        raise JaxCacheError(f"warm needs the hooks, and {DISABLE_VARIABLE} is set. Unset it.")
    parsed = None if source is not None else read_spec(spec or find_spec())
    chosen = project.with_spec(parsed.settings) if parsed else project.configuration()
    location = project.locate_cache(options.given_directory(context), chosen)
    project.adopt_variables(chosen)
    settings = WarmOptions(choose_python(python), chosen, check, require_platform and require_platform.value, jobs)
    output.note(f"Using {settings.python}.")
    with output.progress("Checking" if check else "Warming") as progress:
        if parsed:
            result = warm(parsed, location, settings, progress)
        else:
            from ..ops.warm.warm import replay

            result = replay(source or "", location, settings, progress)
    summary = _summary(result, check)
    for warning in result.warnings:
        output.note(f"jaxcache: warning: {warning}")
    if as_json:
        output.emit(result, directory=location.place)
    else:
        _show(result, summary)
    output.add_to_step_summary(lambda: _markdown(result, summary))
    if check and not (result.cached or result.missing or result.failed):
        raise JaxCacheError("--check had nothing to check, since everything was skipped.")
    raise typer.Exit(2 if result.failed else bool(result.missing))


def _summary(result: WarmResult, check: bool) -> str:
    work = (
        f"{len(result.missing)} missing"
        if check
        else f"{result.compiled} compiled in {format_seconds(result.seconds_compiling)}"
    )
    rest = f"{result.cached} cached, {len(result.skipped)} skipped, {len(result.failed)} failed"
    return f"For {result.platform}, {result.devices}: {work}, {rest}."


def _show(result: WarmResult, summary: str) -> None:
    for state, colour in (("skipped", None), ("missing", "yellow"), ("failed", "red")):
        outcomes = getattr(result, state)
        for outcome in outcomes[:_SHOWN_ITEMS]:
            output.line(f"{state}: {outcome.item}: {outcome.reason}", colour, hang=2)
        if len(outcomes) > _SHOWN_ITEMS:
            output.line(f"and {len(outcomes) - _SHOWN_ITEMS:,} more {state}, which --json lists")
    output.line(summary)


def _markdown(result: WarmResult, summary: str) -> str:
    states = ("failed", "missing", "skipped")
    rows = [(state, outcome.item, outcome.reason) for state in states for outcome in getattr(result, state)]
    return markdown_section("jaxcache warm", summary) + Table(rows, header=("Outcome", "Item", "Reason")).markdown()


def fingerprint(
    spec: Annotated[
        str | None, typer.Argument(metavar="[SPEC]", help="A warm spec whose [env] and [config] apply too.")
    ] = None,
    python: options.Python = None,
    as_json: options.Json = False,
) -> None:
    """Print a short string for a CI cache key, which changes when the environment's part of JAX's key does."""
    from ..ops.fingerprint import fingerprint

    chosen = project.configuration() if spec is None else project.with_spec(read_spec(spec).settings)
    project.adopt_variables(chosen)
    found = fingerprint(choose_python(python), chosen.unset_config())
    output.note(f"Using {found.python}.")
    if as_json:
        output.emit(found)
    else:
        output.line(found.fingerprint)

"""`run`."""

import importlib
from typing import Annotated

import typer

from ..ops.files import check_writable
from ..ops.open import open_cache
from ..ops.run import command as running
from ..ops.run.supervise import run_program
from ..runs.membership import program_name
from ..settings import check_jax_size_variable, locate_remote, rank_wait_by_default, read_only_by_default
from . import options


def run(
    context: typer.Context,
    command: Annotated[list[str], typer.Argument(metavar="CMD", help="The program and its arguments, after --.")],
    max_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Keep the counted size under this, like 5G.")
    ] = None,
    read_only: Annotated[bool, typer.Option("--read-only", help="Write nothing to the cache or the remote.")] = False,
    remote: options.RemoteUrl = None,
    fail_on_miss: Annotated[
        bool, typer.Option("--fail-on-miss", help="Exit 1 if anything had to be compiled.")
    ] = False,
    fail_on_retrace: Annotated[
        bool, typer.Option("--fail-on-retrace", help="Exit 1 if a function was traced again to the same program.")
    ] = False,
    max_variants: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Exit 1 if a function has more keys than this.")
    ] = None,
    allow_module: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Let these modules pass every gate. Repeatable.")
    ] = None,
    allow_reason: Annotated[
        list[str] | None, typer.Option(metavar="REASON", help="Accept misses with this reason. Repeatable.")
    ] = None,
    report: Annotated[str | None, typer.Option(metavar="FILE", help="Write the run report here, as JSON.")] = None,
    directory: options.Directory = None,
    debug: options.Debug = False,
) -> None:
    """Run an unmodified program with the hooks."""
    location, limit = options.location_of(context), options.parse_limit(max_size)
    if allow_reason:
        from ..ops.run.gate import check_allowed_reasons

        check_allowed_reasons(allow_reason)
    check_jax_size_variable()
    rank_wait_by_default()
    if not location.is_url:
        open_cache(location, may_be_missing=True)
    if report is not None:
        check_writable(report, "the report")
    launched = running.Launch(
        location,
        program_name(command),
        max_size=limit,
        read_only=read_only or read_only_by_default(),
        remote=locate_remote(remote),
    )
    status = 2
    try:
        status = run_program(command, launched.environment(with_hooks=True), meanwhile=_import_summary)
    finally:
        launched.finish(status)
    from .run_summary import Gates, conclude

    gates = Gates(fail_on_miss, fail_on_retrace, max_variants, allow_module or [], allow_reason or [])
    raise typer.Exit(conclude(launched, status, gates, report, debug=debug))


def _import_summary() -> None:
    """It needs the whole explainer, which the program need not wait for."""
    importlib.import_module(".run_summary", __package__)

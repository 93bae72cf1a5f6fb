"""`run`."""

from typing import Annotated

import typer

from . import options
from .run_launch import carry_out
from .run_request import RunRequest


def run(
    context: typer.Context,
    command: Annotated[list[str], typer.Argument(metavar="CMD", help="The program and its arguments, after --.")],
    max_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Keep the counted size under this, like 5G.")
    ] = None,
    read_only: Annotated[bool, typer.Option("--read-only", help="Write nothing to the cache or the remote.")] = False,
    remote: options.RemoteUrl = None,
    no_load_ahead: Annotated[
        bool, typer.Option("--no-load-ahead", help="Load nothing before the program asks for it.")
    ] = False,
    direct: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Skip tracing for functions of this name. Repeatable.")
    ] = None,
    direct_check: Annotated[
        bool, typer.Option("--direct-check", help="Trace those all the same, and exit 1 if a shortcut is stale.")
    ] = False,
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
    request = RunRequest(
        command,
        options.given_directory(context),
        max_size,
        read_only,
        remote,
        no_load_ahead,
        fail_on_miss,
        fail_on_retrace,
        max_variants,
        tuple(allow_module or ()),
        tuple(allow_reason or ()),
        report,
        debug,
        tuple(direct or ()),
        direct_check,
    )
    raise typer.Exit(carry_out(request))

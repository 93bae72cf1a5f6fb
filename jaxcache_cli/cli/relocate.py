"""`relocate`."""

from typing import Annotated

import typer

from ..ops.open import open_local
from ..ops.transfer import relocate as relocation
from ..words import count
from . import options, output
from .rekeying import destination_of, show_problems


def relocate(
    context: typer.Context,
    move: Annotated[bool, typer.Option("--move", help="Drop the old keys, which colleagues may still use.")] = False,
    dry_run: options.DryRun = False,
    for_path: options.ForPath = None,
    codec: options.ForCodec = None,
    python: options.Python = None,
    as_json: options.ForScripts = False,
    directory: options.Directory = None,
    debug: options.Debug = False,
) -> None:
    """Add the keys under which stock JAX hits the entries at this path and with this codec."""
    cache = open_local(options.location_of(context), "relocate")
    destination, python = destination_of(context)
    with output.progress("Rekeying") as progress:
        result = relocation.relocate(cache, destination, move=move, dry_run=dry_run, progress=progress)
    if as_json:
        output.emit(result, dry_run=dry_run, python=python)
        return
    show_problems(result.skipped)
    dropped = f", {count(result.removed, 'old key')} dropped" if move else ""
    rest = f"{result.unchanged:,} needed nothing, {len(result.skipped):,} skipped{dropped}"
    output.line(f"{'Would rekey' if dry_run else 'Rekeyed'} {count(result.rekeyed, 'entry')}; {rest}.")

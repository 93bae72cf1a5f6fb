"""`diff`."""

import typer

from ..keys.names import short_name
from ..ops.explain import diff as difference
from . import options, output
from .explain import DefaultsPython, show_changes, subject_of


def diff(
    context: typer.Context,
    first: options.Key,
    second: options.Key,
    python: DefaultsPython = None,
    as_json: options.ForScripts = False,
    directory: options.Directory = None,
    debug: options.Debug = False,
) -> None:
    """Show what makes two keys differ. Either may be a path into another cache."""
    found = difference.diff(subject_of(context, first), subject_of(context, second))
    if as_json:
        output.emit(found)
        return
    output.line(f"From {short_name(found.keys[0])} to {short_name(found.keys[1])}:", bold=True)
    show_changes(found.changes)
    if found.note:
        output.line(found.note)

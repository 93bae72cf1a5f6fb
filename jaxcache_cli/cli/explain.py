"""`explain` and `diff`."""

from collections.abc import Sequence
from typing import Annotated

import typer

from ..explainer.changes import Change
from ..keys.names import hash_of, module_of, short_name
from ..ops.explain import diff as difference
from ..ops.explain import explain as explanation
from ..ops.explain.subject import Subject
from ..ops.resolve import cache_of
from ..workers.interpreter import choose_python
from . import options, output

_Python = Annotated[
    str | None,
    typer.Option(metavar="PATH", help="An interpreter to ask for the defaults of a jaxlib that is new to us."),
]


def _subject(context: typer.Context, key: str) -> Subject:
    python = context.params["python"]
    return Subject(*cache_of(options.location_of(context), key), python and choose_python(python))


def explain(
    context: typer.Context,
    key: options.Key,
    python: _Python = None,
    as_json: options.Json = False,
    directory: options.Directory = None,
    debug: options.Debug = False,
) -> None:
    """Show what a key is made of, and how it differs from its nearest relative."""
    found = explanation.explain(_subject(context, key))
    if as_json:
        output.emit(found)
        return
    output.line(module_of(found.key), bold=True)
    output.line(hash_of(found.key))
    output.line()
    output.labelled(
        (
            f"{component.name:<18}  {(component.digest or '')[:8] if found.recorded else component.source}",
            component.summary or "-",
        )
        for component in found.components
    )
    output.line()
    if found.key_verified:
        output.line("Verified: these components hash to the key.", "green")
    if found.note:
        output.line(found.note, "yellow")
    if found.nearest:
        output.line(f"Compared with its nearest relative, {short_name(found.nearest)}:")
        _show_changes(found.changes)


def diff(
    context: typer.Context,
    first: options.Key,
    second: options.Key,
    python: _Python = None,
    as_json: options.Json = False,
    directory: options.Directory = None,
    debug: options.Debug = False,
) -> None:
    """Show what makes two keys differ. Either may be a path into another cache."""
    found = difference.diff(_subject(context, first), _subject(context, second))
    if as_json:
        output.emit(found)
        return
    output.line(f"From {short_name(found.keys[0])} to {short_name(found.keys[1])}:", bold=True)
    _show_changes(found.changes)
    if found.note:
        output.line(found.note)


def _show_changes(changes: Sequence[Change]) -> None:
    for change in changes:
        aside = " (perhaps a side effect)" if change.side_effect else ""
        output.line(f"{change.reason}{aside}: {change.message}.", indent=2, hang=2)

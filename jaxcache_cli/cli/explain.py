"""`explain`."""

from collections.abc import Sequence
from typing import Annotated

import typer

from ..explainer.phrases import Change
from ..keys.names import hash_of, module_of, short_name
from ..ops.explain import explain as explanation
from ..ops.explain.subject import Subject
from ..ops.resolve import cache_of
from ..workers.interpreter import choose_python
from . import highlight, options, output

DefaultsPython = Annotated[
    str | None,
    typer.Option(metavar="PATH", help="An interpreter to ask for the defaults of a jaxlib that is new to us."),
]


def subject_of(context: typer.Context, key: str) -> Subject:
    python = context.params["python"]
    return Subject(*cache_of(options.location_of(context), key), python and choose_python(python))


def explain(
    context: typer.Context,
    key: options.Key,
    python: DefaultsPython = None,
    as_json: options.ForScripts = False,
    directory: options.Directory = None,
    debug: options.Debug = False,
) -> None:
    """Show what a key is made of, and how it differs from its nearest relative."""
    found = explanation.explain(subject_of(context, key))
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
        show_changes(found.changes)


def show_changes(changes: Sequence[Change]) -> None:
    for change in changes:
        aside = " (perhaps a side effect)" if change.side_effect else ""
        highlight.line(f"{change.reason}{aside}: {change.message}.", [change], indent=2, hang=2)

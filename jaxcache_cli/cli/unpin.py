"""`unpin`."""

import typer

from . import options
from .pin import change_pins


def unpin(
    context: typer.Context,
    keys: options.Keys,
    as_json: options.ForScripts = False,
    directory: options.Directory = None,
    debug: options.Debug = False,
) -> None:
    """Let pinned entries be removed again."""
    change_pins(context, keys, as_json, pinned=False)

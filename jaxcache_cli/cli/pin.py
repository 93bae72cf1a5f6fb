"""`pin`."""

import typer

from ..ops.open import open_cache
from ..ops.pin import set_pins
from ..words import count
from . import options, output


def change_pins(context: typer.Context, keys: list[str], as_json: bool, *, pinned: bool) -> None:
    changed = set_pins(open_cache(options.location_of(context)), keys, pinned=pinned)
    word = "pinned" if pinned else "unpinned"
    if as_json:
        output.emit(**{word: changed})
    else:
        output.line(f"{word.capitalize()} {count(len(changed), 'entry')}.")


def pin(
    context: typer.Context,
    keys: options.Keys,
    as_json: options.ForScripts = False,
    directory: options.Directory = None,
    debug: options.Debug = False,
) -> None:
    """Protect entries from pruning and from the hooks' eviction."""
    change_pins(context, keys, as_json, pinned=True)

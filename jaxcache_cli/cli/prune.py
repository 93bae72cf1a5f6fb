"""`prune`."""

import enum
from typing import Annotated

import typer

from ..errors import JaxCacheError
from ..ops.open import open_cache
from ..ops.prune.execute import execute, preview
from ..ops.prune.plan import Criteria, make_plan
from ..units import format_seconds, format_size
from ..words import count
from . import options, output
from .ls import show_entries

_SHOWN_ENTRIES = 20


class Policy(str, enum.Enum):
    lru = "lru"
    value = "value"


def prune(
    context: typer.Context,
    keys: options.OptionalKeys = None,
    max_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Remove entries until the counted size is at most this, like 5G.")
    ] = None,
    policy: Annotated[
        Policy, typer.Option(help="Keep the most recently used, or what saves most time per byte.")
    ] = Policy.lru,
    unused: Annotated[bool, typer.Option("--unused", help="Remove what the last run did not use.")] = False,
    force: Annotated[bool, typer.Option("--force", help="With --unused, trust the last run whatever it was.")] = False,
    everything: Annotated[bool, typer.Option("--all", help="Remove everything that is not pinned.")] = False,
    dry_run: options.DryRun = False,
    module: options.Module = None,
    platform: options.Platform = None,
    jaxlib: options.Jaxlib = None,
    older_than: options.OlderThan = None,
    larger_than: options.LargerThan = None,
    as_json: options.ForScripts = False,
    directory: options.Directory = None,
    debug: options.Debug = False,
) -> None:
    """Remove entries, with their records."""
    limit, selector = options.parse_limit(max_size), options.selector_of(context)
    criteria = Criteria(limit, policy.value, selector, keys or (), unused, everything, force)
    cache = open_cache(options.location_of(context))
    plan = make_plan(cache, criteria)
    result = preview(plan) if dry_run else execute(cache, plan)
    if as_json:
        output.emit(result)
    else:
        show_entries(result.entries[:_SHOWN_ENTRIES])
        if len(result.entries) > _SHOWN_ENTRIES:
            output.line(f"and {len(result.entries) - _SHOWN_ENTRIES:,} more, which --json lists")
        removed = f"{'Would remove' if dry_run else 'Removed'} {count(len(result.removed), 'entry')}"
        given_up = f" and giving up {format_seconds(result.compile_seconds)} of compile time" if result.removed else ""
        output.line(f"{removed}, freeing {format_size(result.freed_bytes)} counted{given_up}.")
        left = f"{count(result.remaining_entries, 'entry')}, {format_size(result.remaining_bytes)} counted"
        output.line(f"That leaves {left} (with any records).")
        # A prune also writes to the history, so a dry run cannot know the total.
        if not dry_run and (total := cache.total_bytes()) is not None:
            output.line(f"The directory takes {format_size(total)} total (with the history and all other files).")
    for note in result.notes:
        output.note(note)
    if result.error:
        raise JaxCacheError(f"pruning stopped short: {result.error}")
    raise typer.Exit(not result.limit_met)

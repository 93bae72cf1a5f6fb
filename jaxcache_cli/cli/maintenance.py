"""`prune`, `clean`, `pin`, `unpin`, `verify` and `doctor`, which look after a cache."""

from __future__ import annotations

import enum
from typing import TYPE_CHECKING, Annotated

import typer

from ..configuration import Configuration
from ..errors import JaxCacheError
from ..keys.names import short_name
from ..ops.pin import set_pins
from ..ops.resolve import open_local, resolve_all
from ..ops.select import Selector
from ..settings import split_bucket_url
from ..units import format_seconds, format_size, parse_size_or_share
from ..words import count, listing
from . import options, output, project

if TYPE_CHECKING:
    from ..ops.verify.verify import VerifyResult

_SHOWN_ENTRIES, _PLANNED_ENTRIES = 20, 400
_COLOURS = {"error": "red", "warning": "yellow", "ok": "green"}


class PrunePolicy(str, enum.Enum):
    lru = "lru"
    value = "value"


def prune(
    context: typer.Context,
    keys: options.OptionalKeys = None,
    max_size: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Remove entries until the counted size is at most this, like 5G or 50%."),
    ] = None,
    policy: Annotated[
        PrunePolicy, typer.Option(help="Keep the most recently used, or what saves most time per byte.")
    ] = PrunePolicy.lru,
    unused: Annotated[bool, typer.Option("--unused", help="Remove what the last run did not use.")] = False,
    all_projects: Annotated[
        bool, typer.Option("--all-projects", help="With --unused, remove other projects' entries too.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="With --unused, trust the last run whatever it was.")] = False,
    everything: Annotated[bool, typer.Option("--all", help="Remove everything that is not pinned.")] = False,
    dry_run: options.DryRun = False,
    selector: Selector = options.SELECTORS,
    as_json: options.Json = False,
) -> None:
    """Remove entries, with their records."""
    from ..ops.prune import Criteria, execute, make_plan, preview
    from .listing import entry_table

    limit = None if max_size is None else parse_size_or_share(max_size)
    criteria = Criteria(limit, policy.value, selector, keys or (), unused, everything, force, all_projects)
    cache = options.cache_of(context)
    with output.progress("Reading", after_seconds=output.SOON_SECONDS) as progress:
        plan = make_plan(cache, criteria, progress)
    # Beforehand, while they have records.
    show = (
        None if as_json else entry_table(plan.catalog, plan.victims[: _PLANNED_ENTRIES if dry_run else _SHOWN_ENTRIES])
    )
    result = preview(plan) if dry_run else execute(cache, plan)
    if show is None:
        output.emit(result)
    else:
        shown = show(result.entries)
        if len(result.entries) > shown:
            output.line(f"and {len(result.entries) - shown:,} more, which --json lists")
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


def clean(
    context: typer.Context,
    dry_run: options.DryRun = False,
    force: Annotated[bool, typer.Option("--force", help="Remove pinned entries too.")] = False,
    as_json: options.Json = False,
) -> None:
    """Remove all that JAX, XLA and jaxcache keep for this cache."""
    from ..ops.clean import clean

    location = options.location_of(context)
    if location.is_url:
        raise JaxCacheError(
            f"clean needs a local directory, and {location.place} is a URL. `jaxcache prune --all` empties that."
        )
    result = clean(open_local(location, "clean", may_be_missing=True), dry_run=dry_run, force=force)
    if as_json:
        output.emit(result)
    else:
        removed = f"{'Would remove' if dry_run else 'Removed'} {count(result.removed_entries, 'entry')}"
        output.line(
            f"{removed} and all else that is kept for {location.place}, freeing {format_size(result.freed_bytes)}."
        )
        if result.left:
            output.line(f"That leaves what jaxcache does not recognise: {listing(result.left, ', ', _SHOWN_ENTRIES)}")
    for note in result.notes:
        output.note(note)
    if result.error:
        raise JaxCacheError(f"some files stayed: {result.error}")


def pin(context: typer.Context, keys: options.Keys, as_json: options.Json = False) -> None:
    """Protect entries from pruning and from the hooks' eviction."""
    _change_pins(context, keys, as_json, pinned=True)


def unpin(context: typer.Context, keys: options.Keys, as_json: options.Json = False) -> None:
    """Let pinned entries be removed again."""
    _change_pins(context, keys, as_json, pinned=False)


def _change_pins(context: typer.Context, keys: list[str], as_json: bool, *, pinned: bool) -> None:
    changed = set_pins(options.cache_of(context), keys, pinned=pinned)
    word = "pinned" if pinned else "unpinned"
    if as_json:
        output.emit(**{word: changed})
    else:
        output.line(f"{word.capitalize()} {count(len(changed), 'entry')}.")


def verify(
    context: typer.Context,
    keys: options.OptionalKeys = None,
    deep: Annotated[
        bool, typer.Option("--deep", help="Parse each executable in full, and prove each record's key.")
    ] = False,
    load: Annotated[
        bool, typer.Option("--load", help="Load each entry that fits this machine, in a child process.")
    ] = False,
    timeout: Annotated[
        float, typer.Option(min=0.1, metavar="SECONDS", help="With --load, when a load counts as hung.")
    ] = 120,
    fix: Annotated[bool, typer.Option("--fix", help="Remove or mend what is found.")] = False,
    seal: Annotated[
        bool, typer.Option("--seal", help="Add a checksum to entries that have none. Implies --deep.")
    ] = False,
    python: options.Python = None,
    selector: Selector = options.SELECTORS,
    as_json: options.Json = False,
) -> None:
    """Check entries for damage."""
    from ..ops.verify.verify import VerifyOptions, verify

    cache = options.cache_of(context)
    if load:
        from ..workers.interpreter import choose_python

        project.adopt_variables()
        python = choose_python(python)
    is_capped = Configuration({}).setting("max_size").value is not None  # Stock JAX goes by its variable alone.
    wanted = VerifyOptions(deep, fix, seal, is_capped, python if load else None, timeout)
    output.note(cache.newer_format)
    chosen, unjudged = None, 0
    if keys or not selector.is_empty:
        chosen, unjudged, _ = options.selected(cache, selector, resolve_all(cache, keys) if keys else None)
    with output.progress("Verifying") as progress:
        result = verify(cache, chosen, wanted, progress)
    if load:
        output.note(f"Loaded with {python}.")
    if as_json:
        output.emit(result, unjudged=unjudged, python=python if load else None)
    else:
        _show_verified(result, fix)
    if seal:
        output.note("A seal guards only against later damage: it cannot vouch for the bytes that were there.")
    if any(not problem.fixed for problem in result.problems):
        raise typer.Exit(1)
    if load and not result.loaded and not any(problem.kind.startswith("load-") for problem in result.problems):
        skipped = ", ".join(f"{number:,} skipped as {reason}" for reason, number in (result.not_loaded or {}).items())
        raise JaxCacheError(f"--load had nothing to load: {skipped or 'there is no sound entry to try'}.")


def _show_verified(result: VerifyResult, fix: bool) -> None:
    for problem in result.problems:
        name = short_name(problem.key) if problem.key else problem.path
        output.line(
            f"{name}: {problem.kind}: {problem.message}.{' Fixed.' if problem.fixed else ''}",
            None if problem.fixed else "red",
            hang=2,
        )
    found = count(len(result.problems), "problem") if result.problems else "no problems"
    fixed = f", {sum(problem.fixed for problem in result.problems)} fixed" if fix else ". --fix removes or mends them"
    output.line(f"Checked {count(result.checked, 'entry')}: {found}{fixed if result.problems else ''}.")
    for reason, number in result.not_checked.items():
        output.line(f"{number:,} not checked in full: {reason}.")
    if result.loaded is not None:
        output.line(f"{result.loaded:,} loaded.")
    for reason, number in (result.not_loaded or {}).items():
        output.line(f"{number:,} skipped as {reason}.")
    if result.restored_atimes:
        output.line(f"Restored {count(result.restored_atimes, '-atime file')}.")
    if result.sealed is not None:
        output.line(f"Sealed {count(result.sealed, 'entry')}.")
    if result.without_checksum:
        output.line(f"{result.without_checksum:,} without a checksum, in which damage can go unseen. --seal adds one.")


def doctor(
    context: typer.Context,
    remote: Annotated[str | None, typer.Option(metavar="URL", help="A shared store: s3://, gs:// or a folder.")] = None,
    python: options.Python = None,
    as_json: options.Json = False,
) -> None:
    """Check the set-up, the directory and any remote."""
    from ..ops.doctor import examine
    from ..workers.interpreter import choose_python

    location, chosen = options.location_of(context), project.configuration()
    project.adopt_variables()
    python = choose_python(python)
    if location.is_url:
        split_bucket_url(location.place)
    findings = examine(chosen, location, options.given_directory(context), chosen.remote(remote), python)
    if as_json:
        output.emit(findings=findings, python=python)
    else:
        for finding in findings:
            output.line(f"{finding.severity:<8} {finding.message}", _COLOURS[finding.severity], hang=9)
            if finding.remedy:
                output.line(finding.remedy, indent=9)
    raise typer.Exit(any(finding.severity == "error" for finding in findings))

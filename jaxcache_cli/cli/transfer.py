"""`pack`, `unpack`, `relocate`, `push` and `pull`."""

import os
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from ..errors import JaxCacheError
from ..keys.change import listing
from ..keys.rekey import Target
from ..ops import packing, relocation, syncing
from ..ops.adoption import Skipped, describe_target
from ..ops.bundle import open_bundle
from ..ops.caches import open_cache, open_local
from ..ops.interpreter import choose_target
from ..ops.resolve import short_name
from ..settings import locate, locate_remote
from ..units import count, format_size
from . import options, output

Url = Annotated[str, typer.Argument(metavar="URL", help="s3://BUCKET/PREFIX, gs://BUCKET/PREFIX or a shared folder.")]


def _target(context: typer.Context) -> tuple[Target, str | None]:
    given = context.params
    codec = options.Codec(given["codec"]).value if given["codec"] else None
    target, python = choose_target(options.location_of(context), given["python"], codec, given["for_path"])
    output.note(f"Keys are for {describe_target(target)}" + (f", the codec of {python}." if python else "."))
    return target, python


def _show_problems(problems: Sequence[Skipped]) -> None:
    by_reason: dict[str, list[str]] = {}
    for problem in problems:
        by_reason.setdefault(problem.reason, []).append(short_name(problem.key))
    for reason, names in by_reason.items():
        output.line(f"{listing(names, ', ', 10)}: {reason}.", "yellow", hang=2)


def _show_bundle(result: packing.BundleResult, as_json: bool, summary: str, **fields: object) -> None:
    if as_json:
        output.emit(result, skipped=len(result.problems), **fields)
    else:
        _show_problems(result.problems)
        output.line(summary)


def pack(
    context: typer.Context,
    path: Annotated[str, typer.Option("--output", "-o", metavar="FILE", help="The bundle to write.")],
    recipes_only: Annotated[bool, typer.Option("--recipes-only", help="Records only, for `warm --from`.")] = False,
    module: options.Module = None,
    platform: options.Platform = None,
    jaxlib: options.Jaxlib = None,
    older_than: options.OlderThan = None,
    larger_than: options.LargerThan = None,
    as_json: options.Json = False,
    directory: options.Directory = None,
    debug: options.Debug = False,
) -> None:
    """Write the cache to one file."""
    if path == "-" or (os.path.exists(path) and os.path.samestat(os.stat(path), os.fstat(sys.stdout.fileno()))):
        raise JaxCacheError("a bundle cannot go to stdout. Name a file.")
    selector = options.selector_of(context)
    cache = open_cache(options.location_of(context))
    with output.progress("Packing") as progress:
        result = packing.pack(
            cache, options.selected(cache, selector).entries, path, recipes_only=recipes_only, progress=progress
        )
    size = os.path.getsize(path)
    packed = count(result.entries, "recipe" if recipes_only else "entry")
    _show_bundle(result, as_json, f"Packed {packed} in {path}, {format_size(size)}.", size_bytes=size)


def unpack(
    context: typer.Context,
    path: Annotated[str, typer.Argument(metavar="FILE", help="A bundle from `pack`.")],
    for_path: options.ForPath = None,
    codec: options.ForCodec = None,
    python: options.Python = None,
    as_json: options.Json = False,
    directory: options.Directory = None,
    debug: options.Debug = False,
) -> None:
    """Merge a bundle into the cache, rekeyed so that stock JAX hits here."""
    cache = open_local(options.location_of(context), "unpack", may_be_missing=True)
    with open_bundle(path) as bundle:
        packing.check_unpackable(bundle, path)
        target, python = _target(context)
        with output.progress("Unpacking") as progress:
            result = packing.unpack(bundle, cache, target, progress)
    summary = f"Unpacked {count(result.entries, 'entry')}: {result.rekeyed:,} rekeyed"
    summary += f", {result.already_present:,} here already."
    _show_bundle(result, as_json, summary, python=python)


def relocate(
    context: typer.Context,
    move: Annotated[bool, typer.Option("--move", help="Drop the old keys, which colleagues may still use.")] = False,
    dry_run: options.DryRun = False,
    for_path: options.ForPath = None,
    codec: options.ForCodec = None,
    python: options.Python = None,
    as_json: options.Json = False,
    directory: options.Directory = None,
    debug: options.Debug = False,
) -> None:
    """Add the keys under which stock JAX hits the entries at this path and with this codec."""
    cache = open_local(options.location_of(context), "relocate")
    target, python = _target(context)
    with output.progress("Rekeying") as progress:
        result = relocation.relocate(cache, target, move=move, dry_run=dry_run, progress=progress)
    if as_json:
        output.emit(result, dry_run=dry_run, python=python)
        return
    _show_problems(result.skipped)
    dropped = f", {count(result.removed, 'old key')} dropped" * move
    rest = f"{result.unchanged:,} needed nothing, {len(result.skipped):,} skipped{dropped}"
    output.line(f"{'Would rekey' if dry_run else 'Rekeyed'} {count(result.rekeyed, 'entry')}; {rest}.")


def _show_sync(result: syncing.SyncResult, as_json: bool, **fields: object) -> None:
    if as_json:
        output.emit(result, **fields)
    else:
        _show_problems(result.problems)
        output.line(
            f"Copied {count(result.copied, 'entry')}, {format_size(result.copied_bytes)}; skipped {result.skipped:,}."
        )


def push(
    context: typer.Context,
    url: Url,
    module: options.Module = None,
    platform: options.Platform = None,
    jaxlib: options.Jaxlib = None,
    older_than: options.OlderThan = None,
    larger_than: options.LargerThan = None,
    as_json: options.Json = False,
    directory: options.Directory = None,
    debug: options.Debug = False,
) -> None:
    """Copy the entries that another store lacks to it."""
    selector, place = options.selector_of(context), locate_remote(locate(url, "the URL").spelled)
    cache = open_local(options.location_of(context), "push")
    with output.progress("Pushing") as progress:
        result = syncing.push(cache, options.selected(cache, selector).entries, place or url, progress)
    _show_sync(result, as_json)


def pull(
    context: typer.Context,
    url: Url,
    for_path: options.ForPath = None,
    codec: options.ForCodec = None,
    python: options.Python = None,
    module: options.Module = None,
    platform: options.Platform = None,
    jaxlib: options.Jaxlib = None,
    older_than: options.OlderThan = None,
    larger_than: options.LargerThan = None,
    as_json: options.Json = False,
    directory: options.Directory = None,
    debug: options.Debug = False,
) -> None:
    """Copy the entries that this cache lacks from another store, rekeyed so that stock JAX hits here."""
    selector = options.selector_of(context)
    cache = open_local(options.location_of(context), "pull", may_be_missing=True)
    remote = open_cache(locate(url, "the URL"))
    entries = options.selected(remote, selector).entries
    target, python = _target(context)
    with output.progress("Pulling") as progress:
        result = syncing.pull(remote, entries, cache, target, progress)
    _show_sync(result, as_json, python=python)

"""`pack`, `unpack`, `relocate`, `push` and `pull`, which carry entries to another place."""

from __future__ import annotations

import enum
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from ..errors import JaxCacheError
from ..keys.names import short_name
from ..keys.rekey import Destination
from ..ops.resolve import open_cache, open_local
from ..ops.select import Selector
from ..ops.transfer.importing import Skipped, describe_destination
from ..settings import Location, locate, remote_at
from ..units import format_size
from ..words import count, listing
from ..workers.interpreter import choose_destination
from . import options, output, project

if TYPE_CHECKING:
    from ..ops.transfer.pack_unpack import BundleResult
    from ..ops.transfer.push_pull import SyncResult


class Codec(str, enum.Enum):
    zstd = "zstd"
    zlib = "zlib"


ForCodec = Annotated[Codec | None, typer.Option("--codec", help="Rekey for this codec, not the interpreter's.")]
ForPath = Annotated[str | None, typer.Option("--for", metavar="PATH", help="Rekey for this path, not the directory's.")]
Url = Annotated[
    str | None,
    typer.Argument(metavar="[URL]", help="s3://BUCKET/PREFIX, gs://BUCKET/PREFIX or a folder. Default: the remote."),
]


def pack(
    context: typer.Context,
    path: Annotated[str, typer.Option("--output", "-o", metavar="FILE", help="The bundle to write.")],
    recipes_only: Annotated[bool, typer.Option("--recipes-only", help="Records only, for `warm --from`.")] = False,
    selector: Selector = options.SELECTORS,
    as_json: options.Json = False,
) -> None:
    """Write the cache to one file."""
    from ..ops.transfer.pack_unpack import pack

    if path == "-" or (os.path.exists(path) and os.path.samestat(os.stat(path), os.fstat(sys.stdout.fileno()))):
        raise JaxCacheError("a bundle cannot go to stdout. Name a file.")
    cache = options.cache_of(context)
    with output.progress("Packing") as progress:
        result = pack(
            cache, options.selected(cache, selector).entries, path, recipes_only=recipes_only, progress=progress
        )
    size = os.path.getsize(path)
    packed = count(result.entries, "recipe" if recipes_only else "entry")
    _show_bundle(result, as_json, f"Packed {packed} in {path}, a file of {format_size(size)}.", size_bytes=size)


def unpack(
    context: typer.Context,
    path: Annotated[str, typer.Argument(metavar="FILE", help="A bundle from `pack`.")],
    for_path: ForPath = None,
    codec: ForCodec = None,
    python: options.Python = None,
    as_json: options.Json = False,
) -> None:
    """Merge a bundle into the cache, rekeyed so that stock JAX hits here."""
    from ..ops.transfer.pack_unpack import check_unpackable, unpack
    from ..store.bundle import open_bundle

    cache = open_local(options.location_of(context), "unpack", may_be_missing=True)
    with open_bundle(path) as bundle:
        check_unpackable(bundle, path)
        destination, python = _destination(context, for_path, codec, python)
        with output.progress("Unpacking") as progress:
            result = unpack(bundle, cache, destination, progress)
    summary = f"Unpacked {count(result.entries, 'entry')}: {result.rekeyed:,} rekeyed"
    summary += f", {result.already_present:,} here already."
    _show_bundle(result, as_json, summary, python=python)


def relocate(
    context: typer.Context,
    move: Annotated[bool, typer.Option("--move", help="Drop the old keys, which colleagues may still use.")] = False,
    dry_run: options.DryRun = False,
    for_path: ForPath = None,
    codec: ForCodec = None,
    python: options.Python = None,
    as_json: options.Json = False,
) -> None:
    """Add the keys under which stock JAX hits the entries at this path and with this codec."""
    from ..ops.transfer.relocate import relocate

    cache = open_local(options.location_of(context), "relocate")
    destination, python = _destination(context, for_path, codec, python)
    with output.progress("Rekeying") as progress:
        result = relocate(cache, destination, move=move, dry_run=dry_run, progress=progress)
    if as_json:
        output.emit(result, dry_run=dry_run, python=python)
        return
    _show_problems(result.skipped)
    dropped = f", {count(result.removed, 'old key')} dropped" if move else ""
    rest = f"{result.unchanged:,} needed nothing, {len(result.skipped):,} skipped{dropped}"
    output.line(f"{'Would rekey' if dry_run else 'Rekeyed'} {count(result.rekeyed, 'entry')}; {rest}.")


def push(
    context: typer.Context, url: Url = None, selector: Selector = options.SELECTORS, as_json: options.Json = False
) -> None:
    """Copy the entries that another store lacks to it."""
    from ..ops.transfer.push_pull import push

    place = _other_store(url).place
    cache = open_local(options.location_of(context), "push")
    with output.progress("Pushing") as progress:
        result = push(cache, options.selected(cache, selector).entries, place, progress)
    _show_sync(result, as_json)


def pull(
    context: typer.Context,
    url: Url = None,
    for_path: ForPath = None,
    codec: ForCodec = None,
    python: options.Python = None,
    selector: Selector = options.SELECTORS,
    as_json: options.Json = False,
) -> None:
    """Copy the entries that this cache lacks from another store, rekeyed so that stock JAX hits here."""
    from ..ops.transfer.push_pull import pull

    cache = open_local(options.location_of(context), "pull", may_be_missing=True)
    remote = open_cache(_other_store(url))
    entries = options.selected(remote, selector).entries
    destination, python = _destination(context, for_path, codec, python)
    with output.progress("Pulling") as progress:
        result = pull(remote, entries, cache, destination, progress)
    _show_sync(result, as_json, python=python)


def _other_store(url: str | None) -> Location:
    given = project.configuration().remote() if url is None else url
    if given is None:
        raise JaxCacheError("no remote is set. Give its URL, or set `remote` in the project's settings.")
    remote_at((location := locate(given, "the URL")).place)
    project.adopt_variables()
    return location


def _destination(
    context: typer.Context, for_path: str | None, codec: Codec | None, python: str | None
) -> tuple[Destination, str | None]:
    """The path and codec to rekey for, and the interpreter that was asked for its codec, if one was."""
    destination, python = choose_destination(options.location_of(context), python, codec and codec.value, for_path)
    output.note(f"Keys are for {describe_destination(destination)}" + (f", the codec of {python}." if python else "."))
    return destination, python


def _show_bundle(result: BundleResult, as_json: bool, summary: str, **fields: object) -> None:
    if as_json:
        output.emit(result, skipped=len(result.problems), **fields)
    else:
        _show_problems(result.problems)
        output.line(summary)


def _show_sync(result: SyncResult, as_json: bool, **fields: object) -> None:
    if as_json:
        output.emit(result, **fields)
    else:
        _show_problems(result.problems)
        output.line(
            f"Copied {count(result.copied, 'entry')}, {format_size(result.copied_bytes)}; skipped {result.skipped:,}."
        )


def _show_problems(problems: Sequence[Skipped]) -> None:
    by_reason: dict[str, list[str]] = {}
    for problem in problems:
        by_reason.setdefault(problem.reason, []).append(short_name(problem.key))
    for reason, names in by_reason.items():
        output.line(f"{listing(names, ', ', 10)}: {reason}.", "yellow", hang=2)

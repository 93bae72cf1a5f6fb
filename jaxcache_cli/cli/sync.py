"""`push` and `pull`."""

from typing import Annotated

import typer

from ..ops.open import open_cache, open_local
from ..ops.transfer import sync as syncing
from ..settings import locate, locate_remote
from ..units import format_size
from ..words import count
from . import options, output
from .rekeying import show_problems, target_of

Url = Annotated[str, typer.Argument(metavar="URL", help="s3://BUCKET/PREFIX, gs://BUCKET/PREFIX or a shared folder.")]


def _show_sync(result: syncing.SyncResult, as_json: bool, **fields: object) -> None:
    if as_json:
        output.emit(result, **fields)
    else:
        show_problems(result.problems)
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
    target, python = target_of(context)
    with output.progress("Pulling") as progress:
        result = syncing.pull(remote, entries, cache, target, progress)
    _show_sync(result, as_json, python=python)

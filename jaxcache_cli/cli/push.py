"""`push`."""

from typing import Annotated

import typer

from ..ops.open import open_local
from ..ops.transfer import push as pushing
from ..ops.transfer import sync as syncing
from ..settings import locate, locate_remote
from ..units import format_size
from ..words import count
from . import options, output
from .rekeying import show_problems

Url = Annotated[str, typer.Argument(metavar="URL", help="s3://BUCKET/PREFIX, gs://BUCKET/PREFIX or a shared folder.")]


def show_sync(result: syncing.SyncResult, as_json: bool, **fields: object) -> None:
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
    as_json: options.ForScripts = False,
    directory: options.Directory = None,
    debug: options.Debug = False,
) -> None:
    """Copy the entries that another store lacks to it."""
    selector, place = options.selector_of(context), locate_remote(locate(url, "the URL").spelled)
    cache = open_local(options.location_of(context), "push")
    with output.progress("Pushing") as progress:
        result = pushing.push(cache, options.selected(cache, selector).entries, place or url, progress)
    show_sync(result, as_json)

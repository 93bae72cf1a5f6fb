"""`pull`."""

import typer

from ..ops.open import open_cache, open_local
from ..ops.transfer import pull as pulling
from ..settings import locate
from . import options, output
from .push import Url, show_sync
from .rekeying import destination_of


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
    as_json: options.ForScripts = False,
    directory: options.Directory = None,
    debug: options.Debug = False,
) -> None:
    """Copy the entries that this cache lacks from another store, rekeyed so that stock JAX hits here."""
    selector = options.selector_of(context)
    cache = open_local(options.location_of(context), "pull", may_be_missing=True)
    remote = open_cache(locate(url, "the URL"))
    entries = options.selected(remote, selector).entries
    destination, python = destination_of(context)
    with output.progress("Pulling") as progress:
        result = pulling.pull(remote, entries, cache, destination, progress)
    show_sync(result, as_json, python=python)

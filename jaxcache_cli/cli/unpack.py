"""`unpack`."""

from typing import Annotated

import typer

from ..ops.open import open_local
from ..ops.transfer import unpack as unpacking
from ..store.bundle import open_bundle
from ..words import count
from . import options, output
from .pack import show_bundle
from .rekeying import destination_of


def unpack(
    context: typer.Context,
    path: Annotated[str, typer.Argument(metavar="FILE", help="A bundle from `pack`.")],
    for_path: options.ForPath = None,
    codec: options.ForCodec = None,
    python: options.Python = None,
    as_json: options.ForScripts = False,
    directory: options.Directory = None,
    debug: options.Debug = False,
) -> None:
    """Merge a bundle into the cache, rekeyed so that stock JAX hits here."""
    cache = open_local(options.location_of(context), "unpack", may_be_missing=True)
    with open_bundle(path) as bundle:
        unpacking.check_unpackable(bundle, path)
        destination, python = destination_of(context)
        with output.progress("Unpacking") as progress:
            result = unpacking.unpack(bundle, cache, destination, progress)
    summary = f"Unpacked {count(result.entries, 'entry')}: {result.rekeyed:,} rekeyed"
    summary += f", {result.already_present:,} here already."
    show_bundle(result, as_json, summary, python=python)

"""`pack`."""

import os
import sys
from typing import Annotated

import typer

from ..errors import JaxCacheError
from ..ops.open import open_cache
from ..ops.transfer import pack as packing
from ..units import format_size
from ..words import count
from . import options, output
from .rekeying import show_problems


def show_bundle(result: packing.BundleResult, as_json: bool, summary: str, **fields: object) -> None:
    if as_json:
        output.emit(result, skipped=len(result.problems), **fields)
    else:
        show_problems(result.problems)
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
    as_json: options.ForScripts = False,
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
    show_bundle(result, as_json, f"Packed {packed} in {path}, a file of {format_size(size)}.", size_bytes=size)

"""`extract`."""

import enum
import os
import sys
from typing import Annotated

import typer

from ..errors import JaxCacheError
from ..ops.files import replacing
from ..ops.inspect import artifact as inspection
from ..ops.inspect import extract as extraction
from ..words import printable
from . import options, output


class Part(str, enum.Enum):
    executable = "executable"
    hlo = "hlo"
    stablehlo = "stablehlo"


def extract(
    context: typer.Context,
    subject: options.KeyOrFile,
    part: Annotated[Part, typer.Option("--as", help="The raw executable, optimized HLO text or StableHLO text.")],
    path: Annotated[
        str | None, typer.Option("--output", "-o", metavar="FILE", help="Write here, not to stdout.")
    ] = None,
    python: Annotated[
        str | None, typer.Option(metavar="PATH", help="Whose jaxlib prints the text. Default: ours, else `python`'s.")
    ] = None,
    directory: options.Directory = None,
    debug: options.Debug = False,
) -> None:
    """Write out one part of an entry, an Exported or an AOT pickle."""
    path = None if path == "-" else path
    if part is Part.executable and path is None and sys.stdout.isatty():
        raise JaxCacheError("an executable is binary, and stdout is a terminal. Pass -o FILE, or redirect it.")
    artifact = inspection.open_artifact(options.location_of(context), subject)
    if path and os.path.realpath(path) == artifact.path:
        raise JaxCacheError(f"{path} is the file that is being read. Choose another for -o.")
    as_text = extraction.extract_hlo if part is Part.hlo else extraction.extract_stablehlo
    data = extraction.extract_executable(artifact) if part is Part.executable else memoryview(as_text(artifact, python))
    if path is not None:
        with replacing(path) as file:
            if part is Part.executable and file.isatty():
                raise JaxCacheError(f"an executable is binary, and {path} is a terminal. Name a file.")
            file.write(data)
    elif sys.stdout.isatty():
        output.write("\n".join(map(printable, str(data, "utf-8", "replace").split("\n"))))
    else:
        output.write(data)

"""The options that several commands share."""

import enum
from typing import Annotated

import typer

from ..errors import JaxCacheError
from ..ops.select import Selection, Selector, select
from ..settings import Location, locate
from ..store.entries import EntryStore
from ..store.listing import Entry
from ..units import parse_duration, parse_size
from . import output


def given_directory(context: typer.Context) -> str | None:
    """--dir, from after the command or else from before it."""
    given: str | None = context.params.get("directory")
    return given if given is not None or context.parent is None else context.parent.params.get("directory")


def location_of(context: typer.Context) -> Location:
    return locate(given_directory(context))


def given_location(context: typer.Context) -> Location | None:
    return None if given_directory(context) is None else location_of(context)


def complete_key(context: typer.Context, incomplete: str) -> list[str]:
    from ..ops.open import open_local
    from ..ops.resolve import completions

    try:
        return completions(open_local(location_of(context), "completion"), incomplete)
    except (JaxCacheError, OSError):
        return []


def selector_of(context: typer.Context) -> Selector:
    given = context.params
    selector = Selector(
        given["module"],
        given["platform"],
        given["jaxlib"],
        None if given["older_than"] is None else parse_duration(given["older_than"]),
        None if given["larger_than"] is None else parse_size(given["larger_than"]),
    )
    selector.check()
    return selector


def selected(cache: EntryStore, selector: Selector, entries: list[Entry] | None = None) -> Selection:
    selection = select(cache, cache.scan() if entries is None else entries, selector)
    output.note(selection.note)
    return selection


def parse_limit(text: str | None) -> int | None:
    return None if text is None else parse_size(text, refuse_small_bare=True)


class Codec(str, enum.Enum):
    zstd = "zstd"
    zlib = "zlib"


_KEY_HELP = "A key, a file, a prefix of the hash, or a module's name."

Directory = Annotated[str | None, typer.Option("--dir", "-d", metavar="DIR", help="The cache: a directory or a URL.")]
Debug = Annotated[bool, typer.Option("--debug", help="Show a traceback with an error.")]
ForScripts = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
RunId = Annotated[str | None, typer.Option("--run", metavar="ID", help="An earlier run.")]
DryRun = Annotated[bool, typer.Option("--dry-run", "-n", help="Show the plan and change nothing.")]
Key = Annotated[str, typer.Argument(metavar="KEY", help=_KEY_HELP, autocompletion=complete_key)]
KeyOrFile = Annotated[
    str,
    typer.Argument(
        metavar="KEY|FILE",
        help="An entry, a serialized Exported or an AOT pickle.",
        autocompletion=complete_key,
    ),
]
Keys = Annotated[list[str], typer.Argument(metavar="KEY", help=_KEY_HELP, autocompletion=complete_key)]
OptionalKeys = Annotated[list[str] | None, typer.Argument(metavar="KEY", help=_KEY_HELP, autocompletion=complete_key)]
Module = Annotated[str | None, typer.Option(metavar="GLOB", help="Only modules that match.")]
Platform = Annotated[str | None, typer.Option(metavar="NAME", help="Only cpu, cuda, rocm, gpu or tpu.")]
Jaxlib = Annotated[str | None, typer.Option(metavar="VERSION", help="Only entries recorded with this jaxlib.")]
OlderThan = Annotated[
    str | None, typer.Option(metavar="DURATION", help="Only entries not used for this long, like 7d.")
]
LargerThan = Annotated[str | None, typer.Option(metavar="SIZE", help="Only entries larger than this, like 50M.")]
Python = Annotated[
    str | None,
    typer.Option(metavar="PATH", help="The program's interpreter. Default: `python` if it has JAX, else ours."),
]
ForCodec = Annotated[Codec | None, typer.Option("--codec", help="Rekey for this codec, not the interpreter's.")]
ForPath = Annotated[str | None, typer.Option("--for", metavar="PATH", help="Rekey for this path, not the directory's.")]
RemoteUrl = Annotated[str | None, typer.Option(metavar="URL", help="A shared store: s3://, gs:// or a folder.")]

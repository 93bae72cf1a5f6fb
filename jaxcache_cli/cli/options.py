"""The options that several commands share."""

from typing import Annotated

import typer

from ..errors import JaxCacheError
from ..ops.resolve import completions, open_cache, open_local
from ..ops.select import Selection, Selector, catalog_of, select
from ..settings import Location
from ..store.entries import EntryStore
from ..store.listing import Entry
from ..units import parse_duration, parse_size
from . import output, project

SELECTORS = Selector()
"""A command's parameter with this default stands for the options of `selector_of`, and gets what that returns."""


def selector_of(
    module: Annotated[str | None, typer.Option(metavar="GLOB", help="Only modules that match.")] = None,
    platform: Annotated[str | None, typer.Option(metavar="NAME", help="Only cpu, cuda, rocm, gpu or tpu.")] = None,
    jaxlib: Annotated[
        str | None, typer.Option(metavar="VERSION", help="Only entries recorded with this jaxlib.")
    ] = None,
    older_than: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Only entries not used for this long, like 7d.")
    ] = None,
    larger_than: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Only entries larger than this, like 50M.")
    ] = None,
    project: Annotated[
        str | None, typer.Option(metavar="PATH|NAME", help="Only entries that this project has used. `.` is this one.")
    ] = None,
    reclaimable: Annotated[
        bool, typer.Option("--reclaimable", help="Only entries that are very unlikely to hit again.")
    ] = False,
) -> Selector:
    age = None if older_than is None else parse_duration(older_than)
    size = None if larger_than is None else parse_size(larger_than)
    selector = Selector(module, platform, jaxlib, age, size, project, reclaimable or None)
    selector.check()
    return selector


def selected(cache: EntryStore, selector: Selector, entries: list[Entry] | None = None) -> Selection:
    """The selection from `entries`, or from the whole cache."""
    if entries is None:
        selection = select(cache, cache.scan(), selector)
    else:
        selection = select(cache, entries, selector, catalog_of(cache, None))
    output.note(selection.note)
    return selection


def given_directory(context: typer.Context) -> str | None:
    """The value of --dir, from after the command or else from before it."""
    given: str | None = context.params.get("directory")
    return given if given is not None or context.parent is None else context.parent.params.get("directory")


def location_of(context: typer.Context) -> Location:
    location = project.locate_cache(given_directory(context))
    if location.is_url and location.place == project.configuration().remote():
        project.adopt_variables()
    return location


def given_location(context: typer.Context) -> Location | None:
    return None if given_directory(context) is None else location_of(context)


def cache_of(context: typer.Context) -> EntryStore:
    return open_cache(location_of(context))


def _complete_key(context: typer.Context, incomplete: str) -> list[str]:
    try:
        return completions(open_local(location_of(context), "completion"), incomplete)
    except (JaxCacheError, OSError):
        return []


_KEY = typer.Argument(
    metavar="KEY", help="A key, a file, a prefix of the hash, or a module's name.", autocompletion=_complete_key
)
_KEY_OR_FILE = typer.Argument(
    metavar="KEY|FILE", help="An entry, a serialized Exported or an AOT pickle.", autocompletion=_complete_key
)

Directory = Annotated[str | None, typer.Option("--dir", "-d", metavar="DIR", help="The cache: a directory or a URL.")]
Debug = Annotated[bool, typer.Option("--debug", help="Show a traceback with an error.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
RunId = Annotated[str | None, typer.Option("--run", metavar="ID", help="An earlier run.")]
DryRun = Annotated[bool, typer.Option("--dry-run", "-n", help="Show the plan and change nothing.")]
Key = Annotated[str, _KEY]
Keys = Annotated[list[str], _KEY]
OptionalKeys = Annotated[list[str] | None, _KEY]
KeyOrFile = Annotated[str, _KEY_OR_FILE]
Python = Annotated[
    str | None,
    typer.Option(metavar="PATH", help="The program's interpreter. Default: `python` if it has JAX, else ours."),
]

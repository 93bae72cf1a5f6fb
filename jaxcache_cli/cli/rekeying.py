"""What the commands that carry entries to another place have in common."""

from collections.abc import Sequence

import typer

from ..keys.names import short_name
from ..keys.rekey import Destination
from ..ops.transfer.adopt import Skipped, describe_destination
from ..words import listing
from ..workers.interpreter import choose_destination
from . import options, output


def destination_of(context: typer.Context) -> tuple[Destination, str | None]:
    given = context.params
    codec = options.Codec(given["codec"]).value if given["codec"] else None
    destination, python = choose_destination(options.location_of(context), given["python"], codec, given["for_path"])
    output.note(f"Keys are for {describe_destination(destination)}" + (f", the codec of {python}." if python else "."))
    return destination, python


def show_problems(problems: Sequence[Skipped]) -> None:
    by_reason: dict[str, list[str]] = {}
    for problem in problems:
        by_reason.setdefault(problem.reason, []).append(short_name(problem.key))
    for reason, names in by_reason.items():
        output.line(f"{listing(names, ', ', 10)}: {reason}.", "yellow", hang=2)

"""What the commands that carry entries to another place have in common."""

from collections.abc import Sequence

import typer

from ..keys.names import short_name
from ..keys.rekey import Target
from ..ops.transfer.adopt import Skipped, describe_target
from ..words import listing
from ..workers.interpreter import choose_target
from . import options, output


def target_of(context: typer.Context) -> tuple[Target, str | None]:
    given = context.params
    codec = options.Codec(given["codec"]).value if given["codec"] else None
    target, python = choose_target(options.location_of(context), given["python"], codec, given["for_path"])
    output.note(f"Keys are for {describe_target(target)}" + (f", the codec of {python}." if python else "."))
    return target, python


def show_problems(problems: Sequence[Skipped]) -> None:
    by_reason: dict[str, list[str]] = {}
    for problem in problems:
        by_reason.setdefault(problem.reason, []).append(short_name(problem.key))
    for reason, names in by_reason.items():
        output.line(f"{listing(names, ', ', 10)}: {reason}.", "yellow", hang=2)

"""The commands, as a Typer app."""

import importlib
import os
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from .. import __version__
from ..errors import JaxCacheError
from . import options, output

TASKS = {
    "Run a program, and see why it compiles": ("run", "why", "profile", "explain", "diff", "doctor"),
    "Look into a cache": ("ls", "list", "stats", "inspect", "extract"),
    "Look after a cache": ("prune", "pin", "unpin", "verify"),
    "Warm a cache, and share it": ("warm", "fingerprint", "pack", "unpack", "relocate", "push", "pull"),
}
COMMANDS = tuple(name for names in TASKS.values() for name in names)
"""Each has a module of its name, with a function of its name."""
ALIASES = {"list": "ls"}
_GUESSES = {
    "clear": "`jaxcache prune --all` removes every entry that is not pinned.",
    "clean": "`jaxcache prune` removes entries, as with --older-than 30d, --max-size 5G or --all.",
    "rm": "`jaxcache prune KEY` removes an entry.",
    "du": "`jaxcache stats` shows the cache's sizes.",
}
"""What other tools call our commands. They are no aliases, since a guess must not delete anything."""


class _Commands(TyperGroup):
    """The types are Any because Typer's releases differ on where Click's classes are."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        """Typer's own has no groups without Rich, and cuts a long line short."""
        listed = {name: command.help for name, command in self.commands.items() if not command.hidden}
        longest = max(map(len, listed))
        for task, names in TASKS.items():
            if rows := [(name.ljust(longest), listed[name]) for name in names if name in listed]:
                with formatter.section(task):
                    formatter.write_dl(rows)

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if args[0] in _GUESSES and not ctx.resilient_parsing:
            raise JaxCacheError(f"there is no command `{args[0]}`. {_GUESSES[args[0]]}")
        return super().resolve_command(ctx, args)


def _show_version(is_wanted: bool) -> None:
    if is_wanted:
        output.line(f"jaxcache {__version__}")
        raise typer.Exit


def _root(
    directory: options.Directory = None,
    debug: options.Debug = False,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """See into, trust and warm JAX's persistent compilation cache."""


def build_app(only: str | None = None) -> typer.Typer:
    """Importing and building every command would double the time of a small `ls`."""
    app = typer.Typer(
        cls=_Commands,
        no_args_is_help=True,
        add_completion=only is None,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_root)
    for name in [only] if only else COMMANDS:
        own = ALIASES.get(name, name)
        function = getattr(importlib.import_module(f"{__package__}.{own}"), own)
        # What follows the program's name belongs to the program.
        settings = {"allow_interspersed_args": False} if name == "run" else None
        app.command(name, hidden=name in ALIASES, context_settings=settings)(function)
    return app


def _command_in(arguments: list[str]) -> str | None:
    words = iter(arguments)
    for word in words:
        if word in ("-d", "--dir"):
            next(words, None)
        elif word != "--debug" and not word.startswith("--dir="):
            return word if word in COMMANDS else None
    return None


def run_app(arguments: list[str]) -> None:
    build_app(None if "_JAXCACHE_COMPLETE" in os.environ else _command_in(arguments))(prog_name="jaxcache")

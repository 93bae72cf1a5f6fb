"""The list of commands, and the Typer app that is built from their functions."""

import importlib
import os
from collections.abc import Callable
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from .. import __version__
from ..errors import JaxCacheError
from . import options, output

TASKS = {
    "Turn it on once": ("setup.enable", "setup.disable", "setup.config"),
    "Run a program, and see why it compiles": (
        "run.run",
        "explain.why",
        "profile.profile",
        "explain.explain",
        "explain.diff",
        "maintenance.doctor",
    ),
    "Look into a cache": ("listing.ls", "stats.stats", "browse.browse", "inspect.inspect", "inspect.extract"),
    "Look after a cache": (
        "maintenance.prune",
        "maintenance.clean",
        "maintenance.pin",
        "maintenance.unpin",
        "maintenance.verify",
    ),
    "Warm a cache, and share it": (
        "warm.warm",
        "warm.fingerprint",
        "transfer.pack",
        "transfer.unpack",
        "transfer.relocate",
        "transfer.push",
        "transfer.pull",
    ),
}
"""Each command as the file here that has it and its function's name, under its heading in `--help`.

Only the file of the command that is given is imported. Where commands share a file, each imports its own work.
"""
COMMANDS = {name: module for paths in TASKS.values() for module, name in (path.split(".") for path in paths)}
ALIASES = {"list": "ls"}
_GUESSES = {
    "clear": "`jaxcache prune --all` removes every entry that is not pinned, and `jaxcache clean` all the rest too.",
    "rm": "`jaxcache prune KEY` removes an entry.",
    "du": "`jaxcache stats` shows the cache's sizes.",
}
"""What other tools call our commands. They are no aliases, since a guess must not delete anything."""


class _Commands(TyperGroup):
    """The group of all commands. The types are Any because Typer's releases differ on where Click's classes are."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        """List the commands by task. Typer's own has no groups without Rich, and cuts a long line short."""
        longest = max(map(len, COMMANDS))
        for task, paths in TASKS.items():
            names = (path.partition(".")[2] for path in paths)
            if rows := [(name.ljust(longest), self.commands[name].help) for name in names if name in self.commands]:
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


def _parameters(function: Callable[..., Any]) -> list[Parameter]:
    return list(signature(function, eval_str=True).parameters.values())


def _declared(function: Any, parameters: list[Parameter], description: str | None) -> Any:
    """The function, as one that Typer takes to have these parameters and this help."""
    function.__signature__, function.__doc__ = Signature(parameters), description
    return function


def _with_shared_options(command: Callable[..., None]) -> Any:
    """The command with --dir and --debug added, and with the selectors in the place of `options.SELECTORS`."""
    own, selectors = _parameters(command), _parameters(options.selector_of)

    def call(directory: options.Directory = None, debug: options.Debug = False, **given: Any) -> None:
        for name in (each.name for each in own if each.default is options.SELECTORS):
            given[name] = options.selector_of(**{each.name: given.pop(each.name) for each in selectors})
        command(**given)

    expanded = [part for each in own for part in (selectors if each.default is options.SELECTORS else [each])]
    return _declared(call, [*expanded, *_parameters(call)[:-1]], command.__doc__)


def _run_command() -> Any:
    """`run` as a function like the other commands', with a parameter for each option in `RunOptions`."""
    from . import run

    def call(
        context: typer.Context,
        command: Annotated[list[str], typer.Argument(metavar="CMD", help="The program and its arguments, after --.")],
        **given: Any,
    ) -> None:
        shared = options.given_directory(context), context.params["debug"]
        chosen: Any = {name: tuple(v) if isinstance(v, list) else v for name, v in given.items() if v is not None}
        raise typer.Exit(run.run(run.RunOptions(command, *shared, **chosen)))

    def parameter(name: str, kind: Any, option: run.Help) -> Parameter:
        declared = typer.Option(run.flag_of(name), help=option.text, metavar=option.metavar, min=option.minimum)
        hint = Annotated[list[str] | None if kind == tuple[str, ...] else kind, declared]  # type: ignore[valid-type]
        return Parameter(
            name, Parameter.POSITIONAL_OR_KEYWORD, default=False if kind is bool else None, annotation=hint
        )

    own = [parameter(name, *described) for name, described in run.OWN_OPTIONS.items()]
    return _declared(call, [*_parameters(call)[:-1], *own], run.run.__doc__)


def build_app(only: str | None = None) -> typer.Typer:
    """The app with every command, or `only` one. Building them all would slow a small `ls`."""
    app = typer.Typer(
        cls=_Commands,
        no_args_is_help=True,
        add_completion=only is None,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_root)
    for name in [only] if only else [*COMMANDS, *ALIASES]:
        own = ALIASES.get(name, name)
        module = importlib.import_module(f"{__package__}.{COMMANDS[own]}")
        function = _with_shared_options(_run_command() if own == "run" else getattr(module, own))
        # What follows the program's name belongs to the program.
        settings = {"allow_interspersed_args": False} if own == "run" else None
        app.command(name, hidden=name in ALIASES, context_settings=settings)(function)
    return app


def _command_in(arguments: list[str]) -> str | None:
    words = iter(arguments)
    for word in words:
        if word in ("-d", "--dir"):
            next(words, None)
        elif word != "--debug" and not word.startswith("--dir="):
            return word if word in COMMANDS or word in ALIASES else None
    return None


def run_app(arguments: list[str]) -> None:
    build_app(None if "_JAXCACHE_COMPLETE" in os.environ else _command_in(arguments))(prog_name="jaxcache")

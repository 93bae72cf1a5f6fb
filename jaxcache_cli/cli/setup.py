"""`enable`, `disable` and `config`, which set jaxcache up once."""

from __future__ import annotations

import json
import os
from typing import Annotated

import typer

from ..ops.config import ShownSetting, list_settings
from ..ops.enable_disable import Switched, find_environment
from ..projects import find_project
from ..settings import JAX_MAX_SIZE_VARIABLE
from ..units import format_size
from . import options, output, project

EnvironmentsPython = Annotated[
    str | None, typer.Option(metavar="PATH", help="The environment's interpreter. Default: `python`.")
]


def enable(python: EnvironmentsPython = None, as_json: options.Json = False) -> None:
    """Turn the hooks on for every process of an environment, and trust this project's settings there."""
    path = project.configuration().file.get("path")
    folders = [find_project(os.curdir).path, *([os.path.dirname(path)] if path else [])]
    result = find_environment(python).enable(folders)
    settings = f", with the settings in {path}" if path else ""
    _show(result, as_json, f"Enabled for {result.python}{settings}.")


def disable(python: EnvironmentsPython = None, as_json: options.Json = False) -> None:
    """Undo `enable`. The cache stays."""
    result = find_environment(python).disable()
    _show(result, as_json, f"Disabled for {result.python}." if result.changed else f"{result.python} was not enabled.")


def _show(result: Switched, as_json: bool, summary: str) -> None:
    if as_json:
        output.emit(result)
    else:
        output.line(summary)
    for note in result.notes:
        output.note(note)


def config(context: typer.Context, as_json: options.Json = False) -> None:
    """Show each setting's value, and where it comes from."""
    chosen, location = project.configuration(), options.location_of(context)
    settings, path = list_settings(chosen, location), chosen.file.get("path")
    if as_json:
        output.emit(file=path, settings=settings)
        return

    def value_of(setting: ShownSetting) -> str:
        if setting.name == "max_size" and setting.value is not None:
            is_whole = setting.origin == JAX_MAX_SIZE_VARIABLE or chosen.is_own_directory(location.place)
            return format_size(setting.value) + ("" if is_whole else " of this project's entries")
        if setting.name == "direct" or setting.value is None:
            return ", ".join(setting.value or ["none"])
        return setting.value if isinstance(setting.value, str) else json.dumps(setting.value)

    output.line(f"From {path}:" if path else "No file's settings apply here.")
    rows = [(each.name, os.path.basename(each.origin), value_of(each)) for each in settings]
    output.table(rows, "lll", header=("SETTING", "FROM", "VALUE"))

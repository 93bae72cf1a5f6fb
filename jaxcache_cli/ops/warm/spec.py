"""Reads a warm spec, and finds the mistakes that need no JAX to find."""

from __future__ import annotations

import itertools
import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypedDict

import msgspec
from msgspec import Meta

from ...errors import JaxCacheError
from ...runs.commands import program_name
from ...settings_file import (
    OWN_FILE,
    SettingsFile,
    check_encodable,
    check_settings,
    distrust,
    folders_upward,
    read_toml,
    unknown_key,
)
from ...workers.protocol import Compilable, ExportedItem, FunctionItem, MatrixCase

MAX_CASES = 10_000

_REFERENCE = re.compile(r"[^\W\d][\w-]*(\.[\w-]+)*:[^\W\d]\w*(\.\w+)*")
_PLACEHOLDER = re.compile(r"\{\s*(\w+)\s*\}")

_Table = dict[str, Any]
_Text = Annotated[str, Meta(pattern=r"\A[^\x00]*\Z")]
_Rule = tuple[Any, str]
"""A value's type, and what to say of a value that is not of it."""

_STRING: _Rule = str, "must be a string, not {!r}."
_TABLE: _Rule = _Table, "must be a table, not {!r}."
_NUMBERS: _Rule = int | list[int], "must be an array of numbers."
_NAMES: _Rule = str | list[str], "must be an array of names."
_CHOICES: _Rule = Annotated[list[Any], Meta(min_length=1)], "must be an array of at least one value."
_COMMAND: _Rule = (
    Annotated[list[_Text], Meta(min_length=1)],
    'must be an array of strings, like ["python", "train.py"].',
)
_CALL = {"inputs": _STRING, "args": (list[Any], "must be an array, not {!r}."), "kwargs": _TABLE, "matrix": _TABLE}
_JIT = {"donate_argnums": _NUMBERS, "donate_argnames": _NAMES, "static_argnums": _NUMBERS, "static_argnames": _NAMES}
_ITEMS: dict[str, dict[str, _Rule]] = {
    "function": {"target": _STRING, **_CALL, **_JIT},
    "exported": {"path": _STRING, **_CALL},
    "command": {"run": _COMMAND},
}
"""The keys of each kind of item. The first is required."""
_LISTS: dict[str, _Rule] = {kind: (list[_Table], f"write each as [[{kind}]], with two brackets.") for kind in _ITEMS}


class CommandItem(TypedDict):
    kind: Literal["command"]
    run: list[str]


class SpecItem(NamedTuple):
    label: str
    """Like "function 2 (model:serve)"."""
    definition: Compilable | CommandItem
    cases: list[MatrixCase]


@dataclass(frozen=True)
class Spec:
    path: str
    folder: str
    settings: SettingsFile
    items: list[SpecItem]


def find_spec() -> str:
    """The nearest jaxcache.toml at or above the working directory."""
    if os.path.lexists(OWN_FILE):
        return OWN_FILE
    path = next(filter(os.path.isfile, (os.path.join(folder, OWN_FILE) for folder in folders_upward())), OWN_FILE)
    if path != OWN_FILE and (problem := distrust(path)):
        raise JaxCacheError(problem)
    return path


def read_spec(path: str) -> Spec:
    if not os.path.exists(path):
        raise JaxCacheError(f"there is no spec at {path}. Write one, or give its path.")
    document, folder = read_toml(path), os.path.dirname(os.path.abspath(path))
    settings, mistakes, _ = check_settings(path, document, _ITEMS)
    if mistakes:
        raise JaxCacheError(" ".join(mistakes))
    try:
        _check_table(lists := {kind: document.get(kind, []) for kind in _ITEMS}, _LISTS)
        items = [_item(kind, number, each, folder) for kind in lists for number, each in enumerate(lists[kind], 1)]
    except JaxCacheError as error:
        raise JaxCacheError(f"{path}: {error}") from None
    return Spec(path, folder, settings, items)


def _check_value(field: str, value: object, rule: _Rule) -> None:
    try:
        msgspec.convert(value, rule[0])
    except msgspec.ValidationError:
        raise JaxCacheError(f"{field}: {rule[1].format(value)}") from None


def _check_table(table: _Table, rules: dict[str, _Rule]) -> None:
    for name, value in table.items():
        if name not in rules:
            raise unknown_key(name, rules)
        _check_value(name, value, rules[name])


def _item(kind: str, number: int, table: _Table, folder: str) -> SpecItem:
    name = table.get("target") or table.get("path") or table.get("run")
    name = program_name(list(map(str, name))) if name and isinstance(name, list) else name
    label = f"{kind} {number}" + (f" ({name})" if name else "")
    try:
        _check_table(table, _ITEMS[kind])
        if (required := next(iter(_ITEMS[kind]))) not in table:
            raise JaxCacheError(f"{required}: missing.")
        return SpecItem(label, _definition(kind, table, folder), _cases(table))
    except JaxCacheError as error:
        raise JaxCacheError(f"{label}, {error}") from None


def _definition(kind: str, table: _Table, folder: str) -> Compilable | CommandItem:
    if kind == "command":
        check_encodable("run", " ".join(table["run"]))
        return CommandItem(kind="command", run=table["run"])
    if "inputs" in table and (clash := table.keys() & {"args", "kwargs", "matrix"}):
        raise JaxCacheError(f"{min(clash)}: cannot be given together with inputs.")
    inputs = _reference(table, "inputs") if "inputs" in table else None
    if kind == "exported":
        return ExportedItem(kind="exported", path=_exported_path(table["path"], folder), inputs=inputs)
    jit = {name: table[name] if isinstance(table[name], list) else [table[name]] for name in _JIT if name in table}
    return FunctionItem(kind="function", target=_reference(table, "target"), inputs=inputs, jit=jit)


def _reference(table: _Table, name: str) -> str:
    value: str = table[name].strip()
    if not _REFERENCE.fullmatch(value) or ".py:" in value:
        raise JaxCacheError(f'{name}: {value!r} is not like "module:function".')
    return value


def _exported_path(given: str, folder: str) -> str:
    from ...formats.exported import find_module

    path = os.path.join(folder, os.path.expanduser(given))
    try:
        is_exported = find_module(memoryview(Path(path).read_bytes())) is not None
    except (OSError, ValueError) as error:
        raise JaxCacheError(f"path: cannot read {path}: {getattr(error, 'strerror', error)}.") from None
    if not is_exported:
        raise JaxCacheError(f"path: {path} is not a serialized jax.export.Exported.")
    return path


def _cases(table: _Table) -> list[MatrixCase]:
    """The item's arguments, for each combination of its matrix."""
    matrix = table.get("matrix", {})
    for name, values in matrix.items():
        _check_value(f"matrix.{name}", values, _CHOICES)
    if math.prod(map(len, matrix.values())) > MAX_CASES:
        raise JaxCacheError(f"matrix: more than {MAX_CASES:,} combinations. Split the item.")
    cases, used = [], set[str]()
    for values in itertools.product(*matrix.values()):
        choice = dict(zip(matrix, values, strict=True))
        args = _filled(table.get("args", []), choice, used, "args")
        kwargs = _filled(table.get("kwargs", {}), choice, used, "kwargs")
        label = ", ".join(f"{name}={value}" for name, value in choice.items())
        cases.append(MatrixCase(args=args, kwargs=kwargs, label=label))
    if unused := [name for name in matrix if name not in used]:
        others = f", though {{{min(used - matrix.keys())}}} is" if used - matrix.keys() else ""
        raise JaxCacheError(f"matrix.{unused[0]}: {{{unused[0]}}} is in no argument{others}.")
    return cases


def _filled(value: Any, choice: _Table, used: set[str], field: str) -> Any:
    """The value with the matrix's choices in its placeholders, whose names are added to `used`."""
    if isinstance(value, dict):
        return {name: _filled(item, choice, used, f"{field}.{name}") for name, item in value.items()}
    if isinstance(value, list):
        return [_filled(item, choice, used, f"{field}[{index}]") for index, item in enumerate(value)]
    if isinstance(value, (int, float)):
        return value
    if not isinstance(value, str):
        raise JaxCacheError(f"{field}: a date or a time cannot be an argument. Use `inputs` for that.")
    used.update(_PLACEHOLDER.findall(value))
    if (whole := _PLACEHOLDER.fullmatch(value)) and whole[1] in choice:
        return _filled(choice[whole[1]], {}, set(), field)
    return _PLACEHOLDER.sub(lambda found: str(choice.get(found[1], found[0])), value)

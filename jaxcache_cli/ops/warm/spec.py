"""Reads a warm spec, and finds the mistakes that need no JAX to find."""

from __future__ import annotations

import codecs
import difflib
import itertools
import math
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

import tomllib

from ...errors import JaxCacheError, from_os_error
from ...runs.program_name import program_name
from ...settings import DIRECTORY_VARIABLE
from ...workers.protocol import Case, Compilable, Exported, Function, Settings

DEFAULT_PATH = "jaxcache.toml"
MAX_CASES = 10_000

_JIT_OPTIONS = {"donate_argnums": int, "donate_argnames": str, "static_argnums": int, "static_argnames": str}
_FIELDS = {
    "function": ("target", "inputs", "args", "kwargs", "matrix", *_JIT_OPTIONS),
    "exported": ("path", "inputs", "args", "kwargs", "matrix"),
    "command": ("run",),
}
_REFERENCE = re.compile(r"[^\W\d][\w-]*(\.[\w-]+)*:[^\W\d]\w*(\.\w+)*")
_PLACEHOLDER = re.compile(r"\{\s*(\w+)\s*\}")
_PASTED = {"\xa0": "a no-break space", "\u201c": "curly quotes", "```": "a Markdown fence"}
_SCALARS = (str, int, float, bool)
_TYPE_NAMES: dict[type, str] = {dict: "a table", list: "an array", str: "a string"}


_Table = dict[str, Any]
"""As TOML gives it, before it is checked."""


class Program(TypedDict):
    kind: Literal["command"]
    run: list[str]


@dataclass(frozen=True)
class Item:
    label: str
    """Like "function 2 (model:serve)"."""
    definition: Compilable | Program
    cases: list[Case]


@dataclass(frozen=True)
class Spec:
    path: str
    folder: str
    environment: dict[str, str]
    config: Settings
    items: list[Item]


def _parse(path: str) -> _Table:
    try:
        with open(path, "rb") as file:
            data = file.read()
    except FileNotFoundError:
        raise JaxCacheError(f"there is no spec at {path}. Write one, or give its path.") from None
    except OSError as error:
        raise from_os_error(error, f"read {path}") from None
    try:
        # Windows editors add a BOM, and PowerShell redirects in UTF-16.
        is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = re.sub(r"\r\n?", "\n", data.decode("utf-16" if is_wide else "utf-8-sig"))
        return tomllib.loads(text)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise JaxCacheError(f"{path} is not UTF-8 at line {line}. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        hint = next(
            (f" It holds {what}, as pasted text often does." for mark, what in _PASTED.items() if mark in text), ""
        )
        raise JaxCacheError(f"{path} is not valid TOML: {error}.{hint}") from None


def _check_keys(table: _Table, known: Iterable[str]) -> None:
    for name in table:
        if name not in known:
            near = difflib.get_close_matches(name.lower(), list(known), 1)
            raise JaxCacheError(
                f"{name}: unknown key. " + (f"Did you mean {near[0]}?" if near else f"Use {', '.join(known)}.")
            )


def _field(table: _Table, name: str, kind: type, *, required: bool = False) -> Any:
    if name not in table and required:
        raise JaxCacheError(f"{name}: missing.")
    value = table.get(name, kind())
    if not isinstance(value, kind):
        raise JaxCacheError(f"{name}: must be {_TYPE_NAMES[kind]}, not {value!r}.")
    return value


def _filled(value: Any, choice: _Table, used: set[str], field: str) -> Any:
    if isinstance(value, dict):
        return {name: _filled(item, choice, used, f"{field}.{name}") for name, item in value.items()}
    if isinstance(value, list):
        return [_filled(item, choice, used, f"{field}[{index}]") for index, item in enumerate(value)]
    if not isinstance(value, _SCALARS):
        raise JaxCacheError(f"{field}: a date or a time cannot be an argument. Use `inputs` for that.")
    if not isinstance(value, str):
        return value
    used.update(_PLACEHOLDER.findall(value))
    if (whole := _PLACEHOLDER.fullmatch(value)) and whole[1] in choice:
        return _filled(choice[whole[1]], {}, set(), field)
    return _PLACEHOLDER.sub(lambda found: str(choice.get(found[1], found[0])), value)


def _cases(table: _Table) -> list[Case]:
    args, kwargs, matrix = _field(table, "args", list), _field(table, "kwargs", dict), _field(table, "matrix", dict)
    for name, values in matrix.items():
        if not isinstance(values, list) or not values:
            raise JaxCacheError(f"matrix.{name}: must be an array of at least one value.")
    if math.prod(map(len, matrix.values())) > MAX_CASES:
        raise JaxCacheError(f"matrix: more than {MAX_CASES:,} combinations. Split the item.")
    cases, used = [], set[str]()
    for values in itertools.product(*matrix.values()):
        choice = dict(zip(matrix, values, strict=True))
        label = ", ".join(f"{name}={value}" for name, value in choice.items())
        cases.append(
            Case(args=_filled(args, choice, used, "args"), kwargs=_filled(kwargs, choice, used, "kwargs"), label=label)
        )
    if unused := [name for name in matrix if name not in used]:
        others = f", though {{{min(used - matrix.keys())}}} is" if used - matrix.keys() else ""
        raise JaxCacheError(f"matrix.{unused[0]}: {{{unused[0]}}} is in no argument{others}.")
    return cases


def _reference(table: _Table, name: str, *, required: bool) -> str | None:
    value: str = _field(table, name, str, required=required).strip()
    if name in table and (not _REFERENCE.fullmatch(value) or ".py:" in value):
        raise JaxCacheError(f'{name}: {value!r} is not like "module:function".')
    return value or None


def _function(table: _Table) -> Function:
    options = {}
    for name in (name for name in _JIT_OPTIONS if name in table):
        options[name] = table[name] if isinstance(table[name], list) else [table[name]]
        if any(type(item) is not _JIT_OPTIONS[name] for item in options[name]):
            raise JaxCacheError(f"{name}: must be an array of {'numbers' if name.endswith('nums') else 'names'}.")
    return Function(
        kind="function", target=_reference(table, "target", required=True) or "", inputs=_inputs(table), jit=options
    )


def _inputs(table: _Table) -> str | None:
    if "inputs" in table and (clash := table.keys() & {"args", "kwargs", "matrix"}):
        raise JaxCacheError(f"{min(clash)}: cannot be given together with inputs.")
    return _reference(table, "inputs", required=False)


def _exported(table: _Table, folder: str) -> Exported:
    from ...formats.exported import find_module

    path = os.path.join(folder, os.path.expanduser(_field(table, "path", str, required=True)))
    try:
        with open(path, "rb") as file:
            is_exported = find_module(memoryview(file.read())) is not None
    except (OSError, ValueError) as error:
        raise JaxCacheError(f"path: cannot read {path}: {getattr(error, 'strerror', error)}.") from None
    if not is_exported:
        raise JaxCacheError(f"path: {path} is not a serialized jax.export.Exported.")
    return Exported(kind="exported", path=path, inputs=_inputs(table))


def _check_encodable(text: str, field: str) -> None:
    """For what goes into a child's environment or arguments."""
    try:
        os.fsencode(text)
    except UnicodeEncodeError as error:
        raise JaxCacheError(
            f"{field}: this locale is {error.encoding}, and cannot pass U+{ord(text[error.start]):04X} to a program. "
            "Set LC_ALL=C.UTF-8."
        ) from None


def _command(table: _Table) -> Program:
    run = table.get("run")
    if not isinstance(run, list) or not run or not all(isinstance(word, str) and "\0" not in word for word in run):
        raise JaxCacheError('run: must be an array of strings, like ["python", "train.py"].')
    _check_encodable(" ".join(run), "run")
    return Program(kind="command", run=run)


def _item(kind: str, number: int, table: _Table, folder: str) -> Item:
    name = table.get("target") or table.get("path") or table.get("run")
    name = program_name(list(map(str, name))) if name and isinstance(name, list) else name
    label = f"{kind} {number}" + (f" ({name})" if name else "")
    try:
        _check_keys(table, _FIELDS[kind])
        if kind == "exported":
            return Item(label, _exported(table, folder), _cases(table))
        return Item(label, _function(table) if kind == "function" else _command(table), _cases(table))
    except JaxCacheError as error:
        raise JaxCacheError(f"{label}, {error}") from None


def as_variable(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _spec(path: str, document: _Table) -> Spec:
    _check_keys(document, ("env", "config", *_FIELDS))
    folder = os.path.dirname(os.path.abspath(path))
    for section in ("env", "config"):
        for name, value in _field(document, section, dict).items():
            if not isinstance(value, _SCALARS) or not re.fullmatch(r"\w+", name) or "\0" in str(value):
                raise JaxCacheError(f"[{section}], {name}: must be a plain name with a string, a number or a boolean.")
            if section == "env" or "command" in document or name.upper() == DIRECTORY_VARIABLE:
                _check_encodable(f"{name}={value}", f"[{section}], {name}")
    items = []
    for kind in _FIELDS:
        tables = document.get(kind, [])
        if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
            raise JaxCacheError(f"{kind}: write each as [[{kind}]], with two brackets.")
        items += [_item(kind, number, table, folder) for number, table in enumerate(tables, 1)]
    environment = {name: as_variable(value) for name, value in document.get("env", {}).items()}
    return Spec(path, folder, environment, document.get("config", {}), items)


def read_spec(path: str) -> Spec:
    document = _parse(path)
    try:
        return _spec(path, document)
    except JaxCacheError as error:
        raise JaxCacheError(f"{path}: {error}") from None

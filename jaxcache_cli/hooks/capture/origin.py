"""Where a function came from, in enough detail for the explainer to tell it from its namesakes."""

from __future__ import annotations

import functools
import linecache
import os
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import NamedTuple

from ...debug import log_swallowed, swallowing
from ...encoding import short_digest
from ...keys.fields import Definition, LibraryCall, LibraryEntry, Origin
from ..jax.jax_patterns import CELL, MAPPING_FILES, RELAYS, installed_path, jax_folder
from .introspection import (
    attribute,
    bytecode_digest,
    file_version,
    is_elsewhere,
    is_from_a_program,
    is_users_file,
    layers,
    owner_of_file,
    package_of,
)

_HEADER = re.compile(r"\s*(?:async\s+)?(?:def|class)\s+(\w+)")
_LISTED_SIBLINGS = 256


class _SourceFile(NamedTuple):
    lines: tuple[str, ...]
    digest: str


class _Defined(NamedTuple):
    line: int
    scope: str
    body: str
    end: int
    """Its last line."""


@functools.lru_cache(maxsize=256)
def _read(file: str, version: object) -> _SourceFile | None:
    if version is None:
        # Python 3.13 keeps the text of `-c` under a name that `exec` uses too.
        text = "" if file == "<string>" else "".join(linecache.getlines(file))
    else:
        try:
            with open(file, encoding="utf-8", errors="replace") as opened:
                text = opened.read()
        except OSError as error:
            log_swallowed(error)
            return None
    return _SourceFile(tuple(text.split("\n")), short_digest(text)) if text else None


def source_digest(file: str) -> str | None:
    source = _read(file, file_version(file))
    return source.digest if source else None


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _body(lines: tuple[str, ...], start: int) -> tuple[str, int]:
    """A digest of the definition that starts at this index, and its last line."""
    end = start + 1
    while end < len(lines) and (
        _indent(lines[end]) > _indent(lines[start]) or lines[end].strip()[:1] in ("", "#", ")")
    ):
        end += 1
    code = (line.strip() for line in lines[start:end])
    return short_digest("\n".join(line for line in code if line and not line.startswith("#"))), end


@functools.lru_cache(maxsize=256)
def _index(file: str, version: object) -> dict[str, list[_Defined]]:
    """A file's definitions by name. It goes by indentation: parsing costs more than compiling a small function."""
    lines = source.lines if (source := _read(file, version)) else ()
    found: dict[str, list[_Defined]] = {}
    enclosing: list[tuple[int, str]] = []
    for index, line in enumerate(lines):
        if (text := line.strip())[:1] in ("", "#", ")"):
            continue
        while enclosing and enclosing[-1][0] >= _indent(line):
            enclosing.pop()
        if "lambda" in text:
            scope = ".".join(name for _, name in enclosing)
            found.setdefault("<lambda>", []).append(_Defined(index + 1, scope, short_digest(text), index + 1))
        if text.startswith(("def", "class", "async")) and (header := _HEADER.match(line)):
            scope = ".".join(name for _, name in enclosing)
            found.setdefault(header[1], []).append(_Defined(index + 1, scope, *_body(lines, index)))
            enclosing.append((_indent(line), header[1]))
    return found


def body_digests(file: str, names: set[str]) -> dict[str, str]:
    """Digests of the file's functions that have those names. Namesakes share one."""
    index = _index(file, file_version(file))
    return {name: short_digest(" ".join(each.body for each in index[name])) for name in sorted(names & index.keys())}


@functools.lru_cache(maxsize=256)
def _by_line(file: str, version: object) -> dict[int, tuple[str, str]]:
    """For each line, the innermost definition around it: a name that no namesake has, and its digest."""
    named, seen = [], Counter[str]()
    for name, namesakes in _index(file, version).items():
        for each in namesakes:
            seen[full := f"{each.scope}.{name}"] += 1
            named.append((each.line, -each.end, f"{full} {seen[full]}", each.body))
    return {line: (name, body) for first, last, name, body in sorted(named) for line in range(first, 1 - last)}


def callee_digests(home: str, lines: Iterable[tuple[str, int]], frame: FrameType | None) -> dict[str, str]:
    """Digests of the definitions around these lines, less those that led to the call. Paths start at `home`."""
    callers = ((each.f_code.co_filename, each.f_lineno or 0) for each in users_frames(frame))
    definitions = functools.cache(lambda file: _by_line(file, file_version(file)))
    inside, outside = (
        {(file, *found) for file, line in places if os.path.isabs(file) and (found := definitions(file).get(line))}
        for places in (lines, callers)
    )
    relative = functools.cache(lambda file: os.path.relpath(os.path.realpath(file), os.path.dirname(home)))
    return {short_digest(f"{relative(file)} {name}"): body for file, name, body in sorted(inside - outside)}


def _code_digest(function: object, line: int) -> str | None:
    codes = (attribute(layer, "__code__") for layer in layers(function))
    found = (code for code in codes if isinstance(code, CodeType) and code.co_firstlineno == line)
    return next(map(bytecode_digest, found), None)


def split_source(described: str | None, fallback_name: str) -> tuple[str, str, int]:
    """JAX's "step at model.py:12" as name, file and line. The file is empty where JAX does not know it."""
    match = re.fullmatch(r"(.*?) at (.*):(\d+)", described or "")
    name, file, line = (match[1], match[2], int(match[3])) if match else (fallback_name, "", 0)
    return name if name.isidentifier() or not is_elsewhere(file) else fallback_name, file, line


def _way_from_user(frame: FrameType | None) -> tuple[FrameType | None, list[FrameType]]:
    """The innermost frame of the user's code, and the frames inside it: one call may compile much."""
    way = []
    while frame and not is_users_file(frame.f_code.co_filename):
        way.append(frame)
        frame = frame.f_back
    return frame, way


def users_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """The frames of the user's code, the innermost first."""
    while frame := _way_from_user(frame)[0]:
        yield frame
        frame = frame.f_back


def cell_of(file: str | None) -> str | None:
    """What IPython calls the cell that it keeps in this file, such as "In[4]"."""
    if file and CELL.search(file) and (ipython := sys.modules.get("IPython")):
        with swallowing(AttributeError, TypeError):
            return str(ipython.get_ipython().compile.format_code_name(file)[1])
    return None


def _outside_jax(way: list[FrameType]) -> list[FrameType]:
    return [frame for frame in way if owner_of_file(frame.f_code.co_filename) not in ("jax", "jaxcache")]


def calling_frame(frame: FrameType | None) -> FrameType | None:
    """The user's innermost frame, or else any outside JAX, since an installed program looks like a library."""
    user, way = _way_from_user(frame)
    return user or next(iter(_outside_jax(way)), None)


def starting_frame(frame: FrameType | None) -> FrameType | None:
    """The calling frame or, where JAX or a library on it called the program back, the call that led to that."""
    chosen, is_called_back = calling_frame(frame), False
    frame = chosen
    while frame := frame and frame.f_back:
        if not is_users_file(file := frame.f_code.co_filename):
            is_called_back |= "jax" in frame.f_globals or owner_of_file(file) == "jax"
        elif is_called_back:
            chosen, is_called_back = frame, False
    return chosen


def entry_frame(caller: FrameType | None, frame: FrameType | None, *, is_operation: bool = False) -> FrameType | None:
    """The frame of the library's function that `caller` has called, if the way to `frame` leads through one.

    A library's `jit` or `vmap` is as JAX's own, but for an operation, where it says which `jit` would help.
    """
    way: list[FrameType] = []
    while frame and frame is not caller:
        file = frame.f_code.co_filename
        if is_users_file(file):
            way.clear()
        elif owner_of_file(file) == "library" and (is_operation or not RELAYS.search(file)):
            way.append(frame)
        frame = frame.f_back
    if not (frame and way):
        return None
    # Decorators come first, and the user's code does not mention those.
    return next((each for each in reversed(way) if _name_as_called(each, frame)), way[-1])


def _name_as_called(entered: FrameType, caller: FrameType) -> str | None:
    """Its name, with its class's, as far as the caller's code mentions them."""
    code, mentioned = entered.f_code, caller.f_code.co_names
    return (
        ".".join(part for part in getattr(code, "co_qualname", code.co_name).split(".")[-2:] if part in mentioned)
        or None
    )


def describe_entry_frame(entered: FrameType | None, caller: FrameType | None) -> LibraryEntry | None:
    package = package_of(entered.f_code.co_filename) if entered else None
    return (package[1], _name_as_called(entered, caller)) if entered and caller and package else None


def _call_digest(caller: FrameType) -> str:
    """A digest of the calling line's text and the call's place in it, which survives edits elsewhere in the file."""
    file, number = caller.f_code.co_filename, caller.f_lineno or 0
    source = _read(file, file_version(file))
    line = source.lines[number - 1] if source and 0 < number <= len(source.lines) else str(number)
    begins = next((start for start, _, line_number in caller.f_code.co_lines() if line_number == number), 0)
    name = "" if CELL.search(file) else os.path.basename(file)
    return short_digest(f"{name} {caller.f_lasti - begins} {line.strip()}")


def _library_origin(name: str, file: str, line: int, frame: FrameType | None) -> LibraryCall:
    inside = "jax/" + file.removeprefix(jax_folder()) if file.startswith(jax_folder()) else file
    inside = re.sub(r".*(?:site|dist)-packages/|.*/lib/python3[^/]*/", "", inside)
    inside = "(generated)" if is_from_a_program(file) else inside  # Its own name may be new each time.
    package = inside.partition("/")[0] or "jax"
    caller, way = calling_frame(frame), _way_from_user(frame)[1]
    steps = " ".join(f"{frame.f_code.co_name} {frame.f_lasti}" for frame in way)
    is_relayed = any(installed_path(frame.f_code.co_filename) for frame in _outside_jax(way))
    # `tree.map` may run it directly, or through a function of the user's.
    mapping = way + _way_from_user(caller.f_back if caller else None)[1]
    is_mapped = any(frame.f_code.co_filename.endswith(MAPPING_FILES) for frame in mapping)
    return {
        "kind": "library",
        "name": name,
        "file": inside,
        "line": line,
        "package": package,
        "caller": (caller.f_code.co_filename, caller.f_lineno) if caller else None,
        "cell": cell_of(caller.f_code.co_filename) if caller else None,
        "call_digest": short_digest(_call_digest(caller) + steps) if caller else None,
        "entry": describe_entry_frame(entry_frame(caller, frame), caller),
        "one_of_many": package == "jax" and (is_relayed or is_mapped),
    }


def describe_function(
    described: str | None, fallback_name: str, function: object, frame: FrameType | None
) -> tuple[Origin, list[str]]:
    """Return the function's origin, and digests of all the definitions of its name in its file."""
    name, file, line = split_source(described, fallback_name)
    if is_elsewhere(file):
        return _library_origin(name, file, line, frame), []
    version = file_version(file)
    source = _read(file, version)
    index = _index(file, version)
    # A decorated function starts at its first decorator, and a wrapper may have given it another name.
    following = (item for items in index.values() for item in items if item.line >= line)
    namesakes = index.get(name, [])
    own = min((item for item in namesakes if item.line >= line), default=None) or min(following, default=None)
    text = source.lines[line - 1] if source and line <= len(source.lines) else ""
    lead = text.partition("lambda")[0].strip()
    in_scope = [item for item in namesakes if own and item.scope == own.scope]
    is_cell = CELL.search(file) is not None
    origin: Definition = {
        "kind": "cell" if is_cell else "file" if own else "no-source",
        "name": name,
        "file": os.path.realpath(file) if version else file,
        "line": line,
        "caller": None,
        "cell": cell_of(file),
        "call_digest": _call_digest(caller) if (caller := calling_frame(frame)) else None,
        "project": short_digest(os.getcwd() + os.environ.get("JPY_SESSION_NAME", "")) if is_cell or not own else None,
        "file_digest": source.digest if source else None,
        "scope": own.scope if own else None,
        "body": own.body if own else None,
        "position": [in_scope.index(own), len(in_scope)] if own and own in in_scope else None,
        "lead": short_digest(lead) if "=" in lead and name == "<lambda>" else None,
        "code": _code_digest(function, line) if not own or text.count("lambda") > 1 else None,
        "python": f"{sys.version_info[0]}.{sys.version_info[1]}",
    }
    return origin, [item.body for item in namesakes[:_LISTED_SIBLINGS]]

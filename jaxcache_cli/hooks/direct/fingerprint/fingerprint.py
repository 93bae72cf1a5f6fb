"""The fingerprint of one call, over what a manifest names."""

from __future__ import annotations

import builtins
import functools
import os
import pathlib
import sys
import zlib
from types import CodeType
from typing import Any, NamedTuple

from ...jax.direct import origins, setting
from ...jax.direct.sweep import Sweep
from ..manifest import Fact, Manifest, label_of
from . import changes, instances, surroundings
from .arrays import Arrays
from .packages import releases_of
from .rows import Rows, Spot, hashed
from .walk import Memo, Walk

_ABSENT = ("no such global",)
_ALWAYS_USED = ("jax", "jaxlib", "numpy", "ml_dtypes", "opt_einsum", "scipy")

Roots = list[tuple[str, object]]
"""The function, the options of `jit`, and the arguments' static parts, each with its label."""


class Fingerprint(NamedTuple):
    rows: Rows
    """Tracing must leave these as they are."""
    digest: str
    objects: dict[Any, Any]
    """By their places in those rows."""
    texts: list[str | bytes]
    codes: list[CodeType]
    walk: Walk

    def notes(self) -> dict[str, str]:
        return self.rows.notes() | changes.notes_on_files(self.walk.codes.values())


@functools.cache
def own_checksum() -> str:
    """Another release of jaxcache may watch other things. It goes by the files' contents, wherever they are."""
    checksums = [zlib.crc32(path.read_bytes()) for path in pathlib.Path(origins.OUR_FOLDER).rglob("*.py")]
    return hashed(sorted(checksums)).hex()


def read_global(fact: Fact) -> object:
    if not fact.detail:
        return sys.modules.get(fact.subject, _ABSENT)
    if (namespace := origins.module_named(fact.subject)) is None:
        return _ABSENT
    if fact.detail == "__dict__":
        return {name: value for name, value in namespace.items() if not name.startswith("__")}
    if fact[1:] == ("sys", "modules"):
        # What is read from each is seen, so only which are there counts. The hooks import some of Python's own.
        return tuple(sorted(name for name in list(sys.modules) if origins.of_module_named(name) in origins.WATCHED))
    return namespace.get(fact.detail, vars(builtins).get(fact.detail, _ABSENT))


def add_global(walk: Walk, fact: Fact, value: object) -> None:
    label = label_of(fact)
    if fact[1:] == ("sys", "modules"):  # The trace may add to it.
        walk.memos.append(Memo(Spot(label, False, 0, label), sys, [(value, None)]))
    else:
        walk.add(label, value, is_own=_is_own(fact) or fact.subject == "sys", name=fact.detail)


def _is_own(fact: Fact) -> bool:
    return origins.of_module_named(fact.subject) == "own" or not fact.detail


def add_globals(walk: Walk, facts: list[Fact]) -> None:
    """The program's first, so that what it shares with a library is named as the program knows it."""
    for fact in sorted(facts, key=lambda fact: not _is_own(fact)):
        add_global(walk, fact, read_global(fact))


def add_call(walk: Walk, roots: Roots) -> None:
    for label, value in roots:
        walk.add(label, value)


def add_setting(walk: Walk) -> None:
    numpy = sys.modules["numpy"]
    for label, value in setting.describe():
        walk.add(label, value, is_own=False)
    walk.add("Python", (sys.version_info[:3], sys.flags.optimize, os.environ.get("PYTHONHASHSEED")))
    walk.add("jaxcache", own_checksum())
    walk.add("NumPy's settings", (tuple(numpy.geterr().items()), str(numpy.get_printoptions())))
    walk.add(changes.JAXS_CODE, walk.sweep.digest)
    for place, patch in walk.sweep.patches:
        walk.add(changes.PATCH + place, patch)


def _packages(walk: Walk, manifest: Manifest) -> Rows:
    modules = (origins.module_named(name) or {} for name in {*_ALWAYS_USED, *manifest.subjects("global")})
    files = {code.co_filename for code in walk.codes.values()} | {origins.file_of(each) or "" for each in modules}
    if "scipy" not in sys.modules:  # JAX imports it when it first needs it, which may be in this trace.
        files.add(getattr(surroundings.find_module("scipy"), "origin", None) or "")
    found = sorted(set(filter(None, map(origins.package_of, files))), key=lambda each: each[::-1])
    return Rows((changes.PACKAGE + name, releases_of(site, name)) for site, name in found)


def take(roots: Roots, manifest: Manifest, sweep: Sweep, arrays: Arrays) -> Fingerprint:
    """Raises RefusalError."""
    walk = Walk(sweep, arrays, manifest.subjects("tested"), instances.choose)
    add_call(walk, roots)
    add_globals(walk, manifest.of_kind("global"))
    add_setting(walk)
    rows = walk.finish()
    rows += map(surroundings.probe, sorted(fact for fact in manifest if fact.kind not in ("global", "tested")))
    rows += _packages(walk, manifest)
    return Fingerprint(rows, rows.digest, dict(walk.objects), list(walk.texts), list(walk.codes.values()), walk)

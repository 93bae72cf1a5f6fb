"""`extract`: one part of an entry, an Exported or a pickle, as bytes or as text."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Iterable

from ..errors import JaxCacheError
from ..formats.container import open_container
from ..hooks.launcher import child_command
from ..workers.interpreter import choose_python
from .inspect import Artifact, naming


def extract_executable(artifact: Artifact) -> memoryview:
    if artifact.kind == "exported":
        raise JaxCacheError(f"{artifact.path} is an Exported, which has not been compiled. Try --as stablehlo.")
    return artifact.content


def extract_hlo(artifact: Artifact, python: str | None) -> bytes:
    with naming(artifact.path):
        return _as_text("hlo", [open_container(extract_executable(artifact)).module.blob(1)], python)


def extract_stablehlo(artifact: Artifact, python: str | None) -> bytes:
    from ..formats.exported import find_module

    if artifact.kind == "exported":
        return _as_text("portable", [find_module(artifact.content) or b""], python)
    if artifact.record is None:
        raise JaxCacheError(
            f"{artifact.path} has no record, and an executable holds only optimized HLO. "
            "Try --as hlo, or run the program once under `jaxcache run`."
        )
    if not artifact.record.has_module:
        raise JaxCacheError(f"the module of {artifact.path} was too large to record. Try --as hlo.")
    return _as_text(
        "bytecode", artifact.record.module(), python, f" It was written by jaxlib {artifact.record.header['jaxlib']}."
    )


def _print_module(kind: str, module: bytes, python: str) -> subprocess.CompletedProcess[bytes]:
    """Have a child process print it, because XLA's parsers abort on some input."""
    return subprocess.run(
        child_command(python, "workers.print_module", kind), input=module, capture_output=True, check=False
    )


def _as_text(kind: str, pieces: Iterable[bytes | memoryview], python: str | None, hint: str = "") -> bytes:
    """The module as text. Unless told otherwise our own jaxlib is tried, and then the program's, which may be newer."""
    module = b"".join(pieces)
    done = _print_module(kind, module, choose_python(python) if python else sys.executable)
    if done.returncode and not python and (theirs := choose_python(None)) != sys.executable:
        done = _print_module(kind, module, theirs)
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2][:200] or "it crashed"
        raise JaxCacheError(
            f"the jaxlib in {done.args[0]} cannot read this module ({cause}).{hint} Pass another's --python."
        )
    return done.stdout

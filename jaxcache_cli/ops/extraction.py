"""`extract`."""

from __future__ import annotations

import importlib
import os
import subprocess
import sys
from collections.abc import Iterable

from ..errors import JaxCacheError
from ..formats.container import open_container
from .inspection import Artifact, naming


def extract_executable(artifact: Artifact) -> memoryview:
    if artifact.kind == "exported":
        raise JaxCacheError(f"{artifact.path} is an Exported, which has not been compiled. Try --as stablehlo.")
    return artifact.content


def extract_hlo(artifact: Artifact) -> bytes:
    with naming(artifact.path):
        return _as_text("hlo", [open_container(extract_executable(artifact)).module.blob(1)])


def extract_stablehlo(artifact: Artifact) -> bytes:
    from ..formats.exported import find_module

    if artifact.kind == "exported":
        return _as_text("portable", [find_module(artifact.content) or b""])
    if artifact.record is None:
        raise JaxCacheError(
            f"{artifact.path} has no record, and an executable holds only optimized HLO. "
            "Try --as hlo, or run the program once under `jaxcache run`."
        )
    if not artifact.record.has_module:
        raise JaxCacheError(f"the module of {artifact.path} was too large to record. Try --as hlo.")
    return _as_text(
        "bytecode", artifact.record.module(), f" It was written by jaxlib {artifact.record.header['jaxlib']}."
    )


def _as_text(kind: str, pieces: Iterable[bytes | memoryview], hint: str = "") -> bytes:
    """In a child process, because XLA's parsers abort on some input."""
    script = os.path.join(os.path.dirname(__file__), "module_text.py")
    done = subprocess.run(
        [sys.executable, "-P", script, kind], input=b"".join(pieces), capture_output=True, check=False
    )
    if done.returncode:
        version = importlib.import_module("importlib.metadata").version("jaxlib")
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2][:200] or "it crashed"
        raise JaxCacheError(
            f"the installed jaxlib, {version}, cannot read this module ({cause}).{hint} Try another jaxlib."
        )
    return done.stdout

"""`extract`: one part of an entry, an Exported or a pickle, as bytes or as text."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Literal

from ..errors import JaxCacheError
from ..formats.container import open_container
from ..hooks.launcher import plain_environment
from ..workers.interpreter import choose_python
from ..workers.protocol import MODULE_TEXT, ModuleArguments
from ..workers.worker import TaskError, Worker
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


def _as_text(
    kind: Literal["hlo", "portable", "bytecode"],
    pieces: Iterable[bytes | memoryview],
    python: str | None,
    hint: str = "",
) -> bytes:
    """A module as text. Unless told otherwise, our own jaxlib is tried first. The program's may be newer."""
    asked = ModuleArguments(kind=kind, module=b"".join(pieces))
    chosen = choose_python(python) if python else sys.executable
    try:
        with Worker(chosen, plain_environment()) as worker:
            [text] = worker.run(MODULE_TEXT, asked)
    except TaskError as error:
        if not python and (theirs := choose_python(None)) != sys.executable:
            return _as_text(kind, [asked["module"]], theirs, hint)
        raise JaxCacheError(
            f"the jaxlib in {chosen} cannot read this module ({str(error)[:200]}).{hint} Pass another's --python."
        ) from None
    return text

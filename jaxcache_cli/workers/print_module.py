# TEMPORARY: delete this file once `extract` uses MODULE_TEXT.
"""A child process that prints a module from standard input as text. It imports jaxlib, but never JAX."""

from __future__ import annotations

import sys

from ..hooks.jax import mlir


def main() -> None:
    kind, data = sys.argv[1], sys.stdin.buffer.read()
    try:
        text = mlir.hlo_text(data) if kind == "hlo" else mlir.stablehlo_text(data, is_portable=kind == "portable")
    except Exception as error:
        sys.exit(" ".join(str(error).split()))
    sys.stdout.buffer.write(text.rstrip().encode(errors="replace") + b"\n")

"""A child process that prints a module from standard input as text. It imports jaxlib, but never JAX."""

from __future__ import annotations

import contextlib
import sys
from importlib import import_module


def _hlo_text(module: bytes) -> str:
    for home in ("jaxlib._hlo", "jaxlib._jax", "jaxlib.xla_extension"):
        with contextlib.suppress(ImportError, AttributeError):
            parse = import_module(home).HloModule.from_serialized_hlo_module_proto
            return str(parse(module).to_string())
    raise ImportError("it has no HLO parser that we know")


def _stablehlo_text(module: bytes, *, is_portable: bool) -> str:
    ir, stablehlo = import_module("jaxlib.mlir.ir"), import_module("jaxlib.mlir.dialects.stablehlo")
    context = ir.Context()
    for home in ("_jax_mlir_ext", "register_jax_dialects"):
        with contextlib.suppress(ImportError):
            registry = ir.DialectRegistry()
            import_module(f"jaxlib.mlir._mlir_libs.{home}").register_dialects(registry)
            context.append_dialect_registry(registry)
    context.load_all_available_dialects()
    stablehlo.register_dialect(context)
    for name in ("sdy", "chlo", "mhlo", "mpmd"):
        with contextlib.suppress(ImportError):
            dialect = import_module(f"jaxlib.mlir.dialects.{name}")
            (getattr(dialect, "register_dialect", None) or getattr(dialect, f"register_{name}_dialect"))(context)
    with context:
        if is_portable:
            return str(stablehlo.deserialize_portable_artifact(context, module))
        return str(ir.Module.parse(module))


def main() -> None:
    kind, data = sys.argv[1], sys.stdin.buffer.read()
    try:
        text = _hlo_text(data) if kind == "hlo" else _stablehlo_text(data, is_portable=kind == "portable")
    except Exception as error:
        sys.exit(" ".join(str(error).split()))
    sys.stdout.buffer.write(text.rstrip().encode(errors="replace") + b"\n")

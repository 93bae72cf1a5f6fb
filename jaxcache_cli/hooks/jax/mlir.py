"""Prints, parses and walks modules, through jaxlib's own bindings. It never imports JAX."""

from __future__ import annotations

import base64
import contextlib
import re
import sys
import zlib
from importlib import import_module
from typing import Any, NamedTuple

from ...debug import log_swallowed, swallowing
from ...encoding import short_digest
from . import names
from .jax_patterns import KERNEL, KERNEL_DIALECTS
from .versions import DIALECT_REGISTRY_MODULES, HLO_PARSER_MODULES

ELIDED = "dense_resource<__elided__>"
"""What `module_text` prints for a large constant."""
_LARGEST_PRINTED_CONSTANT = 64
_DIGESTED_UP_TO_BYTES = 4_000_000


def module_text(module: Any) -> str:
    options = {"enable_debug_info": True, "large_elements_limit": _LARGEST_PRINTED_CONSTANT, "assume_verified": True}
    return str(module.operation.get_asm(**options))


class ConstantDigest(NamedTuple):
    size: int
    digest: str | None


def _digest(value: Any) -> ConstantDigest:
    try:
        data = memoryview(value)
    except (TypeError, ValueError, BufferError, RuntimeError):
        # MLIR has no buffer for some types, such as bf16. Printing a large one would take longer than compiling it.
        size = 2 * len(value)
        return ConstantDigest(size, short_digest(str(value)) if size <= _DIGESTED_UP_TO_BYTES else None)
    return ConstantDigest(data.nbytes, f"{zlib.crc32(data if data.c_contiguous else data.tobytes()):08x}")


def constants(module: Any) -> list[Any]:
    """The value of each constant, in the order of the text."""
    found = []

    def visit(operation: Any) -> Any:
        if operation.name.endswith(".constant"):
            found.append(operation.attributes["value"])
        return advance

    try:
        advance = import_module("jaxlib.mlir.ir").WalkResult.ADVANCE
        module.operation.walk(visit)
    except Exception as error:
        log_swallowed(error)
        return []
    return found


def large_constants(module: Any) -> list[ConstantDigest]:
    """The size and digest of each constant that the text leaves out, in order."""
    with swallowing(Exception):
        return [
            _digest(each) for each in constants(module) if len(each) > _LARGEST_PRINTED_CONSTANT and not each.is_splat
        ]
    return []


def unescaped(text: str) -> bytes:
    """The bytes of a string as MLIR prints it, less its quotes."""

    def unescape(match: re.Match[bytes]) -> bytes:
        return bytes.fromhex(match[1].decode()) if len(match[1]) == 2 else match[1]

    return re.sub(rb"\\([0-9A-F]{2}|.)", unescape, text.encode())


def _kernel_digest(printed: str) -> str | None:
    with swallowing(Exception):
        bytecode = unescaped(printed) if printed.startswith("ML") else base64.b64decode(printed)
        context = names.call(names.IR_CONTEXT)
        for dialect in filter(None, map(sys.modules.get, KERNEL_DIALECTS)):
            dialect.register_dialect(context)
        # In later versions of bytecode, an operation that is not known would be misread.
        context.allow_unregistered_dialects = bytecode[4] == 1
        module = import_module("jaxlib.mlir.ir").Module.parse(bytecode, context)
        return short_digest(module.operation.get_asm(print_generic_op_form=True, assume_verified=True))
    return None


def kernel_digests(text: str) -> dict[str, str]:
    """For each Pallas kernel in a module's text, a digest of its code alone, by one of all its bytecode."""
    kernels = set(KERNEL.findall(text)) if "ML\\EFR" in text or "TUzvU" in text else ()
    return {short_digest(each): digest for each in sorted(kernels) if (digest := _kernel_digest(each))}


def contents(module: Any) -> tuple[str, list[ConstantDigest]]:
    """The module's text and large constants, which tell it from another program, without source locations."""
    text = module.operation.get_asm(large_elements_limit=_LARGEST_PRINTED_CONSTANT, assume_verified=True)
    return str(text), large_constants(module)


def hlo_text(module: bytes) -> str:
    for home in HLO_PARSER_MODULES:
        with contextlib.suppress(ImportError, AttributeError):
            parse = import_module(home).HloModule.from_serialized_hlo_module_proto
            return str(parse(module).to_string())
    raise ImportError("it has no HLO parser that we know")


def stablehlo_text(module: bytes, *, is_portable: bool) -> str:
    ir, stablehlo = import_module("jaxlib.mlir.ir"), import_module("jaxlib.mlir.dialects.stablehlo")
    context = ir.Context()
    for home in DIALECT_REGISTRY_MODULES:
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

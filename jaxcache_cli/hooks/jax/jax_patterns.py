"""How JAX's internals show in text: in the paths of source files, and in the modules that it lowers."""

from __future__ import annotations

import functools
import importlib.util
import os
import re

CELL = re.compile(r"<ipython-input-|ipykernel_\d+/|<stdin>|<python-input-|__marimo__cell_|<console>")
CUSTOM_PARTITIONING = "CustomSPMDPartitioning"
INSPECT_SHARDING = "InspectSharding"
ANY_CALLBACK = re.compile(r"custom_call @\w*callback")
HOST_CALLBACK = re.compile(r"custom_call @\w*python\w*callback|is_host_transfer = true")
_CPU_CALLS = r"(?:lapack|blas)_\w+|cpu_(?:l|di)gamma_ffi|Sharding|SPMD\w+Shape|(?:mhlo|xla\.sdy)\.\w+|ApproxTopK|TopK"
# JAX registers the handlers of the first kind as it is imported, and XLA itself takes the second.
_DEVICE_CALLS = (
    r"cusolver_[a-z]+_ffi|cusparse_gtsv2_ffi|cuhybrid_(?:eig_real|eig_comp|geqp3)|cu_lu_pivots_to_permutation"
    r"|cu_(?:cholesky_update|threefry2x32|lgamma|digamma)_ffi|(?:cu_)?tridiagonal_solve_perturbed(?:_ffi)?"
    r"|Eigh|LuDecomposition|ProductOfElementaryHouseholderReflectors|Qr"
    r"|AllocateBuffer|annotate_device_placement|LayoutConstraint|ragged_all_to_all"
)
_CALL_BUT = r'hlo\.custom_call(?! @(?:{})\()[ "](@[\w.$-]+)?|is_host_transfer = true'
_FOREIGN_CALL = re.compile(_CALL_BUT.format(_CPU_CALLS))
UNPREPARED_CALL = _CALL_BUT.format(f"{_CPU_CALLS}|{_DEVICE_CALLS}")
"""Matches a call, with its name, that may need something which only its lowering does."""
CALLBACK_NAMES = {
    "debug_print": "jax.debug.print",
    "debug_callback": "jax.debug.print or jax.debug.callback",
    "pure_callback": "jax.pure_callback",
    "io_callback": "io_callback",
}
"""By the primitive that a location names, what the user wrote."""
DONATION_MARKS = ("tf.aliasing_output", "jax.buffer_donor")
MAPPING_FILES = ("/_src/tree_util.py", "/_src/interpreters/ad.py")
"""Where JAX runs an operation for each leaf of a tree, or for each step of a derivative."""
CONTROL_FLOW = ("scan", "while", "cond")
"""The operations that take the program's functions, as JAX names them outside `jit`."""
TRACELESS_OPERATIONS = (
    "broadcast_in_dim",
    "convert_element_type",
    "copy",
    "identity_fn",
    "reshape",
    "squeeze",
    "stage",
)
"""The small operations that XLA can reduce to nothing, so that their executables have no source line."""
EQUINOX_JIT, NNX_JIT = "/equinox/_jit.py", "/flax/nnx/transforms/compilation.py"
"""Where a library repacks a call for `jax.jit`."""
RELAYS = re.compile(r"/flax/nnx/transforms/|/equinox/_|/jaxtyping/")
"""The parts of libraries that only pass a call on to JAX, as its own transformations do."""
KERNEL = re.compile(r'(?<=")ML\\EFR[^"]*|(?<=\\22body\\22: \\22)TUzvU[\w+/=]*')
"""A Pallas kernel's bytecode in a module's text: escaped for a GPU, and in base64 for a TPU."""
BESIDE_A_KERNEL = re.compile(r'kernel_hash = "[^"]*"|, \\22debug_locations\\22: \\22[\w+/=]*\\22')
"""What follows from that bytecode, or is in no key."""
KERNEL_DIALECTS = ("jaxlib.mosaic.python.tpu", "jaxlib.mosaic.python.mosaic_gpu", "jaxlib.triton.dialect")
NATIVE_LIBRARIES = ("libjax_common.*", "xla_extension.so")
"""The patterns of the native libraries in jaxlib's folder."""


@functools.cache
def jax_folder() -> str:
    spec = importlib.util.find_spec("jax")
    return os.path.dirname((spec and spec.origin) or "jax/") + "/"


def is_library(path: str) -> bool:
    return re.search(r"(?:site|dist)-packages/|/lib/python3[^/]*/|/jax/_src/|^<frozen ", path) is not None


def is_generated(path: str) -> bool:
    """Whether a program wrote that code, to a string or a temporary file. A cell is a person's."""
    is_temporary = re.search(r"/(?:tmp[a-z0-9_]{8}(?:\.py)?|__autograph_generated_\w+\.py)$", path)
    return bool(is_temporary or (re.fullmatch(r"<.*>", path) and not CELL.search(path)))


def is_in_jax(path: str) -> bool:
    return "/jax/_src/" in path


def installed_path(path: str) -> str | None:
    """A file's path from its package down, if it is of an installed one."""
    installed = re.match(r".*(?:site|dist)-packages/(.*)", path)
    return installed[1] if installed else None


def has_only_jaxs_own_calls(module: str) -> bool:
    """Whether all its custom calls are JAX's. Loading binds any other to the handler of the time, and may run that."""
    return _FOREIGN_CALL.search(module) is None


def calls_the_program(custom_call: str) -> bool:
    return "callback" in custom_call or "Partitioning" in custom_call

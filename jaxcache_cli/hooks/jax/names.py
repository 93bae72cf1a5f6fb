"""The private names of JAX that we use, each with the parameters that we read or pass.

A new name needs a line in tests/hooks/test_changed_jax.py, which renames it in a copy of JAX.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import operator
import sys
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, NamedTuple

from ...errors import JaxCacheError

Arguments = dict[str, Any]


class UnrecognisedError(JaxCacheError):
    """This JAX differs from those that we know, in something that is needed now."""


class Name(NamedTuple):
    """A private function, class or variable of JAX's, and what we need it to have."""

    module: str
    """The module, below `jax._src`."""
    path: str
    parameters: tuple[str, ...] = ()
    mentions: tuple[str, ...] = ()
    """Variables, attributes and inner functions that its code must have."""

    def __str__(self) -> str:
        return f"{self.module}.{self.path}"

    @property
    def attribute(self) -> str:
        return self.path.rpartition(".")[2]

    def owner(self) -> Any:
        module = sys.modules.get(f"jax._src.{self.module}") or importlib.import_module(f"jax._src.{self.module}")
        return functools.reduce(getattr, self.path.split(".")[:-1], module)

    def get(self) -> Any:
        return _getter(self)()

    def set(self, value: object) -> None:
        setattr(self.owner(), self.attribute, value)

    @property
    def problem(self) -> str | None:
        """How this JAX differs, if it does."""
        return _problem(self)


REQUEST = Name("compiler", "compile_or_get_cached")
WRITE = Name("compiler", "_cache_write", ("compile_time_secs", "executable"))
KEY = Name("cache_key", "get", ("module", "devices", "compile_options", "backend", "compression_algorithm"))
COMPONENT = Name("cache_key", "_log_cache_key_hash", ("hash_obj", "last_serialized", "hashfn"))
BYTECODE = Name("cache_key", "_canonicalize_ir")
HARDWARE = Name("cache_key", "_hash_accelerator_config", ("hash_obj", "accelerators"))
CUSTOM_HOOK = Name("cache_key", "custom_hook")
FLAG_PREFIXES = Name("cache_key", "add_flag_prefixes", ("flag_prefixes",))
LABELLED_KEY = Name("compilation_cache", "get_cache_key")
LOOKUP = Name("compilation_cache", "get_executable_and_time", ("cache_key", "compile_options"))
IS_USED = Name("compilation_cache", "is_cache_used", ("backend",))
OPEN = Name("compilation_cache", "get_file_cache", ("path",))
RESET = Name("compilation_cache", "reset_cache")
SLOT = Name("compilation_cache", "_cache")
IS_OPENED = Name("compilation_cache", "_cache_initialized")
SLOT_LOCK = Name("compilation_cache", "_cache_initialized_mutex")
COMPRESS = Name("compilation_cache", "compress_executable", ("executable",))
DECOMPRESS = Name("compilation_cache", "decompress_executable", ("executable",))
VERIFIER = Name("compilation_cache", "VerificationCache", ("base_cache",))
INTERFACE = Name("compilation_cache_interface", "CacheInterface")
TIMER = Name("dispatch", "log_elapsed_time", ("fun_name", "event"))
NEW_SIGNATURE = Name("pjit", "InferParamsCacheEntry")
TRACE_SCOPE = Name("source_info_util", "reset_name_stack")
CLEAR = Name("util", "clear_all_caches")
TRACE_CONTEXT = Name("config", "trace_context")
CONTEXT_NAMES = Name("config", "trace_context_names")
TRACES = Name("pjit", "_infer_params_cached")
LOWERINGS = Name("pjit", "_pjit_lower")
OLD_LOWERINGS = Name("pjit", "_pjit_lower_cached")
TRACING_CALL = Name("pjit", "_infer_params", ("args", "kwargs"))
BACKENDS = Name("xla_bridge", "backends")
RANK = Name("distributed", "global_state.process_id")
RANKS = Name("distributed", "global_state.num_processes")
CLIENT = Name("distributed", "global_state.client")
JOIN = Name("distributed", "State.initialize")
LEAVE = Name("distributed", "State.shutdown")
SHARING = Name("config", "share_binary_between_hosts")
OLD_SHARING = Name("config", "share_autotune_config_between_hosts")
JITTED_CALL = Name("pjit", "_cpp_pjit", mentions=("cache_miss", "jit_info"))
FROM_HLO = Name("interpreters.pxla", "UnloadedMeshExecutable.from_hlo", ("all_args_info", "kept_var_idx"))
ARGUMENT_TYPES = Name("interpreters.pxla", "AllArgsInfo.in_avals")
LOWERING = Name("interpreters.pxla", "MeshComputation.__init__", mentions=("compile_args", "_executable"))
LOWERED = Name("stages", "Lowered.__init__", mentions=("_lowering",))
IR_CONTEXT = Name("interpreters.mlir", "make_ir_context")
THREAD_POOL = Name("interpreters.mlir", "global_thread_pool")
# Its absence gives no warning, since older releases lack it too. If JAX renames it, a custom pass goes unnoticed.
REGISTER_PASS = Name("xla_transform", "register_hlo_module_transformation")
XLA = Name("lib", "xla_client")
CUDA_PATH = Name("lib", "cuda_path")


class DirectNames:
    """The names that only direct mode uses. It needs every one."""

    MAKE_JIT = Name("pjit", "_jax.pjit")
    PARSE_ARGUMENTS = Name("pjit", "jax_jit.parse_arguments")
    ARGUMENT = Name("pjit", "convert_to_metaty", ("arg",))
    MESH = Name("pjit", "get_ctx_mesh", ("use_resource_env",))
    JIT_OPTIONS = Name("pjit", "PjitInfo")
    TRACE = Name("pjit", "jit_trace", ("jit_func",), mentions=("_fun", "_jit_info"))
    LOWER = Name("pjit", "jit_lower", ("jit_func",))
    CLEAR_CACHE = Name("pjit", "jit_evict_fn", ("self",), mentions=("evict_weakref",))
    TRACED = Name("stages", "Traced.__init__", mentions=("_meta_tys_flat", "_in_tree"))
    CONSTANTS = Name("interpreters.pxla", "MeshComputation.__init__", mentions=("const_args",))
    OWN_MEMORY = Name("config", "jax_jit_cpp_cache_obj")
    NEW_MEMORY = Name("pjit", "make_jit_cpp_cache", ("capacity",))
    LOWER_CALLBACK = Name("callback", "emit_python_callback")
    CALL_BACK = Name("debugging", "debug_callback_impl")
    FAST_PATH = Name("pjit", "_get_fastpath_data", ("executable", "out_tree", "args_flat", "effects", "const_args"))
    UNLOADED = Name("interpreters.pxla", "UnloadedMeshExecutable", ("xla_executable", "kept_var_idx"))
    DEFAULT_OPTIONS = Name("compiler", "get_compile_options", ("num_replicas", "num_partitions", "backend"))
    IS_OUTERMOST = Name("core", "trace_state_clean")
    JAXPR = Name("core", "Jaxpr")
    PRIMITIVE = Name("core", "Primitive")
    MEMORY_CACHE = Name("util", "weakref_lru_cache")
    TREES = Name("tree_util", "tracing_registry")
    REGISTER_NODE = Name("tree_util", "_register_pytree_node", ("nodetype", "flatten_with_keys_func"))
    REGISTER_CLASS = Name("tree_util", "register_pytree_node_class", ("cls",))
    ALL_ARGUMENTS = Name("interpreters.pxla", "AllArgsInfo", ("in_avals", "debug_info"))
    DEBUG_INFO = Name("core", "DebugInfo", ("traced_for", "func_src_info", "arg_names", "result_paths"))
    SETTING = Name("config", "config_ext.Config")
    OLD_MESH = Name("mesh", "thread_resources")
    KEY_ARRAY = Name("random.prng", "PRNGKeyArray")
    KEY_TYPE = Name("random.prng", "KeyTy")
    KEY_KINDS = Name("random.prng", "prngs")
    START_LAPACK = Name("lax.linalg", "initialize_lapack")
    START_GPU_LAPACK = Name("lax.linalg", "gpu_solver.initialize_hybrid_kernels")
    NOT_THE_PROGRAMS = Name("source_info_util", "register_exclusion", ("path",))
    NOT_IN_TRACEBACKS = Name("traceback_util", "register_exclusion", ("path",))


@functools.cache
def _getter(name: Name) -> Callable[[], Any]:
    return functools.partial(operator.attrgetter(name.path), importlib.import_module(f"jax._src.{name.module}"))


@functools.cache
def _problem(name: Name) -> str | None:
    try:
        found = name.get()
    except (ImportError, AttributeError):
        return f"it has no {name}"
    if name.parameters and (lacking := [each for each in name.parameters if each not in parameters_of(name)]):
        return f"{name} does not take {lacking[0]}"
    if name.mentions:
        words = set(_words(getattr(inspect.unwrap(found), "__code__", None)))
        return next((f"{name} has no {word}" for word in name.mentions if word not in words), None)
    return None


def _words(code: object) -> Iterator[str]:
    if isinstance(code, CodeType):
        yield from (code.co_name, *code.co_names, *code.co_varnames)
        for constant in code.co_consts:
            yield from _words(constant)


@functools.cache
def parameters_of(name: Name) -> dict[str, inspect.Parameter]:
    try:
        parameters = inspect.signature(name.get()).parameters.values()
    except (ImportError, AttributeError, TypeError, ValueError):
        return {}
    return {each.name: each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}


def required_parameters(name: Name) -> list[str]:
    return [each.name for each in parameters_of(name).values() if each.default is each.empty]


def binder(name: Name) -> Callable[[tuple[Any, ...], Arguments], Arguments]:
    """A function that names a call's arguments. Unlike `Signature.bind` it never raises: that is JAX's to do."""
    parameters = parameters_of(name).values()
    positional = [each.name for each in parameters if each.kind is not each.KEYWORD_ONLY]
    defaults = {each.name: None if each.default is each.empty else each.default for each in parameters}

    def bind(args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
        arguments = defaults.copy()
        arguments.update(zip(positional, args), **kwargs)  # noqa: B905 (the keyword makes it twice as slow)
        return arguments

    return bind


def call(name: Name, *, unwrapped: bool = False, **offered: Any) -> Any:
    """Call it with those of `offered` that it takes. `unwrapped` passes our own wrapper by."""
    function = inspect.unwrap(name.get()) if unwrapped else name.get()
    return function(**{each: offered[each] for each in parameters_of(name) if each in offered})


def uncallable(name: Name, *offered: str) -> str | None:
    """Why `call` cannot call it with these."""
    unknown = [each for each in required_parameters(name) if each not in offered]
    return name.problem or (f"{name} needs {unknown[0]}" if unknown else None)

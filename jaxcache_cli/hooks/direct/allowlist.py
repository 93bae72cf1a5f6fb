"""What a trace may use of the code that is not watched, and the exceptions for libraries. The rest is refused."""

from __future__ import annotations

import builtins

from ...errors import JaxCacheError
from ..capture.introspection import Owner


class RefusalError(JaxCacheError):
    """The reason why a function's trace cannot be skipped, with the file and line if they are known."""

    def __init__(self, reason: str, source: str = "") -> None:
        super().__init__(reason)
        self.source = source


WATCHED = frozenset({"own", "library"})
"""The owners whose code is watched as it runs."""


# Python, NumPy and JAX. A name is allowed if its result follows from its arguments, or if the watcher sees what else it
# reads.

_PURE_MODULES = frozenset(
    """
    abc array base64 binascii bisect blake2 cmath collections collections_abc contextlib contextvars copy copyreg
    csv dataclasses enum errno fnmatch fractions functools hashlib heapq itertools json keyword math numbers operator
    pprint re reprlib sha1 sha2 md5 sre stat statistics string struct textwrap tomllib types typing typing_extensions
    annotationlib unicodedata weakref weakrefset zlib future__ pathlib genericpath posixpath
    """.split()  # noqa: SIM905
)
_PURE_NAMES = {
    "argparse": "Namespace _AttributeHolder",
    "importlib": "import_module",
    "frozen_importlib": "__import__",
    "inspect": """
        BoundArguments Parameter Signature _ParameterKind _empty _void get_annotations getattr_static getcallargs
        getfullargspec getmembers getmro isabstract isbuiltin isclass iscoroutinefunction isdatadescriptor isfunction
        isgenerator isgeneratorfunction ismethod ismethoddescriptor ismodule isroutine signature unwrap
        """,
    "io": "open StringIO BytesIO",
    "logging": "getLogger critical debug error info log warning Logger LoggerAdapter RootLogger Filterer",
    "os": "getenv fspath PathLike _Environ",
    "posix": "dup fspath listdir",
    "sys": "intern exc_info exception version_info float_info",
    "thread": "_local allocate_lock lock RLock",
    "threading": "RLock",
    "warnings": "warn catch_warnings simplefilter filterwarnings",
}
_IMPURE_NAMES = {
    "builtins": "breakpoint compile eval exec globals help input print",
    "contextlib": "chdir redirect_stderr redirect_stdout",
    "contextvars": "copy_context",
    "genericpath": "getatime",
    "pprint": "pp pprint",
    "statistics": "NormalDist",
    "numpy": "datetime64 info set_printoptions setbufsize seterr seterrcall show_config show_runtime",
    "jax": """
        clear_caches clear_backends effects_barrier live_arrays visualize_array_sharding visualize_sharding
        start_trace stop_trace save_device_memory_profile
        """,
}
_IMPURE_NUMPY = ("numpy.random", "numpy.ctypeslib", "numpy.testing")
IMPURE_JAX_PREFIXES = ("register_", "print_")
REGISTER_CLASS = "register_pytree_node_class"
"""Allowed all the same. It takes all from the class itself, so a hit can call it again."""

NATIVE_MEMBERS = frozenset({"__pydantic_validator__", "__pydantic_serializer__", "__pydantic_core_schema__"})
"""Left out of their classes, and so refused by name. Only validating or dumping a model uses them."""
RANDOM_MODULES = ("random", "secrets", "numpy.random")
"""Refused by name. The walk would refuse them too, but by the name of some class behind them."""
NOT_FOR_OWN_CODE = (builtins.id, builtins.hash)
"""Allowed only to libraries, which key tables by them. In a program they may well reach a result, as a seed does."""
REFUSED_ATTRIBUTES = frozenset(
    {"__globals__", "__builtins__", "f_back", "f_globals", "f_locals", "tb_frame", "ctypes", "tofile"} | NATIVE_MEMBERS
)
REFUSED_IN_OWN_CODE = frozenset(
    {"__spec__", "__subclasses__", "co_filename", "co_firstlineno", "memory_stats", "unsafe_buffer_pointer"}
)


def _is_allowed(owner: Owner, module: str, name: str) -> bool:
    package = module.partition(".")[0].lstrip("_")
    is_listed_impure = name in _IMPURE_NAMES.get(package, "").split()
    if owner == "jax":
        return not is_listed_impure and (name == REGISTER_CLASS or not name.startswith(IMPURE_JAX_PREFIXES))
    if owner == "numpy":
        return not is_listed_impure and not module.startswith(_IMPURE_NUMPY)
    if package in _PURE_MODULES or package == "builtins":
        return not is_listed_impure
    return owner == "jaxcache" or name in _PURE_NAMES.get(package, "").split() or name == "find_spec"


def check(owner: Owner, module: str, qualified_name: str) -> None:
    """Raise RefusalError unless that name is allowed. A method or an inner function goes by what it is in."""
    if not _is_allowed(owner, module, name := qualified_name.partition(".")[0]):
        home = "jax" if owner == "jax" else "os" if module == "posix" else module.lstrip("_")
        raise RefusalError(not_pure(name if module == "builtins" else f"{home}.{name}"))


def not_pure(name: str) -> str:
    return f"it uses {name}, which is not known to be pure"


# Exceptions for what libraries do that would be refused, and cannot reach a result. Each has a test of its limits.

FILES = "<files>"
"""Stands for all that Python's own code reads for a function."""

SETS = "<sets>"
"""Stands for the order of each set that a function goes through."""

PARDONED_READS: frozenset[tuple[str, str, str]] = frozenset(
    {
        # It formats the stack, from the source files, for the message of an error. Only a host callback shows that.
        *(
            ("equinox._errors", "branched_error_if_impl", name)
            for name in ("f_locals", "walk_stack", "format_tb", FILES)
        ),
        # A random mark for each nested `filter_jit`, which the same message looks for on the stack.
        ("equinox._jit", "_call", "urandom"),
        # A frame's number only tells whether a module was made before it.
        *(("haiku._src.base", f"Frame.{name}", "frame_ids") for name in ("create", "evolve")),
        # It fills dicts from a set of letters, and only looks them up.
        ("mujoco.mjx._src.scan", "flat", SETS),
        # It numbers the new axes in a set's order, and then goes by those numbers.
        ("einops.einops", "_prepare_transformation_recipe", SETS),
    }
)
"""The module and the function that reads, and the name that it reads."""

_HANDED_OVER = ("update_context_stacks", "ref_index_stack", "index_ref_stack", "tmp_static_cache")
BOOKKEEPING: dict[tuple[str, str], tuple[str, ...]] = {
    ("flax.ids", "UUIDManager"): ("_id",),  # The last `SERIAL_NUMBER`.
    # What NNX's transformations hand across `jit`, so as to put objects together again. JAX's memory cache leaves it
    # out too. The modes in the same object count.
    ("flax.nnx.graphlib", "GraphContext"): _HANDED_OVER,
    ("flax.nnx.graph", "GraphContext"): _HANDED_OVER,
}
"""By module and class, the attributes that are left out."""

PURE_LRU_CACHES = {
    ("jaxtyping._pytree_type", "_MetaPyTree.__getitem__"),
    ("einops.einops", "_prepare_transformation_recipe"),
    ("einops.einops", "_reconstruct_from_shape_uncached"),
}
"""The `lru_cache`s whose entries follow from their keys, and so do not count."""

MADE_FLOATS = {("optax.schedules._schedule", "cosine_decay_schedule.<locals>.schedule"): ("decay_steps",)}
"""Variables that a function turns into floats before any use, so that they count as floats from the start."""

SERIAL_NUMBER = ("flax.ids", "FlaxId")
"""Linen's number for a module. It only tells whether two are one, so only which are equal counts."""

FRAME_NUMBER = "_creation_frame_id"
"""The attribute in which a module of Haiku's keeps one of `frame_ids`."""

NATIVE_ENUMS = ("mujoco._enums",)
"""Native classes whose instances are fixed numbers."""

OPTREE = "optree._C"
"""Native code that goes through trees. What it gives follows from them, from its registry, and from one mode."""
OPTREE_PURE = ("flatten", "is_", "make_", "namedtuple_", "structseq_", "PyTreeSpec", "PyTreeIter", "PyTreeKind")
"""How the names begin that only read."""

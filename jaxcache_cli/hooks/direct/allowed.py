"""What a trace may use of Python, NumPy and JAX, whose code is not watched. Anything else is refused.

A name is here if its result follows from its arguments, or if the watcher sees what else it reads.
"""

from __future__ import annotations

import builtins

from ..jax.direct.origins import Origin
from ..jax.direct.support import RefusalError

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
        BoundArguments Parameter Signature _ParameterKind _empty _void get_annotations getattr_static getfullargspec
        getmembers getmro isabstract isbuiltin isclass iscoroutinefunction isdatadescriptor isfunction isgenerator
        isgeneratorfunction ismethod ismethoddescriptor ismodule isroutine signature unwrap
        """,
    "io": "open StringIO BytesIO",
    "logging": "getLogger debug info Logger RootLogger Filterer",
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
_IMPURE_JAX_PREFIXES = ("register_", "print_")

RANDOM_MODULES = ("random", "secrets", "numpy.random")
"""The walk would refuse these too, but by the name of some class behind them."""
NOT_FOR_OWN_CODE = (builtins.id, builtins.hash)
"""Libraries key their tables by these. In a program they are more likely to reach a result, as a seed does."""
REFUSED_ATTRIBUTES = frozenset(
    {"__globals__", "__builtins__", "__subclasses__", "f_back", "f_globals", "f_locals", "tb_frame", "ctypes", "tofile"}
)
REFUSED_IN_OWN_CODE = frozenset({"__spec__", "co_filename", "co_firstlineno", "memory_stats", "unsafe_buffer_pointer"})


def _is_allowed(origin: Origin, module: str, name: str) -> bool:
    package = module.partition(".")[0].lstrip("_")
    is_listed_impure = name in _IMPURE_NAMES.get(package, "").split()
    if origin == "jax":
        return not is_listed_impure and not name.startswith(_IMPURE_JAX_PREFIXES)
    if origin == "numpy":
        return not is_listed_impure and not module.startswith(_IMPURE_NUMPY)
    if package in _PURE_MODULES or package == "builtins":
        return not is_listed_impure
    return origin == "jaxcache" or name in _PURE_NAMES.get(package, "").split() or name == "find_spec"


def check(origin: Origin, module: str, qualified_name: str) -> None:
    """A method or an inner function goes by what it is in."""
    if not _is_allowed(origin, module, name := qualified_name.partition(".")[0]):
        home = "jax" if origin == "jax" else "os" if module == "posix" else module.lstrip("_")
        raise RefusalError(not_pure(name if module == "builtins" else f"{home}.{name}"))


def not_pure(name: str) -> str:
    return f"it uses {name}, which is not known to be pure"

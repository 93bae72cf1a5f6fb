"""See into, trust and warm JAX's persistent compilation cache.

Importing this package loads neither JAX, Typer nor Rich.
"""

TYPE_CHECKING = False  # Importing typing for this would slow every process under `jaxcache run`.
if TYPE_CHECKING:
    from .api import Cache, JaxCacheError, install, lookup, profile, uninstall, why

__version__ = "0.1.0"
__all__ = ["Cache", "JaxCacheError", "install", "lookup", "profile", "uninstall", "why"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import api

    return getattr(api, name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

"""See into, trust and warm JAX's persistent compilation cache.

Importing this package loads neither JAX, Typer nor Rich. pytest would warn if it is imported before the plugin is
loaded, but for this word: PYTEST_DONT_REWRITE
"""

TYPE_CHECKING = False  # Importing typing for this would slow every process under `jaxcache run`.
if TYPE_CHECKING:
    from .api import Cache, JaxCacheError, forbid_compiles, install, lookup, profile, uninstall, why

__version__ = "0.3.0"
__all__ = ["Cache", "JaxCacheError", "forbid_compiles", "install", "lookup", "profile", "uninstall", "why"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .errors import require_posix

    require_posix()
    from . import api

    return getattr(api, name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def load_ipython_extension(shell: object) -> None:
    """What `%load_ext jaxcache_cli` calls."""
    from .errors import require_posix

    require_posix()
    from .api import notebook

    notebook.load(shell)


def unload_ipython_extension(shell: object) -> None:
    from .api import notebook

    notebook.unload(shell)

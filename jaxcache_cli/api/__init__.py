"""The public names. See docs/library.md."""

from ..errors import JaxCacheError
from .cache import Cache
from .guard import forbid_compiles
from .program import install, lookup, profile, uninstall, why

__all__ = ["Cache", "JaxCacheError", "forbid_compiles", "install", "lookup", "profile", "uninstall", "why"]

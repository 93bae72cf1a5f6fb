"""The public names. See docs/library.md."""

from ..errors import JaxCacheError
from .cache import Cache
from .program import install, lookup, profile, uninstall, why

__all__ = ["Cache", "JaxCacheError", "install", "lookup", "profile", "uninstall", "why"]

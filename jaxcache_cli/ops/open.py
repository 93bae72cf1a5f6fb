# FORWARD
# ruff: noqa
from .resolve import open_cache as open_cache
from .resolve import open_local as open_local

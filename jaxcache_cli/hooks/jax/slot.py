# FORWARD
# ruff: noqa
# mypy: implicit-reexport
from .state import PUBLIC_MODULE as PUBLIC_MODULE
from .state import open_stock_cache as open_stock_cache
from .state import path_of as path_of
from .state import CacheSlot as CacheSlot

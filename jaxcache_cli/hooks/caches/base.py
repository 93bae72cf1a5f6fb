# FORWARD
# ruff: noqa
# mypy: implicit-reexport
from ..cache import LEFT_TO_ANOTHER as LEFT_TO_ANOTHER
from ..cache import CacheSettings as CacheSettings
from ..cache import HookedCache as HookedCache

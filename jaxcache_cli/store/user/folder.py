# FORWARD
# ruff: noqa
from . import _KEPT_CACHES as _KEPT_CACHES
from . import user_store as user_store
from . import PerCacheStore as PerCacheStore
from . import _make_room as _make_room
from . import CompanionStore as CompanionStore

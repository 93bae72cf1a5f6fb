# FORWARD
# ruff: noqa
from ..prefetch.readers import _BATCH_ITEMS as _BATCH_ITEMS
from ..prefetch.readers import _BATCH_BYTES as _BATCH_BYTES
from ..prefetch.readers import CacheReader as CacheReader
from ..prefetch.readers import RemoteReader as RemoteReader

# FORWARD
# ruff: noqa
from ..prefetch.prefetcher import PrefetchSource as PrefetchSource
from ..prefetch.prefetcher import PreparedAhead as PreparedAhead

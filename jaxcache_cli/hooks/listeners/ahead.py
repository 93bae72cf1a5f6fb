# FORWARD
# ruff: noqa
from ..prefetch.prefetcher import PrefetchListener as PrefetchListener
from ..prefetch.prefetcher import TellForecast as TellForecast

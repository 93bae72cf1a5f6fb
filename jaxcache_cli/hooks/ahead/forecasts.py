# FORWARD
# ruff: noqa
from ..prefetch.prefetcher import Prefetcher as Prefetcher
from ..prefetch.prefetcher import _problem as _problem
from ..prefetch.prefetcher import Forecasts as Forecasts

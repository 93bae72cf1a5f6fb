# FORWARD
# ruff: noqa
from ..prefetch.prefetcher import ProgramPrefetcher as ProgramPrefetcher

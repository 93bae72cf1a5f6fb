# FORWARD
# ruff: noqa
from ..capture.profiler import Profiler as Profiler

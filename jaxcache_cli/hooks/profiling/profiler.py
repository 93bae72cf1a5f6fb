# FORWARD
# ruff: noqa
from ..profiler import Profiler as Profiler

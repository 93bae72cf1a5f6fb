# FORWARD
# ruff: noqa
from .handle import RunHandle as RunHandle
from .handle import Launch as Launch

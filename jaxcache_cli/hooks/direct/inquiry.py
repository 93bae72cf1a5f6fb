# FORWARD
# ruff: noqa
from .shortcut import FunctionId as Identity

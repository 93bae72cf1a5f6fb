# FORWARD
# ruff: noqa
from .shortcut import FunctionDigests as Identity

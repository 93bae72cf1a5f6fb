# FORWARD
# ruff: noqa
from .program import interruptible as interruptible

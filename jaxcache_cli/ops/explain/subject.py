# FORWARD
# ruff: noqa
from . import KeyInfo as Subject

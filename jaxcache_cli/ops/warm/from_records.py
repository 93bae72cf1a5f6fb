# FORWARD
# ruff: noqa
from .warm import replay as replay

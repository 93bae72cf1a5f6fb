# FORWARD
# ruff: noqa
from .sums import Ahead as Ahead
from .sums import ahead_of as ahead_of
from .sums import describe_hidden as describe_hidden

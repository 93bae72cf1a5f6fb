# FORWARD
# ruff: noqa
from ..diff import Comparison as Comparison
from ..diff import diff as diff

# FORWARD
# ruff: noqa
# mypy: implicit-reexport
from . import ByOneRank as ByOneRank

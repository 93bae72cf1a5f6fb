# FORWARD
# ruff: noqa
# mypy: implicit-reexport
from ..request import Source as Source

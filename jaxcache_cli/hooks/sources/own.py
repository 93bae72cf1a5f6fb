# FORWARD
# ruff: noqa
# mypy: implicit-reexport
from . import OwnKey as OwnKey

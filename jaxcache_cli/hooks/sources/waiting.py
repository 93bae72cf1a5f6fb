# FORWARD
# ruff: noqa
# mypy: implicit-reexport
from . import AnotherProcess as AnotherProcess

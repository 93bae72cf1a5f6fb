# FORWARD
# ruff: noqa
# mypy: implicit-reexport
from .distributed.agreement import Agreement as Agreement

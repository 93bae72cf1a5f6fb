# FORWARD
# ruff: noqa
# mypy: implicit-reexport
from ..request import Listener as Listener

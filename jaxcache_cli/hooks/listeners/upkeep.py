# FORWARD
# ruff: noqa
# mypy: implicit-reexport
from . import TellRemote as TellRemote

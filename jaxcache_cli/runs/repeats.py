# FORWARD
# ruff: noqa
# mypy: implicit-reexport
from .journal import MAX_KEYS as MAX_KEYS
from .journal import MAX_KINDS_OF_WORK as MAX_KINDS_OF_WORK
from .journal import THE_REST as THE_REST
from .journal import Repeats as Repeats

# FORWARD
# ruff: noqa
# mypy: implicit-reexport
from . import equivalents_of as equivalents_of
from . import EquivalentKeys as EquivalentKeys

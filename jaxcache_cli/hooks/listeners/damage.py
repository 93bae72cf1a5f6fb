# FORWARD
# ruff: noqa
# mypy: implicit-reexport
from ..checks import deal_with_damage as deal_with_damage

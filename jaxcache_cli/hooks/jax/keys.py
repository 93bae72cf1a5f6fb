# FORWARD
# ruff: noqa
# mypy: implicit-reexport
from .call import HashedComponent as Hashed
from .call import ComputedKey as ComputedKey

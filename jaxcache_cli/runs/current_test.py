# FORWARD
# ruff: noqa
# mypy: implicit-reexport
from .context import COLLECTION as COLLECTION

# FORWARD
# ruff: noqa
# mypy: implicit-reexport
from ..cache import FolderCache as FolderCache

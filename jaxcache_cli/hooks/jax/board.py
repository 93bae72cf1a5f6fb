# FORWARD
# ruff: noqa
# mypy: implicit-reexport
from .kv_store import CoordinationError as BoardError
from .kv_store import KeyValueStore as Board

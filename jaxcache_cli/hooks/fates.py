# FORWARD
# ruff: noqa
# mypy: implicit-reexport
from .store_policy import never_stored as never_stored
from .store_policy import refusal as refusal

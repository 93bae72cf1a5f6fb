# FORWARD
# ruff: noqa
# mypy: implicit-reexport
from . import WriteJournal as WriteJournal

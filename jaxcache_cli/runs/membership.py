# FORWARD
# ruff: noqa
# mypy: implicit-reexport
from .context import close_journal as close_journal
from .context import RunContext as Membership

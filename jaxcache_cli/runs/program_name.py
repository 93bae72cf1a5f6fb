# FORWARD
# ruff: noqa
# mypy: implicit-reexport
from .commands import program_name as program_name
from .commands import without_command_string as without_command_string

# FORWARD
# ruff: noqa
from .programs.stablehlo import RecordedProgram as Program
from .identity import short_source as short_source

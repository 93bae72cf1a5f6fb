# FORWARD
# ruff: noqa
# mypy: implicit-reexport
from .executables import compile_afresh as compile_afresh
from .executables import hash_as_recorded as hash_as_recorded
from .executables import parse_options as parse_options
from .executables import device_list as device_list
from .executables import load_executable as load_executable
from .versions import loading_ahead_problem as loading_ahead_problem
from .executables import hardware_digest as hardware_digest
from .executables import compile_bytecode as compile_bytecode

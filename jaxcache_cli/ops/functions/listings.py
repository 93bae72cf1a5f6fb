# FORWARD
# ruff: noqa
from . import FunctionRow as FunctionRow
from . import by_function as by_function
from . import list_functions as list_functions
from . import list_long as list_long

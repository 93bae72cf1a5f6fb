# FORWARD
# ruff: noqa
from .setup import RunSetup as RunSetup
from .setup import Opening as Opening

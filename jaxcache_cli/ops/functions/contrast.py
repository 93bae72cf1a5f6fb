# FORWARD
# ruff: noqa
from . import shorten_signatures as contrast

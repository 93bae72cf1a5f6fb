# FORWARD
# ruff: noqa
from .releases import read_option_names as read_option_names

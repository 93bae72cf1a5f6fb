# FORWARD
# ruff: noqa
from .arguments import UsersCall as UsersCall

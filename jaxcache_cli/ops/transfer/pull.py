# FORWARD
# ruff: noqa
from .push_pull import _downloaded as _downloaded
from .push_pull import pull as pull

# FORWARD
# ruff: noqa
from .push_pull import _is_damaged as _is_damaged
from .push_pull import push as push

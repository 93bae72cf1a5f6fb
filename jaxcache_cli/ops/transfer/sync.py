# FORWARD
# ruff: noqa
from .push_pull import SyncResult as SyncResult

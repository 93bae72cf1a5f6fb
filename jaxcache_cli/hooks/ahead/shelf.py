# FORWARD
# ruff: noqa
from ..prefetch.load_list_store import _MARK as _MARK
from ..prefetch.load_list_store import LoadListStore as LoadListStore

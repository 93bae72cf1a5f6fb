# FORWARD
# ruff: noqa
from ..prefetch.load_list_builder import MAX_FAILURES as MAX_FAILURES
from ..prefetch.load_list_builder import _WORTH_SAVING_SECONDS as _WORTH_SAVING_SECONDS
from ..prefetch.load_list_builder import portable_name as portable_name
from ..prefetch.load_list_builder import is_path_hashed as is_path_hashed
from ..prefetch.load_list_builder import placement as placement
from ..prefetch.load_list_builder import has_our_keys as has_our_keys
from ..prefetch.load_list_builder import LoadListBuilder as LoadListBuilder
from ..prefetch.load_list_builder import _plain_size as _plain_size
from ..prefetch.load_list_builder import _size as _size
from ..prefetch.load_list_builder import _is_loadable as _is_loadable

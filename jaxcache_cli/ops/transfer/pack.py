# FORWARD
# ruff: noqa
from .pack_unpack import BundleResult as BundleResult
from .pack_unpack import pack as pack

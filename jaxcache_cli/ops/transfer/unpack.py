# FORWARD
# ruff: noqa
from .pack_unpack import check_unpackable as check_unpackable
from .pack_unpack import unpack as unpack

# FORWARD
# ruff: noqa
from .hlo import Array as Array
from .hlo import partition_spec as partition_spec
from .hlo import read_sharding as read_sharding

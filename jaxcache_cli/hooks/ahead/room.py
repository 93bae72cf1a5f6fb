# FORWARD
# ruff: noqa
from ..prefetch.memory_budget import MAX_BYTES as MAX_BYTES
from ..prefetch.memory_budget import LOADED_PER_BYTE as LOADED_PER_BYTE
from ..prefetch.memory_budget import MAPPINGS_PER_KERNEL as MAPPINGS_PER_KERNEL
from ..prefetch.memory_budget import _SHARE as _SHARE
from ..prefetch.memory_budget import _CONTROL_FILES as _CONTROL_FILES
from ..prefetch.memory_budget import _figure as _figure
from ..prefetch.memory_budget import _free_in_control_groups as _free_in_control_groups
from ..prefetch.memory_budget import _free_bytes as _free_bytes
from ..prefetch.memory_budget import budget_bytes as budget_bytes
from ..prefetch.memory_budget import spare_mappings as spare_mappings
from ..prefetch.memory_budget import give_back_freed_memory as give_back_freed_memory

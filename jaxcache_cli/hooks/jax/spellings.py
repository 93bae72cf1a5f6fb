# FORWARD
# ruff: noqa
# mypy: implicit-reexport
from .jax_patterns import CUSTOM_PARTITIONING as CUSTOM_PARTITIONING
from .jax_patterns import INSPECT_SHARDING as INSPECT_SHARDING
from .jax_patterns import ANY_CALLBACK as ANY_CALLBACK
from .jax_patterns import HOST_CALLBACK as HOST_CALLBACK
from .jax_patterns import CALLBACK_NAMES as CALLBACK_NAMES
from .jax_patterns import DONATION_MARKS as DONATION_MARKS
from .jax_patterns import MAPPING_FILES as MAPPING_FILES
from .jax_patterns import CONTROL_FLOW as CONTROL_FLOW
from .jax_patterns import EQUINOX_JIT as EQUINOX_JIT
from .jax_patterns import NNX_JIT as NNX_JIT
from .jax_patterns import NATIVE_LIBRARIES as NATIVE_LIBRARIES
from .jax_patterns import jax_folder as jax_folder
from .jax_patterns import is_library as is_library
from .jax_patterns import installed_path as installed_path
from .jax_patterns import has_only_jaxs_own_calls as has_only_jaxs_own_calls
from .jax_patterns import calls_the_program as calls_the_program

# FORWARD
# ruff: noqa
# mypy: implicit-reexport
from .jax.versions import kernels_in as kernels_in
from .jax.versions import loads_recursively as has_any
from .jax.versions import known_crash as known_crash

"""Arrays, by content."""

from __future__ import annotations

import hashlib
import sys
from typing import Any

from ...jax.direct import values
from ...jax.direct.support import RefusalError

_MAX_BYTES = 2 << 30


def digest_of(array: Any) -> bytes:
    return hashlib.sha256(sys.modules["numpy"].ascontiguousarray(array).reshape(-1).view("u1")).digest()


class Arrays:
    """It serves all the walks of one call. JAX's arrays cannot change, and the call may donate them."""

    def __init__(self) -> None:
        self._of_jax: dict[int, tuple[Any, tuple[object, ...]]] = {}
        self._bytes: dict[int, int] = {}

    def _digest(self, array: Any, on_host: Any) -> bytes:
        self._bytes[id(array)] = array.nbytes
        if array.nbytes > 1 << 20 and sum(self._bytes.values()) > _MAX_BYTES:
            raise RefusalError("it can reach more than 2 GiB of arrays, which take too long to fingerprint")
        return digest_of(on_host(array))

    def of_jax(self, array: Any) -> tuple[object, ...]:
        if id(array) not in self._of_jax:
            parts = () if array.is_deleted() else (*values.placement_of(array), self._digest(array, values.on_host))
            self._of_jax[id(array)] = array, parts
        return self._of_jax[id(array)][1]

    def of_numpy(self, array: Any) -> tuple[object, ...]:
        plain = sys.modules["numpy"].ndarray.view(array, sys.modules["numpy"].ndarray)
        contents = plain.tolist() if plain.dtype.hasobject else self._digest(array, lambda _: plain)
        return plain.dtype, plain.shape, plain.strides, contents

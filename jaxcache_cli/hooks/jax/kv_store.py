"""JAX's key-value store, in which a name can be set only once. Every wait here is bounded.

Values travel as text. The calls that return bytes build them without the GIL on JAX 0.4.38, and can crash.
"""

from __future__ import annotations

import base64
import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from ...clock import time
from ...errors import JaxCacheError
from .versions import KV_PIECE_BYTES

# Releases of jaxcache that mean other things by these names must not see each other's.
_ROOT = "jaxcache/1"
# A wait inside the client is deaf to Ctrl-C.
_SLICE_SECONDS = 1.0
_ANSWER_SECONDS = 10.0
_CLOSING_SECONDS = 2.0


class CoordinationError(JaxCacheError):
    """JAX's coordination service failed, or the job has ended."""


class KeyValueStore:
    def __init__(self, client: Any) -> None:
        self._client = client
        self._users = 0
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def _calling(self, expected: str | None = None) -> Iterator[Any]:
        """Lend the client for one call. An error with the `expected` status only ends the block."""
        with self._changed:
            if (client := self._client) is None:
                raise CoordinationError("the job has ended")
            self._users += 1
        try:
            yield client
        except RuntimeError as error:
            if not (expected and str(error).startswith(expected)):
                raise CoordinationError(f"JAX's coordination service said {str(error).partition(':')[0]}") from error
        finally:
            with self._changed:
                self._users -= 1
                self._changed.notify_all()

    def close(self) -> None:
        """Wait for the calls under way, since a thread that is inside the client at exit aborts the process."""
        with self._changed:
            self._client = None
            self._changed.wait_for(lambda: not self._users, _CLOSING_SECONDS)

    def post(self, name: str, value: bytes = b"") -> bool:
        """Set a name. Return False if it is taken."""
        with self._calling("ALREADY_EXISTS") as client:
            client.key_value_set(f"{_ROOT}/{name}", base64.b64encode(value).decode())
            return True
        return False

    def post_for_jax(self, key: str, value: bytes) -> None:
        """Post an executable where a rank without the hooks waits for it: whole, and never deleted."""
        with self._calling("ALREADY_EXISTS") as client:
            client.key_value_set_bytes(key, value)

    def wait_for(self, name: str, seconds: float, is_in_vain: Callable[[], object] = lambda: False) -> bytes | None:
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            with self._calling("DEADLINE_EXCEEDED") as client:
                milliseconds = int(min(left, _SLICE_SECONDS) * 1000) + 1
                return base64.b64decode(client.blocking_key_value_get(f"{_ROOT}/{name}", milliseconds))
            if is_in_vain():
                break
        return None

    def agree(self, name: str, proposal: bytes) -> bytes:
        """The first proposal that any rank made."""
        if (agreed := proposal if self.post(name, proposal) else self.wait_for(name, _ANSWER_SECONDS)) is None:
            raise CoordinationError("JAX's coordination service did not answer in time")
        return agreed

    def names_in(self, folder: str) -> list[str]:
        """The names below a folder, at any depth. It reads their values too."""
        with self._calling() as client:
            return [
                name.removeprefix(f"{_ROOT}/{folder}/") for name, _ in client.key_value_dir_get(f"{_ROOT}/{folder}")
            ]

    def count_in(self, name: str, rank: int) -> int:
        """Count this rank under the name. Return how many have been counted, with this one."""
        with self._calling() as client:
            if hasattr(client, "key_value_increment"):
                return int(client.key_value_increment(f"{_ROOT}/{name}", 1))
        # Before JAX 0.7.2. It makes each rank read all the names.
        self.post(f"{name}/{rank}")
        return len(self.names_in(name))

    def remove(self, name: str) -> None:
        """Delete a name, with all that is below it."""
        with self._calling() as client:
            client.key_value_delete(f"{_ROOT}/{name}")

    def post_pieces(self, name: str, data: bytes) -> None:
        starts = range(0, len(data), KV_PIECE_BYTES)
        self.post(f"{name}/count/is", b"%d" % len(starts))
        for number, start in enumerate(starts):
            self.post(f"{name}/{number}", data[start : start + KV_PIECE_BYTES])

    def has_pieces(self, name: str) -> bool:
        return bool(self.names_in(f"{name}/count"))

    def wait_for_pieces(self, name: str, seconds: float) -> bytes | None:
        """What `post_pieces` posted. It waits `seconds` for each piece, so never gives up while they keep coming."""
        if (count := self.wait_for(f"{name}/count/is", seconds)) is None:
            return None
        pieces = []
        for number in range(int(count)):
            if (piece := self.wait_for(f"{name}/{number}", seconds)) is None:
                return None
            pieces.append(piece)
        return b"".join(pieces)

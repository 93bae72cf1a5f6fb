"""What a client needs in order to reach a bucket, beyond what obstore finds in the environment."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple


class Login:
    """One of obstore's credential providers. obstore would report any failure of it as a refusal by the bucket."""

    def __init__(self, provider: Any, describe: Callable[[Exception], str]) -> None:
        self.refresh_threshold = provider.refresh_threshold
        self.problem: str | None = None
        self._provider, self._describe = provider, describe

    def __call__(self) -> Any:
        try:
            credentials = self._provider()
        except Exception as error:
            self.problem = self._describe(error)
            raise
        self.problem = None
        return credentials


class Access(NamedTuple):
    source: str
    """Where the settings come from. It completes "Check ..."."""
    login: Login | None = None
    endpoint: str | None = None
    region: str | None = None

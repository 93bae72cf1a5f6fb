"""Names a string of a result without holding it. A hit finds it again among the live values, or in the code."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator
from functools import cached_property
from types import CodeType

from ..jax.direct.support import RefusalError
from .fingerprint.fingerprint import Fingerprint
from .fingerprint.rows import hashed


def _literals(constants: Iterable[object]) -> Iterator[str | bytes]:
    for each in constants:
        if isinstance(each, (str, bytes)):
            yield each
        elif isinstance(each, CodeType):
            yield from _literals((*each.co_consts, *each.co_names))
        elif isinstance(each, (tuple, frozenset)):
            yield from _literals(each)


class Texts:
    def __init__(self, fingerprint: Fingerprint) -> None:
        self._fingerprint = fingerprint
        self._by_name: dict[str, str | bytes] = {}

    @cached_property
    def _key(self) -> bytes:
        """It is never stored, so checking a guess against a name takes all that the fingerprint itself does."""
        return hashed(["texts", *self._fingerprint.rows])

    @cached_property
    def _live(self) -> dict[tuple[type, str | bytes], None]:
        """With their types, since comparing bytes with a string warns under `python -b`."""
        texts = (*self._fingerprint.texts, *_literals(self._fingerprint.codes))
        return dict.fromkeys((type(text), text) for text in texts)

    @cached_property
    def _unnamed(self) -> Iterator[str | bytes]:
        return (text for _, text in self._live)

    def _name(self, text: str | bytes) -> str:
        data = b"s" + text.encode(errors="surrogatepass") if isinstance(text, str) else b"b" + text
        return hashlib.blake2b(data, key=self._key, digest_size=16).hexdigest()

    def name_of(self, text: str | bytes) -> str:
        if (type(text), text) not in self._live:
            raise RefusalError("the static part of its result has a string that it made or read while tracing")
        return self._name(text)

    def named(self, name: str) -> str | bytes:
        while name not in self._by_name:
            if (text := next(self._unnamed, None)) is None:
                raise RefusalError("a string of its result is not among what it reads")
            self._by_name[self._name(text)] = text
        return self._by_name[name]

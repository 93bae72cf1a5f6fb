"""What all kinds of sidecar share: how they are listed, read, written, bounded and carried."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from typing import ClassVar, Generic, Protocol, TypeVar

from ...debug import swallowing
from ...errors import RefusedError
from ...keys.rekey import Destination
from ..backends.base import Store, read_or_empty
from ..parallel import each, over_connections

_END_OF_TIME = 16**16 - 1


class SidecarName(Protocol):
    """A parsed file name, which `str` spells out again."""

    @property
    def time_ns(self) -> int: ...


Name = TypeVar("Name", bound=SidecarName)
Value = TypeVar("Value")


def countdown(time_ns: int) -> str:
    """A time as a name holds it. It counts down, so that a bucket lists the newest first."""
    return f"{_END_OF_TIME - time_ns:016x}"


def time_of(digits: str) -> int:
    return _END_OF_TIME - int(digits, 16)


class SidecarStore(ABC, Generic[Name, Value]):
    """The sidecars of one kind in one store. New contents get a new name, so a bucket needs no right to replace."""

    # What each kind declares.

    kind: ClassVar[str]
    """Its field in a bundle's manifest, and its name in messages."""
    folder: ClassVar[str]
    max_file_bytes: ClassVar[int]
    max_bundle_bytes: ClassVar[int]
    holds_keys: ClassVar[bool] = False
    """Whether its contents change with its entries' keys. If so, `add_imported` changes them."""
    holds_portable_ids: ClassVar[bool] = False

    @staticmethod
    @abstractmethod
    def parse_name(text: str) -> Name | None:
        """Parse a file's name. None for a later version's too, which is thus left alone."""

    @staticmethod
    @abstractmethod
    def decode(name: Name, data: bytes) -> Value | None:
        """A file's contents, or None if it is damaged."""

    @staticmethod
    @abstractmethod
    def encode(value: Value) -> bytes: ...

    @abstractmethod
    def trim(self) -> None:
        """Remove the oldest of those beyond the kind's bounds."""

    @abstractmethod
    def remove_useless(self, keys: Collection[str]) -> None:
        """Trim, and remove those whose entries are gone. `keys` are the entries that are left."""

    @abstractmethod
    def to_fetch(self, prefix: str, home: str) -> list[Name]:
        """The names that start with `prefix` and are worth a download to a program in the checkout `home`."""

    @abstractmethod
    def to_export(self, keys: Collection[str]) -> dict[Name, Value]:
        """The files to pack or push with these entries. They tell nothing of any other."""

    @abstractmethod
    def add_imported(self, files: Mapping[Name, Value], new_keys: Mapping[str, str], destination: Destination) -> None:
        """Add those whose entries have arrived. `new_keys` has these entries' keys, by old key and by portable id."""

    # What a kind may do differently.

    def to_import(self, keys: Collection[str]) -> dict[Name, Value]:
        """The files to pull or relocate with these entries, for `add_imported` to choose from."""
        return self.to_export(keys)

    def add(self, name: Name, value: Value) -> None:
        self._store.write_new(f"{self.folder}/{name}", self.encode(value))

    def upload(self, name: Name, value: Value) -> None:
        """Add one to a remote for a running program, which cannot wait for a `trim` there."""
        self.add(name, value)

    # What all kinds share.

    def __init__(self, store: Store) -> None:
        self._store = store

    @classmethod
    def parse_names(cls, texts: Iterable[str]) -> list[Name]:
        """Those of the names that are this kind's, the newest first."""
        return sorted(filter(None, map(cls.parse_name, texts)), key=lambda name: -name.time_ns)

    @classmethod
    def decode_each(cls, files: Mapping[str, bytes]) -> dict[Name, Value]:
        """The contents of files that came in a bundle or a message, less those that are damaged or too new."""
        named = ((name, data) for text, data in files.items() if (name := cls.parse_name(text)))
        return {name: value for name, data in named if (value := cls.decode(name, data))}

    @classmethod
    def encode_each(cls, files: Mapping[Name, Value]) -> dict[str, bytes]:
        return {str(name): cls.encode(value) for name, value in files.items()}

    def names(self, prefix: str) -> list[Name]:
        return self.parse_names(self._store.names_starting(self.folder, prefix))

    def every_name(self) -> list[Name]:
        return self.parse_names(self._store.names(self.folder))

    def read(self, name: Name) -> Value | None:
        """Its contents, or None if it is damaged or has gone."""
        data = read_or_empty(self._store, f"{self.folder}/{name}", self.max_file_bytes)
        return self.decode(name, data) if data else None

    def read_each(self, names: list[Name]) -> dict[Name, Value]:
        values = over_connections(each(self.read), names) if names else []
        return {name: value for name, value in zip(names, values, strict=True) if value}

    def every(self) -> dict[Name, Value]:
        return self.read_each(self.every_name())

    def remove(self, names: Iterable[Name]) -> None:
        with swallowing(RefusedError):  # These credentials may not delete.
            for name in names:
                with swallowing(OSError):  # In a sticky folder it may be another user's.
                    self._store.delete(f"{self.folder}/{name}")

"""A key that `explain` or `diff` was asked about, and what its executable reveals."""

from __future__ import annotations

from functools import cached_property

from ...errors import FormatError, MissingError, UnsupportedError
from ...explainer.evidence import Evidence
from ...explainer.stablehlo import Slot
from ...formats import releases
from ...formats.arrays import Array
from ...formats.executable import Executable, read_executable
from ...keys.names import is_key
from ...store.entries import EntryStore
from ...store.listing import Entry
from ...words import count
from ...workers.new_releases import ensure_known, learn
from ..inspect.artifact import open_entry
from ..resolve import resolve_in

GET_A_RECORD = "Run the program once under `jaxcache run` to record the rest, even if it hits."


class Subject:
    """A key that was asked about: its record if it has one, and its executable if that is needed."""

    def __init__(self, cache: EntryStore, text: str, python: str | None = None) -> None:
        self.evidence, self._cache, self.problem = Evidence(cache.place), cache, None
        self._python = python
        self.entry: Entry | None = None
        try:
            self.entry = resolve_in(cache, text)
        except MissingError:
            # `why` names keys that were never stored or are gone, and the history still has those.
            self.record = self.evidence.note(text) if is_key(text) else None
            if self.record is None:
                raise
            self.key, self.problem = text, "This key has no entry now. What is shown is from the history."
            return
        self.key = self.entry.key
        try:
            self.record = cache.record(self.key)
        except FormatError as error:
            self.record, self.problem = None, f"Its record is damaged: {error}. `jaxcache verify --fix` removes it."
        except UnsupportedError as error:
            self.record, self.problem = None, str(error)

    def learn_release(self) -> str | None:
        """Make sure that its compile options can be named. Return a caveat if they cannot."""
        if self.record:
            return ensure_known(self.record.header["jaxlib"], self._python)
        facts = self.revealed[0]
        if facts.options and (possible_releases(facts) or [releases.newest()])[-1] == releases.newest():
            learn(None, self._python)
        return None

    @cached_property
    def revealed(self) -> tuple[Executable, str | None]:
        """The executable's facts, and the entry's codec."""
        if self.entry is None:
            return Executable(), None
        try:
            artifact = open_entry(self._cache, self.entry)
        except (FormatError, UnsupportedError) as error:
            self.problem = str(error)
            return Executable(), None
        return read_executable(artifact.content), artifact.codec


def as_slots(arrays: list[Array] | None) -> list[Slot]:
    return [Slot(array.name, array.type, array.sharding, bool(array.donated)) for array in arrays or ()]


def possible_releases(facts: Executable) -> list[str]:
    try:
        return releases.estimate_release(facts.options) if facts.options else []
    except (FormatError, UnsupportedError):
        return []


def describe_target_devices(facts: Executable) -> str | None:
    if not facts.devices:
        return None
    target = [
        f"compute capability {value}" if name == "compute_capability" else value
        for name, value in (facts.target or {}).items()
        if name not in ("features", "triple", "libtpu")
    ]
    devices = count(facts.devices, f"{facts.platform} device" if facts.platform else "device")
    return f"runs on {devices}" + (f" ({', '.join(target)})" if target else "")

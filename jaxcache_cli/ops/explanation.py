"""`explain` and `diff`."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

from ..errors import FormatError, MissingError, UnsupportedError
from ..formats import entry as entry_format
from ..formats import options, releases
from ..formats.arrays import Array
from ..formats.executable import Executable, read_executable
from ..keys import compare, compare_programs
from ..keys.change import Change
from ..keys.describe import describe_arguments, describe_components, describe_options
from ..keys.names import function_of, is_key, module_of
from ..keys.program import Slot
from ..keys.record import COMPONENTS, Record
from ..store.entries import Entry, EntryStore
from ..units import count
from .inspection import open_entry
from .relatives import Evidence
from .resolve import resolve_in

_GET_A_RECORD = "Run the program once under `jaxcache run` to record the rest, even if it hits."


@dataclass(frozen=True)
class Component:
    name: str
    source: str
    digest: str | None
    summary: str | None


@dataclass(frozen=True)
class Explanation:
    key: str
    recorded: bool
    key_verified: bool
    components: list[Component]
    nearest: str | None
    changes: list[Change]
    note: str | None


@dataclass(frozen=True)
class Difference:
    keys: list[str]
    recorded: list[bool]
    changes: list[Change]
    note: str | None


class Subject:
    """A key that was asked about: its record if it has one, and its executable if that is needed."""

    def __init__(self, cache: EntryStore, text: str) -> None:
        self.evidence, self._cache, self.problem = Evidence(cache.place), cache, None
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


def _slots(arrays: list[Array] | None) -> list[Slot]:
    return [Slot(array.name, array.type, array.sharding, bool(array.donated)) for array in arrays or ()]


def _estimate(facts: Executable) -> list[str]:
    try:
        return releases.estimate_release(facts.options) if facts.options else []
    except (FormatError, UnsupportedError):
        return []


def _devices(facts: Executable) -> str | None:
    if not facts.devices:
        return None
    target = [value for name, value in (facts.target or {}).items() if name not in ("features", "triple", "libtpu")]
    devices = count(facts.devices, f"{facts.platform} device" if facts.platform else "device")
    return f"runs on {devices}" + (f" ({', '.join(target)})" if target else "")


def _revealed_summaries(subject: Subject) -> dict[str, str | None]:
    facts, codec = subject.revealed
    versions = _estimate(facts)
    summaries: dict[str, str | None] = {"accelerator_config": _devices(facts)}
    if facts.parameters is not None:
        summaries["computation"] = (
            f"{function_of(module_of(subject.key))} of {describe_arguments(_slots(facts.parameters))}"
        )
    if facts.options and versions:
        summaries["jaxlib_version"] = f"about {releases.describe_estimate(versions)} (an estimate, from its options)"
        summaries["compile_options"] = describe_options(facts.options, versions, "cache path (hashed up to JAX 0.10.2)")
    elif facts.options and (path := options.cache_path(facts.options)):
        summaries["compile_options"] = f"defaults not known for its release; cache path {path}"
    if codec:
        summaries["compression"] = f"{codec} bytes" + " (so zstandard, unless Python 3.14 wrote it)" * (
            codec == entry_format.ZSTD
        )
    return summaries


def explain(subject: Subject) -> Explanation:
    record = subject.record
    if record is None:
        revealed = _revealed_summaries(subject)
        components = [
            Component(name, "executable" if revealed.get(name) else "unknown", None, revealed.get(name))
            for name in COMPONENTS
        ]
        note = (
            subject.problem
            or f"This entry has no record, so only what its executable reveals is known. {_GET_A_RECORD}"
        )
        return Explanation(subject.key, False, False, components, None, [], note)
    summaries, digests = describe_components(record), record.header["digests"]
    components = [
        Component(name, "recorded", digests.get(name), summaries.get(name, "not one that this version knows"))
        for name in dict.fromkeys([*COMPONENTS, *digests])
    ]
    relative = subject.evidence.nearest(record, math.inf, {"run": None, "rank": 0})
    is_proven = record.proves_key()
    doubt = "The components do not hash to the key." if record.has_module else "Its module was too large to record."
    return Explanation(
        key=subject.key,
        recorded=True,
        key_verified=is_proven,
        components=components,
        nearest=relative.key if relative else None,
        changes=relative.changes if relative else [],
        note=subject.problem or (None if is_proven else doubt),
    )


def _version(record: Record | None, facts: Executable) -> tuple[set[str], str | None]:
    if record:
        return {record.header["jaxlib"]}, record.header["jaxlib"]
    versions = _estimate(facts)
    return set(versions), f"about {releases.describe_estimate(versions)} (an estimate)"


def _revealed_changes(first: Subject, second: Subject) -> list[Change]:
    (old, old_codec), (new, new_codec) = first.revealed, second.revealed
    (old_versions, was), (new_versions, now) = _version(first.record, old), _version(second.record, new)
    changes = []
    is_upgraded = bool(old_versions and new_versions and not old_versions & new_versions)
    if is_upgraded:
        changes.append(Change("jaxlib_version", "jaxlib-version", f"jaxlib changed from {was} to {now}"))
    shared = (old.target or {}).keys() & (new.target or {}).keys()
    is_other_target = any((old.target or {})[name] != (new.target or {})[name] for name in shared)
    if old.platform and new.platform and (old.platform != new.platform or is_other_target):
        was, now = _devices(old), _devices(new)
        message = f"it {was}, and the other {now}" if was != now else "the devices' features or runtime differ"
        changes.append(Change("accelerator_config", "devices", message))
    is_comparable = old.options and new.options and not changes
    if is_comparable:
        changes += compare.option_changes(old.options or b"", new.options or b"")
    if old.parameters is not None and new.parameters is not None:
        before, after = _slots(old.parameters), _slots(new.parameters)
        changes += compare_programs.signature_changes(*map(compare_programs.types_by_name, (before, after)))
        # Releases write the same sharding in different ways.
        placement = compare_programs.placement_changes(before, after, [], [])
        changes += [change for change in placement if change.reason != "sharding" or not is_upgraded]
    if old_codec and new_codec and old_codec != new_codec:
        changes.append(compare.codec_change(old_codec, new_codec))
    if is_comparable:
        changes += compare.path_changes(old.options or b"", new.options or b"")
    return changes or [Change("computation", "unknown", "their executables do not show what differs")]


def diff(first: Subject, second: Subject) -> Difference:
    keys, recorded = [first.key, second.key], [first.record is not None, second.record is not None]
    if first.key == second.key:
        return Difference(keys, recorded, [], "They are the same key.")
    is_same_name = function_of(module_of(first.key)) == function_of(module_of(second.key))
    notes = [first.problem, second.problem, None if is_same_name else "They are of different functions."]
    if first.record and second.record:
        changes = compare.compare(first.record, second.record)
    else:
        changes = _revealed_changes(first, second)
        notes.append(f"Without both records, only the executables were compared. {_GET_A_RECORD}")
    return Difference(keys, recorded, changes, " ".join(dict.fromkeys(filter(None, notes))) or None)

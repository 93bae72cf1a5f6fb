"""`explain`: what a key is made of, from its record or else from its executable."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from ..errors import FormatError, MissingError, UnsupportedError
from ..explainer.components import describe_arguments, describe_components, describe_options
from ..explainer.evidence import Evidence
from ..explainer.relatives import RelativeSearch, Requester
from ..explainer.wording import Change, as_changes
from ..formats import entry as entry_format
from ..formats import options, releases
from ..formats.executable import Executable, read_executable
from ..keys.names import function_of, is_key, module_of
from ..keys.record import COMPONENTS
from ..keys.signature import Argument, Signature
from ..store.entries import EntryStore
from ..store.listing import Entry
from ..words import count
from ..workers.interpreter import ensure_known, learn_release
from .catalog import Catalog
from .inspect import open_entry
from .resolve import resolve_in

GET_A_RECORD = "Run the program once under `jaxcache run` to record the rest, even if it hits."
_PATH_NOTES = {True: "hashed cache path", False: "unhashed cache path", None: "cache path"}


@dataclass(frozen=True)
class Component:
    name: str
    source: Literal["recorded", "executable", "unknown"]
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
    projects: list[str]
    """The names of those that have used it."""
    project_labels: list[str] = field(repr=False)


class KeyInfo:
    """A key that was asked about: its record if it has one, and its executable if that is needed."""

    def __init__(self, cache: EntryStore, text: str, python: str | None = None) -> None:
        self.evidence, self._cache, self.problem = Evidence(cache.place), cache, None
        self._python, self._catalog = python, Catalog(cache)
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
    def projects(self) -> tuple[list[str], list[str]]:
        """The projects that have used it: their names, and labels that tell namesakes apart."""
        ids = self._catalog.owners([self.entry])[0].ids if self.entry else ()
        return list(map(self._catalog.name, ids)), list(map(self._catalog.labels().__getitem__, ids))

    def learn_release(self) -> str | None:
        """Make sure that its compile options can be named. Return a caveat if they cannot."""
        if self.record:
            return ensure_known(self.record.header["jaxlib"], self._python)
        facts = self.executable[0]
        if facts.options and (possible_releases(facts) or [releases.newest()])[-1] == releases.newest():
            learn_release(None, self._python)
        return None

    @cached_property
    def executable(self) -> tuple[Executable, str | None]:
        """The executable's facts, and the entry's codec."""
        if self.entry is None:
            return Executable(), None
        try:
            artifact = open_entry(self._cache, self.entry)
        except (FormatError, UnsupportedError) as error:
            self.problem = str(error)
            return Executable(), None
        return read_executable(artifact.content), artifact.codec


def signature_of_executable(facts: Executable) -> Signature | None:
    if facts.parameters is None:
        return None
    return Signature(tuple(Argument(a.name, a.type, a.sharding, bool(a.donated)) for a in facts.parameters))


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


def _summaries_from_executable(info: KeyInfo) -> dict[str, str | None]:
    facts, codec = info.executable
    versions = possible_releases(facts)
    summaries: dict[str, str | None] = {"accelerator_config": describe_target_devices(facts)}
    if signature := signature_of_executable(facts):
        summaries["computation"] = f"{function_of(module_of(info.key))} of {describe_arguments(signature.arguments)}"
    if facts.options and versions:
        summaries["jaxlib_version"] = f"about {releases.describe_estimate(versions)} (an estimate, from its options)"
        path_note = _PATH_NOTES[releases.hashes_path(facts.options, versions)]
        summaries["compile_options"] = describe_options(facts.options, versions, path_note)
    elif facts.options and (path := options.cache_path(facts.options)):
        summaries["compile_options"] = f"defaults not known for its release; cache path {path}"
    if codec:
        label = " (so zstandard, unless Python 3.14 wrote it)" if codec == entry_format.ZSTD else ""
        summaries["compression"] = f"{codec} bytes{label}"
    return summaries


def explain_key(info: KeyInfo) -> Explanation:
    record, caveat = info.record, info.learn_release()
    if record is None:
        summaries = _summaries_from_executable(info)
        components = [
            Component(name, "executable" if summaries.get(name) else "unknown", None, summaries.get(name))
            for name in COMPONENTS
        ]
        note = info.problem or f"This entry has no record, so only what its executable reveals is known. {GET_A_RECORD}"
        return Explanation(info.key, False, False, components, None, [], note, *info.projects)
    recorded, digests = describe_components(record), record.header["digests"]
    components = [
        Component(name, "recorded", digests.get(name), recorded.get(name, "not one that this version knows"))
        for name in dict.fromkeys([*COMPONENTS, *digests])
    ]
    relative = RelativeSearch(info.evidence, record, Requester()).nearest()
    is_proven = record.proves_key()
    doubt = "The components do not hash to the key." if record.has_module else "Its module was too large to record."
    return Explanation(
        key=info.key,
        recorded=True,
        key_verified=is_proven,
        components=components,
        nearest=relative.key if relative else None,
        changes=as_changes(relative.differences, record.header) if relative else [],
        note=" ".join(filter(None, [info.problem or (None if is_proven else doubt), caveat])) or None,
        projects=info.projects[0],
        project_labels=info.projects[1],
    )

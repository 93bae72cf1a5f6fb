"""`explain`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from ...explainer.components import describe_arguments, describe_components, describe_options
from ...explainer.phrases import Change, as_changes
from ...explainer.relatives import Asker, nearest
from ...formats import entry as entry_format
from ...formats import options, releases
from ...keys.names import function_of, module_of
from ...keys.record import COMPONENTS
from .subject import GET_A_RECORD, Subject, as_slots, describe_target_devices, possible_releases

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


def _revealed_summaries(subject: Subject) -> dict[str, str | None]:
    facts, codec = subject.revealed
    versions = possible_releases(facts)
    summaries: dict[str, str | None] = {"accelerator_config": describe_target_devices(facts)}
    if facts.parameters is not None:
        summaries["computation"] = (
            f"{function_of(module_of(subject.key))} of {describe_arguments(as_slots(facts.parameters))}"
        )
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


def explain(subject: Subject) -> Explanation:
    record, caveat = subject.record, subject.learn_release()
    if record is None:
        revealed = _revealed_summaries(subject)
        components = [
            Component(name, "executable" if revealed.get(name) else "unknown", None, revealed.get(name))
            for name in COMPONENTS
        ]
        note = (
            subject.problem or f"This entry has no record, so only what its executable reveals is known. {GET_A_RECORD}"
        )
        return Explanation(subject.key, False, False, components, None, [], note)
    summaries, digests = describe_components(record), record.header["digests"]
    components = [
        Component(name, "recorded", digests.get(name), summaries.get(name, "not one that this version knows"))
        for name in dict.fromkeys([*COMPONENTS, *digests])
    ]
    relative = nearest(subject.evidence, record, Asker())
    is_proven = record.proves_key()
    doubt = "The components do not hash to the key." if record.has_module else "Its module was too large to record."
    return Explanation(
        key=subject.key,
        recorded=True,
        key_verified=is_proven,
        components=components,
        nearest=relative.key if relative else None,
        changes=as_changes(relative.differences, record.header) if relative else [],
        note=" ".join(filter(None, [subject.problem or (None if is_proven else doubt), caveat])) or None,
    )

"""`diff`: what makes two keys differ, from their records or else from their executables."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..explainer import compare
from ..explainer.programs.signatures import compare_arguments, compare_placements
from ..explainer.reasons import Delta, Difference, What
from ..explainer.wording import Change, as_changes
from ..formats import releases
from ..formats.executable import Executable, platforms_differ, targets_differ
from ..keys.names import function_of, module_of
from ..keys.record import Record
from .explain import GET_A_RECORD, KeyInfo, describe_target_devices, possible_releases, signature_of_executable


@dataclass(frozen=True)
class Comparison:
    keys: list[str]
    recorded: list[bool]
    changes: list[Change]
    note: str | None
    projects: list[list[str]] = field(repr=False)


def _version(record: Record | None, facts: Executable) -> tuple[set[str], str | None]:
    if record:
        return {record.header["jaxlib"]}, record.header["jaxlib"]
    versions = possible_releases(facts)
    return set(versions), f"about {releases.describe_estimate(versions)} (an estimate)"


def _compare_executables(first: KeyInfo, second: KeyInfo) -> list[Difference]:
    (old, old_codec), (new, new_codec) = first.executable, second.executable
    (old_versions, was), (new_versions, now) = _version(first.record, old), _version(second.record, new)
    changes = []
    is_upgraded = bool(old_versions and new_versions and not old_versions & new_versions)
    if is_upgraded:
        changes.append(Difference("jaxlib_version", "jaxlib-version", [Delta(What.JAXLIB_ESTIMATE, None, was, now)]))
    is_other_target = targets_differ(old.target or {}, new.target or {})
    if old.platform and new.platform and (platforms_differ(old.platform, new.platform) or is_other_target):
        was, now = describe_target_devices(old), describe_target_devices(new)
        delta = Delta(What.TARGET, None, was, now) if was != now else Delta(What.TARGET_FEATURES)
        changes.append(Difference("accelerator_config", "devices", [delta]))
    is_comparable = old.options and new.options and not changes
    if is_comparable:
        changes += compare.compare_options(old.options or b"", new.options or b"")
    if (before := signature_of_executable(old)) and (after := signature_of_executable(new)):
        changes += compare_arguments(before, after)
        # Releases write the same sharding in different ways.
        placement = compare_placements(before, after)
        changes += [change for change in placement if change.reason != "sharding" or not is_upgraded]
    if old_codec and new_codec and old_codec != new_codec:
        changes.append(compare.other_codec(old_codec, new_codec))
    if is_comparable and releases.hashes_path(new.options or b"", old_versions | new_versions):
        changes += compare.compare_paths(old.options or b"", new.options or b"")
    return changes or [Difference("computation", "unknown", [Delta(What.EXECUTABLE)])]


def diff(first: KeyInfo, second: KeyInfo) -> Comparison:
    keys, recorded = [first.key, second.key], [first.record is not None, second.record is not None]
    projects = [first.projects[1], second.projects[1]]
    if first.key == second.key:
        return Comparison(keys, recorded, [], "They are the same key.", projects)
    is_same_name = function_of(module_of(first.key)) == function_of(module_of(second.key))
    notes = [first.problem, second.problem, None if is_same_name else "They are of different functions."]
    notes += [first.learn_release(), second.learn_release()]
    if first.record and second.record:
        changes = compare.compare(first.record, second.record)
    else:
        changes = _compare_executables(first, second)
        notes.append(f"Without both records, only the executables were compared. {GET_A_RECORD}")
    return Comparison(
        keys,
        recorded,
        as_changes(changes, second.record.header if second.record else None),
        " ".join(dict.fromkeys(filter(None, notes))) or None,
        projects,
    )

"""The facts that a serialized executable reveals. What cannot be read is None."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from ..errors import FormatError, JaxCacheError, UnsupportedError
from . import hlo
from .container import Container, open_container, split_header
from .hlo import Array
from .wire import Message, decode_text

T = TypeVar("T")

# Only what has been seen in a real entry is named.
_TPU_CHIPS = {(4, "lite"): "v5e"}


@dataclass(frozen=True)
class MemoryUse:
    """The bytes that a program needs on each device."""

    argument_bytes: int | None = None
    output_bytes: int | None = None
    temp_bytes: int | None = None


@dataclass
class Executable:
    module: str | None = None
    platform: str | None = None
    target: dict[str, str] | None = None
    devices: int | None = None
    parameters: list[Array] | None = None
    results: list[Array] | None = None
    memory: MemoryUse = field(default_factory=MemoryUse)
    custom_calls: list[str] | None = None
    operations: dict[str, int] | None = None
    constants: list[hlo.Constant] | None = None
    sources: list[hlo.SourceLine] | None = None
    bytes_by_part: dict[str, int] | None = None
    options: bytes | None = field(default=None, repr=False)
    unread: list[str] = field(default_factory=list)
    """Why some facts are missing."""


def read_executable(executable: memoryview, *, with_instructions: bool = True) -> Executable:
    """Read all the facts that can be read. The instructions are what takes the time."""
    facts = Executable()

    def attempt(read: Callable[[], T]) -> T | None:
        try:
            return read()
        except (FormatError, UnsupportedError) as error:
            if str(error) not in facts.unread:
                facts.unread.append(str(error))
            return None

    container = attempt(lambda: open_container(executable))
    module = attempt(lambda: container.module.child(1)) if container else None
    if container is None or module is None:
        facts.module = attempt(lambda: Message(split_header(executable)[0]).text(7)) or None
        return facts
    facts.module = attempt(lambda: module.text(1)) or None
    facts.options = bytes(container.options) or None
    facts.platform = attempt(lambda: container.platform)
    facts.target = attempt(lambda: _target(container, facts.platform)) or None
    if layout := attempt(lambda: replicas_and_partitions(container)):
        facts.devices = layout[0] * layout[1]
        partitioned, memory = layout[1] > 1, _default_memory(executable, facts.platform)
        facts.parameters = attempt(lambda: hlo.read_parameters(module, partitioned, memory))
        facts.results = attempt(lambda: hlo.read_results(module, partitioned, memory))
    facts.memory = attempt(lambda: _memory(container)) or MemoryUse()
    facts.sources = attempt(lambda: hlo.read_sources(module))
    if with_instructions and (found := attempt(lambda: hlo.scan_instructions(module))):
        facts.custom_calls = sorted(found.custom_calls)
        facts.operations = dict(found.operations.most_common())
        facts.constants = found.constants
        facts.bytes_by_part = attempt(lambda: _bytes_by_part(container, facts.platform, found, len(executable)))
    return facts


def check_structure(executable: memoryview) -> None:
    """Parse all of it. Raises FormatError for damage, and UnsupportedError where the layout is not known."""
    container = open_container(executable)
    Message(split_header(executable)[0])
    Message(container.options).child(3, 3)
    container.module.child(2, 14)
    hlo.check_instructions(container.module.child(1))
    _memory(container)


def platform_of(executable: memoryview) -> str | None:
    try:
        return open_container(executable).platform
    except JaxCacheError:
        return None


def platforms_differ(first: str, second: str) -> bool:
    """Whether they are known to differ. The platform "gpu" is one whose vendor is not known."""
    return first != second and {first, second} not in ({"gpu", "cuda"}, {"gpu", "rocm"})


def targets_differ(first: Mapping[str, object], second: Mapping[str, object]) -> bool:
    """Whether they differ in something that both state."""
    return any(first[name] != second[name] for name in first.keys() & second.keys())


def replicas_and_partitions(container: Container) -> tuple[int, int] | None:
    for source in (container.module.child(2), Message(container.options).child(3)):
        if source.integer(4) > 0 and source.integer(5) > 0:
            return source.integer(4), source.integer(5)
    return None


def _default_memory(executable: memoryview, platform: str | None) -> str | None:
    # A CPU's was "unpinned_host" up to JAX 0.6.2, and only the header from 0.9.2 shows that an entry is later.
    return "device" if platform not in ("cpu", None) or split_header(executable)[0] else None


def _target(container: Container, platform: str | None) -> dict[str, str]:
    native, target = container.native, {}
    if platform == "cpu":
        machine = native.child(9)
        features = (name.lstrip("+") for name in machine.text(3).split(",") if not name.startswith("-"))
        target = {"triple": machine.text(1), "cpu": machine.text(2), "features": ",".join(features)}
    elif platform == "cuda":
        capability = native.child(6, 1)
        if capability:
            target["compute_capability"] = f"{capability.integer(1)}.{capability.integer(2)}"
        elif match := re.search(rb"\.target sm_(\d+)(\d)", native.blob(3)[:1024]):
            target["compute_capability"] = f"{decode_text(match[1])}.{decode_text(match[2])}"
        target["device"] = native.child(17, 8).text(7)
    elif platform == "rocm":
        target["architecture"] = native.child(6, 2).text(1)
    elif platform == "tpu":
        if chip := native.child(5, 6):
            code = chip.integer(1), chip.text(2)
            target["chip"] = _TPU_CHIPS.get(code, f"version code {code[0]} {code[1]}".strip())
        target["libtpu"] = native.text(9).strip()
    return {name: value for name, value in target.items() if value}


def _memory(container: Container) -> MemoryUse:
    if container.tpu_metadata is not None:
        spaces = container.tpu_metadata.child(12).children(1)
        if not spaces:
            return MemoryUse()
        return MemoryUse(sum(space.integer(5) for space in spaces), sum(space.integer(6) for space in spaces))
    if 2 not in container.native:
        return MemoryUse()
    arguments = outputs = temporaries = 0
    for allocation in container.native.child(2).children(3):
        size = allocation.integer(2)
        arguments += size * bool(allocation.integer(5))
        outputs += size * bool(allocation.integer(7))
        temporaries += size * (not any(allocation.integer(flag) for flag in (3, 5, 7, 12)))
    return MemoryUse(arguments, outputs, temporaries)


def _bytes_by_part(container: Container, platform: str | None, found: hlo.Instructions, total: int) -> dict[str, int]:
    """Each part's size once unpacked. Riegeli compresses, so they can add up to more than the executable."""
    native = container.native
    parts = {
        "HLO module": container.module.size(1) - found.constant_bytes,
        "large constants": found.constant_bytes,
        "options": len(container.options) + container.module.size(2),
    }
    if platform == "cpu":
        parts |= {"machine code": native.size(4) + native.size(8), "thunks": native.size(6), "buffers": native.size(2)}
    elif platform in ("cuda", "rocm", "gpu"):
        parts |= {"machine code": native.size(3) + native.size(4), "thunks": native.size(13), "buffers": native.size(2)}
        parts["large constants"] += native.size(12)
    parts["program and metadata" if platform == "tpu" else "other"] = total - sum(parts.values())
    return {name: size for name, size in sorted(parts.items(), key=lambda part: -part[1]) if size > 0}

"""`fingerprint`: the part of JAX's keys that comes from the environment."""

from __future__ import annotations

import re
from dataclasses import dataclass

from ..encoding import Json, digest, to_json
from ..explainer.components import describe_backend, describe_components, describe_devices
from ..formats import options
from ..keys.record import Record
from ..workers.interpreter import probe
from ..workers.new_releases import ensure_known


@dataclass(frozen=True)
class Fingerprint:
    fingerprint: str
    parts: dict[str, str]
    python: str


def fingerprint(python: str, environment: dict[str, str], config: Json) -> Fingerprint:
    found = probe(python, with_devices=True, environment=environment, config=config, needing="previews")
    record = Record.decode(bytes.fromhex(found["record"]))
    # The path is left out because `unpack` and the hooks see past it.
    hashed = record.components | {"compile_options": options.with_cache_path(record.components["compile_options"], ".")}
    everything = to_json([[digest(value) for value in hashed.values()], found["devices"]["kinds"], found["codec"]])
    ensure_known(found["jaxlib"], python)
    summaries = describe_components(record)
    parts = {
        "jaxlib": found["jaxlib"],
        "backend": describe_backend(record),
        "devices": describe_devices(found["devices"]),
        "accelerator_config": record.header["digests"]["accelerator_config"],
        "xla_flags": summaries["xla_flags"],
        "compile_options": summaries["compile_options"].partition("; cache path")[0],
        "codec": found["codec"],
    }
    version = re.sub(r"[^\w.]", "_", found["jaxlib"])
    return Fingerprint(f"jaxlib{version}-{found['platform']}-{digest(everything)[:16]}", parts, python)

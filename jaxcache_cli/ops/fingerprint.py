"""`fingerprint`: the part of JAX's keys that comes from the environment."""

from __future__ import annotations

import re
from dataclasses import dataclass

from ..encoding import digest, to_json
from ..explainer.components import describe_backend, describe_changed_options, describe_components, describe_devices
from ..formats import options
from ..workers.interpreter import ensure_known, probe
from ..workers.protocol import JaxConfig


@dataclass(frozen=True)
class EnvironmentFingerprint:
    fingerprint: str
    parts: dict[str, str | None]
    python: str


def fingerprint(python: str, config: JaxConfig) -> EnvironmentFingerprint:
    here = probe(python, config=config, needing="previews")
    jaxlib, codec, devices = here.jax["jaxlib"], here.jax["codec"], here.backend["devices"]
    record = here.trivial_record()
    # The path is left out because `unpack` and the hooks see past it.
    hashed = record.components | {"compile_options": options.with_cache_path(record.components["compile_options"], ".")}
    everything = to_json([[digest(value) for value in hashed.values()], devices["kinds"], codec])
    ensure_known(jaxlib, python)
    parts = {
        "jaxlib": jaxlib,
        "backend": describe_backend(record),
        "devices": describe_devices(devices),
        "accelerator_config": record.header["digests"]["accelerator_config"],
        "xla_flags": describe_components(record)["xla_flags"],
        "compile_options": describe_changed_options(record.components["compile_options"], [jaxlib]),
        "codec": codec,
    }
    version = re.sub(r"[^\w.]", "_", jaxlib)
    text = f"jaxlib{version}-{here.backend['platform']}-{digest(everything)[:16]}"
    return EnvironmentFingerprint(text, parts, python)

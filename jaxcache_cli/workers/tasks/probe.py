"""The tasks that ask what this interpreter's JAX is, and what it puts in keys."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path

from ...hooks.capture.record import describe_devices, platform_name
from ...hooks.jax import capabilities, compiling, state
from ...hooks.jax.call import uncacheable
from ...hooks.jax.names import UnrecognisedError
from ...hooks.jax.patches import patches
from ...hooks.jax.spellings import NATIVE_LIBRARIES
from ...hooks.jax.state import DIRECTORY, ENABLED, MAX_SIZE, SIZE_THRESHOLD, TIME_THRESHOLD, set_setting, setting
from ...hooks.preview import preview
from ..protocol import Backend, DefaultOptions, Nothing, Probe, ProbeArguments
from .setting_up import apply_config, import_jax


def probe(asked: ProbeArguments) -> Iterator[Probe]:
    """Without devices it starts no backend, so it works on a login node and takes no accelerator's memory."""
    apply_config(asked["config"])
    versions = state.versions()
    found = Probe(
        python=sys.executable,
        jax=versions.jax,
        jaxlib=versions.jaxlib,
        build=versions.build,
        settings={name: setting(name) for name in (ENABLED, MAX_SIZE, TIME_THRESHOLD, SIZE_THRESHOLD)},
        packages=[name for name in ("filelock", "zstandard") if importlib.util.find_spec(name)],
        codec=state.stock_codec(),
        lost=capabilities.losses(),
        label=state.codec_label() if capabilities.has("rekeying") else None,
        backend=None,
    )
    if asked["with_devices"]:
        backend, record = state.get_backend(), None
        problem = uncacheable(backend)
        try:
            record = _trivial_record().hex() if capabilities.has("previews") and not problem else None
        except UnrecognisedError as error:
            found["lost"] = capabilities.without_keys(str(error))
        found["backend"] = Backend(
            platform=platform_name(backend), devices=describe_devices(backend), uncacheable=problem, record=record
        )
    yield found


def _trivial_record() -> bytes:
    jax = sys.modules["jax"]
    set_setting(ENABLED, True)
    # A path with nothing at it. Without a session, a preview only reads.
    set_setting(DIRECTORY, "/dev/null/cache")
    return preview(jax.jit(lambda x: x).lower(jax.ShapeDtypeStruct((), "int32")), None)["record"]


def default_options(_: Nothing) -> Iterator[DefaultOptions]:
    """Those that JAX builds for an ordinary program."""
    jax = import_jax()
    compile_now = compiling.compile_afresh(jax.jit(lambda x: x + 1).lower(1.0))
    options = patches.preview(compile_now, lambda call, _: call.options.SerializeAsString())
    folder = Path(importlib.import_module("jaxlib").__path__[0])
    libraries = [str(path) for pattern in NATIVE_LIBRARIES for path in folder.glob(pattern)]
    yield {"jaxlib": state.versions().jaxlib, "libraries": libraries, "options": options.hex()}

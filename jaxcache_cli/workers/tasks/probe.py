"""Worker tasks that try things on this interpreter's JAX: what its keys are made of, and whether an entry loads."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Iterator
from typing import Any

from ...encoding import Json
from ...errors import JaxCacheError
from ...formats import entry
from ...hooks.capture.record import describe_devices, platform_name
from ...hooks.jax import capabilities, compiling, executables, state
from ...hooks.jax.names import UnrecognisedError
from ...hooks.jax.patches import patches
from ...hooks.jax.state import DIRECTORY, ENABLED, MAX_SIZE, SIZE_THRESHOLD, TIME_THRESHOLD, set_setting, setting
from ...hooks.preview import preview
from ...store.backends.folder import FolderStore

_SETTINGS = (ENABLED, MAX_SIZE, TIME_THRESHOLD, SIZE_THRESHOLD)


def apply_config(config: dict[str, Any]) -> None:
    importlib.import_module("jax")
    for name, value in config.items():
        try:
            set_setting(name, value)
        except (AttributeError, TypeError, ValueError) as error:
            raise JaxCacheError(f"[config], {name}: {error}") from None


def probe(config: dict[str, Any], with_devices: bool) -> Iterator[Json]:
    """Without devices it starts no backend, so it works on a login node and takes no accelerator's memory."""
    apply_config(config)
    found: Json = {"python": sys.executable, **state.versions()._asdict()}
    found["settings"] = {name: setting(name) for name in _SETTINGS}
    found["packages"] = [name for name in ("filelock", "obstore", "zstandard") if importlib.util.find_spec(name)]
    found["codec"], found["lost"] = state.stock_codec(), capabilities.losses()
    found["label"] = state.codec_label() if capabilities.has("rekeying") else None
    if with_devices:
        backend = state.get_backend()
        found |= {"platform": platform_name(backend), "devices": describe_devices(backend), "record": None}
        try:
            found["record"] = _trivial_record().hex() if capabilities.has("previews") else None
        except UnrecognisedError as error:
            found["lost"] = capabilities.without_keys(str(error))
    yield found


def _trivial_record() -> bytes:
    """The key of a trivial program has all of the environment's part in it."""
    jax = sys.modules["jax"]
    set_setting(ENABLED, True)
    # A path with nothing at it. Without a session, a preview only reads.
    set_setting(DIRECTORY, "/dev/null/cache")
    lowered = jax.jit(lambda x: x).lower(jax.ShapeDtypeStruct((), "int32"))
    return bytes(preview(lowered, None)["record"])


def default_options() -> Iterator[Json]:
    """Those that JAX builds for an ordinary program, and where the jaxlib that can name them is."""
    jax = importlib.import_module("jax")
    compile_now = compiling.compile_afresh(jax.jit(lambda x: x + 1).lower(1.0))
    options = patches.preview(compile_now, lambda call, _: call.options.SerializeAsString())
    folder = importlib.import_module("jaxlib").__path__[0]
    yield {"jaxlib": state.versions().jaxlib, "folder": folder, "options": options.hex()}


def sample() -> Iterator[Json]:
    """A trivial executable, which names this hardware just as an entry would."""
    jax = importlib.import_module("jax")
    set_setting(ENABLED, False)
    compiled = jax.jit(lambda x: x + 1).lower(jax.ShapeDtypeStruct((), "int32")).compile()
    yield {"executable": executables.serialize(compiled.runtime_executable()).hex()}


def load(place: str, name: str, devices: list[int], options: str) -> Iterator[Json]:
    """`options` come in hex from the parent: in a GPU's entry they are under snappy, which we may lack here."""
    importlib.import_module("jax")
    backend = state.get_backend()
    here = {device.id: device for device in backend.devices()}
    if not here.keys() >= set(devices):
        yield {"has_devices": False}
        return
    executable = entry.decompress(FolderStore(place).read(name))[entry.HEADER_BYTES :]
    parsed = compiling.parse_options(bytes.fromhex(options))
    yield {"has_devices": True}
    compiling.load_executable(backend, executable, [here[device] for device in devices], parsed)

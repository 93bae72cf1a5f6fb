"""Worker tasks that try things on this interpreter's JAX: what its keys are made of, and whether an entry loads."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Iterator
from typing import Any

from ..encoding import Json
from ..errors import JaxCacheError
from ..formats import entry
from ..keys.record import Record
from ..store.folder import FolderStore
from . import jax_internals
from .capture import describe_devices, platform_name
from .jax_internals import UnrecognisedError, set_setting, setting
from .patches import check_recognised
from .preview import preview
from .request import SIZE_THRESHOLD, TIME_THRESHOLD
from .session import DIRECTORY

_SETTINGS = ("jax_enable_compilation_cache", "jax_compilation_cache_max_size", TIME_THRESHOLD, SIZE_THRESHOLD)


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
    found: Json = {"python": sys.executable, **jax_internals.versions()._asdict()}
    found["settings"] = {name: setting(name) for name in _SETTINGS}
    found["packages"] = [name for name in ("filelock", "obstore", "zstandard") if importlib.util.find_spec(name)]
    try:
        check_recognised()
        found |= {"codec": jax_internals.stock_codec(), "label": jax_internals.codec_label(), "unrecognised": None}
        found |= _probe_devices() if with_devices else {}
    except UnrecognisedError as error:
        found["unrecognised"] = str(error)
    yield found


def _probe_devices() -> Json:
    """The key of a trivial program has all of the environment's part in it."""
    jax, backend = sys.modules["jax"], jax_internals.get_backend()
    set_setting("jax_enable_compilation_cache", True)
    # A path with nothing at it. Without a session, a preview only reads.
    set_setting(DIRECTORY, "/dev/null/cache")
    lowered = jax.jit(lambda x: x).lower(jax.ShapeDtypeStruct((), "int32"))
    record = Record.decode(preview(lowered, None)["record"])
    return {"platform": platform_name(backend), "devices": describe_devices(backend), "record": record.encode().hex()}


def sample() -> Iterator[Json]:
    """A trivial executable, which names this hardware just as an entry would."""
    jax = importlib.import_module("jax")
    set_setting("jax_enable_compilation_cache", False)
    compiled = jax.jit(lambda x: x + 1).lower(jax.ShapeDtypeStruct((), "int32")).compile()
    yield {"executable": jax_internals.serialize_executable(compiled.runtime_executable()).hex()}


def load(place: str, name: str, devices: list[int], options: str) -> Iterator[Json]:
    """`options` come in hex from the parent: in a GPU's entry they are under snappy, which we may lack here."""
    importlib.import_module("jax")
    backend = jax_internals.get_backend()
    here = {device.id: device for device in backend.devices()}
    if not here.keys() >= set(devices):
        yield {"has_devices": False}
        return
    executable = entry.decompress(FolderStore(place).read(name))[entry.HEADER_BYTES :]
    parsed = jax_internals.parse_options(bytes.fromhex(options))
    yield {"has_devices": True}
    jax_internals.load_executable(backend, executable, [here[device] for device in devices], parsed)

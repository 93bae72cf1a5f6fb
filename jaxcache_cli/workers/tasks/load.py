"""The tasks of `verify --load`."""

from __future__ import annotations

from collections.abc import Iterator

from ...formats import entry
from ...hooks.jax import compiling, executables, state
from ...store.backends.folder import FolderStore
from ..protocol import LoadArguments, Loading, Nothing, Sample
from .setting_up import import_jax


def sample(_: Nothing) -> Iterator[Sample]:
    """A trivial executable, which names this hardware just as an entry would."""
    jax = import_jax()
    state.set_setting(state.ENABLED, False)
    compiled = jax.jit(lambda x: x + 1).lower(jax.ShapeDtypeStruct((), "int32")).compile()
    yield {"executable": executables.serialize(compiled.runtime_executable()).hex()}


def load(asked: LoadArguments) -> Iterator[Loading]:
    import_jax()
    backend = state.get_backend(asked["platform"])
    here = {device.id: device for device in backend.devices()}
    if not here.keys() >= set(asked["devices"]):
        yield {"has_devices": False}
        return
    executable = entry.decompress(FolderStore(asked["place"]).read(asked["name"]))[entry.HEADER_BYTES :]
    options = compiling.parse_options(bytes.fromhex(asked["options"]))
    yield {"has_devices": True}
    compiling.load_executable(backend, executable, [here[device] for device in asked["devices"]], options)

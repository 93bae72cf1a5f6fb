"""The worker task that compiles a recorded program again, for this machine, with none of the user's code."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator

from ...formats.options import with_cache_path
from ...hooks.checks import read_checked
from ...hooks.jax import compiling, state
from ...hooks.jax.call import Call
from ...hooks.jax.patches import patches
from ...hooks.jax.state import DIRECTORY, setting
from ...keys.record import Record
from ..protocol import ReplayArguments, Warmed
from .setting_up import apply_config
from .warm import compile_once, hooked_session


def replay(asked: ReplayArguments) -> Iterator[Warmed]:
    """The caller has given this process the record's XLA flags."""
    with open(asked["path"], "rb") as file:
        record = Record.decode(file.read())
    session, facts = hooked_session(), record.facts

    def skipped(reason: str) -> Warmed:
        return {"status": "skipped", "reason": reason, "key": record.key}

    sys.argv[1:] = facts["flags"].get("argv", [])
    compiling.hash_as_recorded(record.components.get("custom_hook", b"").decode(), sys.argv[1:])
    if facts["locations_hashed"] or setting("jax_compilation_cache_include_metadata_in_key"):
        apply_config({"jax_compilation_cache_include_metadata_in_key": facts["locations_hashed"]})
    try:
        backend = state.get_backend(facts["backend"][0])
    except RuntimeError:
        yield skipped(f"it is for {record.header['platform']}, which this machine lacks")
        return
    by_id = {device.id: device for device in backend.devices()}
    if not by_id.keys() >= set(facts["devices"]["used"]):
        yield skipped("it runs on devices that this machine lacks")
        return
    options = with_cache_path(record.components["compile_options"], setting(DIRECTORY))
    devices = [by_id[number] for number in facts["devices"]["used"]]
    compile_now = functools.partial(compiling.compile_bytecode, backend, b"".join(record.module()), devices, options)

    def compare(call: Call, key: str) -> tuple[str, bool]:
        found = call.keys[key].components
        expected = {name: record.components.get(name) for name in ("xla_flags", "custom_hook")}
        is_same = all(found.others.get(name) == value for name, value in expected.items())
        is_same_module = found.module_digest == record.header["digests"]["computation"]
        return key, is_same and is_same_module and found.others["compile_options"] == options

    key, is_faithful = patches.preview(compile_now, compare)
    cache = session.route_for(setting(DIRECTORY)).cache
    if not is_faithful:
        yield skipped("replaying it does not give the key that the program would look up")
    elif asked["check"]:
        yield {"status": "cached" if read_checked(cache, key) else "missing", "key": key}
    else:
        try:
            yield compile_once(session, compile_now, record)
        except RuntimeError as error:
            if "NOT_FOUND" not in str(error) and "No registered implementation" not in str(error):
                raise
            yield skipped(f"it calls an FFI target that is not registered here: {str(error)[:200]}")

"""The worker task that compiles a recorded program again, for this machine, with none of the user's code."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator

from ..encoding import Json, digest
from ..formats.options import with_cache_path
from ..keys.record import Record
from . import jax_internals
from .jax_internals import Call, setting
from .patches import patches
from .probing import apply_config
from .session import DIRECTORY
from .warming import compile_once, hooked_session


def replay(path: str, check: bool) -> Iterator[Json]:
    """The caller has given this process the record's XLA flags."""
    with open(path, "rb") as file:
        record = Record.decode(file.read())
    session, facts = hooked_session(), record.facts

    def skipped(reason: str) -> Json:
        return {"status": "skipped", "reason": reason, "key": record.key}

    sys.argv[1:] = facts["flags"].get("argv", [])
    jax_internals.add_flag_prefixes(sys.argv[1:])
    jax_internals.set_custom_hook(record.components.get("custom_hook", b"").decode())
    if facts["locations_hashed"] or setting("jax_compilation_cache_include_metadata_in_key"):
        apply_config({"jax_compilation_cache_include_metadata_in_key": facts["locations_hashed"]})
    try:
        backend = jax_internals.get_backend(facts["backend"][0])
    except RuntimeError:
        yield skipped(f"it is for {record.header['platform']}, which this machine lacks")
        return
    by_id = {device.id: device for device in backend.devices()}
    if not by_id.keys() >= set(facts["devices"]["used"]):
        yield skipped("it runs on devices that this machine lacks")
        return
    options = with_cache_path(record.components["compile_options"], setting(DIRECTORY))
    devices = [by_id[number] for number in facts["devices"]["used"]]
    compile_now = functools.partial(
        jax_internals.compile_bytecode, backend, b"".join(record.module()), devices, options
    )

    def compare(call: Call, key: str) -> tuple[str, bool]:
        expected = {name: record.header["digests"][name] for name in ("computation", "xla_flags", "custom_hook")}
        expected["compile_options"] = digest(options)
        found = call.components(key)
        return key, all(digest(found[name]) == value for name, value in expected.items())

    key, is_faithful = patches.preview(compile_now, compare)
    serving = session.serving_for(setting(DIRECTORY))
    if not is_faithful:
        yield skipped("replaying it does not give the key that the program would look up")
    elif check:
        yield {"status": "cached" if serving.read(None, key) else "missing", "key": key}
    else:
        session.record_template = record
        try:
            yield compile_once(session, compile_now)
        except RuntimeError as error:
            if "NOT_FOUND" not in str(error) and "No registered implementation" not in str(error):
                raise
            yield skipped(f"it calls an FFI target that is not registered here: {str(error)[:200]}")

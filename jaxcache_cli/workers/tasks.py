"""The worker's process: its tasks, and the loop that serves them. Whatever crashes or hangs here takes only it."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from ..channel import ChannelClosedError, ParentChannel
from ..debug import log_swallowed
from ..errors import JaxCacheError
from ..formats import entry
from ..formats.options import with_cache_path
from ..hooks import start
from ..hooks.capture.record import describe_devices, platform_name
from ..hooks.checks import read_checked
from ..hooks.jax import executables, mlir, state, versions
from ..hooks.jax.call import Call, uncacheable, why_uncached
from ..hooks.jax.jax_patterns import NATIVE_LIBRARIES
from ..hooks.jax.names import UnrecognisedError
from ..hooks.jax.patches import patches
from ..hooks.jax.state import DIRECTORY, ENABLED, MAX_SIZE, SIZE_THRESHOLD, TIME_THRESHOLD, set_setting, setting
from ..hooks.lookup import preview
from ..hooks.request import Listener, Request
from ..hooks.session import Session
from ..keys.record import Record
from ..schema import fits
from ..settings import DIRECT_VARIABLE
from ..store.backends.folder import FolderStore
from . import protocol
from .protocol import BackendInfo, JaxConfig, JaxInfo, TaskReply, TaskRequest, WarmOutcome
from .targets import SpecError, lower, prepare

_HAS_CALLBACK = WarmOutcome(status="skipped", reason="this JAX never stores a program with a host callback")

_parent = functools.cache(ParentChannel)
_entered: set[str] = set()


class _SettingError(JaxCacheError):
    pass


@contextlib.contextmanager
def _starting_backend() -> Iterator[None]:
    _parent().send(TaskReply(kind="starting-backend", value=None))
    try:
        yield
    finally:
        _parent().send(TaskReply(kind="started-backend", value=None))


@functools.cache
def _import_jax() -> ModuleType:
    # Collecting among JAX's modules, as they load and again at exit, would take a quarter of a short task's time.
    is_pausing = "jax" not in sys.modules and gc.isenabled()
    try:
        if is_pausing:
            gc.disable()
        jax = importlib.import_module("jax")
    finally:
        if is_pausing:
            gc.freeze()  # Before the user's code is imported, so its objects are still finalised.
            gc.enable()
    state.around_first_backend(_starting_backend)
    return jax


def _apply_config(config: JaxConfig) -> None:
    _import_jax()
    for name, value in config.items():
        try:
            state.set_from_file(name, value)
        except JaxCacheError as error:
            raise _SettingError(f"[config], {error}") from None


def _describe_error(error: BaseException) -> str:
    text = " ".join(str(error).strip().split("\n")[:2])[:400]
    return text if isinstance(error, JaxCacheError) else f"{type(error).__name__}: {text}"


def probe(asked: protocol.ProbeArguments) -> Iterator[JaxInfo]:
    """Say what this JAX is. Without devices it starts no backend, so it works on a login node and takes no memory."""
    _apply_config(asked["config"])
    installed = versions.installed()
    found = JaxInfo(
        python=sys.executable,
        jax=installed.jax,
        jaxlib=installed.jaxlib,
        build=installed.build,
        settings={name: setting(name) for name in (ENABLED, MAX_SIZE, TIME_THRESHOLD, SIZE_THRESHOLD)},
        packages=[name for name in ("filelock", "zstandard") if importlib.util.find_spec(name)],
        codec=versions.stock_codec(),
        lost=versions.losses(),
        label=versions.codec_label() if versions.supports("rekeying") else None,
        backend=None,
    )
    if asked["with_devices"]:
        backend, record = state.get_backend(), None
        problem = uncacheable(backend)
        try:
            record = _trivial_record() if versions.supports("previews") and not problem else None
        except UnrecognisedError as error:
            found["lost"] = versions.without_keys(str(error))
        found["backend"] = BackendInfo(
            platform=platform_name(backend), devices=describe_devices(backend), uncacheable=problem, record=record
        )
    yield found


def _trivial_record() -> bytes:
    jax = _import_jax()
    set_setting(ENABLED, True)
    # A path with nothing at it. Without a session, a preview only reads.
    set_setting(DIRECTORY, "/dev/null/cache")
    return preview(jax.jit(lambda x: x).lower(jax.ShapeDtypeStruct((), "int32")), None)["record"]


def jaxlib_version(_: None) -> Iterator[str]:
    """Yield jaxlib's version, without importing JAX."""
    yield importlib.import_module("jaxlib.version").__version__


def default_options(_: None) -> Iterator[protocol.DefaultOptions]:
    """Yield the compile options that JAX builds for an ordinary program."""
    compile_now = executables.compile_afresh(_import_jax().jit(lambda x: x + 1).lower(1.0))
    options = patches.preview(compile_now, lambda call, _: call.options.SerializeAsString())
    folder = Path(importlib.import_module("jaxlib").__path__[0])
    libraries = [str(path) for pattern in NATIVE_LIBRARIES for path in folder.glob(pattern)]
    yield {"options": options, "libraries": libraries}


def module_text(asked: protocol.ModuleArguments) -> Iterator[bytes]:
    """Yield a module as text, without importing JAX. It is a task because XLA's parsers abort on some input."""
    kind, module = asked["kind"], asked["module"]
    try:
        text = mlir.hlo_text(module) if kind == "hlo" else mlir.stablehlo_text(module, is_portable=kind == "portable")
    except Exception as error:
        raise JaxCacheError(" ".join(str(error).split())) from None
    yield text.rstrip().encode(errors="replace") + b"\n"


def sample(_: None) -> Iterator[bytes]:
    """Yield a trivial executable, which names this hardware just as an entry would."""
    jax = _import_jax()
    set_setting(ENABLED, False)
    compiled = jax.jit(lambda x: x + 1).lower(jax.ShapeDtypeStruct((), "int32")).compile()
    yield executables.serialize(compiled.runtime_executable())


def load(asked: protocol.LoadArguments) -> Iterator[bool]:
    """Load an entry. Yield whether its devices are here just before the load, which may never return."""
    _import_jax()
    backend = state.get_backend(asked["platform"])
    if (devices := _find_devices(backend, asked["devices"])) is None:
        yield False
        return
    executable = entry.decompress(FolderStore(asked["place"]).read(asked["name"]))[entry.HEADER_BYTES :]
    options = executables.parse_options(asked["options"])
    yield True
    executables.load_executable(backend, executable, devices, options)


def _find_devices(backend: Any, ids: list[int]) -> list[Any] | None:
    by_id = {device.id: device for device in backend.devices()}
    return [by_id[number] for number in ids] if by_id.keys() >= set(ids) else None


def _enter_spec(folder: str, config: JaxConfig) -> None:
    # Once for a worker: the user's module may change a setting as it is imported, just as in the real program.
    if folder not in _entered:
        sys.path.insert(0, folder)
        _apply_config(config)
        _entered.add(folder)


def validate(asked: protocol.ValidateArguments) -> Iterator[str]:
    """Yield the first mistake in a spec's item. A failure of the user's code is none, and is left for `warm`."""
    _enter_spec(asked["folder"], {**asked["config"], ENABLED: False})
    try:
        for case in asked["cases"]:
            prepare(asked["item"], case)
    except SpecError as mistake:
        yield str(mistake)


def _hooked_session() -> Session:
    _import_jax()
    os.environ[DIRECT_VARIABLE] = ""  # The project's direct functions too must be lowered in earnest.
    session: Session = start.in_charge().install()
    # Warming asks for everything to be stored, so JAX's thresholds do not apply.
    _apply_config({TIME_THRESHOLD: 0.0, SIZE_THRESHOLD: 0})
    return session


class _LastRequest(Listener):
    request: Request | None = None

    def hit(self, request: Request) -> None:
        self.request = request

    missed = hit


def _compile_once(session: Session, compile_now: Callable[[], object], replayed: Record | None = None) -> WarmOutcome:
    """Run one compilation, and say what became of it."""
    with session.listening(last := _LastRequest(), replayed):
        compile_now()
    if (request := last.request) is None:
        raise JaxCacheError(f"{why_uncached(state.get_backend())}.")
    found = WarmOutcome(status="cached" if request.is_hit else "compiled", key=request.key)
    if request.is_hit or request.outcome == "stored":
        return found
    if request.outcome == "host-callback":
        return found | _HAS_CALLBACK
    return found | {"status": "failed", "reason": f"not stored: {request.outcome}, {request.detail or 'see the docs'}"}


def warm(asked: protocol.WarmArguments) -> Iterator[WarmOutcome]:
    """Compile one case of a spec's function or Exported, for each of its inputs."""
    session = _hooked_session()
    _enter_spec(asked["folder"], asked["config"])
    function, pairs = prepare(asked["item"], asked["case"])
    for pair in pairs():
        try:
            if not (isinstance(pair, (tuple, list)) and len(pair) == 2 and isinstance(pair[1], dict)):
                raise JaxCacheError(f"{asked['item']['inputs']} must yield (args, kwargs) pairs.")
            lowered = lower(function, *pair)
            found = start.in_charge().preview(lowered)
            if found["not_stored"] == "host-callback":
                yield _HAS_CALLBACK
            elif asked["check"]:
                yield {"status": "cached" if found["exact"] else "missing", "key": found["key"]}
            else:
                yield _compile_once(session, executables.compile_afresh(lowered))
        except Exception as error:
            log_swallowed(error)
            yield {"status": "failed", "reason": _describe_error(error)}


def replay(asked: protocol.ReplayArguments) -> Iterator[WarmOutcome]:
    """Compile a recorded program again, with none of the user's code. The caller has set the record's XLA flags."""
    record = Record.decode(Path(asked["record_path"]).read_bytes())
    session, facts = _hooked_session(), record.facts

    def skipped(reason: str) -> WarmOutcome:
        return {"status": "skipped", "reason": reason, "key": record.key}

    sys.argv[1:] = facts["flags"].get("argv", [])
    executables.hash_as_recorded(record.components.get("custom_hook", b"").decode(), sys.argv[1:])
    if facts["locations_hashed"] or setting("jax_compilation_cache_include_metadata_in_key"):
        _apply_config({"jax_compilation_cache_include_metadata_in_key": facts["locations_hashed"]})
    try:
        backend = state.get_backend(facts["backend"][0])
    except RuntimeError:
        yield skipped(f"it is for {record.header['platform']}, which this machine lacks")
        return
    if (devices := _find_devices(backend, facts["devices"]["used"])) is None:
        yield skipped("it runs on devices that this machine lacks")
        return
    options = with_cache_path(record.components["compile_options"], setting(DIRECTORY))
    compile_now = functools.partial(executables.compile_bytecode, backend, b"".join(record.module()), devices, options)

    def compare(call: Call, key: str) -> tuple[str, bool]:
        found = call.keys[key].components
        expected = {name: record.components.get(name) for name in ("xla_flags", "custom_hook")}
        is_same = all(found.others.get(name) == value for name, value in expected.items())
        is_same_module = found.module_digest == record.header["digests"]["computation"]
        return key, is_same and is_same_module and found.others["compile_options"] == options

    key, is_faithful = patches.preview(compile_now, compare)
    cache = session.pipeline_for(setting(DIRECTORY)).cache
    if not is_faithful:
        yield skipped("replaying it does not give the key that the program would look up")
    elif asked["check"]:
        yield {"status": "cached" if read_checked(cache, key) else "missing", "key": key}
    else:
        try:
            yield _compile_once(session, compile_now, record)
        except RuntimeError as error:
            # XLA raises one class for everything.
            if "NOT_FOUND" not in str(error) and "No registered implementation" not in str(error):
                raise
            yield skipped(f"it calls an FFI target that is not registered here: {str(error)[:200]}")


_PERFORMERS: dict[protocol.Task[Any, Any], Callable[[Any], Iterator[Any]]] = {
    protocol.PROBE: probe,
    protocol.JAXLIB_VERSION: jaxlib_version,
    protocol.DEFAULT_OPTIONS: default_options,
    protocol.MODULE_TEXT: module_text,
    protocol.SAMPLE: sample,
    protocol.LOAD: load,
    protocol.VALIDATE: validate,
    protocol.WARM: warm,
    protocol.REPLAY: replay,
}


def _perform(request: TaskRequest) -> Iterator[Any]:
    for task, perform in _PERFORMERS.items():
        if task.name == request["task"] and fits(request["arguments"], task.arguments):
            return perform(request["arguments"])
    raise JaxCacheError("a worker got a message that it does not know. Was jaxcache-cli upgraded just now?")


def _replies(request: TaskRequest) -> Iterator[TaskReply]:
    try:
        for result in _perform(request):
            yield {"kind": "result", "value": result}
    except (Exception, SystemExit) as error:
        log_swallowed(error)
        yield {"kind": "bad-setting" if isinstance(error, _SettingError) else "error", "value": _describe_error(error)}
    else:
        yield {"kind": "done", "value": None}


def main() -> None:
    with contextlib.suppress(ChannelClosedError):
        for request in _parent().messages(TaskRequest):
            for reply in _replies(request):
                _parent().send(reply)

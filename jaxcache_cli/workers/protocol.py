"""The tasks that a command can give a worker, and the types of their messages. `tasks.py` performs them."""

from types import NoneType
from typing import Any, Generic, Literal, TypedDict, TypeVar

from ..hooks.jax.versions import Losses
from ..keys.fields import Devices

A = TypeVar("A")
R = TypeVar("R")

JaxConfig = dict[str, str | float | bool]
"""Settings for `jax.config`."""


class Task(Generic[A, R]):
    """A kind of work. A worker takes one message of `arguments`, and answers with any number of `result`."""

    def __init__(self, name: str, arguments: type[A], result: type[R]) -> None:
        self.name, self.arguments, self.result = name, arguments, result


class TaskRequest(TypedDict):
    task: str
    arguments: Any


class TaskReply(TypedDict):
    kind: Literal["result", "done", "error", "bad-setting", "starting-backend", "started-backend"]
    """The last two come around the making of JAX's backends, which on a pod waits for the other hosts without end."""
    value: Any
    """The result, or the error's message."""


class ProbeArguments(TypedDict):
    config: JaxConfig
    with_devices: bool


class BackendInfo(TypedDict):
    platform: str
    devices: Devices
    uncacheable: str | None
    record: bytes | None
    """A trivial program's record. Its key has all of the environment's part in it."""


class JaxInfo(TypedDict):
    python: str
    jax: str
    jaxlib: str
    build: str | None
    settings: dict[str, float | bool | None]
    packages: list[str]
    codec: str | None
    label: str | None
    """The name that JAX hashes for its codec."""
    lost: Losses
    backend: BackendInfo | None


class DefaultOptions(TypedDict):
    options: bytes
    libraries: list[str]
    """The files of jaxlib that can name the options."""


class ModuleArguments(TypedDict):
    kind: Literal["hlo", "portable", "bytecode"]
    module: bytes


class LoadArguments(TypedDict):
    platform: str
    """The backend to load on. JAX would fall back to the CPU if the device were taken, and the entry get the blame."""
    place: str
    name: str
    devices: list[int]
    options: bytes
    """The entry's compile options. In a GPU's entry they are under snappy, which the worker may lack."""


class FunctionItem(TypedDict):
    kind: Literal["function"]
    target: str
    inputs: str | None
    jit: dict[str, list[int | str]]


class ExportedItem(TypedDict):
    kind: Literal["exported"]
    path: str
    inputs: str | None


Compilable = FunctionItem | ExportedItem


class MatrixCase(TypedDict):
    """One combination of a matrix, with arguments as the spec writes them."""

    args: list[Any]
    kwargs: dict[str, Any]
    label: str


class _SpecArguments(TypedDict):
    folder: str
    config: JaxConfig
    item: Compilable


class ValidateArguments(_SpecArguments):
    cases: list[MatrixCase]


class WarmArguments(_SpecArguments):
    case: MatrixCase
    check: bool


class ReplayArguments(TypedDict):
    record_path: str
    check: bool


class _WarmStatus(TypedDict):
    status: Literal["compiled", "cached", "missing", "skipped", "failed"]


class WarmOutcome(_WarmStatus, total=False):
    """What became of one program that was to be warmed."""

    key: str
    reason: str


PROBE = Task("probe", ProbeArguments, JaxInfo)
JAXLIB_VERSION = Task("jaxlib-version", NoneType, str)
DEFAULT_OPTIONS = Task("default-options", NoneType, DefaultOptions)
MODULE_TEXT = Task("module-text", ModuleArguments, bytes)
SAMPLE = Task("sample", NoneType, bytes)
LOAD = Task("load", LoadArguments, bool)
VALIDATE = Task("validate", ValidateArguments, str)
WARM = Task("warm", WarmArguments, WarmOutcome)
REPLAY = Task("replay", ReplayArguments, WarmOutcome)

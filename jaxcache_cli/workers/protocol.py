"""What a command asks of a worker, and what comes back. Each message is a line of JSON."""

from typing import Any, Generic, Literal, TypedDict, TypeVar

from ..hooks.jax.capabilities import Losses
from ..keys.fields import Devices

A = TypeVar("A")
R = TypeVar("R")

Settings = dict[str, str | float | bool]
"""For `jax.config`."""


class Task(Generic[A, R]):
    """A worker takes one message of `arguments`, and answers with any number of `result`."""

    def __init__(self, name: str, arguments: type[A], result: type[R]) -> None:
        self.name, self.arguments, self.result = name, arguments, result


class Order(TypedDict):
    task: str
    arguments: Any


class Result(TypedDict):
    kind: Literal["result"]
    result: Any


class Done(TypedDict):
    kind: Literal["done"]


class Failed(TypedDict):
    kind: Literal["error", "bad-setting"]
    message: str


class Starting(TypedDict):
    """Sent around the making of JAX's backends, which on one host of a pod waits for the others without end."""

    kind: Literal["starting-backend", "started-backend"]


Reply = Result | Done | Failed | Starting


class Nothing(TypedDict):
    pass


class ProbeArguments(TypedDict):
    config: Settings
    with_devices: bool


class Backend(TypedDict):
    platform: str
    devices: Devices
    uncacheable: str | None
    record: str | None
    """Of a trivial program, in hex. Its key has all of the environment's part in it."""


class Probe(TypedDict):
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
    backend: Backend | None


class DefaultOptions(TypedDict):
    jaxlib: str
    libraries: list[str]
    """The files of jaxlib that can name the options."""
    options: str
    """In hex."""


class Sample(TypedDict):
    executable: str
    """In hex."""


class LoadArguments(TypedDict):
    platform: str
    """JAX would fall back to the CPU if the device were taken, and the entry would get the blame."""
    place: str
    name: str
    devices: list[int]
    options: str
    """In hex. In a GPU's entry they are under snappy, which the worker may lack."""


class Loading(TypedDict):
    """Sent just before the load, which may never return."""

    has_devices: bool


class Function(TypedDict):
    kind: Literal["function"]
    target: str
    inputs: str | None
    jit: dict[str, list[int | str]]


class Exported(TypedDict):
    kind: Literal["exported"]
    path: str
    inputs: str | None


Compilable = Function | Exported


class Case(TypedDict):
    """One combination of a matrix, with arguments as the spec writes them."""

    args: list[Any]
    kwargs: dict[str, Any]
    label: str


class _InSpec(TypedDict):
    folder: str
    config: Settings
    item: Compilable


class ValidateArguments(_InSpec):
    cases: list[Case]


class Mistake(TypedDict):
    mistake: str


class WarmArguments(_InSpec):
    case: Case
    check: bool


class ReplayArguments(TypedDict):
    path: str
    """Of a record."""
    check: bool


class _Status(TypedDict):
    status: Literal["compiled", "cached", "missing", "skipped", "failed"]


class Warmed(_Status, total=False):
    key: str
    seconds: float | None
    reason: str


PROBE = Task("probe", ProbeArguments, Probe)
DEFAULT_OPTIONS = Task("default-options", Nothing, DefaultOptions)
SAMPLE = Task("sample", Nothing, Sample)
LOAD = Task("load", LoadArguments, Loading)
VALIDATE = Task("validate", ValidateArguments, Mistake)
WARM = Task("warm", WarmArguments, Warmed)
REPLAY = Task("replay", ReplayArguments, Warmed)

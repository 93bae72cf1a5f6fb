"""What the header and the facts of a record hold. A field that is added must be optional: old records lack it."""

from typing import Literal, TypedDict

NeverStored = Literal["below-threshold", "host-callback", "not-writer", "read-only", "too-large"]
"""Why a compilation was not to be stored."""
Outcome = Literal["stored", "kept", "crowded-out", "failed", NeverStored]
"""What became of a compilation."""

WEAK = "weakly typed "
"""The prefix of the type of an argument that was a Python scalar."""


class _RequiredProvenance(TypedDict):
    time: float
    first: float
    run: str | None
    process: str | None
    rank: int


class Provenance(_RequiredProvenance, total=False):
    """When a key was last and first compiled, and by whom. One that was only looked up has no outcome."""

    outcome: Outcome
    detail: str | None
    project: tuple[str | None, str] | None
    """The name and the folder of the project that compiled it."""


class InCell(TypedDict, total=False):
    cell: str | None
    """Like "In[4]", if the user's line is in a notebook's cell."""


LibraryEntry = tuple[str, str | None]
"""The package that the user's line called, and the name of the function if that is known."""


class Entered(TypedDict, total=False):
    entry: LibraryEntry | None
    """Set if a library stands between the user's line and JAX."""


class _Placed(InCell):
    name: str
    file: str
    line: int
    caller: tuple[str, int | None] | None


class _Called(TypedDict, total=False):
    call_digest: str | None
    """A digest of the call in the user's code that led to it."""


class Definition(_Placed, _Called):
    """A function of the user's. Texts are held as short digests."""

    kind: Literal["file", "cell", "no-source"]
    project: str | None
    """What stands for the file, where there is none."""
    file_digest: str | None
    scope: str | None
    """The functions and classes around it."""
    body: str | None
    position: list[int] | None
    """Its place among the namesakes in its scope, and their number."""
    lead: str | None
    """What a lambda is assigned to."""
    code: str | None
    """Its bytecode, where its text does not tell it apart."""
    python: str


class LibraryCall(_Placed, _Called, Entered):
    """A library's function, which is known by the call in the user's code that led to it."""

    kind: Literal["library"]
    package: str
    one_of_many: bool
    """Whether that call runs it on many shapes, as `tree.map` does."""


Origin = Definition | LibraryCall


class _Circumstances(TypedDict, total=False):
    share: float
    """The part of `seconds` that is its own, if other threads were compiling meanwhile."""
    inputs: dict[str, str]
    """By XLA's flag, a digest of the files that it named."""


class RecordDescription(_Circumstances):
    """The part of a header that its writer supplies."""

    key: str
    jaxlib: str
    build: str | None
    platform: str
    seconds: float | None
    signature: str
    """A digest of the main function's types and the static arguments."""
    function: Origin | None
    seen: Provenance


class _MadeFor(TypedDict, total=False):
    made_for: str | None
    """The path that was given to `--for`, if its key was made for that."""


class Header(RecordDescription, _MadeFor):
    """A record's first line of JSON, which can be read without the rest."""

    digests: dict[str, str]
    """A digest of each component."""
    sections: list[int]


class HeaderChanges(TypedDict, total=False):
    build: str | None
    inputs: dict[str, str]
    seconds: float | None
    share: float
    seen: Provenance
    made_for: str | None


class Devices(TypedDict):
    """All the devices that the backend has, since that is what JAX hashes."""

    kinds: dict[str, int]
    processes: int
    cpu: str | None


class UsedDevices(Devices):
    used: list[int]


class _RequiredObservations(TypedDict):
    jax: str
    backend: tuple[str, str]
    """Platform and version."""
    devices: UsedDevices
    flags: dict[str, list[str]]
    """XLA's flags, by where each was given."""
    arguments: list[tuple[str | None, str, bool]] | None
    """Name, type, and whether the program uses it. What a function closes over has an empty name, or none."""
    statics: dict[str, str] | None
    siblings: list[str]
    """The bodies of all the definitions of the function's name in its file."""
    sources: dict[str, str]
    large_constants: list[str | None]
    settings: dict[str, str]
    callbacks: int
    locations_hashed: bool
    pointers_removed: bool


class Observations(_RequiredObservations, total=False):
    """What the hooks saw of a compilation, beside its key's components."""

    compile_callback: str | None
    committed: list[str] | None
    """The arguments that were committed to their devices."""
    fields: dict[str, str]
    """The static fields of its arguments."""
    bodies: dict[str, dict[str, str]]
    """By file and name, a digest of each of the program's functions that its operations come from."""
    callees: dict[str, str]
    """A digest of each of the program's definitions that it ran, by a digest of that one's file, scope and name."""
    closure: dict[str, str]
    """What the function reads from outside its arguments."""
    constant_names: dict[str, str]
    """The program's variables that equal a constant, by its place among the module's."""
    cells: dict[str, str]
    """By file, the notebook's cell that it stands for."""
    kernels: dict[str, str]
    """By a digest of each Pallas kernel's bytecode, one of its code without source locations."""
    hash_seed: str | None
    """PYTHONHASHSEED, if it fixes the order of a set."""


class Facts(Observations):
    components: dict[str, str]
    """Every component of the key but the computation, in hex."""

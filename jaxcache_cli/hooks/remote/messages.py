"""What a program and its helper say to each other."""

from typing import Literal, TypedDict

from ...keys.fields import Header

BUDGET_SECONDS = 8.0
"""What a remote may cost a command, beyond the compile time that it saves."""


class HelperSetup(TypedDict):
    """The first message."""

    remote: str
    local: str
    path: list[str]
    """The helper's `sys.path`, which may be where obstore is."""
    lists: bool
    """Whether to list the remote, which a rank of a job must not do for itself."""


class ListRemote(TypedDict):
    """Asks for the remote's keys and aliases. Answered by Listed."""

    kind: Literal["list"]


class Fetch(TypedDict):
    """Asks for a program's entry. Answered by Fetched."""

    kind: Literal["fetch"]
    portable: str | None
    keys: list[str]
    """The keys under which an entry with no record may be."""
    tried: list[str]
    are_listed: bool
    """Whether `keys` are known to be there."""


class FetchEach(TypedDict):
    """Asks for several entries. Each is answered in turn, by Fetched."""

    kind: Literal["fetch-each"]
    wanted: list[tuple[str, str]]
    """A likely key and a portable id for each."""


class GetSidecars(TypedDict):
    """Asks for the sidecars that a program may use, less those that are known. Answered by SidecarFiles."""

    kind: Literal["get-sidecars"]
    of_kind: str
    prefix: str
    home: str
    known: list[str]


class PutSidecar(TypedDict):
    """Uploads a sidecar from the local cache, and removes others. Not answered."""

    kind: Literal["put-sidecar"]
    of_kind: str
    name: str | None
    dropped: list[str]


class Upload(TypedDict):
    """Uploads an entry. Not answered."""

    kind: Literal["upload"]
    key: str
    place: str | None
    """Where the entry is, if not in the local cache."""
    damaged: list[str]
    """The remote's entries that it takes the place of."""


class NoteUses(TypedDict):
    kind: Literal["note-uses"]
    keys: list[str]
    read_only: bool
    lists: bool


class Flush(TypedDict):
    kind: Literal["flush"]
    timeout: float


Question = ListRemote | Fetch | FetchEach | GetSidecars | PutSidecar | Upload | NoteUses | Flush


class Listed(TypedDict):
    keys: list[str]
    aliases: dict[str, list[str]]


class Fetched(TypedDict):
    key: str | None
    header: Header | None
    size: int
    """How many bare bytes follow."""


class SidecarFiles(TypedDict):
    files: dict[str, bytes]


class Noted(TypedDict):
    noted: int


class Flushed(TypedDict):
    done: int
    problem: str | None

"""What a program and its helper say to each other, a line of JSON at a time."""

from typing import Literal, TypedDict

from ...keys.fields import Header

BUDGET_SECONDS = 8.0
"""What a remote may cost a command, beyond the compile time that it saves."""


class Opening(TypedDict):
    remote: str
    local: str
    path: list[str]
    """For `sys.path`, which may be where obstore is."""
    lists: bool
    """False for a rank of a job, which must not list the remote for itself."""


class List(TypedDict):
    """Answered by Listed."""

    kind: Literal["list"]


class Fetch(TypedDict):
    """Answered by Found and then, unless its key is None, by Body."""

    kind: Literal["fetch"]
    portable: str | None
    keys: list[str]
    """Those under which an entry with no record may be."""
    tried: list[str]
    are_listed: bool
    """Whether `keys` are known to be there."""


class FetchEach(TypedDict):
    """Each is answered in turn, as a Fetch is."""

    kind: Literal["fetch-each"]
    wanted: list[tuple[str, str]]
    """A likely key, and a portable id."""


class GetList(TypedDict):
    """Answered by Body."""

    kind: Literal["get-list"]
    program: str
    home: str


class PutList(TypedDict):
    """Not answered."""

    kind: Literal["put-list"]
    name: str
    """Of a load list in the local cache."""


class GetShortcuts(TypedDict):
    """Answered by Named, and then by a Body for each."""

    kind: Literal["get-shortcuts"]
    prefix: str
    known: list[str]


class PutShortcut(TypedDict):
    """Not answered."""

    kind: Literal["put-shortcut"]
    name: str | None
    """Of one in the local cache."""
    dropped: list[str]


class Upload(TypedDict):
    """Not answered."""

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
    patience: float


Question = List | Fetch | FetchEach | GetList | PutList | GetShortcuts | PutShortcut | Upload | NoteUses | Flush


class Listed(TypedDict):
    keys: list[str]
    aliases: dict[str, list[str]]


class Found(TypedDict):
    key: str | None
    header: Header | None


class Body(TypedDict):
    size: int | None
    """So many bytes follow. None if the entry has gone."""


class Named(TypedDict):
    names: list[str]


class Noted(TypedDict):
    noted: int


class Flushed(TypedDict):
    done: int
    problem: str | None


class Failed(TypedDict):
    """May come in the place of any answer."""

    error: str


Answer = Listed | Found | Body | Named | Noted | Flushed | Failed

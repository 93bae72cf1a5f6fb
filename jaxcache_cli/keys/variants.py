"""What records say of how their entries are related: as versions of one function's code, or as equivalent keys."""

from __future__ import annotations

import json
from typing import NamedTuple

from ..encoding import digest, short_digest, to_json
from .fields import Header
from .names import function_of, module_of
from .record import Record
from .rekey import portable_id
from .signature import shared_differences

_LEFT_OUT_OF_PORTABLE_ID = ("compile_options", "compression")


def _number(*parts: object) -> int:
    return int(digest(to_json(parts))[:15], 16)


class Kinship(NamedTuple):
    """The part that is in a header. Entries can be related only if one of the numbers is the same."""

    compiled: float
    family: int | None
    """It stands for the function, less its file, with the signature and the environment."""
    file: str | None
    twins: int
    """It stands for all of the key that an equivalent one must share."""
    is_for_elsewhere: bool


def kinship_of(header: Header) -> Kinship:
    function, digests, name = header["function"], header["digests"], function_of(module_of(header["key"]))
    family = file = None
    # A cell that defines a name again may be an edit, or may be the notebook's next step.
    if function and function["kind"] == "file":
        environment = {part: value for part, value in digests.items() if part != "computation"}
        family = _number(
            name, function["scope"], function["lead"] or function["position"], header["signature"], environment
        )
        file = function["file"]
    twins = _number(name, {part: value for part, value in digests.items() if part not in _LEFT_OUT_OF_PORTABLE_ID})
    return Kinship(header["seen"]["time"], family, file, twins, bool(header.get("made_for")))


class CodeVersion(NamedTuple):
    """The part that takes a whole record, in short digests."""

    portable: str
    call: str
    """The static values, the arguments' types and the settings that shape a trace."""
    closure: dict[str, str]
    constants: list[str | None]
    body: str | None
    siblings: list[str]
    callees: dict[str, str]
    """An earlier release's record has none."""

    @classmethod
    def decode(cls, data: bytes) -> CodeVersion:
        return cls(*json.loads(data))

    def is_edit_of(self, old: CodeVersion) -> bool:
        """Whether the code differs, and nothing else that was noted. An edit may read more variables, or fewer."""
        if self.call != old.call or shared_differences(old.closure, self.closure):
            return False
        if None in old.constants or not set(old.constants) <= set(self.constants):
            return False
        if self.body != old.body:
            return old.body not in self.siblings
        return bool(shared_differences(old.callees, self.callees))


def code_version_of(record: Record) -> bytes:
    """A `CodeVersion`, encoded, since the index may hold 100,000."""
    facts, function = record.facts, record.header["function"]
    # Less whether each is used, which an edit may change.
    types = [(name, kind) for name, kind, _ in facts["arguments"] or ()]
    return to_json(
        CodeVersion(
            portable=portable_id(record)[:16],
            call=digest(to_json([facts["statics"], facts.get("fields"), types, facts["settings"]]))[:16],
            closure={short_digest(name): short_digest(text) for name, text in facts.get("closure", {}).items()},
            constants=facts["large_constants"],
            body=function["body"] if function and function["kind"] != "library" else None,
            siblings=facts["siblings"],
            callees=facts.get("callees", {}),
        )
    )

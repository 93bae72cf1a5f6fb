"""Says what differs between two fingerprints, from their notes."""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterable
from types import CodeType

from ....debug import swallowing
from ....keys.masking import TAG_DIGITS
from ....words import listing
from ...jax.direct import origins

_CODE, _TEXT = "the code that it runs from ", "the text of "
PACKAGE, PATCH, JAXS_CODE = "the package ", "the patch to ", "JAX's own code"
_VAGUE = (JAXS_CODE, "JAX's context")


def label_for(code: CodeType) -> str | None:
    """For code in one of the program's files."""
    is_own = origins.of_file(code.co_filename) == "own" and not code.co_filename.startswith("<")
    return _CODE + os.path.basename(code.co_filename) if is_own else None


def notes_on_files(codes: Iterable[CodeType]) -> dict[str, str]:
    """No fingerprint has these. They tell an edit from a choice of another function in the same file."""
    checksums: dict[str, int] = {}
    for path in sorted({code.co_filename for code in codes if label_for(code)}):
        with swallowing(OSError), open(path, "rb") as file:
            label = _TEXT + os.path.basename(path)
            checksums[label] = zlib.crc32(file.read(), checksums.get(label, 0))
    return {label: f"{checksum:08x}"[:TAG_DIGITS] for label, checksum in checksums.items()}


def differing(before: dict[str, str], after: dict[str, str]) -> list[str]:
    """The labels that say most. One that only one side has mostly follows from some other change."""
    changed = [label for label in after if before.get(label, after[label]) != after[label]]
    one_sided = [label for label in sorted(before.keys() ^ after.keys()) if not label.startswith(_TEXT)]
    edited = [label for label in changed if label.startswith(_TEXT) and label.replace(_TEXT, _CODE) in changed]
    changed = [label for label in changed if not label.startswith(_TEXT)]
    return (
        edited + [label for label in changed if label.startswith(PACKAGE)]
        or sorted((label for label in one_sided if label.startswith(PATCH)), key=len)[:1]
        or [label for label in changed if label not in _VAGUE and not label.startswith(_CODE)]
        or changed
        or one_sided
    )


def describe(before: dict[str, str], after: dict[str, str]) -> str:
    phrases = [
        f"{label.removeprefix(_TEXT)} was edited" if label.startswith(_TEXT) else f"{label} changed"
        for label in differing(before, after)
    ]
    return listing(phrases) or "something that it reads changed"

"""How a value that holds a string is stored and shown. Any string may be a secret, even one that nothing reads."""

from __future__ import annotations

import re

from ..encoding import short_digest

LONGEST_KEPT = 14
"""The longest string that is shown, counting its quotes."""
TAG_DIGITS = 3
"""A tag's length. One guess in 4,096 fits, so a list of guesses leaves many. One change in 4,096 goes unnamed."""

_HIDDEN = re.compile(r"#[0-9a-f]+")
_STRING = re.compile(r"""'(?:[^'\\]|\\.)*(?:'|\\?$)|"(?:[^"\\]|\\.)*(?:"|\\?$)""")
_CHECKSUM_OF_CLIPPED = re.compile(r"\.\.\.[0-9a-f]{8}$")
_NO_STRING = re.compile(r"None|True|False|a \w+|[-+().,\d\sej]*")
_SECRET_WORD = re.compile(
    r"\w*(?:secret|passw|passphrase|passcode|credential|cookie|bearer)\w*|\w*(?:token|key|auth|pwd)s?"
    r"|authori[sz]ation|pass|pw|pin|otp|jwt|pat|dsn|creds?|salt|private|signature|session|webhook|login"
)


def _suggests_secret(name: str) -> bool:
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)
    return any(_SECRET_WORD.fullmatch(word.lower()) for word in words)


def masked(name: str, text: str) -> str:
    """A value's `repr`, or a tag if it may be a secret. Masking twice changes nothing, so stored text may pass."""
    if is_hidden(text):
        return text[: 1 + TAG_DIGITS]
    strings = _STRING.findall(text)
    # Inside a tuple or a partial, one part may be the name of the next.
    names = f"{name} {text}" if strings and strings != [text] else name
    is_long = any(len(each) > LONGEST_KEPT for each in strings)
    if is_long or (not _NO_STRING.fullmatch(text) and _suggests_secret(names)):
        return _tag(text)
    return text[: TAG_DIGITS - 8] if _CHECKSUM_OF_CLIPPED.search(text) else text


def masked_by_name(name: str, value: object) -> object:
    """A variable's value for its own user's terminal, which may be a CI job's log. Long ones are usual, and shown."""
    return _tag(str(value)) if _suggests_secret(name) else re.sub(r"(?<=://)[^/\s]*@", "...@", str(value))


def _tag(text: str) -> str:
    return text if is_hidden(text) else f"#{short_digest(text)[:TAG_DIGITS]}"


def is_hidden(text: object) -> bool:
    return isinstance(text, str) and _HIDDEN.fullmatch(text) is not None


def is_same(before: str, after: str) -> bool:
    """Whether two masked values are equal, though only one may be hidden: earlier releases hid more."""
    return _tag(before) == _tag(after) if is_hidden(before) or is_hidden(after) else before == after

"""Sizes, durations, times and version numbers, as people write and read them."""

from __future__ import annotations

import re
from typing import NamedTuple

from .clock import time
from .errors import JaxCacheError

SECOND_NS = 1_000_000_000

_NUMBER = r"\s*([0-9]+(?:\.[0-9]*)?|\.[0-9]+)\s*"
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


def parse_size(text: str, *, refuse_small_bare: bool = False) -> int:
    match = re.fullmatch(_NUMBER + r"(?:([kmgt])(i?))?(b?)\s*", text.lower())
    if not match or ("." in match[1] and not match[2]):
        raise JaxCacheError(f"{text!r} is not a size. Write one like 500M, 1.5GB or 2GiB.")
    number, prefix, binary, byte_suffix = match.groups()
    unit: int = (1024 if binary else 1000) ** ("kmgt".index(prefix) + 1) if prefix else 1
    whole, _, fraction = number.partition(".")
    size: int = int(whole + fraction) * unit // 10 ** len(fraction)
    if refuse_small_bare and not prefix and not byte_suffix and 0 < size < 10_000:
        raise JaxCacheError(f"the size {size} has no unit. Write {size}M or {size}G, or {size}B if you mean bytes.")
    return size


class Share(NamedTuple):
    """A size that is given as a part of another."""

    percent: float

    def of(self, size: int) -> int:
        return int(size * self.percent / 100)


def parse_size_or_share(text: str) -> int | Share:
    if "%" not in text:
        return parse_size(text, refuse_small_bare=True)
    if not (match := re.fullmatch(_NUMBER + r"%\s*", text)) or float(match[1]) > 100:
        raise JaxCacheError(f"{text!r} is not a share. Write one from 0% to 100%, like 50%.")
    return Share(float(match[1]))


def parse_duration(text: str) -> float:
    """The seconds in a duration like "90s" or "7d"."""
    match = re.fullmatch(_NUMBER + r"([smhdw])\s*", text.lower())
    if not match or len(match[1]) > 30:
        raise JaxCacheError(f"{text!r} is not a duration. Write a number and a unit, like 90s, 30m, 12h, 7d or 2w.")
    if text.strip().endswith("M"):
        number = float(match[1])
        raise JaxCacheError(
            f"{text!r} is ambiguous. Write {number:g}m for minutes, or {number * 30:g}d for months of 30 days."
        )
    return float(match[1]) * _SECONDS[match[2]]


def format_size(size: float) -> str:
    if size < 1000:
        return f"{size:.0f} B"
    for unit in ("kB", "MB", "GB"):
        size /= 1000
        if size < 999.95:
            return f"{size:.1f} {unit}"
    return f"{size / 1000:.1f} TB"


def format_seconds(seconds: float) -> str:
    if 0 < seconds < 0.995:
        return f"{seconds:.2f} s"
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def format_whole_seconds(seconds: int | None) -> str:
    """A compile time as JAX stores it, rounded down."""
    return "?" if seconds is None else f"{seconds} s" if seconds else "<1 s"


def format_age(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= length:
            return f"{seconds // length:.0f} {unit} ago"
    return "just now"


def iso_time(nanoseconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(nanoseconds // SECOND_NS))


def version_tuple(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"[0-9]{1,9}", version)[:3])

"""The variables that jaxcache reads, how each kind of value is written, and the default places."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Callable, Iterable
from typing import NamedTuple

from .errors import JaxCacheError
from .units import parse_size

DIRECTORY_VARIABLE = "JAX_COMPILATION_CACHE_DIR"
JAX_MAX_SIZE_VARIABLE = "JAX_COMPILATION_CACHE_MAX_SIZE"
READ_ONLY_VARIABLE = "JAXCACHE_READ_ONLY"
LOAD_AHEAD_VARIABLE = "JAXCACHE_LOAD_AHEAD"
DIRECT_VARIABLE = "JAXCACHE_DIRECT"
DIRECT_CHECK_VARIABLE = "JAXCACHE_DIRECT_CHECK"
DIRECT_MINIMUM_VARIABLE = "JAXCACHE_DIRECT_MIN_SECONDS"
REMOTE_VARIABLE = "JAXCACHE_REMOTE"
DISABLE_VARIABLE = "JAXCACHE_DISABLE"
TEST_VARIABLE = "PYTEST_CURRENT_TEST"
STEP_SUMMARY_VARIABLE = "GITHUB_STEP_SUMMARY"
TRUTH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)
"""The words for yes and no, in lower case."""
RUN_ID_VARIABLE = "JAXCACHE_RUN_ID"
RANK_WAIT_VARIABLE = "JAXCACHE_RANK_WAIT"
# How a run's first process tells its children where to report and what it has decided. JSON; not for users.
PARENT_VARIABLE = "JAXCACHE_PARENT"

# Where a directory can come from, besides an option or a variable. Journals store these words.
FROM_DEFAULT, FROM_PROGRAM, FROM_INSTALL = "the default", "the program", "install()"

_BUCKET_SCHEMES = ("s3", "gs")
_RANK_WAIT_SECONDS = 10.0
_LONGEST_RANK_WAIT_SECONDS = 3600


class Location(NamedTuple):
    spelled: str
    """What JAX is given. Some releases hash it, so it is never made absolute."""
    place: str
    """The absolute path or the URL, fixed now so that a later chdir cannot move it."""
    origin: str
    """Where the setting came from, for messages."""

    @property
    def is_url(self) -> bool:
        return is_url(self.place)


def is_url(text: str) -> bool:
    return "://" in text and not text.startswith("file://")


def locate(given: str | os.PathLike[str], origin: str = "--dir") -> Location:
    text = os.fspath(given)
    if not text or "\0" in text:
        raise JaxCacheError(f"the path from {origin} is {'not valid' if text else 'empty'}. Name a directory.")
    if is_url(text):
        if "@" in text or "?" in text:
            # The URL is not repeated, since it may hold a secret.
            raise JaxCacheError("a URL takes no credentials and no query. Set the provider's environment variables.")
        return Location(text, text.rstrip("/"), origin)
    if text.startswith("file://"):
        from urllib.parse import unquote

        text = unquote(text.removeprefix("file://localhost").removeprefix("file://"))
    text = os.path.expanduser(text)
    return Location(text, os.path.realpath(text), origin)


def split_bucket_url(url: str) -> tuple[str, str, str]:
    """Return the scheme, the bucket and the prefix."""
    scheme, _, rest = url.partition("://")
    bucket, _, prefix = rest.partition("/")
    if scheme not in _BUCKET_SCHEMES:
        raise JaxCacheError(f"unknown scheme {scheme}://. Use s3://, gs://, or the path of a shared folder.")
    if ":" in bucket:
        raise JaxCacheError(
            "a URL names a bucket, not a host. Set the endpoint in the provider's environment variables."
        )
    parts = prefix.strip("/").split("/") if prefix.strip("/") else []
    if not bucket or {"", ".", ".."} & set(parts):
        raise JaxCacheError(f"{url} is not a bucket and a prefix. Write it like {scheme}://bucket/team/jax.")
    return scheme, bucket, "/".join(parts)


def remote_at(given: str | os.PathLike[str]) -> str | None:
    if not given:
        return None
    location = locate(given, "the remote")
    if location.is_url:
        split_bucket_url(location.place)
    return location.place


def default_place() -> str:
    """The default cache. One that is there is used even if it cannot be written, as in an image that was warmed."""
    place = nearest = os.path.join(_cache_home(), "jaxcache")
    while os.path.isabs(nearest) and not os.path.lexists(nearest):
        nearest = os.path.dirname(nearest)
    is_usable = os.path.isabs(place) and os.path.isdir(nearest) and (nearest == place or os.access(nearest, os.W_OK))
    with contextlib.suppress(OSError):
        # With a home such as /tmp, anybody could have made it.
        is_open = any(os.stat(each).st_mode & stat.S_IWOTH for each in (_cache_home(), os.path.dirname(_cache_home())))
        is_usable &= not is_open or os.stat(nearest).st_uid in (0, os.geteuid())
    return place if is_usable or not (spare := _spare_folder()) else os.path.join(spare, "jaxcache")


def user_folder() -> str:
    """The folder for what we keep for this user, outside any cache. If there is no place for it, using it fails."""
    place = os.path.join(_cache_home(), "jaxcache-cli")
    return place if _make_own(place, os.stat) else _spare_folder() or os.path.join(os.devnull, "jaxcache-cli")


def _cache_home() -> str:
    home = os.environ.get("XDG_CACHE_HOME", "")
    return home if os.path.isabs(home) else os.path.expanduser("~/.cache")


def _make_own(folder: str, look: Callable[[str], os.stat_result]) -> bool:
    """Whether it is, or has now become, a folder of this user's that can be written."""
    with contextlib.suppress(OSError):
        if os.path.isabs(folder):
            os.makedirs(folder, 0o700, exist_ok=True)
            status = look(folder)
            return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and os.access(folder, os.W_OK)
    return False


def _spare_folder() -> str | None:
    """A folder for a user with no usable home. If somebody has taken its name, we find our own by its owner."""
    import glob
    import tempfile

    with contextlib.suppress(OSError):
        usual = os.path.join(tempfile.gettempdir(), f"jaxcache-cli-{os.geteuid()}")
        if _make_own(usual, os.lstat):
            return usual
        earlier = (folder for folder in sorted(glob.glob(f"{glob.escape(usual)}-*")) if _make_own(folder, os.lstat))
        return next(earlier, None) or tempfile.mkdtemp(prefix=f"{usual}-")
    return None


def switch(variable: str, text: str | None = None) -> bool:
    """Whether a variable says yes, with this text or else its own."""
    value = (os.environ.get(variable, "") if text is None else text).strip().lower()
    if not value or value in TRUTH:
        return TRUTH.get(value, False)
    raise JaxCacheError(f"{variable} is {value!r}. Set it to 1 or 0.")


def is_disabled() -> bool:
    """Whether the hooks are to stay off. Any value but a clear no does that, since it is the way out."""
    with contextlib.suppress(JaxCacheError):
        return switch(DISABLE_VARIABLE)
    return True


def direct_patterns(given: str | Iterable[str]) -> tuple[str, ...]:
    """The patterns for direct mode. No function's name has a comma or a space, so each text may list several."""
    texts = [given] if isinstance(given, str) else list(given) if isinstance(given, Iterable) else [given]
    if strays := [each for each in texts if not isinstance(each, str)]:
        raise JaxCacheError(f"direct takes the names of functions, and was given a {type(strays[0]).__name__}.")
    return tuple(dict.fromkeys(" ".join(texts).replace(",", " ").split()))


def direct_check_by_default() -> bool:
    return switch(DIRECT_CHECK_VARIABLE)


def _seconds_in(variable: str, most: int) -> float | None:
    if not (text := os.environ.get(variable, "").strip()):
        return None
    with contextlib.suppress(ValueError):
        if 0 <= (seconds := float(text.removesuffix("s"))) <= most:
            return seconds
    raise JaxCacheError(f"{variable} is {text!r}. Give seconds, from 0 to {most}.")


def direct_minimum() -> float | None:
    """The shortest trace that is worth a shortcut. None leaves that to what a hit is measured to cost."""
    return _seconds_in(DIRECT_MINIMUM_VARIABLE, 86_400)


def rank_wait_by_default() -> float:
    """How long one rank of a job waits to hear from another."""
    seconds = _seconds_in(RANK_WAIT_VARIABLE, _LONGEST_RANK_WAIT_SECONDS)
    return _RANK_WAIT_SECONDS if seconds is None else seconds


def size_limit(value: float | str | None) -> int | None:
    """Read a cap. As in JAX, -1 means none."""
    if value is None or str(value).strip() == "-1":
        return None
    if isinstance(value, str):
        return parse_size(value)
    if isinstance(value, bool) or not isinstance(value, (int, float)) or not 0 <= value < 2**63:
        raise JaxCacheError(f"{value!r} is not a size. Give a number of bytes, or a string like '500M'.")
    return int(value)


def parse_size_variable(text: str) -> int | None:
    """The cap in JAX's variable. This takes a size with a unit too, but never advises one: JAX would refuse it."""
    try:
        return size_limit(text)
    except JaxCacheError:
        raise _bad_size_variable(text) from None


def check_programs_variables() -> None:
    """Raise for a bad variable before the program starts, since the hooks could only warn."""
    check_jax_size_variable()
    switch(LOAD_AHEAD_VARIABLE)
    direct_check_by_default()
    direct_minimum()
    rank_wait_by_default()


def check_jax_size_variable() -> None:
    """Raise unless JAX's cap is a whole number: `import jax` dies of anything that `int` refuses."""
    text = os.environ.get(JAX_MAX_SIZE_VARIABLE, "-1")
    try:
        int(text)
    except ValueError:
        raise _bad_size_variable(text) from None


def _bad_size_variable(text: str) -> JaxCacheError:
    advice = "Write one like 500000000, or unset it."
    for read in (parse_size, lambda number: int(float(number))):
        with contextlib.suppress(JaxCacheError, ValueError, OverflowError):
            advice = f"Write {size}." if (size := read(text)) >= 0 else "Write -1 for no limit, or a size of 0 or more."
            break
    return JaxCacheError(f"{JAX_MAX_SIZE_VARIABLE} is {text!r}, and JAX takes only a whole number of bytes. {advice}")

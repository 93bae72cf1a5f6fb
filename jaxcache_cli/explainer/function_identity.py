"""Which function a record is of: how to show it, and whether two are the same one.

A name is not enough: half the world's are `<lambda>` or `fn`.
"""

from __future__ import annotations

import os

from ..hooks.jax.jax_patterns import installed_path
from ..keys.fields import Definition, Header, LibraryCall
from ..keys.names import function_of, module_of
from ..keys.record import ENVIRONMENT


def library_call(header: Header) -> LibraryCall | None:
    function = header["function"]
    return function if function and function["kind"] == "library" else None


def body_of(header: Header) -> str | None:
    function = header["function"]
    return function["body"] if function and function["kind"] != "library" else None


def is_same_call(now: Header, earlier: Header) -> bool:
    """Whether the same call in the user's code led to both."""
    new, old = (header["function"].get("call_digest") if header["function"] else None for header in (now, earlier))
    return new is not None and new == old


def same_function(now: Header, siblings: list[str], earlier: Header) -> bool:
    """Whether both are of one function. `siblings` are digests of every definition of that name in the file now."""
    if now["digests"]["computation"] == earlier["digests"]["computation"]:
        return True
    new, old = now["function"], earlier["function"]
    if not new or not old or new["kind"] != old["kind"]:
        return False
    if new["kind"] == "library" or old["kind"] == "library":
        return _same_library_call(now, earlier)
    if new["kind"] == "cell":
        return bool(new["project"] == old["project"] and new["scope"] == old["scope"] and _same_binding(new, old))
    if new["kind"] == "no-source":
        same_process = now["seen"]["process"] == earlier["seen"]["process"]
        if same_process or new["name"] == "<lambda>":
            return bool(new["project"] == old["project"] and new["line"] == old["line"] and _same_text(new, old))
        return bool(new["project"] == old["project"])
    return _same_definition(new, siblings, old)


def _same_library_call(now: Header, earlier: Header) -> bool:
    # Libraries jit the same few functions for everybody, so it is the user's calling line that tells them apart.
    new, old = library_call(now), library_call(earlier)
    if not new or not old or new["package"] != old["package"]:
        return False
    if is_same_call(now, earlier) and (new["file"], new["line"]) == (old["file"], old["line"]):
        return True
    has_moved = any(now["digests"].get(name) != earlier["digests"].get(name) for name in ENVIRONMENT)
    return has_moved and now["signature"] == earlier["signature"]


def may_be_edited_call(now: Header, earlier: Header) -> bool:
    """Whether both are of one function of a library, and one call of the user's may have become the other.

    An edit to the calling line hides that it is the same call. And two calls share a key, which has only the first's.
    """
    new, old = library_call(now), library_call(earlier)
    if not (new and old and new["caller"] and old["caller"]) or new["caller"][0] != old["caller"][0]:
        return False
    is_near = new["caller"][1] == old["caller"][1] or (new["package"] != "jax" and bool(new.get("entry")))
    return is_near and (new["file"], new["line"]) == (old["file"], old["line"])


def _same_binding(new: Definition, old: Definition) -> bool:
    # A `def` has its name. A lambda has only the text before it, such as `loss = jax.jit(`, if that names it.
    return bool(new["name"] != "<lambda>" or _same_text(new, old) or (new["lead"] and new["lead"] == old["lead"]))


def _same_text(new: Definition, old: Definition) -> bool:
    # The line's text cannot tell apart two lambdas on one line, but their bytecode can.
    is_comparable = new["code"] and old["code"] and new["python"] == old["python"]
    return bool(new["body"] == old["body"] and (not is_comparable or new["code"] == old["code"]))


def _same_definition(new: Definition, siblings: list[str], old: Definition) -> bool:
    if new["scope"] != old["scope"]:
        return False
    if new["file"] != old["file"]:
        # Another checkout of the same project, perhaps. Only the very same text says so.
        return os.path.basename(new["file"]) == os.path.basename(old["file"]) and _same_text(new, old)
    if new["file_digest"] == old["file_digest"]:
        return bool(new["line"] == old["line"] and (new["name"] != "<lambda>" or _same_text(new, old)))
    if new["body"] == old["body"]:
        return new["name"] != "<lambda>" or _same_text(new, old)
    if old["body"] in siblings:
        return False
    # The old text is gone from the file, so this may be what it became.
    return bool(new["lead"] == old["lead"] and (new["lead"] or new["position"] == old["position"]))


def short_source(path: str, line: object, cell: str | None = None) -> str:
    """A line of source, like "model.py:12". A package's file keeps its folders, or users would take it for theirs."""
    return f"{cell}, line {line}" if cell else f"{installed_path(path) or os.path.basename(path)}:{line}"


def display_name(header: Header | None, key: str) -> str:
    function = header["function"] if header else None
    return function["name"] if function else function_of(module_of(key))


def display_source(header: Header | None) -> str | None:
    """Where the user would look: the definition, or for a library's function the line that called it."""
    function = header["function"] if header else None
    if not function:
        return None
    file, line = function["caller"] or (function["file"], function["line"])
    return short_source(file, line, function.get("cell")) if file else None

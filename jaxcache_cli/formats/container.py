"""Finds the parts of a serialized executable, whichever backend and release wrote it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from ..errors import FormatError, TruncatedError, UnsupportedError
from . import riegeli
from .options import assigned_devices, with_devices
from .wire import MAX_DEPTH, Message, fields, read_delimited, replace

_IFRT_HEADER = re.compile(rb"[\x80-\xff]{0,4}[\x00-\x7f](?:\x08[\x00-\x7f])?\x12\x09pjrt_ifrt", re.DOTALL)
_FIRST_FIELD = rb"\x0a[\x80-\xff]{0,4}[\x00-\x7f]"
# Either the module's name, four first fields deep, or a Riegeli file in the first field.
_PROTOBUF_BODY = re.compile(rb"(?:%s){4}[\w<]|%s%s" % (_FIRST_FIELD, _FIRST_FIELD, re.escape(riegeli.MAGIC)))


class UnknownLayoutError(UnsupportedError):
    def __init__(self) -> None:
        super().__init__("its executable has a layout that this version does not know")


class Container(NamedTuple):
    module: Message
    """The HLO module with its configuration."""
    options: memoryview
    native: Message
    """What the backend keeps beside the module: code, buffers and the target."""
    tpu_metadata: Message | None = None

    @property
    def platform(self) -> str | None:
        """No field names it, so it is told from what each backend alone writes."""
        if self.tpu_metadata is not None:
            return "tpu"
        native = self.native
        if native.values.get(5) == [2]:
            return "cpu"
        if 14 in native and (name := native.child(14).text(1).lower()) in ("cuda", "rocm"):
            return name
        if re.search(rb"\.target sm_", native.blob(3)[:1024]):
            return "cuda"
        if any(item.text(1) == "fingerprint_before_lhs" for item in self.module.child(1, 19).children(1)):
            capability = native.child(6)
            return "cuda" if 1 in capability else "rocm" if 2 in capability else _gpu_binary_platform(native.blob(4))
        is_entry_function = re.fullmatch(rb"[\w.]{1,200}", native.blob(3))
        return "cpu" if is_entry_function and 4 in native else None


def _gpu_binary_platform(binary: memoryview) -> str:
    """A program with no kernel, such as a copy or a reshape, has no binary to name its vendor."""
    machine = int.from_bytes(binary[18:20], "little") if bytes(binary[:4]) == b"\x7fELF" else 0
    return {190: "cuda", 224: "rocm"}.get(machine, "gpu")


def split_header(executable: memoryview) -> tuple[memoryview, memoryview]:
    """Return the IFRT header, which is empty before jaxlib 0.9.2, and the body."""
    if not _IFRT_HEADER.match(executable):
        return executable[:0], executable
    header, start = read_delimited(executable, 0)
    if start == len(executable):
        raise TruncatedError("the executable ends after its header")
    return header, executable[start:]


def _open_outer(executable: memoryview) -> Container | Message:
    """A TPU's container is whole at this level. Any other backend's has the options here, and the rest nested."""
    body = split_header(executable)[1]
    if not riegeli.is_riegeli(body):
        return Message(body) if _PROTOBUF_BODY.match(body) else _open_tpu_frames(body)
    kind, message = riegeli.read_message(body)
    if kind == "xla.TpuExecutableProto":
        return Container(message.child(2), message.blob(4), message, message.child(1, 2))
    if kind != "xla.ExecutableAndOptionsProto":
        raise UnknownLayoutError
    return message


def open_container(executable: memoryview) -> Container:
    """Raises FormatError where a known layout is broken, and UnsupportedError where the layout is not known."""
    outer = _open_outer(executable)
    if isinstance(outer, Container):
        return outer
    inner = outer.blob(1)
    native = riegeli.read_message(inner)[1] if riegeli.is_riegeli(inner) else Message(inner)
    return Container(native.child(1), outer.blob(2), native)


def compile_options(executable: memoryview) -> memoryview:
    """Opens the outer level alone, which up to jaxlib 0.10.2 takes no snappy. The user's interpreter may lack that."""
    outer = _open_outer(executable)
    return outer.options if isinstance(outer, Container) else outer.blob(2)


def for_devices(executable: bytes, devices: list[int]) -> bytes:
    """The same executable, for other devices than those that it was compiled for."""
    options = bytes(compile_options(memoryview(executable)))
    if assigned_devices(options) in (devices, []):
        return executable
    body = split_header(memoryview(executable))[1]
    if not _PROTOBUF_BODY.match(body):
        raise UnsupportedError("it was compiled for other devices, and its layout does not let us change them")
    return executable[: len(executable) - len(body)] + replace(body, (), {2: with_devices(options, devices)})


def _frames(body: memoryview) -> Iterator[memoryview]:
    position = 0
    for _ in range(MAX_DEPTH):
        frame, position = read_delimited(body, position)
        yield frame
        if position == len(body):
            return
    raise UnknownLayoutError


def _open_tpu_frames(body: memoryview) -> Container:
    """These frames have no magic number, so broken ones cannot be told from a layout that we do not know."""
    try:
        frames = list(_frames(body))
        if len(frames) >= 4:
            module, last = Message(frames[-2]), Message(frames[-1])
            if 4 in last and 5 in last and module.child(1).text(1):
                return Container(module, last.blob(4), last, Message(frames[1]))
    except FormatError:
        pass
    raise UnknownLayoutError


def check_framing(executable: memoryview) -> None:
    """The cheap check: the outermost lengths must add up. Raises as `open_container` does."""
    body = split_header(executable)[1]
    if riegeli.is_riegeli(body):
        if not sum(records for _, records in riegeli.chunks(body)):
            raise TruncatedError("a Riegeli file has no records")
    elif _PROTOBUF_BODY.match(body):
        if 2 not in [number for number, _, _ in fields(body)]:
            raise TruncatedError("the executable ends before its compile options")
    else:
        _open_tpu_frames(body)

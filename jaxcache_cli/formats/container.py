"""Finds the parts of a serialized executable, whichever backend and release wrote it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from ..errors import FormatError, TruncatedError, UnsupportedError
from .entry import MAX_PLAIN_BYTES, TooLargeError
from .options import assigned_devices, with_devices
from .wire import MAX_DEPTH, MAX_FIELDS, Message, fields, read_delimited, read_varint, replace

_RIEGELI_MAGIC = b"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f"
_IFRT_HEADER = re.compile(rb"[\x80-\xff]{0,4}[\x00-\x7f](?:\x08[\x00-\x7f])?\x12\x09pjrt_ifrt", re.DOTALL)
_FIRST_FIELD = rb"\x0a[\x80-\xff]{0,4}[\x00-\x7f]"
# Either the module's name, four first fields deep, or a Riegeli file in the first field.
_PROTOBUF_BODY = re.compile(rb"(?:%s){4}[\w<]|%s%s" % (_FIRST_FIELD, _FIRST_FIELD, re.escape(_RIEGELI_MAGIC)))
_BLOCK, _BLOCK_HEADER, _CHUNK_HEADER = 65536, 24, 40
_SNAPPY_BEST_RATIO = 32


class UnknownLayoutError(UnsupportedError):
    def __init__(self) -> None:
        super().__init__("its executable has a layout that this version does not know")


class Container(NamedTuple):
    """The parts of a serialized executable."""

    module: Message
    """The HLO module with its configuration."""
    options: memoryview
    native: Message
    """What the backend keeps beside the module: code, buffers and the target."""
    tpu_metadata: Message | None = None

    @property
    def platform(self) -> str | None:
        """The platform, told from what each backend alone writes, since no field names it."""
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
    """The vendor, or "gpu" for a program with no kernel, such as a copy or a reshape, which has no binary."""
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
    """The outer level: a TPU's whole container, or a message with the options and, nested, all the rest."""
    body = split_header(executable)[1]
    if not _is_riegeli(body):
        return Message(body) if _PROTOBUF_BODY.match(body) else _open_tpu_frames(body)
    kind, message = _read_riegeli(body)
    if kind == "xla.TpuExecutableProto":
        return Container(message.child(2), message.blob(4), message, message.child(1, 2))
    if kind != "xla.ExecutableAndOptionsProto":
        raise UnknownLayoutError
    return message


def open_container(executable: memoryview) -> Container:
    """Find its parts. Raises FormatError for a broken layout, and UnsupportedError for one that is not known."""
    outer = _open_outer(executable)
    if isinstance(outer, Container):
        return outer
    inner = outer.blob(1)
    native = _read_riegeli(inner)[1] if _is_riegeli(inner) else Message(inner)
    return Container(native.child(1), outer.blob(2), native)


def compile_options(executable: memoryview) -> memoryview:
    """Its options, from the outer level alone: up to jaxlib 0.10.2 that takes no snappy, which the user may lack."""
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
    # These frames have no magic number, so broken ones cannot be told from a layout that we do not know.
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
    """Check cheaply that the outermost lengths add up. Raises as `open_container` does."""
    body = split_header(executable)[1]
    if _is_riegeli(body):
        if not sum(records for _, records in _riegeli_chunks(body)):
            raise TruncatedError("a Riegeli file has no records")
    elif _PROTOBUF_BODY.match(body):
        if 2 not in [number for number, _, _ in fields(body)]:
            raise TruncatedError("the executable ends before its compile options")
    else:
        _open_tpu_frames(body)


def _is_riegeli(data: memoryview) -> bool:
    return data[: len(_RIEGELI_MAGIC)] == _RIEGELI_MAGIC


def _read_riegeli(data: memoryview) -> tuple[str, Message]:
    """The name of a message's type, and the message, from a Riegeli file.

    XLA splits a message that may be too large for protobuf into such a file's records.
    """
    records = [record for chunk in _riegeli_chunks(data) for record in _riegeli_records(*chunk)]
    if not records:
        raise TruncatedError("a Riegeli file has no records")
    manifest = Message(records[0])
    items = manifest.children(2)
    if len(items) > len(records) - 1:
        raise TruncatedError("a Riegeli file has fewer records than its manifest lists")
    message = Message()
    for item, record in zip(items, records[1:], strict=False):
        if 2 in item:
            for number, values in Message(record).values.items():
                message.values.setdefault(number, []).extend(values)
        elif len(path := item.child(3).children(1)) == 1:
            message.values[path[0].integer(1)] = [record]
    return manifest.text(1), message


def _riegeli_chunks(data: memoryview) -> Iterator[tuple[memoryview, int]]:
    """Yield the data and the record count of each chunk that holds records."""
    joined = bytearray()
    for start in range(0, len(data), _BLOCK):
        joined += data[start + _BLOCK_HEADER : start + _BLOCK]
    view, position = memoryview(joined), 0
    for _ in range(MAX_FIELDS):
        if position >= len(view):
            return
        header = view[position : position + _CHUNK_HEADER]
        size, records = int.from_bytes(header[8:16], "little"), int.from_bytes(header[25:32], "little")
        start = position + _CHUNK_HEADER
        if start + size > len(view):
            raise TruncatedError("a Riegeli chunk runs past the end of the data")
        if header[24] == ord("r"):
            yield view[start : start + size], records
        elif records:
            raise UnsupportedError("a Riegeli chunk is of a kind that this version does not know")
        position = start + size
    raise UnsupportedError(f"a Riegeli file has more than {MAX_FIELDS:,} chunks, which is the limit")


def _riegeli_records(chunk: memoryview, count: int) -> Iterator[memoryview]:
    if count > MAX_FIELDS:
        raise UnsupportedError(f"a Riegeli chunk has more than {MAX_FIELDS:,} records, which is the limit")
    sizes, start = read_delimited(chunk, 1)
    sizes, values = _decompress_block(chunk[0], sizes), _decompress_block(chunk[0], chunk[start:])
    in_sizes = in_values = 0
    for _ in range(count):
        size, in_sizes = read_varint(sizes, in_sizes)
        if in_values + size > len(values):
            raise TruncatedError("a Riegeli record runs past the end of its chunk")
        yield values[in_values : in_values + size]
        in_values += size


def _decompress_block(compression: int, block: memoryview) -> memoryview:
    if compression == 0:
        return block
    if compression != ord("s"):
        raise UnsupportedError("a Riegeli chunk has a compression that this version does not know")
    try:
        import cramjam
    except ImportError:
        raise UnsupportedError("reading a Riegeli chunk needs cramjam") from None
    size, start = read_varint(block, 0)
    if size != read_varint(block, start)[0] or size > len(block) * _SNAPPY_BEST_RATIO:
        raise FormatError("a Riegeli block states an impossible size")
    if size > MAX_PLAIN_BYTES:
        raise TooLargeError
    plain = bytearray(size)
    try:
        if size:
            cramjam.snappy.decompress_raw_into(bytes(block[start:]), plain)
    except cramjam.DecompressionError as error:
        raise FormatError(f"a Riegeli block does not decompress ({error})") from None
    return memoryview(plain)

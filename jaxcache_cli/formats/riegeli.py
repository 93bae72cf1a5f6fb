"""The Riegeli files in which XLA splits a message that may be too large for protobuf."""

from __future__ import annotations

from collections.abc import Iterator

from ..errors import FormatError, TruncatedError, UnsupportedError
from .entry import MAX_PLAIN_BYTES, TooLargeError
from .wire import MAX_FIELDS, Message, read_delimited, read_varint

MAGIC = b"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f"

_BLOCK, _BLOCK_HEADER, _CHUNK_HEADER = 65536, 24, 40
_SNAPPY_BEST_RATIO = 32


def is_riegeli(data: memoryview) -> bool:
    return data[: len(MAGIC)] == MAGIC


def read_message(data: memoryview) -> tuple[str, Message]:
    """Return the name of the message's type, and the message."""
    records = [record for chunk in chunks(data) for record in _records(*chunk)]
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


def chunks(data: memoryview) -> Iterator[tuple[memoryview, int]]:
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


def _records(chunk: memoryview, count: int) -> Iterator[memoryview]:
    if count > MAX_FIELDS:
        raise UnsupportedError(f"a Riegeli chunk has more than {MAX_FIELDS:,} records, which is the limit")
    sizes, start = read_delimited(chunk, 1)
    sizes, values = _decode(chunk[0], sizes), _decode(chunk[0], chunk[start:])
    in_sizes = in_values = 0
    for _ in range(count):
        size, in_sizes = read_varint(sizes, in_sizes)
        if in_values + size > len(values):
            raise TruncatedError("a Riegeli record runs past the end of its chunk")
        yield values[in_values : in_values + size]
        in_values += size


def _decode(compression: int, block: memoryview) -> memoryview:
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

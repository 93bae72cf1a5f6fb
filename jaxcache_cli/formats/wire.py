"""The protobuf wire format, without schemas.

Rekeying needs an edit that leaves every other byte as it was, which the protobuf runtime does not promise.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from ..errors import FormatError, TruncatedError, UnsupportedError

Buffer = bytes | memoryview
Value = int | memoryview

MAX_FIELDS = 1_000_000
MAX_DEPTH = 64
MAX_TEXT_BYTES = 1 << 20

_VARINT, _FIXED64, _LENGTH, _FIXED32 = 0, 1, 2, 5


def read_varint(data: Buffer, position: int) -> tuple[int, int]:
    """Return the value and the position after it."""
    value = shift = 0
    try:
        while shift < 70:
            byte = data[position]
            position += 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value, position
            shift += 7
    except IndexError:
        raise TruncatedError("the data ends inside a number") from None
    raise FormatError("a number is longer than 64 bits")


def read_delimited(data: memoryview, position: int) -> tuple[memoryview, int]:
    length, position = read_varint(data, position)
    if position + length > len(data):
        raise TruncatedError("a field runs past the end of the data")
    return data[position : position + length], position + length


def encode_varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])


def encode_field(number: int, value: Buffer | int) -> bytes:
    if isinstance(value, int):
        return encode_varint(number << 3 | _VARINT) + encode_varint(value)
    return encode_varint(number << 3 | _LENGTH) + encode_varint(len(value)) + value


def signed(value: int) -> int:
    return value - (1 << 64) if value >> 63 else value


def fields(data: Buffer) -> Iterator[tuple[int, Value, int]]:
    """Yield each field's number, its value and the position after it."""
    view = memoryview(data)
    position, end = 0, len(view)
    value: Value
    for _ in range(MAX_FIELDS):
        if position == end:
            return
        # One-byte tags, numbers and lengths are nearly all there is, so they skip the call.
        tag = view[position]
        if tag < 0x80:
            position += 1
        else:
            tag, position = read_varint(view, position)
        kind = tag & 7
        if tag < 8:
            raise FormatError("a field has the number 0")
        if kind in (_VARINT, _LENGTH):
            if position < end and (number := view[position]) < 0x80:
                position += 1
            else:
                number, position = read_varint(view, position)
            if kind == _LENGTH:
                value = view[position : position + number]
                position += number
            else:
                value = number
        elif kind in (_FIXED64, _FIXED32):
            start, position = position, position + (8 if kind == _FIXED64 else 4)
            value = int.from_bytes(view[start:position], "little")
        else:
            raise FormatError(f"a field has the unknown wire type {kind}")
        if position > end:
            raise TruncatedError("a field runs past the end of the data")
        yield tag >> 3, value, position
    raise UnsupportedError(f"a message has more than {MAX_FIELDS:,} fields, which is the limit")


def replace(data: Buffer, path: tuple[int, ...], values: Mapping[int, bytes | int]) -> bytes:
    """Give new values to fields of the message at `path`, and mend the enclosing lengths. Adds no field."""
    pieces: list[Buffer] = []
    copied = start = 0
    for number, value, end in fields(data):
        new = None if path else values.get(number)
        if path and number == path[0] and not isinstance(value, int):
            new = replace(value, path[1:], values)
        if new is not None and isinstance(new, int) == isinstance(value, int):
            pieces += data[copied:start], encode_field(number, new)
            copied = end
        start = end
    return b"".join([*pieces, data[copied:]])


def decode_text(value: Buffer) -> str:
    return str(value[:MAX_TEXT_BYTES], "utf-8", "replace")


class Message:
    """One parsed level of a message. Several parts are merged, as protobuf merges them."""

    __slots__ = ("values",)

    def __init__(self, *parts: Buffer) -> None:
        self.values: dict[int, list[Value]] = {}
        for part in parts:
            for number, value, _ in fields(part):
                self.values.setdefault(number, []).append(value)

    def __contains__(self, number: int) -> bool:
        return number in self.values

    def __bool__(self) -> bool:
        return bool(self.values)

    def integer(self, number: int) -> int:
        value = self.values.get(number, (0,))[-1]
        if not isinstance(value, int):
            raise FormatError(f"field {number} is not a number")
        return signed(value)

    def integers(self, number: int) -> list[int]:
        found = []
        for value in self.values.get(number, ()):
            if isinstance(value, int):
                found.append(signed(value))
                continue
            if len(value) > MAX_FIELDS:
                raise UnsupportedError(f"a list has more than {MAX_FIELDS:,} items, which is the limit")
            position = 0
            while position < len(value):
                item, position = read_varint(value, position)
                found.append(signed(item))
        return found

    def blobs(self, number: int) -> list[memoryview]:
        values = self.values.get(number, ())
        blobs = [value for value in values if not isinstance(value, int)]
        if len(blobs) != len(values):
            raise FormatError(f"field {number} is a number, where bytes belong")
        return blobs

    def blob(self, number: int) -> memoryview:
        blobs = self.blobs(number)
        return blobs[-1] if blobs else memoryview(b"")

    def size(self, number: int) -> int:
        return sum(map(len, self.blobs(number)))

    def text(self, number: int) -> str:
        return decode_text(self.blob(number))

    def texts(self, number: int) -> list[str]:
        return [decode_text(blob) for blob in self.blobs(number)]

    def child(self, *path: int) -> Message:
        message = self
        for number in path:
            message = Message(*message.blobs(number))
        return message

    def children(self, number: int) -> list[Message]:
        return [Message(blob) for blob in self.blobs(number)]

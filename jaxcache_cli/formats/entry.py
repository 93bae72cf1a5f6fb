"""A cache entry: zstd or zlib around a 4-byte compile time and the executable."""

from __future__ import annotations

import functools
import importlib
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ..errors import FormatError, TruncatedError, UnsupportedError

ZSTD, ZLIB = "zstd", "zlib"
HEADER_BYTES = 4
MAX_PLAIN_BYTES = 4 << 30
IN_MEMORY_BYTES = 48 << 20

Reader = Callable[[], Iterable[bytes]]
"""Yields a file's bytes in chunks, from the start, each time it is called."""

_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_PIECE = 1 << 20
# zstd's decoder takes no output limit, and 4 bytes can become 128 KiB: this much input gives at most 32 MiB.
_ZSTD_FEED = 1024
# The decoders raise one class for everything. These are zstd's words and zlib's code.
_OUT_OF_MEMORY = ("Allocation error", "Error -4 ")
_per_thread = threading.local()


class NoDecoderError(UnsupportedError):
    def __init__(self) -> None:
        super().__init__("it is compressed with zstd, and this environment has no decoder. Install zstandard")


class TooLargeError(UnsupportedError):
    def __init__(self) -> None:
        super().__init__(f"it decompresses to more than {MAX_PLAIN_BYTES >> 30} GiB, which is the limit")


class ShortHeaderError(FormatError):
    """An entry is too short to hold a compile time and an executable."""


def codec_of(head: bytes) -> str | None:
    if head[:4] == _ZSTD_MAGIC:
        return ZSTD
    if len(head) >= 2 and head[0] & 0x8F == 8 and (head[0] << 8 | head[1]) % 31 == 0:
        return ZLIB
    return None


def has_checksum(head: bytes) -> bool:
    codec = codec_of(head)
    return codec == ZLIB or (codec == ZSTD and len(head) > 4 and bool(head[4] & 0x04))


def declared_size(head: bytes) -> int | None:
    """The plain size that a zstd frame states, if it states one."""
    if head[:4] != _ZSTD_MAGIC or len(head) < 6:
        return None
    descriptor = head[4]
    single_segment = descriptor >> 5 & 1
    width = (single_segment, 2, 4, 8)[descriptor >> 6]
    start = 6 - single_segment + (0, 1, 2, 4)[descriptor & 3]
    if not width or len(head) < start + width:
        return None
    return int.from_bytes(head[start : start + width], "little") + (256 if width == 2 else 0)


@functools.cache
def _zstd_library() -> Any:
    for name in ("zstandard", "compression.zstd"):
        try:
            return importlib.import_module(name)
        except ImportError:
            continue
    return None


def _zstd() -> Any:
    if (library := _zstd_library()) is None:
        raise NoDecoderError
    return library


def _zstandard_context() -> Any:
    """This thread's decoder, or None without zstandard. Making one costs as much as decoding a small entry."""
    try:
        return _per_thread.context
    except AttributeError:
        library = _zstd()
        _per_thread.context = library.ZstdDecompressor() if library.__name__ == "zstandard" else None
        return _per_thread.context


def _zstd_compressor(size: int) -> Any:
    library = _zstd()
    if library.__name__ == "zstandard":
        return library.ZstdCompressor(write_checksum=True).compressobj(size=size)
    compressor = library.ZstdCompressor(options={library.CompressionParameter.checksum_flag: 1})
    compressor.set_pledged_input_size(size)
    return compressor


def compress_stream(pieces: Iterable[bytes], size: int, codec: str) -> Iterator[bytes]:
    """Compress with a checksum. Stock JAX cannot read a zstd frame that does not state its `size`."""
    compressor = _zstd_compressor(size) if codec == ZSTD else zlib.compressobj()
    for piece in pieces:
        yield compressor.compress(piece)
    yield compressor.flush()


def compress(plain: bytes, codec: str) -> bytes:
    """Compress with a checksum, in one call: joining a stream's pieces would hold a large entry twice."""
    if codec == ZLIB:
        return zlib.compress(plain)
    library = _zstd()
    if library.__name__ == "zstandard":
        return bytes(library.ZstdCompressor(write_checksum=True).compress(plain))
    return bytes(library.compress(plain, options={library.CompressionParameter.checksum_flag: 1}))


def decompress_stream(chunks: Iterable[bytes], limit: int | None = MAX_PLAIN_BYTES) -> Iterator[bytes]:
    """Yield the plain bytes in bounded pieces. Damage may show only at the end, so read to it before trusting any."""
    remaining = iter(chunks)
    chunk = b""
    while len(chunk) < 18 and (more := next(remaining, None)) is not None:
        chunk += more
    codec = codec_of(chunk)
    if codec is None:
        if _ZSTD_MAGIC.startswith(chunk) or chunk == b"x":
            raise TruncatedError("it is cut short" if chunk else "it is empty")
        raise FormatError("it is neither zstd nor zlib")
    if limit is not None and (declared_size(chunk) or 0) > limit:
        raise TooLargeError
    total, failure = 0, zlib.error if codec == ZLIB else _zstd().ZstdError
    try:
        for piece in (_unzstd if codec == ZSTD else _inflate)(chunk, remaining):
            total += len(piece)
            if limit is not None and total > limit:
                raise TooLargeError
            yield piece
    except failure as error:
        raise decoding_failure("it", error) from None


def decoding_failure(subject: str, error: Exception) -> Exception:
    """The error to raise for a decoder's: FormatError, unless it lacked memory, which says nothing of the bytes."""
    if any(words in str(error) for words in _OUT_OF_MEMORY):
        return MemoryError(str(error))
    return FormatError(f"{subject} does not decompress ({error})")


def _inflate(chunk: bytes | None, remaining: Iterator[bytes]) -> Iterator[bytes]:
    decoder = zlib.decompressobj()
    while chunk is not None and not decoder.eof:
        yield (piece := decoder.decompress(chunk, _PIECE))
        chunk = decoder.unconsumed_tail or (b"" if len(piece) == _PIECE else next(remaining, None))
    _check_end(decoder.eof, bool(decoder.unused_data or chunk) or any(remaining))


def _unzstd(chunk: bytes | None, remaining: Iterator[bytes]) -> Iterator[bytes]:
    decoder = _zstd().ZstdDecompressor()
    if hasattr(decoder, "decompressobj"):
        decoder = decoder.decompressobj()
    while chunk is not None:
        view = memoryview(chunk)
        for start in range(0, len(view), _ZSTD_FEED):
            if piece := decoder.decompress(view[start : start + _ZSTD_FEED]):
                yield piece
            if decoder.eof:
                _check_end(True, bool(decoder.unused_data) or start + _ZSTD_FEED < len(view) or any(remaining))
                return
        chunk = next(remaining, None)
    _check_end(False, False)


def _check_end(complete: bool, followed: bool) -> None:
    if not complete:
        raise TruncatedError("it is cut short")
    if followed:
        raise FormatError("it has bytes after the end of its compressed data")


def decompress_small(data: bytes, limit: int = IN_MEMORY_BYTES) -> bytes | None:
    """Decode a whole, intact zstd entry of a stated and modest size, fast. None means: use the stream."""
    if 0 < (declared_size(data) or 0) <= limit and (context := _zstandard_context()) is not None:
        try:
            plain: bytes = context.decompress(data, allow_extra_data=False)
            return plain
        except (_zstd().ZstdError, MemoryError):
            pass
    return None


def decompress(data: bytes) -> bytes:
    """Decode a whole entry for loading. No size limit of ours applies: JAX has none."""
    plain = decompress_small(data, MAX_PLAIN_BYTES) or b"".join(decompress_stream([data], None))
    check_length(len(plain))
    return plain


def check_length(plain_size: int) -> None:
    if plain_size <= HEADER_BYTES:
        raise ShortHeaderError(f"it holds {plain_size} bytes, too few for a compile time and an executable")


def compile_seconds(plain: bytes | memoryview) -> int:
    return int.from_bytes(plain[:HEADER_BYTES], "big")


def peek_compile_seconds(head: bytes) -> int | None:
    """Read the header from the first bytes of an entry. None if they are too few, or damaged."""
    codec = codec_of(head)
    try:
        if codec == ZSTD:
            plain = _zstandard_context().stream_reader(head).read(HEADER_BYTES)
        else:
            plain = zlib.decompressobj().decompress(head, HEADER_BYTES) if codec else b""
    except (zlib.error, _zstd().ZstdError):
        return None
    return compile_seconds(plain) if len(plain) == HEADER_BYTES else None


def measure(reader: Reader) -> int:
    """Check a whole entry in bounded memory, and return its plain size."""
    size = sum(map(len, decompress_stream(reader())))
    check_length(size)
    return size


def transcode(reader: Reader, codec: str) -> Iterator[bytes]:
    """Check an entry, then yield it in `codec` and with a checksum."""
    return compress_stream(decompress_stream(reader()), measure(reader), codec)


def open_plain(reader: Reader) -> memoryview:
    """Decompress a whole entry. A large one goes to a temporary file and is mapped, to keep memory bounded."""
    plain = bytearray()
    for piece in decompress_stream(reader()):
        plain += piece
        if len(plain) > IN_MEMORY_BYTES:
            del plain
            return _map_plain(reader)
    check_length(len(plain))
    return memoryview(plain)


def _map_plain(reader: Reader) -> memoryview:
    import mmap
    import tempfile

    measure(reader)  # So that what is over the limit never reaches the disk.
    with tempfile.TemporaryFile() as spool:
        spool.writelines(decompress_stream(reader()))
        spool.flush()
        return memoryview(mmap.mmap(spool.fileno(), 0, access=mmap.ACCESS_READ))

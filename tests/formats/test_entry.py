import random
import zlib

import pytest
import zstandard

from jaxcache_cli import Cache, JaxCacheError
from jaxcache_cli.errors import FormatError, TruncatedError
from jaxcache_cli.formats import entry

from ..support import make_key, sample_bytes

PLAIN = entry.decompress(sample_bytes())


def in_chunks(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]


@pytest.mark.parametrize("codec", ["zstd", "zlib"])
def test_what_we_compress_the_libraries_read(codec):
    data = entry.compress(PLAIN, codec)
    assert (zstandard.ZstdDecompressor().decompress(data) if codec == "zstd" else zlib.decompress(data)) == PLAIN
    assert entry.codec_of(data) == codec and entry.has_checksum(data)
    assert not entry.has_checksum(sample_bytes())


@pytest.mark.parametrize("codec", ["zstd", "zlib"])
@pytest.mark.parametrize("chunk", [1, 1000, 1 << 20])
def test_streaming_does_not_depend_on_where_chunks_end(codec, chunk):
    plain = PLAIN + bytes(3 << 20)
    data = entry.compress(plain, codec)
    assert b"".join(entry.decompress_stream(in_chunks(data, chunk))) == plain
    with pytest.raises(FormatError, match="after the end"):
        list(entry.decompress_stream(in_chunks(data + b"x", chunk)))


@pytest.mark.parametrize("codec", ["zstd", "zlib"])
def test_every_cut_is_truncation(codec):
    data = entry.compress(PLAIN[:700], codec)
    for length in range(len(data)):
        with pytest.raises(TruncatedError):
            entry.decompress(data[:length])


@pytest.mark.parametrize("codec", ["zstd", "zlib"])
def test_no_bit_flip_yields_altered_bytes(codec, tmp_path):
    data, rng, caught = entry.compress(PLAIN, codec), random.Random(1), 0
    for number, bit in enumerate([*range(96), *(rng.randrange(len(data) * 8) for _ in range(200))]):
        flipped = bytearray(data)
        flipped[bit // 8] ^= 1 << bit % 8
        try:
            assert entry.decompress(bytes(flipped)) == PLAIN
        except JaxCacheError:
            caught += 1
            if codec == "zstd" and bit >= 40:
                Cache(tmp_path).put(make_key("jit_f", number), bytes(flipped))
                assert Cache(tmp_path).get(make_key("jit_f", number)) is None
    assert caught > 250


@pytest.mark.parametrize("codec", ["zstd", "zlib"])
def test_the_header_is_read_from_the_first_block_alone(codec):
    data = entry.compress((77).to_bytes(4, "big") + random.Random(2).randbytes(2 << 20), codec)
    assert entry.peek_compile_seconds(data[: 132 * 1024]) == 77
    assert entry.peek_compile_seconds(data[:3]) is None


def test_a_stated_size_over_the_limit_is_refused_before_decoding():
    frame = b"\x28\xb5\x2f\xfd\xc0\x00" + (1 << 40).to_bytes(8, "little") + bytes(20)
    with pytest.raises(entry.TooLargeError):
        next(entry.decompress_stream([frame]))


@pytest.mark.parametrize("compress", [zlib.compress, zstandard.ZstdCompressor(write_content_size=False).compress])
def test_a_bomb_comes_in_bounded_pieces_and_stops_at_the_limit(compress):
    sizes = []
    with pytest.raises(entry.TooLargeError):
        sizes += map(len, entry.decompress_stream([compress(bytes(200 << 20))], limit=100 << 20))
    assert 0 < max(sizes) <= 33 << 20


def test_a_large_entry_is_mapped_and_reads_the_same():
    plain = PLAIN + bytes(entry.IN_MEMORY_BYTES)
    data = entry.compress(plain, "zstd")
    opened = entry.open_plain(lambda: [data])
    assert type(opened.obj).__name__ == "mmap" and opened == plain

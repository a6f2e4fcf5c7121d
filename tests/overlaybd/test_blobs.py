"""Wrapped layers, and layers that are damaged."""

import dataclasses
import io
import os
import random
import struct
import tarfile

import pytest

from overlaybd import CorruptLayer, FileSource, Layer, Stack, lsmt, pack_sparse, tar, zfile

CONTENT = random.Random(0).randbytes(8192) + bytes(4096) + b"text" * 4096
WRAPPINGS = ["", "lz4", "zstd", "tar", "lz4 tar", "zstd tar"]


class MemorySource:
    def __init__(self, data):
        self.data, self.size, self.bytes_read = data, len(data), 0

    def pread(self, offset, length):
        assert 0 <= offset <= offset + length <= self.size, "a reader must stay within its source"
        self.bytes_read += length
        return bytes(self.data[offset : offset + length])


def blob(folder, wrapping, content=CONTENT):
    (folder / "image").write_bytes(content)
    pack_sparse(folder / "image", path := folder / "layer", "layer")
    for wrapper in wrapping.split():
        source, path = FileSource(path), folder / wrapper
        tar.wrap(source, path) if wrapper == "tar" else zfile.compress(source, path, wrapper)
    return path.read_bytes()


def content_of(data):
    return Stack.of([Layer.read(MemorySource(data))]).read(0, len(CONTENT))


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_a_layer_is_read_through_any_source_and_only_where_asked(tmp_path, wrapping):
    content = random.Random(1).randbytes(4 << 20)
    source = MemorySource(blob(tmp_path, wrapping, content))
    stack = Stack.of([Layer.read(source)])
    assert stack.read(3_000_001, 5000) == content[3_000_001:3_005_001]
    assert source.bytes_read < 64 << 10
    assert stack.read(0, len(content)) == content


@pytest.mark.parametrize("codec", ["lz4", "zstd"])
@pytest.mark.parametrize("block_size", [4096, 32768])
@pytest.mark.parametrize("size", [0, 1, 4096, (1 << 20) + 4097])
def test_a_zfile_gives_back_any_range(tmp_path, codec, block_size, size):
    rng = random.Random(size)
    data = (rng.randbytes(size // 2) + b"z" * size)[:size]
    zfile.compress(MemorySource(data), tmp_path / "z", codec, block_size)
    unpacked = zfile.ZFile(FileSource(tmp_path / "z"))
    assert unpacked.pread(0, unpacked.size) == data
    for _ in range(20):
        start, end = sorted((rng.randint(0, size), rng.randint(0, size)))
        assert unpacked.pread(start, end - start) == data[start:end]


def test_the_checksum_is_upstreams():
    assert zfile.checksum(b"123456789") == 0x58E3FA20
    assert zfile.checksum(b"123456789", zfile.BLOCK_SEED) == 0x3C9BD4E0


def test_any_tar_reader_finds_the_wrapped_layer(tmp_path):
    with tarfile.open(fileobj=io.BytesIO(blob(tmp_path, "tar"))) as archive:
        assert archive.extractfile("overlaybd.commit").read() == blob(tmp_path, "")


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_a_layer_cut_short_anywhere_is_refused(tmp_path, wrapping):
    data = blob(tmp_path, wrapping)
    # What follows a tar's member is only padding.
    end = 512 + tar.unwrap(MemorySource(data)).size if "tar" in wrapping else len(data)
    for length in [*range(0, end, 256), end - 1]:
        with pytest.raises(CorruptLayer):
            Layer.read(MemorySource(data[:length]))


def test_a_layer_cut_short_while_open_gives_an_error_and_not_zeros(tmp_path):
    blob(tmp_path, "")
    stack = Stack.of([Layer.open(tmp_path / "layer")])
    os.truncate(tmp_path / "layer", 4096 + 100)
    with pytest.raises(CorruptLayer, match="ends before"):
        stack.read(0, 512)


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_a_flipped_bit_never_gives_other_bytes(tmp_path, wrapping):
    data, rng = blob(tmp_path, wrapping), random.Random(2)
    places = [*range(512), *range(len(data) - 600, len(data)), *rng.sample(range(len(data)), 400)]
    if wrapping in ("", "tar"):
        table = data.index(CONTENT[-16384:]) + 16384
        places += [table + part * 4096 + at for part in range(3) for at in range(200)]
    refused = 0
    for place in places:
        damaged = bytearray(data)
        damaged[place] ^= 1 << rng.randrange(8)
        try:
            same = content_of(damaged) == CONTENT
        except CorruptLayer:
            refused += 1
        else:
            assert same, f"byte {place}"
    assert refused > 100


@pytest.mark.parametrize(
    ("entries", "complaint"),
    [
        ([(0 | 1 << 50, 7)], "outside its data"),
        ([(0 | 3 << 50, 8)], "outside its data"),
        ([(0 | 1 << 50, (1 << 55) - 1)], "outside its data"),
        ([(0, 0)], "outside its data"),
        ([(5 | 1 << 50, 8), (4 | 1 << 50, 9)], "out of order"),
        ([(4 | 2 << 50, 8), (5 | 1 << 50, 9)], "out of order"),
    ],
)
def test_a_foreign_index_that_makes_no_sense_is_refused(entries, complaint):
    trailer = lsmt.Header(0x6, 1 << 20, "", 4096 + 1024, len(entries))
    index = b"".join(struct.pack("<QQ", *entry) for entry in entries)
    body = lsmt.Header(0x7, 1 << 20).encode() + bytes(1024) + index
    with pytest.raises(CorruptLayer, match=complaint):
        Layer.read(MemorySource(body + trailer.encode()))
    with pytest.raises(CorruptLayer, match="does not fit"):
        Layer.read(MemorySource(body + dataclasses.replace(trailer, entries=1 << 60).encode()))

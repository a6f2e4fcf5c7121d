import os
import random
import struct
import uuid
import zlib

import crc32c
import pytest

from overlaybd import (
    CorruptLayer,
    Disk,
    FileSource,
    Layer,
    Stack,
    WritableLayer,
    lsmt,
    merge,
    pack_sparse,
    zfile,
)
from overlaybd.extent_map import REGION

KIB, MIB = 1 << 10, 1 << 20


def new_disk(folder, size, stack=None):
    return Disk(stack or Stack(), WritableLayer(folder / f"top-{uuid.uuid4()}", size))


def seal(disk, folder):
    layer_id = str(uuid.uuid4())
    return disk.seal(folder / layer_id, layer_id)


def some_range(rng, size):
    """Crowded around a few places, so that ranges overlap, touch, and cross the edges of regions."""
    unit = rng.choice([1, 512, 512, 4096, 4096])
    offset = rng.choice([0, REGION, 2 * REGION, size]) + rng.randint(-64 * KIB, 64 * KIB)
    offset = min(max(offset, 0), size) // unit * unit
    length = rng.randint(0, size if rng.random() < 0.01 else rng.choice([4 * KIB, 40 * KIB])) // unit * unit
    return offset, min(length, size - offset)


@pytest.mark.parametrize("seed", range(8))
def test_a_disk_agrees_with_a_byte_array(tmp_path, seed):
    rng = random.Random(seed)
    size = 2 * REGION + 100 * KIB + 512
    disk, model, history = new_disk(tmp_path, size), bytearray(size), []
    for step in range(1200):
        offset, length = some_range(rng, size)
        dice = rng.random()
        if dice < 0.55:
            model[offset : offset + length] = data = rng.randbytes(length)
            disk.write(offset, data)
        elif dice < 0.92:
            model[offset : offset + length] = bytes(length)
            disk.discard(offset, length)
        elif dice < 0.97:
            seal(disk, tmp_path)
            if rng.random() < 0.1:
                history.append((disk.stack, bytes(model)))
        elif dice < 0.98:
            disk.top.save_index(tmp_path / "index")
            disk.top.close()
            disk = Disk(disk.stack, WritableLayer.reopen(disk.top.path, tmp_path / "index"))
        elif layers := [Layer.open(tmp_path / layer.uuid) for layer in disk.stack.layers]:
            first, stop = sorted(rng.sample(range(len(layers) + 1), 2))
            name = str(uuid.uuid4())
            merge(Stack.of(layers[first:stop]), size, tmp_path / name, name, bottom=first == 0)
            if rng.random() < 0.3:
                zfile.compress(FileSource(tmp_path / name), tmp_path / "z", rng.choice(["lz4", "zstd"]))
                os.replace(tmp_path / "z", tmp_path / name)
            layers[first:stop] = [Layer.open(tmp_path / name)]
            disk.stack = Stack.of(layers)
        offset, length = some_range(rng, size)
        agrees = disk.read(offset, length) == model[offset : offset + length]
        assert agrees, f"step {step}"
    assert disk.read(0, size) == model
    assert all(stack.read(0, size) == then for stack, then in history)


@pytest.mark.parametrize("seed", range(8))
def test_damage_to_the_top_is_never_read_sealed_or_merged_as_data(tmp_path, seed):
    rng, size = random.Random(seed), 256 * KIB
    disk, model = new_disk(tmp_path, size), bytearray(rng.randbytes(size))
    disk.write(0, bytes(model))
    bad = rng.randrange(size // 512)
    with disk.top.path.open("r+b") as file:
        os.pwrite(file.fileno(), bytes([model[bad * 512] ^ 1]), lsmt.HEADER_BYTES + bad * 512)

    # Not even by a write to the next sector, which gives their page a new checksum.
    with pytest.raises(CorruptLayer, match="do not match their checksums"):
        disk.write((bad ^ 1) * 512, bytes(512))
    with pytest.raises(CorruptLayer, match="do not match their checksums"):
        disk.top.write((bad ^ 1) * 512, bytes(512))
    for sector in rng.sample([n for n in range(size // 512) if n // 8 != bad // 8], 50):
        model[sector * 512 : (sector + 1) * 512] = data = rng.randbytes(512)
        disk.write(sector * 512, data)

    def assert_only_its_page_fails(reader):
        for page in range(size // 4096):
            if page == bad // 8:
                with pytest.raises(CorruptLayer, match="do not match their checksums"):
                    reader.read(bad * 512, 1)
            else:
                assert reader.read(page * 4096, 4096) == model[page * 4096 : (page + 1) * 4096]

    assert_only_its_page_fails(disk)
    stack = Stack.of([Layer.open(tmp_path / seal(disk, tmp_path).uuid)])
    assert_only_its_page_fails(disk)
    assert_only_its_page_fails(stack)
    with pytest.raises(CorruptLayer, match="do not match their checksums"):
        merge(stack, size, tmp_path / "merged", "merged", bottom=True)
    assert not (tmp_path / "merged").exists()


@pytest.mark.parametrize("punches", [True, False])
def test_every_page_of_a_layer_with_discarded_data_has_its_checksum(tmp_path, monkeypatch, punches):
    if not punches:
        monkeypatch.setattr("overlaybd.checksums.punch_hole", lambda *_: False)
    rng, disk = random.Random(0), new_disk(tmp_path, MIB)
    for _ in range(300):
        offset, length = rng.randrange(0, MIB // 2, 512), rng.randrange(512, 64 * KIB, 512)
        if rng.random() < 0.6:
            disk.top.write(offset, rng.randbytes(length))
        else:
            disk.top.forget(offset, offset + length)
    layer = seal(disk, tmp_path)
    assert layer.source.pread(0, layer.source.size) == (tmp_path / layer.uuid).read_bytes()


def test_the_top_never_outgrows_its_disk(tmp_path):
    rng = random.Random(1)
    disk = new_disk(tmp_path, MIB)
    for _ in range(2000):
        offset = rng.randrange(0, MIB, 512)
        length = min(rng.randrange(512, 128 * KIB, 512), MIB - offset)
        disk.write(offset, b"x" * length) if rng.random() < 0.7 else disk.discard(offset, length)
    assert disk.top.path.stat().st_size <= MIB + lsmt.HEADER_BYTES


def test_discarded_data_leaves_the_host_and_the_sealed_layer(tmp_path):
    disk = new_disk(tmp_path, 8 * MIB)
    disk.write(0, b"secret!!" * (MIB // 2))
    disk.write(6 * MIB, b"kept")
    disk.discard(0, 4 * MIB)
    path = tmp_path / seal(disk, tmp_path).uuid
    assert b"secret" not in path.read_bytes()
    assert path.stat().st_blocks * 512 < MIB


def test_trimming_what_was_never_written_leaves_nothing_to_seal(tmp_path):
    disk = new_disk(tmp_path, 1 << 40)
    disk.discard(0, 1 << 40)
    assert seal(disk, tmp_path) is None
    assert not list(tmp_path.iterdir())


def test_a_stack_of_small_layers_shares_the_large_index_below_and_stays_shallow(tmp_path):
    disk = new_disk(tmp_path, 64 * MIB)
    for page in range(0, 8000, 2):
        disk.write(page * 4096, b"b" * 512)
    seal(disk, tmp_path)
    base = disk.stack
    for page in range(1, 509, 2):
        disk.write(page * 4096, b"t" * 512)
        seal(disk, tmp_path)
    chain = [disk.stack]
    while chain[-1].below:
        chain.append(chain[-1].below)
    assert len(disk.stack.layers) == 255
    assert chain[-1] is base
    assert len(chain) <= 6


def test_a_seal_that_fails_changes_nothing(tmp_path):
    disk = new_disk(tmp_path, MIB)
    disk.write(0, b"one")
    (tmp_path / "taken").write_bytes(b"another layer")
    with pytest.raises(FileExistsError):
        disk.seal(tmp_path / "taken", "taken")
    disk.write(8192, b"two")
    stack = Stack.of([Layer.open(tmp_path / seal(disk, tmp_path).uuid)])
    assert (stack.read(0, 3), stack.read(8192, 3)) == (b"one", b"two")
    assert (tmp_path / "taken").read_bytes() == b"another layer"


def test_ranges_and_sizes_that_do_not_fit_are_refused(tmp_path):
    disk = new_disk(tmp_path, MIB)
    for refused in (lambda: disk.read(MIB, 1), lambda: disk.write(-1, b"x"), lambda: disk.discard(1, MIB)):
        with pytest.raises(ValueError, match="not within a disk"):
            refused()
    with pytest.raises(ValueError, match="multiple of 512"):
        new_disk(tmp_path, 1000)
    disk.write(0, b"x")
    seal(disk, tmp_path)
    with pytest.raises(ValueError, match="more than 512"):
        new_disk(tmp_path, 512, disk.stack)


def test_a_packed_file_shows_what_is_below_through_holes_but_not_through_zeros(tmp_path):
    disk = new_disk(tmp_path, 32 * MIB)
    disk.write(0, b"L" * 16 * KIB)
    lower = seal(disk, tmp_path)
    long_run = random.Random(0).randbytes(9 * MIB + 100)
    with (tmp_path / "sparse").open("wb") as file:
        os.pwrite(file.fileno(), b"A" * 4096 + bytes(4096), 4096)
        os.pwrite(file.fileno(), bytes(8 * MIB) + long_run, MIB)
    pack_sparse(tmp_path / "sparse", tmp_path / "packed", "packed")
    stack = Stack.of([lower, Layer.open(tmp_path / "packed")])
    assert stack.read(0, 16 * KIB) == b"L" * 4096 + b"A" * 4096 + bytes(4096) + b"L" * 4096
    assert stack.read(9 * MIB, len(long_run) + 10) == long_run + bytes(10)
    assert (tmp_path / "packed").stat().st_size < 10 * MIB


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("block", [KIB, 4 * KIB])
def test_a_packed_file_of_many_runs_agrees_with_a_byte_array(tmp_path, monkeypatch, seed, block):
    """As on a file system with blocks of that size."""
    rng, content, runs = random.Random(seed), bytearray(), []
    for _ in range(rng.choice([0, 1, 400, 400])):
        content += b"L" * block * rng.randint(1, 5)
        start = len(content)
        for _ in range(rng.randint(1, 3)):
            length = block * (400 if rng.random() < 0.005 else rng.randint(1, 6))
            content += rng.choice([bytes, rng.randbytes])(length)
        runs.append((start, len(content)))
    content += b"L" * block + b"end"
    runs.append((len(content) - 3, len(content)))
    size = len(content) + 509
    lower = new_disk(tmp_path, size)
    lower.write(0, b"L" * size)
    (tmp_path / "sparse").write_bytes(content)
    monkeypatch.setattr("overlaybd.packing.data_runs", lambda _: iter(runs))
    pack_sparse(tmp_path / "sparse", tmp_path / "packed", "packed")
    stack = Stack.of([seal(lower, tmp_path), Layer.open(tmp_path / "packed")])
    assert stack.read(0, size) == content + bytes(509)


def test_a_sealed_layer_has_the_bytes_that_upstream_checks(tmp_path):
    disk = new_disk(tmp_path, MIB)
    disk.write(0, b"x" * 8192)
    seal(disk, tmp_path)
    disk.discard(4096, 4096)
    disk.write(8192, b"y" * 512)
    layer = seal(disk, tmp_path)
    raw = (tmp_path / layer.uuid).read_bytes()
    assert raw[:8] == raw[-4096:][:8] == b"LSMT\0\1\2\0"
    assert struct.unpack_from("<II", raw, 24) == (390, 0x3)
    assert struct.unpack_from("<IIQQQ36s", raw[-4096:], 24) == (
        390,
        0x6,
        12288,
        256,
        MIB,
        layer.uuid.encode(),
    )
    zero_range, data, filler = (8 | 8 << 50, 8 | 1 << 55), (16 | 8 << 50, 8), ((1 << 50) - 1, 0)
    assert struct.unpack_from("<6Q", raw, 12288) == (*zero_range, *data, *filler)
    assert struct.unpack_from("<I", raw, 8192) == (crc32c.crc32c(b"y" * 512 + bytes(3584)),)
    texts = [b"index-crc32=%08x" % zlib.crc32(raw[12288:-4096]), b"data-crc32c-at=%016x" % 8192]
    assert raw[-4096:][134:390].rstrip(b"\0").split(b"\0") == texts


def test_a_log_of_writes_is_replayed_in_order(tmp_path):
    """As upstream writes a writable layer: it appends even what overwrites."""
    (tmp_path / "data").write_bytes(lsmt.Header(0x3, MIB, "a").encode() + b"1" * 2048 + b"2" * 512)
    entries = struct.pack("<6Q", 0 | 4 << 50, 8, 1 | 1 << 50, 12, 3 | 1 << 50, 13 | 1 << 55)
    (tmp_path / "index").write_bytes(lsmt.Header(0x1, MIB, "a", 4096).encode() + entries)
    disk = Disk(Stack(), WritableLayer.reopen(tmp_path / "data", tmp_path / "index"))
    assert disk.read(0, 2048) == b"1" * 512 + b"2" * 512 + b"1" * 512 + bytes(512)

    (tmp_path / "index").write_bytes(lsmt.Header(0x1, MIB, "b", 4096).encode() + entries)
    with pytest.raises(CorruptLayer, match="another layer's"):
        WritableLayer.reopen(tmp_path / "data", tmp_path / "index")

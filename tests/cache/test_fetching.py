"""What the loader fetches, and what it keeps."""

import asyncio
import random

import pytest

from aenv_core.errors import Corrupt, InvalidArgument
from aenv_nodelet.layers import block_file
from aenv_nodelet.layers.loader.blocks import MIN_BYTES, Blocks
from aenv_nodelet.layers.loader.fetching import CHUNK, Fetcher
from aenv_nodelet.layers.remote import Remote
from tests.cache.nodes import KIB, MIB, content, flip

DATA = content(32 * MIB + 123)
BLOB = Remote("sha256:" + "0" * 64, len(DATA))


class FakeOrigin:
    def __init__(self):
        self.asked = []
        self.damaged_at = -1

    async def read(self, remote, offset, length):
        self.asked.append((offset, length))
        await asyncio.sleep(0)
        if offset <= self.damaged_at < offset + length:
            raise Corrupt("damaged")
        return DATA[offset : offset + length]


class Reader:
    def __init__(self, folder, limit=1 << 30):
        self.origin, self.blocks = FakeOrigin(), Blocks(folder, limit)
        self.fetcher = Fetcher(self.blocks, self.origin)

    async def check(self, offset, length=4 * KIB):
        while (data := self.blocks.read(BLOB, offset, length)) is None:
            await self.fetcher.load(BLOB, offset, length)
        assert data == DATA[offset : offset + length]


async def test_many_waiters_share_one_fetch(tmp_path):
    reader = Reader(tmp_path)

    await asyncio.gather(*(reader.check(MIB + n * KIB) for n in range(100)))

    assert reader.origin.asked == [(MIB, CHUNK)]


async def test_reading_in_order_takes_few_large_fetches_and_at_random_nothing_extra(tmp_path):
    ordered, scattered = Reader(tmp_path / "a"), Reader(tmp_path / "b")

    for offset in range(0, 32 * MIB, 128 * KIB):
        await ordered.check(offset, 128 * KIB)
    for offset in random.Random(0).sample(range(0, 32 * MIB, MIB), 32):
        await scattered.check(offset)

    assert len(ordered.origin.asked) < 32
    assert 32 * MIB <= sum(length for _, length in ordered.origin.asked) <= len(DATA)
    assert [length for _, length in scattered.origin.asked] == [CHUNK] * 32


async def test_damage_ahead_fails_only_the_read_that_needs_it(tmp_path):
    reader = Reader(tmp_path)
    reader.origin.damaged_at = 10 * MIB

    for offset in range(0, 10 * MIB, CHUNK):
        await reader.check(offset)
    with pytest.raises(Corrupt):
        await reader.check(10 * MIB)
    await reader.check(10 * MIB + CHUNK)


async def test_hot_blocks_stay_while_cold_ones_pass_through_and_across_a_restart(tmp_path, monkeypatch):
    monkeypatch.setattr(block_file, "FRESH_SECONDS", 0)
    reader = Reader(tmp_path, MIN_BYTES)
    for offset in range(MIB, 32 * MIB, CHUNK):
        await reader.check(0)
        await reader.check(offset)
    await reader.fetcher.close()

    assert reader.origin.asked.count((0, CHUNK)) == 1
    again = Blocks(tmp_path, MIN_BYTES)
    assert MIN_BYTES / 2 < again.used <= MIN_BYTES
    assert (again.read(BLOB, 0, KIB), again.read(BLOB, MIB, KIB)) == (DATA[:KIB], None)


@pytest.mark.parametrize("seed", range(5))
async def test_no_damage_to_a_block_file_gives_other_bytes(tmp_path, seed):
    chance, reader = random.Random(seed), Reader(tmp_path)
    await reader.check(0, 2 * MIB)
    [path] = tmp_path.iterdir()
    for _ in range(40):
        if chance.random() < 0.2:
            with path.open("r+b") as file:
                file.truncate(chance.randrange(1, 2 * MIB))
        else:
            flip(path, chance.randrange(min(chance.choice([512, 2 * MIB]), path.stat().st_size)))
        await reader.check(chance.randrange(MIB), chance.randrange(1, MIB))
    await reader.check(len(DATA) - 200, 200)
    await reader.fetcher.close()


async def test_a_range_that_cannot_be_loaded_is_refused_with_the_reason(tmp_path):
    fetcher = Reader(tmp_path, MIN_BYTES).fetcher

    with pytest.raises(InvalidArgument, match="it has no 2 bytes at"):
        await fetcher.load(BLOB, len(DATA) - 1, 2)
    with pytest.raises(InvalidArgument, match=r"raise node\.cache_size"):
        await fetcher.load(BLOB, 0, MIN_BYTES)

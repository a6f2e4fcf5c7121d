import pytest

from aenv_core.errors import Corrupt
from aenv_core.v1.store_pb2 import Layer, LayerStack, Manifest
from aenv_nodelet.layers.cache import Cache, new_part_id

MIB = 1 << 20


def new_layer(cache):
    path = cache.layer(new_part_id())
    path.write_bytes(b"x" * MIB)
    return path


async def test_only_a_lease_keeps_a_private_part_and_it_does_so_past_the_limit(tmp_path):
    cache = Cache(tmp_path, limit=0)
    leased, abandoned, state = new_layer(cache), new_layer(cache), cache.state(new_part_id())
    state.mkdir()
    (state / "pages").touch()

    with cache.lease() as lease:
        lease.add(leased)
        await cache.sweep()
        assert (leased.exists(), abandoned.exists(), state.exists()) == (True, False, False)
    await cache.sweep()

    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


async def test_when_room_is_short_the_least_lately_wanted_parts_go(tmp_path):
    cache = Cache(tmp_path, limit=int(2.5 * MIB))
    reused, old, durable = new_layer(cache), new_layer(cache), new_layer(cache)
    cache.keep([reused, old])
    lease = cache.lease()
    lease.add(durable)
    lease.spare()
    cache.keep([reused])

    await cache.sweep()

    assert (reused.exists(), old.exists(), durable.exists()) == (True, False, True)


async def test_what_was_kept_is_still_kept_after_a_restart(tmp_path):
    cache = Cache(tmp_path, limit=10 * MIB)
    kept, half_made = new_layer(cache), new_layer(cache)
    cache.keep([kept])

    await Cache(tmp_path, limit=10 * MIB).sweep()

    assert (kept.exists(), half_made.exists()) == (True, False)


def test_a_manifest_cannot_name_a_path(tmp_path):
    manifest = Manifest(disk=LayerStack(layers=[Layer(id="../../lock")]))

    with pytest.raises(Corrupt, match="no id"):
        Cache(tmp_path, limit=0).lease(manifest)

import pytest

from tests.disks.node import MIB, Node, mounted, run
from tests.framework import faults

pytestmark = pytest.mark.asyncio(loop_scope="module")

SYNC = "timeout 20 sync; echo $?"


async def test_sync_does_not_wait_for_a_hung_disk_of_the_host_even_after_a_restore(node, tmp_path):
    guest = await node.boot()
    restored = await node.start(await guest.snapshot())
    neighbour = Node(tmp_path, "fuse")
    disk = await (await neighbour.start()).open_disk("disk", [], 16 * MIB)
    try:
        run("mke2fs", "-qt", "ext4", disk)
        with mounted(disk, tmp_path / "mount") as folder:
            (folder / "unflushed").write_bytes(bytes(MIB))
            with faults.hung(*neighbour.processes()):
                assert (await guest.sh(SYNC), await restored.sh(SYNC)) == ("0", "0")
                # Had either waited, the server would have been replaced meanwhile.
                assert not neighbour.service.gates(["disk"])[0]()
    finally:
        await neighbour.shutdown()

"""The table `[node]`."""

from typing import Literal

from pydantic import ByteSize, Field

from aenv_core.settings_types import Address, HostPort, Size, Table


class NodeSettings(Table):
    id: str = Field("node-1", pattern=r"^[a-z0-9][a-z0-9.-]{0,62}$")
    # Port 0 takes any free one; the node tells the scheduler which.
    listen: HostPort = Address("127.0.0.1", 0)
    traffic_listen: HostPort = Address("127.0.0.1", 0)
    # The host that the other services dial. Empty: the one it listens on.
    advertise_host: str = ""
    runtime: Literal["auto", "firecracker", "container"] = "auto"
    max_sandboxes: int = Field(1000, ge=1, le=8000)
    cpu_overcommit: float = Field(256, gt=0)
    memory_overcommit: float = Field(16, gt=0)
    # What all sandboxes together may hold. 0: whatever the host has. See docs/training.md.
    memory_limit: Size = ByteSize(0)
    # 0 turns either off.
    hibernate_below_percent: float = Field(15, ge=0, le=100)
    hibernate_after_seconds: float = Field(0, ge=0, le=365 * 86400)
    max_processes: int = Field(4096, ge=32)
    pool_size: int = Field(4, ge=0, le=1000)
    # The most guests that are restored ahead, of the templates in demand.
    warm_pool_size: int = Field(16, ge=0, le=1000)
    # 0: one for every four cores, and two at least.
    block_servers: int = Field(0, ge=0, le=64)
    # How root disks reach the kernel. `auto` takes ublk where the host has the driver.
    disk_transport: Literal["auto", "ublk", "fuse"] = "auto"
    # How much is kept on the node's disk of what the repository also has. See docs/cache.md.
    cache_size: Size = ByteSize(20 << 30)
    # How many paused sandboxes the node goes on holding once the store has them.
    paused_cache_size: int = Field(4096, ge=0, le=100_000)
    # Fetch blocks from other nodes before the store, and serve them, over iroh.
    peers: bool = False

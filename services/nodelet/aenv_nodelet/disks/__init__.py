"""Shows stacks of overlaybd layers to the kernel, as root disks and memory files. See docs/disks.md."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from aenv_nodelet.disks.service import BlockService

__all__ = ["BlockService"]


def __getattr__(name: str) -> object:
    """Block servers and packers import this package too, and start sooner without what this imports."""
    if name != "BlockService":
        raise AttributeError(name)
    from aenv_nodelet.disks.service import BlockService

    return BlockService

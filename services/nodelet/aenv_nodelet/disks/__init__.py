"""Shows stacks of overlaybd layers to the kernel, as root disks and memory files. See docs/disks.md."""

from aenv_nodelet.disks.service import BlockService

__all__ = ["BlockService"]

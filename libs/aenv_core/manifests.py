"""What a manifest is made of."""

from aenv_core.v1.store_pb2 import Layer, LayerStack, Manifest


def disks(manifest: Manifest) -> list[LayerStack]:
    """The root disk, and then each drive's."""
    return [manifest.disk, *(drive.disk for drive in manifest.drives)]


def layers_of(manifest: Manifest) -> list[Layer]:
    """A layer comes twice if the origin has it too."""
    stacks = (*disks(manifest), manifest.machine.memory, *disks(manifest.origin))
    return [layer for stack in stacks for layer in stack.layers]


# With a snapshot's id after it, this stands for the digest of a manifest that only one node has.
CHECKPOINT_PREFIX = "checkpoint:"

"""The layers and stacks that one block server has open."""

from collections.abc import Sequence
from pathlib import Path
from weakref import WeakValueDictionary

from aenv_nodelet.disks.remote import open_layer
from overlaybd import Layer, Stack

MAX_LAYERS = 4096


class Stacks:
    """Devices with the same layers get the same files and indexes, which go with the last of them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._layers: WeakValueDictionary[str, Layer] = WeakValueDictionary()
        self._stacks: WeakValueDictionary[tuple[str, ...], Stack] = WeakValueDictionary()

    def open(self, ids: Sequence[str]) -> Stack:
        """Raises Missing until the block cache has the indexes of the layers that are loaded on demand."""
        key = tuple(ids)
        known = (self._stacks.get(key[:height]) for height in range(len(key), 0, -1))
        stack = next(filter(None, known), None) or Stack()
        for layer_id in key[len(stack.layers) :]:
            stack = stack.push(self._layers.get(layer_id) or open_layer(self.folder / layer_id))
            self.remember(key[: len(stack.layers)], stack)
        return stack

    def remember(self, ids: Sequence[str], stack: Stack) -> None:
        self._layers[ids[-1]] = stack.layers[-1]
        self._stacks[tuple(ids)] = stack

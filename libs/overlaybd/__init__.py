"""The overlaybd layer format. Offsets and lengths are in bytes everywhere but on disk."""

from overlaybd.disk import Disk
from overlaybd.errors import CorruptLayer
from overlaybd.packing import merge, pack_sparse
from overlaybd.source import FileSource, Source
from overlaybd.stack import Layer, Stack
from overlaybd.writable import WritableLayer

__all__ = [
    "CorruptLayer",
    "Disk",
    "FileSource",
    "Layer",
    "Source",
    "Stack",
    "WritableLayer",
    "merge",
    "pack_sparse",
]

"""A sealed layer."""

from dataclasses import dataclass
from pathlib import Path

from overlaybd import lsmt, tar, zfile
from overlaybd.errors import CorruptLayer
from overlaybd.index import Index
from overlaybd.source import FileSource, Source


@dataclass(frozen=True, eq=False)
class Layer:
    uuid: str
    # Of the disk that it was cut from.
    size: int
    index: Index
    # The LSMT bytes, inside any wrappers.
    source: Source

    @classmethod
    def read(cls, source: Source) -> "Layer":
        """Reads the index, and none of the data. Each wrapper of `tar(ZFile(LSMT))` is optional."""
        if tar.is_tar(source):
            source = tar.unwrap(source)
        if zfile.is_zfile(source):
            source = zfile.ZFile(source)
        trailer, index = lsmt.read_sealed(source)
        return cls(trailer.uuid, trailer.size, index, source)

    @classmethod
    def open(cls, path: Path) -> "Layer":
        try:
            return cls.read(FileSource(path))
        except CorruptLayer as error:
            raise CorruptLayer(f"the layer {path.name} is damaged: {error}") from None

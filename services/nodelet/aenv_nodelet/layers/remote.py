"""Opening a layer by its id. One that the node lacks is read from the block cache, which the loader fills.

So is a damaged part of the node's own file, if the repository has a copy.
"""

import asyncio
import contextlib
import dataclasses
import functools
import hashlib
import json
import os
import re
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from aenv_core import errors
from aenv_nodelet.children import messages
from aenv_nodelet.layers import block_file
from aenv_nodelet.layers.block_file import BlockFile
from overlaybd import CorruptLayer, FileSource, Layer, Source

T = TypeVar("T")

LAYER_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
MAX_LAYERS = 4096
MAGIC = b"aenv remote layer 1\n"
MAX_FILE_BYTES = 1 << 16
# An extended attribute of a layer's file, which names the layer's blob. It comes and goes with the file.
COPY_ATTRIBUTE = "trusted.aenv.copy"
# The loader's socket, in the folder of layers.
SOCKET = "loader"
# How long a guest's read waits out an outage, and how long a start does, whose caller can try again.
WAIT_SECONDS = 300
START_WAIT_SECONDS = 3
REQUESTS_AT_ONCE = 32
HOPELESS = (
    errors.Corrupt,
    errors.NotFound,
    errors.InvalidArgument,
    errors.Unsupported,
    errors.Unauthenticated,
)


@dataclasses.dataclass(frozen=True)
class Remote:
    digest: str
    size: int
    # Where the loader gets it. Empty: from the repository.
    origin: str = ""

    @functools.cached_property
    def file_name(self) -> str:
        """In the block cache. With the origin, as not every origin's bytes can be held to their digest."""
        return f"{hashlib.sha256(f'{self.digest} {self.origin}'.encode()).hexdigest()}-{self.size}"

    def save(self, path: Path) -> None:
        """Writes the file that stands in for a layer."""
        path.write_bytes(MAGIC + json.dumps(dataclasses.asdict(self)).encode())
        self.note_on(path)

    def note_on(self, path: Path) -> None:
        """Records that this blob has the file's layer. Without that note, damage to the file is an error."""
        with contextlib.suppress(OSError):
            os.setxattr(path, COPY_ATTRIBUTE, json.dumps(dataclasses.asdict(self)).encode())

    @classmethod
    def noted_on(cls, path: Path) -> "Remote | None":
        try:
            return cls(**json.loads(os.getxattr(path, COPY_ATTRIBUTE)))
        except (OSError, ValueError, TypeError):
            return None

    @classmethod
    def read(cls, file: FileSource) -> "Remote | None":
        """None if the file is a layer itself."""
        if not len(MAGIC) < file.size <= MAX_FILE_BYTES or file.pread(0, len(MAGIC)) != MAGIC:
            return None
        try:
            return cls(**json.loads(file.pread(len(MAGIC), file.size - len(MAGIC))))
        except (ValueError, TypeError):
            raise CorruptLayer("it does not say where its bytes are") from None

    def request(self, offset: int, length: int) -> messages.Message:
        return {"remote": dataclasses.asdict(self), "offset": offset, "length": length}


class Missing(Exception):
    """Not a failure: the same read succeeds once the loader has done `request`."""

    def __init__(self, source: "RemoteSource", request: messages.Message) -> None:
        self.source = source
        self.request = request


class RemoteSource:
    """With `patience` a miss blocks, so it is for threads and packers. Without, it raises Missing."""

    def __init__(self, layers: Path, remote: Remote, patience: float | None = None) -> None:
        self.layers = layers
        self.size = remote.size
        self.turns = asyncio.Semaphore(REQUESTS_AT_ONCE)
        self._remote = remote
        self._patience = patience
        self._file: BlockFile | None = None

    def pread(self, offset: int, length: int) -> bytes:
        if offset + length > self.size:
            raise CorruptLayer(f"it ends before byte {offset + length}")
        while (data := self._cached(offset, length) if length else b"") is None:
            request = self._remote.request(offset, length)
            if self._patience is None:
                raise Missing(self, request)
            asyncio.run(load(self.layers, request, self._patience))
        return data

    def _cached(self, offset: int, length: int) -> bytes | None:
        # An error of the node's disk is a miss too: the loader writes the blocks anew, or says why it cannot.
        with contextlib.suppress(OSError):
            self._file = self._file or BlockFile(self.layers / block_file.FOLDER / self._remote.file_name)
            if (data := self._file.read(offset, length)) is not None:
                return data
        # The loader deletes a file that it has emptied.
        self._file = None
        return None


class LocalSource:
    """The checked bytes of a layer's own file. What cannot be read there comes from the layer's blob."""

    def __init__(self, source: Source, path: Path, patience: float | None = None) -> None:
        self.size = source.size
        self._source = source
        self._path = path
        self._patience = patience
        self._blob: RemoteSource | None = None
        self._copy: Source | None = None

    def pread(self, offset: int, length: int) -> bytes:
        try:
            return self._source.pread(offset, length)
        except (CorruptLayer, OSError) as error:
            if not self._blob:
                # Not before now: a layer is in use long before it is published.
                if not (remote := Remote.noted_on(self._path)):
                    raise
                self._blob = RemoteSource(self._path.parent, remote, self._patience)
                print(f"{self._path.name} is read from its blob: {error}", file=sys.stderr, flush=True)
        # Inside its wrappers a blob has the file's bytes, at the same offsets.
        self._copy = self._copy or Layer.read(self._blob).source
        return self._copy.pread(offset, length)


def with_copy(layer: Layer, path: Path, patience: float | None = None) -> Layer:
    return dataclasses.replace(layer, source=LocalSource(layer.source, path, patience))


def failure(error: Exception) -> messages.Message:
    """The reply of a helper that has met this error in its work on layers."""
    return messages.failure(errors.Corrupt(str(error)) if isinstance(error, CorruptLayer) else error)


def check_ids(ids: Sequence[str]) -> None:
    if len(ids) > MAX_LAYERS:
        raise errors.InvalidArgument(
            f"a stack holds at most {MAX_LAYERS} layers, and this one has {len(ids)}"
        )
    for layer_id in ids:
        if not LAYER_ID.fullmatch(layer_id):
            raise errors.InvalidArgument(f"a layer's id is a lower-case UUID, and {layer_id[:80]!r} is not")


def open_layer(path: Path, patience: float | None = None) -> Layer:
    """Whether the file is the layer or stands in for it."""
    try:
        file, copy = FileSource(path), Remote.noted_on(path)
        try:
            if not (remote := Remote.read(file)):
                return with_copy(Layer.read(file), path, patience)
        except (CorruptLayer, OSError):
            if not (remote := copy):
                raise
        return Layer.read(RemoteSource(path.parent, copy or remote, patience))
    except CorruptLayer as error:
        raise CorruptLayer(f"the layer {path.name} is damaged: {error}") from None


def stored_size(path: Path) -> int:
    file = FileSource(path)
    with contextlib.suppress(CorruptLayer):  # which is for the layer's readers to mend or report
        return (Remote.read(file) or file).size
    return file.size


async def load(layers: Path, request: messages.Message, patience: float) -> None:
    """Returns once the block cache has the range. Failures that may pass are tried again for `patience`."""
    give_up, delay = time.monotonic() + patience, 0.02
    while True:
        try:
            messages.result(await _ask(layers, request), f"load blob {request['remote']['digest']}")
            return
        except errors.AenvError as error:
            if isinstance(error, HOPELESS) or time.monotonic() >= give_up:
                raise
        await asyncio.sleep(delay)
        delay = min(2 * delay, 1)


async def once_loaded(missing: Missing, attempt: Callable[[], T]) -> T:
    """Repeats an attempt that met a miss, until it meets none."""
    give_up = time.monotonic() + WAIT_SECONDS
    while (patience := give_up - time.monotonic()) > 0:
        # Those that had to wait for a turn mostly find their blocks loaded, and spare the loader a request.
        async with missing.source.turns:
            try:
                return attempt()
            except Missing as error:
                missing = error
            await load(missing.source.layers, missing.request, patience)
    raise errors.TimedOut(f"a read's blocks were not loaded within {WAIT_SECONDS} s")


async def _ask(layers: Path, request: messages.Message) -> messages.Message:
    with contextlib.suppress(OSError):
        async with asyncio.timeout(WAIT_SECONDS):
            with messages.short_address(layers / SOCKET) as address:
                reader, writer = await asyncio.open_unix_connection(address)
            with contextlib.closing(writer):
                writer.write(messages.encode(request))
                if (line := await reader.readline()).endswith(b"\n"):
                    return dict(json.loads(line))
    return messages.failure(errors.Unavailable("the node's loader does not answer"))

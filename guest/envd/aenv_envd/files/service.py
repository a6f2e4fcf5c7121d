"""The methods of `filesystem.Filesystem`."""

import contextlib
import os
import stat

from aenv_envd import limits
from aenv_envd.errors import EXISTS, INVALID, NOT_FOUND, Refusal, attempt
from aenv_envd.files import paths, walks
from aenv_envd.files.entries import Describer
from aenv_envd.files.watchers import Watcher, Watchers
from aenv_envd.sandbox import Sandbox
from aenv_envd.system import small_files
from aenv_envd.waking import Turns
from aenv_envd.web.connection import Request
from aenv_envd.web.message import Message
from aenv_envd.web.replies import to_json
from aenv_envd.web.rpc import Stream

# inotify does not see the changes that others make to these.
_NETWORK_FILE_SYSTEMS = ("nfs", "nfs4", "cifs", "smb3", "fuse")


class FilesystemService:
    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self._watchers = Watchers()
        self._polled: dict[str, Watcher] = {}

    def _path(self, request: Request, message: Message, field: str = "path") -> str:
        return paths.resolve(message.text(field), self._sandbox.caller(request), self._sandbox.workdir)

    async def stat(self, request: Request, message: Message) -> dict[str, object]:
        path = self._path(request, message)
        with attempt(f"find {path}"):
            try:
                return {"entry": Describer(request).describe(path)}
            except NotADirectoryError:
                raise Refusal(NOT_FOUND, f"cannot find {path}: a part of it is not a directory") from None

    async def make_dir(self, request: Request, message: Message) -> dict[str, object]:
        path = self._path(request, message)
        if os.path.isdir(path):
            raise Refusal(EXISTS, f"the directory {path} already exists")
        with attempt(f"make the directory {path}"):
            paths.make_folders(path, self._sandbox.caller(request))
            return {"entry": Describer(request).describe(path)}

    async def move(self, request: Request, message: Message) -> dict[str, object]:
        source, destination = (
            self._path(request, message, "source"),
            self._path(request, message, "destination"),
        )
        with attempt(f"move {source} to {destination}"):
            os.lstat(source)
            paths.make_folders(os.path.dirname(destination), self._sandbox.caller(request))
            os.rename(source, destination)
            return {"entry": Describer(request).describe(destination)}

    async def remove(self, request: Request, message: Message) -> dict[str, object]:
        path = self._path(request, message)
        # Far more likely a variable that was never set than a wish to lose everything.
        if path == "/" or not message.text("path"):
            raise Refusal(INVALID, "cannot remove an empty path, or /")
        request.outlives_hang_up = True
        with attempt(f"remove {path}"):
            await walks.remove(path)
        return {}

    async def list_dir(self, request: Request, message: Message) -> list[bytes]:
        root, depth = self._path(request, message), message.number("depth", limits.LISTING_DEPTH) or 1
        pieces, piece, separator = [], bytearray(b'{"entries":['), b""
        with attempt(f"list {root}"):
            describer = Describer(request)
            async for path in walks.walk(root, depth):
                # It has gone since its folder was read, or is a part of /proc that is closed even to root.
                with contextlib.suppress(FileNotFoundError, ProcessLookupError, PermissionError):
                    piece += separator + to_json(describer.describe(path))
                    separator = b","
                if len(piece) > 64 * limits.KIB:
                    pieces.append(bytes(piece))
                    piece.clear()
        return [*pieces, bytes(piece + b"]}")]

    async def _watch(self, request: Request, message: Message) -> Watcher:
        root = self._path(request, message)
        with attempt(f"watch {root}"):
            status = os.stat(root)
            if not stat.S_ISDIR(status.st_mode):
                raise Refusal(INVALID, f"cannot watch {root}: it is not a directory")
            if not message.flag("allowNetworkMounts") and _is_network_mount(status.st_dev):
                raise Refusal(
                    INVALID, f"cannot watch {root}: it is on a network mount; set allow_network_mounts"
                )
        watcher = Watcher(
            root, recursive=message.flag("recursive"), with_entries=message.flag("includeEntry")
        )
        await self._watchers.add(watcher)
        return watcher

    async def watch_dir(self, stream: Stream) -> None:
        watcher = await self._watch(stream.request, await stream.message())
        try:
            await stream.send(b'{"start":{}}')
            while True:
                stream.check_deadline()
                if not watcher.events and not watcher.failure:
                    await stream.idle(watcher.wakeup, b'{"keepalive":{}}')
                for event in await _take_events(stream.request, watcher, 64):
                    await stream.send(b'{"filesystem":%b}' % event)
        finally:
            self._watchers.remove(watcher)

    async def create_watcher(self, request: Request, message: Message) -> dict[str, object]:
        name = f"w{os.urandom(12).hex()}"
        self._polled[name] = await self._watch(request, message)
        return {"watcherId": name}

    def _polled_name(self, message: Message) -> str:
        if (name := message.text("watcherId")) not in self._polled:
            raise Refusal(NOT_FOUND, f"watcher {name!r} not found")
        return name

    async def get_watcher_events(self, request: Request, message: Message) -> list[bytes]:
        watcher = self._polled[self._polled_name(message)]
        self._watchers.collect()
        return [b'{"events":[%b]}' % b",".join(await _take_events(request, watcher, limits.WATCH_EVENTS))]

    async def remove_watcher(self, _request: Request, message: Message) -> dict[str, object]:
        self._watchers.remove(self._polled.pop(self._polled_name(message)))
        return {}


async def _take_events(request: Request, watcher: Watcher, most: int) -> list[bytes]:
    if watcher.failure and not watcher.events:
        raise watcher.failure.with_traceback(None)
    describer = Describer(request) if watcher.with_entries and watcher.events else None
    events: list[bytes] = []
    turns = Turns()
    while watcher.events and len(events) < most:
        name, kind = watcher.events.popleft()
        event: dict[str, object] = {"name": name, "type": f"EVENT_TYPE_{kind}"}
        if describer and kind not in ("REMOVE", "RENAME"):
            with contextlib.suppress(OSError):
                event["entry"] = describer.describe(os.path.normpath(os.path.join(watcher.root, name)))
        events.append(to_json(event))
        await turns.give_way()
    return events


def _is_network_mount(device: int) -> bool:
    number = f"{os.major(device)}:{os.minor(device)}"
    for line in small_files.read("/proc/self/mountinfo").split("\n"):
        if line.split(" ")[2:3] == [number]:
            return line.partition(" - ")[2].split(" ")[0].partition(".")[0] in _NETWORK_FILE_SYSTEMS
    return False

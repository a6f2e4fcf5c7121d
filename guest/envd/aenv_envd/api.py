"""The routes of the port that E2B's clients reach."""

from aenv_envd.commands.main import Main
from aenv_envd.commands.service import ProcessService
from aenv_envd.errors import NOT_FOUND, Refusal
from aenv_envd.files.download import download
from aenv_envd.files.service import FilesystemService
from aenv_envd.files.upload import upload
from aenv_envd.sandbox import Sandbox
from aenv_envd.system import activity
from aenv_envd.system.usage import Usage
from aenv_envd.web import rpc, websocket
from aenv_envd.web.connection import Request
from aenv_envd.web.replies import reply, to_json


class Api:
    def __init__(self, sandbox: Sandbox, processes: ProcessService, main: Main, usage: Usage) -> None:
        self._sandbox = sandbox
        self._usage = usage
        files = FilesystemService(sandbox)
        self._unary: dict[str, rpc.UnaryMethod] = {
            "/process.Process/List": processes.list_running,
            "/process.Process/Update": processes.update,
            "/process.Process/SendInput": processes.send_input,
            "/process.Process/SendSignal": processes.send_signal,
            "/process.Process/CloseStdin": processes.close_stdin,
            "/aenv.Main/SendSignal": main.send_signal,
            "/filesystem.Filesystem/Stat": files.stat,
            "/filesystem.Filesystem/MakeDir": files.make_dir,
            "/filesystem.Filesystem/Move": files.move,
            "/filesystem.Filesystem/ListDir": files.list_dir,
            "/filesystem.Filesystem/Remove": files.remove,
            "/filesystem.Filesystem/CreateWatcher": files.create_watcher,
            "/filesystem.Filesystem/GetWatcherEvents": files.get_watcher_events,
            "/filesystem.Filesystem/RemoveWatcher": files.remove_watcher,
        }
        self._streams: dict[str, rpc.StreamMethod] = {
            "/process.Process/Start": processes.start,
            "/process.Process/Connect": processes.connect,
            "/process.Process/StreamInput": processes.stream_input,
            "/aenv.Main/Follow": main.follow,
            "/filesystem.Filesystem/WatchDir": files.watch_dir,
        }

    async def handle(self, request: Request) -> None:
        if request.path in self._unary or request.path in self._streams:
            await self._call(request)
            return
        match request.method, request.path:
            case "GET" | "HEAD", "/health":
                await reply(request, 204)
            case "GET" | "HEAD", "/files":
                self._sandbox.check_token_or_signature(request, "read")
                await download(self._sandbox, request)
            case "POST", "/files":
                self._sandbox.check_token_or_signature(request, "write")
                await upload(self._sandbox, request)
            case "GET", "/envs":
                if not _is_from_root(request):
                    self._sandbox.check_token(request)
                await reply(request, 200, to_json(self._sandbox.env))
            case "GET", "/metrics":
                self._sandbox.check_token(request)
                await reply(request, 200, to_json(self._usage.metrics()))
            case "GET", "/tunnel":
                self._sandbox.check_token(request)
                await websocket.tunnel(request)
            case _:
                raise Refusal(NOT_FOUND, f"envd has no route {request.method} {request.path}")

    async def _call(self, request: Request) -> None:
        try:
            self._sandbox.check_token(request)
            if request.path in self._unary:
                await rpc.serve_unary(request, self._unary[request.path])
            else:
                await rpc.serve_stream(request, self._streams[request.path])
        except Refusal as refusal:
            await rpc.refuse(request, refusal)


def _is_from_root(request: Request) -> bool:
    """A start command began before its sandbox had variables or a token."""
    address, port = request.connection.socket.getpeername()[:2]
    return bool(address == "127.0.0.1" and 0 < port < 1024 and activity.is_roots_port(port))

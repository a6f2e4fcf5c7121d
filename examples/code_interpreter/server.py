"""The server that `e2b-code-interpreter` talks to, in the sandbox. Each context is a Jupyter kernel.

It is root, so that it may ask envd for the sandbox's variables. Kernels run as `user`.
"""

import asyncio
import contextlib
import json
import os
import pwd
import queue
import re
import shutil
import signal
import socket
import sys
import tempfile
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

from aiohttp import ClientSession, TCPConnector, web
from jupyter_client.manager import AsyncKernelManager  # type: ignore[import-not-found]

Json = dict[str, Any]

PORT = 49999
ENVD = "http://127.0.0.1:49983"
USER = pwd.getpwnam("user")
DEFAULT = "python"
KERNEL = os.path.join(os.path.dirname(os.path.abspath(__file__)), "kernel.py")
MAX_REQUEST_BYTES = 64 << 20
FORMATS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
}
COLOURS = re.compile(r"\x1b\[[0-9;]*m")
# A variable that a cell has set stays, unless the one that we give under that name changes.
SET_VARIABLES = """
import os
for name, value in changes.items():
    os.environ.pop(name, None) if value is None else os.environ.update({name: value})
"""


class Context:
    """One kernel, which runs a cell at a time."""

    def __init__(self, context_id: str, cwd: str) -> None:
        self.info = {"id": context_id, "language": "python", "cwd": cwd}
        self._turn = asyncio.Lock()

    async def start(self) -> None:
        folder = self._folder = tempfile.mkdtemp(prefix="kernel-")
        # Unix sockets, as any TCP port of a sandbox can be reached from outside.
        self._kernel = AsyncKernelManager(
            transport="ipc", ip=f"{folder}/ipc", connection_file=f"{folder}/json"
        )
        self._kernel.kernel_spec.argv = [sys.executable, KERNEL, "-f", "{connection_file}"]
        self._kernel.write_connection_file()
        for path in (folder, f"{folder}/json"):
            os.chown(path, USER.pw_uid, USER.pw_gid)
        self._given: dict[str, str] = {}
        self._is_seeded = False
        await self._kernel.start_kernel(
            cwd=self.info["cwd"],
            env=os.environ | {"HOME": USER.pw_dir, "USER": USER.pw_name, "LOGNAME": USER.pw_name},
            extra_arguments=["--HistoryManager.enabled=False"],
            # It would take itself for an orphan, as it may not signal its parent.
            independent=True,
            user=USER.pw_uid,
            group=USER.pw_gid,
            extra_groups=os.getgrouplist(USER.pw_name, USER.pw_gid),
        )
        self._client = self._kernel.client()
        self._client.start_channels(stdin=False, hb=False, control=False)
        await self._client.wait_for_ready()

    async def stop(self, *, restart: bool = False) -> None:
        """A cell that is running ends with an error."""
        if await self._kernel.is_alive():
            await self._kernel.signal_kernel(signal.SIGKILL)
        async with self._turn:
            self._client.stop_channels()
            await self._kernel.shutdown_kernel(now=True)
            shutil.rmtree(self._folder)
            if restart:
                await self.start()

    async def execute(self, code: str, variables: dict[str, str]) -> AsyncGenerator[Json, None]:
        """Yields the lines of the reply. A caller that stops early interrupts the cell."""
        async with self._turn:
            if await self._kernel.is_alive():
                self._set_variables(variables)
                self._seed(variables)
                request = self._client.execute(code, allow_stdin=False, stop_on_error=False)
                try:
                    async for kind, content in self._messages(request):
                        if kind == "status" and content["execution_state"] == "idle":
                            return
                        if line := translate(kind, content):
                            yield line
                except (GeneratorExit, asyncio.CancelledError):
                    await self._kernel.interrupt_kernel()
                    raise
            value = "the kernel ended, and its variables are lost; it may have run out of memory"
            yield {"type": "error", "name": "KernelDied", "value": value, "traceback": ""}

    async def revive(self) -> None:
        """Gives a context whose kernel has died a new one."""
        if not self._turn.locked() and not await self._kernel.is_alive():
            await self.stop(restart=True)

    def _set_variables(self, wanted: dict[str, str]) -> None:
        names = self._given.keys() | wanted.keys()
        changes = {name: wanted.get(name) for name in names if wanted.get(name) != self._given.get(name)}
        if changes:
            self._client.execute(f"exec({SET_VARIABLES!r}, {{'changes': {changes!r}}})", silent=True)
        self._given = wanted

    def _seed(self, variables: dict[str, str]) -> None:
        """Once, before the first cell in a sandbox; a template's build has no id. A fork is an exact copy."""
        if variables.get("E2B_SANDBOX_ID") and not self._is_seeded:
            self._client.execute("__import__('_seeds').reseed()", silent=True)
            self._is_seeded = True

    async def _messages(self, request: str) -> AsyncIterator[tuple[str, Json]]:
        """Those that a request causes, until the kernel dies."""
        while await self._kernel.is_alive():
            # Replies say nothing that the other channel does not, and would pile up.
            while await self._client.shell_channel.msg_ready():
                await self._client.get_shell_msg()
            with contextlib.suppress(queue.Empty):
                message = await self._client.get_iopub_msg(timeout=0.5)
                if message["parent_header"].get("msg_id") == request:
                    yield message["msg_type"], message["content"]


def translate(kind: str, content: Json) -> Json | None:
    """From a message of Jupyter's to a line of E2B's."""
    if kind == "stream":
        return {"type": content["name"], "text": content["text"], "timestamp": time.time_ns()}
    if kind == "execute_input":
        return {"type": "number_of_executions", "execution_count": content["execution_count"]}
    if kind == "error":
        traceback = COLOURS.sub("", "\n".join(content["traceback"]))
        return {"type": "error", "name": content["ename"], "value": content["evalue"], "traceback": traceback}
    if kind in ("execute_result", "display_data"):
        known = {FORMATS[name]: value for name, value in content["data"].items() if name in FORMATS}
        extra = {name: value for name, value in content["data"].items() if name not in FORMATS}
        return {"type": "result", **known, "extra": extra, "is_main_result": kind == "execute_result"}
    return None


contexts: dict[str, Context] = {}
routes = web.RouteTableDef()


def find(context_id: str) -> Context:
    if context_id not in contexts:
        raise web.HTTPNotFound(text=f"there is no context {context_id}")
    return contexts[context_id]


async def read_order(request: web.Request) -> Json:
    order: Json = await request.json()
    if order.get("language") not in (None, "python"):
        raise web.HTTPBadRequest(text=f"this template runs Python, and not {order['language']}")
    return order


def low_socket(_: object) -> socket.socket:
    """envd takes a source port below 1024 as proof that root is asking."""
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    for port in range(1023, 0, -1):
        with contextlib.suppress(OSError):
            connection.bind(("127.0.0.1", port))
            break
    return connection


async def sandbox_variables() -> dict[str, str]:
    """Asked for each cell, as this process is older than its sandbox, and lives on in each fork."""
    async with (
        ClientSession(connector=TCPConnector(socket_factory=low_socket), raise_for_status=True) as session,
        session.get(f"{ENVD}/envs") as reply,
    ):
        return dict(await reply.json())


@routes.post("/execute")
async def execute(request: web.Request) -> web.StreamResponse:
    order = await read_order(request)
    context = find(order.get("context_id") or DEFAULT)
    variables = await sandbox_variables() | (order.get("env_vars") or {})
    reply = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
    await reply.prepare(request)
    async with contextlib.aclosing(context.execute(order["code"], variables)) as lines:
        async for line in lines:
            await reply.write(json.dumps(line).encode() + b"\n")
    if context in contexts.values():
        await asyncio.shield(context.revive())
    return reply


@routes.post("/contexts")
async def create_context(request: web.Request) -> web.Response:
    context = Context(str(uuid.uuid4()), (await read_order(request)).get("cwd") or USER.pw_dir)
    if not os.path.isdir(context.info["cwd"]):
        raise web.HTTPBadRequest(text=f"there is no folder {context.info['cwd']}")
    await context.start()
    contexts[context.info["id"]] = context
    return web.json_response(context.info)


@routes.get("/contexts")
async def list_contexts(_: web.Request) -> web.Response:
    return web.json_response([context.info for context in contexts.values()])


@routes.post("/contexts/{id}/restart")
async def restart_context(request: web.Request) -> web.Response:
    await asyncio.shield(find(request.match_info["id"]).stop(restart=True))
    return web.Response()


@routes.delete("/contexts/{id}")
async def remove_context(request: web.Request) -> web.Response:
    context = find(request.match_info["id"])
    if context is contexts[DEFAULT]:
        raise web.HTTPBadRequest(text="the default context can be restarted, but not removed")
    del contexts[context.info["id"]]
    await asyncio.shield(context.stop())
    return web.Response()


@routes.get("/health")
async def health(_: web.Request) -> web.Response:
    return web.Response()


async def application() -> web.Application:
    contexts[DEFAULT] = Context(DEFAULT, USER.pw_dir)
    await contexts[DEFAULT].start()
    app = web.Application(client_max_size=MAX_REQUEST_BYTES)
    app.add_routes(routes)
    return app


if __name__ == "__main__":
    # sudo kept the user's home, where Jupyter would make a `.ipython` that only root can write to.
    os.environ["HOME"] = pwd.getpwuid(os.getuid()).pw_dir
    # With cancellation, a client that gives up interrupts its cell.
    web.run_app(application(), port=PORT, handler_cancellation=True)

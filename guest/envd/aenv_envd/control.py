"""The routes of the port that only the nodelet reaches."""

import time
from collections.abc import Callable

from aenv_envd import journal
from aenv_envd.commands.main import Main
from aenv_envd.commands.table import CommandTable
from aenv_envd.errors import INVALID, NOT_FOUND, Refusal, attempt
from aenv_envd.sandbox import Sandbox
from aenv_envd.system import activity, addresses, free_space, image, kernel
from aenv_envd.system.page_cache import PageCache
from aenv_envd.system.timers import Timers
from aenv_envd.system.usage import Usage
from aenv_envd.web.connection import Connection, Request
from aenv_envd.web.message import Message
from aenv_envd.web.replies import reply, to_json
from aenv_envd.web.rpc import Call
from aenv_envd.web.tunnel import tunnel

_LATEST_TIME = 2**63 - 1
_LARGEST_DISK = 2**62
_LONGEST_AGE = 86400


class Control:
    def __init__(
        self,
        sandbox: Sandbox,
        usage: Usage,
        commands: CommandTable,
        main: Main,
        drop_all_but: Callable[[Connection], None],
        is_at_work: Callable[[Connection], bool],
    ) -> None:
        self._sandbox = sandbox
        self._usage = usage
        self._commands = commands
        self._main = main
        self._drop_all_but = drop_all_but
        self._is_at_work = is_at_work
        self._randomness = kernel.Randomness()
        self._timers = Timers()
        self._page_cache = PageCache()
        # How far behind the last /init found the clock.
        self._behind_ms = 0

    async def handle(self, request: Request) -> None:
        match request.method, request.path:
            case "POST", "/init":
                self._init(await _message(request), request.connection)
                await reply(request, 204)
            case "POST", "/clock":
                kernel.set_clock((await _message(request)).number("timeNs", _LATEST_TIME))
                await reply(request, 204)
            case "POST", "/addresses":
                message = await _message(request)
                with attempt("set the addresses in the private network"):
                    addresses.replace(message.texts("old"), message.texts("new"))
                await reply(request, 204)
            case "POST", "/sync":
                with attempt("flush the file systems"):
                    kernel.flush_file_systems()
                await reply(request, 204)
            case "POST", "/free-space":
                await reply(request, 200, to_json({"extents": _free_space(await _message(request))}))
            case "GET", "/metrics":
                await reply(request, 200, to_json(self._usage.metrics() | self._usage.strain()))
            case "GET", "/memory":
                await reply(request, 200, to_json(self._page_cache.report()))
            case "POST", "/reclaim":
                self._page_cache.reclaim((await _message(request)).number("seconds", _LONGEST_AGE))
                await reply(request, 204)
            case "GET", "/activity":
                await reply(request, 200, to_json(self._activity(request.connection)))
            case "GET", "/timeless":
                await reply(request, 200, to_json({"timeless": self._is_timeless()}))
            case "GET", "/logs":
                since = Message(request.query).number("since", _LATEST_TIME)
                await reply(request, 200, to_json(journal.entries(since)))
            case "GET", "/exit":
                request.is_work = False
                state = await self._main.await_end(Message(request.query).number("after"))
                await reply(request, 200, to_json({"run": state["run"], "status": state["end"]["status"]}))
            case "POST", "/outcomes":
                message = await _message(request)
                size, pids = (
                    message.number("tailBytes"),
                    [it.number("pid") for it in message.children("commands")],
                )
                await reply(request, 200, to_json([self._commands.outcome(pid, size) for pid in pids]))
            case "CONNECT", port:
                await tunnel(request, Message({"port": port}).number("port", 65535))
            case _:
                raise Refusal(NOT_FOUND, f"envd has no control route {request.method} {request.path}")

    def _activity(self, asking: Connection) -> dict[str, object]:
        cpu_ms, running = activity.processes()
        busy = running or self._is_at_work(asking) or activity.has_connections()
        timer_ms, ticks = (0, False) if busy else self._timers.look()
        return {
            "busy": busy,
            "cpu_ms": cpu_ms,
            "timer_ms": timer_ms,
            "ticks": ticks,
            "behind_ms": self._behind_ms,
        }

    def _is_timeless(self) -> bool:
        """Whether nothing would happen in a restored copy, for any length of time, until a request came."""
        return not activity.processes()[1] and self._timers.look() == (None, False)

    def _init(self, message: Message, connection: Connection) -> None:
        # Read everything first, so that a bad message changes nothing.
        token = message.text("accessToken")
        user = message.text("user") or "root"
        workdir = message.text("workdir")
        now = message.number("timeNs", _LATEST_TIME)
        restored, thawed, bare = map(message.flag, ("restored", "thawed", "bare"))
        mounts = [
            (drive.text("device"), drive.text("mountPath"), drive.text("subPath"), drive.flag("writable"))
            for drive in message.children("drives")
        ]
        env = message.variables("env") | {
            "E2B_SANDBOX": "true",
            "E2B_SANDBOX_ID": message.text("sandboxID"),
            "E2B_TEMPLATE_ID": message.text("templateID"),
        }
        try:
            entropy = bytes.fromhex(message.text("entropy"))
        except ValueError:
            raise Refusal(INVALID, "entropy must be hexadecimal") from None
        if workdir and not workdir.startswith(("/", "~")):
            workdir = f"/{workdir}"

        self._behind_ms = abs(now - time.time_ns()) // 10**6
        kernel.set_clock(now)
        self._randomness.reseed(entropy)
        if restored:
            self._drop_all_but(connection)
            self._usage.after_restore()
            if self._usage.own_kernel and not thawed:
                self._page_cache.after_restore()
        sandbox = self._sandbox
        first = sandbox.token is None
        if first:
            for mount in mounts:
                kernel.mount(*mount)
            image.prepare_kernel()
        if first and not bare:
            image.prepare_files()
        if not bare and (first or (user, workdir) != (sandbox.default_user, sandbox.workdir)):
            image.provide(user, workdir)
        sandbox.token, sandbox.env, sandbox.default_user, sandbox.workdir = token, env, user, workdir
        journal.log("info", f"{'restored' if restored else 'started'} as sandbox {env['E2B_SANDBOX_ID']}")


def _free_space(message: Message) -> list[free_space.Extent]:
    spans = [
        (span.number("start", _LARGEST_DISK), span.number("end", _LARGEST_DISK))
        for span in message.children("spans")
    ]
    with attempt("list the disk's free space"):
        return free_space.of_disk(message.text("disk"), spans)


async def _message(request: Request) -> Message:
    call = Call(request)
    with call:
        return await call.message()

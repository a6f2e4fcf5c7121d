"""The methods of `process.Process`."""

import asyncio
import contextlib
import errno
import signal
from binascii import b2a_base64
from functools import partial

from aenv_envd import guest, journal, limits
from aenv_envd.commands import tree
from aenv_envd.commands.command import Command
from aenv_envd.commands.main import Main
from aenv_envd.commands.output import Listener
from aenv_envd.commands.spawn import Launch, Spawner, resize_terminal
from aenv_envd.commands.table import CommandTable
from aenv_envd.errors import CONFLICT, DEADLINE, EXHAUSTED, INVALID, NOT_FOUND, Refusal, attempt
from aenv_envd.sandbox import Sandbox
from aenv_envd.web.connection import Request
from aenv_envd.web.message import Message
from aenv_envd.web.replies import to_json
from aenv_envd.web.rpc import Stream

# The exit codes that a shell gives for a program that it cannot run.
_EXIT_CODES = {errno.ENOENT: 127, errno.ENOTDIR: 127, errno.EACCES: 126, errno.ENOEXEC: 126}
# How long a kill waits to see the process go. One that is stuck in the kernel goes later.
_KILL_SECONDS = 5
_KEEPALIVE = b'{"event":{"keepalive":{}}}'


def _data_event(name: str, data: bytes | bytearray) -> bytes:
    return b'{"event":{"data":{"%b":"%b"}}}' % (name.encode(), b2a_base64(data, newline=False))


async def follow(
    commands: CommandTable, command: Command, stream: Stream, *, started_it: bool, offset: int | None = None
) -> None:
    """Sends a command's events to one client, from `offset` or else from where the last client stopped.

    Output counts as delivered when the peer's TCP has acknowledged it, not when it was written. What envd
    writes to a connection that a pause or a fork has cut is never acknowledged, so the next client gets it.
    """
    connection, output = stream.request.connection, command.output
    for carrier in command.carriers:
        carrier.settle()
    command.carriers = [*(c for c in command.carriers if not c.closed and c is not connection), connection]
    # Whoever asks for a command that was delivered to its very end has evidently not seen it.
    listener = Listener(0 if command.end_delivered else output.delivered)
    if offset is not None:
        if not output.record.start <= offset <= output.record.end:
            raise Refusal(CONFLICT, f"the output of process {command.pid} from byte {offset} on is not kept")
        listener.offset = offset
    output.listeners.append(listener)
    try:
        output.regulate()
        await stream.send(b'{"event":{"start":{"pid":%d}}}' % command.pid)
        while listener.offset < output.record.end or not command.end:
            stream.check_deadline()
            if listener.offset < output.record.end:
                await _send_next(command, listener, stream)
            else:
                listener.left_behind = False
                await stream.idle(listener.wakeup, _KEEPALIVE)
        if started_it and command.timed_out_after:
            raise Refusal(DEADLINE, f"the command was killed at its timeout of {command.timed_out_after:g} s")
        await stream.end(to_json({"event": {"end": command.end}}))
        connection.on_receipt(partial(commands.mark_end_delivered, command))
    finally:
        output.listeners.remove(listener)
        output.regulate()


async def _send_next(command: Command, listener: Listener, stream: Stream) -> None:
    record = command.output.record
    if (missed := record.start - listener.offset) > 0:
        line_end = b"\r\n" if command.has_terminal else b"\n"
        notice = b"[aenv: %d bytes of output were dropped here]%b" % (missed, line_end)
        events = [_data_event(name, notice) for name in record.dropped_streams(listener.offset)]
        listener.offset = record.start
    else:
        name, data = record.read(listener.offset)
        events = [_data_event(name, data)]
        listener.offset += len(data)
    command.output.regulate()
    for event in events:
        await stream.send(event)
    stream.request.connection.on_receipt(partial(command.output.mark_delivered, listener.offset))


class ProcessService:
    def __init__(self, sandbox: Sandbox, commands: CommandTable, spawner: Spawner, main: Main) -> None:
        self._main = main
        self._sandbox = sandbox
        self._commands = commands
        self._spawner = spawner

    async def start(self, stream: Stream) -> None:
        message = await stream.message()
        command = self._start(stream.request, message)
        if "main" in message:  # its output is in its log
            started = {"event": {"start": {"pid": command.pid}}, "state": self._main.state}
            await stream.end(to_json(started))
            return
        if stream.timeout:
            # The timeout is the command's, and outlives this stream.
            command.kill_after(stream.timeout)
            stream.timeout = 0
        await follow(self._commands, command, stream, started_it=True)

    def _start(self, request: Request, message: Message) -> Command:
        if len(self._commands.running) >= limits.COMMANDS:
            raise Refusal(EXHAUSTED, f"{limits.COMMANDS} commands are running already")
        terminal = _terminal_size(message) if "pty" in message else None
        tag, stdin = message.text("tag"), message.flag("stdin", True)
        is_main = "main" in message
        with attempt("start the command"):
            if is_main:
                self._main.prepare(message.child("main"))
            elif message.flag("besideMain"):
                self._main.check_running()
            launch = Launch(self._sandbox, self._sandbox.caller(request), message.child("process"))
            memory_kills = self._commands.memory_kills()
            try:
                child = self._spawner.spawn(launch, stdin=stdin, terminal=terminal)
            except OSError as error:
                if error.errno in _EXIT_CODES and (is_main or launch.as_docker):
                    raise Refusal(
                        INVALID, f"cannot run the program: {errno.errorcode[error.errno]}"
                    ) from None
                if error.errno in _EXIT_CODES:
                    complaint = f"{launch.argv[0][:4096]}: {error.strerror}\n"
                    stream = "pty" if terminal else "stderr"
                    return self._commands.add_failure(tag, stream, complaint, _EXIT_CODES[error.errno])
                if error.errno == errno.E2BIG:
                    raise Refusal(
                        INVALID,
                        "the command is too long: Linux allows 128 KiB for an argument or a variable, "
                        "and about 2 MiB for all; write it to a file and run that",
                    ) from None
                if error.errno == errno.EAGAIN:
                    raise Refusal(EXHAUSTED, "the sandbox is at its limit of processes") from None
                raise
        journal.log("info", f"process {child.pid} started as {launch.user.name}: {' '.join(launch.argv)}")
        if not is_main:
            return self._commands.add(child, launch.config, tag, memory_kills)
        command = self._commands.add(child, launch.config, guest.MAIN_TAG, memory_kills, self._main.log)
        self._main.begin(command, message.child("main"))
        return command

    async def connect(self, stream: Stream) -> None:
        message = await stream.message()
        command = self._commands.find(message.child("process"), ended_too=True)
        offset = message.number("from", limits.LAST_OFFSET) if "from" in message else None
        await follow(self._commands, command, stream, started_it=False, offset=offset)

    async def list_running(self, _request: Request, _message: Message) -> dict[str, object]:
        return {
            "processes": [
                {"pid": command.pid, "config": command.config} | ({"tag": command.tag} if command.tag else {})
                for command in self._commands.running.values()
                if not command.exited.is_set()
            ]
        }

    async def update(self, _request: Request, message: Message) -> dict[str, object]:
        command = self._commands.find(message.child("process"))
        if "pty" in message:
            if not command.has_terminal or command.input.fd is None:
                raise Refusal(INVALID, f"process {command.pid} has no terminal")
            with attempt("resize the terminal"):
                resize_terminal(command.input.fd, _terminal_size(message))
        return {}

    async def send_input(self, _request: Request, message: Message) -> dict[str, object]:
        await _write(self._commands.find(message.child("process")), message.child("input"))
        return {}

    async def stream_input(self, stream: Stream) -> None:
        command = None
        while (message := await stream.next_message()) is not None:
            if "start" in message:
                command = self._commands.find(message.child("start").child("process"))
            elif "data" in message:
                if not command:
                    raise Refusal(INVALID, "the stream must name a process before it sends data")
                await _write(command, message.child("data").child("input"))
        await stream.end(b"{}")

    async def close_stdin(self, _request: Request, message: Message) -> dict[str, object]:
        command = self._commands.find(message.child("process"))
        if command.has_terminal:
            raise Refusal(INVALID, "a terminal's input cannot be closed: send it Ctrl-D (byte 4)")
        await command.input.close_after_writes()
        return {}

    async def send_signal(self, _request: Request, message: Message) -> dict[str, object]:
        command = self._commands.find(message.child("process"), ended_too=True)
        # A fork bomb's shell exits at once, and then no new command can start to end the rest.
        if command.exited.is_set() and (command.killed or not tree.has_survivors(command.pid)):
            raise Refusal(NOT_FOUND, f"process with pid {command.pid} not found")
        if message.raw("signal") in ("SIGNAL_SIGTERM", signal.SIGTERM):
            tree.terminate(command.pid)
        elif message.raw("signal") in ("SIGNAL_SIGKILL", signal.SIGKILL):
            command.kill()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_KILL_SECONDS):
                    await command.exited.wait()
        else:
            raise Refusal(INVALID, "signal must be SIGNAL_SIGTERM or SIGNAL_SIGKILL")
        return {}


def _terminal_size(message: Message) -> tuple[int, int]:
    size = message.child("pty").child("size")
    return size.number("rows", 65535), size.number("cols", 65535)


async def _write(command: Command, message: Message) -> None:
    name = "pty" if command.has_terminal else "stdin"
    if name not in message:
        raise Refusal(INVALID, f"process {command.pid} takes its input as `{name}`")
    await command.input.write(message.data(name))

"""Sends a command's events to one client, from where the last client stopped.

Output counts as delivered when the peer's TCP has acknowledged it, not when it was written. What envd writes
to a connection that a pause or a fork has cut is never acknowledged, so the next client gets it.
"""

from binascii import b2a_base64
from functools import partial

from aenv_envd.commands.command import Command
from aenv_envd.commands.output import Listener
from aenv_envd.commands.table import CommandTable
from aenv_envd.errors import DEADLINE, Refusal
from aenv_envd.web.replies import to_json
from aenv_envd.web.rpc import Stream

_KEEPALIVE = b'{"event":{"keepalive":{}}}'


def _data_event(name: str, data: bytes | bytearray) -> bytes:
    return b'{"event":{"data":{"%b":"%b"}}}' % (name.encode(), b2a_base64(data, newline=False))


async def follow(commands: CommandTable, command: Command, stream: Stream, *, started_it: bool) -> None:
    connection, output = stream.request.connection, command.output
    for carrier in command.carriers:
        carrier.settle()
    command.carriers = [*(c for c in command.carriers if not c.closed and c is not connection), connection]
    # Whoever asks for a command that was delivered to its very end has evidently not seen it.
    listener = Listener(0 if command.end_delivered else output.delivered)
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

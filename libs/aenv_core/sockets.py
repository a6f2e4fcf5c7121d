"""What asyncio's transports lack for the TCP connections between hosts."""

import asyncio
import fcntl
import socket
import struct
import termios


def probe_when_idle(connection: socket.socket) -> None:
    """Has the kernel notice, in about a minute, a silent peer whose host has gone."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 4)


def reset(transport: asyncio.Transport) -> None:
    """Closes a connection in a way that the peer can tell from an orderly end. Unsent bytes are lost."""
    if not transport.is_closing():
        connection = transport.get_extra_info("socket")
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        transport.abort()


async def reset_once_delivered(transport: asyncio.Transport) -> None:
    """Waits for the peer to acknowledge all that was written, which no event tells of."""
    delay = 0.005
    while True:
        await asyncio.sleep(delay)
        if transport.is_closing() or not (transport.get_write_buffer_size() or _unacknowledged(transport)):
            break
        delay = min(delay * 2, 1)
    reset(transport)


def _unacknowledged(transport: asyncio.Transport) -> bool:
    return any(fcntl.ioctl(transport.get_extra_info("socket").fileno(), termios.TIOCOUTQ, bytes(4)))

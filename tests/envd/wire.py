"""The Connect protocol on a bare socket, for clients that stall or misbehave as the SDK will not."""

import base64
import http.client
import json
import struct

from tests.envd.guest import TOKEN


def frame(message):
    payload = json.dumps(message).encode()
    return struct.pack(">BI", 0, len(payload)) + payload


def shell(script, **more):
    return {"process": {"cmd": "/bin/sh", "args": ["-c", script]}, **more}


class Stream:
    def __init__(self, guest, method, message, headers=None):
        self.connection = http.client.HTTPConnection(guest.address)
        self.connection.sock = guest.connect()
        headers = {"Content-Type": "application/connect+json", "X-Access-Token": TOKEN, **(headers or {})}
        body = message if isinstance(message, bytes) else frame(message)
        self.connection.request(
            "POST", method if "/" in method else f"/process.Process/{method}", body, headers
        )
        self._response = self.connection.getresponse()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._response.close()
        self.connection.close()

    def next(self):
        """A process event, or any other message as it is."""
        _, size = struct.unpack(">BI", self._response.read(5))
        message = json.loads(self._response.read(size))
        return message.get("event", message)

    def pid(self):
        return self.next()["start"]["pid"]

    def rest(self):
        """All further output, and what came after it."""
        output = bytearray()
        while "data" in (event := self.next()):
            output += base64.b64decode(*event["data"].values())
        return bytes(output), event

"""A web application that tests run inside a sandbox: `python3 guest_app.py HOST PORT`."""

import base64
import hashlib
import http.server
import json
import socket
import sys
import threading

released = threading.Event()


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        if self.headers["Upgrade"] == "websocket":
            self.echo_websocket()
        elif self.path == "/events":
            self.send_events()
        else:
            if self.path == "/release":
                released.set()
            self.describe_request()

    do_POST = do_PUT = do_GET

    def describe_request(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0)).decode()
        headers = {name.lower(): value for name, value in self.headers.items()}
        seen = json.dumps({"method": self.command, "path": self.path, "headers": headers, "body": body})
        self.send_response(200)
        self.send_header("Content-Length", str(len(seen)))
        self.send_header("Set-Cookie", "a=1")
        self.send_header("Set-Cookie", "b=2")
        self.end_headers()
        self.wfile.write(seen.encode())

    def send_events(self):
        """The second event comes only after a request for /release."""
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(b"data: first\n\n")
        released.wait()
        released.clear()
        self.wfile.write(b"data: second\n\n")

    def echo_websocket(self):
        """Greets with the request's path, then sends every frame back, unmasked."""
        key = self.headers["Sec-WebSocket-Key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        self.send_response(101)
        self.send_header("Connection", "Upgrade")
        self.send_header("Upgrade", "websocket")
        self.send_header(
            "Sec-WebSocket-Accept", base64.b64encode(hashlib.sha1(key.encode()).digest()).decode()
        )
        self.send_header("Sec-WebSocket-Protocol", self.headers["Sec-WebSocket-Protocol"])
        self.end_headers()
        self.wfile.write(bytes([0x81, len(self.path)]) + self.path.encode())
        self.close_connection = True
        while start := self.rfile.read(2):
            short = start[1] & 0x7F
            extended = self.rfile.read({126: 2, 127: 8}.get(short, 0))
            size = int.from_bytes(extended) if extended else short
            mask = (self.rfile.read(4) * (size // 4 + 1))[:size]
            payload = (int.from_bytes(self.rfile.read(size)) ^ int.from_bytes(mask)).to_bytes(size)
            self.wfile.write(bytes([start[0], short]) + extended + payload)
            if start[0] & 0x0F == 8:
                return

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    http.server.ThreadingHTTPServer.address_family = socket.AF_INET6 if ":" in sys.argv[1] else socket.AF_INET
    server = http.server.ThreadingHTTPServer((sys.argv[1], int(sys.argv[2])), Handler)
    print("listening", flush=True)
    server.serve_forever()

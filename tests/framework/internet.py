"""An internet for tests: a namespace beyond the test run's own, with web servers and a name server.

    with Internet() as internet:
        sandbox.commands.run("curl -s http://example.test")  # prints "203.0.113.10"

While it is open, the test run's namespace (the "host") forwards packets, has a default route into it, and
finds its name server in /etc/resolv.conf. So nodelets need no settings, even those that run already. Every
address below is a stand-in that lives in that namespace, from which no route leads on.
"""

import contextlib
import functools
import http.server
import os
import socket
import socketserver
import ssl
import subprocess
import tempfile
import threading
from pathlib import Path

import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset

from aenv_nodelet.linux import mounts
from aenv_nodelet.linux.namespaces import in_network
from tests.rig.layout import RIG_ADDRESS

# The host's own public address.
HOST = "198.51.100.2"
GATEWAY = "198.51.100.1"
NAME_SERVER = "198.51.100.53"
EXAMPLE = "203.0.113.10"
API = "203.0.113.11"
OTHER = "192.0.2.20"
PRIVATE = "10.99.0.10"
METADATA = "169.254.169.254"
# One server in each kind of range that sandboxes must not reach.
CLOSED = (PRIVATE, "172.16.99.10", "192.168.99.10", "100.64.99.10", METADATA)
# Every address serves HTTP on port 80, and echoes TCP and UDP on this one.
ECHO_PORT = 7
# As a CDN does, each also serves any site that is asked for: on this port, and with TLS on 443.
SITES_PORT = 8080

# A list is a name's addresses, and a string is a CNAME.
NAMES = {
    "example.test": [EXAMPLE],
    "api.example.test": [API],
    "v2.api.example.test": [API],
    "other.test": [OTHER],
    "cdn.example.test": "other.test",
    "private.example.test": [PRIVATE],
}

FORWARDING = Path("/proc/sys/net/ipv4/ip_forward")


class Namespace:
    """An empty network namespace, held by a process that ends when this one does."""

    def __init__(self):
        command = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
        self._holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._holder.stdout.readline(), "cannot make a network namespace"
        self.pid = self._holder.pid

    @contextlib.contextmanager
    def entered(self):
        """Sockets made and programs started in the block are in the namespace. It must not await."""
        with open(f"/proc/{self.pid}/ns/net") as file, in_network(file.fileno()):
            yield

    def close(self):
        self._holder.kill()
        self._holder.wait()
        self._holder.stdin.close()
        self._holder.stdout.close()


def ip(*commands):
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


class Internet:
    def __init__(self):
        # Tests may change this.
        self.names = dict(NAMES)
        # Every name that was asked for, and (client, server) for every HTTP request.
        self.queries = []
        self.requests = []
        # The `Host` of every request for a site.
        self.sites = []

    def __enter__(self):
        routes = subprocess.run(["ip", "route", "show", "default"], capture_output=True, check=True).stdout
        assert not routes, "a test internet needs a namespace with no route out, as tests/conftest.py makes"
        with contextlib.ExitStack() as self._undo:
            self.namespace = Namespace()
            self._undo.callback(self.namespace.close)
            self._connect()
            self._serve()
            self._undo = self._undo.pop_all()
        return self

    def __exit__(self, *_):
        self._undo.close()

    def _connect(self):
        ip(f"link add wan type veth peer name lan netns {self.namespace.pid}")
        self._undo.callback(ip, "link delete wan")
        with self.namespace.entered():
            addresses = (NAME_SERVER, EXAMPLE, API, OTHER, *CLOSED)
            ip("link set lo up", "link set lan up", f"address add {GATEWAY}/24 dev lan")
            ip(*(f"address add {address}/32 dev lo" for address in addresses))
            ip(f"route add {RIG_ADDRESS} via {HOST}")
        ip(f"address add {HOST}/24 dev wan", "link set wan up", f"route add default via {GATEWAY}")
        self._undo.callback(FORWARDING.write_text, FORWARDING.read_text())
        FORWARDING.write_text("1")
        self.resolv_conf = self._undo.enter_context(resolv_conf(f"nameserver {NAME_SERVER}\n"))

    def _serve(self):
        with self.namespace.entered():
            servers = [
                _Tcp(("", 80), _Web),
                _Tcp(("", SITES_PORT), _Sites),
                _Tcp(("", 443), _SecureSites),
                _Tcp(("", ECHO_PORT), _Echo),
                *(_Udp((address, ECHO_PORT), _EchoDatagram) for address in (EXAMPLE, API, OTHER, *CLOSED)),
                _Tcp((NAME_SERVER, 53), _Names),
                _Udp((NAME_SERVER, 53), _NamesDatagram),
            ]
        for server in servers:
            self._run(server, self._undo)

    def _run(self, server, undo):
        server.internet = self
        thread = threading.Thread(target=server.serve, daemon=True)
        thread.start()
        undo.callback(server.stop, thread)

    @contextlib.contextmanager
    def name_server_on_host(self, address):
        """The same names from an address of the host, as systemd-resolved serves them."""
        with contextlib.ExitStack() as undo:
            self._run(_Udp((address, 53), _NamesDatagram), undo)
            yield

    def answer(self, wire, over_tcp):
        query = dns.message.from_wire(wire)
        reply = dns.message.make_response(query, recursion_available=True)
        (question,) = query.question
        name = question.name.to_text(omit_final_dot=True)
        self.queries.append(name)
        while isinstance(found := self.names.get(name), str):
            reply.answer.append(dns.rrset.from_text(f"{name}.", 60, "IN", "CNAME", f"{found}."))
            name = found
        if found is None:
            reply.set_rcode(dns.rcode.NXDOMAIN)
        elif question.rdtype == dns.rdatatype.A:
            reply.answer.append(dns.rrset.from_text(f"{name}.", 60, "IN", "A", *found))
        size = 65535 if over_tcp else max(query.payload, 512)
        return reply.to_wire(max_size=size, prefer_truncation=True)


@contextlib.contextmanager
def resolv_conf(text):
    """Shows another /etc/resolv.conf in this mount namespace, and yields a path to rewrite it by."""
    with tempfile.NamedTemporaryFile("w") as file:
        file.write(text)
        file.flush()
        os.chmod(file.name, 0o644)
        target = Path("/etc/resolv.conf").resolve()
        mounts.bind(file.name, target)
        try:
            yield Path(file.name)
        finally:
            mounts.unmount(target)


class _Stoppable:
    """socketserver's own loop polls, which makes stopping slow. Shutting the socket down wakes this one."""

    stopped = False

    def serve(self):
        while not self.stopped:
            self.handle_request()

    def stop(self, thread):
        self.stopped = True
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        thread.join()
        self.socket.close()

    def verify_request(self, request, client):
        return not self.stopped


class _Tcp(_Stoppable, socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 1024


class _Udp(_Stoppable, socketserver.UDPServer):
    pass


class _Web(http.server.BaseHTTPRequestHandler):
    """Answers with the address at which it was reached."""

    def do_GET(self):
        address = self.connection.getsockname()[0]
        self.server.internet.requests.append((self.client_address[0], address))
        self.send_response(200)
        self.send_header("Content-Length", str(len(address)))
        self.end_headers()
        self.wfile.write(address.encode())

    def log_message(self, *_):
        pass


class _Sites(http.server.BaseHTTPRequestHandler):
    """Answers with the site's name, and the length of the request's body if it has one."""

    protocol_version = "HTTP/1.1"

    def handle(self):
        with contextlib.suppress(OSError):
            super().handle()

    def do_GET(self):
        self.server.internet.sites.append(self.headers["Host"])
        received = len(self.rfile.read(int(self.headers.get("Content-Length", 0))))
        body = f"{self.headers['Host']} {received or ''}".strip()
        self.wfile.write(f"HTTP/1.1 200 OK\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())

    def do_POST(self):
        self.do_GET()

    def log_message(self, *_):
        pass


class _SecureSites(socketserver.BaseRequestHandler):
    def handle(self):
        with contextlib.suppress(OSError), _tls().wrap_socket(self.request, server_side=True) as secured:
            _Sites(secured, self.client_address, self.server)


@functools.cache
def _tls():
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -keyout -"
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    with tempfile.NamedTemporaryFile() as file:
        subprocess.run(command.split(), stdout=file, stderr=subprocess.DEVNULL, check=True)
        context.load_cert_chain(file.name)
    return context


class _Echo(socketserver.BaseRequestHandler):
    def handle(self):
        with contextlib.suppress(OSError):
            while data := self.request.recv(65536):
                self.request.sendall(data)


class _EchoDatagram(socketserver.BaseRequestHandler):
    def handle(self):
        data, server = self.request
        server.sendto(data, self.client_address)


class _Names(socketserver.StreamRequestHandler):
    def handle(self):
        while length := self.rfile.read(2):
            reply = self.server.internet.answer(self.rfile.read(int.from_bytes(length)), over_tcp=True)
            self.wfile.write(len(reply).to_bytes(2) + reply)


class _NamesDatagram(socketserver.BaseRequestHandler):
    def handle(self):
        wire, server = self.request
        server.sendto(self.server.internet.answer(wire, over_tcp=False), self.client_address)

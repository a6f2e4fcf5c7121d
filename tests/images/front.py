"""A fake of what stands before real registries: a token service, a CDN, a rate limit, a poor network."""

import base64
import contextlib
import http.server
import json
import socketserver
import threading
from urllib.parse import parse_qs, urlsplit

import httpx

RELAYED = ("content-range", "content-type", "docker-content-digest")


class Front:
    """Passes requests on to a registry, unless `intercept(request)` answers and returns true."""

    def __init__(self, registry, tls=None, host=None, port=0, namespace=None):
        """It listens beside the registry, or else at `host` in `namespace`."""
        front = self
        self.intercept = lambda request: False
        # The path and headers of each request.
        self.seen = []
        # The paths of the requests that Docker Hub would count against its allowance.
        self.pulls = []

        class Request(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                front.seen.append((self.path, self.headers))
                if self.command == "GET" and "/manifests/" in self.path:
                    front.pulls.append(self.path)
                if not front.intercept(self):
                    self.relay()

            do_POST = do_HEAD = do_CONNECT = do_GET

            def relay(self, cut_at=None):
                headers = {name: self.headers[name] for name in ("Accept", "Range") if name in self.headers}
                reply = front._http.get(urlsplit(self.path).path, headers=headers)
                kept = {name: value for name, value in reply.headers.items() if name in RELAYED}
                return self.answer(reply.status_code, reply.content, kept, cut_at)

            def answer(self, status, body=b"", headers=None, cut_at=None):
                self.send_response(status)
                for name, value in {"Content-Length": len(body), **(headers or {})}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(b"" if self.command == "HEAD" else body[:cut_at])
                return True

            def log_message(self, *_):
                pass

        self._http = httpx.Client(base_url=f"http://{registry.address}", trust_env=False, verify=False)
        with namespace.entered() if namespace else contextlib.nullcontext():
            self._server = socketserver.ThreadingTCPServer(
                (host or registry.address.partition(":")[0], port), Request
            )
        self._server.daemon_threads = True
        self.port = self._server.server_address[1]
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.address = "{}:{}".format(*self._server.server_address)
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()
        self._http.close()

    def want_basic(self, username, password):
        challenge = {"WWW-Authenticate": 'Basic realm="test"'}
        wanted = basic(username, password)
        self.intercept = lambda r: r.headers["Authorization"] != wanted and r.answer(401, headers=challenge)

    def act_as_ecr(self, folder):
        """Returns a Docker config, whose helper in `folder` notes each of its runs in `folder`/runs."""
        helper = folder / "docker-credential-ecr"
        answer = '{\\"Username\\": \\"AWS\\", \\"Secret\\": \\"$(cat token)\\"}'
        helper.write_text(f'#!/bin/sh\ncd {folder}; echo >>runs; echo "{answer}"\n')
        helper.chmod(0o755)
        (folder / "config.json").write_text(json.dumps({"credHelpers": {self.address: "ecr"}}))
        expired = "Your authorization token has expired. Reauthenticate and try again."
        denial = json.dumps({"errors": [{"code": "DENIED", "message": expired}]}).encode()

        def expire():
            (folder / "token").write_text(token := f"token-{len(self.seen)}")
            self._token = basic("AWS", token)

        def intercept(request):
            if not (given := request.headers["Authorization"]):
                return request.answer(401, headers={"WWW-Authenticate": 'Basic realm="ecr"'})
            return given != self._token and request.answer(403, denial)

        self.expire, self.intercept = expire, intercept
        expire()
        return folder / "config.json"

    def want_token(self, authorization=None, refresh_token=None):
        """A token is good for one repository, until `self.tokens` is emptied."""
        self.tokens = {}

        def intercept(request):
            url = urlsplit(request.path)
            if url.path == "/token":
                form = request.rfile.read(int(request.headers.get("Content-Length", 0))).decode()
                asked = {name: values[0] for name, values in parse_qs(url.query or form).items()}
                given = (request.headers["Authorization"], asked.get("refresh_token"), asked["service"])
                if given != (authorization, refresh_token, "a, service"):
                    return request.answer(401)
                self.tokens[token := f"token-{len(self.seen)}"] = asked["scope"]
                return request.answer(200, json.dumps({"access_token" if form else "token": token}).encode())
            scope = f"repository:{url.path.removeprefix('/v2/').rsplit('/', 2)[0]}:pull"
            if self.tokens.get(request.headers.get("Authorization", "").removeprefix("Bearer ")) == scope:
                return False
            challenge = f'Bearer realm="http://{self.address}/token",service="a, service",scope="{scope}"'
            return request.answer(401, headers={"WWW-Authenticate": challenge})

        self.intercept = intercept


def basic(username, password):
    return "Basic " + base64.b64encode(f"{username}:{password}".encode()).decode()

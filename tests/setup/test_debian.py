"""Packages come only from a signed archive, through the proxy that the host's apt uses."""

import http.server
import threading

import pytest

from aenv_cli.setup import debian
from aenv_cli.setup.programs import ProgramFailed


class UnsignedMirror(http.server.BaseHTTPRequestHandler):
    """A proxy that answers for every mirror, with a Release file that nobody signed."""

    def do_GET(self):
        self.server.credentials.add(self.headers["Proxy-Authorization"])
        body = b"Suite: trixie\nComponents: main\nDate: Sat, 09 Aug 2025 00:00:00 UTC\n"
        self.send_response(200 if self.path.endswith("/Release") else 404)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def test_an_unsigned_archive_is_refused_and_the_proxy_password_is_not_kept(apt_settings, tmp_path):
    target = tmp_path / "out/tree"
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), UnsignedMirror) as proxy:
        proxy.credentials = set()
        threading.Thread(target=proxy.serve_forever, args=[0.01]).start()
        apt_settings.write_text(f'Acquire::http::Proxy "http://me:s3cret@127.0.0.1:{proxy.server_port}";')
        try:
            with pytest.raises(ProgramFailed, match="is not signed") as failure:
                debian.extract("trixie", ["hostname"], target)
        finally:
            proxy.shutdown()

    assert proxy.credentials == {"Basic bWU6czNjcmV0"}
    assert "s3cret" not in str(failure.value)
    files = [path for path in target.parent.rglob("*") if path.is_file()]
    assert not [path for path in files if b"s3cret" in path.read_bytes()]

"""Installing Firecracker, from a local server laid out like its releases page."""

import hashlib
import http.server
import io
import os
import subprocess
import tarfile
import threading
from functools import partial

import pytest

from aenv_cli.setup import firecracker, host, install
from aenv_cli.setup.programs import silent
from aenv_core.config import Settings
from aenv_core.errors import AenvError, Corrupt, Unavailable

RELEASE = f"v1.16.1-{os.uname().machine}"
ARCHIVE = f"/releases/download/v1.16.1/firecracker-{RELEASE}.tgz"
CHECKSUM = f"{ARCHIVE}.sha256.txt"


class FakeReleases(http.server.BaseHTTPRequestHandler):
    """Serves bytes, and redirects to a string."""

    def do_HEAD(self):
        page = self.server.pages.get(self.path)
        self.send_response(404 if page is None else 302 if isinstance(page, str) else 200)
        if isinstance(page, str):
            self.send_header("Location", page)
        self.end_headers()
        if self.command == "GET" and isinstance(page, bytes):
            self.wfile.write(page)

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


def archive_of(programs):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        for name, script in programs.items():
            for suffix, content in ((".debug", b"symbols"), ("", f"#!/bin/sh\n{script}\n".encode())):
                member = tarfile.TarInfo(f"release-{RELEASE}/{name}-{RELEASE}{suffix}")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def published(archive):
    checksum = f"{hashlib.sha256(archive).hexdigest()}  firecracker-{RELEASE}.tgz\r\n"
    return {"/storage/1": archive, CHECKSUM: checksum.encode()}


@pytest.fixture
def server():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), FakeReleases) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/releases"
        server.pages = {
            "/releases/latest": "/releases/tag/v1.16.1",
            "/releases/tag/v1.16.1": b"",
            ARCHIVE: "/storage/1",
            **published(archive_of({"firecracker": "echo Firecracker", "jailer": "echo Jailer"})),
        }
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def kvm_host(server, cache, monkeypatch):
    """The settings of a host that seems to have KVM, and has a guest kernel of its own."""
    monkeypatch.setattr(host, "why_no_kvm", lambda: None)
    monkeypatch.setattr(firecracker, "piece", partial(firecracker.piece, releases=server.url))
    return Settings(cache=cache, firecracker={"kernel": "/opt/vmlinux", "initrd": "/opt/initrd"})


def test_a_kvm_host_gets_the_current_release_once(server, kvm_host):
    assets = install(kvm_host)
    assert subprocess.check_output([assets.firecracker.binary]) == b"Firecracker\n"
    assert subprocess.check_output([assets.firecracker.jailer]) == b"Jailer\n"
    assert assets.criu

    server.pages.clear()
    assert install(kvm_host) == assets


def test_a_failed_download_stops_set_up_only_if_firecracker_was_asked_for(server, kvm_host, capfd):
    server.pages.clear()
    assets = install(kvm_host)
    assert assets.criu
    assert not assets.firecracker
    assert "Going on without the firecracker runtime: cannot download" in capfd.readouterr().err

    with pytest.raises(Unavailable, match=r"404.*firecracker\.binary"):
        install(kvm_host, {"firecracker"})


@pytest.mark.parametrize(
    ("pages", "error", "message"),
    [
        ({"/storage/1": archive_of({"firecracker": "", "jailer": ""})}, Corrupt, "is published beside it"),
        ({CHECKSUM: b"<html>Sign in</html>"}, Corrupt, "holds no SHA-256"),
        ({CHECKSUM: None}, Unavailable, "404"),
        ({"/releases/latest": b""}, Unavailable, "cannot tell Firecracker's current release"),
        ({"/storage/1": bytes(2 << 20)}, Corrupt, "larger than 1 MiB"),
        (published(b"no archive"), Corrupt, "cannot unpack"),
        (published(archive_of({"firecracker": ""})), Corrupt, "holds no file .*jailer"),
        (published(archive_of({"firecracker": "exit 1", "jailer": ""})), AenvError, "cannot run firecracker"),
    ],
    ids=["altered", "bad checksum", "no checksum", "no tag", "huge", "not a tar", "no jailer", "broken"],
)
def test_a_wrong_release_is_refused_and_nothing_is_kept(server, tmp_path, monkeypatch, pages, error, message):
    monkeypatch.setattr(firecracker, "MAX_BYTES", 1 << 20)
    server.pages |= pages
    with pytest.raises(error, match=message):
        firecracker.piece(tmp_path, server.url).make(silent)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    ("flags", "device", "reason"),
    [
        ("fpu vmx sse", True, None),
        ("fpu svm", True, None),
        ("fpu svm_lock hypervisor", True, "the CPU shows neither vmx nor svm"),
        ("vmx", False, "there is no /dev/kvm"),
    ],
)
def test_kvm_takes_both_the_flag_and_the_device(tmp_path, flags, device, reason):
    for folder in ("proc", "dev"):
        (tmp_path / folder).mkdir()
    (tmp_path / "proc/cpuinfo").write_text(f"processor\t: 0\nflags\t\t: {flags}\n")
    if device:
        (tmp_path / "dev/kvm").touch()
    assert host.why_no_kvm(tmp_path) == reason

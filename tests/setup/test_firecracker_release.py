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
from aenv_nodelet.runtimes.firecracker import installed

MACHINE = os.uname().machine
RELEASE = f"v1.12.1-{MACHINE}"
ARCHIVE = f"/releases/download/v1.12.1/firecracker-{RELEASE}.tgz"


class FakeReleases(http.server.BaseHTTPRequestHandler):
    """Serves bytes, and redirects to a string."""

    def do_GET(self):
        page = self.server.pages.get(self.path)
        self.send_response(404 if page is None else 302 if isinstance(page, str) else 200)
        if isinstance(page, str):
            self.send_header("Location", page)
        self.end_headers()
        if isinstance(page, bytes):
            self.wfile.write(page)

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


@pytest.fixture
def server(monkeypatch):
    def publish(archive):
        """As the pinned release, which cannot be had here."""
        server.pages["/storage/1"] = archive
        monkeypatch.setitem(firecracker.SHA256, MACHINE, hashlib.sha256(archive).hexdigest())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), FakeReleases) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/releases"
        server.pages = {"/releases/latest": "/releases/tag/v9.0.0", ARCHIVE: "/storage/1"}
        server.publish = publish
        publish(archive_of({"firecracker": "echo Firecracker v1.12.1", "jailer": "echo Jailer v1.12.1"}))
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def kvm_host(server, cache, monkeypatch):
    """The settings of a host that seems to have KVM, and has a guest kernel of its own."""
    monkeypatch.setattr(host, "why_no_kvm", lambda: None)
    monkeypatch.setattr(firecracker, "piece", partial(firecracker.piece, releases=server.url))
    return Settings(cache=cache, firecracker={"kernel": "/opt/vmlinux", "initrd": "/opt/initrd"})


def test_a_kvm_host_gets_the_pinned_release_once(server, kvm_host):
    assets = install(kvm_host)
    assert subprocess.check_output([assets.firecracker.binary]) == b"Firecracker v1.12.1\n"
    assert subprocess.check_output([assets.firecracker.jailer]) == b"Jailer v1.12.1\n"
    assert assets.criu

    server.pages.clear()
    assert install(kvm_host) == assets


def test_the_pinned_release_is_one_that_the_tests_run():
    assert installed.Version.parse(firecracker.TAG).tried


async def test_a_node_keeps_the_releases_that_earlier_set_ups_fetched(server, kvm_host):
    def fetched_earlier(folder, version):
        (folder := kvm_host.cache / folder).mkdir()
        for name in ("firecracker", "jailer"):
            (folder / name).write_text(f"#!/bin/sh\necho v{version}\n")
            (folder / name).chmod(0o755)
        return folder

    earlier = install(kvm_host, {"container"})
    earlier.firecracker = firecracker.of_piece(fetched_earlier("firecracker-0123456789abcdef", "1.16.1"))
    earlier.save(kvm_host.cache)
    fetched_earlier("firecracker-refused", "1.14.0")
    (fetched_earlier("firecracker-broken", "1.15.1") / "jailer").unlink()

    assets = install(kvm_host)

    settings = Settings(cache=kvm_host.cache, firecracker=dict.fromkeys(("kernel", "initrd"), "/etc/passwd"))
    current = await installed.find(settings, assets)
    others = await installed.find_others(settings, current)
    assert str(current.version) == "1.12.1"
    assert {version: each.binary for version, each in others.items()} == {
        "1.16.1": earlier.firecracker.binary
    }


def test_a_failed_download_stops_set_up_only_if_firecracker_was_asked_for(server, kvm_host, capfd):
    server.pages.clear()
    assets = install(kvm_host)
    assert assets.criu
    assert not assets.firecracker
    assert "Going on without the firecracker runtime: cannot download" in capfd.readouterr().err

    with pytest.raises(Unavailable, match=r"404.*firecracker\.binary"):
        install(kvm_host, {"firecracker"})


@pytest.mark.parametrize(
    ("archive", "pinned", "error", "message"),
    [
        (archive_of({"firecracker": "", "jailer": ""}), False, Corrupt, "but that of the release is"),
        (b"<html>Sign in</html>", False, Corrupt, "but that of the release is"),
        (None, False, Unavailable, "404"),
        (bytes(2 << 20), False, Corrupt, "larger than 1 MiB"),
        (b"no archive", True, Corrupt, "cannot unpack"),
        (archive_of({"firecracker": ""}), True, Corrupt, "holds no file .*jailer"),
        (archive_of({"firecracker": "exit 1", "jailer": ""}), True, AenvError, "cannot run firecracker"),
    ],
    ids=["altered", "a portal", "absent", "huge", "not a tar", "no jailer", "broken"],
)
def test_a_wrong_release_is_refused_and_nothing_is_kept(
    server, tmp_path, monkeypatch, archive, pinned, error, message
):
    monkeypatch.setattr(firecracker, "MAX_BYTES", 1 << 20)
    server.pages["/storage/1"] = archive
    if pinned:
        server.publish(archive)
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

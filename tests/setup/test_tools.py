"""The guest-tools drive, in an image that has nothing, or only traps."""

import json
import os
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from aenv_cli.setup import interpreter, tools
from aenv_cli.setup.programs import find, silent
from aenv_core import guest
from tests.framework.waiting import until

# What glibc and Python would read. Each is a FIFO, so opening it never returns.
TRAPS = [
    "etc/ld.so.preload",
    "etc/ld.so.cache",
    "etc/localtime",
    "etc/nsswitch.conf",
    "etc/passwd",
    "lib64/ld-linux-x86-64.so.2",
    "lib/x86_64-linux-gnu/libc.so.6",
    "pyvenv.cfg",
    "usr/lib/locale/locale-archive",
    "usr/lib/locale/C.utf8/LC_CTYPE",
    "usr/lib/ssl/openssl.cnf",
    "usr/share/locale/locale.alias",
]


@contextmanager
def hostile_image(root, drive):
    """Yields the command that runs a program there as process 1, with an empty environment."""
    for trap in TRAPS:
        (root / trap).parent.mkdir(parents=True, exist_ok=True)
        os.mkfifo(root / trap)
    mount = root / interpreter.DRIVE
    mount.mkdir(parents=True)
    for folder in ("proc", "sys"):
        (root / folder).mkdir()
    for device in ("null", "urandom"):
        os.mknod(root / "dev" / device, 0o20666, os.stat(f"/dev/{device}").st_rdev)
    subprocess.run(["mount", "-o", "loop,ro", drive, mount], check=True)
    try:
        yield [find("unshare"), "--uts", "--pid", "--fork", "--kill-child", "--mount-proc", f"--root={root}"]
    finally:
        subprocess.run(["umount", "--lazy", mount], check=True)


@pytest.fixture
def enter(installed, tmp_path):
    with hostile_image(tmp_path, installed.tools.path) as command:
        yield command


def test_init_uses_nothing_of_the_image_and_sets_no_variable(cache, tmp_path):
    reporter = b"""
import asyncio, ctypes, hashlib, json, os, sys, threading, time, httptools
threading.Thread(target=time.localtime).start()
print(json.dumps({
    "pid": os.getpid(),
    "environment": dict(os.environ),
    "c_environment": ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.CDLL(None), "environ")[0],
    "names": [open("/proc/1/comm").read(), open("/proc/1/cmdline").read(), os.readlink("/proc/1/exe")],
    "mapped": [line.split()[-1] for line in open("/proc/1/maps") if " /" in line],
    "open": sorted(os.listdir("/proc/1/fd")),
    "encoding": sys.getfilesystemencoding(),
}))
"""
    piece = tools.piece(cache, {"__init__.py": b"", "__main__.py": reporter})
    piece.make(silent)
    with hostile_image(tmp_path / "image", tools.of_piece(piece.folder).path) as enter:
        seen = json.loads(subprocess.check_output([*enter, guest.INIT], env={}, timeout=60))

    assert seen["pid"] == 1
    assert (seen["environment"], seen["c_environment"]) == ({}, None)
    assert "python" not in "".join(seen["names"]).lower()
    assert {path[: len(guest.TOOLS_MOUNT)] for path in seen["mapped"]} == {guest.TOOLS_MOUNT}
    # The fourth is the listing's own.
    assert seen["open"] == ["0", "1", "2", "3"]
    assert seen["encoding"] == "utf-8"


def test_every_module_of_envd_imports_on_the_drive(enter):
    names = [Path("aenv_envd", name).with_suffix("").as_posix() for name in tools.envd_source()]
    modules = [name.replace("/", ".") for name in names if not name.endswith(("__main__", "__init__"))]
    script = f"import aenv_envd, {', '.join(modules)}; print('imported')"
    output = subprocess.check_output([*enter, interpreter.PROGRAM, "-ISBc", script], env={}, timeout=60)
    assert output == b"imported\n"


def test_the_drive_lends_a_shell_to_an_image_with_none(enter):
    shell = [f"{guest.TOOLS_MOUNT}/bin/sh", "-c", "echo a b | wc -w"]
    assert subprocess.check_output([*enter, *shell], env={}, timeout=60) == b"2\n"


def test_envd_answers_from_an_image_with_no_shell_or_libc(enter):
    def health():
        assert init.poll() is None
        try:
            with socket.create_connection(("127.0.0.1", guest.ENVD_PORT)) as connection:
                connection.sendall(b"GET /health HTTP/1.1\r\nHost: sandbox\r\n\r\n")
                return connection.recv(100)
        except ConnectionRefusedError:
            return None

    with subprocess.Popen([*enter, guest.INIT], env={}) as init:
        try:
            assert until(health, "envd answers").startswith(b"HTTP/1.1 204")
        finally:
            init.kill()

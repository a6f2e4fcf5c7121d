"""What the corpus builds from: base images, a context, and servers for ADD."""

import bz2
import contextlib
import gzip
import lzma
import os
import socket
import subprocess
import sys

import zstandard

from tests.framework import layers
from tests.framework.docker import run
from tests.framework.internet import EXAMPLE, Internet
from tests.framework.layers import MTIME, file, folder, hardlink, symlink
from tests.framework.waiting import until

WEB_PORT, GIT_PORT = 8000, 9418
# CAP_NET_BIND_SERVICE, permitted and effective.
CAPABILITY = bytes.fromhex("0100000200040000000000000000000000000000")


def push_bases(registry):
    accounts = layers.layer(
        file("etc/passwd", "root:x:0:0::/root:/bin/sh\nann:x:1001:1500::/home/ann:/bin/sh\n"),
        file("etc/group", "root:x:0:\nstaff:x:1500:\nwheel:x:10:ann\n"),
        file("etc/hosts", "the image's own\n"),
        folder("root", 0o700),
        folder("home"),
        folder("home/ann", uid=1001, gid=1500),
        folder("app", uid=1001, gid=1500),
        folder("opt"),
        file("opt/capable", "x", mode=0o4755, uid=7, gid=8, xattrs={"security.capability": CAPABILITY}),
    )
    tars = [layers.busybox(), accounts]
    registry.push("corpus/plain:1", tars)
    registry.push(
        "corpus/configured:1",
        tars,
        Env=["PATH=/opt/bin:/usr/bin", "LANG=C.UTF-8", "EMPTY="],
        User="ann",
        WorkingDir="/app",
        Entrypoint=["/bin/echo", "inherited"],
        Cmd=["command"],
        Labels={"kept": "base", "replaced": "base"},
        ExposedPorts={"22/tcp": {}},
        Volumes={"/data": {}},
        StopSignal="SIGQUIT",
        Healthcheck={"Test": ["CMD", "true"], "Interval": 5 * 10**9},
    )
    registry.push("corpus/onbuild:1", tars, OnBuild=["COPY src /triggered", "ENV TRIGGERED=yes"])


def write_context(context):
    files = {
        "data": "data\n",
        "a b.txt": "a space\n",
        "café.txt": "an accent\n",
        "x[1].txt": "brackets\n",
        "script.sh": "#!/bin/sh\necho script\n",
        "private": "private\n",
        "src/main.c": "main\n",
        "src/.hidden": "hidden\n",
        "src/notes.md": "notes\n",
        "src/lib/one.c": "one\n",
        "src/lib/deep/two.c": "two\n",
        "src/build.log": "ignored\n",
        "src/keep.log": "ignored, and then not\n",
        "cache/junk": "ignored\n",
        "cache/wanted/file": "below an ignored folder\n",
        "fake.tar.gz": "no archive\n",
        ".dockerignore": "# A comment\n**/*.log\n!src/keep.log\n/cache\n!cache/wanted\n",
    }
    tar = layers.layer(
        folder("pack", 0o750, uid=5, gid=6),
        file("pack/program", "program", mode=0o4755, uid=5, gid=6, uname="ann"),
        hardlink("pack/again", "pack/program"),
        symlink("pack/link", "/etc/passwd"),
        file("./implied/folders/file", "implied"),
    )
    archives = {
        "pack.tar": tar,
        "pack.tar.gz": gzip.compress(tar, mtime=0),
        "pack.tar.bz2": bz2.compress(tar),
        "pack.txz": lzma.compress(tar),
        "pack.zst": zstandard.compress(tar),
        "text.gz": gzip.compress(b"no tar", mtime=0),
    }
    for name, content in ({name: text.encode() for name, text in files.items()} | archives).items():
        (context / name).parent.mkdir(parents=True, exist_ok=True)
        (context / name).write_bytes(content)
    (context / "src/empty").mkdir()
    for name, target in {
        "link": "data",
        "srclink": "src",
        "src/up": "../data",
        "cache/wanted/lost": "/none",
    }.items():
        (context / name).symlink_to(target)
    for name, mode in {"script.sh": 0o775, "private": 0o600, "src/lib": 0o750, "src/empty": 0o2777}.items():
        (context / name).chmod(mode)
    for path in context.rglob("*"):
        os.chown(path, 1234, 1234, follow_symlinks=False)
        os.utime(path, (MTIME, MTIME), follow_symlinks=False)


@contextlib.contextmanager
def servers(context, work):
    """Serves the context's files over HTTP, and a repository of two commits. Yields the first commit."""
    git = ["git", "-C", work / "project.git", "-c", "user.name=test", "-c", "user.email=test@example.test"]
    run("git", "init", "--initial-branch=main", work / "project.git")
    for version in ("v1", "v2"):
        (work / "project.git/docs").mkdir(exist_ok=True)
        (work / "project.git/docs" / version).write_text(version)
        (work / "project.git/run").write_text(version)
        (work / "project.git/run").chmod(0o755)
        for command in (["add", "."], ["commit", "-m", version], ["tag", version]):
            run(*git, *command)
    commands = {
        WEB_PORT: [sys.executable, "-m", "http.server", "--directory", context, str(WEB_PORT)],
        GIT_PORT: [f"{run('git', '--exec-path').strip()}/git-daemon", "--export-all", f"--base-path={work}"],
    }
    with Internet() as internet, contextlib.ExitStack() as stack:
        for port, command in commands.items():
            with internet.namespace.entered():
                server = stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
            stack.callback(server.kill)
            until(lambda port=port: _listens(port), f"port {port} is served")
        yield run(*git, "rev-parse", "v1").strip()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex((EXAMPLE, port)) == 0

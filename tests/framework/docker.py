"""A Docker engine inside the test run's namespaces, which leaves the host as it was."""

import contextlib
import os
import secrets
import subprocess
from pathlib import Path

from tests.beside_docker import prepare
from tests.framework.waiting import until

# Only the network's sysctls belong to a namespace, so the engine may write no others.
_PRIVATE = """
mount -t tmpfs tmpfs /run
for part in fs kernel vm; do mount --bind -o ro /proc/sys/$part /proc/sys/$part; done
[ "$0" = /usr ] || mount --bind "$0" /usr
exec dockerd "$@"
"""


def run(*command, env=None, **options):
    """What it printed. It must succeed."""
    words = list(map(str, command))
    done = subprocess.run(words, env=os.environ | (env or {}), capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{words}\n{done.stdout[-4000:]}\n{done.stderr[-4000:]}"
    return done.stdout


def client_variables(folder):
    """With these, `docker` and `docker compose` are the prepared ones, and know nothing of the host's."""
    assert prepare.clients().exists(), "Docker's clients are missing: run `python -m tests.prepare`"
    (folder / "cli-plugins").mkdir(parents=True)
    (folder / "cli-plugins/docker-compose").symlink_to(prepare.clients() / "docker-compose")
    return {"PATH": f"{prepare.clients()}:{os.environ['PATH']}", "DOCKER_CONFIG": str(folder)}


@contextlib.contextmanager
def docker_engine(folder, usr=None, **settings):
    """Yields what runs its client. `usr` has another release of both, with the libraries that they need."""
    folder.mkdir()
    (folder / "daemon.json").write_text("{}")
    name = f"aenv-docker-{secrets.token_hex(4)}"
    # A socket's path must be short.
    address = f"unix:///tmp/{name}.sock"
    options = {
        "config-file": folder / "daemon.json",
        "data-root": folder / "data",
        "host": address,
        "cgroup-parent": name,
        "exec-opt": "native.cgroupdriver=cgroupfs",
    } | {key.replace("_", "-"): value for key, value in settings.items()}
    flags = [f"--{key}={value}" for key, value in options.items()]
    command = ["unshare", "--mount", "sh", "-ec", _PRIVATE, usr or "/usr", *flags]

    def docker(*arguments, **options):
        client = ["nsenter", "--mount", f"--target={engine.pid}", "docker"] if usr else ["docker"]
        return run(*client, *arguments, env=docker.variables, **options)

    docker.variables = {"DOCKER_HOST": address, "DOCKER_CONFIG": str(folder), "DOCKER_BUILDKIT": "0"}
    with (folder / "log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as engine:
        try:
            until(
                lambda: engine.poll() or "API listen on" in (folder / "log").read_text(),
                "dockerd starts",
                120,
            )
            assert engine.poll() is None, (folder / "log").read_text()
            yield docker
        finally:
            engine.terminate()
            engine.wait()
            for group in run(
                "find", "/sys/fs/cgroup", "-ignore_readdir_race", "-name", name, "-prune"
            ).split():
                for path, _, _ in os.walk(group, topdown=False):
                    Path(path).rmdir()


def prepared_engine(folder, **settings):
    """Debian's release, from the cache. It leaves the firewall and forwarding to the cluster beside it."""
    assert prepare.usr().exists(), "Docker is missing: run `python -m tests.prepare`"
    off = dict.fromkeys(("iptables", "ip6tables", "ip_forward"), "false")
    return docker_engine(folder, prepare.usr(), **off, **settings)

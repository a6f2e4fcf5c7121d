"""Docker inside a microVM, and the kernel modules that are loaded for it."""

import httpx
import pytest

from tests.firecracker import prepare
from tests.framework import toolbox
from tests.framework.internet import EXAMPLE, Internet
from tests.framework.sandboxes import PATIENCE, create, fork, sh
from tests.framework.waiting import SCALE

# dockerd gives a containerd of its own 15 s to start, which is too little on an emulated host.
START_DOCKER = """
containerd &>/var/log/containerd.log &
until grep -qs 'successfully booted' /var/log/containerd.log; do kill -0 $!; sleep 1; done
dockerd &>/var/log/dockerd.log &
until grep -qs 'API listen' /var/log/dockerd.log; do
    kill -0 $! || { tail /var/log/dockerd.log >&2; exit 1; }
    sleep 1
done
tar -c -C /usr/bin busybox | docker import - busybox
docker run --detach --name web --publish 8000:80 busybox \
    /busybox sh -c 'echo first >/note; exec /busybox httpd -f'
until busybox wget -qO- 127.0.0.1:8000/note; do sleep 1; done
"""


def root(sandbox, command):
    return sh(sandbox, f"set -e; {command}", user="root", timeout=2 * PATIENCE)


def modules(sandbox):
    return {line.split()[0] for line in root(sandbox, "cat /proc/modules").splitlines()}


def published_note(cluster, sandbox):
    headers = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "8000"}
    return httpx.get(f"{cluster.url}/note", headers=headers, timeout=PATIENCE).raise_for_status().text


@pytest.mark.timeout(240 * SCALE)
def test_docker_runs_with_its_default_storage_and_network_and_through_a_fork(cluster):
    assert prepare.PIECE.is_whole(), "run `python -m tests.firecracker.prepare`"
    parent = create(toolbox.add_to(cluster, prepare.NAME, prepare.PIECE))
    assert all("virtio" in name or "failover" in name for name in modules(parent))

    root(parent, START_DOCKER)

    assert {"overlay", "bridge", "veth", "nf_nat"} <= modules(parent)
    assert root(parent, "docker info --format '{{.Driver}}'") == "overlay2"
    assert published_note(cluster, parent) == "first\n"

    (child,) = fork(parent, 1)

    root(child, "docker exec web /busybox sh -c 'echo second >/note'")
    assert [published_note(cluster, each) for each in (parent, child)] == ["first\n", "second\n"]
    with Internet():
        assert root(child, "docker run --rm busybox /busybox wget -qO- http://example.test") == EXAMPLE
    # No program makes the kernel ask for this one.
    root(child, "/dev/.aenv/bin/modprobe br_netfilter")
    assert "br_netfilter" in modules(child) - modules(parent)

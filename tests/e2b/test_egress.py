"""Egress policy as the SDK sets it, against hosts in a namespace of the test's own."""

import socket

import pytest
from e2b import ALL_TRAFFIC, Sandbox, SandboxException

from tests.framework.internet import API, EXAMPLE, OTHER, Internet
from tests.framework.sandboxes import create, fork, resume, sh, store
from tests.framework.waiting import SCALE, until

HOSTS = (EXAMPLE, API, OTHER)


@pytest.fixture(scope="module")
def internet(shared_cluster):
    with Internet() as internet:
        yield internet


def reached(sandbox, *hosts):
    """Those that answer. A denied host is refused at once, so the time limit never decides."""
    attempts = (f"curl -so /dev/null -m {20 * SCALE} {host} && echo {host}" for host in hosts)
    return sh(sandbox, "; ".join([*attempts, "true"])).split()


def test_a_policy_by_address_is_replaced_while_the_sandbox_runs(cluster, internet):
    sandbox = create()
    assert reached(sandbox, *HOSTS, "example.test") == [*HOSTS, "example.test"]
    sandbox.update_network({"deny_out": ["203.0.113.0/24"], "allow_out": [API]})
    assert reached(sandbox, *HOSTS) == [API, OTHER]
    sandbox.update_network({"allow_internet_access": False})
    assert reached(sandbox, *HOSTS) == []
    assert sandbox.get_info().allow_internet_access is False

    with pytest.raises(SandboxException, match="not an address"):
        sandbox.update_network({"allow_out": ["not an address"]})
    assert reached(sandbox, *HOSTS) == []
    sandbox.update_network({})
    assert reached(sandbox, *HOSTS) == list(HOSTS)


@pytest.mark.core
def test_a_policy_by_domain_is_kept_across_pause_and_fork(cluster, internet):
    names = ("api.example.test", "example.test", "other.test", OTHER)
    sandbox = create(network={"deny_out": [ALL_TRAFFIC], "allow_out": ["*.example.test"]})
    assert reached(sandbox, *names) == ["api.example.test"]
    sandbox.update_network({"deny_out": [ALL_TRAFFIC], "allow_out": ["example.test"]})
    store(sandbox)
    resume(sandbox)
    [child] = fork(sandbox, 1)
    assert reached(sandbox, *names) == reached(child, *names) == ["example.test"]

    child.update_network({})
    assert (reached(child, OTHER), reached(sandbox, OTHER)) == ([OTHER], [])


@pytest.mark.core
def test_a_domain_opens_no_other_site_on_its_address(cluster, internet):
    def served(sandbox):
        curl = f"curl -skm {20 * SCALE} --connect-to ::example.test:"
        urls = (
            f"{scheme}://{name}" for name in ("example.test", "answers.test") for scheme in ("http", "https")
        )
        return sh(
            sandbox, "".join(f"{curl} -o /dev/null {url} && echo {url}; " for url in urls) + "true"
        ).split()

    sandbox = create()
    assert len(served(sandbox)) == 4
    sandbox.update_network({"deny_out": [ALL_TRAFFIC], "allow_out": ["example.test"]})
    assert served(sandbox) == ["http://example.test", "https://example.test"]
    [child] = fork(sandbox, 1)
    assert served(child) == ["http://example.test", "https://example.test"]


KNOCK = f"""
import socket, time
knocker = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
while True:
    try:
        knocker.sendto(open("/dev/shm/word", "rb").read(), ("{OTHER}", 9))
    except OSError:
        pass
    time.sleep(0.0005)
"""


def test_a_sandbox_is_never_open_for_a_moment(cluster, internet):
    with internet.namespace.entered():
        listener = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    with listener:
        listener.bind((OTHER, 9))
        listener.settimeout(30 * SCALE)
        sandbox = create(allow_internet_access=False)
        sandbox.files.write_files(
            [{"path": "knock.py", "data": KNOCK}, {"path": "/dev/shm/word", "data": "leak"}]
        )
        sandbox.commands.run("python3 knock.py", background=True, timeout=0).disconnect()
        until(
            lambda: "0" not in sh(sandbox, "grep ^Udp: /proc/net/snmp | cut -d' ' -f5").split(), "it knocks"
        )
        sandbox.pause()
        resume(sandbox)
        snapshot = sandbox.create_snapshot()
        create(snapshot.snapshot_id, allow_internet_access=False)
        [child] = fork(sandbox, 1)
        Sandbox.delete_snapshot(snapshot.snapshot_id)

        sh(child, "printf allowed > /dev/shm/next; mv /dev/shm/next /dev/shm/word")
        child.update_network({})
        assert listener.recv(100) == b"allowed"

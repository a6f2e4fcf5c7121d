"""The install script, on a bare Debian whose first process is systemd."""

import json

import pytest

from aenv_cli.setup import checks
from tests.deploy.example import run_the_example
from tests.framework.docker import run
from tests.framework.memory import remember, start_rememberer
from tests.framework.sandboxes import create, resume
from tests.framework.waiting import until

URL = "http://127.0.0.1:8081"
UNITS = ["aenv@store", "aenv@scheduler", "aenv@gateway", "aenv-nodelet"]
# The container gets devices of its own, and may set no sysctl but those of its own network.
BOOT = """
for point in $(findmnt -nl -t cgroup,cgroup2 -o TARGET); do mount -o remount,bind,rw $point; done
for part in /proc/sys/*; do [ $part = /proc/sys/net ] || mount --bind -o ro $part $part; done
mknod -m 666 /dev/fuse c 10 229; mknod /dev/loop-control c 10 237
for n in $(seq 0 1023); do mknod /dev/loop$n b 7 $n; done
systemctl mask systemd-sysctl systemd-binfmt proc-sys-fs-binfmt_misc.automount systemd-modules-load \
    systemd-random-seed systemd-pstore getty.target modprobe@.service \
    dev-hugepages.mount sys-kernel-config.mount sys-kernel-debug.mount sys-kernel-tracing.mount
exec /lib/systemd/systemd
"""


@pytest.fixture
def host(docker, source, cache):
    """Runs a script on it."""
    capabilities = ("DAC_READ_SEARCH", "NET_ADMIN", "SYS_ADMIN", "SYS_NICE", "SYS_PTRACE", "SYS_TIME")
    options = [f"--cap-add={name}" for name in capabilities]
    options += [f"--security-opt={name}=unconfined" for name in ("apparmor", "seccomp", "systempaths")]
    options += [f"--device-cgroup-rule={rule} rwm" for rule in ("b 7:*", "c 10:237", "c 10:229")]
    options += ["--cgroupns=private", "--tmpfs=/run:exec", "-econtainer=docker", "--stop-signal=SIGRTMIN+3"]
    options += [f"-v{source}:/src:ro", f"-v{cache}:/var/cache/aenv", "-p127.0.0.1:8081:8080"]
    docker("create", "--name=host", "--hostname=Test-Host", *options, "base", "sh", "-ec", BOOT)

    def host(script):
        return docker("exec", "host", "sh", "-ec", script)

    def boot():
        docker("start", "host")
        until(
            lambda: host("systemctl is-system-running || true") in ("running\n", "degraded\n"),
            "it boots",
            120,
        )

    host.boot = boot
    boot()
    yield host
    print(host("journalctl --no-pager -n 60 -u 'aenv*' || true"))
    docker("stop", "--time=120", "host")
    docker("rm", "host")


def test_the_scripts_pass_shellcheck(source):
    run("shellcheck", *source.glob("deploy/*.sh"), *source.glob("scripts/*.sh"))


def test_the_script_takes_the_kernels_that_the_doctor_does(host):
    """Each run stops at the next check, since this host has no KVM."""
    taken = ["6.1.0-37-amd64", "6.1.0-9-cloud-amd64", "6.8.0-51-generic", "6.12.38+deb13-amd64", "10.0.1"]
    refused = ["5.15.0-130-generic", "6.0.19", "5.10.0-33-amd64"]
    for release in taken + refused:
        host(f"printf '#!/bin/sh\\necho {release}\\n' | install /dev/stdin /usr/local/bin/uname")
        said = host("! /src/deploy/install.sh 2>&1")
        assert ("needs KVM" if release in taken else f"Linux {release} is older than 6.1") in said
        assert (checks.kernel(release).status == "ok") == (release in taken)


def test_install_upgrade_restart_and_uninstall_lose_no_sandbox(docker, host, monkeypatch):
    assert "not an option" in host("! /src/deploy/install.sh --force 2>&1")
    host("/src/deploy/install.sh --runtime container")
    assert host("systemd-analyze verify aenv-nodelet.service aenv@gateway.service 2>&1") == ""
    host("aenv auth http://127.0.0.1:8080 </var/lib/aenv/api-key")
    until(lambda: [node["id"] for node in json.loads(host("aenv node list"))] == ["test-host"], "it reports")

    host("""printf '[gateway]\\nlisten = "0.0.0.0:8080"\\n' >>/etc/aenv/config.toml""")
    first = host("readlink /opt/aenv/current")
    sandbox_id = host("aenv start --detach --timeout 3600").strip()
    host("/src/deploy/install.sh")
    assert host("readlink /opt/aenv/current") != first
    assert host(f"aenv list -q --state running; aenv rm {sandbox_id}").strip() == sandbox_id

    key = host("cat /var/lib/aenv/api-key").strip()
    for name, value in {"E2B_API_URL": URL, "E2B_SANDBOX_URL": URL, "E2B_API_KEY": key}.items():
        monkeypatch.setenv(name, value)
    run_the_example(URL, key)
    sandbox = create()
    start_rememberer(sandbox)
    remember(sandbox, "kept")

    def instance():
        return [node["serviceInstanceID"] for node in json.loads(host("aenv node list || echo []"))]

    def await_another(old):
        until(lambda: instance() not in ([], old), "the next nodelet reports", 120)

    old = instance()
    host(f"systemctl restart {' '.join(UNITS)}")
    await_another(old)
    assert remember(sandbox) == ["kept"]

    old = instance()
    docker("stop", "--time=300", "host")
    host.boot()
    await_another(old)
    assert sandbox.get_info().state == "paused"
    assert remember(resume(sandbox), "more") == ["kept", "more"]

    host("/src/deploy/install.sh --uninstall")
    assert host("ls -d /opt/aenv /usr/local/bin/aenv || grep -ls [a]env_ /proc/[0-9]*/cmdline || true") == ""
    assert host("cat /var/lib/aenv/api-key").strip() == key
    assert sandbox.sandbox_id in host("find /var/lib/aenv/repository/refs")

"""What `aenv doctor` asks of the kernel's limits, read from a fake /proc and /sys."""

import subprocess

import pytest

from aenv_cli.setup import tuning
from aenv_core.tables import NodeSettings
from aenv_nodelet.devices import ublk_transport
from aenv_nodelet.network import rules
from aenv_scheduler import limits

STOCK = {
    "proc/sys/kernel/osrelease": "6.8.0-31-generic",
    "proc/sys/net/netfilter/nf_conntrack_max": "262144",
    "proc/sys/vm/max_map_count": "65530",
    "proc/sys/fs/inotify/max_user_instances": "128",
    "proc/sys/fs/inotify/max_user_watches": "120000",
    "proc/mounts": "cgroup2 /sys/fs/cgroup cgroup2 rw,nosuid,nsdelegate 0 0",
    "sys/module/ublk_drv/parameters/ublks_max": "64",
    "run/udev/control": "",
    "etc/udev/rules.d/other.rules": "",
}


@pytest.fixture
def examine(tmp_path):
    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    def examine(changes=(), containers=True, ublk=True, **node):
        write(dict(changes))
        settings = NodeSettings(**{"block_servers": 2, **node})
        found = tuning.examine(settings, containers=containers, ublk=ublk, root=tmp_path)
        return {finding.name: finding for finding in found}

    write(STOCK)
    return examine


def warnings(findings):
    return {name for name, finding in findings.items() if finding.status != "ok"}


def test_a_stock_host_is_told_each_need_with_its_value_and_cure(examine):
    found = examine()

    assert warnings(found) == found.keys() - {"maps"}
    for name, values, cure in [
        ("ublks_max", "is 64, and the need is 1032", "options ublk_drv ublks_max=1032"),
        ("conntrack", "is 262144, and the need is 4096000", "sysctl net.netfilter.nf_conntrack_max=4096000"),
        ("inotify", "is 128, and the need is 8128", "sysctl fs.inotify.max_user_instances=8128"),
        ("watches", "is 120000, and the need is 1040384", "sysctl fs.inotify.max_user_watches=1040384"),
        ("favordynmods", "has rw,nosuid,nsdelegate;", "remount,rw,nosuid,nsdelegate,favordynmods"),
    ]:
        assert values in found[name].detail
        assert cure in found[name].cure


def test_the_needs_follow_the_nodes_size_and_what_it_uses(examine):
    assert warnings(examine(max_sandboxes=16, warm_pool_size=0)) == {"favordynmods", "udev"}
    assert "maps" in warnings(examine(max_sandboxes=8000, block_servers=1))
    assert examine(containers=False, ublk=False).keys() == {"conntrack", "maps", "favordynmods"}
    assert "ublks_max" not in examine({"proc/sys/kernel/osrelease": "6.15.0"})
    assert "favordynmods" not in examine({"proc/mounts": "cgroup2 /sys/fs/cgroup/unified cgroup2 rw 0 0"})


def test_the_cures_for_udev_and_cgroups_end_their_warnings(examine, tmp_path):
    writing = examine()["udev"].cure.split("`")[1].partition(" && ")[0]
    subprocess.run(writing.replace(">/etc/", f">{tmp_path}/etc/"), shell=True, check=True)

    found = examine({"proc/mounts": "none /sys/fs/cgroup cgroup2 rw,favordynmods 0 0"})
    assert (found["udev"].status, found["favordynmods"].status) == ("ok", "ok")


def test_the_figures_are_the_services_own():
    assert tuning.CONNECTIONS_EACH == rules.MAX_CONNECTIONS
    assert tuning.SPARE_DEVICES_EACH_SERVER == ublk_transport.MAX_SPARES
    assert tuning.MOST_DISKS_EACH == 1 + limits.MAX_DRIVES

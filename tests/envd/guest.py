"""A real envd in namespaces of its own, and the nodelet's part towards it."""

import contextlib
import http.client
import itertools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from e2b import AsyncSandbox, ConnectionConfig, Sandbox
from packaging.version import Version

from aenv_core import guest
from tests.framework.waiting import until

TOKEN = "the-token"
FIRST_UID = 0x72000000
# Like Debian's, it resets PATH and then runs /etc/profile.d.
PROFILE = """\
export PATH=/usr/local/bin:/usr/bin:/bin
for script in /etc/profile.d/*.sh; do [ -r "$script" ] && . "$script"; done
"""
IMAGE = {
    "etc/passwd": "root:x:0:0::/root:/bin/bash\nnobody:x:65534:65534::/nonexistent:/bin/false\n",
    "etc/group": "root:x:0:\nstaff:x:50:other,user\nnogroup:x:65534:\n",
    "etc/profile": PROFILE,
}

_numbers = itertools.count(1)


def ip(commands, *prefix):
    subprocess.run([*prefix, "ip", "-batch", "-"], input=commands, text=True, check=True)


class Guest:
    def __init__(self, image=IMAGE, cgroup=None, folders=("bin", "sbin", "lib", "lib64")):
        self.root = Path(tempfile.mkdtemp(prefix="envd-"))
        self._lay_out(image, folders)
        command = ["unshare", "--mount", "--net", "--pid", "--kill-child", sys.executable]
        command += [
            str(Path(__file__).with_name("boot.py")),
            str(self.root),
            str(cgroup.memory if cgroup else ""),
        ]
        self._process = subprocess.Popen(
            cgroup.wrap(command) if cgroup else command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.pid = int(self._process.stdout.readline())
        for name in ("uid_map", "gid_map"):
            Path(f"/proc/{self.pid}/{name}").write_text(f"0 {FIRST_UID} 65536")
        number = next(_numbers)
        subnet = f"198.18.{number}"
        self.address, self._link = f"{subnet}.2", f"envd{number}"
        self._aliases = (f"{subnet}.{host}" for host in range(3, 255))
        self.url = f"http://{self.address}:{guest.ENVD_PORT}"
        ip(
            f"link add {self._link} type veth peer eth0 netns {self.pid}\n"
            f"address add {subnet}.1/24 dev {self._link}\n"
            f"address add {guest.ROUTER_ADDRESS}/32 dev {self._link}\n"
            f"link set {self._link} up\n"
        )
        self._ip_inside(
            f"link set lo up\nlink set eth0 up\naddress add {self.address}/24 dev eth0\n"
            f"route add default via {subnet}.1\n"
        )
        self._process.stdin.write("\n")
        self._process.stdin.flush()
        until(self._listens, "envd listens")

    def _lay_out(self, image, folders):
        for name, text in image.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(text)
        for name in ("tmp", "root"):
            (self.root / name).mkdir(exist_ok=True)
        for name in folders:
            (self.root / name).symlink_to(f"usr/{name}")
        self.root.chmod(0o755)
        (self.root / "tmp").chmod(0o1777)
        for path in (self.root, *self.root.rglob("*")):
            os.lchown(path, FIRST_UID, FIRST_UID)

    def _ip_inside(self, commands):
        ip(commands, "nsenter", f"--net=/proc/{self.pid}/ns/net")

    def _listens(self):
        assert self._process.poll() is None, "envd has exited"
        try:
            return self.control("GET", "/logs")
        except OSError:
            return None

    def connect_control(self):
        return socket.create_connection((self.address, guest.CONTROL_PORT), 60, (guest.ROUTER_ADDRESS, 0))

    def connect(self):
        return socket.create_connection((self.address, guest.ENVD_PORT), 60)

    def control(self, method, path, body=None):
        """Returns the status, and the body as JSON."""
        connection = http.client.HTTPConnection(self.address)
        with self.connect_control() as connection.sock:
            connection.request(method, path, body and json.dumps(body))
            response = connection.getresponse()
            return response.status, json.loads(response.read() or "null")

    def init(self, **changes):
        body = {
            "sandboxID": "sbx",
            "templateID": "tpl",
            "accessToken": TOKEN,
            "env": {},
            "user": "user",
            "workdir": "",
            "timeNs": time.time_ns(),
            "entropy": os.urandom(64).hex(),
            "restored": False,
        }
        assert self.control("POST", "/init", body | changes) == (204, None)
        if changes.get("restored"):
            self._leave_pooled_connections()
        return self

    def _leave_pooled_connections(self):
        """Gives later clients another address.

        envd has just reset the connections in the SDK's pool, which notices that only when its own thread
        runs. A real client's connections end at the gateway, and a restore does not touch them.
        """
        alias = next(self._aliases)
        self._ip_inside(f"address add {alias}/24 dev eth0\n")
        self.url = f"http://{alias}:{guest.ENVD_PORT}"

    def sandbox(self, token=TOKEN, kind=Sandbox):
        headers = {"X-Access-Token": token} if token else {}
        return kind(
            sandbox_id="sbx",
            sandbox_domain="sandbox.invalid",
            envd_version=Version(guest.ENVD_VERSION),
            envd_access_token=token,
            traffic_access_token=None,
            connection_config=ConnectionConfig(
                api_key="e2b_00", sandbox_url=self.url, extra_sandbox_headers=headers
            ),
        )

    def async_sandbox(self):
        return self.sandbox(kind=AsyncSandbox)

    @contextlib.contextmanager
    def unplugged(self):
        """The guest's packets to clients vanish, as those of a clone do. The control port still works."""
        client = f"{self.address[:-1]}1"
        self._ip_inside(
            f"route replace {guest.ROUTER_ADDRESS} dev eth0\n"
            f"neighbour replace {client} lladdr 02:00:00:00:00:01 dev eth0\n"
        )
        yield
        self._ip_inside(f"neighbour delete {client} dev eth0\n")

    def unacknowledged_bytes(self):
        rows = [line.split() for line in Path(f"/proc/{self.pid}/net/tcp").read_text().splitlines()[1:]]
        return sum(int(row[4].partition(":")[0], 16) for row in rows)

    def status(self, field):
        lines = Path(f"/proc/{self.pid}/status").read_text().splitlines()
        return int(next(line for line in lines if line.startswith(f"{field}:")).split()[1])

    def peak_mib(self):
        """The most memory that envd has held since the last call."""
        peak = self.status("VmHWM") / 1024
        Path(f"/proc/{self.pid}/clear_refs").write_text("5")
        return peak

    def descriptors(self, kind=""):
        count = 0
        for path in Path(f"/proc/{self.pid}/fd").iterdir():
            try:
                count += os.readlink(path).startswith(kind)
            except FileNotFoundError:
                continue
        return count

    def processes(self):
        """The guest's command lines by pid. A zombie's is empty."""
        found = {}
        for path in Path(f"/proc/{self.pid}/root/proc").glob("[0-9]*"):
            try:
                found[int(path.name)] = (path / "cmdline").read_text().replace("\0", " ").strip()
            except OSError:
                continue
        return found

    def memory_events(self):
        cgroup = Path(f"/proc/{self.pid}/root/sys/fs/cgroup")
        return next(
            path for path in (cgroup / "memory.events", cgroup / "memory/memory.oom_control") if path.exists()
        ).read_text()

    def bugs(self):
        return [entry for entry in self.control("GET", "/logs")[1] if entry["level"] == "error"]

    def close(self):
        if self._process.poll() is None:
            ip(f"link delete {self._link}\n")
            os.kill(self.pid, signal.SIGKILL)
        self._process.communicate()
        shutil.rmtree(self.root)

"""A cluster under load: captures during writes, large files, and hundreds of sandboxes."""

import contextlib
import json
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from aenv_cli.bench.rounds import STALLING_STAGES
from aenv_core import timings
from aenv_core.guest import ENVD_PORT
from benchmarks import table
from benchmarks.table import median_of, milliseconds
from tests.framework import leaks
from tests.framework.sandboxes import create, sh, store
from tests.framework.waiting import until

MIB = 1 << 20
CROWD = 300


def stall(cluster, sandbox):
    """For how long a fork stops its parent, in milliseconds."""
    path, ask = f"/sandboxes/{sandbox.sandbox_id}/fork", {timings.ASK_HEADER: "1"}
    reply = cluster.api.post(path, json={"count": 1}, headers=ask).raise_for_status()
    cluster.api.delete(f"/sandboxes/{reply.json()[0]['sandbox']['sandboxID']}").raise_for_status()
    return sum(timings.parse(reply.headers[timings.ANSWER_HEADER])[stage] for stage in STALLING_STAGES)


def stalls(cluster):
    sandbox = create()
    idle = median_of(10, lambda: stall(cluster, sandbox))

    def after(script):
        fresh = create()
        sh(fresh, script, timeout=600)
        took = stall(cluster, fresh)
        fresh.kill()
        return took

    synced = median_of(3, lambda: after("dd if=/dev/zero of=data bs=1M count=1024 conv=fsync"), rest=2)
    table.at_most("Stall after 1 GiB of synced writes", synced, "Idle", idle, 1.3)
    write = "while :; do dd if=/dev/zero of=data bs=1M count=1024 conv=notrunc; done &>/dev/null"
    sandbox.commands.run(write, background=True, timeout=0)
    during = median_of(10, lambda: stall(cluster, sandbox), rest=1)
    table.at_most("Stall during a steady buffered write", during, "Idle", idle, 2)
    sandbox.kill()
    for mib in (64, 256):
        hold = f"import os, time; held = os.urandom({mib} << 20); os.fork() and os._exit(0); time.sleep(999)"
        took = median_of(3, lambda hold=hold: after(f"python3 -c '{hold}' &>/dev/null"))
        print(f"| Stall with {mib} MiB of heap | {took:.1f} ms | Idle: {idle:.1f} ms | | | |", flush=True)


@contextlib.contextmanager
def bare_relay(prefix, port):
    command = [*prefix, sys.executable, Path(__file__).with_name("relay.py"), str(port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as relay:
        try:
            yield int(relay.stdout.readline())
        finally:
            relay.kill()


def transfers(cluster, folder):
    """Through a file in the guest's memory, so that its disk sets no pace."""
    sandbox, size = create(), 200 * MIB
    (folder / "file").write_bytes(os.urandom(size))
    (cell,) = until(lambda: len(cells := leaks.guests(cluster)) == 1 and cells, "it is the only guest")
    pid = json.loads(Path(f"/run/aenv/{leaks.tag(cluster)}/cells/{cell}/container.json").read_text())["pid"]
    token = cluster.detail(sandbox.sandbox_id)["envdAccessToken"]
    headers = [f"X-Access-Token: {token}", f"E2b-Sandbox-Id: {sandbox.sandbox_id}", "Expect:"]
    headers += [f"E2b-Sandbox-Port: {ENVD_PORT}", "Content-Type: application/octet-stream"]
    curl = ["curl", "-sfo", "/dev/null", *(word for header in headers for word in ("-H", header))]
    inside = ["nsenter", f"--net=/proc/{pid}/ns/net"]
    ways = [([], cluster.url), (inside, f"http://127.0.0.1:{ENVD_PORT}")]
    for name, options, least in (
        ("upload", ["-X", "POST", "-T", folder / "file"], 0.5),
        ("download", [], 0.7),
    ):

        def speed(prefix, url, options=options):
            if options:
                sh(sandbox, "rm -f /dev/shm/file")
            command = [*prefix, *curl, *options, f"{url}/files?path=/dev/shm/file"]
            return size / MIB * 1000 / milliseconds(subprocess.run, command, check=True)

        ours, direct = (median_of(5, lambda way=way: speed(*way)) for way in ways)
        figures = (f"{ours:,.0f} MiB/s", f"Direct to envd: {direct:,.0f} MiB/s", f"{ours / direct:.2f}")
        table.row(f"File {name} through the gateway", *figures, f"{least} or more", ours >= least * direct)
    # In the places of the nodelet and the gateway.
    with bare_relay(inside, ENVD_PORT) as first, bare_relay(inside, first) as second:
        floor = median_of(5, lambda: speed(inside, f"http://127.0.0.1:{second}"))
    figures = (f"{ours:,.0f} MiB/s", f"Through two bare relays: {floor:,.0f} MiB/s", f"{ours / floor:.2f}")
    print("| The same download |", *(f"{figure} |" for figure in figures), "| |")
    sandbox.kill()


def host_memory():
    """What the host could not give to another program."""
    info = dict(re.findall(r"(\w+): *(\d+)", Path("/proc/meminfo").read_text()))
    return (int(info["MemTotal"]) - int(info["MemAvailable"])) << 10


def host_cpu_seconds():
    user, nice, system, _, _, interrupts, soft = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + interrupts + soft) / os.sysconf("SC_CLK_TCK")


def cores_in_use(seconds):
    before = host_cpu_seconds()
    time.sleep(seconds)
    return (host_cpu_seconds() - before) / seconds


def density(cluster):
    """The cluster must be down, and have no warm pool."""

    def create_ms():
        reply = cluster.api.post("/v2/sandboxes", json={"templateID": "base"}).raise_for_status()
        cluster.api.delete(f"/sandboxes/{reply.json()['sandboxID']}")
        return reply.elapsed.total_seconds() * 1000

    def idle(_):
        sh(sandbox := create(), "true")
        return sandbox

    def services_memory():
        texts = (Path(f"/proc/{it['pid']}/status").read_text() for it in cluster.services().values())
        return sum(int(re.search(r"RssAnon:\s*(\d+)", text)[1]) << 10 for text in texts)

    def pause(sandboxes):
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(store, sandboxes))

    empty, background = host_memory(), cores_in_use(30)
    cluster.up()
    sandboxes = list(map(idle, range(3)))
    with_three = median_of(20, create_ms)
    with ThreadPoolExecutor(2) as pool:
        sandboxes += pool.map(idle, range(CROWD - 3))
    time.sleep(15)
    cores = cores_in_use(60) - background
    each = (host_memory() - empty) / CROWD / MIB
    assert len(leaks.guests(cluster)) == CROWD, "some have hibernated"
    table.under(f"Host memory for each of {CROWD} idle sandboxes, services included", each, "MiB", 25)
    table.under("Their use of one core, in all", cores * 100, "%", 5)
    table.at_most(f"Create beside {CROWD}", median_of(20, create_ms), "Beside 3", with_three, 1.3)

    cells = leaks.guests(cluster)
    pause(sandboxes)
    until(lambda: not leaks.guests(cluster), "their cells are cleared")
    left = [trace for cell in cells[::30] for trace in leaks.traces(cluster, cell)]
    table.row("Processes, mounts and devices of paused sandboxes", len(left), "", "", "none", not left)
    before = services_memory()
    for _ in range(CROWD // 10):
        pause(list(map(idle, range(10))))
    table.under(
        "The services' memory for each further paused one",
        (services_memory() - before) / CROWD / 1024,
        "KiB",
        50,
    )

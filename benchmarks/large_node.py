"""A node with a thousand running sandboxes, in a cluster with 50,000 paused ones, beside an empty node.

The running sandboxes are real. The paused ones are copies of one real sandbox's records, on the node and in
the scheduler's database, and share its stored state. The running ones need about 11 GiB of memory.
"""

import argparse
import os
import signal
import statistics
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import sqlalchemy

from aenv_core.ids import new_id
from aenv_core.tables import NodeSettings
from aenv_core.v1.record_pb2 import SandboxRecord
from aenv_nodelet.sandboxes.records import Records
from aenv_scheduler.db.transaction import Transaction, find
from benchmarks import table
from benchmarks.targets import running
from tests.framework import leaks
from tests.framework.isolation import isolate
from tests.framework.sandboxes import create, sh, store
from tests.framework.waiting import until

LIFE = {"timeout": 7200}


def new_sandbox(cluster):
    reply = cluster.api.post("/v2/sandboxes", json={"templateID": "base", **LIFE})
    return reply.raise_for_status()


def lifecycle(cluster, rounds):
    """The median milliseconds of each step."""
    samples = defaultdict(list)
    for _ in range(rounds):
        replies = {"Create": new_sandbox(cluster)}
        path = f"/sandboxes/{replies['Create'].json()['sandboxID']}"
        for step, method, suffix in (
            ("Pause", "POST", "/pause"),
            ("Resume", "POST", "/connect"),
            ("Kill", "DELETE", ""),
        ):
            time.sleep(0.25)
            replies[step] = cluster.api.request(
                method, path + suffix, json=LIFE if step == "Resume" else None
            )
        for step, reply in replies.items():
            samples[step].append(reply.raise_for_status().elapsed.total_seconds() * 1000)
        time.sleep(0.25)
    return {step: statistics.median(values) for step, values in samples.items()}


def add_paused(cluster, count):
    """Returns the id of the oldest copy."""
    store(sandbox := create())
    cluster.down()
    records = Records(cluster.host.node_folder(cluster) / "sandboxes")
    record = SandboxRecord.FromString((records.folder / sandbox.sandbox_id).read_bytes())
    ids = [new_id() for _ in range(count)]
    with sqlalchemy.create_engine(f"sqlite:///{cluster.home}/scheduler.db").begin() as connection:
        transaction = Transaction(connection)
        for age, name in enumerate(reversed(ids)):
            entry = find(connection, sandbox.sandbox_id)
            entry.status.stopped_at.seconds -= age + 1
            entry.sandbox.id = entry.status.sandbox_id = record.sandbox.id = name
            record.sandbox.status.CopyFrom(entry.status)
            transaction.add(entry)
            records.save(record)
        transaction.save()
    cluster.up()
    most = NodeSettings().paused_cache_size
    until(lambda: len(os.listdir(records.folder)) <= most, "the node has forgotten the oldest", 600)
    return ids[0]


def cpu_percent(pid, seconds):
    before = table.cpu_seconds(pid)
    time.sleep(seconds)
    return 100 * (table.cpu_seconds(pid) - before) / seconds


def restart_seconds(cluster):
    """From SIGKILL to the line that the next nodelet logs once it has taken over all sandboxes."""
    log = cluster.home / "logs" / "node-1.log"
    pid, end, began = leaks.nodelet_pid(cluster), log.stat().st_size, time.monotonic()
    os.kill(pid, signal.SIGKILL)

    def ready():
        with log.open("rb") as file:
            file.seek(end)
            return b"nodelet ready" in file.read()

    until(ready, "the next nodelet is ready", 600)
    return time.monotonic() - began


def on_an_empty_node(variables, rounds):
    with running(**variables) as cluster:
        lifecycle(cluster, 3)
        return lifecycle(cluster, rounds)


def on_a_full_node(variables, options):
    with running(**variables) as cluster:
        oldest = add_paused(cluster, options.paused)
        witness = create(**LIFE)
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(new_sandbox, [cluster] * (options.running - 1)))
        time.sleep(30)
        assert len(leaks.guests(cluster)) == options.running, "some have hibernated"

        steps = lifecycle(cluster, options.rounds)
        time.sleep(10)
        # Long enough for each sandbox's metrics, a complete report and a listing of the cache to fall due.
        idle = cpu_percent(leaks.nodelet_pid(cluster), options.idle)
        seconds = statistics.median(time.sleep(10) or restart_seconds(cluster) for _ in range(3))

        assert len(leaks.guests(cluster)) == options.running
        assert sh(witness, "echo alive") == "alive"
        cluster.api.post(f"/sandboxes/{oldest}/connect", json=LIFE).raise_for_status()
        # Killing the paused ones one by one would take longer than all the rest.
        while listed := cluster.api.get("/v2/sandboxes", params={"state": "running"}).json():
            for sandbox in listed:
                cluster.api.delete(f"/sandboxes/{sandbox['sandboxID']}")
        cluster.down("--force")
    return steps, idle, seconds


def main(options):
    variables = {"AENV_NODE_MAX_SANDBOXES": str(options.running + 10), "AENV_NODE_WARM_POOL_SIZE": "0"}
    variables |= {"AENV_NODE_CPU_OVERCOMMIT": "4096", "AENV_NODE_MEMORY_OVERCOMMIT": "256"}
    before = on_an_empty_node(variables, options.rounds)
    steps, idle, seconds = on_a_full_node(variables, options)
    time.sleep(60)  # the kernel is still clearing namespaces away
    after = on_an_empty_node(variables, options.rounds)

    print(
        "The empty node before and after, ms:",
        {step: (round(before[step]), round(after[step])) for step in steps},
    )
    table.head()
    crowd = f"{options.running:,} running and {options.paused:,} paused"
    for step, milliseconds in steps.items():
        table.at_most(
            f"{step} beside {crowd}", milliseconds, "Empty node", (before[step] + after[step]) / 2, 1.2
        )
    table.under("The idle nodelet's use of one core", idle, "%", 2)
    table.under("The nodelet's restart", seconds, "s", 5)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--running", type=int, default=1000, help="sandboxes that run")
    parser.add_argument("--paused", type=int, default=50_000, help="sandboxes that are paused")
    parser.add_argument("--rounds", type=int, default=30, help="of create, pause, resume and kill")
    parser.add_argument("--idle", type=float, default=300, help="seconds over which idle CPU is measured")
    arguments = parser.parse_args()
    isolate()
    main(arguments)

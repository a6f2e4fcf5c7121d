"""Rollouts that together hold many times more random data in memory than their node is allowed.

Each thinks between commands, and each command has the process that holds the data check all of it.
"""

import argparse
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from aenv_cli.bench.report import percentile
from aenv_nodelet.linux.cgroups import Cgroup
from benchmarks.table import median_of, milliseconds
from benchmarks.targets import running
from tests.framework import leaks
from tests.framework.isolation import isolate
from tests.framework.sandboxes import create, sh
from tests.framework.waiting import until

HOLDER = """
import os, sys, zlib
data = os.urandom(int(sys.argv[1]) << 20)
os.mkfifo("/tmp/ask")
os.mkfifo("/tmp/answer")
if not os.fork():
    while True:
        open("/tmp/ask").read()
        with open("/tmp/answer", "w") as answer:
            answer.write(str(zlib.crc32(data)))
"""
CHECK = "echo >/tmp/ask; cat /tmp/answer"


def start(mib):
    """A sandbox, and the checksum of what it holds."""
    sandbox = create()
    return sandbox, sh(sandbox, f"python3 -ISc '{HOLDER}' {mib} &>/dev/null; {CHECK}")


def check(sandbox, checksum):
    assert sh(sandbox, CHECK, timeout=300, request_timeout=300) == checksum


def main(options):
    count = -(-options.times * options.allowed // options.each)
    with running(AENV_NODE_MEMORY_LIMIT=f"{options.allowed}MiB") as cluster:
        first = start(options.each)
        awake = median_of(10, lambda: milliseconds(check, *first))
        rollouts = [first, *(start(options.each) for _ in range(count - 1))]
        cgroup, done, held = Cgroup.subtree(f"aenv-{leaks.tag(cluster)}"), threading.Event(), []
        # Each new one takes its memory unasked, and the node makes room afterwards.
        until(lambda: cgroup.memory_held() >> 20 <= options.allowed, "the node is within its limit")

        def watch():
            while not done.wait(0.05):
                held.append(cgroup.memory_held() >> 20)

        def roll_out(number):
            time.sleep(options.think * number / count)
            samples = []
            for _ in range(options.steps):
                samples.append(milliseconds(check, *rollouts[number]) - awake)
                time.sleep(options.think)
            return samples

        with ThreadPoolExecutor(count + 1) as pool:
            pool.submit(watch)
            try:
                added = [sample for samples in pool.map(roll_out, range(count)) for sample in samples]
            finally:
                done.set()
        time.sleep(2)
        alone = statistics.median(time.sleep(1) or milliseconds(check, *it) - awake for it in rollouts[:9])

    print(
        f"{count} rollouts held {count * options.each:,} MiB on a node that is allowed {options.allowed} MiB"
    )
    print(f"{len(added)} commands found their data whole; the node's sandboxes held {max(held)} MiB at most")
    print(f"A command takes {awake:.0f} ms awake, and {alone:.0f} ms more if it wakes its sandbox, alone")
    print(
        "Added in the run, ms:", ", ".join(f"p{rank} {percentile(added, rank):,.0f}" for rank in (50, 95, 99))
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--allowed", type=int, default=512, help="node.memory_limit, in MiB")
    parser.add_argument("--times", type=int, default=10, help="how many times that the rollouts hold")
    parser.add_argument("--each", type=int, default=64, help="what one holds, in MiB")
    parser.add_argument("--think", type=float, default=10, help="seconds between a rollout's commands")
    parser.add_argument("--steps", type=int, default=5, help="commands in a rollout")
    arguments = parser.parse_args()
    isolate()
    main(arguments)

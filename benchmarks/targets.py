"""What `make bench` runs: `aenv bench` on the container runtime, and each target beside its baseline.

    life      `aenv bench`, beside bare CRIU
    size      Turns, checkpoints and forks of a large sandbox, beside an empty one's; the CPU of a start
    docker    `aenv bench`, and work inside a sandbox, beside Docker
    socket    docker-py against `aenv docker`, and against Docker
    loads     Captures under writes, and file transfers
    density   300 idle sandboxes, and paused ones

All runs in a network namespace of its own, on a machine that should do nothing else meanwhile.
"""

import argparse
import contextlib
import json
import os
import tempfile
from pathlib import Path

import uvloop

from aenv_cli.bench.report import RESTORED, STALL, Report, Step
from aenv_cli.setup.host import install_packages, missing
from aenv_core import logs
from benchmarks import beside_docker, criu_floor, docker_socket, loads, sizes, table
from tests.framework.cluster import Cluster
from tests.framework.docker import docker_engine
from tests.framework.isolation import isolate

PARTS = ("life", "size", "docker", "socket", "loads", "density")


@contextlib.contextmanager
def running(**variables):
    cluster = Cluster(**variables)
    try:
        cluster.up()
        os.environ.update(cluster.environment)
        yield cluster
    finally:
        cluster.destroy()


def life(cluster, rounds, chart):
    options = ["--chart", chart] if chart else []
    found = json.loads(cluster.aenv("bench", "--rounds", str(rounds), "--output", "json", *options).stdout)
    sections = ({name: Step(**step) for name, step in found[key].items()} for key in ("alone", "crowded"))
    print(*Report(found["runtime"], *sections, found["starts_per_second"]).table(), sep="\n")
    return found["alone"]


def beside_the_floor(ours, floor):
    for work, step, bare, ratio in (
        ("Resume from a capture", RESTORED, "restore", 1.3),
        ("Create with no pool", "create from a snapshot", "restore", 1.3),
        ("Stall of a snapshot", STALL, "dump", 1.5),
        ("Fork of 16", "fork of 16", "fork of 16", 1.3),
    ):
        table.at_most(work, ours[step]["p50"], "Bare CRIU", floor[bare], ratio)
    table.at_most("A turn", ours["turn"]["p50"], "A command", ours["later command"]["p50"], 5)
    table.at_most(
        "Repeated rollback", ours["repeated rollback"]["p50"], "The first", ours["rollback"]["p50"], 0.33
    )


def main(parts, rounds, chart, folder):
    if {"life", "docker"} & set(parts):
        with running() as cluster:
            ours = life(cluster, rounds, chart)
    table.head()
    if "life" in parts:
        (folder / "floor").mkdir()
        beside_the_floor(ours, uvloop.run(criu_floor.measure(folder / "floor", rounds)))
    if "size" in parts:
        with running() as cluster:
            sizes.compare(cluster, folder)
        with running(AENV_NODE_WARM_POOL_SIZE="0") as cluster:
            sizes.cpu_of_a_start(cluster)
    if "docker" in parts:
        with running() as cluster, docker_engine(folder / "docker") as docker:
            beside_docker.compare(cluster, docker, folder, ours)
    if "socket" in parts:
        docker_socket.compare(running, folder, rounds)
    if "loads" in parts:
        with running(AENV_NODE_WARM_POOL_SIZE="0") as cluster:
            loads.stalls(cluster)
            loads.transfers(cluster, folder)
    if "density" in parts:
        with running(AENV_NODE_WARM_POOL_SIZE="0") as cluster:
            cluster.down()
            loads.density(cluster)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=PARTS)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--chart", help="an SVG file to draw `aenv bench` in")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    if "docker" in arguments.parts:
        if lacking := missing({"docker.io": "dockerd", "git": "git", "curl": "curl"}):
            install_packages(lacking, print)
        beside_docker.fetch()
    if "socket" in arguments.parts:
        docker_socket.fetch()
    isolate()
    logs.configure("benchmark", "warning")
    with tempfile.TemporaryDirectory(prefix="aenv-bench-") as scratch:
        main(arguments.parts, arguments.rounds, arguments.chart, Path(scratch))

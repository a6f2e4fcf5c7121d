"""Times converting an image beside `docker pull` of it, from one local registry.

    sudo .venv/bin/python -m benchmarks.images [rounds]

The image is the template `base` in two layers, under a small one that stands for a task. The cluster, the
registry and Debian's dockerd run in a network namespace of their own.
"""

import asyncio
import contextlib
import functools
import gzip
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx

from tests.framework.isolation import isolate
from tests.framework.layers import file, layer
from tests.framework.waiting import until
from tests.images import prepare

DOCKER = {"docker.io": "dockerd", "containerd": "containerd", "runc": "runc"}
UPPER = "usr/lib/python3* usr/lib/git-core usr/local"


@contextlib.contextmanager
def docker(folder):
    """Gives a function that pulls an image."""
    # Or dockerd would use the machine's containerd, and write its key among the machine's settings.
    for private in ("/run", "/etc/docker"):
        if os.path.isdir(private):
            subprocess.run(["mount", "-t", "tmpfs", "-o", "mode=755", "private", private], check=True)
    (folder / "daemon.json").write_text(json.dumps({"deprecated-key-path": str(folder / "key.json")}))
    command = [
        prepare.program("dockerd"),
        "--config-file",
        folder / "daemon.json",
        "--data-root",
        folder / "data",
    ]
    command += ["--bridge=none", "--iptables=false", "--ip-forward=false", "--userland-proxy=false"]
    environment = {"PATH": f"{prepare.folder()}:{os.environ['PATH']}"}
    with (folder / "dockerd.log").open("w") as log:
        daemon = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
    api = httpx.Client(
        transport=httpx.HTTPTransport(uds="/run/docker.sock"), base_url="http://docker", timeout=600
    )

    def answers():
        assert daemon.poll() is None, (folder / "dockerd.log").read_text()
        with contextlib.suppress(httpx.TransportError):
            return api.get("/info").raise_for_status().json()

    def pull(image):
        progress = api.post("/images/create", params={"fromImage": image}).raise_for_status().text
        assert "Downloaded newer image" in progress, progress[-500:]

    try:
        facts = until(answers, "dockerd answers", seconds=120)
        print(f"Docker {facts['ServerVersion']} on {facts['Driver']}, {facts['NCPU']} CPUs")
        yield pull
    finally:
        daemon.terminate()
        daemon.wait()


def base_layers(cluster):
    from tests.framework.sandboxes import create, sh

    sandbox = create(**cluster.options)
    excluded = " ".join(f"--exclude='./{name}'" for name in ("tmp/*", "lost+found", *UPPER.split()))
    sh(
        sandbox,
        f"cd / && tar -cf /tmp/1 --one-file-system {excluded} . && tar -cf /tmp/2 {UPPER}",
        user="root",
    )
    tars = [bytes(sandbox.files.read(f"/tmp/{name}", format="bytes")) for name in "12"]
    sandbox.kill()
    return tars


def timed(work, *arguments):
    os.sync()
    began = time.monotonic()
    work(*arguments)
    return time.monotonic() - began


def main(rounds):
    from tests.framework.cluster import Cluster
    from tests.framework.registry import Registry
    from tests.images.trees import converter

    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="aenv-bench-")))
        pull = stack.enter_context(docker(folder))
        stack.callback((registry := Registry(folder)).stop)
        stack.callback((cluster := Cluster()).destroy)
        cluster.up()
        services, (lower, upper) = cluster.services(), base_layers(cluster)
        squeeze = functools.cache(lambda tar: gzip.compress(tar, 6, mtime=0))
        sizes = [sum(map(len, tars)) >> 20 for tars in ((lower, upper), map(squeeze, (lower, upper)))]
        print("The base has {} MiB, or {} MiB compressed".format(*sizes))

        async def convert(image):
            async with converter(services, cluster.token, folder) as node:
                await node.convert(image)

        def compress(tar):
            return squeeze(tar[:512]) + squeeze(lower) if tar[512:] == lower else squeeze(tar)

        times = {"A new image": ([], []), "A second image on its base": ([], [])}
        for number in range(rounds):
            # An empty file in front makes the base new to both, without compressing it again.
            base = [layer(file(f"round-{number}"))[:512] + lower, upper]
            for task, (ours, dockers) in enumerate(times.values()):
                tars = [*base, layer(file("task", os.urandom(1 << 20)))]
                image = registry.push(f"bench/task-{task}:{number}", tars, compress=compress)
                dockers.append(timed(pull, image))
                ours.append(timed(asyncio.run, convert(image)))

    print(f"{'Median of ' + str(rounds):28} {'aenv, s':>8} {'docker, s':>10} {'ratio':>6}")
    for name, samples in times.items():
        ours, dockers = map(statistics.median, samples)
        print(f"{name:28} {ours:8.2f} {dockers:10.2f} {ours / dockers:6.2f}")


if __name__ == "__main__":
    prepare.fetch_missing(prepare.PACKAGES | DOCKER)
    isolate()
    main(int(sys.argv[1]) if sys.argv[1:] else 5)

"""The same docker-py calls against `aenv docker` and against a real engine, with no limits given."""

import concurrent.futures
import contextlib
import statistics
import subprocess
import sys
import time
from functools import partial

import docker

from benchmarks import table
from benchmarks.table import medians_of, milliseconds
from tests.beside_docker import prepare
from tests.framework import layers
from tests.framework.docker import prepared_engine
from tests.framework.registry import Registry
from tests.images import prepare as programs

CROWD = 64


def fetch():
    prepare.main()
    programs.fetch_missing(programs.PACKAGES)


def client_of(address):
    return contextlib.closing(docker.DockerClient(address, timeout=600, max_pool_size=CROWD))


@contextlib.contextmanager
def baseline(folder):
    """Yields a client of the real engine, and the registry that both engines pull from."""
    (folder / "registry").mkdir()
    registry = Registry(folder / "registry")
    try:
        with (
            prepared_engine(folder / "engine") as engine,
            client_of(engine.variables["DOCKER_HOST"]) as client,
        ):
            yield client, registry
    finally:
        registry.stop()


@contextlib.contextmanager
def our_client(folder):
    command = [sys.executable, "-m", "aenv_cli", "docker", "--socket", folder / "aenv.sock"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            with client_of(f"unix://{folder}/aenv.sock") as client:
                yield client
        finally:
            process.terminate()


def echo(container, word="hello"):
    found = container.exec_run(["echo", word])
    assert found == (0, f"{word}\n".encode()), found


def start(client, image, word="hello"):
    container = client.containers.run(image, ["sleep", "infinity"], detach=True)
    echo(container, word)
    return container


def time_start(client, image):
    began = time.perf_counter()
    container = start(client, image)
    took = (time.perf_counter() - began) * 1000
    container.remove(force=True)
    return took


def crowd(client, image):
    """The seconds until all have answered, and the number of errors. All run before any is removed."""
    with concurrent.futures.ThreadPoolExecutor(CROWD) as pool:
        began = time.perf_counter()
        starts = [pool.submit(start, client, image, f"number-{n}") for n in range(CROWD)]
        containers = [it.result() for it in starts if not it.exception()]
        took = time.perf_counter() - began
        removals = [pool.submit(it.remove, force=True) for it in containers]
    return took, sum(bool(it.exception()) for it in starts + removals)


def starts(clients, image, rounds, work):
    ours, theirs = medians_of(rounds, [partial(time_start, it, image) for it in clients])
    table.faster(work, ours, "Docker", theirs, 5)


def pulled(clients, registry, name):
    image = registry.push(f"library/{name}:1", [layers.busybox(), layers.layer(layers.file(name, b""))])
    for client in clients:
        client.images.pull(image)
    return image


def compare(running, folder, rounds):
    """`running` starts a cluster with the settings that it is given."""
    with baseline(folder) as (real, registry):
        with running(), our_client(folder) as client:
            clients = (client, real)
            starts(clients, image := pulled(clients, registry, "work"), rounds, "Run and first exec")

            containers = [start(it, image) for it in clients]
            ours, theirs = medians_of(10 * rounds, [partial(milliseconds, echo, it) for it in containers], 0)
            table.faster("A later exec", ours, "Docker", theirs, 5)
            for container in containers:
                container.remove(force=True)

            (ours, errors), (theirs, their_errors) = (crowd(it, image) for it in clients)
            figures = (f"{ours:.1f} s, {errors} errors", f"Docker: {theirs:.1f} s, {their_errors} errors")
            ratio = f"{theirs / ours:.1f} times faster"
            table.row(f"Run and first exec, {CROWD} at once", *figures, ratio, "no error", not errors)

        with running(AENV_NODE_WARM_POOL_SIZE="0"), our_client(folder) as client:
            clients = (client, real)
            starts(clients, pulled(clients, registry, "work"), rounds, "Run and first exec, with no pool")
            images = [pulled(clients, registry, f"new-{n}") for n in range(5)]
            ours, theirs = (statistics.median(time_start(it, image) for image in images) for it in clients)
            table.faster("The same for an image's first container", ours, "Docker", theirs, 5)

"""Each script prints the same, errors and exit codes too, with a real Docker engine and with `aenv docker`.

A script must succeed, starts in an empty folder, and finds a BusyBox image in $IMAGE. A shell script has
`fails COMMAND`, which prints the exit code that must come, and `await COMMAND`.
"""

import concurrent.futures
import difflib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import docker
import pytest

from tests.cli.terminal import COMMAND
from tests.framework.docker import client_variables, prepared_engine
from tests.framework.waiting import SCALE

SCRIPTS = Path(__file__).parent / "scripts"
MARKS = {"short_life.sh": pytest.mark.smoke}
PRELUDE = """
set -eu -o pipefail
trap 'echo "line $LINENO failed" >&2' ERR
fails() { "$@" && return 1 || echo "exit code $?"; }
await() { until "$@" >/dev/null 2>&1; do sleep 0.1; done; }
source "$0"
"""


@pytest.fixture(scope="module")
def dockerd(registry, tmp_path_factory):
    """It makes bridges in the test run's network."""
    folder = tmp_path_factory.mktemp("engine") / "docker"
    with prepared_engine(folder, insecure_registry=registry.address) as engine:
        yield engine.variables
    shutil.rmtree(folder)


@pytest.fixture
def dockers_variables(dockerd):
    yield {name: value for name, value in dockerd.items() if name != "DOCKER_CONFIG"}
    client = docker.DockerClient(dockerd["DOCKER_HOST"])
    for container in client.containers.list(all=True, ignore_removed=True):
        container.remove(force=True)
    client.networks.prune()
    client.close()


def transcript(prefix, script, folder, variables):
    (work := folder / "work").mkdir(parents=True)
    runner = [sys.executable, "-P"] if script.suffix == ".py" else ["bash", "-c", PRELUDE]
    env = os.environ | client_variables(folder / "config") | variables
    options = {"stdin": subprocess.DEVNULL, "capture_output": True}
    limit = ["timeout", str(100 * SCALE)]
    done = subprocess.run([*prefix, *limit, *runner, script], cwd=work, env=env, **options)
    text = (b"%s\n-- stderr --\n%s" % (done.stdout, done.stderr)).decode(errors="backslashreplace")
    assert done.returncode == 0, f"{folder.name}: {text}"
    text = text.replace("WARNING: IPv4 forwarding is disabled. Networking will not work.\n", "")
    return re.sub(r"\b[0-9a-f]{12}([0-9a-f]{52})?\b", "ID", text).split("\n")


@pytest.mark.parametrize(
    "name",
    [pytest.param(it.name, marks=MARKS.get(it.name, pytest.mark.core)) for it in sorted(SCRIPTS.glob("*.*"))],
)
def test_a_script_prints_what_it_prints_with_docker(cluster, dockers_variables, registry, tmp_path, name):
    given = {"IMAGE": registry.tiny}
    with concurrent.futures.ThreadPoolExecutor() as pool:
        dockers = pool.submit(transcript, [], SCRIPTS / name, tmp_path / "docker", given | dockers_variables)
        ours = pool.submit(transcript, [*COMMAND, "docker", "--"], SCRIPTS / name, tmp_path / "aenv", given)
        differences = difflib.unified_diff(dockers.result(), ours.result(), "docker", "aenv", lineterm="")
    assert not (shown := "\n".join(differences)), shown
    assert cluster.api.get("/v2/sandboxes").json() == []

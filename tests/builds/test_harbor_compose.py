"""Harbor's tasks with several services. Harbor is slow to load, so most stories share one job."""

import json
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest

from tests.builds.test_harbor import ENVIRONMENT, run_trials
from tests.builds.test_harbor_environment import BASE, GRADE, outcome, write_task
from tests.framework.docker import client_variables
from tests.framework.internet import Internet
from tests.framework.waiting import SCALE, until

pytestmark = pytest.mark.timeout(900 * SCALE)

# It takes a moment to listen, and has no health check to say when.
SERVER = f"""{BASE}
WORKDIR /tmp
CMD echo $WORD >index.html; sleep 0.7; exec python3 -m http.server 8000
"""
SERVICES = {
    "main": {"depends_on": ["web"], "working_dir": "/tmp", "environment": {"OF_FILE": "${OF_TASK}"}},
    "web": {"build": "web", "environment": ["WORD=served"], "ports": ["8000:8000"], "mem_limit": "256m"},
}
COLLECTS = """
env = { OF_TASK = "given" }
network_mode = "no-network"
[verifier]
environment_mode = "separate"
[[verifier.collect]]
service = "web"
command = "cp index.html /tmp/collected"
"""


def write_services(folder, services=SERVICES, files=(), **options):
    more = {
        "environment/docker-compose.yaml": json.dumps({"services": services}),
        "environment/web/Dockerfile": SERVER,
    }
    return write_task(folder, files=more | dict(files), **options)


@pytest.fixture(scope="module")
def job(shared_cluster, tmp_path_factory):
    cluster, folder = shared_cluster, tmp_path_factory.mktemp("job")
    tasks = folder / "tasks"
    grade = f"grep -x served /tmp/collected || exit\n{GRADE}"
    verifier = {"tests/Dockerfile": f"{BASE}COPY --chmod=755 test.sh /tests/\n"}
    write_services(tasks / "services", script="services", settings=COLLECTS, grade=grade, files=verifier)
    settings = tasks / "services/task.toml"
    settings.write_text(
        f'artifacts = [{{ source = "/tmp/collected", service = "web" }}]\n{settings.read_text()}'
    )
    write_services(tasks / "victim", script="struck_beside")
    write_services(tasks / "mount", {"main": {"volumes": ["./web:/web"]}})
    write_services(
        tasks / "bad-step", files={"environment/web/Dockerfile": f"{BASE}RUN echo last words; false"}
    )
    ill = {"healthcheck": {"test": "false", "interval": "100ms"}}
    write_services(tasks / "unhealthy", {"main": ill})
    options = ["--agent", "scripted_agent:ScriptedAgent", "--n-concurrent", "5", "--max-retries", "1"]
    options += ["--retry-include", "PlatformFault", "--timeout-multiplier", str(SCALE)]
    variables = cluster.environment | client_variables(folder / "config") | {"SCRIPT_FOLDER": str(folder)}

    with Internet(), ThreadPoolExecutor(1) as pool:
        running = pool.submit(run_trials, tasks, folder, ENVIRONMENT, *options, **variables)
        try:
            until(lambda: running.done() or (folder / "waiting").exists(), "the victim waits", 300)
            for it in cluster.api.get("/v2/sandboxes", params={"metadata": "harbor.task=victim"}).json():
                if "-web-" in it["metadata"]["docker.name"]:
                    cluster.api.delete(f"/sandboxes/{it['sandboxID']}").raise_for_status()
        finally:
            (folder / "struck").touch()
    trials = {trial["task_name"]: trial for trial in running.result()}
    trials["victim"]["attempts"] = (folder / "attempts").read_text().split().count("victim")
    assert cluster.api.get("/v2/sandboxes").json() == []
    return trials


def test_a_task_sees_the_services_that_it_would_under_docker(job):
    assert outcome(job["services"]) == (None, 1), job["services"]["exception_info"]


def test_a_trial_is_run_again_if_the_platform_broke_a_service_that_it_never_asked_about(job):
    assert (*outcome(job["victim"]), job["victim"]["attempts"]) == (None, 1, 2), job["victim"][
        "exception_info"
    ]


@pytest.mark.parametrize(
    ("task", "error", "words"),
    [
        ("mount", "Unsupported", "aenv does not offer the bind mount of"),
        ("bad-step", "SandboxBuildFailedError", "last words"),
        ("unhealthy", "AenvError", "is unhealthy"),
    ],
)
def test_a_task_that_cannot_start_is_told_why(job, task, error, words):
    assert outcome(job[task]) == (error, None), job[task]["exception_info"]
    assert words in job[task]["exception_info"]["exception_message"]


def test_attempts_in_a_full_cluster_do_not_wait_for_each_other_and_share_their_builds(own_cluster, tmp_path):
    cluster = own_cluster(AENV_NODE_MAX_SANDBOXES="2", AENV_SCHEDULER_QUEUE_SECONDS="0")
    solution = {"solution/solve.sh": "#!/bin/bash\ncurl -f web:8000 >/logs/artifacts/solved"}
    task = write_services(
        tmp_path / "task", files=solution, grade=f"test -s /logs/artifacts/solved && {GRADE}"
    )
    options = ["--agent", "oracle", "--n-attempts", "3", "--timeout-multiplier", str(SCALE)]
    trials = run_trials(task, tmp_path, ENVIRONMENT, *options, **client_variables(tmp_path / "config"))

    assert [outcome(trial) for trial in trials] == [(None, 1)] * 3
    images = cluster.api.get("/v2/templates", params={"namespace": "docker"}).json()
    assert [
        len(cluster.api.get(f"/templates/{quote(it['templateID'], safe='')}/builds").json()) for it in images
    ] == [1, 1]

"""Harbor with `--env aenv.harbor:Environment`. Harbor is slow to load, so most stories share one job."""

import contextlib
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import e2b
import pytest

import aenv.trial
from aenv import PlatformFault
from aenv.trial import Command, Sandbox
from aenv_cli.client import login
from tests.builds.test_harbor import ENVIRONMENT, run_trials
from tests.contract.test_blame import WIPE_THE_STACK
from tests.framework.internet import Internet
from tests.framework.sandboxes import create, sh
from tests.framework.waiting import SCALE, eventually, until

pytestmark = pytest.mark.timeout(900 * SCALE)

BASE = "FROM e2bdev/base\n"
STAGED = """
FROM e2bdev/base AS make
USER root
RUN echo made >/made
FROM e2bdev/base AS parent
USER user
WORKDIR /srv/app
ENV OF_IMAGE=1
FROM parent
COPY --from=make /made .
"""
# The entry point takes a moment to draw its secret, and its server another to become healthy.
SERVED = f"""{STAGED}
COPY --chmod=755 <<'END' /start
#!/bin/sh
sleep 0.2
echo $OF_TASK $(cat /proc/sys/kernel/random/uuid) >/tmp/secret
(sleep 0.5; touch /tmp/healthy) &
exec "$@"
END
ENTRYPOINT ["/start"]
CMD ["false"]
HEALTHCHECK CMD test -e /tmp/healthy
"""
GRADE = """
[ ! -e /logs/artifacts/hang ] || sleep 4242
if [ -e /logs/artifacts/solved ]; then echo 1; else echo 0; fi >/logs/verifier/reward.txt
"""
APART = '[verifier]\nenvironment_mode = "separate"'
STEPS = '[[steps]]\nname = "first"\n[[steps]]\nname = "second"'
VICTIMS = {
    "in-a-command": {"script": "struck"},
    "swallowed": {"script": "struck_and_silent"},
    "as-a-timeout": {"script": "struck_and_late"},
    "in-the-verifier": {"script": "struck_in_the_verifier"},
    "before-a-separate-verifier": {"script": "struck_and_silent", "settings": APART},
    "in-a-separate-verifier": {"script": "struck_in_the_verifier", "settings": APART},
    "in-a-second-step": {
        "settings": STEPS,
        "files": {"steps/first/instruction.md": "solve", "steps/second/instruction.md": "struck_and_silent"},
    },
}
REFUSED = {
    "a GPU": {"settings": "gpus = 1"},
    "a TPU": {"settings": 'tpu = { type = "v4", topology = "2x2" }'},
    "Windows": {"settings": 'os = "windows"', "files": {"tests/test.bat": ""}},
    "a GPU for its verifier": {"settings": f"{APART}\n[verifier.environment]\ngpus = 1"},
}
TASKS = {
    **VICTIMS,
    **{need.replace(" ", "-"): task for need, task in REFUSED.items()},
    "commands": {"script": "commands", "dockerfile": STAGED, "settings": 'env = { OF_TASK = "1" }'},
    "files": {"script": "files", "dockerfile": STAGED},
    "prebuilt": {
        "script": "prebuilt",
        "dockerfile": None,
        "settings": 'docker_image = "e2bdev/base"\nworkdir = "/work"',
        "files": {"environment/loose.txt": "loose"},
    },
    "slow-entry-point": {
        "dockerfile": f'{BASE}ENTRYPOINT ["sh", "-c", "sleep 0.3; touch /tmp/up; exec \\"$@\\"", "-"]',
        "settings": 'healthcheck = { command = "test -e /tmp/up", retries = 1 }',
    },
    "slow-daemon": {
        "dockerfile": f'{BASE}ENTRYPOINT ["sh", "-c", "(sleep 0.7; touch /tmp/up) & exec \\"$@\\"", "-"]',
        "settings": 'healthcheck = { command = "test -e /tmp/up", retries = 1 }',
    },
    "network": {
        "script": "network",
        "settings": """network_mode = "no-network"
            healthcheck = { command = "! curl -s http://203.0.113.10", retries = 1 }
            [agent]
            network_mode = "allowlist"
            allowed_hosts = ["*.example.test", "192.0.2.16/28"]
            [verifier]
            network_mode = "public"
        """,
        "grade": f"curl -s http://example.test || exit\n{GRADE}",
    },
    "storage": {"script": "storage", "settings": "storage_mb = 12000"},
    "no-size": {"script": "default_size", "files": {"task.toml": "[environment]"}},
    "vandal": {"script": "vandal"},
    "crash": {"script": "crash"},
    "bad-step": {"dockerfile": f"{BASE}RUN echo last words; false"},
    "bad-entry-point": {"dockerfile": f'{BASE}ENTRYPOINT ["sh", "-c", "echo last words; exit 3"]'},
    "unhealthy": {"dockerfile": f"{BASE}HEALTHCHECK --interval=0.1s CMD echo last words; false"},
}


def write_task(folder, script="solve", dockerfile=BASE, settings="", grade=GRADE, files=()):
    texts = {
        "task.toml": f"[environment]\ncpus = 1\nmemory_mb = 256\n{settings}\n",
        "instruction.md": script,
        "environment/Dockerfile": dockerfile,
        "tests/test.sh": f"#!/bin/bash\n{grade}",
        **dict(files),
    }
    for name, text in texts.items():
        if text is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
    return folder


def outcome(trial):
    """The name of its error, and its reward."""
    error, verdict = trial["exception_info"], trial["verifier_result"]
    return error and error["exception_type"], verdict and verdict["rewards"]["reward"]


def hanging(cluster):
    """How many sandboxes have come to where they wait to be struck."""
    count = 0
    for one in cluster.api.get("/v2/sandboxes").json():
        # The agent's sandbox goes when a separate verifier is to start.
        with contextlib.suppress(e2b.SandboxException):
            sandbox = e2b.Sandbox.connect(one["sandboxID"], **cluster.options)
            count += bool(sh(sandbox, "grep -lx '424[2]' -z /proc/[0-9]*/cmdline || true"))
    return count


@pytest.fixture(scope="module")
def job(shared_cluster, tmp_path_factory):
    """Once the other trials have ended, the nodelet is stopped under the victims, whose guests live on."""
    cluster, folder = shared_cluster, tmp_path_factory.mktemp("job")
    for name, task in TASKS.items():
        write_task(folder / "tasks" / name, **task)
    options = ["--agent", "scripted_agent:ScriptedAgent", "--n-concurrent", str(len(TASKS))]
    options += ["--max-retries", "1", "--retry-include", "PlatformFault", "--timeout-multiplier", str(SCALE)]
    variables = {**cluster.environment, "SCRIPT_FOLDER": str(folder), "SCRIPT_CRASH": WIPE_THE_STACK}

    def victims_are_alone():
        return len(list(folder.glob("jobs/*/*/result.json"))) == len(TASKS) - len(VICTIMS)

    with Internet(), ThreadPoolExecutor(1) as pool:
        running = pool.submit(run_trials, folder / "tasks", folder, ENVIRONMENT, *options, **variables)
        try:
            until(lambda: running.done() or victims_are_alone(), "the other trials have ended", 600)
            until(lambda: running.done() or hanging(cluster) == len(VICTIMS), "the victims wait", 120)
        finally:
            (folder / "struck").touch()
            cluster.host.restart_nodelet(cluster, signal.SIGTERM)
            (folder / "recovered").touch()
    trials = {trial["task_name"]: trial for trial in running.result()}
    for name, count in Counter((folder / "attempts").read_text().split()).items():
        trials[name]["attempts"] = count
    assert cluster.api.get("/v2/sandboxes").json() == []
    built = [one for one in cluster.api.get("/templates").json() if one["templateID"].startswith("harbor-")]
    assert {one["buildCount"] for one in built} == {1}
    return trials


@pytest.mark.parametrize(
    "task", ["commands", "files", "prebuilt", "no-size", "slow-entry-point", "slow-daemon", "network"]
)
def test_a_task_sees_what_it_would_under_docker(job, task):
    assert outcome(job[task]) == (None, 1), job[task]["exception_info"]


def test_a_task_gets_the_disk_that_it_asks_for(job):
    assert outcome(job["storage"]) == (None, 1), job["storage"]["exception_info"]


@pytest.mark.parametrize("task", VICTIMS)
def test_a_trial_that_the_platform_broke_is_run_again(job, task):
    assert outcome(job[task]) == (None, 1), job[task]["exception_info"]
    assert job[task]["attempts"] == 2 * len(job[task]["step_results"] or [None])


@pytest.mark.parametrize(
    ("task", "expected", "words"),
    [
        ("vandal", ("AddTestsDirError", None), "Failed to add tests"),
        ("crash", ("AenvError", None), "by its own doing, as guest_crashed"),
        ("bad-step", ("SandboxBuildFailedError", None), "last words"),
        ("bad-entry-point", ("AenvError", None), "exit code 3: last words"),
        ("unhealthy", ("HealthcheckError", None), "3 times: last words"),
    ],
)
def test_what_a_task_does_to_itself_is_no_platform_fault(job, task, expected, words):
    assert outcome(job[task]) == expected, job[task]["exception_info"]
    assert words in job[task]["exception_info"]["exception_message"]
    assert job[task].get("attempts", 1) == 1


@pytest.mark.parametrize("need", REFUSED)
def test_a_task_that_needs_what_we_lack_is_refused_by_name_and_the_job_goes_on(job, need):
    trial = job[need.replace(" ", "-")]
    assert (*outcome(trial), trial["agent_setup"]) == ("Unsupported", None, None)
    assert f"it needs {need}" in trial["exception_info"]["exception_message"]


def test_attempts_wait_for_room_and_share_one_build_but_no_secret(own_cluster, tmp_path):
    cluster = own_cluster(AENV_NODE_MAX_SANDBOXES="2", AENV_SCHEDULER_QUEUE_SECONDS="0")
    solution = """#!/bin/bash
        [ -e /tmp/healthy ] && [ "$(id -un) $PWD $(cat made)" = "user /srv/app made" ] || exit
        cp /tmp/secret /logs/artifacts/solved
    """
    start_seconds = 10 * SCALE
    settings = f'env = {{ OF_TASK = "drawn" }}\nbuild_timeout_sec = {start_seconds}'
    task = write_task(tmp_path / "task", "", SERVED, settings, files={"solution/solve.sh": solution})
    occupants = [create(), create()]

    def waiting():
        return sum("waits for room" in log.read_text() for log in tmp_path.glob("jobs/*/*/trial.log"))

    with ThreadPoolExecutor(1) as pool:
        options = ["--agent", "oracle", "--n-attempts", "3"]
        running = pool.submit(run_trials, task, tmp_path, ENVIRONMENT, *options)
        try:
            until(lambda: running.done() or waiting() == 3, "every attempt waits", 120)
            due = time.monotonic() + start_seconds
            until(lambda: time.monotonic() > due, "Harbor's time for a start is over")
        finally:
            for occupant in occupants:
                occupant.kill()

    assert [outcome(trial) for trial in running.result()] == [(None, 1)] * 3
    secrets = {path.read_text() for path in tmp_path.glob("jobs/*/*/artifacts/**/solved")}
    assert [secret.split()[0] for secret in secrets] == ["drawn"] * 3
    (template,) = (it for it in cluster.api.get("/templates").json() if it["templateID"] != "base")
    assert (template["buildCount"], template["memoryMB"]) == (1, 256)


async def test_a_sandbox_lives_as_long_as_its_client_and_no_longer(cluster, monkeypatch):
    monkeypatch.setattr(aenv.trial, "LEASE_SECONDS", round(6 * SCALE))
    async with contextlib.aclosing(Sandbox(login.find())) as sandbox:
        await sandbox.create({"templateID": "base"}, lambda: None)
        first_end = datetime.fromisoformat(cluster.detail(sandbox.id)["endAt"])
        await eventually(lambda: datetime.now(UTC) > first_end, "its first lease is over")
        assert datetime.fromisoformat(cluster.detail(sandbox.id)["endAt"]) > first_end

        sandbox._renewing.cancel()
        await eventually(lambda: cluster.api.get("/v2/sandboxes").json() == [], "it has ended")
        with pytest.raises(PlatformFault, match="expired"):
            async with sandbox.start(Command(["true"])):
                pass

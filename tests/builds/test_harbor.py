"""Harbor, as it comes from PyPI, with its own provider for E2B."""

import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.builds.prepare import EXAMPLES, HARBOR_COMMAND, PYTHONPATH
from tests.framework import toolbox
from tests.framework.sandboxes import create
from tests.framework.waiting import SCALE, until

ENVIRONMENT = "aenv.harbor:Environment"


def run_trials(task, folder, environment, *options, **variables):
    env = {"HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True", "HOME": str(folder)}
    env |= {"PYTHONPATH": PYTHONPATH, **variables}
    run = [
        *HARBOR_COMMAND,
        "run",
        "--path",
        task,
        "--env",
        environment,
        "--jobs-dir",
        folder / "jobs",
        *options,
    ]
    folder.mkdir(exist_ok=True)
    done = subprocess.run(run, env=os.environ | env, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return [json.loads(path.read_text()) for path in folder.glob("jobs/*/*/result.json")]


def run_terminus(task, folder):
    """Returns the reward of each role in `scripted_terminus.py`."""
    shutil.copy(task / "solution/solve.sh", folder)
    options = ["--agent", "scripted_terminus:ScriptedTerminus", "--model", "openai/gpt-4o"]
    options += ["--skip-credential-checks", "--timeout-multiplier", str(SCALE)]
    variables = {"SCRIPT_FOLDER": str(folder)}
    rewards = {}
    for role in ("undisturbed", "parent", "child"):
        # The scripted pauses and forks go through E2B's SDK.
        environment = ENVIRONMENT if role == "undisturbed" else "e2b"
        (trial,) = run_trials(
            task, folder / f"as-{role}", environment, *options, SCRIPT_ROLE=role, **variables
        )
        assert trial["exception_info"] is None
        (recording,) = folder.glob(f"as-{role}/jobs/*/*/agent/recording.cast")
        assert "finished-0" in recording.read_text()
        rewards[role] = trial["verifier_result"]["rewards"]["reward"]
    return rewards


@pytest.mark.timeout(900 * SCALE)
def test_terminus_gets_the_same_reward_through_pauses_and_a_fork(own_cluster, tmp_path):
    # The toolbox has tmux and asciinema, which the agent would otherwise download.
    toolbox.add_to(own_cluster(AENV_IMAGES_ALIASES=f"e2bdev/base=template:{toolbox.NAME}"))

    assert run_terminus(EXAMPLES / "harbor_task", tmp_path) == {"undisturbed": 1, "parent": 1, "child": 1}
    acts = (tmp_path / "acts").read_text().splitlines()
    assert acts.count("parent forked") == 1
    assert acts.count("child stored") >= 3


@pytest.mark.timeout(300 * SCALE)
def test_eight_trials_at_once_all_score(cluster, tmp_path):
    earlier = {one["templateID"] for one in cluster.api.get("/templates").json()}
    options = ["--agent", "oracle", "--n-attempts", "8", "--n-concurrent", "8"]
    trials = run_trials(EXAMPLES / "harbor_task", tmp_path, "e2b", *options)
    assert [trial["exception_info"] for trial in trials] == [None] * 8
    assert [trial["verifier_result"]["rewards"] for trial in trials] == [{"reward": 1.0}] * 8
    (template,) = (one for one in cluster.api.get("/templates").json() if one["templateID"] not in earlier)
    assert template["buildCount"] == 1
    assert cluster.api.get("/v2/sandboxes").json() == []


@pytest.mark.timeout(300 * SCALE)
def test_trials_share_a_build_and_wait_out_a_full_cluster(own_cluster, tmp_path):
    cluster = own_cluster(AENV_NODE_MAX_SANDBOXES="2", AENV_SCHEDULER_QUEUE_SECONDS="0")
    task, options = EXAMPLES / "harbor_task", ["e2b", "--agent", "oracle", "--timeout-multiplier", str(SCALE)]
    trials = run_trials(task, tmp_path / "at-once", *options, "--n-attempts", "2")
    (template,) = (one for one in cluster.api.get("/templates").json() if one["templateID"] != "base")
    assert template["buildCount"] == 1
    assert cluster.api.get("/v2/sandboxes").json() == []
    occupants = [create(), create()]

    def refusals():
        return cluster.log("gateway").count('"status": 429')

    with ThreadPoolExecutor(1) as pool:
        before, running = refusals(), pool.submit(run_trials, task, tmp_path / "waits", *options)
        try:
            # Any other 429 gets two attempts from Harbor, and the SDK sends each of them four times.
            until(lambda: running.done() or refusals() > before + 8, "Harbor has kept trying", 120)
            assert not running.done()
        finally:
            occupants[0].kill()
    for trial in (*trials, *running.result()):
        assert (trial["exception_info"], trial["verifier_result"]["rewards"]) == (None, {"reward": 1.0})
    assert len(trials) + len(running.result()) == 3

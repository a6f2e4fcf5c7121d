"""Harbor, as it comes from PyPI."""

import json
import os
import subprocess

import pytest

from tests.builds.prepare import EXAMPLES, HARBOR_COMMAND
from tests.framework.waiting import SCALE


@pytest.mark.timeout(300 * SCALE)
def test_eight_trials_at_once_all_score(cluster, tmp_path):
    quiet = {"HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True", "HOME": str(tmp_path)}
    run = ["run", "--path", EXAMPLES / "harbor_task", "--agent", "oracle", "--env", "e2b"]
    run += ["--n-attempts", "8", "--n-concurrent", "8", "--jobs-dir", tmp_path / "jobs"]
    done = subprocess.run(
        [*HARBOR_COMMAND, *run], env=os.environ | quiet, cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    trials = [json.loads(path.read_text()) for path in tmp_path.glob("jobs/*/*/result.json")]
    assert [trial["exception_info"] for trial in trials] == [None] * 8
    assert [trial["verifier_result"]["rewards"] for trial in trials] == [{"reward": 1.0}] * 8
    (template,) = (
        one for one in cluster.api.get("/templates").json() if one["templateID"].startswith("harbor")
    )
    assert template["buildCount"] == 1
    assert cluster.api.get("/v2/sandboxes").json() == []

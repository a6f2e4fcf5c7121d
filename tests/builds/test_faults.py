"""A service that dies in the middle of a build."""

import os
import signal

import pytest
from e2b import Template

from aenv_cli.client import builds, login
from aenv_cli.client.api import Api
from tests.contract.test_blame import await_recovery
from tests.framework import faults, leaks
from tests.framework.builds import STAMP, ending, from_base, messages, new_name, until_logged
from tests.framework.sandboxes import create, sh
from tests.framework.waiting import until


@pytest.mark.parametrize(
    ("service", "signal_number"),
    [("node-1", signal.SIGKILL), ("node-1", signal.SIGTERM), ("scheduler", signal.SIGKILL)],
)
def test_a_build_starts_again_from_its_cache(cluster, service, signal_number):
    name, template = new_name(), from_base().run_cmd(f"{STAMP} stamp; echo first $(cat stamp)")
    started = Template.build_in_background(template.run_cmd("echo working; sleep 3; echo whole >end"), name)
    until_logged(started, "working")
    cluster.restart(service, signal_number)
    sandbox = until(lambda: cluster.api.get("/nodes").is_success, "the scheduler is back") and create(name)
    assert ending(started).status == "ready"
    log = messages(started)
    assert sum(line.startswith("Starting again, because") for line in log) == 1
    assert [line for line in log if line.startswith("first")] == [sh(sandbox, "echo first $(cat stamp)")]
    assert sh(sandbox, "cat end") == "whole"
    until(lambda: len(leaks.guests(cluster)) == 1, "only the sandbox runs")


def test_a_step_whose_disk_fails_runs_again_and_the_third_time_is_the_platforms_fault(cluster, tmp_path):
    step = f"echo working; while echo on; do sleep 0.1; done # {new_name()}"
    (tmp_path / "Dockerfile").write_text(f"FROM e2bdev/base\nRUN {step}")
    api = Api(login.find())
    options = builds.BuildOptions(new_name(), None, None, None, None)
    given = builds.DockerfileOptions(tmp_path / "Dockerfile", tmp_path)

    def strike(line):
        if line == "[2] working":
            cluster.host.sh(f"kill -KILL {' '.join(faults.block_servers(cluster))}")

    polls = builds.polls(api, builds.from_dockerfile(api, options, given, whole=True), strike)
    with pytest.raises(builds.Interrupted, match="cut short 3 times"):
        until(lambda: not next(polls), "the build ends", seconds=200)
    await_recovery(cluster)


def test_a_build_outlasts_a_store_that_dies_under_it(cluster):
    name = new_name()
    started = Template.build_in_background(
        from_base().run_cmd("echo working; sleep 1; echo whole >end"), name
    )
    store = cluster.services()["store"]["pid"]
    until_logged(started, "working")
    os.kill(store, signal.SIGKILL)
    assert ending(started).reason is None
    assert sh(create(name), "cat end") == "whole"

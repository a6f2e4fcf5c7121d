"""E2B's other clients, unchanged. `python -m tests.e2b.prepare` installs them."""

import asyncio
import json
import os
import re
import ssl
import subprocess
import sys
from pathlib import Path

import pytest
from e2b import AsyncSandbox, SandboxNotRunningException
from websockets.sync.client import connect

from aenv_cli import tls
from aenv_core.config import load_settings
from tests.e2b import prepare
from tests.e2b.names import wildcard_dns
from tests.framework.sandboxes import PATIENCE
from tests.framework.waiting import eventually, until
from tests.gateway.process import gateway_process

HERE = Path(__file__).parent


def run(*command, **variables):
    assert prepare.NPM_PROJECT.exists(), "run `python -m tests.e2b.prepare` first, as `make test` does"
    environment = {name: str(value) for name, value in (os.environ | variables).items()}
    done = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


async def test_the_async_python_sdk(cluster):
    sandbox = await AsyncSandbox.create(timeout=3600, request_timeout=PATIENCE)
    events = []
    watcher = await sandbox.files.watch_dir("/dev/shm", events.append, timeout=0)
    await sandbox.files.write("/dev/shm/state", "4")
    assert (await eventually(lambda: events, "the watcher has an event"))[0].name == "state"
    await watcher.stop()

    assert await sandbox.pause()
    await sandbox.connect(timeout=3600)
    children = await sandbox.fork(count=3)
    runs = (child.commands.run(f"echo $(cat /dev/shm/state){n}") for n, child in enumerate(children))
    assert [result.stdout for result in await asyncio.gather(*runs)] == ["40\n", "41\n", "42\n"]

    command = await sandbox.commands.run("sleep 999", background=True, timeout=0)
    assert await sandbox.kill()
    with pytest.raises(SandboxNotRunningException):
        await command.wait()


def test_an_old_python_sdk(cluster):
    assert run(sys.executable, HERE / "story.py", PYTHONPATH=prepare.OLD_SDK_PATH) == prepare.OLD_SDK


def test_the_npm_sdk(cluster):
    assert run(prepare.node(), HERE / "story.mjs", prepare.NPM_PROJECT) == "ok"


def test_the_npm_sdk_queues_no_command_or_api_call_with_what_aenv_env_prints(cluster):
    assert run(prepare.node(), HERE / "crowd.mjs", prepare.NPM_PROJECT) == "210"


def test_the_e2b_command(cluster, tmp_path):
    def e2b(*arguments):
        program = prepare.NPM_PROJECT / "node_modules/@e2b/cli/dist/index.js"
        return run(
            prepare.node(), program, "sandbox", *arguments, HOME=tmp_path, NO_COLOR=1, NO_UPDATE_NOTIFIER=1
        )

    [sandbox_id] = set(
        re.findall(r"\b[a-z2-7]{20}\b", e2b("create", "--detach", "--timeout", "3600", "base"))
    )
    assert e2b("exec", "--env", "A=b", sandbox_id, "echo $A $USER") == "b user"
    assert "envd" in e2b("logs", sandbox_id)
    until(lambda: cluster.api.get(f"/sandboxes/{sandbox_id}/metrics").json(), "there is a metric")
    assert "Memory" in e2b("metrics", sandbox_id)
    e2b("pause", sandbox_id)
    assert [each["sandboxId"] for each in json.loads(e2b("list", "-s", "paused", "-f", "json"))] == [
        sandbox_id
    ]
    e2b("resume", sandbox_id)
    assert cluster.detail(sandbox_id)["state"] == "running"
    e2b("kill", sandbox_id)
    assert cluster.api.get(f"/sandboxes/{sandbox_id}").status_code == 404


PYTHON_VISIT = """
import sys, e2b
sandbox = e2b.Sandbox.connect(sys.argv[1])
print(sandbox.commands.run("printf " + sandbox.get_host(49983)).stdout)
"""
NODE_VISIT = """
require(`${process.argv[2]}/node_modules/e2b`).Sandbox.connect(process.argv[1]).then(async (sandbox) =>
  console.log((await sandbox.commands.run(`printf ${sandbox.getHost(49983)}`)).stdout));
"""


def test_over_tls_the_sdks_reach_a_sandbox_at_its_own_host_name(cluster, sandbox, serve, tmp_path):
    """With no E2B_SANDBOX_URL the SDKs use `https://` and that name. Here the variable holds the same URL,
    since a test that left it unset could, by a fault of ours, address the vendor's cloud."""
    variables = {
        "AENV_API_KEY": cluster.api_key,
        "AENV_CLUSTER_TOKEN": cluster.token,
        "AENV_SCHEDULER_ADDRESS": cluster.services()["scheduler"]["address"],
    }
    settings = load_settings({"AENV_HOME": str(tmp_path)})
    with gateway_process(tmp_path, variables | tls.ensure(settings)) as gateway, wildcard_dns():
        domain, trust = f"aenv.localhost:{gateway.port}", tls.trust(settings)
        envd = f"49983-{sandbox.sandbox_id}.{domain}"
        client = {"E2B_API_URL": f"https://api.{domain}", "E2B_SANDBOX_URL": f"https://{envd}", **trust}
        assert run(sys.executable, "-c", PYTHON_VISIT, sandbox.sandbox_id, **client) == envd
        assert (
            run(prepare.node(), "-e", NODE_VISIT, sandbox.sandbox_id, prepare.NPM_PROJECT, **client) == envd
        )

        serve(sandbox)
        context = ssl.create_default_context(cafile=trust["SSL_CERT_FILE"])
        url = f"wss://8000-{sandbox.sandbox_id}.{domain}/ws"
        with connect(url, ssl=context, subprotocols=["chat"], open_timeout=PATIENCE, max_size=None) as talk:
            talk.send(message := os.urandom(2 << 20))
            assert [talk.recv(PATIENCE), talk.recv(PATIENCE)] == ["/ws", message]

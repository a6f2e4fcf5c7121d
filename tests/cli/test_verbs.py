"""The verbs that manage sandboxes, and how the command finds its cluster and fails."""

import http.server
import json
import os
import subprocess
import sys
import threading
from datetime import UTC, datetime, timedelta

import pytest

from tests.cli.terminal import COMMAND, Terminal, aenv, refusal, run
from tests.framework.sandboxes import PATIENCE, sh


def listed(*arguments, **options):
    return json.loads(aenv(*arguments, **options))


def elsewhere(home, **variables):
    """The environment of a user on another machine."""
    return {"PATH": os.environ["PATH"], "AENV_HOME": str(home), **variables}


def test_a_sandboxs_life(cluster):
    first = aenv("start", "-d", "--mem", "256", "-e", "TASK=7", "-m", "run=a&b=%20 ü").removesuffix("\n")
    aenv("exec", first, "sh", "-c", "echo $TASK >note")
    assert cluster.detail(first)["memoryMB"] == 256

    snapshot = aenv("snapshot", "create", first, "--name", "cli-life").strip()
    assert [row["snapshotID"] for row in listed("snapshot", "list", "--sandbox-id", first)] == [snapshot]
    copies = [*aenv("fork", first, "-n", "2").split(), aenv("start", "cli-life", "--detach").strip()]
    assert [aenv("exec", copy, "cat", "note") for copy in copies[1:]] == ["7\n"] * 2
    aenv("snapshot", "delete", "cli-life")
    assert "aenv template list" in refusal("start", "-d", snapshot)

    aenv("pause", first, first)
    assert aenv("ls", "-q", "--state", "paused") == f"{first}\n"
    aenv("resume", first)
    aenv("timeout", first, "7200")
    labelled = {row["sandboxID"]: row for row in listed("list", "-m", "run=a&b=%20 ü")}
    assert labelled.keys() == {first, *copies[:2]}
    row = labelled[first]
    assert datetime.fromisoformat(row["endAt"]) > datetime.now(UTC) + timedelta(hours=1)
    assert listed("node", "list")[0]["sandboxCount"] == 4

    assert "a/b?c" in refusal("rm", first, "a/b?c", *copies)
    assert listed("ls") == []


def test_a_family_is_drawn_and_one_of_it_rolled_back(cluster, sandbox):
    (first,), (second,) = (aenv("fork", sandbox.sandbox_id).split() for _ in range(2))
    (grandchild,) = aenv("fork", first, "-e", "SEED=3", "-m", "depth=2").split()
    assert aenv("exec", grandchild, "printenv", "SEED") == "3\n"
    assert cluster.detail(grandchild)["metadata"] == {"depth": "2"}
    sandbox.kill()
    aenv("pause", second)
    assert aenv("tree").splitlines() == [
        f"{sandbox.sandbox_id}  ended",
        f"├─ {first}  running  base",
        f"│  └─ {grandchild}  running  base",
        f"└─ {second}  paused  base",
    ]
    aenv("exec", first, "touch", "note")
    aenv("rollback", first, "base")
    assert aenv("exec", first, "ls") == ""


def test_a_node_is_drained_and_takes_sandboxes_again(cluster):
    try:
        aenv("node", "drain", "node-1")
        assert cluster.api.get("/nodes/node-1").json()["status"] == "draining"
    finally:
        aenv("node", "undrain", "node-1")
    assert cluster.api.get("/nodes/node-1").json()["status"] == "ready"
    assert "node-9" in refusal("node", "drain", "node-9")


def test_logs_are_followed_to_the_sandboxs_end_and_none_comes_twice(sandbox):
    sh(sandbox, "echo \x1b[2J")
    assert "echo \\x1b[2J" in aenv("logs", sandbox.sandbox_id, "-o", "table")

    with subprocess.Popen([*COMMAND, "logs", "-f", sandbox.sandbox_id], stdout=subprocess.PIPE) as process:
        lines = [process.stdout.readline()]
        sh(sandbox, "echo later")
        while "echo later" not in json.loads(lines[-1])["message"]:
            lines.append(process.stdout.readline())
        sandbox.kill()
        lines += process.communicate(timeout=PATIENCE)[0].splitlines(keepends=True)
    assert (process.returncode, len(set(lines))) == (0, len(lines))


def test_auth_saves_only_a_login_that_works(cluster, tmp_path):
    env = elsewhere(tmp_path)
    assert "aenv auth" in refusal("ls", env=env)
    assert "refuses the API key" in refusal("auth", cluster.url, stdin=b"e2b_00", env=env)
    assert "expected a URL" in refusal("auth", "127.0.0.1:8080", stdin=b"e2b_00", env=env)
    assert "standard input is not text" in refusal("auth", cluster.url, stdin=b"e2b_\xe9", env=env)
    assert not list(tmp_path.iterdir())
    marked = {"E2B_API_URL": f"\ufeff{cluster.url}", "E2B_API_KEY": f"\ufeff{cluster.api_key}\r"}
    assert listed("ls", env=env | marked) == []

    aenv("auth", cluster.url, stdin=f"{cluster.api_key}\r\n".encode("utf-16"), env=env)
    aenv("auth", f"{cluster.url}/", stdin=f"\ufeff{cluster.api_key}\r\n".encode(), env=env)
    assert (tmp_path / "login.json").stat().st_mode & 0o777 == 0o600
    assert listed("ls", env=env) == []
    assert "E2B_API_KEY" in refusal("ls", env=env | {"E2B_API_URL": cluster.url})

    aenv("auth", "--forget", env=env)
    assert "aenv up" in refusal("ls", env=env)
    assert listed("ls", env=elsewhere(cluster.home)) == []


def test_auth_asks_for_the_key_without_showing_it(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("AENV_HOME", str(tmp_path))
    with Terminal("auth") as terminal:
        terminal.expect("URL.*:")
        terminal.type(f"{cluster.url}\r")
        terminal.expect("API key:")
        terminal.type(f"{cluster.api_key}\r")
        assert terminal.finish() == 0
    assert cluster.api_key.encode() not in terminal.screen
    assert json.loads((tmp_path / "login.json").read_text())["api_key"] == cluster.api_key


def test_auth_keeps_the_authority_to_trust(tmp_path):
    from aenv_cli import tls
    from aenv_core.config import load_settings
    from tests.gateway.process import gateway_process

    settings = load_settings({"AENV_HOME": str(tmp_path)})
    with gateway_process(tmp_path, {"AENV_API_KEY": "e2b_00000000"} | tls.ensure(settings)) as gateway:
        url, env = f"https://127.0.0.1:{gateway.port}", elsewhere(tmp_path / "client")
        assert "--ca FILE" in refusal("auth", url, stdin=b"e2b_00", env=env)
        authority = tls.trust(settings)["NODE_EXTRA_CA_CERTS"]
        assert "refuses the API key" in refusal("auth", url, "--ca", authority, stdin=b"e2b_00", env=env)
        assert "no certificate" in refusal("auth", url, "--ca", __file__, stdin=b"e2b_00", env=env)


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["strat"], 2, "aenv --help"),
        (["timeout", "id", "soon"], 2, "aenv timeout --help"),
        (["start", "-e", "A"], 1, "KEY=VALUE"),
        (["rm", ".."], 1, "empty"),
        (["start", "-d", b"\xff"], 1, "UTF-8"),
        (["ls"], 1, "no answer from http://127.0.0.1:1"),
    ],
)
def test_an_error_is_one_line_with_its_cure(tmp_path, arguments, code, words):
    env = elsewhere(tmp_path, E2B_API_URL="http://127.0.0.1:1", E2B_API_KEY="e2b_00")
    assert words in refusal(*arguments, code=code, env=env)


@pytest.mark.parametrize("body", [b"<html>", b"", b'{"a": 1}', b"[{}]"])
def test_a_server_that_is_no_gateway_is_named(tmp_path, body):
    class Stranger(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + body)

    with http.server.HTTPServer(("127.0.0.1", 0), Stranger) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        env = elsewhere(tmp_path, E2B_API_URL=f"http://127.0.0.1:{server.server_port}", E2B_API_KEY="e2b_00")
        assert "gateway" in refusal("ls", "-q", env=env)


def test_the_shell_completes_verbs_and_ids(sandbox):
    def complete(line):
        words = {"COMP_WORDS": line, "COMP_CWORD": str(len(line.split()) - 1)}
        return run(env=os.environ | words | {"_AENV_COMPLETE": "complete_bash"}).stdout.decode().split()

    assert complete("aenv conn") == ["connect"]
    assert complete(f"aenv pause {sandbox.sandbox_id[:3]}") == [sandbox.sandbox_id]


def imported(code):
    script = f"import sys\ntry:\n    {code}\nfinally:\n    print(*sys.modules, file=sys.stderr)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    return {name.partition(".")[0] for name in done.stderr.split()}


def test_help_imports_nothing_slow():
    modules = imported("from aenv_cli.main import main; main()")
    assert "typer" in modules
    assert not modules & {"asyncio", "e2b", "google", "grpc", "httpx", "pydantic", "rich", "ssl"}


def test_the_client_imports_nothing_that_only_linux_installs():
    import importlib.metadata
    import re

    linux = {re.match(r"[\w-]+", line)[0] for line in importlib.metadata.requires("aenv") if "linux" in line}
    assert "uvloop" in linux
    parts = "[f'aenv_cli.client.{m.name}' for m in pkgutil.iter_modules(aenv_cli.client.__path__)]"
    # None in sys.modules makes an import fail, so optional uses by libraries pass.
    modules = imported(
        f"sys.modules.update(dict.fromkeys({sorted(linux)}));"
        "import pkgutil, aenv_cli.main, aenv_cli.cluster.state, aenv_core.credentials;"
        f"list(map(__import__, {parts}))"
    )
    assert not modules & {"aenv_gateway", "aenv_nodelet", "aenv_scheduler", "aenv_store", "overlaybd"}

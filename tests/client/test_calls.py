"""What `from aenv import Sandbox` adds, and how it finds its cluster."""

import ast
import inspect
import os
import subprocess
import sys
from pathlib import Path

import e2b
import pytest

import aenv
from aenv import AsyncSandbox, Sandbox
from aenv_core.ids import new_id
from tests.framework.sandboxes import PATIENCE, sh

ROOT = Path(__file__).parents[2]
OPTIONS = {"timeout": 3600, "request_timeout": PATIENCE}


async def done(result):
    """So that one story serves both classes."""
    return await result if inspect.isawaitable(result) else result


def python(code, **variables):
    env = {"PATH": os.environ["PATH"], **variables}
    return subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)


@pytest.mark.core
@pytest.mark.parametrize("kind", [Sandbox, AsyncSandbox])
async def test_a_search_forks_undoes_and_inspects_with_no_rest_call(cluster, kind):
    job = {"job": f"{new_id()} &=é"}
    events = await done(kind.watch_events(job, types=["created", "ended"]))
    parent = await done(kind.create(metadata=job, **OPTIONS))
    await done(parent.commands.run("echo 1 >note", timeout=PATIENCE))
    saved = await done(parent.checkpoint(metadata=job, retention=3600))

    seeds = [{"SEED": "1"}, {"SEED": "2"}]
    first, second = await done(parent.fork(3600, metadata={"role": "child"}, envs=seeds))
    (far,) = await done(kind.fork(first.sandbox_id, spread=True, metadata=[{"depth": "2"}], **OPTIONS))
    assert (type(far), (await done(far.get_info())).metadata) == (kind, job | {"role": "child", "depth": "2"})
    await done(second.commands.run("echo $SEED >note", timeout=PATIENCE))
    assert await done(second.files.read("note")) == "2\n"
    assert [(it.path, it.kind) for it in await done(second.changes("/home"))] == [
        ("/home/user/note", "modified")
    ]
    await done(second.rollback(saved))
    assert await done(second.changes(since=saved)) == []
    history = await done(second.history(inherited=True))
    assert [(it.sandbox_id, it.exit_code) for it in history] == [
        (parent.sandbox_id, 0),
        (second.sandbox_id, 0),
    ]

    await done(first.pause())
    assert (await done(kind.kill_all(job)), await done(kind.delete_snapshots(job))) == (4, 1)
    assert [it.type for it in await done(second.check())] == ["created", "rolled_back", "ended"]
    seen = [await anext(events) if kind is AsyncSandbox else next(events) for _ in range(8)]
    assert [(it.type, it.reason) for it in seen] == [("created", None)] * 4 + [("ended", "killed")] * 4
    assert (seen[0].sandbox_id, seen[0].metadata, seen[0].node_id) == (parent.sandbox_id, job, "node-1")


def test_a_fork_is_wider_than_e2bs_and_wrong_arguments_say_why(cluster):
    with Sandbox.create_from({"templateID": "base", "memoryMB": 128, "diskSizeMB": 9000}) as parent:
        assert cluster.detail(parent.sandbox_id)["diskSizeMB"] == 9000
        children = parent.fork(envs=[{"N": str(n)} for n in range(21)])
        assert sh(children[20], "echo $N") == "20"
        for wrong, cause in (
            ({"count": 2, "envs": [{}]}, "2 children with the metadata and variables of 1"),
            ({"metadata": [{}], "envs": [{}, {}]}, "one mapping for every child"),
            ({"envs": [{"A=B": ""}]}, "variable name"),
            ({"count": 129}, "from 1 to 128"),
        ):
            with pytest.raises(e2b.SandboxException, match=cause):
                parent.fork(**wrong)
        with pytest.raises(e2b.NotFoundException, match="nothing was not found"):
            parent.rollback("nothing")
    with pytest.raises(e2b.SandboxException, match="no filter"):
        Sandbox.kill_all({})


def test_it_has_all_of_e2bs_names_and_its_two_classes_agree():
    assert all(hasattr(aenv, name) for name in e2b.__all__)
    talkers = [name for name in e2b.__all__ if hasattr(getattr(e2b, name), "_resolve_api_params")]
    assert {name for name in talkers if getattr(aenv, name) is getattr(e2b, name)} <= {"TemplateBase"}

    def signatures(name):
        text = (ROOT / "sdk/aenv" / name).read_text().replace("AsyncSandbox", "Sandbox").replace("__a", "__")
        functions = (
            it for it in ast.walk(ast.parse(text)) if isinstance(it, ast.FunctionDef | ast.AsyncFunctionDef)
        )
        return [(it.name, ast.unparse(it.args), ast.get_docstring(it)) for it in functions]

    assert signatures("sandbox.py") == signatures("async_sandbox.py")


def test_with_no_cluster_it_says_so_and_sends_nothing(tmp_path):
    code = """
from aenv import E2B, Sandbox, Template
for call in (Sandbox.create, Sandbox.list, lambda: Template.exists("a"), E2B().Sandbox.create):
    try:
        call()
    except Exception as error:
        print(error)
"""
    # This test has no route out. With these, E2B's own classes would dial their vendor.
    done = python(code, AENV_HOME=str(tmp_path), E2B_API_KEY="e2b_0", E2B_DEBUG="true", E2B_DOMAIN="invalid")
    assert done.stdout.count("no cluster is running") == 4, done.stdout + done.stderr


def test_it_finds_a_local_cluster_and_a_saved_login_and_trusts_their_authority(own_cluster, tmp_path):
    cluster = own_cluster(arguments=["--tls"])
    code = f"""
import asyncio, sys, aenv
with aenv.Sandbox.create(request_timeout={PATIENCE}) as sandbox:
    sandbox.files.write("note", "found")
    again = asyncio.run(aenv.AsyncSandbox.connect(sandbox.sandbox_id))
    print(sandbox.commands.run("cat note").stdout, asyncio.run(again.files.read("note")), end=" ")
print(aenv.Template.exists("base"))
assert not any(name.startswith(("aenv_nodelet", "aenv_gateway", "uvloop", "numpy")) for name in sys.modules)
"""
    home = {"AENV_HOME": str(tmp_path)}
    login = [
        sys.executable,
        "-m",
        "aenv_cli",
        "auth",
        cluster.url,
        "--ca",
        cluster.environment["NODE_EXTRA_CA_CERTS"],
    ]
    subprocess.run(login, input=cluster.api_key.encode(), env=home, check=True, capture_output=True)
    for variables in (home, {"AENV_HOME": str(cluster.home)}):
        found = python(code, **variables)
        assert found.stdout == "found found True\n", found.stderr


def test_the_example_scores_a_group_of_eight(cluster):
    found = subprocess.run([sys.executable, ROOT / "examples/group.py"], capture_output=True, text=True)
    assert found.stdout == f"{[float(seed % 3 == 2) for seed in range(8)]}\n", found.stderr
    assert cluster.api.get("/v2/sandboxes").json() == []

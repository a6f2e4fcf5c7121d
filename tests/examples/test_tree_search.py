"""examples/tree_search.py."""

import contextlib
import importlib
import os
import signal

from aenv_core.v1.record_pb2 import SandboxRecord
from tests.framework import leaks
from tests.framework.waiting import until


def lose(cluster, sandbox):
    """Its guest dies while no nodelet watches."""
    record = cluster.host.node_folder(cluster) / "sandboxes" / sandbox.sandbox_id
    pids = leaks.processes(cluster, SandboxRecord.FromString(record.read_bytes()).cell_id)
    os.kill(cluster.services()["node-1"]["pid"], signal.SIGSTOP)
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    cluster.restart("node-1")
    until(lambda: cluster.api.get(f"/sandboxes/{sandbox.sandbox_id}").status_code == 404, "it has ended")


def test_it_makes_all_the_tests_pass_though_a_sandbox_is_lost_on_the_way(cluster, capsys, monkeypatch):
    example = importlib.import_module("examples.tree_search")
    explore, faults = example.explore, ["one"]

    def unlucky(worker, *arguments):
        if faults and faults.pop():
            lose(cluster, worker)
        return explore(worker, *arguments)

    monkeypatch.setattr(example, "explore", unlucky)
    monkeypatch.setattr(example, "WIDTH", 1)
    example.main()
    assert [line[:8] for line in capsys.readouterr().out.splitlines()] == [
        "masked 4",
        "1 of 3 t",
        "2 of 3 t",
        "3 of 3 t",
    ]
    assert cluster.api.get("/v2/sandboxes").json() == []

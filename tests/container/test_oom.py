"""Telling whose limit the kernel killed for, on whichever version of cgroups the host has."""

import subprocess

import pytest

from aenv_core.ids import new_id
from aenv_nodelet.linux.cgroups import Cgroup
from aenv_nodelet.linux.oom import OomKills

MIB = 1 << 20


@pytest.fixture
async def parent():
    group = Cgroup.subtree(f"aenv-test-{new_id()}")
    group.create()
    yield group
    await group.remove()


async def test_a_kill_at_the_groups_own_limit_is_told_from_one_above_it_across_a_restart(parent, tmp_path):
    cell = parent.child("cell")
    cell.create()
    kills = OomKills(cell, tmp_path / "count")
    kills.open()

    def run_out():
        assert subprocess.run(cell.wrap(["tail", "/dev/zero"])).returncode == -9

    try:
        cell.limit(1, 16 * MIB, 8)
        run_out()
        assert (kills.any_from_above(), kills.own) == (False, 1)

        kills.close()
        kills = OomKills(cell, tmp_path / "count")
        kills.open()
        assert (kills.any_from_above(), kills.own) == (False, 1)
        run_out()
        assert (kills.any_from_above(), kills.own) == (False, 2)

        parent.limit(1, 8 * MIB, 8)
        run_out()
        assert (kills.any_from_above(), kills.own) == (True, 2)
    finally:
        kills.close()

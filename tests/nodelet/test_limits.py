"""The guests' limit on memory, and the starts that cannot fit under it."""

import asyncio
from unittest.mock import Mock

import pytest

from aenv_core.config import Settings
from aenv_core.errors import NoCapacity
from aenv_nodelet.guests.room import Claim, Purpose
from aenv_nodelet.pressure.admission import Admission
from aenv_nodelet.pressure.limits import Limits


@pytest.fixture
def admission(tmp_path):
    cgroup = Mock(ceilings=lambda below: [], memory_use=lambda: Mock(held=0, dirty=0))
    return Admission(Settings(node={"max_memory": 512 << 20}), cgroup, tmp_path)


async def test_a_start_that_can_never_fit_holds_up_no_other(admission):
    with pytest.raises(NoCapacity, match="it needs 513 MiB of memory, and its node has 512 for all guests"):
        async with admission.claim(Claim(Purpose.START, 513), None):
            pass

    async with admission.claim(Claim(Purpose.START, 500), 0.001):
        assert admission.waiting == 0


async def test_a_limit_that_the_kernel_refuses_is_written_again(admission):
    guests = Mock(limit_memory=Mock(side_effect=[OSError, None]))
    limits = Limits(guests, None, Mock())
    enforcing = asyncio.create_task(limits.enforce_forever())

    async with asyncio.timeout(30):
        while guests.limit_memory.call_count < 2:
            limits.follow(admission.measured)
            await asyncio.sleep(0.01)

    enforcing.cancel()
    assert [call.args for call in guests.limit_memory.mock_calls] == [(512 << 20,)] * 2

"""The guests' limit on memory, and the starts that cannot fit under it."""

import asyncio
from unittest.mock import Mock

import pytest

from aenv_core.config import Settings
from aenv_core.errors import NoCapacity
from aenv_nodelet.guests.room import Claim, Purpose
from aenv_nodelet.guests.throttler import MEMORY
from aenv_nodelet.pressure.admission import Admission
from aenv_nodelet.pressure.limits import Limits
from aenv_nodelet.pressure.measurement import Granted, Measurement, Supply
from tests.framework.waiting import eventually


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
            limits.follow(admission.measured, admission.granted)
            await asyncio.sleep(0.01)

    enforcing.cancel()
    assert [call.args for call in guests.limit_memory.mock_calls] == [(512 << 20,)] * 2


async def test_a_grant_wakes_the_control_loop_and_counts_until_its_guest_holds_the_memory(admission):
    async with (
        admission.claim(Claim(Purpose.WAKE, 200)),
        admission.claim(Claim(Purpose.CAPTURE, 50)),
        asyncio.timeout(30),
    ):
        await admission.changed.wait()
        assert admission.granted == Granted(200, 50)
        admission.measure(capture_mib=0, loaded_mib=120)
        assert (admission.granted, admission.load().granted_mib) == (Granted(80, 50), 130)

    assert admission.granted == Granted(80, 50)
    admission.measure(capture_mib=0, loaded_mib=0)
    assert admission.granted == Granted()


@pytest.mark.parametrize("services_mib", [None, 300])
@pytest.mark.parametrize("granted", [Granted(), Granted(start_mib=650), Granted(300, 350)])
async def test_guests_that_grow_leave_a_restore_or_a_capture_what_it_was_granted(services_mib, granted):
    node = Measurement([Supply(1000, 1536)], [], Supply(), held_mib=200, services_mib=services_mib)
    assert granted.total_mib <= node.memory_budget.spare_mib
    guests, throttling = Mock(), Mock()
    limits = Limits(guests, services_mib and Mock(), throttling)
    enforcing = asyncio.create_task(limits.enforce_forever())

    limits.follow(node, granted)
    await eventually(lambda: guests.limit_memory.called, "the kernel has the limit")

    enforcing.cancel()
    (kernels,), (throttlers, headroom) = (
        guests.limit_memory.call_args.args,
        throttling.set_limits.call_args.args,
    )
    assert throttlers + (granted.total_mib << 20) <= kernels
    assert throttlers - headroom[MEMORY] >= node.held_mib << 20, "there is room, so nobody is throttled yet"

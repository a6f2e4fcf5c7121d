import asyncio
from unittest.mock import Mock

from aenv_core.v1.record_pb2 import GuestRecord
from aenv_core.v1.sandbox_pb2 import GetLogsRequest
from aenv_nodelet.guests.guest import Guest
from aenv_nodelet.sandboxes.journal import Journal


async def test_a_request_for_logs_is_answered_when_its_guest_stops_and_not_at_its_deadline():
    dialled = asyncio.Event()

    async def fake_connect_to_a_frozen_guest(port):
        dialled.set()
        await asyncio.Future()

    cell = Mock(network=Mock(connect=fake_connect_to_a_frozen_guest))
    guest, journal = Guest(Mock(deadline_scale=1e9), cell, Mock(), GuestRecord()), Journal(Mock(), Mock(), 1)
    early = asyncio.create_task(journal.logs(GetLogsRequest(), guest))
    await dialled.wait()

    await guest.disconnect()

    assert await early == await journal.logs(GetLogsRequest(), guest) == []

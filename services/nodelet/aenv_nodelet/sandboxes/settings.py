"""Changing a running sandbox's policy, metadata and membership. Its owner must run these.

The guest changes first and the record after, and the guest goes back if the record cannot be saved.
"""

import contextlib
from typing import TYPE_CHECKING

from aenv_core.errors import AenvError
from aenv_core.v1.nodelet_pb2 import NodeUpdateRequest
from aenv_core.v1.sandbox_pb2 import END_REASON_NODE_FAULT, EgressPolicy
from aenv_nodelet.guests.guest import Guest
from aenv_nodelet.sandboxes.networks import Networks
from aenv_nodelet.sandboxes.states import Verb

if TYPE_CHECKING:
    from aenv_nodelet.sandboxes.sandbox import Sandbox


async def set_egress(sandbox: "Sandbox", egress: EgressPolicy) -> None:
    if sandbox.guest:
        await sandbox.guest.cell.network.set_policy(egress)
    try:
        with sandbox.moving(Verb.ADJUST) as record:
            record.sandbox.spec.egress.CopyFrom(egress)
    except OSError:
        if sandbox.guest:
            await sandbox.guest.cell.network.set_policy(sandbox.record.sandbox.spec.egress)
        raise


async def update(sandbox: "Sandbox", request: NodeUpdateRequest, networks: Networks) -> None:
    wanted = request.private_network
    guest = await sandbox.sleep.awake() if wanted != sandbox.membership else None
    try:
        if guest:
            await guest.join(wanted)
        with sandbox.moving(Verb.ADJUST) as record:
            record.sandbox.spec.metadata.update(request.metadata)
            record.sandbox.spec.private_network.CopyFrom(wanted)
    except (AenvError, OSError):
        if guest:
            with contextlib.suppress(AenvError, OSError):
                await guest.join(sandbox.membership)
            networks.note(sandbox)
        raise
    if wanted.network:
        networks.expect(wanted.network, list(request.peers))


async def rejoin(sandbox: "Sandbox", guest: Guest, networks: Networks) -> None:
    """For a guest that an earlier nodelet started."""
    try:
        await guest.cell.network.join(sandbox.membership)
    except (AenvError, OSError) as error:
        sandbox.lose(guest, END_REASON_NODE_FAULT, f"its private network could not be taken over: {error}")
    networks.note(sandbox)

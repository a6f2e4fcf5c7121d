"""What the node tells others unasked: reports to the scheduler, a lease to the store, and gauges."""

import asyncio
import contextlib
from pathlib import Path

import structlog

from aenv_core import metrics
from aenv_core.blobs import digests_in
from aenv_core.config import Settings
from aenv_core.errors import AenvError, Unavailable
from aenv_core.v1.collection_pb2 import NodeLease
from aenv_core.v1.collection_pb2_grpc import CollectionStub
from aenv_core.v1.nodelet_pb2 import NodeInfo, NodeReport
from aenv_core.v1.nodelet_pb2_grpc import NodeRegistryStub
from aenv_nodelet.guests.throttler import DISK, MEMORY
from aenv_nodelet.layers.loader.link import LoaderLink
from aenv_nodelet.pressure.admission import Admission
from aenv_nodelet.sandboxes.index import Sandboxes
from aenv_nodelet.sandboxes.states import CAPTURED, HIBERNATING, State

log = structlog.get_logger()

HEARTBEAT_SECONDS = 1
# Gathers a burst into one report, and lets the reply to the call that caused a change go first.
GATHER_SECONDS = 0.05
RETRY_SECONDS = 0.2
CALL_SECONDS = 10
RENEWALS_PER_GRACE = 10
RENEWAL_SECONDS = 5
STATES = {
    "starting": State.STARTING,
    "running": State.RUNNING,
    "hibernating": State.HIBERNATING,
    "frozen": State.FROZEN,
    "uploading": State.CAPTURED,
    "durable": State.STORED,
}


def publish_gauges(sandboxes: Sandboxes, admission: Admission, loader: LoaderLink) -> None:
    deps = sandboxes.deps

    def states() -> dict[str, int]:
        return {label: sandboxes.counts[state] for label, state in STATES.items()}

    def amounts(promised: bool) -> dict[str, int]:
        amount = admission.reserved if promised else admission.capacity
        return {"cpus": amount.cpu_count, "memory_mib": amount.memory_mib, "sandboxes": amount.sandboxes}

    def cached() -> dict[str, int]:
        return {"blocks": loader.figures["cached"], "backlog": deps.repository.backlog.size}

    def pools() -> dict[str, int]:
        return {"cells": len(deps.guests.pool), "guests": len(deps.warm_pool)}

    def waiting() -> dict[str, int]:
        throttled = [it.resource for it in deps.guests.throttling.throttled.values()]
        return {"claims": admission.waiting} | {it: throttled.count(it) for it in (MEMORY, DISK)}

    def free() -> dict[str, int]:
        node = admission.measured
        return {"memory": node.memory.free_mib << 20, "disk": node.disk.free_mib << 20}

    metrics.gauge("aenv_node_sandboxes", "Sandboxes on the node", "state", states)
    metrics.gauge("aenv_node_capacity", "What the node may promise", "resource", lambda: amounts(False))
    metrics.gauge("aenv_node_promised", "What the node has promised", "resource", lambda: amounts(True))
    metrics.gauge("aenv_node_free_bytes", "What is really free", "resource", free)
    metrics.gauge("aenv_node_waiting", "What waits for room", "kind", waiting)
    metrics.gauge("aenv_node_pool", "What is kept ready for starts", "kind", pools)
    metrics.gauge("aenv_cache_bytes", "Bytes in the cache", "kind", cached)
    metrics.gauge("aenv_cache_reads_total", "Reads", "result", lambda: {"miss": loader.figures["misses"]})
    metrics.gauge("aenv_loaded_bytes_total", "Bytes loaded", "source", lambda: loader.figures["fetched"])


async def report_forever(
    registry: NodeRegistryStub, sandboxes: Sandboxes, admission: Admission, node: NodeInfo
) -> None:
    complete, failing, scale = True, False, sandboxes.deps.deadline_scale

    async def takes_sandboxes() -> None:
        if failing or sandboxes.stopping:
            raise Unavailable("it is stopping" if sandboxes.stopping else "it cannot report to the scheduler")

    while True:
        sandboxes.news.clear()
        node.memory_used_percent = admission.measured.memory.used_percent
        node.disk_used_percent = admission.measured.disk.used_percent
        # The first cause stands while the shortage lasts, as each change costs the scheduler a transaction.
        node.shortage = admission.shortage and (node.shortage or admission.shortage)
        node.stopping = sandboxes.stopping
        ids = list(sandboxes.by_id if complete else sandboxes.unreported)
        statuses = [sandboxes.by_id[sandbox_id].status for sandbox_id in ids]
        report = NodeReport(node=node, statuses=statuses, complete=complete)
        try:
            reply = await registry.Report(report, timeout=CALL_SECONDS * scale)
        except AenvError as error:
            if not failing:
                log.warning("cannot report to the scheduler", error=str(error))
            failing = True
            await asyncio.sleep(RETRY_SECONDS * scale)
            continue
        complete, failing = reply.send_complete, False
        sandboxes.deps.outbox.takes_commands = not reply.ignore_commands
        metrics.ready(takes_sandboxes)

        for status in report.statuses:
            sandboxes.acknowledge(status)
        for target in reply.stale:
            sandboxes.drop(target)

        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(HEARTBEAT_SECONDS):
                if not complete and not sandboxes.unreported:
                    await sandboxes.news.wait()
                await asyncio.sleep(GATHER_SECONDS)


async def renew_lease_forever(
    store: CollectionStub, sandboxes: Sandboxes, guests: Path, settings: Settings
) -> None:
    """Keeps in the repository the blobs under the node's guests, origins and unpublished captures.

    Their template or snapshot may be deleted at any time. The store's grace covers them until the next
    renewal. `guests` holds a record of each guest, a sandbox's or not. Renews once more when cancelled.
    """

    async def renew() -> None:
        waiting = [one.record for one in sandboxes.by_id.values() if one.state in (HIBERNATING, CAPTURED)]
        manifests = [*(record.paused for record in waiting), *sandboxes.deps.checkpoints.manifests]
        manifests += [one.record.origin for one in sandboxes.by_id.values()]
        digests = digests_in(b"\n".join(manifest.SerializeToString() for manifest in manifests))
        try:
            digests |= await asyncio.to_thread(_under_guests, guests)
            lease = NodeLease(node_id=settings.node.id, digests=digests)
            await store.PutLease(lease, timeout=RENEWAL_SECONDS * settings.deadline_scale)
        except (AenvError, OSError) as error:
            log.warning("cannot renew the node's lease", error=str(error))

    try:
        while True:
            await renew()
            await asyncio.sleep(settings.store.grace_seconds / RENEWALS_PER_GRACE)
    finally:
        await renew()


def _under_guests(folder: Path) -> set[str]:
    digests: set[str] = set()
    for path in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):
            digests |= digests_in(path.read_bytes())
    return digests

"""The state of a node, for Prometheus."""

from collections import Counter

from aenv_core import metrics
from aenv_nodelet.loader.link import LoaderLink
from aenv_nodelet.sandboxes.roster import Roster
from aenv_nodelet.sandboxes.states import PAUSED, RUNNING, STARTING


def publish_gauges(roster: Roster, loader: LoaderLink) -> None:
    promises, host = roster.promises, roster.services.host

    def sandboxes() -> dict[str, int]:
        counts = Counter(
            (one.status.state, bool(one.status.durable_manifest)) for one in roster.sandboxes.values()
        )
        asleep = sum(one.asleep for one in roster.sandboxes.values())
        frozen = sum(one.frozen for one in roster.sandboxes.values())
        return {
            "starting": counts[STARTING, False],
            "running": counts[RUNNING, False] - asleep,
            "hibernating": asleep,
            "frozen": frozen,
            "uploading": counts[PAUSED, False] - frozen,
            "durable": counts[PAUSED, True],
        }

    def amounts(promised: bool) -> dict[str, int]:
        amount = promises.promised if promised else promises.capacity
        return {"cpus": amount.cpu_count, "memory_mib": amount.memory_mib, "sandboxes": amount.sandboxes}

    def cached() -> dict[str, int]:
        return {"blocks": loader.figures["cached"], "backlog": roster.services.repository.backlog.size}

    def pools() -> dict[str, int]:
        return {"cells": len(host.pool), "guests": len(host.standby)}

    def free() -> dict[str, int]:
        return {"memory": promises.memory.free_mib << 20, "disk": promises.disk.free_mib << 20}

    metrics.gauge("aenv_node_sandboxes", "Sandboxes on the node", "state", sandboxes)
    metrics.gauge("aenv_node_capacity", "What the node may promise", "resource", lambda: amounts(False))
    metrics.gauge("aenv_node_promised", "What the node has promised", "resource", lambda: amounts(True))
    metrics.gauge("aenv_node_free_bytes", "What is really free", "resource", free)
    metrics.gauge("aenv_node_pool", "What is kept ready for starts", "kind", pools)
    metrics.gauge("aenv_cache_bytes", "Bytes in the cache", "kind", cached)
    metrics.gauge("aenv_cache_reads_total", "Reads", "result", lambda: {"miss": loader.figures["misses"]})
    metrics.gauge("aenv_loaded_bytes_total", "Bytes loaded", "source", lambda: loader.figures["fetched"])

"""The state of a node, for Prometheus."""

from aenv_core import metrics
from aenv_nodelet.layers.loader.link import LoaderLink
from aenv_nodelet.pressure.admission import Admission
from aenv_nodelet.sandboxes.index import Sandboxes
from aenv_nodelet.sandboxes.states import State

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

    def free() -> dict[str, int]:
        node = admission.measured
        return {"memory": node.memory.free_mib << 20, "disk": node.disk.free_mib << 20}

    metrics.gauge("aenv_node_sandboxes", "Sandboxes on the node", "state", states)
    metrics.gauge("aenv_node_capacity", "What the node may promise", "resource", lambda: amounts(False))
    metrics.gauge("aenv_node_promised", "What the node has promised", "resource", lambda: amounts(True))
    metrics.gauge("aenv_node_free_bytes", "What is really free", "resource", free)
    metrics.gauge("aenv_node_pool", "What is kept ready for starts", "kind", pools)
    metrics.gauge("aenv_cache_bytes", "Bytes in the cache", "kind", cached)
    metrics.gauge("aenv_cache_reads_total", "Reads", "result", lambda: {"miss": loader.figures["misses"]})
    metrics.gauge("aenv_loaded_bytes_total", "Bytes loaded", "source", lambda: loader.figures["fetched"])

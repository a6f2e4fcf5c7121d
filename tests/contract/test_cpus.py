"""Saved memory on a host whose CPU does not look quite as it did."""

import signal

import pytest
from e2b import SandboxException

from aenv_core.runtimes import FEATURE_WORDS
from aenv_core.v1.store_pb2 import ListRefsRequest, PutRefRequest, Ref
from tests.contract.test_faults import assert_holds, busy_sandbox
from tests.framework.repository import ask_store, manifest_of, snapshot_ref
from tests.framework.sandboxes import create, resume, sh, store
from tests.framework.waiting import SCALE, until

# No CPU has this bit, not even an emulated one.
RESERVED = FEATURE_WORDS.index("1.0.edx"), 1 << 20
AES = FEATURE_WORDS.index("1.0.ecx"), 1 << 25


def with_more_features(manifest):
    manifest.machine.runtime.cpu_features[RESERVED[0]] |= RESERVED[1]


def with_fewer_features(manifest):
    manifest.machine.runtime.cpu = "another host"
    manifest.machine.runtime.cpu_features[AES[0]] &= ~AES[1]


def with_another_xsave_layout(manifest):
    manifest.machine.runtime.cpu_traits.append("xsave9=8@4096")


def refs(cluster, prefix):
    return list(ask_store(cluster, "ListRefs", ListRefsRequest(prefix=prefix)).refs)


def store_changed(cluster, ref, change):
    """Points the ref to a changed copy of the manifest that `ref` names."""
    manifest = manifest_of(cluster, ref)
    change(manifest)
    digest = ask_store(cluster, "PutManifest", manifest).digest
    ask_store(cluster, "PutRef", PutRefRequest(ref=Ref(name=ref.name, manifest=digest, labels=ref.labels)))


def start_as_if_saved(cluster, sandbox, change):
    name = sandbox.create_snapshot().snapshot_id
    store_changed(cluster, snapshot_ref(cluster, name), change)
    return create(name)


def reported_cpu(cluster):
    return cluster.api.get("/nodes").json()[0]["cpu"]


@pytest.mark.core
@pytest.mark.timeout(300 * SCALE)
def test_a_paused_sandbox_and_a_warm_snapshot_outlive_a_kernel_that_names_other_flags(cluster):
    sandbox = busy_sandbox()
    store(sandbox)
    until(lambda: refs(cluster, "warm/"), "the warm snapshot is in the store")
    before, boots = reported_cpu(cluster), cluster.log("node-1").count("template warmed")
    edited = cluster.host.node_folder(cluster) / "cpuinfo"
    cluster.host.sh(f"sed '/^flags/s/ cpuid / a_new_mitigation /' /proc/cpuinfo >{edited}")
    cluster.host.sh(f"mount --bind {edited} /proc/cpuinfo")
    try:
        cluster.host.restart_nodelet(cluster, signal.SIGTERM)
        until(lambda: reported_cpu(cluster) != before, "the node has reported its new flags")
    finally:
        cluster.host.sh(f"umount /proc/cpuinfo; rm {edited}")

    assert_holds(resume(sandbox), "first")
    create()
    assert cluster.log("node-1").count("template warmed") == boots


def test_saved_memory_runs_on_a_cpu_with_more_features_and_on_none_that_lacks_what_it_saw(cluster):
    sandbox = busy_sandbox()

    assert_holds(start_as_if_saved(cluster, sandbox, with_fewer_features), "first")
    with pytest.raises(SandboxException, match="which lacks the features"):
        start_as_if_saved(cluster, sandbox, with_more_features)
    with pytest.raises(SandboxException, match="which lacks xsave9=8@4096"):
        start_as_if_saved(cluster, sandbox, with_another_xsave_layout)


def test_a_node_uses_the_warm_snapshot_of_a_lesser_cpu_but_not_that_of_a_greater(own_cluster):
    cluster = own_cluster(AENV_NODE_WARM_POOL_SIZE="0")
    create()
    (shared,) = until(lambda: refs(cluster, "warm/"), "the warm snapshot is in the store")

    def boots_after(change):
        """How often the template has been booted, once a new nodelet has found such a snapshot."""
        store_changed(cluster, shared, change)
        cluster.host.restart_nodelet(cluster, signal.SIGTERM)
        assert sh(create(), "echo up") == "up"
        return cluster.log("node-1").count("template warmed")

    assert boots_after(with_fewer_features) == 1
    assert boots_after(with_more_features) == 2
    until(lambda: len(refs(cluster, "warm/")) == 2, "its own is in the store as well")
    assert boots_after(with_more_features) == 2

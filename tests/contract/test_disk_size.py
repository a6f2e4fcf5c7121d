"""A sandbox from any template may ask for a larger disk, and the operator sets the default size."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import CommandExitException, Sandbox, Template

from aenv_core.v1.store_pb2 import ListRefsRequest, RefName
from tests.framework.builds import STAMP, build, from_base, new_name
from tests.framework.repository import ask_store, manifest_of
from tests.framework.sandboxes import PATIENCE, create, fork, resume, sh, store


def ask(cluster, template, disk_mib):
    order = {"templateID": template, "timeout": 3600, "diskSizeMB": disk_mib}
    return cluster.api.post("/sandboxes", json=order, timeout=3 * PATIENCE)


def start(cluster, template, disk_mib):
    reply = ask(cluster, template, disk_mib)
    assert reply.status_code == 201, reply.text
    return Sandbox.connect(reply.json()["sandboxID"], timeout=3600, request_timeout=PATIENCE)


def snapshot(cluster, sandbox, memory):
    route = f"/sandboxes/{sandbox.sandbox_id}/snapshots"
    reply = cluster.api.post(route, json={"memory": memory}, timeout=PATIENCE)
    return reply.raise_for_status().json()["snapshotID"]


def assert_disk(cluster, sandbox, mib):
    """The guest's figure leaves out the journal and the inode tables."""
    assert cluster.detail(sandbox.sandbox_id)["diskSizeMB"] == mib
    assert 0.97 * mib - 20 < int(sh(sandbox, "df -Pm /").splitlines()[1].split()[1]) <= mib


@pytest.mark.core
def test_a_templates_disk_grows_once_for_all_its_sandboxes_on_top_of_its_layers(cluster):
    name = build(from_base().set_start_cmd(f"{STAMP} /tmp/stamp; sleep 9999", "test -s /tmp/stamp"))
    ref = ask_store(cluster, "GetRef", RefName(name=f"templates/{name}:default"))

    with ThreadPoolExecutor(3) as pool:
        sandboxes = list(pool.map(lambda _: start(cluster, name, 20480), range(3)))

    assert_disk(cluster, sandboxes[0], 20480)
    assert len({sh(sandbox, "pgrep -x sleep; cat /tmp/stamp") for sandbox in sandboxes}) == 1
    assert sh(sandboxes[0], "fallocate -l 19G big; stat -c %s big") == str(19 << 30)
    assert_disk(cluster, create(name), 8192)

    folder = f"warm/{ref.manifest.removeprefix('sha256:')}/"
    refs = ask_store(cluster, "ListRefs", ListRefsRequest(prefix=folder)).refs
    (grown,) = [manifest_of(cluster, one) for one in refs if one.name.startswith(f"{folder}disk-")]
    *shared, added = grown.disk.layers
    assert shared == list(manifest_of(cluster, ref).disk.layers)
    assert added.blob.size < 1 << 20
    assert cluster.log("node-1").count(f"{folder}disk-20480") == 1


@pytest.mark.core
def test_a_full_disk_grows_from_its_snapshot_and_stays_so_through_every_kind_of_copy(cluster, registry):
    small = start(cluster, registry.tiny, 64)
    sh(small, "head -c 1000000 /dev/urandom >data; head -c 9000000 /dev/zero >held; rmdir /lost+found")
    sh(small, "exec 3<held; rm held; sleep 9999 >/dev/null 2>&1 &")
    files = sh(small, "head -c 64000000 /dev/zero >filler; md5sum data filler; ls /")

    sandbox = start(cluster, snapshot(cluster, small, memory=False), 200)

    assert sh(sandbox, "md5sum data filler; ls /") == files
    with pytest.raises(CommandExitException, match="No space left"):
        sh(sandbox, "yes | dd of=more bs=1M count=200 iflag=fullblock")
    assert int(sh(sandbox, "stat -c %s more")) > 130 << 20
    tail = sh(sandbox, "rm filler; tail -c 1000000 more | md5sum")

    store(sandbox)
    sandbox = resume(sandbox)
    copies = [*fork(sandbox, 1), *(create(snapshot(cluster, sandbox, memory)) for memory in (True, False))]
    for copy in (sandbox, *copies):
        assert_disk(cluster, copy, 200)
        assert sh(copy, "head -c 9000000 /dev/zero >new && tail -c 1000000 more | md5sum") == tail


def test_a_disk_never_shrinks_and_saved_memory_keeps_its_own(cluster):
    sandbox = start(cluster, "base", 1024)
    assert_disk(cluster, sandbox, 8192)
    saved = snapshot(cluster, sandbox, memory=True)

    assert_disk(cluster, start(cluster, saved, 1024), 8192)
    for template, mib, cause in (
        (saved, 8193, "its memory was saved with one of 8192 MiB; a disk-only snapshot takes a larger disk"),
        ("base", (1 << 20) + 1, "the most is 1048576"),
    ):
        refusal = ask(cluster, template, mib)
        assert (refusal.status_code, cause in refusal.text) == (400, True), refusal.text


def test_a_sandbox_rolls_back_to_its_template_and_keeps_its_larger_disk(cluster):
    sandbox_id = cluster.aenv("start", "--detach", "--disk", "10240").stdout.strip()
    sh(Sandbox.connect(sandbox_id), "touch note")

    route = f"/sandboxes/{sandbox_id}/rollback"
    cluster.api.post(route, json={"snapshotID": "base"}, timeout=PATIENCE).raise_for_status()

    assert_disk(cluster, sandbox := Sandbox.connect(sandbox_id), 10240)
    assert not sandbox.files.exists("note")


def test_a_dockerfiles_command_starts_on_the_larger_disk(cluster, registry, tmp_path):
    (tmp_path / "Dockerfile").write_text(f"FROM {registry.tiny}\nRUN touch /built\nCMD df -Pm / >/seen\n")
    cluster.aenv("build", "--name", name := new_name(), str(tmp_path))

    sandbox = start(cluster, name, 10240)

    assert_disk(cluster, sandbox, 10240)
    seen = sh(sandbox, "cat /built; until test -s /seen; do sleep 0.1; done; cat /seen")
    assert int(seen.splitlines()[1].split()[1]) > 9900


def test_an_image_that_stands_for_a_template_grows_too(cluster):
    assert_disk(cluster, start(cluster, "docker://e2bdev/base", 9000), 9000)


def test_a_new_default_size_holds_for_what_is_made_from_then_on(own_cluster, registry):
    def size(sandbox):
        detail = cluster.detail(sandbox.sandbox_id)
        assert_disk(cluster, sandbox, detail["diskSizeMB"])
        assert sh(sandbox, "nproc") == str(detail["cpuCount"])
        return detail["cpuCount"], detail["memoryMB"], detail["diskSizeMB"]

    cluster = own_cluster()
    old, moved = build(from_base()), start(cluster, "base", 9216)
    cluster.down()
    cluster.host.sh(f"rm -r {cluster.host.node_folder(cluster)}/cache")
    for name, value in {"CPU_COUNT": "2", "MEMORY": "384 MiB", "DISK_SIZE": "12 GiB"}.items():
        cluster.variables[f"AENV_SANDBOX_{name}"] = value
    cluster.up()

    for template in ("base", registry.tiny, build(from_base()), build(Template().from_image(registry.tiny))):
        sandbox = create(template)
        assert size(sandbox) == (2, 384, 12288), template
        sandbox.kill()
    assert size(create(old)) == (1, 512, 8192)
    moved = resume(moved)
    assert size(moved) == (1, 512, 9216)
    sh(moved, "fallocate -l 8400M big")
    route = f"/sandboxes/{moved.sandbox_id}/rollback"
    cluster.api.post(route, json={"snapshotID": "base"}, timeout=PATIENCE).raise_for_status()
    assert size(moved) == (1, 512, 9216)

"""Sandboxes straight from OCI images, and their drives."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import CommandExitException, Sandbox, SandboxException, SandboxQuery

from tests.framework import layers, leaks
from tests.framework.layers import file, folder, layer, symlink
from tests.framework.registry import fast_gzip
from tests.framework.sandboxes import PATIENCE, create, fork, resume, sh, store
from tests.framework.waiting import until


def cold(cluster, **body):
    return cluster.api.post("/sandboxes-cold", json={"timeout": 3600, **body}, timeout=3 * PATIENCE)


def connect(reply):
    assert reply.status_code == 201, reply.text
    return Sandbox.connect(reply.headers["x-agentenv-sandbox-id"], timeout=3600, request_timeout=PATIENCE)


@pytest.mark.core
def test_creates_from_one_image_share_a_pull_and_get_its_config(cluster, registry):
    task = layer(
        file("etc/passwd", "root:x:0:0::/root:/bin/sh\nme:x:1234:1234::/:/bin/sh\n"), file("task", "hi")
    )
    run = {"Env": ["PATH=/opt/x:/bin", "GREETING=a b"], "User": "me", "WorkingDir": "/app"}
    image = registry.push("team/deep/task:1", [layers.busybox(), task], **run)

    with ThreadPoolExecutor(3) as pool:
        sandboxes = list(pool.map(create, [image] * 3))

    assert (
        sh(sandboxes[0], 'echo "$(cat /task) $(id -u) $PWD $PATH $GREETING"')
        == "hi 1234 /app /opt/x:/bin a b"
    )
    assert len(registry.downloads(fast_gzip(task))) == 1
    assert sandboxes[1].get_info().template_id == image
    assert len(Sandbox.list(SandboxQuery(template=image)).next_items()) == 3


def test_an_image_with_no_programs_at_all_runs(cluster, registry):
    sandbox = create(registry.push("scratch:1", [layer(file("hello", "world\n"))]))

    assert sh(sandbox, "read -r word </hello; echo $word") == "world"


def test_an_image_that_cannot_be_had_is_named_and_leaves_no_sandbox(cluster, registry):
    with pytest.raises(
        SandboxException, match=f"cannot pull {registry.address}/absent:1: .*does not have it"
    ):
        create(f"{registry.address}/absent:1")
    with pytest.raises(SandboxException, match="template or snapshot python:3 was not found"):
        create("python:3")

    assert Sandbox.list().next_items() == []


@pytest.fixture(scope="module")
def data(registry):
    entries = [folder("sets"), folder("sets/one", uid=7), file("sets/one/rows", "1 2 3"), symlink("out", "/")]
    return {"image": registry.push("data/sets:1", [layer(*entries)])}


@pytest.mark.core
def test_drives_follow_pause_fork_and_snapshots(cluster, registry, data):
    drives = [
        {"driveID": "sets", "source": data},
        {
            "driveID": "w",
            "source": data,
            "readOnly": False,
            "mountPath": "/lib/a b/w/",
            "subPath": "sets/one",
        },
    ]
    drives[1]["diskSizeMB"] = 64
    sandbox = connect(cold(cluster, image=registry.tiny, diskSizeMB=256, attachedDrives=drives))

    assert cluster.detail(sandbox.sandbox_id)["diskSizeMB"] == 256
    sizes = [int(line.split()[1]) for line in sh(sandbox, "df -m / '/lib/a b/w'").splitlines()[1:]]
    assert 200 < sizes[0] <= 256
    assert 30 < sizes[1] <= 64
    assert sh(sandbox, "cat /mnt/sets/sets/one/rows; stat -c ' %u' '/lib/a b/w'") == "1 2 3 7"
    with pytest.raises(CommandExitException, match="Read-only"):
        sh(sandbox, "touch /mnt/sets/new")

    sh(sandbox, "cd '/lib/a b/w'; echo -n ' 4' >>rows; sleep 9999 <rows >held 2>&1 &")
    store(sandbox)
    sandbox = resume(sandbox)
    (child,) = fork(sandbox, 1)
    sh(child, "echo -n ' child' >>'/lib/a b/w/rows'")
    sh(sandbox, "echo -n ' parent' >>'/lib/a b/w/rows'")

    assert sh(child, "cat '/lib/a b/w/rows'") == "1 2 3 4 child"
    with pytest.raises(CommandExitException, match="Read-only"):
        sh(child, "touch /mnt/sets/new")
    child.kill()
    taken = cluster.api.post(f"/sandboxes/{sandbox.sandbox_id}/snapshots", json={"memory": False})
    rebooted = create(taken.raise_for_status().json()["snapshotID"])
    assert sh(rebooted, "cat '/lib/a b/w/rows' /mnt/sets/sets/one/rows") == "1 2 3 4 parent1 2 3"


def test_the_e2b_routes_attach_drives_to_anything_without_saved_memory(cluster, registry, data):
    def post(path, template, name):
        drives = [{"driveID": name, "source": data, "subPath": "sets/one"}]
        body = {"templateID": template, "timeout": 3600, "attachedDrives": drives}
        return cluster.api.post(path, json=body, timeout=3 * PATIENCE)

    assert sh(connect(post("/sandboxes", registry.tiny, "a")), "cat /mnt/a/rows") == "1 2 3"
    sandbox = connect(post("/v2/sandboxes", "base", "a"))
    assert sh(sandbox, "cat /mnt/a/rows") == "1 2 3"

    disk, memory = (sandbox.create_snapshot(mode=mode).snapshot_id for mode in ("filesystem", "full"))
    assert sh(connect(post("/v2/sandboxes", disk, "b")), "cat /mnt/a/rows /mnt/b/rows") == "1 2 31 2 3"
    for snapshot, name, cause in ((disk, "a", "within another's"), (memory, "b", "attachedDrives")):
        reply = post("/v2/sandboxes", snapshot, name)
        assert (reply.status_code, cause in reply.text) == (400, True), reply.text
        assert Sandbox.delete_snapshot(snapshot)


def test_drives_outlive_their_nodelet_and_a_renamed_folder_and_go_with_their_sandbox(cluster, registry, data):
    drive = {"driveID": "w", "source": data, "readOnly": False}
    sandbox = connect(cold(cluster, image=registry.tiny, attachedDrives=[drive]))
    sh(sandbox, "mv /mnt /moved; echo 1 >/moved/w/count")
    fork(sandbox, 1)[0].kill()

    cluster.host.restart_nodelet(cluster, signal.SIGKILL)
    until(lambda: cluster.api.get(f"/sandboxes/{sandbox.sandbox_id}/logs").is_success, "the node is back")
    sh(sandbox, "echo 2 >>/moved/w/count")
    store(sandbox)

    assert sh(resume(sandbox), "cat /moved/w/count") == "1\n2"
    sandbox.kill()
    until(lambda: not leaks.guests(cluster), "the guest is gone")
    assert cluster.host.sh(f"find {cluster.host.node_folder(cluster)}/cache/layers/tops -type f") == ""


@pytest.mark.parametrize(
    ("drives", "cause"),
    [
        ([{"mountPath": "relative"}], "mount path 'relative'"),
        ([{"mountPath": "/"}], "mount path '/'"),
        ([{"mountPath": "/proc/x"}], "mount path '/proc/x'"),
        ([{"subPath": "../x"}], "sub path '../x'"),
        ([{"subPath": "absent"}], "has no folder absent"),
        ([{"subPath": "out/etc"}], "has no folder out/etc"),
        ([{"diskSizeMB": 1}], "a disk has 64 to"),
        ([{"source": {"image": "Not An Image"}}], "is not an image's name"),
        ([{}, {"driveID": "d0"}], "same driveID"),
        ([{}, {"mountPath": "/mnt/d0/inner"}], "within another's"),
        ([{}] * 9, "the most is 8"),
    ],
)
def test_a_bad_drive_is_refused_with_its_cause(cluster, registry, data, drives, cause):
    drives = [{"driveID": f"d{number}", "source": data, **drive} for number, drive in enumerate(drives)]

    reply = cold(cluster, image=registry.tiny, attachedDrives=drives)

    assert (reply.status_code, cause in reply.json()["message"]) == (400, True), reply.text
    assert Sandbox.list().next_items() == []

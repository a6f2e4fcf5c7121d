"""Names, tags, listing and deleting, and many clients at once."""

import io
import socket
import tarfile
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from e2b import BuildException, SandboxException, Template, TemplateException

from tests.framework import leaks
from tests.framework.builds import STAMP, build, ending, from_base, new_name, until_logged
from tests.framework.sandboxes import create, sh
from tests.framework.waiting import until


def version(text):
    return Template().from_template("base").set_envs({"VERSION": text})


def version_of(name):
    return sh(create(name), "echo $VERSION")


def test_eight_clients_on_one_new_name_cause_one_build(cluster):
    name, template = new_name(), from_base().run_cmd(f"sleep 3; {STAMP} stamp")

    def client(_):
        if not Template.exists(name):
            # Without the cache, only sharing the build gives them one stamp.
            started = Template.build_in_background(template, name, skip_cache=True)
            create(name).kill()
            assert ending(started).status == "ready"
            return sh(create(f"{name}:{started.build_id}"), "cat stamp")
        return sh(create(name), "cat stamp")

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(client, range(8)))) == 1


def test_a_create_that_waited_for_a_failed_build_says_why_and_the_name_is_free(cluster):
    name = new_name()
    Template.build_in_background(from_base().run_cmd("sleep 1; exit 9"), name)
    with pytest.raises(SandboxException, match=r"404.*its build failed: step 2 .*exit status 9"):
        create(name)
    assert not Template.exists(name)
    assert version_of(build(version("1"), name)) == "1"


def test_a_name_serves_its_old_build_until_a_new_one_is_ready_and_delete_stops_that(cluster):
    name = build(version("1"))
    with pytest.raises(BuildException):
        build(version("2").run_cmd("false"), name)
    assert Template.get_info(name).build_status == "error"
    slow = Template.build_in_background(version("3").run_cmd("echo working; sleep 999"), name)
    until_logged(slow, "working")
    sandbox = create(name)
    assert sh(sandbox, "echo $VERSION") == "1"
    statuses = [one.status for one in Template.list_builds(name).next_items()]
    assert statuses == ["building", "error", "ready"]

    assert Template.delete(name)
    assert not Template.delete(name)
    assert not Template.exists(name)
    until(lambda: len(leaks.guests(cluster)) == 1, "only the sandbox runs")
    assert sh(sandbox, "echo $VERSION") == "1"


def test_the_build_that_was_asked_for_last_has_the_tag(cluster):
    name = new_name()
    older = cluster.api.post("/v3/templates", json={"name": name}).json()["buildID"]
    build(version("new"), name)
    steps = [{"type": "ENV", "args": ["VERSION", "old"]}]
    for _ in range(2):
        start = cluster.api.post(
            f"/v2/templates/{name}/builds/{older}", json={"fromTemplate": "base", "steps": steps}
        )
        assert start.status_code == 202
    assert (version_of(f"{name}:{older}"), version_of(name)) == ("old", "new")
    assert (
        cluster.api.post(f"/v2/templates/{name}/builds/{older}", json={"fromTemplate": "base"}).status_code
        == 409
    )


def test_tags_are_assigned_moved_and_removed(cluster):
    name = f"team/{new_name()}"
    one = Template.build(version("1"), f"{name}:v1.0", tags=["stable"])
    two = Template.build(version("2"), name)
    assert (one.tags, two.tags) == (["v1.0", "stable"], ["default"])
    assert [Template.exists(f"{name}{tag}") for tag in ("", ":default", ":stable", ":no")] == [True] * 3 + [
        False
    ]
    assert version_of(f"{name}:stable") == "1"

    assert Template.assign_tags(name, ["stable", f"{name}:new"]).build_id == two.build_id
    assert version_of(f"{name}:stable") == "2"
    Template.remove_tags(name, "v1.0")
    assert {tag.tag: tag.build_id for tag in Template.get_tags(name)} == dict.fromkeys(
        ["default", "new", "stable"], two.build_id
    )
    assert version_of(f"{name}:{one.build_id}") == "1"
    assert [b.build_id for b in Template.list_builds(name, tags=["new"]).next_items()] == [two.build_id]
    info = Template.get_info(name)
    assert (info.build_count, info.default_build.build_id, info.default_build.memory_mb) == (
        2,
        two.build_id,
        512,
    )
    for tag in (":x", f"{name}:", "other:x", ""):
        with pytest.raises(TemplateException, match=r"400.*not a tag"):
            Template.assign_tags(name, [tag])

    assert Template.delete(name)
    with pytest.raises(SandboxException, match="404"):
        create(f"{name}:{one.build_id}")


def test_listing_pages_through_templates_and_leaves_snapshots_out(cluster, sandbox):
    stem = new_name()
    names = [stem, f"{stem}-b", f"{stem}/a", f"{stem}z"]
    for name in names:
        Template.build(Template().from_template("base"), name, tags=list("abcde"))
    sandbox.create_snapshot(f"{stem}snap")
    pages, listed = Template.list(limit=1), []
    while pages.has_next:
        listed += [template.template_id for template in pages.next_items()]
    assert sorted(name for name in listed if name.startswith(stem)) == names
    assert [template["templateID"] for template in cluster.api.get("/templates").json()] == listed
    assert "base" in listed

    assert Template.exists(f"{stem}snap")
    with pytest.raises(BuildException, match=r"409.*a snapshot has that name"):
        build(version("1"), f"{stem}snap:other")
    with pytest.raises(SandboxException, match="a template has that name"):
        sandbox.create_snapshot(f"{stem}:other")


@pytest.mark.parametrize(
    ("blueprint", "status", "error"),
    [
        ({}, 400, "needs an image, a template or a Dockerfile"),
        ({"fromTemplate": "nothing"}, 404, "nothing was not found"),
        ({"fromImage": "x", "fromImageRegistry": {"type": "aws"}}, 400, "get-login-password"),
        ([{"type": "HEALTHCHECK", "args": []}], 400, "step 1 is 'HEALTHCHECK'"),
        ([{"type": "ENV", "args": ["A"]}], 400, "with 1 arguments"),
        ([{"type": "ENV", "args": ["A=", "b"]}], 400, "step 1 is wrong: the variable name"),
        ([{"type": "RUN", "args": ["\0"]}], 400, "holds a NUL"),
        ([{"type": "RUN", "args": ["x" * 200_000]}], 400, "takes more than"),
        ([{"type": "RUN", "args": ["true"]}] * 1001, 400, "the most is 1000"),
        ([{"type": "COPY", "args": ["a", "b", "", "9"], "filesHash": "h"}], 400, "not octal"),
        ([{"type": "COPY", "args": ["../a", "b"], "filesHash": "h"}], 400, "outside the build's context"),
        ([{"type": "COPY", "args": ["a", "b"]}], 400, "not a hash"),
        ([{"type": "COPY", "args": ["a", "b"], "filesHash": "unsent"}], 404, "no files were uploaded"),
    ],
)
def test_a_bad_blueprint_is_refused_at_once(cluster, blueprint, status, error):
    blueprint = blueprint if isinstance(blueprint, dict) else {"fromTemplate": "base", "steps": blueprint}
    build_id = cluster.api.post("/v3/templates", json={"name": "refused"}).json()["buildID"]
    reply = cluster.api.post(f"/v2/templates/refused/builds/{build_id}", json=blueprint)
    assert (reply.status_code, error in reply.text) == (status, True), reply.text


def test_an_upload_needs_its_signature_and_counts_only_if_it_is_whole(cluster):
    name = new_name()
    path = f"/templates/{name}/files/{name}"
    url = httpx.URL(cluster.api.get(path).json()["url"])
    for forged in (url.copy_set_param("expires", 1 << 33), url.copy_with(path=f"{path}x")):
        assert httpx.put(forged, content=b"x").status_code == 401
    with socket.create_connection((url.host, url.port)) as client:
        client.sendall(b"PUT %b HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\nhalf" % url.raw_path)
    until(
        lambda: any("hung up" in line and path in line for line in cluster.log("gateway").splitlines()),
        "the gateway notices",
    )
    assert not cluster.api.get(path).json()["present"]

    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.add(__file__, "file")
    assert httpx.put(url, content=archive.getvalue()[:3000]).status_code == 204
    assert cluster.api.get(path).json()["present"]
    build_id = cluster.api.post("/v3/templates", json={"name": name}).json()["buildID"]
    steps = [{"type": "COPY", "args": ["file", "/file"], "filesHash": name}]
    cluster.api.post(f"/v2/templates/{name}/builds/{build_id}", json={"fromTemplate": "base", "steps": steps})
    with pytest.raises(SandboxException, match=r"step 1 .* not a whole tar archive"):
        create(name)


def test_a_sandbox_may_grow_only_to_the_largest_size_that_its_template_set(cluster):
    base = Template().from_template("base")
    Template.build(base, "capped", memory_mb=256, max_cpu_count=1, max_memory_mb=384)
    Template.assign_tags("capped", ["later"])

    assert create("capped", memory_mb=384).get_info().memory_mb == 384
    for name in ("capped", "capped:later"):
        with pytest.raises(SandboxException, match=r"400.*maxMemoryMB is 384"):
            create(name, memory_mb=512)
        with pytest.raises(SandboxException, match=r"400.*maxCpuCount is 1"):
            create(name, cpu_count=2)
    with pytest.raises(BuildException, match="the most is 32"):
        Template.build(base, "capped", max_cpu_count=33)
    with pytest.raises(BuildException, match="maxMemoryMB is 128"):
        Template.build(base, "capped", max_memory_mb=128)
    assert cluster.api.delete("/templates/capped").is_success

"""Builds that start from an image."""

import pytest
from e2b import BuildException, Template, wait_for_port, wait_for_process, wait_for_url

from tests.framework import layers
from tests.framework.builds import STAMP, build, ending, new_name
from tests.framework.registry import Registry
from tests.framework.sandboxes import create, sh


def test_an_image_with_no_program_takes_files_a_user_and_a_folder(cluster, registry, tmp_path):
    image = registry.push("bare:1", [layers.layer(layers.file("only"))], Env=["OF_IMAGE=a"])
    (tmp_path / "note").write_text("copied")
    dockerfile = f"FROM {image}\nENV OF_BUILD=${{OF_IMAGE}}b\nCOPY --chown=user note /data/"
    sandbox = create(build(Template(file_context_path=tmp_path).from_dockerfile(dockerfile)), timeout=86400)
    assert sh(sandbox, "echo $USER $PWD $OF_BUILD") == "user /home/user ab"
    assert (sandbox.files.read("/data/note"), sandbox.files.get_info("/data/note").owner) == (
        "copied",
        "user",
    )
    # As Harbor gives a task its solution and its tests.
    sandbox.files.write_files(
        [{"path": f"/{folder}/run.sh", "data": "echo ran"} for folder in ("solution", "tests")]
    )
    for user in ("root", "4321"):
        assert sh(sandbox, ". /solution/run.sh; . /tests/run.sh", user=user) == "ran\nran"


def test_steps_are_cached_until_the_images_tag_moves(cluster, registry):
    def stamp(version):
        tars = [layers.busybox(), layers.layer(layers.file("version", version))]
        template = Template().from_image(registry.push("moving:1", tars)).run_cmd(f"{STAMP} /stamp")
        return sh(create(build(template)), "cat /version /stamp").split()

    first = stamp("1")
    assert stamp("1") == first
    assert set(stamp("2")).isdisjoint(first)


def test_a_missing_image_fails_the_build_at_its_base(cluster, registry):
    image, name = f"{registry.address}/nothing:1", new_name()
    reason = ending(Template.build_in_background(Template().from_image(image).run_cmd("true"), name)).reason
    assert (reason.step, reason.message.startswith(f"cannot pull {image}: ")) == ("base", True)
    assert not Template.exists(name)


def test_an_images_disk_is_made_larger_on_request(cluster, registry):
    name = build(Template().from_image(registry.tiny), min_free_disk_mb=10_000)
    assert int(sh(create(name), "df -m / | awk 'END { print $4 }'")) >= 10_000


@pytest.mark.parametrize(
    "ready",
    [wait_for_port(8000), wait_for_url("http://localhost:8000/no?a=b", 404), wait_for_process("httpd")],
)
def test_the_sdks_ready_checks_wait_in_an_image_without_their_programs(cluster, registry, ready):
    template = Template().from_image(registry.tiny).run_cmd("rm -f /bin/ss /bin/curl /bin/pgrep")
    sandbox = create(build(template.set_start_cmd("sleep 1; touch /late; httpd -f -p 8000", ready)))
    assert sandbox.files.exists("/late")


def test_a_private_image_needs_the_builds_login_which_no_log_shows(cluster, registry, tmp_path):
    # The password "open sesame", hashed with bcrypt.
    (tmp_path / "users").write_text("builder:$2b$04$bd/loLha9C0U1nApuqBfHeIHbNur5Ht4OwedIa9z8r7dpDzhf.3pO\n")
    private = Registry(registry.folder, auth={"htpasswd": {"realm": "test", "path": str(tmp_path / "users")}})
    try:
        image = registry.tiny.replace(registry.address, private.address)
        build(Template().from_image(image, "builder", "open sesame"))
        with pytest.raises(BuildException, match="refused the login of builder"):
            build(Template().from_image(image, "builder", "close sesame"))
    finally:
        private.stop()
    assert not [path for path in cluster.home.glob("logs/*") if "sesame" in path.read_text()]

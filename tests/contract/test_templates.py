"""Templates that are built through the SDK."""

import pytest
from e2b import BuildException, Template, wait_for_file

from tests.framework import leaks
from tests.framework.builds import STAMP, build, from_base, new_name
from tests.framework.sandboxes import create, sh
from tests.framework.waiting import until

# It keeps a value in its memory alone, and tells it on request.
ORACLE = "mkfifo /tmp/ask; value=$RANDOM$RANDOM; touch /tmp/up; while :; do echo $value >/tmp/ask; done"


@pytest.mark.core
def test_a_template_has_its_steps_and_starts_with_its_command_running(cluster, tmp_path):
    (tmp_path / "tool").write_text("#!/bin/sh\necho $GREETING from $PWD\n")
    template = (
        from_base(tmp_path)
        .set_envs({"PATH": "/opt/x:$PATH", "GREETING": "hello"})
        .copy("tool", "/opt/x/", mode=0o755)
        .set_workdir("/app")
        .run_cmd("tool | tee made")
        .set_start_cmd(ORACLE, wait_for_file("/tmp/up"))
    )
    log = []
    name = build(template, log=log)
    assert "hello from /app" in log

    one, two = create(name), create(name, envs={"GREETING": "hi"})
    assert sh(one, "cat made") == "hello from /app"
    assert "/opt/x:/usr/local/sbin:" in sh(one, "echo $PATH")
    assert sh(two, "tool") == "hi from /app"
    assert sh(two, "tool", envs={"GREETING": "hey"}) == "hey from /app"
    assert sh(one, "head -1 /tmp/ask") == sh(two, "head -1 /tmp/ask") != ""


def test_a_failing_step_fails_every_time_and_leaves_only_the_steps_before_it(cluster):
    template = from_base().run_cmd(f"{STAMP} stamp").run_cmd("echo sorry >&2; exit 3")
    name, log = new_name(), []
    for _ in range(2):
        log.clear()
        with pytest.raises(BuildException, match=r"(?s)step 3 \(RUN echo sorry.*exit status 3.*\nsorry"):
            build(template, name, log)
    assert [line[:5] for line in log if line.endswith("(cached)")] == ["[1/3]", "[2/3]"]
    assert not Template.exists(name)
    until(lambda: not leaks.guests(cluster), "the build's guest is gone")


def test_a_dockerfile_builds_on_an_image_that_lacks_its_user_and_folders(cluster, registry, tmp_path):
    (tmp_path / "note").write_text("copied")
    dockerfile = f"FROM {registry.tiny}\nENV PATH=/opt/x:$PATH\nWORKDIR /app\nCOPY note .\nRUN id -u >uid"
    sandbox = create(build(Template(file_context_path=tmp_path).from_dockerfile(dockerfile)))
    assert sh(sandbox, "whoami; pwd; cat uid note").split() == ["user", "/app", "0", "copied"]
    assert sh(sandbox, "echo $PATH").startswith("/opt/x:/usr/local/sbin:")

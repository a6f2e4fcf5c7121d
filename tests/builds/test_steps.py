"""What steps do, and what is cached."""

import os

import pytest
from e2b import BuildException, Template, wait_for_port

from tests.framework.builds import STAMP, build, ending, from_base, messages, new_name
from tests.framework.sandboxes import create, resume, sh


def test_a_rebuild_runs_only_the_steps_from_the_first_change(cluster, tmp_path):
    salt = new_name()

    def stamps(**options):
        template = Template(file_context_path=tmp_path).from_template("base").run_cmd(f"{STAMP} a # {salt}")
        name = build(template.copy("input", "input").run_cmd(f"{STAMP} b"), **options)
        return sh(create(name), "cat a input b").split()

    (tmp_path / "input").write_text("one\n")
    first = stamps()
    os.utime(tmp_path / "input", (1, 1))
    assert stamps() == first
    (tmp_path / "input").write_text("two\n")
    changed = stamps()
    assert changed[:2] == [first[0], "two"]
    assert changed[2] != first[2]
    forced = stamps(skip_cache=True)
    assert forced[0] != first[0]
    # What was built on the old first step is not mixed with the new one.
    (tmp_path / "input").write_text("one\n")
    again = stamps()
    assert again[0] == forced[0]
    assert again[2] != first[2]


def test_copies_get_their_place_owner_and_mode(cluster, tmp_path):
    (tmp_path / "src/deep").mkdir(parents=True)
    (tmp_path / "src/deep/ü $(x) 'y'").write_text("odd")
    (tmp_path / "src/link").symlink_to("/etc/hostname")
    (tmp_path / "big").write_bytes(big := os.urandom(5 << 20))
    template = (
        from_base(tmp_path)
        .set_envs({"TO": "/srv", "LD_LIBRARY_PATH": "/usr/lib/x86_64-linux-gnu"})
        .copy("src", "$TO/app", user="root", mode=0o750)
        .copy("big", "~/large", gzip=False)
        .set_workdir("work")
        .copy("src/deep/*", "./", user="1234")
    )
    sandbox = create(build(template))
    listing = sh(sandbox, "sudo find /srv/app . -mindepth 1 -printf '%p %U:%G %m%l\n' | LC_ALL=C sort; pwd")
    assert listing.splitlines() == [
        "./ü $(x) 'y' 1234:1234 644",
        "/srv/app/deep 0:0 750",
        "/srv/app/deep/ü $(x) 'y' 0:0 750",
        "/srv/app/link 0:0 777/etc/hostname",
        "/home/user/work",
    ]
    assert sandbox.files.read("large", format="bytes") == big
    assert sandbox.files.get_info("large").owner == "user"
    assert ".aenv" not in sh(sandbox, "ls -A /")


def test_a_step_leaves_no_process_to_the_next(cluster):
    build(from_base().run_cmd("setsid sleep 999 >/dev/null 2>&1 &").run_cmd("! pgrep sleep"))


@pytest.mark.parametrize(
    ("steps", "error"),
    [
        (lambda t: t.run_cmd("id", user="nobody2"), r"step 2 \(RUN id\) failed: .* no user 'nobody2'"),
        (lambda t: t.set_workdir("/etc/passwd/x"), r"step 2 \(WORKDIR .* does not exist"),
        (lambda t: t.set_envs({"A": "${B:?needed}"}), r"step 2 \(ENV A\) failed: the variable B is not set"),
        (lambda t: t.copy("file", "/etc/passwd/x"), r"step 2 \(COPY .* not a directory"),
        (lambda t: t.copy("file", "/x", user="who"), r"step 2 \(COPY .* no user 'who'"),
        (lambda t: t.run_cmd("tail /dev/zero"), r"step 2 .*out of memory"),
        (lambda t: t.set_start_cmd("echo no port; exit 4", "false"), r"(?s)start command.*status 4.*no port"),
    ],
)
def test_a_failure_names_its_step_and_cause(cluster, tmp_path, steps, error):
    (tmp_path / "file").touch()
    with pytest.raises(BuildException, match=error):
        build(steps(from_base(tmp_path)), memory_mb=128)


def test_a_template_keeps_its_bases_start_command_and_starts_it_at_any_size(cluster):
    start = ("touch /run/site.pid && python -m http.server 81", wait_for_port(81))
    with pytest.raises(BuildException, match="Permission denied"):
        build(from_base().set_workdir("/srv/site").set_start_cmd(*start))
    parent = build(from_base().set_user("root").set_workdir("/srv/site").set_start_cmd(*start), memory_mb=256)
    child = Template().from_template(parent).run_cmd("echo hi >page; ! pgrep python")
    name = build(child.set_user("user").set_workdir("/tmp"))
    for options, memory in (({}, 256), ({"memory_mb": 320}, 320)):
        sandbox = create(name, **options)
        assert sh(sandbox, "curl -s localhost:81/page; whoami") == "hi\nuser"
        assert sandbox.get_info().memory_mb == memory


def test_a_snapshot_is_a_base_and_a_lack_of_room_is_told(cluster, sandbox):
    sh(sandbox, "echo kept >note")
    base = Template().from_template(sandbox.create_snapshot().snapshot_id)
    assert sh(create(build(base, min_free_disk_mb=9000)), "cat note") == "kept"
    with pytest.raises(BuildException, match=r"leave \d+ MiB of the disk free.* 9000"):
        build(base.run_cmd("fallocate -l 16G large"), min_free_disk_mb=9000)


def test_a_flood_of_output_is_cut_and_the_build_goes_on(cluster):
    flood = r"printf '\033[31mred\033[0m\n10%%\r99%%\r\n\377\n'; yes | head -c 200000; exit 1"
    started = Template.build_in_background(from_base().run_cmd(flood), new_name())
    assert "exit status 1" in ending(started).reason.message
    assert messages(started)[3:7] == ["red", "99%", "\ufffd", "y"]
    tail = Template.get_build_status(started, logs_offset=50_003).log_entries
    assert [entry.level for entry in tail] == ["warn", "error"]
    path = f"/templates/{started.template_id}/builds/{started.build_id}/status"
    assert cluster.api.get(path, params={"level": "warn", "logsOffset": 1}).json()["logs"] == [
        tail[1].message
    ]


def test_a_reboot_runs_the_start_command_again_and_goes_on_if_it_fails(cluster):
    start = "[ ! -e broken ] && echo started >>starts && touch /dev/shm/up && sleep 9999"
    sandbox = create(build(from_base().set_start_cmd(start, "test -e /dev/shm/up")))
    for _ in range(2):
        sandbox.pause(keep_memory=False)
        assert sh(resume(sandbox), "cat starts; touch broken").split() == ["started"] * 2
    assert "the start command failed" in cluster.api.get(f"/sandboxes/{sandbox.sandbox_id}/logs").text

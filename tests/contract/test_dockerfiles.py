"""Templates from Dockerfiles: the cache, the command, and what `tests/beside_docker` cannot compare."""

import re

import pytest
from e2b import Template

from tests.cli.terminal import aenv, refusal, run
from tests.framework import layers
from tests.framework.builds import STAMP, build, new_name
from tests.framework.sandboxes import create, fork, resume, sh, store
from tests.framework.waiting import until


@pytest.fixture
def attempt(cluster, registry, tmp_path):
    """Builds in `tmp_path`, with steps that no other test has cached. $TINY is a small image."""
    names, unique = [], new_name()

    def attempt(text, *flags):
        (tmp_path / "Dockerfile").write_text(f"ARG TINY\n{text}".replace("UNIQUE", unique))
        names.append(name := new_name())
        given = [f"--name={name}", f"--build-arg=TINY={registry.tiny}", *flags]
        return name, run("build", tmp_path, *given, seconds=None)

    yield attempt
    for name in names:
        Template.delete(name)


@pytest.fixture
def built(attempt):
    def built(text, *flags):
        name, done = attempt(text, *flags)
        assert done.returncode == 0, done.stderr.decode()
        return name

    return built


def drawn(sandbox, count=1):
    def lines():
        found = sh(sandbox, "cat /tmp/drawn || true").splitlines()
        return found if len(found) >= count else None

    return until(lines, "the command has run")


@pytest.mark.core
def test_a_rebuild_runs_only_the_steps_whose_inputs_changed(built, tmp_path):
    text = f"""FROM $TINY AS make
        COPY source /
        RUN {STAMP} /made; echo UNIQUE >/steady
        FROM $TINY
        COPY --from=make /steady /
        RUN {STAMP} /second
        COPY --from=make /made /
        COPY . /rest
    """

    def stamps(*flags):
        return sh(create(built(text, *flags)), "cat /made /second /rest/other").splitlines()

    (tmp_path / "source").write_text("one")
    (tmp_path / "other").write_text("one")
    made, second, _ = stamps()

    (tmp_path / "source").touch()
    (tmp_path / "other").write_text("two")
    assert stamps() == [made, second, "two"]

    (tmp_path / "source").write_text("two")
    remade, *same = stamps()
    assert (remade != made, same) == (True, [second, "two"])

    assert not {remade, second} & set(stamps("--no-cache"))


def test_an_argument_reruns_the_steps_after_it_and_stays_out_of_the_sandbox(built):
    text = f"FROM $TINY\nRUN {STAMP} /before # UNIQUE\nARG VERSION=1\nRUN echo $VERSION >/after"
    look = "cat /before /after; echo ${VERSION-unset}"

    before, *first = sh(create(built(text)), look).splitlines()

    assert first == ["1", "unset"]
    assert sh(create(built(text, "--build-arg=VERSION=2")), look).splitlines() == [before, "2", "unset"]


@pytest.mark.core
def test_the_command_starts_once_in_each_sandbox_and_again_after_a_reboot(built):
    name = built(
        """FROM $TINY
        ENTRYPOINT ["sh", "-c", "echo $(od -An -tx8 -N8 /dev/urandom) $GIVEN $0 >>/tmp/drawn; false"]
        CMD ["argument"]"""
    )
    one, other = create(name, envs={"GIVEN": "given"}), create(name)

    [line] = drawn(one)
    assert line.split()[1:] == ["given", "argument"]
    assert drawn(other)[0].split()[0] != line.split()[0]

    [child] = fork(one, 1)
    saved = one.create_snapshot().snapshot_id
    store(one)
    assert [drawn(each) for each in (child, create(saved), resume(one))] == [[line]] * 3
    aenv("snapshot", "delete", saved)

    aenv("pause", one.sandbox_id, "--disk-only")
    assert drawn(resume(one), 2)[0] == line


def test_a_rollback_starts_the_command_only_where_no_memory_was_saved(cluster, built):
    name = built("FROM $TINY\nCMD od -An -tx8 -N8 /dev/urandom >>/tmp/drawn")
    sandbox = create(name)
    [first] = drawn(sandbox)
    saved = sandbox.create_snapshot().snapshot_id

    def rolled_back(target):
        route = f"/sandboxes/{sandbox.sandbox_id}/rollback"
        cluster.api.post(route, json={"snapshotID": target}).raise_for_status()
        return drawn(resume(sandbox))

    [second] = rolled_back(name)
    assert second != first
    assert rolled_back(saved) == [first]
    aenv("snapshot", "delete", saved)


def test_a_command_that_is_missing_fails_nothing(built):
    assert sh(create(built('FROM $TINY\nCMD ["no-such-program"]')), "echo runs") == "runs"


def test_with_a_ready_command_it_runs_before_the_capture_and_a_start_command_replaces_it(built):
    text = "FROM $TINY\nCMD od -An -tx8 -N8 /dev/urandom >>/tmp/drawn; sleep 1000"

    name = built(text, "--ready-cmd=test -s /tmp/drawn")
    [shared] = {sh(create(name), "cat /tmp/drawn") for _ in range(2)}
    assert len(shared.split()) == 1

    name = built(text, "--start-cmd=echo ours >>/tmp/drawn", "--ready-cmd=test -s /tmp/drawn")
    assert drawn(create(name)) == ["ours"]


def test_a_secret_reaches_its_step_and_neither_the_log_nor_the_template(attempt, tmp_path):
    (tmp_path / "key").write_text(secret := f"secret-{new_name()}")
    text = """FROM $TINY
        RUN --mount=type=secret,id=key --mount=type=secret,id=key,env=KEY \\
            cat /run/secrets/key | wc -c >/lengths; echo ${#KEY} >>/lengths; sync # UNIQUE
    """

    name, done = attempt(text, f"--secret=id=key,src={tmp_path / 'key'}")

    sandbox = create(name)
    assert sh(sandbox, "cat /lengths").split() == [str(len(secret))] * 2
    assert sh(sandbox, f"grep -rl {secret} /dev/shm /etc /lengths /run 2>/dev/null; true") == ""
    assert secret.encode() not in done.stderr


def test_what_only_recent_releases_of_buildkit_read(built, tmp_path):
    for name in ("src/main.c", "src/notes.md", "src/lib/one.c", "src/lib/deep/two.c"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "pack.tar").write_bytes(layers.layer(layers.file("packed", uid=5)))
    name = built(
        """FROM $TINY AS last
        ARG FILE=a/b.tar.gz NAME=${FILE##*/} TARGETSTAGE
        ENV WORDS="$NAME ${FILE%%.*} ${FILE//a/x} $TARGETSTAGE"
        WORKDIR /out
        COPY --exclude=*.md --exclude=lib/deep --chmod=u=rX,go= src excluded
        COPY --parents --chmod=750 src/./lib/**/*.c pack.tar parents/
        ADD --unpack=false --chmod=600 pack.tar .
        ADD --chown=7 pack.tar ."""
    )

    sandbox = create(name)
    assert sh(sandbox, "echo $WORDS") == "b.tar.gz a/b x/b.txr.gz last"
    assert sh(sandbox, "find . -type f | sort | xargs stat -c '%n %a %u'").splitlines() == [
        "./excluded/lib/one.c 400 0",
        "./excluded/main.c 400 0",
        "./pack.tar 600 0",
        "./packed 644 7",
        "./parents/lib/deep/two.c 750 0",
        "./parents/lib/one.c 750 0",
        "./parents/pack.tar 750 0",
    ]


def test_from_takes_a_template_by_its_name_and_tag_and_the_sdk_builds_on_the_result(built):
    first = built("FROM e2bdev/base\nRUN id -un >/made; pwd >>/made\nWORKDIR /app\nUSER user")

    second = built(f"FROM {first}:default\nCMD echo $(id -un) $PWD >/tmp/drawn")
    third = build(Template().from_template(second).run_cmd("test ! -e /tmp/drawn"))

    sandbox = create(third)
    assert (sh(sandbox, "cat /made"), drawn(sandbox)) == ("root\n/", ["user /app"])
    Template.delete(third)


def test_a_step_that_fills_the_disk_gets_a_larger_one_up_to_a_limit(attempt):
    text = "FROM $TINY\nRUN touch /kept # UNIQUE\nRUN echo once >>/kept; fallocate -l {} /large && rm /large"

    name, done = attempt(text.format("9G"))
    sandbox = create(name)
    assert b"starts again on one of 16384 MiB" in done.stderr
    assert sh(sandbox, "cat /kept; df -m / | awk 'END {print ($4 > 15000)}'") == "once\n1"
    assert attempt(text.format("9G"))[1].stderr.count(b"(cached)") == 2

    _, done = attempt(text.format("100G"), "--free-disk=50000")
    assert re.search(rb"line 4 \(RUN echo once.* --free-disk", done.stderr.splitlines()[-1])


def test_a_base_image_that_is_too_large_gets_a_larger_disk(own_cluster, registry, tmp_path):
    cluster = own_cluster(AENV_IMAGES_DISK_SIZE="64 MiB")
    large = layers.layer(layers.file("large", b"x" * (70 << 20)))
    (tmp_path / "Dockerfile").write_text(f"FROM {registry.push('large:1', [layers.busybox(), large])}")

    assert run("build", tmp_path, "--name=large", seconds=None).returncode == 0

    assert cluster.detail(create("large").sandbox_id)["diskSizeMB"] == 128


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("FROM $TINY\nRUN --security=insecure true", "RUN --security=insecure has no meaning here"),
        ("FROM --platform=linux/s390x $TINY", "--platform is linux/s390x"),
    ],
)
def test_what_has_no_meaning_here_is_refused_by_name_and_line(attempt, text, complaint):
    _, done = attempt(text)

    last = done.stderr.decode().splitlines()[-1]
    assert (done.returncode, complaint in last, f"line {text.count(chr(10)) + 2}" in last) == (1, True, True)


def test_a_missing_stage_or_secret_is_named_before_anything_is_sent(cluster, tmp_path):
    (tmp_path / "Dockerfile").write_text("FROM e2bdev/base AS only")

    assert "no stage other (only)" in refusal("build", tmp_path, "--name=t", "--target=other")
    assert "variable NOT_SET" in refusal("build", tmp_path, "--name=t", "--secret=id=key,env=NOT_SET")

"""Templates from images and Dockerfiles, through the `aenv` command."""

import json

from tests.cli.terminal import aenv, refusal, run
from tests.framework import layers
from tests.framework.registry import image


def built(*arguments):
    """The name that it printed, and the log."""
    done = run(*arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode().removesuffix("\n"), done.stderr.decode()


def test_a_pulled_image_with_no_bash_gives_a_shell_and_takes_copies(cluster, registry, tmp_path):
    assert built("pull", registry.tiny, "--name", "cli-pulled", "--mem", "256", "--detach")[0] == "cli-pulled"
    assert "[base]" in built("template", "watch", "cli-pulled")[1]
    templates = {row["templateID"]: row for row in json.loads(aenv("template", "list"))}
    assert templates["cli-pulled"]["memoryMB"] == 256

    sandbox_id = aenv("start", "cli-pulled", "-d").strip()
    (tmp_path / "note").write_text("hello")
    aenv("upload", sandbox_id, tmp_path / "note", "/")
    assert aenv("connect", sandbox_id, stdin=b"cat /note") == "hello"

    aenv("template", "delete", "cli-pulled")
    assert "cli-pulled" in refusal("template", "watch", "cli-pulled")


def test_a_cold_start_boots_an_image_with_no_template(cluster, registry):
    sandbox_id = aenv("start", "--cold", registry.tiny, "--detach").strip()
    assert aenv("exec", sandbox_id, "id", "-u") == "0\n"


def test_an_archive_from_docker_save_is_pulled_under_its_own_name(cluster, tmp_path):
    _, [config, layer] = image([layers.busybox()], compress=bytes)
    manifest = json.dumps([{"Config": "config.json", "Layers": ["layer.tar"]}]).encode()
    files = {"config.json": config, "layer.tar": layer, "manifest.json": manifest}
    (tmp_path / "My Task.tar").write_bytes(layers.layer(*(layers.file(*each) for each in files.items())))

    assert built("pull", tmp_path / "My Task.tar")[0] == "my-task"
    aenv("template", "rm", "my-task")


def test_a_dockerfile_saved_on_windows_builds_and_a_failed_step_is_named(cluster, tmp_path):
    (tmp_path / "note").write_text("copied")
    lines = [
        "\ufeffFROM e2bdev/base",
        "COPY note /opt/",
        "RUN cp /opt/note \\",
        "  /opt/made && echo step-ran",
    ]
    (tmp_path / "Dockerfile").write_bytes("\r\n".join(lines).encode())

    name, log = built("build", tmp_path, "--name", "cli-built:v1")
    assert (name, "] step-ran\n" in log) == ("cli-built:v1", True)
    assert aenv("exec", aenv("start", name, "-d").strip(), "cat", "/opt/made") == "copied"
    aenv("template", "rm", "cli-built")

    (tmp_path / "bad").write_text("FROM e2bdev/base\nRUN printf '\\033[2J'; exit 3\n")
    failed = run("build", tmp_path / "bad", "--name", "cli-failed")
    assert (failed.returncode, failed.stdout, b"\x1b" in failed.stderr) == (1, b"", False)
    assert failed.stderr.splitlines()[-1].startswith(b"aenv: cannot build cli-failed: ")
    complaint = refusal("build", tmp_path / "note", "--name", "cli-failed")
    assert "line 1: there is no instruction 'COPIED'" in complaint


def test_a_dockerfile_may_be_utf_16_and_one_that_is_not_text_is_named(cluster, tmp_path):
    dockerfile, text = tmp_path / "Dockerfile", "FROM e2bdev/base\r\nRUN echo café\r\n"
    dockerfile.write_bytes(text.encode("utf-16"))
    assert "] café\n" in built("build", tmp_path, "--name", "cli-wide")[1]
    aenv("template", "rm", "cli-wide")

    dockerfile.write_bytes(text.encode("cp1252"))
    assert f"{dockerfile}: line 2: it is not UTF-8" in refusal("build", tmp_path, "--name", "cli-wide")

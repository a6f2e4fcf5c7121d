"""`aenv setup` as a whole. There is no network here, so whatever succeeds needs none."""

import hashlib
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from aenv_cli.setup import criu, host, install, tools
from aenv_cli.setup.cache import locked
from aenv_cli.setup.programs import ProgramFailed, run, silent
from aenv_core.assets import Assets, Firecracker, GuestKernel
from aenv_core.config import Settings
from aenv_core.errors import AenvError, InvalidArgument, NoCapacity, NotFound, Unsupported
from tests.framework.waiting import until

CONTAINER = {"container"}
COMMAND = "import typer; from aenv_cli.setup.commands import setup; typer.run(setup)"


def start_setup(cache):
    return subprocess.Popen(
        [sys.executable, "-c", COMMAND, "--runtime", "container"],
        env={**os.environ, "AENV_CACHE": str(cache)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        # A shell starts its background jobs with this signal ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def processes_naming(path):
    found = []
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            if os.fsencode(path) in file.read_bytes():
                found.append(file.parent.name)
        except OSError:
            continue
    return found


def test_a_second_run_does_and_says_nothing(cache, capfd):
    first = install(Settings(cache=cache), CONTAINER)
    written = (cache / "assets.json").stat()
    assert "The guest-tools drive: done in" in capfd.readouterr().err

    assert install(Settings(cache=cache), CONTAINER) == first == Assets.load(cache)
    assert capfd.readouterr() == ("", "")
    assert (cache / "assets.json").stat().st_ino == written.st_ino


def test_the_digests_are_those_of_the_files(installed):
    for asset in (installed.base, installed.tools):
        with asset.path.open("rb") as file:
            assert asset.digest == f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"


def test_a_changed_envd_gets_a_new_drive_and_the_old_one_stays(cache, monkeypatch):
    source = tools.envd_source()
    monkeypatch.setattr(tools, "envd_source", lambda: source)
    old = install(Settings(cache=cache), CONTAINER)
    source["added.py"] = b"WORD = 1\n"
    new = install(Settings(cache=cache), CONTAINER)

    assert new.tools.digest != old.tools.digest
    assert old.tools.path.exists()
    assert new.base == old.base

    del source["added.py"]
    assert install(Settings(cache=cache), CONTAINER) == old


def test_a_failed_step_leaves_the_earlier_set_up_in_use(cache, monkeypatch):
    before = install(Settings(cache=cache), CONTAINER)
    monkeypatch.setattr(tools, "envd_source", lambda: {"__main__.py": b"def ("})
    with pytest.raises(AenvError, match=r"(?s)cannot compile aenv_envd.*SyntaxError"):
        install(Settings(cache=cache), CONTAINER)
    assert Assets.load(cache) == before
    assert not (cache / "scratch").exists()


def test_a_truncated_file_is_made_again(cache):
    drive = install(Settings(cache=cache), CONTAINER).tools.path
    size = drive.stat().st_size
    os.truncate(drive, 4096)
    assert install(Settings(cache=cache), CONTAINER).tools.path.stat().st_size == size


def test_a_strict_umask_does_not_hide_the_files_from_sandboxes(cache):
    before = os.umask(0o077)
    try:
        drive = install(Settings(cache=cache), CONTAINER).tools.path
    finally:
        assert os.umask(before) == 0o077
    assert (drive.parent.stat().st_mode & 0o777, drive.stat().st_mode & 0o777) == (0o755, 0o444)


def test_setting_up_one_runtime_keeps_the_other_while_its_files_last(cache):
    assets = install(Settings(cache=cache), CONTAINER)
    binary = cache / "binary"
    binary.touch()
    assets.firecracker = Firecracker(binary=binary, jailer=binary)
    assets.save(cache)
    assert install(Settings(cache=cache), CONTAINER) == assets
    binary.unlink()
    assert install(Settings(cache=cache), CONTAINER).firecracker is None


def test_the_drive_has_the_guest_kernels_modules_whichever_runtime_was_set_up_last(cache):
    plain = install(Settings(cache=cache), CONTAINER)
    (modules := cache / "modules/6.12.0").mkdir(parents=True)
    (modules / "modules.dep").write_text("kernel/veth.ko:\n")
    kernel = GuestKernel(kernel=plain.base.path, initrd=plain.base.path, modules=modules)
    plain.model_copy(update={"guest_kernel": kernel}).save(cache)

    drive = install(Settings(cache=cache), CONTAINER).tools.path

    read = ["debugfs", "-R", "cat /lib/modules/6.12.0/modules.dep", drive]
    assert subprocess.run(read, capture_output=True, text=True).stdout == "kernel/veth.ko:\n"


def test_binaries_and_a_kernel_named_in_the_settings_are_not_fetched(cache):
    own = dict.fromkeys(("binary", "jailer", "kernel", "initrd"), "/opt/own")
    assets = install(Settings(cache=cache, firecracker=own), {"firecracker"})
    assert (assets.firecracker, assets.guest_kernel, assets.criu) == (None, None, None)


def test_two_at_once_build_each_piece_once(cache):
    with locked(cache, on_wait=lambda: None):
        runs = [start_setup(cache), start_setup(cache)]
        for process in runs:
            assert "Waiting for another" in process.stdout.readline()
    output = "".join(process.communicate()[0] for process in runs)
    assert [process.returncode for process in runs] == [0, 0], output
    assert output.count("The guest-tools drive: done") == 1
    assert "\x1b" not in output


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=lambda how: how.name)
def test_an_interrupted_download_leaves_no_process_and_the_next_run_clears_up(cache, apt_settings, how):
    pieces = {link: link.readlink() for link in cache.glob("base-*")}
    for link in pieces:
        link.unlink()
    with socket.create_server(("127.0.0.1", 0)) as silent_proxy:
        apt_settings.write_text(f'Acquire::http::Proxy "http://127.0.0.1:{silent_proxy.getsockname()[1]}";')
        with start_setup(cache) as process, silent_proxy.accept()[0]:
            assert processes_naming(cache)
            process.send_signal(how)
            assert "Traceback" not in process.communicate()[0]
            assert process.returncode
            until(lambda: not processes_naming(cache), "set-up's programs have ended")
    with pytest.raises(NotFound):
        Assets.load(cache)

    for link, target in pieces.items():
        link.symlink_to(target)
    install(Settings(cache=cache), CONTAINER)
    assert not (cache / "scratch").exists()


def test_with_no_network_the_error_quotes_apt(cache, apt_settings):
    for link in cache.glob("base-*"):
        link.unlink()
    with pytest.raises(AenvError, match=r"(?s)cannot get packages of Debian trixie.*Failed to fetch"):
        install(Settings(cache=cache), CONTAINER)


def test_a_cache_without_room_is_refused_before_the_base_image_is_begun(cache, tmp_path):
    small = tmp_path / "small"
    small.mkdir()
    run(["mount", "-t", "tmpfs", "-o", "size=128m", "tmpfs", small], "mount")
    try:
        for link in [*cache.glob("interpreter-*"), *cache.glob("criu-*")]:
            run(["cp", "--archive", link.readlink(), small], "copy")
        with pytest.raises(NoCapacity, match=r"needs 2048 MiB free in .*AENV_CACHE"):
            install(Settings(cache=small), CONTAINER)
    finally:
        run(["umount", small], "unmount")


def test_bad_input_is_named(tmp_path):
    with pytest.raises(InvalidArgument, match="'gvisor' is not a runtime"):
        install(Settings(cache=tmp_path), {"gvisor"})
    with pytest.raises(InvalidArgument, match="its path may not hold ':'"):
        install(Settings(cache=tmp_path / "a:b"), CONTAINER)
    (tmp_path / "file").touch()
    with pytest.raises(AenvError, match=r"cannot write to the cache .*Not a directory"):
        install(Settings(cache=tmp_path / "file/cache"), CONTAINER)


def fake_criu(path, version):
    path.write_text(
        f'#!/bin/sh\n[ "$1" != --version ] || exec echo Version: {version}\necho no "$1"; exit 1\n'
    )
    path.chmod(0o755)
    return [str(path)]


def test_a_criu_counts_only_after_a_real_dump_and_restore(installed, tmp_path):
    real = criu.trial(tmp_path, installed.criu)
    real.make(silent)
    assert real.is_whole()

    fake = criu.trial(tmp_path, criu.identify(fake_criu(tmp_path / "fake", "9.0")))
    with pytest.raises(ProgramFailed, match=r"cannot dump and restore a process with CRIU 9\.0: no dump"):
        fake.make(silent)
    assert not fake.is_whole()

    with pytest.raises(Unsupported, match=r"not CRIU 4\.2\.1 or newer"):
        criu.identify(fake_criu(tmp_path / "fake", "4.1.1"))


def test_a_program_that_hangs_is_ended():
    with pytest.raises(ProgramFailed, match=r"cannot wait: no end after 0\.05 s"):
        run(["sleep", "600"], "wait", seconds=0.05)


def test_only_missing_packages_are_named(tmp_path):
    packages = {"dash": "sh", "absent": "no-such-program", "there": tmp_path, "gone": tmp_path / "gone"}
    assert host.missing(packages) == ["absent", "gone"]


def test_the_commands_load_nothing_heavy_until_they_run():
    script = "import sys, aenv_cli.setup.commands; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert not loaded & {"pydantic", "httpx", "numpy", "aenv_cli.setup.cache"}

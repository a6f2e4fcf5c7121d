"""The base image, mounted and used as a sandbox would."""

import re
import subprocess
import zipfile

import pytest

from aenv_core import guest
from overlaybd import Layer, Stack

PATH = "/opt/mine:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin"


@pytest.fixture(scope="module")
def image(installed, tmp_path_factory):
    path = tmp_path_factory.mktemp("base") / "image"
    stack = Stack.of([Layer.open(installed.base.path)])
    assert stack.size == installed.base.disk_size == 8 << 30
    with path.open("wb") as file:
        file.truncate(stack.size)
        for start, end, position, _ in zip(*stack.merged_index().views(), strict=True):
            if position >= 0:
                file.seek(start)
                file.write(stack.read(start, end - start))
    yield path
    path.unlink()


@pytest.fixture(scope="module")
def pristine(image):
    """What e2fsck and dumpe2fs say before the first mount."""
    subprocess.run(["e2fsck", "-fn", image], check=True, capture_output=True)
    return subprocess.run(["dumpe2fs", image], check=True, capture_output=True, text=True).stdout


@pytest.fixture(scope="module")
def root(image, pristine):
    folder = image.with_name("root")
    folder.mkdir()
    subprocess.run(["mount", "-o", "loop,nobarrier", image, folder], check=True)
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def shell(root, user, script):
    """Runs a login shell as the SDK does, on a host whose name is in no file."""
    uid, home = {"root": (0, "/root"), "user": (1000, "/home/user")}[user]
    enter = 'hostname nowhere-listed; mount -t proc proc "$0/proc"; exec "$@"'
    command = ["unshare", "--mount", "--uts", "--pid", "--fork", "sh", "-ec", enter, root]
    command += ["chroot", f"--userspec={uid}:{uid}", root, "env", f"HOME={home}", "bash", "-lc"]
    result = subprocess.run(
        [*command, f"set -e; cd; {script}"], env={"PATH": PATH}, capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.strip()


def test_the_file_system_needs_no_work_after_mounting_and_stores_no_zeros(installed, pristine):
    known_to_linux_6_1 = (
        "has_journal ext_attr resize_inode dir_index filetype extent 64bit flex_bg sparse_super large_file "
        "huge_file dir_nlink extra_isize metadata_csum"
    )
    assert set(re.search("Filesystem features:(.*)", pristine)[1].split()) == set(known_to_linux_6_1.split())
    assert re.search(r"Block size: +4096\n", pristine)
    groups = re.findall(r"^Group \d+:.*", pristine, re.MULTILINE)
    assert len(groups) == 64
    assert all("ITABLE_ZEROED" in group for group in groups)
    assert installed.base.path.stat().st_size < 400 << 20


def test_user_has_a_home_and_sudo(root):
    assert shell(root, "user", "getent passwd user") == "user:x:1000:1000::/home/user:/bin/bash"
    assert shell(root, "user", "touch file; sudo id -u") == "0"


def test_the_promised_programs_work(root):
    script = """
        python -c 'import os, socket, ssl; os.setxattr(".", "user.a", b"1")
socket.gethostbyname(socket.gethostname()); assert ssl.create_default_context().get_ca_certs()'
        python3 -m venv --without-pip env; env/bin/python -m ensurepip --version
        curl --version; ps; ip -V
        git init -q -b main repository; test -x "$(git --exec-path)/git-daemon"; echo all
    """
    assert shell(root, "user", script).endswith("all")


@pytest.mark.parametrize("user", ["user", "root"])
def test_a_plain_pip_install_works(root, user):
    name = f"of_{user}"
    with zipfile.ZipFile(root / f"tmp/{name}-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", "def main(): print('installed')")
        wheel.writestr(f"{name}-1.dist-info/entry_points.txt", f"[console_scripts]\n{name} = {name}:main\n")
        wheel.writestr(f"{name}-1.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        wheel.writestr(f"{name}-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{name}-1.dist-info/RECORD", "")
    assert shell(root, user, f"pip install -q /tmp/{name}-*.whl; {name}") == "installed"


@pytest.mark.parametrize("user", ["user", "root"])
def test_a_login_shell_starts_no_process_and_keeps_the_path(root, user):
    started, path = shell(root, user, "read -r _ _ _ _ last </proc/loadavg; echo $last $PATH").split()
    # Process 1 is the shell itself; 2 and 3 were `hostname` and `mount`.
    assert started == "3"
    assert path.endswith(PATH)


def test_nothing_of_the_host_is_inside(root):
    assert (root / "etc/resolv.conf").read_text() == f"nameserver {guest.ROUTER_ADDRESS}\n"
    assert (root / "etc/hostname").read_text() == "sandbox\n"
    assert not re.search("Proxy|Check-Valid|Check-Date|/scratch/", shell(root, "root", "apt-config dump"))
    assert "signed-by" not in (root / "etc/apt/sources.list").read_text()

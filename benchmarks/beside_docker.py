"""The same work in a sandbox and in a Docker container of the same image, with the same CPU and memory."""

import importlib.metadata
import io
import statistics
import subprocess
import time
import zipfile

from aenv_cli.setup import debian
from aenv_core.config import load_settings
from benchmarks import table
from benchmarks.table import median_of, milliseconds
from tests.deploy.prepare import CHECKOUT
from tests.framework.docker import run
from tests.framework.sandboxes import create, fork, sh

COMPILER = load_settings().cache / "tests" / f"compiler-{debian.STABLE}"
RUN = ("run", "--detach", "--init", "--cpus=1", "--memory=512m")
GIBIBYTE = "head -c 1G /dev/urandom >/var/tmp/data; sync /var/tmp/data"
C_FUNCTION = (
    "int f$n(char *s) { int h = $n; for (size_t i = 0; i < strlen(s); i++) h = h * 31 + s[i]; "
    'return printf(\\"%d\\", h); }'
)
FURNISH = f"""
cd /opt
tar -xf compiler.tar -C / --skip-old-files --keep-directory-symlink; rm compiler.tar
mkdir -p deb/DEBIAN deb/opt/copy c
cp -r /usr/lib/python3.* deb/opt/copy
printf '%s: %s\\n' Package copy Version 1 Architecture all Maintainer - Description - >deb/DEBIAN/control
dpkg-deb -Zgzip --build deb copy.deb; rm -r deb
for file in $(seq 20); do
    printf '#include <%s.h>\\n' stdio string >c/$file.c
    for n in $(seq 30); do echo "{C_FUNCTION}"; done >>c/$file.c
done
"""
WORKLOADS = {
    "`git clone`": "git clone -q /opt/aenv.bundle /root/clone",
    "`pip install`": "pip install -q --no-index /opt/*.whl",
    "`dpkg -i`": "dpkg -i /opt/copy.deb",
    "A compile": "cd /root && gcc -O2 -c /opt/c/*.c",
}
NATIVE_SHELL = """
import os, statistics, time
def once():
    began = time.perf_counter()
    os.waitpid(os.posix_spawn("/bin/bash", ["bash", "-l", "-c", "true"], os.environ), 0)
    return time.perf_counter() - began
print(1000 * statistics.median(once() for _ in range(200)))
"""


def fetch():
    if not (done := COMPILER.with_suffix(".done")).exists():
        subprocess.run(["rm", "-rf", "--one-file-system", COMPILER], check=True)
        debian.extract(debian.STABLE, ["gcc", "libc6-dev"], COMPILER)
        done.touch()


def numpy_wheel():
    """Its name and bytes, zipped again from the installed files."""
    numpy, content = importlib.metadata.distribution("numpy"), io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as wheel:
        for file in numpy.files:
            if file.suffix != ".pyc" and ".." not in file.parts:
                text = b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
                wheel.writestr(str(file), text if file.name == "WHEEL" else file.read_binary())
    return f"numpy-{numpy.version}-py3-none-any.whl", content.getvalue()


def furnish(docker, folder):
    """Returns a snapshot with the files of Docker's new image `work`: `base`, and what the workloads need."""
    sandbox = create()
    run("git", "-c", "safe.directory=*", "-C", CHECKOUT, "bundle", "create", folder / "aenv.bundle", "HEAD")
    run("tar", "-cf", folder / "compiler.tar", "-C", COMPILER, "usr")
    files = [(name, (folder / name).read_bytes()) for name in ("aenv.bundle", "compiler.tar")]
    for name, content in (*files, numpy_wheel()):
        sandbox.files.write(f"/opt/{name}", content, user="root")
    sh(sandbox, f"set -e; {FURNISH}", user="root", timeout=600)
    snapshot = sandbox.create_snapshot(request_timeout=600).snapshot_id
    sh(
        sandbox,
        "tar -cf /tmp/root.tar --one-file-system --exclude=./tmp/root.tar -C / . || true",
        user="root",
    )
    (folder / "root.tar").write_bytes(sandbox.files.read("/tmp/root.tar", format="bytes", user="root"))
    docker("import", folder / "root.tar", "work")
    sandbox.kill()
    return snapshot


def compare(cluster, docker, folder, life):
    """`life` is what `aenv bench` found, alone."""
    snapshot = furnish(docker, folder)

    def start(image="work"):
        return docker(*RUN, image, "sleep", "inf").strip()

    def shell(container, script):
        return docker("exec", container, "bash", "-l", "-c", script)

    def run_and_exec(image="work"):
        began = time.perf_counter()
        shell(container := start(image), "true")
        took = (time.perf_counter() - began) * 1000
        docker("rm", "--force", container)
        return took

    ours, theirs = life["create and command, pool hit"]["p50"], median_of(10, run_and_exec)
    table.faster("Create and first command, from the warm pool", ours, "`docker run` and `exec`", theirs, 10)

    sandbox, container = create(snapshot), start()
    native = float(docker("exec", container, "python3", "-c", NATIVE_SHELL))
    ours = median_of(200, lambda: milliseconds(sandbox.commands.run, "true"), rest=0)
    figures = (f"{ours:.1f} ms", f"`bash -l -c true`: {native:.1f} ms", f"{ours - native:.1f} ms over")
    met = ours <= max(3 * native, native + 5)
    table.row('`commands.run("true")` through the SDK', *figures, "3 times, or 5 ms over", met)

    sh(sandbox, GIBIBYTE, timeout=600)
    shell(container, GIBIBYTE)
    theirs = milliseconds(docker, "commit", container, "heavy") + run_and_exec("heavy")
    ours = milliseconds(lambda: sh(fork(sandbox, 1)[0], "true"))
    table.faster(
        "A running copy after 1 GiB was written, by fork", ours, "`docker commit` and `run`", theirs, 5
    )
    ours = milliseconds(lambda: sh(create(sandbox.create_snapshot(request_timeout=600).snapshot_id), "true"))
    table.faster("The same by a snapshot, which is stored first", ours, "The same", theirs, 5)
    cluster.kill_all()
    docker("rm", "--force", container)

    for name, script in WORKLOADS.items():
        timed = f"began=$(date +%s%N); ({script}) >/dev/null && echo $((($(date +%s%N) - began) / 1000000))"
        pairs = []
        for _ in range(4):
            sandbox, container = create(snapshot), start()
            time.sleep(1)
            pairs.append([int(sh(sandbox, timed, user="root", timeout=600)), int(shell(container, timed))])
            sandbox.kill()
            docker("rm", "--force", container)
        ours, theirs = map(statistics.median, zip(*pairs[1:], strict=True))
        table.at_most(f"{name}, in a new sandbox", ours, "Docker", theirs, 1.3)

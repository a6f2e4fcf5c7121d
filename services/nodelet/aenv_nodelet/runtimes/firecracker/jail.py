"""One Firecracker process under the jailer, and the files that it is given.

The jail's root belongs to the VMM's uid, so the nodelet reads nothing by a path inside it. A file that both
use lives beside the jail, and is hard-linked in. Files from elsewhere are mounted straight into the VMM's
own mount namespace: that adds nothing to the host's mount table, whose length slows every jailer, and
leaves nothing to undo.
"""

import asyncio
import contextlib
import os
import shutil
import stat
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from aenv_core.errors import AenvError
from aenv_nodelet.children.process import Process
from aenv_nodelet.linux import detached_mounts, namespaces
from aenv_nodelet.runtimes.firecracker.api import Api
from aenv_nodelet.runtimes.firecracker.endings import LogTail
from aenv_nodelet.runtimes.firecracker.installed import Installed

FIRST_UID = 0x71000000
# The jail's root is <folder>/<the binary's name>/<JAIL_ID>/root.
JAIL_ID = "vm"
API_SOCKET = "api.sock"
# The kernel sizes the descriptor table by this. A microVM uses about forty.
MAX_DESCRIPTORS = 256
# A host that runs out of memory kills a VMM before any of the node's services.
OOM_SCORE = 1000
READ_ONLY = detached_mounts.READ_ONLY | detached_mounts.NOSUID | detached_mounts.NODEV
WRITABLE = detached_mounts.NOSUID | detached_mounts.NODEV


def uid_of(namespace: Path) -> int:
    """No two live namespaces share an inode number, so no two jails on a host share a uid."""
    return FIRST_UID + (namespace.stat().st_ino & 0xFFFFFF)


class Jail:
    process: Process
    api: Api

    def __init__(self, folder: Path, root: Path, uid: int) -> None:
        self.folder = folder
        self.uid = uid
        self._root = root
        with contextlib.ExitStack() as stack:
            self.console = stack.enter_context(contextlib.closing(LogTail(folder / "console.pipe")))
            self.log = LogTail(folder / "firecracker.pipe")
            stack.pop_all()

    @classmethod
    async def start(
        cls,
        installed: Installed,
        folder: Path,
        uid: int,
        namespace: Path | None,
        wrap: Callable[[list[str]], list[str]],
    ) -> "Jail":
        """Returns once the API answers. `wrap` puts the jailer's command line in its cgroup."""
        root = folder / installed.binary.name / JAIL_ID / "root"
        for unused in list(folder.glob(f"*/{JAIL_ID}/root")):  # of a VMM that this one replaces
            shutil.rmtree(unused, ignore_errors=True)
        root.mkdir(parents=True)
        root.parents[1].chmod(0o700)
        command = [str(installed.jailer), "--id", JAIL_ID, "--exec-file", str(installed.binary)]
        command += ["--uid", str(uid), "--gid", str(uid), "--chroot-base-dir", str(folder)]
        command += ["--resource-limit", f"no-file={MAX_DESCRIPTORS}"]
        command += ["--netns", str(namespace)] if namespace else []
        jail = cls(folder, root, uid)
        try:
            log_path = jail.lend(jail.log.pipe)
            command += ["--", "--api-sock", API_SOCKET, "--log-path", log_path, "--level", "Error"]
            jail.process = Process.spawn(wrap(command), output=jail.console.fd)
            with jail.process.kept_running():
                jail.api = await jail._await_api()
            Path(f"/proc/{jail.process.pid}/oom_score_adj").write_text(str(OOM_SCORE))
        except BaseException:
            await jail.close()
            raise
        return jail

    @classmethod
    async def find(cls, folder: Path, uid: int, pids: set[int]) -> "Jail | None":
        """The jail that an earlier nodelet left in `folder`, if its VMM is one of `pids`."""
        with contextlib.suppress(OSError, StopIteration), contextlib.ExitStack() as stack:
            root = next(folder.glob(f"*/{JAIL_ID}/root"))
            api = stack.enter_context(contextlib.closing(await Api.connect(root / API_SOCKET)))
            if api.pid in pids:
                process, jail = Process(api.pid), cls(folder, root, uid)
                jail.process, jail.api = process, api
                stack.pop_all()
                return jail
        return None

    def lend(self, path: Path) -> str:
        """Lets the VMM read and write a file of `folder`, and returns its name in the jail."""
        os.chown(path, self.uid, self.uid)
        self.take_back(path)
        os.link(path, self._root / path.name)
        return path.name

    def take_back(self, path: Path) -> None:
        (self._root / path.name).unlink(missing_ok=True)

    async def expose(self, read_only: Mapping[str, Path], writable: Mapping[str, Path]) -> None:
        """Shows files or block devices under these names. To be called before any guest has run."""
        if self.process.ended:
            raise AenvError("Firecracker exited before it was given a guest")
        # The thread cannot be used for anything else once it has entered the jail.
        worker = ThreadPoolExecutor(1)
        try:
            await asyncio.get_running_loop().run_in_executor(worker, self._mount, read_only, writable)
        finally:
            worker.shutdown(wait=False)

    async def close(self) -> None:
        if hasattr(self, "process"):
            await self.process.kill()
        if hasattr(self, "api"):
            self.api.close()
        self.console.close()
        self.log.close()

    async def _await_api(self) -> Api:
        delay = 0.001
        while not self.process.ended:
            with contextlib.suppress(FileNotFoundError, ConnectionRefusedError):
                return await Api.connect(self._root / API_SOCKET)
            await asyncio.sleep(delay)
            delay = min(delay * 1.3, 0.1)
        said = " ".join(f"{self.console.text()} {self.log.text()}".split())[-500:]
        raise AenvError(f"cannot start Firecracker under the jailer: {said or self.process.returncode}")

    def _mount(self, read_only: Mapping[str, Path], writable: Mapping[str, Path]) -> None:
        trees: dict[str, int] = {}
        namespace = os.open(f"/proc/{self.process.pid}/ns/mnt", os.O_RDONLY)
        try:
            for name, source in {**read_only, **writable}.items():
                target, status = self._root / name, source.stat()
                if stat.S_ISBLK(status.st_mode):
                    os.mknod(target, stat.S_IFBLK | (0o600 if name in writable else 0o400), status.st_rdev)
                    os.chown(target, self.uid, self.uid)
                else:
                    os.mknod(target)
                    trees[name] = detached_mounts.clone(source, WRITABLE if name in writable else READ_ONLY)
            namespaces.unshare(namespaces.CLONE_FS)
            namespaces.setns(namespace, namespaces.CLONE_NEWNS)
            while trees:
                name, tree = trees.popitem()
                detached_mounts.attach(tree, f"/{name}")
        finally:
            for fd in (namespace, *trees.values()):
                os.close(fd)

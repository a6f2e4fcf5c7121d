"""RUN: the command gets the environment that Docker gives it, and none of envd's additions.

A container cannot mount, so `--mount` moves the target aside and puts the content in its place for the step.
"""

import base64
import contextlib
import hashlib
import itertools
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from types import SimpleNamespace

from aenv_envd.building.dockerfile import PRIVATE, archives, copying, sources
from aenv_envd.building.dockerfile.sources import Tree
from aenv_envd.errors import attempt
from aenv_envd.files import paths
from aenv_envd.system import accounts, image, small_files

_numbers = itertools.count()


def run(action: SimpleNamespace, trees: list[Tree], proxies: dict[str, str], secrets: dict[str, str]) -> int:
    """Returns the command's status, as a shell gives it."""
    user, env = accounts.find(action.user), proxies | vars(action.env)
    origins = iter(trees)
    mounts = [(mount, None if mount.origin is None else next(origins)) for mount in action.mounts]
    with contextlib.ExitStack() as stack:
        stack.enter_context(_lent("/etc/hosts", image.hosts("")))
        stack.enter_context(_lent("/etc/resolv.conf", image.RESOLV_CONF))
        for mount, tree in sorted(mounts, key=lambda pair: pair[0].target):
            target = copying.absolute(mount.target, action.user)
            with attempt(f"mount {target}"):
                if mount.kind == "secret" and mount.id in secrets:
                    env |= _provide_secret(stack, mount, target, base64.b64decode(secrets[mount.id]))
                elif mount.kind != "secret" and not archives.is_the_kernels(target):
                    stack.enter_context(_mounted(mount, tree, stack.enter_context(_vacated(target))))
        argv = action.argv or [stack.enter_context(_script(action.script))]
        workdir = copying.absolute(action.workdir, action.user)
        with attempt(f"run {argv[0]} in {workdir}"):
            paths.make_folders(workdir, user)
            status = subprocess.call(
                argv,
                cwd=workdir,
                env={"HOME": user.home} | env,
                user=user.uid,
                group=user.gid,
                extra_groups=[user.gid] if ":" in action.user else user.groups(),
            )
        # What it left running ends with it, as in a container.
        with contextlib.suppress(ProcessLookupError):
            os.kill(-1, signal.SIGKILL)
    return status if status >= 0 else 128 - status


@contextlib.contextmanager
def _lent(path: str, text: str) -> Iterator[None]:
    """A file for this step alone. The image's own waits in memory, where the command will not come on it."""
    copier = copying.Copier(None, "")
    with tempfile.TemporaryDirectory(prefix=".", dir="/dev") as folder, _with_parents(path):
        if was_there := os.path.lexists(path):
            copier.copy_file(path, "own", folder, into=True)
        _remove(path)
        small_files.replace(path, text)
        yield
        _remove(path)
        if was_there:
            copier.copy_file(f"{folder}/own", "", path, into=False)


@contextlib.contextmanager
def _script(text: str) -> Iterator[str]:
    """On the disk, since /dev may forbid running programs."""
    with _vacated(f"/.aenv-script-{next(_numbers)}") as path:
        with open(path, "w", newline="") as file:
            file.write(text)
        os.chmod(path, 0o755)
        yield path


def _provide_secret(
    stack: contextlib.ExitStack, mount: SimpleNamespace, target: str, value: bytes
) -> dict[str, str]:
    """Returns its variable, if it has one. Only a link reaches the disk, whose blocks the cache keeps."""
    if target:
        descriptor, in_memory = tempfile.mkstemp(prefix=".", dir="/dev/shm")
        with open(descriptor, "wb") as file:
            file.write(value)
        _own(in_memory, mount)
        os.symlink(in_memory, stack.enter_context(_vacated(target)))
    return {mount.variable: os.fsdecode(value)} if mount.variable else {}


@contextlib.contextmanager
def _mounted(mount: SimpleNamespace, tree: Tree | None, target: str) -> Iterator[None]:
    kept = f"{PRIVATE}/cache-{hashlib.sha256(mount.id.encode()).hexdigest()}"
    if mount.kind == "cache" and os.path.lexists(kept):
        os.rename(kept, target)
    elif tree:
        copier, source = copying.Copier(None, ""), tree.resolve(mount.source)
        if sources.is_folder(source):
            copier.copy_folder(source, target, tree.below(source))
            copier.describe(source, target)
        else:
            copier.copy_file(source, "", target, into=False)
    else:
        os.mkdir(target)
        _own(target, mount)
    yield
    if mount.kind == "cache" and os.path.lexists(target):
        os.makedirs(PRIVATE, exist_ok=True)
        _remove(kept)
        os.rename(target, kept)


@contextlib.contextmanager
def _vacated(target: str) -> Iterator[str]:
    """Yields a path with nothing at it, and afterwards leaves it and its parents as they were."""
    target, aside = os.path.realpath(target), f"/.aenv-aside-{next(_numbers)}"
    with _with_parents(target):
        if was_there := os.path.lexists(target):
            os.rename(target, aside)
        yield target
        _remove(target)
        if was_there:
            os.makedirs(os.path.dirname(target), exist_ok=True)
            os.rename(aside, target)


@contextlib.contextmanager
def _with_parents(path: str) -> Iterator[None]:
    """Those that it has to create are removed again, unless the command has put something in them."""
    missing: list[str] = []
    while not os.path.lexists(parent := os.path.dirname(missing[-1] if missing else path)):
        missing.append(parent)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    yield
    for folder in missing:
        with contextlib.suppress(OSError):
            os.rmdir(folder)


def _own(path: str, mount: SimpleNamespace) -> None:
    os.chown(path, mount.uid, mount.gid)
    os.chmod(path, mount.mode)


def _remove(path: str) -> None:
    if sources.is_folder(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.unlink(path)

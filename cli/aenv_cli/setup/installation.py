"""Choosing a host's pieces, building those it lacks side by side, and listing them in assets.json."""

import errno
import os
import shutil
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from aenv_cli.setup import base, cache, criu, host, interpreter, programs, tools
from aenv_cli.setup.progress import Steps
from aenv_core.assets import Assets, BaseImage, Criu, Firecracker, GuestKernel, Tools
from aenv_core.config import Settings
from aenv_core.errors import AenvError, InvalidArgument, NoCapacity, NotFound, Unsupported

RUNTIMES = {"container", "firecracker"}
# Making the base image takes this much at its peak.
WORKING_SPACE = 2 << 30


def install(settings: Settings, runtimes: set[str] | None, *, release: bool = True) -> Assets:
    """Without `release`, the runtime `firecracker` gets its guest kernel alone."""
    if sys.platform != "linux":
        raise Unsupported("cannot set up here: sandboxes run on Linux only")
    if os.geteuid():
        raise Unsupported("cannot set up: it needs root; run it with sudo")
    if unknown := (runtimes or set()) - RUNTIMES:
        raise InvalidArgument(f"{min(unknown)!r} is not a runtime: choose container or firecracker")
    if runtimes is None and settings.node.runtime != "auto":
        runtimes = {settings.node.runtime}
    wanted = {"container"} if runtimes is None else runtimes
    if runtimes is None and host.why_no_kvm() is None:
        wanted = RUNTIMES

    with (
        _file_errors(settings.cache),
        Steps() as steps,
        cache.locked(settings.cache, lambda: steps.say("Waiting for another `aenv setup` to finish")),
    ):
        work = _Installation(settings, steps)
        work.get_packages(host.TO_RUN)
        own_binaries = settings.firecracker.binary and settings.firecracker.jailer
        earlier = _earlier(settings.cache)
        kept = _still_there(earlier) if earlier else {}
        with _workers() as pool:
            jobs: dict[str, Future[Any]] = {"base": pool.submit(work.base)}
            if "container" in wanted:
                jobs["criu"] = pool.submit(work.criu)
            if "firecracker" in wanted and release and not own_binaries:
                jobs["firecracker"] = pool.submit(work.firecracker)
            if "firecracker" in wanted and not settings.firecracker.kernel:
                jobs["guest_kernel"] = pool.submit(work.guest_kernel)
            jobs["tools"] = pool.submit(work.tools, jobs.get("guest_kernel"), kept.get("guest_kernel"))
            wait(jobs.values())

        failed = {name: error for name, job in jobs.items() if (error := job.exception())}
        if runtimes is None and wanted == RUNTIMES:
            _do_without_one_runtime(failed, steps)
        for error in failed.values():
            raise error
        made = {name: job.result() for name, job in jobs.items() if not job.exception()}
        assets = Assets(**kept | made)
        if assets != earlier:
            assets.save(settings.cache)
        return assets


class _Installation:
    def __init__(self, settings: Settings, steps: Steps) -> None:
        self._cache = settings.cache
        self._steps = steps
        self._apt = threading.Lock()

    def base(self) -> BaseImage:
        piece = base.piece(self._cache)
        if not piece.is_whole() and (free := shutil.disk_usage(self._cache).free) < WORKING_SPACE:
            raise NoCapacity(
                f"cannot make the base image: it needs {WORKING_SPACE >> 20} MiB free in {self._cache}, "
                f"which has {free >> 20}; free some, or name another folder in AENV_CACHE"
            )
        return base.of_piece(self._get(piece))

    def tools(self, new_kernel: Future[GuestKernel] | None, kernel: GuestKernel | None) -> Tools:
        """With the modules of the kernel that assets.json will list: the new one, or else the earlier."""
        if new_kernel and not new_kernel.exception():
            kernel = new_kernel.result()
        piece = tools.piece(self._cache, tools.envd_source(), kernel.modules if kernel else None)
        if not piece.is_whole():
            self._get(interpreter.piece(self._cache))
        return tools.of_piece(self._get(piece))

    def criu(self) -> Criu:
        found = criu.of_piece(self._get(criu.piece(self._cache)))
        self._get(criu.trial(self._cache, found))
        return found

    def firecracker(self) -> Firecracker:
        # This and the next bring libraries that a host without KVM need not wait for.
        from aenv_cli.setup import firecracker

        return firecracker.of_piece(self._get(firecracker.piece(self._cache)))

    def guest_kernel(self) -> GuestKernel:
        from aenv_cli.setup import guest_kernel

        return guest_kernel.of_piece(self._get(guest_kernel.piece(self._cache)))

    def get_packages(self, packages: host.Packages) -> None:
        with self._apt:
            if missing := host.missing(packages):
                with self._steps.step(f"Installing {', '.join(missing)} on this host") as report:
                    host.install_packages(missing, report)

    def _get(self, piece: cache.Piece) -> Path:
        if not piece.is_whole():
            self.get_packages(host.TO_BUILD)
            with self._steps.step(piece.title) as report:
                piece.make(report)
        return piece.folder


def _do_without_one_runtime(failed: dict[str, BaseException], steps: Steps) -> None:
    """Nobody asked for a runtime by name, so either is enough."""
    for runtime, names in (("container", {"criu"}), ("firecracker", {"firecracker", "guest_kernel"})):
        if failed and failed.keys() <= names and all(isinstance(e, AenvError) for e in failed.values()):
            for error in failed.values():
                steps.say(f"Going on without the {runtime} runtime: {error}")
            failed.clear()


def _earlier(folder: Path) -> Assets | None:
    with suppress(NotFound):
        return Assets.load(folder)
    return None


def _still_there(assets: Assets) -> dict[str, Any]:
    """Setting up for one runtime does not take the other away."""
    return {
        name: getattr(assets, name) for name, files in assets.files().items() if all(map(Path.exists, files))
    }


@contextmanager
def _workers() -> Iterator[ThreadPoolExecutor]:
    with ThreadPoolExecutor(8) as pool:
        try:
            yield pool
        except BaseException:
            with programs.stopped():
                pool.shutdown()
            raise


@contextmanager
def _file_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.EIO):
            raise
        raise AenvError(f"cannot set up in {folder}: {error.strerror}") from None

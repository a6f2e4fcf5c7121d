"""Watching folders. All watchers share one inotify instance: a user gets few, and closing one blocks."""

import asyncio
import errno
import os
from collections import deque
from collections.abc import Iterator

from aenv_envd import limits
from aenv_envd.errors import EXHAUSTED, Refusal, attempt
from aenv_envd.files import inotify
from aenv_envd.waking import Turns, Wakeup

_TYPES = (
    (inotify.CREATE | inotify.MOVED_TO, "CREATE"),
    (inotify.MODIFY, "WRITE"),
    (inotify.DELETE | inotify.DELETE_SELF, "REMOVE"),
    (inotify.MOVED_FROM | inotify.MOVE_SELF, "RENAME"),
    (inotify.ATTRIB, "CHMOD"),
)
# How `aenv upload` names a file until it is whole.
_DRAFT = ".aenv-draft-"


class Watcher:
    def __init__(self, root: str, *, recursive: bool, with_entries: bool) -> None:
        self.root = root
        self.recursive = recursive
        self.with_entries = with_entries
        # Each is a path relative to the root, and a type.
        self.events: deque[tuple[str, str]] = deque()
        # A watcher that has missed an event is over, and says why once its events have been taken.
        self.failure: Refusal | None = None
        self.wakeup = Wakeup()
        # For each of its watches, the folder's path relative to the root.
        self.folders: dict[int, str] = {}

    def report(self, name: str, kind: str) -> None:
        if os.path.basename(name).startswith(_DRAFT):
            return
        if not self.events or self.events[-1] != (name, kind):
            self.events.append((name, kind))
        self.wakeup.wake()


class Watchers:
    def __init__(self) -> None:
        self._watchers: list[Watcher] = []
        self._users: dict[int, list[Watcher]] = {}
        self._inotify: inotify.Inotify | None = None

    async def add(self, watcher: Watcher) -> None:
        if len(self._watchers) >= limits.WATCHERS:
            raise Refusal(EXHAUSTED, f"{limits.WATCHERS} watchers are open already")
        self._watchers.append(watcher)
        try:
            turns = Turns()
            with attempt(f"watch {watcher.root}"):
                for _ in self._watch_tree(watcher, ""):
                    await turns.give_way()
        except BaseException:
            self.remove(watcher)
            raise

    def remove(self, watcher: Watcher) -> None:
        self._watchers.remove(watcher)
        self._unwatch(watcher, list(watcher.folders))

    def _kernel(self) -> inotify.Inotify:
        if not self._inotify:
            self._inotify = inotify.Inotify()
            asyncio.get_running_loop().add_reader(self._inotify.fd, self.collect)
        return self._inotify

    def _watch_tree(self, watcher: Watcher, top: str) -> Iterator[str]:
        """Watches a folder, and for a recursive watcher those under it, whose entries it yields."""
        pending = [top]
        while pending:
            folder = pending.pop()
            path = os.path.join(watcher.root, folder)
            try:
                watch = self._kernel().add(path)
                if watch not in watcher.folders:
                    self._users.setdefault(watch, []).append(watcher)
                watcher.folders[watch] = folder
                if watcher.recursive:
                    with os.scandir(path) as entries:
                        for entry in entries:
                            yield (name := os.path.join(folder, entry.name))
                            if entry.is_dir(follow_symlinks=False):
                                pending.append(name)
            except OSError as error:
                if error.errno == errno.ENOSPC:
                    raise Refusal(EXHAUSTED, f"cannot watch {path}: no inotify watches are left") from None
                if not folder or error.errno not in (errno.ENOENT, errno.ENOTDIR):
                    raise

    def _unwatch(self, watcher: Watcher, watches: list[int]) -> None:
        for watch in watches:
            del watcher.folders[watch]
            self._users[watch].remove(watcher)
            if not self._users[watch]:
                del self._users[watch]
                self._kernel().remove(watch)

    def _fail(self, watcher: Watcher, failure: Refusal) -> None:
        watcher.failure = failure
        self._unwatch(watcher, list(watcher.folders))
        watcher.wakeup.wake()

    def collect(self) -> None:
        """Hands the kernel's events to their watchers."""
        for watch, mask, name in self._kernel().read():
            if mask & inotify.QUEUE_OVERFLOW:
                for watcher in self._watchers:
                    self._fail(watcher, Refusal(EXHAUSTED, "the watcher missed events: they came too fast"))
            for watcher in list(self._users.get(watch, ())):
                try:
                    with attempt(f"watch {watcher.root}"):
                        self._dispatch(watcher, watch, mask, name)
                except Refusal as refusal:
                    self._fail(watcher, refusal)
        while sum(len(watcher.events) for watcher in self._watchers) > limits.WATCH_EVENTS:
            fullest = max(self._watchers, key=lambda watcher: len(watcher.events))
            fullest.events.clear()
            self._fail(
                fullest, Refusal(EXHAUSTED, f"the watcher missed events: over {limits.WATCH_EVENTS} waited")
            )

    def _dispatch(self, watcher: Watcher, watch: int, mask: int, name: str) -> None:
        folder = watcher.folders[watch]
        if mask & inotify.IGNORED:
            self._unwatch(watcher, [watch])
        # What happens to a subfolder itself is reported by its parent too.
        if folder and not name:
            return
        path = os.path.join(folder, name) or "."
        for bits, kind in _TYPES:
            if mask & bits:
                watcher.report(path, kind)
        if not (watcher.recursive and mask & inotify.IS_FOLDER):
            return
        if mask & inotify.MOVED_FROM:
            self._unwatch(
                watcher, [w for w, below in watcher.folders.items() if f"{below}/".startswith(f"{path}/")]
            )
        elif mask & (inotify.CREATE | inotify.MOVED_TO):
            for found in self._watch_tree(watcher, path):
                # These were made before the new folder's watch could see them.
                if mask & inotify.CREATE and len(watcher.events) <= limits.WATCH_EVENTS:
                    watcher.report(found, "CREATE")

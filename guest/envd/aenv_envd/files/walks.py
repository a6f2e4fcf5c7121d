"""Going through folders. No walk recurses, follows a link below its root, or keeps other requests waiting."""

import contextlib
import os
from collections.abc import AsyncIterator

from aenv_envd import limits
from aenv_envd.errors import INVALID, Refusal
from aenv_envd.waking import Turns


async def walk(root: str, depth: int) -> AsyncIterator[str]:
    """The paths under `root`, depth first and sorted by name."""
    turns, count = Turns(), 0
    # Each is a path, whether it is a folder, and its depth. The next is the last.
    pending = [(root, True, 0)]
    while pending:
        path, is_folder, level = pending.pop()
        if level:
            yield path
        await turns.give_way()
        if not is_folder or level == depth:
            continue
        found = []
        try:
            with os.scandir(path) as entries:
                for entry in entries:
                    if (count := count + 1) > limits.LISTING_ENTRIES:
                        raise Refusal(
                            INVALID, f"{root} has over {limits.LISTING_ENTRIES} entries to that depth"
                        )
                    found.append((entry.path, entry.is_dir(follow_symlinks=False), level + 1))
                    await turns.give_way()
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            if not level:
                raise
        pending += sorted(found, reverse=True)


async def remove(path: str) -> None:
    """Like `rm -rf`. It goes by descriptor, so a folder that is swapped for a link leads it nowhere else."""
    turns = Turns()
    # Each is an open folder, and the names in it that are still to go.
    folders: list[tuple[int | None, list[str]]] = [(None, [path])]
    try:
        while folders:
            parent, names = folders[-1]
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                if not names:
                    folders.pop()
                    if parent is not None:
                        os.close(parent)
                        os.rmdir(folders[-1][1].pop(), dir_fd=folders[-1][0])
                    continue
                name = names.pop()
                try:
                    os.unlink(name, dir_fd=parent)
                except IsADirectoryError:
                    fd = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
                    names.append(name)
                    folders.append((fd, []))
                    folders[-1][1].extend(os.listdir(fd))
            await turns.give_way()
    finally:
        for parent, _ in folders:
            if parent is not None:
                os.close(parent)

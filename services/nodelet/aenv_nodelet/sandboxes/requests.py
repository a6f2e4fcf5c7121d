"""The requests that are open to a sandbox, so that the platform takes the blame when it cuts one off.

A nodelet that is killed can say nothing. So a sandbox has a mark in the node's run folder while any request
is open, and the next nodelet gives the notice.
"""

import contextlib
import os
from pathlib import Path

from aenv_core.v1.sandbox_pb2 import Notice
from aenv_nodelet.sandboxes.strain import Notify


class OpenRequests:
    def __init__(self, notify: Notify, marks: Path, sandbox_id: str) -> None:
        self._notify = notify
        self._mark = f"{marks}/{sandbox_id}"
        self.count = 0

    def begin(self) -> None:
        self.count += 1
        if self.count == 1:
            with contextlib.suppress(OSError):
                # A link takes no descriptor, and no page of a tmpfs.
                os.symlink("open", self._mark)

    def end(self) -> None:
        self.count -= 1
        if not self.count:
            with contextlib.suppress(OSError):
                os.unlink(self._mark)

    def note_cut(self, cause: str) -> None:
        self._notify(Notice.KIND_INTERRUPTED, f"a request to it was cut off, because {cause}")

"""The user for whom `aenv up` went through sudo.

That user's credential programs run as the user, in the user's environment. As root they would miss the
user's keyring and sessions, and would leave root's files in the user's caches.
"""

import os
from dataclasses import dataclass, field

# The services carry each of the user's variables under its name with this in front.
PREFIX = "SUDO_CALLER_"


@dataclass(frozen=True)
class Caller:
    uid: int
    gid: int
    groups: list[int]
    environment: dict[str, str] = field(repr=False)

    @classmethod
    def find(cls) -> "Caller | None":
        carried = {name[len(PREFIX) :]: text for name, text in os.environ.items() if name.startswith(PREFIX)}
        if not carried:
            return None
        uid, gid = int(os.environ["SUDO_UID"]), int(os.environ["SUDO_GID"])
        return cls(uid, gid, os.getgrouplist(os.environ["SUDO_USER"], gid), carried)

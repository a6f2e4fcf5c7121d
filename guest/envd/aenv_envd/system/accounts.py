"""Users and groups, from /etc/passwd and /etc/group. The C library would load NSS modules from the image."""

import os

from aenv_envd import journal
from aenv_envd.errors import UNAUTHENTICATED, Refusal, attempt
from aenv_envd.system import small_files

# The user that E2B's SDKs assume: uid 1000 where that is free, with passwordless sudo.
E2B_USER = "user"
_FIRST_ID = 1000
_NAME_CHARACTERS = frozenset("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-")


class User:
    def __init__(self, name: str, uid: int, gid: int, home: str) -> None:
        self.name = name
        self.uid = uid
        self.gid = gid
        self.home = home

    def groups(self) -> list[int]:
        return sorted({self.gid, *(int(row[2]) for row in _groups() if self.name in row[3].split(","))})


def _is_id(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) <= 10 and int(text) < 2**32 - 1


def _rows(path: str, width: int) -> list[list[str]]:
    lines = small_files.read(path).replace("\0", "").split("\n")
    rows = ([*line.strip().split(":"), *[""] * width][:width] for line in lines if not line.startswith("#"))
    return [row for row in rows if _is_id(row[2])]


def _users() -> list[list[str]]:
    """Rows of name, password, uid, gid, comment and home."""
    return [row for row in _rows("/etc/passwd", 6) if _is_id(row[3])]


def _groups() -> list[list[str]]:
    """Rows of name, password, gid and members."""
    return _rows("/etc/group", 4)


def names() -> tuple[dict[int, str], dict[int, str]]:
    """The names of uids, and of gids. The first of several wins."""
    return {int(row[2]): row[0] for row in _users()[::-1]}, {int(row[2]): row[0] for row in _groups()[::-1]}


def find(specification: str) -> User:
    """Reads `user` or `user:group`, by name or by number, as Docker does. A number needs no account."""
    name, _, group = specification.partition(":")
    column = 2 if _is_id(name) else 0
    if row := next((row for row in _users() if row[column] == name), None):
        user = User(row[0], int(row[2]), int(row[3]), row[5] if row[5].startswith("/") else "/")
    elif name in ("root", "0"):
        user = User("root", 0, 0, "/root")
    elif _is_id(name):
        user = User(name, int(name), 0, "/")
    else:
        raise Refusal(UNAUTHENTICATED, f"the sandbox has no user {name!r}")
    if _is_id(group):
        user.gid = int(group)
    elif row := next((row for row in _groups() if group and row[0] == group), None):
        user.gid = int(row[2])
    elif group == "root":
        user.gid = 0
    elif group:
        raise Refusal(UNAUTHENTICATED, f"the sandbox has no group {group!r}")
    return user


def ensure(specification: str) -> None:
    """Adds the user and the group that `specification` names, where the image lacks them."""
    name, _, group = specification.partition(":")
    with attempt(f"create the user {specification!r}"):
        if _can_add(name) and all(row[0] != name for row in _users()):
            _add_user(name)
        if _can_add(group):
            _ensure_group(group, _FIRST_ID)


def _can_add(name: str) -> bool:
    return 0 < len(name) <= 32 and set(name) <= _NAME_CHARACTERS and name[0].isalpha() and name != "root"


def _free_id(rows: list[list[str]], first: int) -> int:
    taken = {int(row[2]) for row in rows}
    return next(number for number in range(first, first + len(taken) + 1) if number not in taken)


def _ensure_group(name: str, preferred: int) -> int:
    groups = _groups()
    if row := next((row for row in groups if row[0] == name), None):
        return int(row[2])
    gid = _free_id(groups, preferred)
    small_files.append_line("/etc/group", f"{name}:x:{gid}:")
    if os.path.isfile("/etc/gshadow"):
        small_files.append_line("/etc/gshadow", f"{name}:!::")
    return gid


def _add_user(name: str) -> None:
    """Writes /etc/passwd last, so that a failure on the way can be tried again."""
    uid = _free_id(_users(), _FIRST_ID)
    gid = _ensure_group(name, uid)
    home = f"/home/{name}"
    fresh = not os.path.isdir(home)
    os.makedirs(home, exist_ok=True)
    os.chown(home, uid, gid)
    for start_up_file in (".profile", ".bashrc") if fresh else ():
        if text := small_files.read(f"/etc/skel/{start_up_file}"):
            small_files.replace(f"{home}/{start_up_file}", text)
            os.chown(f"{home}/{start_up_file}", uid, gid)
    if os.path.isfile("/etc/shadow") and f"\n{name}:" not in "\n" + small_files.read("/etc/shadow"):
        small_files.append_line("/etc/shadow", f"{name}:*:::::::")
    if name == E2B_USER:
        small_files.replace("/etc/sudoers.d/aenv", f"{name} ALL=(ALL:ALL) NOPASSWD: ALL\n", 0o440)
    shell = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
    small_files.append_line("/etc/passwd", f"{name}:x:{uid}:{gid}::{home}:{shell}")
    journal.log("info", f"created the user {name} with uid {uid}")

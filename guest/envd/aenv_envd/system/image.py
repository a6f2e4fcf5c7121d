"""The few changes that make an image a machine. An image that refuses one still runs, and the log says so."""

import contextlib
import os
import socket
from collections.abc import Iterator

from aenv_envd import guest, journal
from aenv_envd.errors import Refusal, attempt
from aenv_envd.files import paths
from aenv_envd.system import accounts, small_files

# The same in every sandbox, since running programs carry it into their clones.
HOST_NAME = "sandbox"
RESOLV_CONF = f"nameserver {guest.ROUTER_ADDRESS}\n"
# Ends the lines of /etc/hosts that a main process has asked for.
_OF_MAIN = " # aenv\n"
# Those that Docker gives a container.
_HOSTS = {
    "127.0.0.1": ["localhost"],
    "::1": ["localhost", "ip6-localhost", "ip6-loopback"],
    "fe00::": ["ip6-localnet"],
    "ff00::": ["ip6-mcastprefix"],
    "ff02::1": ["ip6-allnodes"],
    "ff02::2": ["ip6-allrouters"],
    "127.0.1.1": [HOST_NAME],
}

# Debian's and Alpine's /etc/profile reset PATH, and then run /etc/profile.d. Putting it back there, first,
# keeps what later start-up files add to it, such as an activated conda environment.
PATH_CARRIER = "AENV_LOGIN_PATH"
_PATH_HOOK = "/etc/profile.d/00-aenv-path.sh"
_PATH_HOOK_TEXT = f"""\
# Gives a sandbox's commands the PATH that /etc/profile has just reset.
if [ -n "${{{PATH_CARRIER}+set}}" ]; then
  export PATH="${PATH_CARRIER}"
  unset {PATH_CARRIER}
fi
"""


@contextlib.contextmanager
def _if_possible(action: str) -> Iterator[None]:
    try:
        with attempt(action):
            yield
    except Refusal as refusal:
        journal.log("warn", refusal.message)


def _write(path: str, text: str) -> None:
    with _if_possible(f"write {path}"):
        if small_files.read(path) != text:
            small_files.replace(path, text)


def prepare_kernel() -> None:
    """Once a boot."""
    with _if_possible("set the host name"):
        socket.sethostname(HOST_NAME)
    # As under Docker, any user may bind a low port and ping. In a container the node has seen to that.
    small_files.tell_kernel("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0")
    small_files.tell_kernel("/proc/sys/net/ipv4/ping_group_range", f"0 {2**31 - 1}")


def prepare_files() -> None:
    """Once a boot."""
    _write("/etc/hostname", f"{HOST_NAME}\n")
    _write("/etc/resolv.conf", RESOLV_CONF)
    with _if_possible("read /etc/hosts"):
        _write("/etc/hosts", hosts(small_files.read("/etc/hosts")))
    with _if_possible("link /etc/mtab"), contextlib.suppress(FileExistsError):
        os.symlink("/proc/mounts", "/etc/mtab")
    login_keeps_path()


def name_host(name: str, lines: list[str]) -> None:
    """For a main process. The lines go first in /etc/hosts, until the next call or boot."""
    socket.sethostname(name := name or HOST_NAME)
    _write("/etc/hostname", f"{name}\n")
    with _if_possible("read /etc/hosts"):
        ours = "".join(f"{line}{_OF_MAIN}" for line in lines)
        _write("/etc/hosts", ours + hosts(small_files.read("/etc/hosts")))


def hosts(old: str) -> str:
    """Adds the names that are missing, and keeps what a build or an earlier boot put there."""
    old = "".join(line for line in old.splitlines(keepends=True) if not line.endswith(_OF_MAIN))
    known = {name for line in old.splitlines() for name in line.partition("#")[0].split()[1:]}
    missing = {address: [name for name in names if name not in known] for address, names in _HOSTS.items()}
    return "".join(f"{address}\t{' '.join(names)}\n" for address, names in missing.items() if names) + old


def login_keeps_path() -> bool:
    """Whether a login shell will take PATH from PATH_CARRIER. Packages may change /etc/profile."""
    with _if_possible("read /etc/profile"):
        if "/etc/profile.d" in small_files.read("/etc/profile"):
            _write(_PATH_HOOK, _PATH_HOOK_TEXT)
            return os.path.isfile(_PATH_HOOK)
    return False


def provide(user_name: str, workdir: str) -> None:
    """Creates the default user and the working directory, where they are missing."""
    with _if_possible(f"provide the user {user_name} and the working directory {workdir}"):
        accounts.ensure(user_name)
        user = accounts.find(user_name)
        if workdir or user.uid == 0:
            paths.make_folders(paths.resolve("", user, workdir), user)

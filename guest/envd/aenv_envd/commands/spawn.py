"""Starting a process.

`subprocess` gives up vfork when asked to change user, and a fork makes envd's heap fault again, in every
clone. posix_spawn never forks, but cannot change user. So envd, which has one thread, takes the command's
identity, directory and limits for the length of the call. It calls glibc directly, because `os.posix_spawn`
leaves the child ignoring the two signals that glibc keeps for itself.
"""

import contextlib
import ctypes
import fcntl
import os
import resource
import struct
import termios

from aenv_envd import guest
from aenv_envd.commands import tree
from aenv_envd.errors import INVALID, Refusal
from aenv_envd.files import paths
from aenv_envd.sandbox import Sandbox
from aenv_envd.system import image, small_files
from aenv_envd.system.accounts import User
from aenv_envd.system.libc import libc
from aenv_envd.web.message import Message

_SETSIGDEF, _SETSIGMASK, _SETSID = 0x04, 0x08, 0x80
_SIGSET_BYTES = 128
# Room for glibc's opaque structures.
_Opaque = ctypes.c_uint64 * 64
_IUTF8 = 0o40000
_PR_SET_DUMPABLE = 4
# Commands are killed for memory before envd. They inherit the first score, which envd holds only while it
# starts one, and are then raised to the second, so that even in that moment others go first.
_INHERITED_OOM_SCORE, _FINAL_OOM_SCORE = "500", "1000"
_OWN_OOM_SCORE = "/proc/self/oom_score_adj"
_DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# The SDKs ask for this whatever the image holds.
_SDK_SHELL = "/bin/bash"
_SDK_SHELL_STAND_INS = ("/usr/bin/bash", "/usr/local/bin/bash", "/bin/sh", f"{guest.TOOLS_MOUNT}/bin/sh")
_SHELLS = ("bash", "sh", "dash", "ash")


class Launch:
    """From what a client asks to run, to the program, arguments, environment and directory that it gets."""

    def __init__(self, sandbox: Sandbox, user: User, config: Message) -> None:
        command, arguments, own_env = config.text("cmd"), config.texts("args"), config.variables("envs")
        if not command:
            raise Refusal(INVALID, "the request names no command")
        self.user = user
        # With nothing of what envd does for E2B's SDKs.
        self.as_docker = config.flag("asDocker")
        # As List shows it.
        self.config: dict[str, object] = {"cmd": command, "args": arguments, "envs": own_env}
        if cwd := config.text("cwd"):
            self.config["cwd"] = cwd

        self.cwd = paths.resolve(cwd, user, sandbox.workdir)
        if not os.path.isdir(self.cwd):
            if cwd or sandbox.workdir:
                raise Refusal(INVALID, f"the working directory {self.cwd} does not exist")
            # Accounts such as `nobody` have no home.
            self.cwd = "/"

        given = sandbox.env | own_env
        names = {} if self.as_docker else {"USER": user.name, "LOGNAME": user.name}
        self.env = {"PATH": _DEFAULT_PATH, "HOME": user.home} | names | given
        for name in set(config.texts("unsetEnvs")) - own_env.keys():
            self.env.pop(name, None)
        if not self.as_docker and _is_login_shell(command, arguments):
            # Debian's ~/.bash_logout clears the console as the outermost shell exits. There is none, so that
            # fails, and under `set -e` its status would replace the command's.
            self.env.setdefault("SHLVL", "1")
            if "PATH" in given.keys() & self.env.keys() and image.login_keeps_path():
                self.env[image.PATH_CARRIER] = given["PATH"]

        if command == _SDK_SHELL and not self.as_docker and not os.path.exists(command):
            command = next(filter(os.path.exists, _SDK_SHELL_STAND_INS), command)
        self.argv = [command, *arguments]
        self.program = command if "/" in command else self._search(command)

    def _search(self, name: str) -> str:
        """Returns an empty path, which cannot be run, if PATH does not have the program."""
        candidates = (
            os.path.join(self.cwd, folder, name) for folder in self.env.get("PATH", _DEFAULT_PATH).split(":")
        )
        return next((path for path in candidates if os.path.isfile(path) and os.access(path, os.X_OK)), "")


def _is_login_shell(command: str, arguments: list[str]) -> bool:
    if os.path.basename(command) not in _SHELLS or "--noprofile" in arguments:
        return False
    for argument in arguments:
        if not argument.startswith("-"):
            break
        if argument == "--login" or (not argument.startswith("--") and "l" in argument):
            return True
    return False


class Child:
    """A started process, and envd's ends of its pipes or terminal."""

    def __init__(self) -> None:
        self.pid = 0
        self.input: int | None = None
        # By the name that events give them: stdout and stderr, or pty.
        self.outputs: dict[str, int] = {}


def resize_terminal(fd: int, size: tuple[int, int]) -> None:
    fcntl.ioctl(fd, termios.TIOCSWINSZ, struct.pack("HHHH", *size, 0, 0))


def _strings(texts: list[str]) -> "ctypes.Array[ctypes.c_char_p]":
    # ctypes keeps a type for each length, so there should be few lengths.
    return (ctypes.c_char_p * (16 << (len(texts) // 16).bit_length()))(*map(os.fsencode, texts))


def _check(error: int) -> None:
    if error:
        raise OSError(error, os.strerror(error))


class Spawner:
    def __init__(self) -> None:
        # Commands get the limit that envd was given. It needs more for itself.
        self._commands_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._own_files = (self._commands_files[1],) * 2
        resource.setrlimit(resource.RLIMIT_NOFILE, self._own_files)
        self._own_oom_score = small_files.read(_OWN_OOM_SCORE)
        # Held open, since a command may delete it.
        self._null = os.open("/dev/null", os.O_RDWR)
        self._attributes = _Opaque()
        libc.posix_spawnattr_init(self._attributes)
        libc.posix_spawnattr_setflags(self._attributes, _SETSIGDEF | _SETSIGMASK | _SETSID)
        libc.posix_spawnattr_setsigdefault(self._attributes, b"\xff" * _SIGSET_BYTES)
        libc.posix_spawnattr_setsigmask(self._attributes, bytes(_SIGSET_BYTES))

    def spawn(self, launch: Launch, *, stdin: bool, terminal: tuple[int, int] | None) -> Child:
        """Starts the leader of a new session. `terminal` is rows and columns."""
        child, user = Child(), launch.user
        actions = _Opaque()
        libc.posix_spawn_file_actions_init(actions)
        with contextlib.ExitStack() as always, contextlib.ExitStack() as on_failure:
            always.callback(libc.posix_spawn_file_actions_destroy, actions)

            def share(ours: int, theirs: int) -> int:
                on_failure.callback(os.close, ours)
                always.callback(os.close, theirs)
                os.set_blocking(ours, False)
                # Only its owner can open it again, as /dev/stdout.
                with contextlib.suppress(OSError):
                    os.fchown(theirs, user.uid, -1)
                return ours

            def assign(fd: int, number: int) -> None:
                _check(libc.posix_spawn_file_actions_adddup2(actions, fd, number))

            if terminal:
                master, slave = os.openpty()
                child.outputs["pty"] = share(master, slave)
                child.input = os.dup(master)
                on_failure.callback(os.close, child.input)
                resize_terminal(master, terminal)
                settings = termios.tcgetattr(slave)
                settings[0] |= _IUTF8
                termios.tcsetattr(slave, termios.TCSANOW, settings)
                # A session's leader gets its controlling terminal by opening one.
                path = os.ttyname(slave).encode()
                _check(libc.posix_spawn_file_actions_addopen(actions, 0, path, os.O_RDWR, 0))
                assign(0, 1)
                assign(0, 2)
            else:
                if stdin:
                    reader, writer = os.pipe()
                    child.input = share(writer, reader)
                    assign(reader, 0)
                else:
                    assign(self._null, 0)
                for number, name in ((1, "stdout"), (2, "stderr")):
                    reader, writer = os.pipe()
                    child.outputs[name] = share(reader, writer)
                    assign(writer, number)
            child.pid = self._start(launch, actions)
            on_failure.pop_all()
        for pid in tree.descendants(child.pid):
            small_files.tell_kernel(f"/proc/{pid}/oom_score_adj", _FINAL_OOM_SCORE)
        return child

    def _start(self, launch: Launch, actions: object) -> int:
        pid = ctypes.c_int()
        program, argv = os.fsencode(launch.program), _strings(launch.argv)
        env = _strings([f"{name}={value}" for name, value in launch.env.items()])
        groups = launch.user.groups()
        try:
            os.chdir(launch.cwd)
            resource.setrlimit(resource.RLIMIT_NOFILE, self._commands_files)
            small_files.tell_kernel(_OWN_OOM_SCORE, _INHERITED_OOM_SCORE)
            _become(launch.user, groups)
            _check(libc.posix_spawn(ctypes.byref(pid), program, actions, self._attributes, argv, env))
        finally:
            os.setresuid(0, 0, 0)
            os.setresgid(0, 0, 0)
            os.setgroups([])
            # A change of user clears this flag, and CRIU cannot capture a process 1 that lacks it.
            libc.prctl(_PR_SET_DUMPABLE, ctypes.c_ulong(1))
            small_files.tell_kernel(_OWN_OOM_SCORE, self._own_oom_score)
            resource.setrlimit(resource.RLIMIT_NOFILE, self._own_files)
            os.chdir("/")
        return pid.value


def _become(user: User, groups: list[int]) -> None:
    """The saved ids stay 0, for the way back. exec overwrites them in the child."""
    try:
        os.setgroups(groups)
        os.setresgid(user.gid, user.gid, 0)
        os.setresuid(user.uid, user.uid, 0)
    except OSError as error:
        raise Refusal(
            INVALID, f"cannot run as {user.uid}:{user.gid} in this sandbox: {error.strerror}"
        ) from None

"""From what a client asks to run, to the program, arguments, environment and directory that it gets."""

import os

from aenv_envd import guest
from aenv_envd.errors import INVALID, Refusal
from aenv_envd.files import paths
from aenv_envd.sandbox import Sandbox
from aenv_envd.system import image
from aenv_envd.system.accounts import User
from aenv_envd.web.message import Message

_DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# The SDKs ask for this whatever the image holds.
_SDK_SHELL = "/bin/bash"
_SDK_SHELL_STAND_INS = ("/usr/bin/bash", "/usr/local/bin/bash", "/bin/sh", f"{guest.TOOLS_MOUNT}/bin/sh")
_SHELLS = ("bash", "sh", "dash", "ash")


class Launch:
    def __init__(self, sandbox: Sandbox, user: User, config: Message) -> None:
        command, arguments, own_env = config.text("cmd"), config.texts("args"), config.variables("envs")
        if not command:
            raise Refusal(INVALID, "the request names no command")
        self.user = user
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
        self.env = {"PATH": _DEFAULT_PATH, "HOME": user.home, "USER": user.name, "LOGNAME": user.name} | given
        if _is_login_shell(command, arguments):
            # Debian's ~/.bash_logout clears the console as the outermost shell exits. There is none, so that
            # fails, and under `set -e` its status would replace the command's.
            self.env.setdefault("SHLVL", "1")
            if "PATH" in given and image.login_keeps_path():
                self.env[image.PATH_CARRIER] = given["PATH"]

        if command == _SDK_SHELL and not os.path.exists(command):
            command = next(filter(os.path.exists, _SDK_SHELL_STAND_INS), command)
        self.argv = [command, *arguments]
        self.program = command if "/" in command else self._search(command)

    def _search(self, name: str) -> str:
        """Returns an empty path, which cannot be run, if PATH does not have the program."""
        candidates = (os.path.join(self.cwd, folder, name) for folder in self.env["PATH"].split(":"))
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

"""The user's AWS login, for services that run as root.

Root never opens `~/.aws` through boto, which writes refreshed sessions there and runs the programs that the
profile names. It gets a config of its own, whose `credential_process` is this module, run as the user.
"""

import configparser
import hashlib
import io
import json
import os
import shlex
import sys
from pathlib import Path

from aenv_core.caller import Caller
from aenv_core.errors import InvalidArgument
from aenv_core.files import write_atomically

# How the keys of a profile begin that say who logs in, and how.
_LOGIN_KEYS = ("aws_", "credential_", "login_", "mfa_", "role_", "source_profile", "sso_", "web_identity_")
_PROFILE_VARIABLES = ("AWS_DEFAULT_PROFILE", "AWS_PROFILE")


def variables(home: Path) -> dict[str, str]:
    """For root's environment. The config that they name holds no secret."""
    given = {name: text for name, text in os.environ.items() if name.startswith("AWS_")}
    config = os.path.expanduser(given.get("AWS_CONFIG_FILE", "~/.aws/config"))
    keys = os.path.expanduser(given.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"))
    if not (os.path.exists(config) or os.path.exists(keys)):
        return given
    profile = next(filter(None, [given.pop(name, "") for name in _PROFILE_VARIABLES]), "default")
    theirs, ours = configparser.RawConfigParser(), configparser.RawConfigParser()
    try:
        theirs.read(config)
    except (configparser.Error, UnicodeError):
        # The parser's message would quote the line, which may hold a key.
        raise InvalidArgument(f"cannot read the AWS settings in {config}: they are malformed") from None
    ours["default"] = {"credential_process": shlex.join([sys.executable, "-BPm", __name__])}
    for section in theirs.sections():
        words = [word.strip("\"'") for word in section.split(maxsplit=1)]
        if words[0] == "services":
            ours[section] = theirs[section]
        elif words == ["profile", profile] or section == profile == "default":
            ours["default"].update(
                item for item in theirs.items(section) if not item[0].startswith(_LOGIN_KEYS)
            )
    ours.write(text := io.StringIO())
    # Named by its content, so that a command under another profile leaves a running cluster's file alone.
    path = home / f"aws-{hashlib.sha256(text.getvalue().encode()).hexdigest()[:12]}.config"
    write_atomically(path, text.getvalue().encode())
    return given | {"AWS_CONFIG_FILE": str(path), "AWS_SHARED_CREDENTIALS_FILE": os.devnull}


def main() -> None:
    if not (caller := Caller.find()):
        sys.exit("this program is for the services that `aenv up` starts through sudo")
    os.setgroups(caller.groups)
    os.setgid(caller.gid)
    os.setuid(caller.uid)
    os.environ.clear()
    os.environ.update(caller.environment)
    import botocore.session
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        if not (found := botocore.session.Session().get_credentials()):
            sys.exit("the user who ran `aenv up` has no AWS login")
        keys = found.get_frozen_credentials()
    except (BotoCoreError, ClientError) as error:
        sys.exit(str(error))
    answer = {"AccessKeyId": keys.access_key, "SecretAccessKey": keys.secret_key, "SessionToken": keys.token}
    # botocore has no public name for it.
    if expiry := getattr(found, "_expiry_time", None):
        answer["Expiration"] = expiry.isoformat()
    print(json.dumps({"Version": 1} | {name: value for name, value in answer.items() if value}))


if __name__ == "__main__":
    main()

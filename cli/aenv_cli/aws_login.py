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
    ours = configparser.RawConfigParser()
    ours["default"] = {"credential_process": shlex.join([sys.executable, "-BPm", __name__])}
    titles = {f"profile {profile}", *({profile} & {"default"})}
    # boto takes settings from the file of keys too, where a profile's title is its bare name.
    for file, wanted in ((config, titles), (keys, {profile})):
        for title, section in _read(file).items():
            if title.startswith("services "):
                ours[title] = section
            elif " ".join(word.strip("\"'") for word in title.split()) in wanted:
                ours["default"].update(
                    item for item in section.items() if not item[0].startswith(_LOGIN_KEYS)
                )
    ours.write(text := io.StringIO())
    # Named by its content, so that a command under another profile leaves a running cluster's file alone.
    path = home / f"aws-{hashlib.sha256(text.getvalue().encode()).hexdigest()[:12]}.config"
    write_atomically(path, text.getvalue().encode())
    return given | {"AWS_CONFIG_FILE": str(path), "AWS_SHARED_CREDENTIALS_FILE": os.devnull}


def _read(file: str) -> configparser.RawConfigParser:
    parser = configparser.RawConfigParser()
    try:
        parser.read(file)
    except (configparser.Error, UnicodeError):
        # The parser's message would quote the line, which may hold a key.
        raise InvalidArgument(f"cannot read the AWS settings in {file}: they are malformed") from None
    return parser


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

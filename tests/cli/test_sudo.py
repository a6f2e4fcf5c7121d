"""A user who is not root runs `aenv up`, through the real sudo."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from aenv_cli import aws_login
from aenv_core.errors import InvalidArgument
from tests.cli.prepare import sudo_files
from tests.framework.cluster import Cluster
from tests.framework.sandboxes import create, sh
from tests.images.front import Front
from tests.rig.layout import CHECKOUT
from tests.store import storages

UID = 61234


def write(path, text, mode=0o600):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)


def mounts_for_a_user(folder):
    """Commands that add sudo and the user, and show the installation even if it is in root's home."""
    for name, text in {
        "passwd": f"{Path('/etc/passwd').read_text()}trainer:x:{UID}:{UID}::{folder}/home:/bin/sh\n",
        "sudoers": "Defaults secure_path=/usr/sbin:/usr/bin:/sbin:/bin, !fqdn, !pam_acct_mgmt, !pam_session\n"
        f"Defaults !syslog, loglinelen=0, logfile={folder}/sudo.log\ntrainer ALL=(ALL) NOPASSWD: ALL\n",
    }.items():
        write(folder / "etc" / name, text, 0o644)
    yield f"mount -t overlay -o lowerdir={sudo_files()}:/usr none /usr"
    yield f"mount -t overlay -o lowerdir={folder}/etc:/etc none /etc"
    needed = sorted({Path(path).resolve() for path in (sys.base_prefix, sys.prefix, CHECKOUT)})
    closed = {up for path in needed for up in path.parents if not up.stat().st_mode & 1}
    yield from (f"mount --mkdir --bind {path} {folder}/kept/{n}" for n, path in enumerate(needed))
    yield from (f"mkdir -p {path} && mount -t tmpfs -o mode=755 none {path}" for path in sorted(closed))
    yield from (f"mount --mkdir --bind {folder}/kept/{n} {path}" for n, path in enumerate(needed))


@pytest.fixture
def user():
    """A folder with the user's `home`, `sudo.log`, and a `python` that runs as the user, in own mounts."""
    assert sudo_files().exists(), "sudo is missing: run `python -m tests.prepare`"
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).chmod(0o755)
        script = " && ".join([*mounts_for_a_user(folder), "echo", "exec cat"])
        command = ["unshare", "--mount", "sh", "-c", script]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
            assert holder.stdout.readline()
            become = f"nsenter -m -t {holder.pid} setpriv --reuid {UID} --regid {UID} --clear-groups"
            variables = f"HOME={folder}/home PATH={folder}/home/bin:/usr/bin:/bin"
            write(
                folder / "python", f'#!/bin/sh\nexec {become} env {variables} {sys.executable} "$@"\n', 0o755
            )
            yield folder


def test_up_keeps_the_users_logins_and_leaves_nothing_of_roots_among_them(
    user, registry, tmp_path, monkeypatch
):
    home = user / "home"
    with contextlib.ExitStack() as stack:
        stack.callback((minio := storages.Minio(tmp_path)).stop)
        stack.callback((front := Front(registry)).close)
        front.want_basic("me", "docker-secret")
        login = '{"Username": "me", "Secret": "$KEYRING"}'
        keys = f'{{"Version": 1, "AccessKeyId": "{storages.USER}", "SecretAccessKey": "$VAULT"}}'
        for name, answer in (("docker-credential-mine", login), ("aws-keys", keys)):
            write(home / "bin" / name, f"#!/bin/sh\ntouch ~/{name}.cache\ncat <<END\n{answer}\nEND\n", 0o700)
        write(home / ".docker/config.json", json.dumps({"credHelpers": {front.address: "mine"}}))
        write(
            home / ".aws/config", f"[profile rl]\ncredential_process = aws-keys\nendpoint_url = {minio.url}\n"
        )
        minio.wait()
        bucket = storages.Bucket(minio)
        store = {name: bucket.settings[name] for name in ("backend", "bucket", "region", "prefix")}
        secrets = {"KEYRING": "docker-secret", "VAULT": storages.PASSWORD, "AENV_API_KEY": "the-api-secret"}
        cluster = Cluster(
            python=user / "python",
            AWS_PROFILE="rl",
            AWS_EC2_METADATA_DISABLED="true",
            AENV_NODE_WARM_POOL_SIZE="0",
            **secrets,
            **{f"AENV_STORE_{name.upper()}": value for name, value in store.items()},
        )
        stack.callback(cluster.destroy)
        for path in (cluster.home, home, *home.rglob("*")):
            os.chown(path, UID, UID)

        cluster.up()
        for name, value in cluster.environment.items():
            monkeypatch.setenv(name, value)

        assert sh(create(registry.tiny.replace(registry.address, front.address)), "echo pulled") == "pulled"
        assert bucket.keys()
    assert len(list(home.glob("*.cache"))) == 2
    assert {path.stat().st_uid for path in home.rglob("*")} == {UID}
    log = (user / "sudo.log").read_text()
    assert " up --detach" in log
    assert not [secret for secret in secrets.values() if secret in log]


def test_roots_aws_config_has_the_profiles_settings_and_none_of_its_login(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path), "AWS_ACCESS_KEY_ID": "id"})
    assert aws_login.variables(tmp_path) == {"AWS_ACCESS_KEY_ID": "id"}

    services = "[services own]\ns3 =\n  endpoint_url = http://s3.test\n"
    profile = "[default]\nservices = own\naws_secret_access_key = hunter2\nsso_session = work\n"
    write(tmp_path / ".aws/config", f"{profile}{services}[profile other]\nca_bundle = /other\n")
    write(tmp_path / ".aws/credentials", "[default]\naws_session_token = hunter2\nca_bundle = /own\n")
    text = Path(aws_login.variables(tmp_path)["AWS_CONFIG_FILE"]).read_text()
    assert "ca_bundle = /own\n\n[services own]\ns3 = \n\tendpoint_url = http://s3.test\n" in text
    assert not [word for word in ("hunter2", "sso_session", "/other") if word in text]

    write(tmp_path / ".aws/config", "hunter2")
    with pytest.raises(InvalidArgument, match=r"config: they are malformed$"):
        aws_login.variables(tmp_path)


def test_a_session_reaches_the_store_with_its_expiry(tmp_path):
    session = {"Version": 1, "AccessKeyId": "id", "SecretAccessKey": "key", "SessionToken": "token"}
    session["Expiration"] = "2999-01-01T00:00:00+00:00"
    write(tmp_path / "session", json.dumps(session))
    write(tmp_path / ".aws/config", f"[default]\ncredential_process = /bin/cat {tmp_path}/session\n")
    variables = {"SUDO_UID": "0", "SUDO_GID": "0", "SUDO_USER": "root", "SUDO_CALLER_HOME": str(tmp_path)}
    variables["SUDO_CALLER_AWS_EC2_METADATA_DISABLED"] = "true"

    answer = subprocess.check_output([sys.executable, "-m", aws_login.__name__], env=variables)

    assert json.loads(answer) == session

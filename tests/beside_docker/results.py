"""What a build made, read from Docker and from aenv into one form."""

import hashlib
import io
import json
import os
import re
import shlex
import tarfile
from dataclasses import dataclass

import httpx

from aenv_core.guest import TOOLS_MOUNT
from tests.framework.layers import MTIME
from tests.framework.sandboxes import PATIENCE, create

# A sandbox has these whatever its template holds.
_THE_SANDBOXS = re.compile(r"(dev|proc|sys|lost\+found)(/.*)?|etc/(hosts|hostname|mtab|resolv\.conf)")
_ATTRIBUTE = "SCHILY.xattr."
_PACK = f"""
import os, tarfile
def with_attributes(member):
    for name in os.listxattr(path := "/" + member.name, follow_symlinks=False):
        value = os.getxattr(path, name, follow_symlinks=False)
        member.pax_headers["{_ATTRIBUTE}" + name] = os.fsdecode(value)
    return member
with tarfile.open("/dev/shm/root.tar", "w") as tar:
    for name in sorted(set(os.listdir("/")) - {{"dev", "proc", "sys"}}):
        tar.add("/" + name, filter=with_attributes)
"""


@dataclass
class Result:
    files: dict
    config: dict


def of_image(docker, name, tar):
    [image] = json.loads(docker("inspect", name))
    given = {key: value for key, value in image["Config"].items() if value}
    check = given.get("Healthcheck")
    config = {
        "env": dict(entry.split("=", 1) for entry in given["Env"]),
        "user": given.get("User", "root"),
        "workdir": os.path.normpath(given.get("WorkingDir", "/")),
        "entrypoint": given.get("Entrypoint", []),
        "cmd": given.get("Cmd", []),
        "shell": given.get("Shell", []),
        "onBuild": given.get("OnBuild", []),
        "labels": given.get("Labels", {}),
        "exposedPorts": sorted(given.get("ExposedPorts", [])),
        "volumes": sorted(given.get("Volumes", [])),
        "stopSignal": given.get("StopSignal", ""),
        "author": image.get("Author", ""),
    }
    if check:
        times = ("Interval", "Timeout", "StartPeriod", "StartInterval")
        config["healthcheck"] = {"test": check["Test"], "retries": check.get("Retries", 0)} | {
            f"{name[0].lower()}{name[1:]}Ns": check.get(name, 0) for name in times
        }
    return Result(_files(tar.read_bytes()), config)


def of_template(name):
    sandbox = create(name)
    sandbox.commands.run(
        f"{TOOLS_MOUNT}/bin/envd -ISB -c {shlex.quote(_PACK)}", user="root", timeout=PATIENCE
    )
    files = _files(sandbox.files.read("/dev/shm/root.tar", format="bytes", user="root"))
    sandbox.kill()
    url, key = os.environ["E2B_API_URL"], os.environ["E2B_API_KEY"]
    config = httpx.get(f"{url}/templates/{name}/config", headers={"X-API-Key": key}, timeout=PATIENCE)
    return Result(files, config.raise_for_status().json())


def _files(data):
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        members = {member.name: member for member in tar if not _THE_SANDBOXS.fullmatch(member.name)}
        names = {}
        for name, member in sorted(members.items()):
            names.setdefault(member.linkname if member.islnk() else name, []).append(name)
        return {
            name: _describe(tar, members[first]) | ({"names": group} if len(group) > 1 else {})
            for first, group in names.items()
            for name in group
        }


def _describe(tar, member):
    facts = {"type": member.type, "owner": f"{member.uid}:{member.gid}", "mode": oct(member.mode & 0o7777)}
    facts |= {key: value for key, value in member.pax_headers.items() if key.startswith(_ATTRIBUTE)}
    if member.issym():
        facts["target"] = member.linkname
    elif member.isreg():
        content = tar.extractfile(member).read()
        facts["content"] = content if len(content) < 4096 else hashlib.sha256(content).hexdigest()
        facts["time"] = int(member.mtime) if member.mtime <= MTIME else "the build's"
    return facts

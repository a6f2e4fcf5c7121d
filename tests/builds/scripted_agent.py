"""An agent whose instruction names one of the scripts here. It is imported by Harbor's own interpreter.

SCRIPT_FOLDER gets the file `attempts`, with a line for each, and has `struck` once the node has been struck.
"""

import asyncio
import contextlib
import os
import stat
from pathlib import Path

from harbor.agents.base import BaseAgent
from harbor.agents.capabilities import AgentCapabilities

from aenv.trial import Command

FOLDER = Path(os.environ["SCRIPT_FOLDER"])
SOLVE = "touch /logs/artifacts/solved"
# The test strikes once it sees this in every victim.
HANG = "sleep 4242"


class ScriptedAgent(BaseAgent):
    capabilities = AgentCapabilities(windows=True)

    @staticmethod
    def name():
        return "scripted"

    def version(self):
        return "1"

    async def setup(self, environment):
        pass

    async def run(self, instruction, environment, context):
        script = instruction.strip()
        with open(FOLDER / "attempts", "a") as file:
            print(environment.environment_name, file=file)
        is_second_try = script.startswith("struck") and (FOLDER / "struck").exists()
        await (solve if is_second_try else globals()[script])(environment)


async def sh(environment, command, **options):
    done = await environment.exec(command, **options)
    assert done.return_code == 0, done
    return (done.stdout or "").removesuffix("\n")


async def solve(environment):
    await sh(environment, SOLVE)


async def commands(environment):
    assert await sh(environment, "id -un; pwd; echo $0; shopt -q login_shell || echo plain") == (
        "user\n/srv/app\nbash\nplain"
    )
    variables = dict(line.split("=", 1) for line in (await sh(environment, "env")).splitlines())
    assert variables.keys() == {"HOME", "HOSTNAME", "PATH", "PWD", "SHLVL", "_", "OF_IMAGE", "OF_TASK"}
    options = {"user": 0, "cwd": "/etc", "env": {"USER": "me", "OF_TASK": "over"}}
    assert (
        await sh(environment, "echo $(id -u) $PWD $USER $OF_TASK $HOME", **options) == "0 /etc me over /root"
    )

    done = await environment.exec("printf 'caf\\xc3\\xa9 \\xff' >&2; exit 7")
    assert (done.stdout, done.stderr, done.return_code) == ("café \ufffd", None, 7)
    assert (await environment.exec("cat")).stdout is None
    assert (await environment.exec("kill -TERM $$")).return_code == 143
    for options in ({"user": "stranger"}, {"cwd": "/nowhere"}):
        done = await environment.exec("true", **options)
        assert done.return_code == 126
        assert next(iter(options.values())) in done.stdout

    lines = []

    async def hear(line, stream):
        lines.append(line)

    with environment.scoped_output_callback(hear):
        await sh(environment, "printf 'a\\nb\\n'; printf c; printf 'd\\ne'")
    assert lines == ["a\n", "b\n", "cd\n", "e"]

    waits = "until [ -e /tmp/go ]; do sleep 0.05; done; touch /tmp/{}".format
    await sh(environment, f"({waits('child')}) >/dev/null 2>&1 &")
    try:
        await environment.exec(waits("late"), timeout_sec=1)
    except RuntimeError as error:
        assert str(error) == "Command timed out after 1 seconds"  # noqa: PT017 - Harbor has no pytest
        await sh(environment, "touch /tmp/go; until [ -e /tmp/child -a -e /tmp/late ]; do sleep 0.05; done")
        await solve(environment)


async def files(environment):
    (source := FOLDER / "up").mkdir(0o750)
    (source / "empty").mkdir(0o700)
    (source / (long := "n" * 150)).write_bytes(content := os.urandom(3 << 20))
    (program := source / "it's a program").write_text("#!/bin/sh\n")
    (source / "near").symlink_to(program.name)
    (source / "far").symlink_to("/etc/passwd")
    os.chown(program, 1234, 56)
    os.utime(program, (10**9, 10**9))
    program.chmod(0o775)

    await environment.upload_dir(source, "/new/folder")
    await environment.upload_dir(source, "/tmp")
    await environment.upload_file(program, "/new")
    await environment.upload_file(program, "/other/name")
    listing = "stat -c %a . /tmp empty; readlink near far; stat -c '%a %u:%g %Y' it* ../it* /other/name"
    assert (await sh(environment, listing, user="root", cwd="/new/folder")).splitlines() == [
        *("750", "1777", "700", program.name, "/etc/passwd"),
        *["775 1234:56 1000000000"] * 3,
    ]

    await environment.download_dir("/new/folder", down := FOLDER / "down")
    # A link that leads out of the folder would have Harbor read or write the host's files.
    assert {path.name for path in down.iterdir()} == {"empty", long, program.name, "near"}
    assert (down / long).read_bytes() == content
    await environment.download_file("/other/name", copy := down / "a" / "copy")
    assert (copy.read_text(), stat.S_IMODE(copy.stat().st_mode)) == ("#!/bin/sh\n", 0o775)

    failures = await asyncio.gather(
        environment.download_file("/absent", copy),
        environment.download_dir("/absent", down),
        environment.upload_file(source / long, "/proc/absent/file"),
        return_exceptions=True,
    )
    assert all("absent" in str(failure) for failure in failures), failures
    assert copy.exists()
    await solve(environment)


async def prebuilt(environment):
    assert await sh(environment, "pwd; cat loose.txt") == "/work\nloose"
    await solve(environment)


async def network(environment):
    reach = "for it in {}; do curl -so /dev/null http://$it && echo $it; done; true".format
    hosts = "example.test api.example.test other.test 192.0.2.20"
    assert await sh(environment, reach(hosts)) == "api.example.test\n192.0.2.20"
    await solve(environment)


async def storage(environment):
    assert int(await sh(environment, "df -m --output=size / | tail -n 1")) > 11000
    await solve(environment)


async def default_size(environment):
    await sh(environment, "dd if=/dev/zero of=/dev/null bs=600M count=1")
    await solve(environment)


async def vandal(environment):
    assert (await environment.exec("tail /dev/zero")).return_code == 137
    await environment.exec("kill -KILL -1", user="root")
    await environment.exec("fallocate -l $(df -B1 --output=avail / | tail -n 1) /big", user="root")
    assert "No space left" in (await environment.exec("cat /dev/zero >/rest", user="root")).stdout


async def crash(environment):
    await environment.exec(os.environ["SCRIPT_CRASH"], user="root")
    await environment.exec("sleep infinity")


async def struck(environment):
    await environment.exec(HANG)


async def struck_and_silent(environment):
    with contextlib.suppress(Exception):
        await struck(environment)


async def struck_and_late(environment):
    """No call of the agent fails, and Harbor has recorded a timeout before the fault is known."""
    async with environment._sandbox.start(Command(HANG.split())):
        while not (FOLDER / "recovered").exists():
            await asyncio.sleep(0.1)
    raise TimeoutError


async def struck_in_the_verifier(environment):
    await sh(environment, "touch /logs/artifacts/hang")


async def services(environment):
    assert (
        await sh(environment, "curl -s web:8000; echo $OF_TASK $OF_FILE $PWD $0")
        == "served\ngiven given /tmp bash"
    )
    assert (await environment.exec("curl -s http://203.0.113.10")).return_code
    done = await environment.service_exec("echo $WORD $0 >&2; curl -s http://203.0.113.10", service="web")
    assert (done.stdout, bool(done.return_code)) == ("served sh\n", True), done
    await environment.service_download_dir("/tmp", FOLDER / "web", service="web")
    await environment.upload_file(FOLDER / "web/index.html", "/logs/artifacts/solved")


async def struck_beside(environment):
    """Leaves a trial that would score."""
    await solve(environment)
    (FOLDER / "waiting").touch()
    while not (FOLDER / "struck").exists():
        await asyncio.sleep(0.1)

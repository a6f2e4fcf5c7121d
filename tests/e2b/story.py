"""One user's program, for the Python SDK from 2.7 on. It prints the SDK's version if all went well."""

from importlib.metadata import version

import pytest
from e2b import CommandExitException, Sandbox, SandboxQuery, TimeoutException

sandbox = Sandbox.create(timeout=3600, metadata={"a b": "c&d"}, envs={"WORD": "héllo"}, request_timeout=600)
assert sandbox.commands.run("echo $WORD $USER").stdout == "héllo user\n"
with pytest.raises(CommandExitException) as failed:
    sandbox.commands.run("echo no >&2; exit 3")
assert (failed.value.exit_code, failed.value.stderr) == (3, "no\n")

sandbox.files.write("/dev/shm/new/state", "in memory")
assert [entry.name for entry in sandbox.files.list("/dev/shm/new")] == ["state"]
[info] = Sandbox.list(SandboxQuery(metadata={"a b": "c&d"})).next_items()
assert info.sandbox_id == sandbox.get_info().sandbox_id

sandbox.beta_pause()
assert not sandbox.is_running()
sandbox = Sandbox.connect(sandbox.sandbox_id, timeout=3600)
assert sandbox.files.read("/dev/shm/new/state") == "in memory"

command = sandbox.commands.run("sleep 999", background=True)
assert sandbox.kill()
with pytest.raises(TimeoutException, match="sandbox was killed or reached its end of life"):
    command.wait()
assert not sandbox.is_running()
print(version("e2b"))

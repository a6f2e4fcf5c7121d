"""Performing a Dockerfile's actions in guests, behind the cache.

A result is kept under two keys. Both cover the action and the disk that it began with. The first names the
whole of each origin that the action reads, and costs nothing to work out. The second names only the files
that it reads, and takes a guest: so a change to other files runs nothing again.
"""

import base64
import contextlib
import dataclasses
import hashlib
import json
import re
from collections.abc import Mapping, Sequence

from aenv_core import blobs
from aenv_core.dockerfile import actions
from aenv_core.dockerfile.actions import Action, Run
from aenv_core.errors import AenvError, InvalidArgument
from aenv_core.guest import SOURCES_MOUNT
from aenv_core.v1.sandbox_pb2 import EgressPolicy, Resources
from aenv_core.v1.store_pb2 import Blob, LayerStack, Manifest
from aenv_nodelet.builds.deps import BuildDeps
from aenv_nodelet.builds.log import BuildLog
from aenv_nodelet.envd import commands
from aenv_nodelet.envd.commands import TOOLS_PYTHON, Command
from aenv_nodelet.envd.control import Identity
from aenv_nodelet.envd.transcript import Transcript
from aenv_nodelet.guests import capturing
from aenv_nodelet.guests.guest import Guest
from aenv_nodelet.layers.repository import FORMAT_VERSION

# Raised when an action comes to mean something else, so that no older result is used.
ACTION_VERSION = 1
MAX_ORIGINS = 8
# Linux takes 2 MiB of arguments, and 128 KiB in each.
MAX_ORDER_BYTES = 1536 << 10
_ARGUMENT_CHARACTERS = 30_000

# A stage's or an image's disk, or the archive of the context.
Origin = LayerStack | Blob


class Executor:
    def __init__(
        self,
        deps: BuildDeps,
        size: Resources,
        log: BuildLog,
        proxies: Mapping[str, str],
        secrets: Mapping[str, bytes],
    ) -> None:
        self._deps, self._size, self._log = deps, size, log
        self._proxies, self._secrets = dict(proxies), secrets
        self._nobody = Identity.nobody(bare=True)
        self._guest: Guest | None = None
        # What the guest's root disk is now, and the origins that it has mounted.
        self._root = ""
        self._mounted: list[str] = []

    async def perform(
        self, disk: LayerStack, action: Action, origins: Sequence[Origin], *, force: bool
    ) -> tuple[LayerStack, bool]:
        """The disk after the action, and whether the cache had it. `origins` follow `actions.inputs`."""
        repository, secrets = self._deps.repository, self._secrets_of(action)
        refs = [_ref(disk, action, [_name(origin) for origin in origins])]
        found = None if force else await repository.resolve(refs[0])
        if origins and not found:
            refs.append(_ref(disk, action, [await self._digest(disk, action, origins)]))
            found = None if force else await repository.resolve(refs[1])
        with contextlib.ExitStack() as leases:
            result = Manifest(format_version=FORMAT_VERSION, disk=found.disk if found else None)
            if not found:
                guest = await self._act(disk, action, origins, secrets)
                captured, lease = await capturing.capture(guest, disk_only=True)
                leases.enter_context(lease)
                result.disk.CopyFrom(captured.disk)
                self._deps.cache.keep(self._deps.cache.parts(result))
                self._root = _name(result.disk)
                if isinstance(action, Run):
                    # The next step must find the same guest whether this one ran or came from the cache.
                    await self.aclose()
            digest = await repository.publish(result)
        # After a hit too, which keeps it from being collected.
        for ref in refs:
            await repository.name(ref, digest)
        return result.disk, bool(found)

    async def aclose(self) -> None:
        guest, self._guest = self._guest, None
        if guest:
            await self._deps.guests.stop(guest)

    async def _act(
        self, disk: LayerStack, action: Action, origins: Sequence[Origin], secrets: dict[str, str]
    ) -> Guest:
        """Returns the guest that has done it, on a larger disk if need be."""
        start = disk
        while True:
            guest = await self._open(start, origins, offline=isinstance(action, Run) and action.offline)
            try:
                await self._order(type(action).__name__, action, origins, secrets)
            except AenvError as error:
                await self.aclose()
                disk_mib = self._deps.larger_disk_mib(error, start.size >> 20, self._log)
                start = await self._deps.images.grown(disk, disk_mib)
            else:
                return guest

    def _secrets_of(self, action: Action) -> dict[str, str]:
        mounts = (
            [mount for mount in action.mounts if mount.kind == "secret"] if isinstance(action, Run) else []
        )
        if missing := [mount.id for mount in mounts if mount.required and mount.id not in self._secrets]:
            raise InvalidArgument(f"the build was given no secret {missing[0][:60]}")
        given = {mount.id: self._secrets[mount.id] for mount in mounts if mount.id in self._secrets}
        return {name: base64.b64encode(value).decode() for name, value in given.items()}

    async def _digest(self, disk: LayerStack, action: Action, origins: Sequence[Origin]) -> str:
        """Any root disk will do, since none of its programs has run."""
        if not self._guest or self._mounted != _distinct(origins):
            await self._open(disk, origins, offline=False)
        if not re.fullmatch("[0-9a-f]{64}", digest := await self._order("Digest", action, origins, {})):
            raise AenvError("the guest gave no digest of the files")
        return digest

    async def _open(self, disk: LayerStack, origins: Sequence[Origin], *, offline: bool) -> Guest:
        """A guest has no origin that its action does not read, or a command could come upon those files."""
        names = _distinct(origins)
        if len(names) > MAX_ORIGINS:
            raise InvalidArgument(f"it mounts {len(names)} stages or images, and the most is {MAX_ORIGINS}")
        if self._guest and not offline and (self._root, self._mounted) == (_name(disk), names):
            return self._guest
        await self.aclose()
        source = Manifest(format_version=FORMAT_VERSION, disk=disk)
        for number, origin in enumerate({_name(origin): origin for origin in origins}.values()):
            # Writable, since a captured disk has a journal to replay. Its changes are dropped.
            drive = source.drives.add(mount_path=f"{SOURCES_MOUNT}/{number}", writable=True)
            drive.disk.CopyFrom(origin if isinstance(origin, LayerStack) else await self._unpacked(origin))
            drive.disk.template_layers = len(drive.disk.layers)
        size = Resources(disk_mib=disk.size >> 20)
        size.MergeFrom(self._size)
        self._guest = await self._deps.boot(source, size, self._nobody, EgressPolicy(deny_all=offline))
        self._root, self._mounted = _name(disk), names
        return self._guest

    async def _unpacked(self, context: Blob) -> LayerStack:
        deps = self._deps
        return await deps.images.files(
            context,
            deps.disk_mib(context.size >> 30 << 10),
            lambda path: blobs.download(deps.store, context, path),
        )

    async def _order(
        self,
        verb: str,
        action: Action,
        origins: Sequence[Origin],
        secrets: dict[str, str],
    ) -> str:
        """Returns the last line that the guest wrote."""
        order = {
            "verb": verb,
            "action": action,
            "inputs": actions.inputs(action),
            "roots": [f"{SOURCES_MOUNT}/{self._mounted.index(_name(origin))}" for origin in origins],
            "proxies": self._proxies,
            "secrets": secrets,
        }
        text = json.dumps(order, default=vars, ensure_ascii=False)
        if len(text.encode()) > MAX_ORDER_BYTES:
            raise InvalidArgument(f"with its variables and secrets it is over {MAX_ORDER_BYTES >> 10} KiB")
        pieces = [text[at : at + _ARGUMENT_CHARACTERS] for at in range(0, len(text), _ARGUMENT_CHARACTERS)]
        command = Command([*TOOLS_PYTHON, "aenv_envd.building.dockerfile", *pieces], "root", "/")
        last = ""

        def hear(line: str) -> None:
            nonlocal last
            last = line
            if verb == "Run":
                self._log.output(line)

        transcript, guest = Transcript(hear), self._guest
        assert guest
        try:
            failure = await guest.unless_it_ends(
                commands.run(guest, self._nobody.access_token, command, transcript.write)
            )
        finally:
            transcript.finish()
        if failure:
            raise AenvError(last if last and verb != "Run" else transcript.explain(failure))
        return last


def _name(origin: Origin) -> str:
    return origin.digest if isinstance(origin, Blob) else repr((origin.size, [it.id for it in origin.layers]))


def _distinct(origins: Sequence[Origin]) -> list[str]:
    return list(dict.fromkeys(map(_name, origins)))


def _ref(disk: LayerStack, action: Action, inputs: list[str]) -> str:
    facts = (ACTION_VERSION, _name(disk), type(action).__name__, dataclasses.asdict(action), inputs)
    return f"steps/{hashlib.sha256(repr(facts).encode()).hexdigest()}"

"""Registries as an origin of the node's loader. Only an overlaybd layer's own checksums guard these bytes."""

from collections import OrderedDict

from aenv_core.references import Reference
from aenv_core.tables.images import ImageSettings
from aenv_nodelet.disks.remote import Remote
from aenv_nodelet.images.endpoint import new_client
from aenv_nodelet.images.registry import Registry

# Each keeps its token.
MAX_REGISTRIES = 1024


class RegistryOrigin:
    def __init__(self, settings: ImageSettings, deadline_scale: float) -> None:
        self._settings = settings
        self._client = new_client(deadline_scale)
        self._registries: OrderedDict[str, Registry] = OrderedDict()

    async def read(self, remote: Remote, offset: int, length: int) -> bytes:
        registry = self._registries.pop(remote.origin, None)
        registry = registry or Registry(self._client, self._settings, Reference.parse(remote.origin), None)
        self._registries[remote.origin] = registry
        if len(self._registries) > MAX_REGISTRIES:
            self._registries.popitem(last=False)
        return await registry.read(remote.digest, remote.size, offset, length)

"""Putting the template `base`, which `aenv setup` made, into a cluster's repository."""

import contextlib

from aenv_core import blobs
from aenv_core.assets import Assets
from aenv_core.errors import NotFound
from aenv_core.v1.sandbox_pb2 import Resources
from aenv_core.v1.store_pb2 import Layer, LayerStack, Manifest, PutRefRequest, Recipe, Ref, RefName
from aenv_core.v1.store_pb2_grpc import StoreStub

NAME = "base"
REF = f"templates/{NAME}:default"


async def seed(store: StoreStub, assets: Assets) -> None:
    """A `base` that the repository already has stays: sandboxes' results may depend on what is in it."""
    with contextlib.suppress(NotFound):
        await store.GetRef(RefName(name=REF))
        return
    image = assets.base
    layer = Layer(id=image.layer_id, blob=await blobs.upload(store, image.path, image.digest))
    manifest = Manifest(
        format_version=1,
        resources=Resources(disk_mib=image.disk_size >> 20),
        recipe=Recipe(user="user"),
        disk=LayerStack(size=image.disk_size, layers=[layer], template_layers=1),
    )
    digest = (await store.PutManifest(manifest)).digest
    await store.PutRef(PutRefRequest(ref=Ref(name=REF, manifest=digest, labels={"template_id": NAME})))

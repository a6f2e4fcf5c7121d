"""Refs: names for manifests, stored as JSON in a checksummed envelope."""

from google.protobuf import json_format

from aenv_core.errors import AlreadyExists, InvalidArgument, NotFound
from aenv_core.v1.store_pb2 import ListRefsResponse, Ref
from aenv_store import layout, manifests
from aenv_store.backends.interface import Backend, map_in_batches
from aenv_store.blobs import Blobs

MAX_LABEL_BYTES = 64 << 10
MAX_SANDBOX_BYTES = 4 << 20
MAX_PAGE = 1000


async def put(backend: Backend, blobs: Blobs, given: Ref, if_absent: bool) -> Ref:
    key = layout.ref_key(given.name)
    ref = Ref(name=given.name, manifest=given.manifest, labels=given.labels)
    if Ref(labels=ref.labels).ByteSize() > MAX_LABEL_BYTES:
        raise InvalidArgument(f"cannot store ref {ref.name}: its labels take more than 64 KiB")
    if given.HasField("sandbox"):
        if given.sandbox.ByteSize() > MAX_SANDBOX_BYTES:
            raise InvalidArgument(f"cannot store ref {ref.name}: its sandbox takes more than 4 MiB")
        ref.sandbox.CopyFrom(given.sandbox)
    await manifests.protect(backend, blobs, ref.manifest, f"ref {ref.name}")
    ref.created_at.GetCurrentTime()
    body = json_format.MessageToJson(ref, sort_keys=True).encode() + b"\n"
    if not await backend.put(key, layout.seal(key, body), if_absent=if_absent):
        raise AlreadyExists(f"the ref {ref.name} already exists")
    return ref


async def get(backend: Backend, name: str) -> Ref:
    if (ref := await find(backend, name)) is None:
        raise NotFound(f"the repository has no ref {name}")
    return ref


async def delete(backend: Backend, name: str) -> None:
    if not await backend.delete(layout.ref_key(name)):
        raise NotFound(f"the repository has no ref {name}")


async def page(backend: Backend, prefix: str, after: str, limit: int) -> ListRefsResponse:
    if limit > MAX_PAGE:
        raise InvalidArgument(f"cannot list {limit} refs at once: the most is {MAX_PAGE}")
    folder, cursor = layout.ref_folder(prefix), layout.ref_key(after) if after else ""
    limit = limit or MAX_PAGE
    refs: list[Ref] = []
    more = True
    # More than once only to make up for stray objects, and for refs deleted since they were listed.
    while more and (wanted := limit - len(refs)):
        keys = await backend.keys(folder, cursor, wanted + 1)
        more = len(keys) > wanted
        names = [name for key in keys[:wanted] if (name := layout.ref_name(key))]
        refs += filter(None, await map_in_batches(lambda name: find(backend, name), names))
        cursor = keys[wanted - 1] if more else cursor
    return ListRefsResponse(refs=refs, more=more)


async def find(backend: Backend, name: str) -> Ref | None:
    key = layout.ref_key(name)
    if (data := await backend.get(key)) is None:
        return None
    return json_format.Parse(layout.unseal(key, data), Ref(), ignore_unknown_fields=True)

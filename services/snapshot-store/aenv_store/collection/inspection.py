"""The Collection service of collection.proto."""

import asyncio
import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterable

from google.protobuf.empty_pb2 import Empty

from aenv_core.errors import Corrupt, InvalidArgument, NotFound, Unsupported
from aenv_core.v1 import collection_pb2 as pb
from aenv_core.v1.collection_pb2_grpc import CollectionServicer
from aenv_store import layout, manifests
from aenv_store.backends.interface import map_in_batches
from aenv_store.blobs import Blobs
from aenv_store.collection import survey
from aenv_store.collection.survey import Survey
from aenv_store.rounds import Rounds, put_lease

LEASE_SECONDS = 86400
MAX_LEASED = 1_000_000
MAX_DAMAGE = 10_000
_LISTED = 20
# A shared blob counts for the earliest of these kinds. Other kinds follow, by name.
_KINDS = ("templates", "images", "warm", "snapshots", "paused")


class Collection(CollectionServicer):
    def __init__(self, rounds: Rounds) -> None:
        self._rounds = rounds
        self._backend = rounds.backend

    async def PutLease(self, request: pb.NodeLease, context: object) -> Empty:
        if len(request.digests) > MAX_LEASED:
            raise InvalidArgument(f"cannot lease {len(request.digests)} blobs: the most is {MAX_LEASED}")
        await asyncio.to_thread(lambda: [layout.blob_key(digest) for digest in request.digests])
        expires = self._rounds.clock() + LEASE_SECONDS
        await put_lease(self._backend, f"node/{request.node_id}", request.digests, expires)
        return Empty()

    async def GetUsage(self, request: Empty, context: object) -> pb.RepositoryUsage:
        found = await survey.take(self._backend)
        digests = list(await survey.stored(self._backend, layout.BLOBS))
        sizes = await map_in_batches(lambda digest: self._backend.size(layout.blob_key(digest)), digests)
        present = {digest: size for digest, size in zip(digests, sizes, strict=True) if size is not None}
        return await asyncio.to_thread(_usage, found, present)

    async def Check(self, request: pb.CheckRequest, context: object) -> pb.CheckResponse:
        backend, blobs = self._backend, Blobs(self._rounds)  # with no table cached
        found = await survey.take(backend)
        problems = dict(found.unreadable)
        named: set[str] = set()

        async def check_manifest(digest: str) -> None:
            with contextlib.suppress(Corrupt, NotFound, Unsupported):  # it was whole a moment ago
                named.update(
                    blob.digest for blob in manifests.named_blobs(await manifests.get(backend, digest))
                )

        async def check_blob(digest: str) -> None:
            try:
                await _verify(blobs, digest, request.quick)
            except Corrupt as error:
                problems[layout.blob_key(digest)] = str(error)
            except NotFound as error:
                if digest in named:
                    problems[layout.blob_key(digest)] = str(error)

        await map_in_batches(check_manifest, list(found.contents))
        # Garbage too: an upload of the same bytes would take it for whole.
        digests = named | await survey.stored(backend, layout.CHUNKS)
        await map_in_batches(check_blob, sorted(digests))

        needers: dict[str | None, list[str]] = defaultdict(list)
        damaged = set(map(layout.digest, problems))
        for name, seen in found.refs.items():
            # The ref may have been deleted since, and what it named collected.
            if (hit := damaged.intersection(found.reach(name))) and await survey.is_unchanged(
                backend, name, seen
            ):
                for digest in hit:
                    needers[digest].append(name)
        response = pb.CheckResponse(refs=len(found.refs), manifests=len(found.contents), blobs=len(digests))
        for key, problem in sorted(problems.items())[:MAX_DAMAGE]:
            if (names := needers[layout.digest(key)]) or await backend.size(key) is not None:
                response.damage.add(key=key, problem=problem, refs=names[:_LISTED])
        return response


async def _verify(blobs: Blobs, digest: str, quick: bool) -> None:
    table, (size,) = await blobs.table(digest), await blobs.sizes([digest])
    if size is None:
        raise NotFound(f"the repository has lost the bytes of blob {digest}")
    if size != table.blob_size:
        raise Corrupt(f"blob {digest} has {size} bytes in the repository, not {table.blob_size}")
    if not quick:
        async for _ in blobs.read(digest, 0, 0):
            pass


def _usage(found: Survey, sizes: dict[str, int]) -> pb.RepositoryUsage:
    def share(name: str, digests: Iterable[str]) -> pb.RepositoryUsage.Share:
        counted = [sizes[digest] for digest in digests if digest in sizes]
        return pb.RepositoryUsage.Share(name=name, blobs=len(counted), bytes=sum(counted))

    def rank(name: str) -> tuple[int, str]:
        kind = name.partition("/")[0]
        return _KINDS.index(kind) if kind in _KINDS else len(_KINDS), name

    # One name for each manifest. A snapshot has up to three.
    titles: dict[str, str] = {}
    for name in sorted(found.refs, key=lambda name: (not name.startswith("snapshots/"), rank(name))):
        titles.setdefault(found.refs[name].manifest, name)
    kinds: dict[str, set[str]] = defaultdict(set)
    for name in sorted(titles.values(), key=rank):
        kinds[name.partition("/")[0]].update(found.reach(name))

    usage, left = pb.RepositoryUsage(), set(sizes)
    for kind, digests in [*kinds.items(), ("leases", found.leased()), ("garbage", set(sizes))]:
        usage.kinds.append(share(kind, digests & left))
        left -= digests
    holders = Counter(digest for name in titles.values() for digest in found.reach(name))
    own = [share(name, (one for one in found.reach(name) if holders[one] == 1)) for name in titles.values()]
    usage.largest.extend(sorted((one for one in own if one.bytes), key=lambda one: -one.bytes)[:_LISTED])
    return usage

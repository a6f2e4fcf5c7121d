"""Lists the repository's objects, and the refs and leases that keep them. Writers go on meanwhile."""

from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from aenv_core.blobs import digests_in
from aenv_core.errors import Corrupt, NotFound, Unsupported
from aenv_store import layout, manifests, refs
from aenv_store.backends.interface import Backend, map_in_batches
from aenv_store.rounds import Lease, find_lease

T = TypeVar("T")

_PAGE = 10_000


class Name(NamedTuple):
    manifest: str
    created: int


@dataclass
class Survey:
    refs: dict[str, Name] = field(default_factory=dict)
    # By key.
    leases: dict[str, Lease] = field(default_factory=dict)
    # The digests in each manifest that a ref names.
    contents: dict[str, tuple[str, ...]] = field(default_factory=dict)
    # Why each of these keys could not be read.
    unreadable: dict[str, str] = field(default_factory=dict)

    def reach(self, ref: str) -> tuple[str, ...]:
        manifest = self.refs[ref].manifest
        return (manifest, *self.contents.get(manifest, ()))

    def leased(self) -> set[str]:
        return {digest for lease in self.leases.values() for digest in lease.digests}


async def take(backend: Backend) -> Survey:
    survey = await take_leases(backend)

    async def read_ref(key: str) -> None:
        if (name := layout.ref_name(key)) and (ref := await _read(survey, key, refs.find(backend, name))):
            survey.refs[name] = Name(ref.manifest, ref.created_at.seconds)

    async def read_manifest(digest: str) -> None:
        if manifest := await _read(survey, layout.manifest_key(digest), manifests.get(backend, digest)):
            survey.contents[digest] = tuple(digests_in(manifest.SerializeToString()))

    await _for_each(backend, layout.REFS, read_ref)
    await map_in_batches(read_manifest, list({name.manifest for name in survey.refs.values()}))
    return survey


async def take_leases(backend: Backend) -> Survey:
    survey = Survey()

    async def read(key: str) -> None:
        if lease := await _read(survey, key, find_lease(backend, key)):
            survey.leases[key] = lease

    await _for_each(backend, layout.LEASES, read)
    return survey


async def stored(backend: Backend, folder: str) -> set[str]:
    """The digests under one of the folders that are named by digest."""
    return {
        digest async for keys in _pages(backend, folder) for key in keys if (digest := layout.digest(key))
    }


async def is_unchanged(backend: Backend, name: str, seen: Name) -> bool:
    ref = await refs.find(backend, name)
    return ref is not None and Name(ref.manifest, ref.created_at.seconds) == seen


async def _read(survey: Survey, key: str, reading: Awaitable[T]) -> T | None:
    try:
        return await reading
    except (Corrupt, NotFound, Unsupported) as error:
        survey.unreadable[key] = str(error)
        return None


async def _for_each(backend: Backend, folder: str, work: Callable[[str], Awaitable[None]]) -> None:
    async for keys in _pages(backend, folder):
        await map_in_batches(work, keys)


async def _pages(backend: Backend, folder: str) -> AsyncIterator[list[str]]:
    yield (keys := await backend.keys(folder, "", _PAGE))
    while len(keys) == _PAGE:
        yield (keys := await backend.keys(folder, keys[-1], _PAGE))

"""Listing sandboxes by walking one index from where the last page stopped, however many there are.

Each filter is a term, and a sandbox has a row in `terms` for each one that it matches.
"""

import hashlib
import json
import re
from collections.abc import Mapping

from sqlalchemy import (
    ColumnElement,
    Connection,
    Select,
    bindparam,
    delete,
    func,
    insert,
    select,
    tuple_,
    union_all,
    update,
)

from aenv_core.errors import InvalidArgument
from aenv_core.v1.sandbox_pb2 import Sandbox
from aenv_core.v1.scheduler_pb2 import ListSandboxesRequest, ListSandboxesResponse
from aenv_scheduler.db.schema import sandboxes, terms
from aenv_scheduler.entry import ENDED, PAUSED, RUNNING, STARTING, Entry
from aenv_scheduler.limits import page_size
from aenv_scheduler.names import spellings

# A page of sandboxes with large environments is cut short, to fit in a message.
_MAX_PAGE_BYTES = 32 << 20
_RARE = 500

_ADD = insert(terms)
_MOVE = update(terms).where(terms.c.sandbox_id == bindparam("sandbox"))
_REMOVE = delete(terms).where(terms.c.sandbox_id == bindparam("sandbox"))

Place = tuple[int, int]


def place(entry: Entry) -> Place | None:
    """A sandbox's state and start time, or None if the sandbox is not listed."""
    return None if entry.state == STARTING else (entry.state, start_of(entry.sandbox))


def start_of(sandbox: Sandbox) -> int:
    """In microseconds. One that failed to start has only its end."""
    return sandbox.status.started_at.ToMicroseconds() or sandbox.status.stopped_at.ToMicroseconds()


def terms_of(sandbox: Sandbox) -> set[bytes]:
    matched = {_term(), _term(sandbox.template_id), *map(_term, spellings(sandbox.spec.template))}
    matched.update(_term(*pair) for pair in sandbox.spec.metadata.items())
    return matched | ({parent_term(sandbox.parent_id)} if sandbox.parent_id else set())


def parent_term(parent_id: str) -> bytes:
    return _term("forked", "from", parent_id)


def having(
    connection: Connection, sandbox_id: ColumnElement[str], metadata: Mapping[str, str]
) -> list[ColumnElement[bool]]:
    """Conditions for another table's query. Few sandboxes are looked up first, and many row by row."""
    conditions: list[ColumnElement[bool]] = []
    for term in (_term(*pair) for pair in metadata.items()):
        matching = select(terms.c.sandbox_id).where(terms.c.term == term)
        if _count_up_to_rare(connection, term) < _RARE:
            conditions.append(sandbox_id.in_(matching))
        else:
            conditions.append(matching.where(terms.c.sandbox_id == sandbox_id).exists())
    return conditions


def move(connection: Connection, sandbox: Sandbox, before: Place | None, after: Place | None) -> None:
    if before == after:
        return
    if after is None:
        connection.execute(_REMOVE, {"sandbox": sandbox.id})
        return
    values = {"state": after[0], "started": after[1]}
    if before is not None:
        connection.execute(_MOVE, {"sandbox": sandbox.id, **values})
        return
    connection.execute(_ADD, [{"sandbox_id": sandbox.id, "term": it, **values} for it in terms_of(sandbox)])


def page(connection: Connection, request: ListSandboxesRequest) -> ListSandboxesResponse:
    size = page_size(request.page_size)
    states: set[int] = set(request.states or (RUNNING, PAUSED))
    if not states <= {RUNNING, PAUSED, ENDED}:
        raise InvalidArgument("cannot list sandboxes in that state: expected running, paused or ended")
    wanted = [_term(*pair) for pair in request.metadata.items()]
    if request.template:
        wanted.append(_term(request.template))
    if request.parent_id:
        wanted.append(parent_term(request.parent_id))
    if len(wanted) > 1:
        wanted.sort(key=lambda term: _count_up_to_rare(connection, term))

    walks = [_walk(request, wanted or [_term()], state).limit(size + 1).subquery() for state in states]
    found = union_all(*map(select, walks)).subquery()
    order = [column if request.oldest_first else column.desc() for column in found.c]
    places = connection.execute(select(found).order_by(*order).limit(size + 1)).all()

    response = ListSandboxesResponse()
    room = _MAX_PAGE_BYTES
    for start in range(0, min(size, len(places)), 100):
        batch = places[start : min(start + 100, size)]
        query = select(sandboxes.c.id, sandboxes.c.sandbox).where(sandboxes.c.id.in_([at[1] for at in batch]))
        records = {row.id: row.sandbox for row in connection.execute(query)}
        for started, sandbox_id in batch:
            sandbox = Sandbox.FromString(records.get(sandbox_id, b""))
            if sandbox.status.state in states:  # it may have changed since the first query
                response.sandboxes.append(sandbox)
                room -= len(records[sandbox_id])
            response.next_page_token = "" if sandbox_id == places[-1][1] else f"{started}-{sandbox_id}"
            if room < 0:
                return response
    return response


def _walk(request: ListSandboxesRequest, wanted: list[bytes], state: int) -> Select[int, str]:
    key = (terms.c.started, terms.c.sandbox_id)
    query = select(*key).where(terms.c.term == wanted[0], terms.c.state == state)
    if request.sandbox_id:
        query = query.where(terms.c.sandbox_id == request.sandbox_id.replace("\0", " "))
    if others := wanted[1:]:
        other = terms.alias()
        matching = select(func.count()).where(other.c.sandbox_id == key[1], other.c.term.in_(others))
        query = query.where(matching.scalar_subquery() == len(others))
    if request.HasField("started_after"):
        since = request.started_after.seconds * 10**6 + request.started_after.nanos // 1000
        query = query.where(terms.c.started >= max(0, min(since, 1 << 62)))
    if request.page_token:
        if not (match := re.fullmatch(r"([0-9]{1,18})-([a-z0-9]{1,64})", request.page_token)):
            raise InvalidArgument("cannot list sandboxes: the page token is not one that a listing gave")
        last = (int(match[1]), match[2])
        query = query.where(tuple_(*key) > last if request.oldest_first else tuple_(*key) < last)
    return query.order_by(*(column if request.oldest_first else column.desc() for column in key))


def _count_up_to_rare(connection: Connection, term: bytes) -> int:
    some = select(terms.c.term).where(terms.c.term == term).limit(_RARE).subquery()
    return connection.execute(select(func.count()).select_from(some)).scalar_one()


def _term(*words: str) -> bytes:
    """A filter's hash. No word matches all, one a template, two a pair of metadata, and three a parent."""
    return hashlib.sha256(json.dumps(words).encode()).digest()[:16]

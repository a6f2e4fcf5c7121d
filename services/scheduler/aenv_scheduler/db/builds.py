"""Builds, and the runs that do their work. Identical builds that overlap share a run, with its log."""

import time
from collections.abc import Collection, Sequence
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, delete, exists, func, insert, select, update

from aenv_core.errors import NotFound, WrongState
from aenv_core.ids import new_id
from aenv_core.v1.build_pb2 import BuildLogEntry
from aenv_core.v1.nodelet_pb2 import BuildOrder
from aenv_core.v1.templates_pb2 import BUILD_STATE_BUILDING, Build, GetBuildRequest, GetBuildResponse
from aenv_scheduler.db.schema import build_logs, build_runs, builds

KEEP_SECONDS = 7 * 86400
_UNUSED = ~exists().where(builds.c.run_id == build_runs.c.id)


class Run(NamedTuple):
    id: str
    # Whoever has another claim than the row's has been taken over, and may write nothing.
    claim: str
    order: BuildOrder


class Superseded(Exception):
    """The run has been taken over, or its builds have been deleted."""


def add(connection: Connection, build: Build) -> None:
    row = {"id": build.id, "template": build.template, "build": build.SerializeToString()}
    connection.execute(insert(builds), {**row, "created": build.created_at.ToNanoseconds()})


def get(connection: Connection, build_id: str) -> Build:
    if not (found := _load(connection, builds.c.id == build_id)):
        raise _not_found(build_id)
    return found[0]


def of_template(connection: Connection, template: str, limit: int | None = None) -> list[Build]:
    """Newest first."""
    return _load(connection, builds.c.template == template, limit)


def count(connection: Connection, template: str, besides: Collection[str]) -> int:
    others = (builds.c.template == template) & builds.c.id.not_in(besides)
    return connection.execute(select(func.count()).where(others)).scalar_one()


def with_log(connection: Connection, request: GetBuildRequest) -> GetBuildResponse:
    """The state is read first: a caller that sees the end is given the whole log."""
    response = GetBuildResponse(build=get(connection, request.build_id))
    run_id = select(builds.c.run_id).where(builds.c.id == request.build_id).scalar_subquery()
    query = select(build_logs.c.entry).where(build_logs.c.run_id == run_id).order_by(build_logs.c.position)
    if request.log_levels:
        query = query.where(build_logs.c.level.in_(request.log_levels)).offset(request.log_offset)
    else:
        query = query.where(build_logs.c.position >= request.log_offset)
    response.log.extend(map(BuildLogEntry.FromString, connection.scalars(query.limit(request.log_limit))))
    return response


def start(
    connection: Connection, build_id: str, order: BuildOrder, fingerprint: bytes, claim: str, due: float
) -> Run | None:
    """Returns the run that the caller must now drive, unless there is one already."""
    row = connection.execute(select(builds).where(builds.c.id == build_id).with_for_update()).first()
    if row is None:
        raise _not_found(build_id)
    if row.run_id:
        if row.fingerprint != fingerprint:
            raise WrongState(f"cannot start build {build_id}: it was started with other steps")
        return None
    twin = select(build_runs.c.id).where(build_runs.c.fingerprint == fingerprint).with_for_update()
    run = None
    if not (run_id := connection.scalar(twin)):
        run = Run(run_id := new_id(), claim, order)
        progress = Build(state=BUILD_STATE_BUILDING)
        progress.resources.cpu_count, progress.resources.memory_mib = order.cpu_count, order.memory_mib
        values = {"id": run_id, "fingerprint": fingerprint, "claim": claim, "due": due, "attempts": 0}
        encoded = {"work": order.SerializeToString(), "progress": progress.SerializeToString()}
        connection.execute(insert(build_runs), values | encoded)
    joined = update(builds).where(builds.c.id == build_id)
    connection.execute(joined, {"run_id": run_id, "fingerprint": fingerprint})
    return run


def check(connection: Connection, run: Run, *, lock: bool = True) -> None:
    query = select(build_runs.c.id).where(
        build_runs.c.id == run.id, build_runs.c.claim == run.claim, ~_UNUSED
    )
    if not connection.scalar(query.with_for_update() if lock else query):
        raise Superseded


def begin_attempt(connection: Connection, run: Run) -> int:
    """Returns its number, counted from 1."""
    check(connection, run)
    raised = update(build_runs).where(build_runs.c.id == run.id).values(attempts=build_runs.c.attempts + 1)
    return int(connection.execute(raised.returning(build_runs.c.attempts)).scalar_one())


def append(connection: Connection, run: Run, entries: Sequence[BuildLogEntry]) -> None:
    check(connection, run)
    last = connection.scalar(select(func.max(build_logs.c.position)).where(build_logs.c.run_id == run.id))
    rows = [
        {"run_id": run.id, "position": position, "level": entry.level, "entry": entry.SerializeToString()}
        for position, entry in enumerate(entries, 0 if last is None else last + 1)
    ]
    connection.execute(insert(build_logs), rows)


def close(connection: Connection, run: Run) -> list[Build]:
    """Lets no more builds join the run, and returns those that have."""
    check(connection, run)
    connection.execute(update(build_runs).where(build_runs.c.id == run.id), {"fingerprint": None})
    return _load(connection, builds.c.run_id == run.id)


def finish(connection: Connection, run: Run, outcome: Build, last_words: BuildLogEntry) -> None:
    """Also drops the order, which may hold a registry's password."""
    append(connection, run, [last_words])
    values = {"progress": outcome.SerializeToString(), "claim": "", "due": None, "work": b""}
    connection.execute(update(build_runs).where(build_runs.c.id == run.id), {**values, "fingerprint": None})


def doubtful(connection: Connection, now: float) -> dict[str, str]:
    """The claim of each unfinished run that is old enough to have lost its scheduler."""
    query = select(build_runs.c.id, build_runs.c.claim).where(build_runs.c.due <= now)
    return {row.id: row.claim for row in connection.execute(query)}


def take_over(connection: Connection, run_id: str, old_claim: str, claim: str, due: float) -> Run | None:
    taken = update(build_runs).where(build_runs.c.id == run_id, build_runs.c.claim == old_claim)
    work = connection.scalar(taken.values(claim=claim, due=due).returning(build_runs.c.work))
    return None if work is None else Run(run_id, claim, BuildOrder.FromString(work))


def remove_template(connection: Connection, template: str) -> bool:
    """Whether the template had any build. The runs that no other template shares stop."""
    removed = connection.execute(delete(builds).where(builds.c.template == template)).rowcount
    _remove_unused_runs(connection)
    return bool(removed)


def forget_old(connection: Connection, now: float | None = None) -> None:
    before = int(((now or time.time()) - KEEP_SECONDS) * 1e9)
    if connection.execute(delete(builds).where(builds.c.created < before)).rowcount:
        _remove_unused_runs(connection)


def _remove_unused_runs(connection: Connection) -> None:
    # Locked first and asked again, as a build that is joining a run holds it and shows only afterwards.
    for run_id in connection.scalars(select(build_runs.c.id).where(_UNUSED).with_for_update()).all():
        if connection.execute(delete(build_runs).where(build_runs.c.id == run_id, _UNUSED)).rowcount:
            connection.execute(delete(build_logs).where(build_logs.c.run_id == run_id))


def _load(connection: Connection, condition: ColumnElement[bool], limit: int | None = None) -> list[Build]:
    joined = builds.outerjoin(build_runs, builds.c.run_id == build_runs.c.id)
    query = select(builds.c.build, build_runs.c.progress).select_from(joined).where(condition)
    rows = connection.execute(query.order_by(builds.c.created.desc()).limit(limit))
    # Protobuf reads two messages in a row as one, in which the second's fields win.
    return [Build.FromString(row.build + (row.progress or b"")) for row in rows]


def _not_found(build_id: str) -> NotFound:
    return NotFound(f"the build {build_id[:64]} was not found: it is deleted, or over a week old")

"""The rows of checkpoints. While a checkpoint has one, the row overrules the store's refs."""

from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Row, bindparam, delete, insert, select, update

from aenv_core.v1.sandbox_pb2 import RuntimeInfo
from aenv_core.v1.store_pb2 import Ref
from aenv_scheduler.db.schema import checkpoints

_BY_ID = select(checkpoints).where(checkpoints.c.id == bindparam("key"))
_BY_NAME = select(checkpoints).where(checkpoints.c.name == bindparam("key"))


class Checkpoint(NamedTuple):
    id: str
    node_id: str
    # "name:tag", until a later snapshot takes that.
    name: str
    # As `snapshots/<id>` will be, but that its manifest is a stand-in.
    ref: Ref
    # Has no name if no memory was saved.
    runtime: RuntimeInfo
    # It is still being taken, or has been deleted.
    void: bool
    # Its node is lost, or no longer has it.
    lost: bool
    # When to settle it.
    due: float

    @property
    def is_there(self) -> bool:
        return not (self.void or self.lost)


def add(connection: Connection, ref: Ref, node_id: str, due: float) -> None:
    """It is void until `complete`, so that one whose scheduler dies is cleared away."""
    row = {"id": ref.labels["template_id"], "node_id": node_id, "ref": ref.SerializeToString(), "due": due}
    connection.execute(insert(checkpoints), row | {"name": "", "runtime": b"", "void": True, "lost": False})


def complete(connection: Connection, checkpoint_id: str, name: str, runtime: RuntimeInfo, due: float) -> None:
    if name:
        take_name(connection, name)
    change(connection, checkpoint_id, name=name, runtime=runtime.SerializeToString(), void=False, due=due)


def take_name(connection: Connection, name: str) -> None:
    connection.execute(update(checkpoints).where(checkpoints.c.name == name).values(name=""))


def change(connection: Connection, checkpoint_id: str, **values: object) -> None:
    connection.execute(update(checkpoints).where(checkpoints.c.id == checkpoint_id).values(values))


def make_void(connection: Connection, checkpoint_id: str, due: float) -> bool:
    """False if it was void already, or has no row."""
    live = update(checkpoints).where(checkpoints.c.id == checkpoint_id, ~checkpoints.c.void)
    return bool(connection.execute(live.values(void=True, due=due)).rowcount)


def remove(connection: Connection, seen: Checkpoint) -> None:
    """Unless it has been made void since."""
    connection.execute(delete(checkpoints).filter_by(id=seen.id, void=seen.void))


def find(connection: Connection, id_or_name: str) -> Checkpoint | None:
    row = connection.execute(_BY_NAME if ":" in id_or_name else _BY_ID, {"key": id_or_name}).first()
    return _checkpoint(row) if row else None


def named(connection: Connection, name: str) -> list[Checkpoint]:
    """With any tag."""
    found = _select(connection, checkpoints.c.name.startswith(f"{name}:", autoescape=True))
    return [one for one in found if one.name.startswith(f"{name}:")]  # SQLite ignores case


def after(connection: Connection, checkpoint_id: str) -> list[Checkpoint]:
    return _select(connection, checkpoints.c.id > checkpoint_id)


def due(connection: Connection, now: float) -> list[Checkpoint]:
    return _select(connection, checkpoints.c.due <= now)


def on_node(connection: Connection, node_id: str) -> list[Checkpoint]:
    return _select(connection, checkpoints.c.node_id == node_id)


def _select(connection: Connection, condition: ColumnElement[bool]) -> list[Checkpoint]:
    return list(map(_checkpoint, connection.execute(select(checkpoints).where(condition))))


def _checkpoint(row: Row[*tuple[Any, ...]]) -> Checkpoint:
    ref, runtime = Ref.FromString(row.ref), RuntimeInfo.FromString(row.runtime)
    return Checkpoint(row.id, row.node_id, row.name, ref, runtime, row.void, row.lost, row.due)

"""The folder that a capture leaves: Firecracker's own state file, and a description beside it."""

import hashlib
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, ValidationError

from aenv_core.errors import Corrupt
from aenv_nodelet.runtimes.firecracker.devices import Rates

STATE_FILE = "vmstate"
DESCRIPTION_FILE = "microvm.json"
# Firecracker reads no state file over 10 MB. One for a single vCPU takes about 20 KB.
MAX_BYTES = 10_000_000

Pages = Annotated[int, Field(ge=0, lt=1 << 40)]


class Description(BaseModel):
    format_version: Literal[1] = 1
    state_sha256: str = ""
    # What the state file holds, so that a node with other settings knows to change them.
    rates: Rates
    # See `working_set`: runs of pages, each as its first page and its length.
    working_set: list[tuple[Pages, Pages]] = []


def write(folder: Path, state: bytes, description: Description) -> None:
    (folder / STATE_FILE).write_bytes(state)
    described = description.model_copy(update={"state_sha256": hashlib.sha256(state).hexdigest()})
    (folder / DESCRIPTION_FILE).write_text(described.model_dump_json())


def read(folder: Path) -> tuple[bytes, Description]:
    try:
        state = read_bounded(folder / STATE_FILE)
        description = Description.model_validate_json(read_bounded(folder / DESCRIPTION_FILE))
    except FileNotFoundError as error:
        raise Corrupt(f"the saved machine lacks its file {Path(error.filename).name}") from None
    except ValidationError:
        raise Corrupt(f"the saved machine's {DESCRIPTION_FILE} is damaged, or from a newer aenv") from None
    if hashlib.sha256(state).hexdigest() != description.state_sha256:
        raise Corrupt("the saved machine's state file is damaged: it is not what was captured")
    return state, description


def read_bounded(path: Path) -> bytes:
    if path.stat().st_size > MAX_BYTES:
        raise Corrupt(f"the saved machine's {path.name} is over {MAX_BYTES:,} bytes")
    return path.read_bytes()

"""What `aenv setup` has put in the cache, as `assets.json` there lists it."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from aenv_core.errors import NotFound
from aenv_core.files import write_atomically


class Criu(BaseModel):
    # What to run in place of `criu`.
    command: list[str]
    version: str
    # What to run to stop a guest's threads for the freezer. A CRIU without it lacks aenv's additions.
    hold: list[str] = []


class Tools(BaseModel):
    """The guest-tools drive: a raw ext4 image."""

    path: Path
    digest: str


class BaseImage(BaseModel):
    """The disk of the template `base`: one sealed overlaybd layer."""

    path: Path
    layer_id: str
    digest: str
    disk_size: int


class Firecracker(BaseModel):
    binary: Path
    jailer: Path


class GuestKernel(BaseModel):
    kernel: Path
    initrd: Path
    # Its loadable modules, in a folder that is named for its release. The guest-tools drive has a copy.
    modules: Path | None = None


class Assets(BaseModel):
    format_version: Literal[1] = 1
    tools: Tools
    base: BaseImage
    criu: Criu | None = None
    firecracker: Firecracker | None = None
    guest_kernel: GuestKernel | None = None

    def files(self) -> dict[str, list[Path]]:
        """The files that each asset consists of, by the name of its field."""
        files = {"tools": [self.tools.path], "base": [self.base.path]}
        if self.criu:
            files["criu"] = [
                Path(word) for word in self.criu.command + self.criu.hold if word.startswith("/")
            ]
        if self.firecracker:
            files["firecracker"] = [self.firecracker.binary, self.firecracker.jailer]
        if guest := self.guest_kernel:
            files["guest_kernel"] = [path for path in (guest.kernel, guest.initrd, guest.modules) if path]
        return files

    def save(self, cache: Path) -> None:
        write_atomically(cache / "assets.json", self.model_dump_json(indent=2).encode(), mode=0o644)

    @classmethod
    def load(cls, cache: Path) -> "Assets":
        try:
            return cls.model_validate_json((cache / "assets.json").read_bytes())
        except (OSError, ValidationError):
            raise NotFound(f"{cache} holds no complete set-up: run `aenv setup`") from None

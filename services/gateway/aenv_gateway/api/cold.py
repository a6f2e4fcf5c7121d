"""The route that starts a sandbox from an image, with drives."""

from typing import Any

from pydantic import Field, StrictBool

from aenv_core.errors import InvalidArgument, Unsupported
from aenv_core.references import IMAGE_PREFIX
from aenv_core.v1 import sandbox_pb2
from aenv_gateway.api import replies, requests
from aenv_gateway.api.operations import Call, Operations
from aenv_gateway.api.sandboxes import OLD_TIMEOUT_SECONDS, start

api = Operations()


class DriveSource(requests.Model):
    image: str


class AttachedDrive(requests.Model):
    drive_id: str = Field(alias="driveID", pattern=r"^[A-Za-z0-9_][A-Za-z0-9._-]{0,63}$")
    source: DriveSource
    read_only: StrictBool | None = Field(None, description="True if absent.")
    mount_path: str | None = Field(None, description="/mnt/<driveID> if absent.")
    sub_path: str | None = Field(None, description="The folder of the image that shows there.")
    disk_size_mb: requests.Positive | None = Field(None, alias="diskSizeMB")

    def drive(self) -> sandbox_pb2.Drive:
        return sandbox_pb2.Drive(
            image=self.source.image,
            mount_path=self.mount_path or f"/mnt/{self.drive_id}",
            sub_path=self.sub_path or "",
            writable=self.read_only is False,
            disk_mib=self.disk_size_mb or 0,
        )


class ColdSandbox(requests.NewSandbox):
    template_id: str = Field(alias="image", description="An OCI image.")
    attached_drives: list[AttachedDrive] | None = None
    extra_boot_args: Any = Field(None, description="Refused.")


@api.route("POST", "/sandboxes-cold", 201)
async def create_cold(call: Call, body: ColdSandbox) -> replies.Sandbox:
    """Starts a sandbox from an image. `timeout` defaults to 15, and `secure` to false."""
    if body.extra_boot_args:
        raise Unsupported("aenv does not offer extraBootArgs: set firecracker.extra_boot_args on the nodes")
    drives = body.attached_drives or []
    if len({drive.drive_id for drive in drives}) < len(drives):
        raise InvalidArgument("two of attachedDrives have the same driveID")
    spec = body.spec(secure=bool(body.secure))
    spec.template = IMAGE_PREFIX + spec.template.strip().removeprefix(IMAGE_PREFIX)
    spec.drives.extend(drive.drive() for drive in drives)
    return await start(call, spec, OLD_TIMEOUT_SECONDS if body.timeout is None else body.timeout)

"""The table `[store]`."""

from typing import Literal, Self

from pydantic import Field, SecretStr, model_validator

from aenv_core.settings_types import AbsolutePath, Address, HostPort, Table


class StoreSettings(Table):
    listen: HostPort = Address("127.0.0.1", 9091)
    address: HostPort | None = None
    backend: Literal["posix_fs", "oss"] = "posix_fs"
    # How long something is kept after the last ref or lease that reached it.
    grace_seconds: float = Field(600, ge=1, le=86400)
    # For posix_fs. None: `repository` under the home.
    path: AbsolutePath | None = None
    # The rest is for oss, which is any service with S3's API.
    bucket: str = Field("", pattern=r"^[A-Za-z0-9._-]{0,255}$")
    region: str = Field("", pattern=r"^[A-Za-z0-9-]{0,63}$")
    # Empty: AWS's for the region.
    endpoint: str = Field("", pattern=r"^(https?://[^\s@]+)?$")
    # A folder in the bucket.
    prefix: str = Field("", pattern=r"^/?([A-Za-z0-9_-][A-Za-z0-9._-]*/?)*$", max_length=200)
    addressing_style: Literal["auto", "path", "virtual"] = "auto"
    # Empty: boto3's usual chain, of AWS_* variables, ~/.aws and the host's role.
    access_key_id: str = ""
    secret_access_key: SecretStr | None = None

    @model_validator(mode="after")
    def _check_backend(self) -> Self:
        if self.backend == "oss" and not (self.bucket and self.region):
            raise ValueError(f"the backend oss needs store.{'region' if self.bucket else 'bucket'}")
        if self.backend == "oss" and self.path:
            raise ValueError("store.path is for the backend posix_fs; oss has store.prefix")
        if self.backend == "posix_fs" and (self.bucket or self.endpoint):
            raise ValueError('store.bucket and store.endpoint need store.backend = "oss"')
        if bool(self.access_key_id) != bool(self.secret_access_key):
            raise ValueError("store.access_key_id and store.secret_access_key go together")
        return self

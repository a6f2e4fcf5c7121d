"""The table `[tls]`, for gRPC."""

from typing import Self

from pydantic import Field, model_validator

from aenv_core.settings_types import AbsolutePath, Table


class TlsSettings(Table):
    certificate: AbsolutePath | None = None
    key: AbsolutePath | None = None
    # What peers' certificates are checked against. None: `certificate`.
    authority: AbsolutePath | None = None
    # The name that they must bear. Empty: the host that was dialled.
    name: str = Field("", pattern=r"^[A-Za-z0-9.-]{0,253}$")

    @model_validator(mode="after")
    def _check_pair(self) -> Self:
        if bool(self.certificate) != bool(self.key):
            raise ValueError("tls.certificate and tls.key go together")
        return self

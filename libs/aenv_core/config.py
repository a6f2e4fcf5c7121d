"""Settings: one TOML file, overridden by AENV_* variables. docs/reference/configuration.md describes each.

The key `listen` of the table `[gateway]` is the variable AENV_GATEWAY_LISTEN.
"""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import webencodings
from pydantic import Field, ValidationError

from aenv_core.errors import InvalidArgument
from aenv_core.settings_types import AbsolutePath, Address, HostPort, Secret, Table
from aenv_core.tables import (
    FirecrackerSettings,
    GatewaySettings,
    ImageSettings,
    NetworkSettings,
    NodeSettings,
    SandboxSettings,
    SchedulerSettings,
    StoreSettings,
    TlsSettings,
)

MAX_FILE_BYTES = 1 << 20


class Settings(Table):
    home: AbsolutePath = Path("~/.aenv")
    cache: AbsolutePath = Path("/var/cache/aenv")
    api_key: Secret | None = None
    cluster_token: Secret | None = None
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    # Multiplies how long any service waits for another or for a guest, for slow hosts.
    deadline_scale: float = Field(1, ge=1, le=1000)
    # Where this process serves its metrics and probes. None: nowhere.
    metrics_listen: HostPort | None = None
    tls: TlsSettings = TlsSettings()
    sandbox: SandboxSettings = SandboxSettings()
    gateway: GatewaySettings = GatewaySettings()
    scheduler: SchedulerSettings = SchedulerSettings()
    store: StoreSettings = StoreSettings()
    node: NodeSettings = NodeSettings()
    images: ImageSettings = ImageSettings()
    network: NetworkSettings = NetworkSettings()
    firecracker: FirecrackerSettings = FirecrackerSettings()

    @property
    def image_disk_mib(self) -> int:
        return (self.images.disk_size or self.sandbox.disk_size) >> 20

    @property
    def scheduler_address(self) -> Address:
        return self.scheduler.address or self.scheduler.listen.dialable()

    @property
    def store_address(self) -> Address:
        return self.store.address or self.store.listen.dialable()


def variables() -> dict[str, tuple[str, ...]]:
    """Each setting's variable, with its place in the file."""
    places: list[tuple[str, ...]] = []
    for name, field in Settings.model_fields.items():
        if isinstance(field.default, Table):
            places += [(name, key) for key in type(field.default).model_fields]
        else:
            places.append((name,))
    return {"_".join(("AENV", *place)).upper(): place for place in places}


def load_settings(environ: Mapping[str, str] = os.environ) -> Settings:
    """Reads the file that AENV_CONFIG names, or else `config.toml` under the home if there is one."""
    named = environ.get("AENV_CONFIG")
    home = Path(environ.get("AENV_HOME") or Settings.model_fields["home"].default)
    path = (Path(named) if named else home / "config.toml").expanduser()
    values = _read(path, required=bool(named))

    known = variables()
    sources: dict[tuple[str | int, ...], str] = {}
    for variable, text in environ.items():
        if not variable.startswith("AENV_") or variable == "AENV_CONFIG" or variable.startswith("AENV_TEST_"):
            continue
        if variable not in known:
            raise InvalidArgument(f"the variable {variable} is not a setting")
        *table, key = place = known[variable]
        holder = values.setdefault(table[0], {}) if table else values
        if text.strip() and isinstance(holder, dict):
            holder[key] = text.strip()
            sources[place] = variable

    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        where = sources.get(first["loc"][:2]) or f"{'.'.join(map(str, first['loc'][:2]))} in {path}"
        if first["type"] == "extra_forbidden":
            raise InvalidArgument(f"{where} is not a setting") from None
        raise InvalidArgument(f"{where} is wrong: {first['msg'].removeprefix('Value error, ')}") from None


def _read(path: Path, required: bool) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ValueError("it is larger than 1 MiB")
        return tomllib.loads(webencodings.decode(data, "utf-8", errors="strict")[0])
    except (OSError, ValueError) as error:
        if isinstance(error, FileNotFoundError) and not required:
            return {}
        reason = error.strerror if isinstance(error, OSError) else error
        raise InvalidArgument(f"cannot read the settings in {path}: {reason}") from None

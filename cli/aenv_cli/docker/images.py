"""Docker's images, as templates. Each name has a template of its own, whose digest is the image's id.

All sockets of a cluster share them. They lie in a namespace, so that no `docker rmi` reaches other templates.
"""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from cachetools import LRUCache

from aenv_cli.client import route
from aenv_cli.docker import lookup
from aenv_cli.docker.gateway import Gateway
from aenv_cli.docker.models import Config, Healthcheck
from aenv_core.errors import InvalidArgument, NotFound
from aenv_core.references import DOCKER_HUB, IMAGES_NAMESPACE, Reference, template_of

NAME_KEY = "docker.image"
_ID = re.compile(r"(?:sha256:)?([0-9a-f]{4,64})")
_KEPT_CONFIGS = 4096


@dataclass(frozen=True)
class Image:
    """Under one of its names."""

    id: str
    # As Docker shows it. Empty for an image that was made with none.
    name: str
    template: str
    build_id: str
    created: int

    @property
    def pinned(self) -> str:
        """Starts this very build, wherever the name has moved meanwhile."""
        return f"{self.template}:{self.build_id}"


def parse(text: str) -> Reference:
    try:
        return Reference.parse(text)
    except InvalidArgument as error:
        raise InvalidArgument(f"invalid reference format: {error}") from None


def familiar(reference: Reference) -> str:
    return str(reference).removeprefix(f"{DOCKER_HUB}/library/").removeprefix(f"{DOCKER_HUB}/")


class Images:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        # By template: all that this socket has seen. Another may have moved or deleted any.
        self._seen: dict[str, Image] = {}
        self._configs: LRUCache[str, Config] = LRUCache(_KEPT_CONFIGS)

    async def all(self) -> list[Image]:
        rows = self._gateway.pages("/v2/templates", namespace=IMAGES_NAMESPACE)
        self._seen = {row["templateID"]: _image(row) async for row in rows}
        return list(self._seen.values())

    def same_as(self, image: Image) -> list[Image]:
        """With itself. Only after `all` are these sure to be all."""
        return [it for it in self._seen.values() if it.id == image.id] or [image]

    async def find(self, text: str) -> Image:
        """By name, by id, or as a template of the cluster with its tag."""
        is_id, shown = _ID.fullmatch(text), text
        if not (is_id and (text.startswith("sha256:") or len(text) == 64)):
            shown = familiar(reference := parse(text))
            if found := await self.of_template(template_of(reference)) or await self._plain(text):
                return found
        if is_id and (found := await self._by_id(is_id[1])):
            return found
        raise NotFound(f"No such image: {shown}")

    async def of_template(self, template: str) -> Image | None:
        try:
            self._seen[template] = _image(
                await self._gateway.call("GET", route("/v2/templates/{}", template))
            )
        except NotFound:
            self._seen.pop(template, None)
        return self._seen.get(template)

    async def config(self, image: Image) -> Config:
        if image.id not in self._configs:
            self._configs[image.id] = await self.config_of(image.pinned)
        return self._configs[image.id]

    async def config_of(self, template: str) -> Config:
        return _config(await self._gateway.call("GET", route("/templates/{}/config", template)))

    async def delete(self, image: Image) -> None:
        with contextlib.suppress(NotFound):
            await self._gateway.call("DELETE", route("/templates/{}", image.template))
        self._seen.pop(image.template, None)

    async def _plain(self, text: str) -> Image | None:
        name, _, tag = text.partition(":")
        with contextlib.suppress(NotFound, InvalidArgument):
            if tag and (
                rows := await self._gateway.call("GET", route("/templates/{}/builds", name), tags=tag)
            ):
                return _image(rows[0] | {"templateID": name, "metadata": {NAME_KEY: text}})
        return None

    async def _by_id(self, start: str) -> Image | None:
        def look() -> Image | None:
            by_id = {it.id.removeprefix("sha256:"): it for it in self._seen.values()}
            return lookup.find(start, by_id, {})

        if (seen := look()) and (now := await self.of_template(seen.template)) and now.id == seen.id:
            return now
        await self.all()
        return look()


def _image(row: Mapping[str, Any]) -> Image:
    created = int(datetime.fromisoformat(row["createdAt"]).timestamp() * 10**9)
    return Image(row["digest"], row["metadata"].get(NAME_KEY, ""), row["templateID"], row["buildID"], created)


def _config(found: Mapping[str, Any]) -> Config:
    """A template does not know the order of its variables, nor whether root and / were asked for."""
    check = {name.removesuffix("Ns"): value for name, value in found.get("healthcheck", {}).items()}
    return Config(
        env=[f"{name}={value}" for name, value in sorted(found["env"].items())],
        user="" if found["user"] == "root" else found["user"],
        working_dir=""
        if found["workdir"] == "/" or not found["workdir"].startswith("/")
        else found["workdir"],
        entrypoint=found["entrypoint"] or None,
        exposed_ports={port: {} for port in found["exposedPorts"]},
        volumes={path: {} for path in found["volumes"]},
        healthcheck=Healthcheck.model_validate(check) if check else None,
        **{name: found[name] for name in ("cmd", "shell", "labels")},
        on_build=found["onBuild"],
        stop_signal=found["stopSignal"],
    )

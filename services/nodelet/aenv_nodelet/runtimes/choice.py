"""Choosing the runtime that the settings name, or the best one that works here."""

import importlib
from pathlib import Path
from typing import Protocol, cast

import structlog

from aenv_core.assets import Assets
from aenv_core.config import Settings
from aenv_nodelet.runtimes.interface import Runtime

log = structlog.get_logger()

NAMES = ("firecracker", "container")


class _Package(Protocol):
    async def probe(self, settings: Settings, assets: Assets) -> str | None: ...

    async def open_runtime(self, settings: Settings, assets: Assets, run: Path) -> Runtime: ...


def package(name: str) -> _Package:
    return cast(_Package, importlib.import_module(f"aenv_nodelet.runtimes.{name}"))


async def open_runtime(settings: Settings, assets: Assets, run: Path) -> Runtime:
    name: str = settings.node.runtime
    if name == "auto":
        # A nodelet that comes back to running guests must take the runtime that they run on.
        chosen = run / "runtime"
        if not chosen.exists():
            if problem := await package("firecracker").probe(settings, assets):
                log.warning("sandboxes will be containers, which share the host's kernel", reason=problem)
            chosen.write_text("container" if problem else "firecracker")
        name = chosen.read_text()
    return await package(name).open_runtime(settings, assets, run)

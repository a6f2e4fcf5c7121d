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


class _Module(Protocol):
    async def probe(self, settings: Settings, assets: Assets) -> str | None: ...

    async def open_runtime(self, settings: Settings, assets: Assets, run: Path) -> Runtime: ...


def module(name: str) -> _Module:
    return cast(_Module, importlib.import_module(f"aenv_nodelet.runtimes.{name}.runtime"))


async def open_runtime(settings: Settings, assets: Assets, run: Path) -> Runtime:
    name: str = settings.node.runtime
    if name == "auto":
        # A nodelet that comes back to running guests must take the runtime that they run on.
        chosen = run / "runtime"
        if not chosen.exists():
            if problem := await module("firecracker").probe(settings, assets):
                log.warning("sandboxes will be containers, which share the host's kernel", reason=problem)
            chosen.write_text("container" if problem else "firecracker")
        name = chosen.read_text()
    return await module(name).open_runtime(settings, assets, run)

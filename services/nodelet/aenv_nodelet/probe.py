"""Prints, as JSON, why this host cannot run each runtime, or null for one that it can."""

import asyncio
import json

from aenv_core.assets import Assets
from aenv_core.config import Settings
from aenv_core.service import run_service
from aenv_nodelet.runtimes.choice import NAMES, module


async def main(settings: Settings, _: asyncio.Event) -> None:
    assets = Assets.load(settings.cache)
    print(json.dumps({name: await module(name).probe(settings, assets) for name in NAMES}))


if __name__ == "__main__":
    run_service("probe", main)

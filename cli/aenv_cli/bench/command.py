"""The command `aenv bench`."""

import json
import os
from typing import Annotated

import typer

from aenv_cli.doctor import Output
from aenv_core.errors import InvalidArgument

RANKS = (50, 95, 99)


def bench(
    rounds: Annotated[int, typer.Option(min=1, max=10000, help="How often to time each step.")] = 20,
    template: Annotated[str, typer.Option(help="What the sandboxes start from.")] = "base",
    output: Annotated[Output, typer.Option(help="How to print the times.")] = Output.TEXT,
) -> None:
    """Time create, commands, pause, resume, snapshot and fork, in milliseconds.

    Measures the cluster that E2B_API_URL and E2B_API_KEY name, or else the local one.
    """
    import asyncio

    from aenv_cli.bench.client import Client
    from aenv_cli.bench.rounds import Benchmark, percentile

    async def measure() -> Benchmark:
        client = Client(*_cluster())
        try:
            await Benchmark(client, template).round()  # the first use of a template boots it
            benchmark = Benchmark(client, template)
            for _ in range(rounds):
                await benchmark.round()
            return benchmark
        finally:
            await client.close()

    benchmark = asyncio.run(measure())
    steps = {
        step: {f"p{rank}": round(percentile(samples, rank), 1) for rank in RANKS}
        for step, samples in benchmark.milliseconds.items()
    }
    if output is Output.JSON:
        typer.echo(json.dumps({"runtime": benchmark.runtime, "rounds": rounds, "milliseconds": steps}))
        return
    typer.echo(f"Milliseconds on the {benchmark.runtime} runtime, over {rounds} rounds")
    typer.echo(" " * 14 + "".join(f"{f'p{rank}':>10}" for rank in RANKS))
    for step, times in steps.items():
        typer.echo(f"{step:14}" + "".join(f"{value:10.1f}" for value in times.values()))


def _cluster() -> tuple[str, str, str | None]:
    """Its URL, its key, and a file of certificates to trust."""
    if url := os.environ.get("E2B_API_URL"):
        if not (key := os.environ.get("E2B_API_KEY")):
            raise InvalidArgument("E2B_API_URL is set, but E2B_API_KEY is not")
        return url, key, None
    from aenv_cli.cluster.state import State
    from aenv_core import credentials
    from aenv_core.config import load_settings

    settings = load_settings()
    state = State.running(settings.home)
    return state.url, credentials.api_key(settings), state.trust.get("SSL_CERT_FILE")

"""The command `aenv bench`."""

import json
from typing import Annotated

import typer

from aenv_cli.doctor import Output

RANKS = (50, 95, 99)


def bench(
    rounds: Annotated[int, typer.Option(min=1, max=10000, help="How often to time each step.")] = 20,
    template: Annotated[str, typer.Option(help="What the sandboxes start from.")] = "base",
    output: Annotated[Output, typer.Option(help="How to print the times.")] = Output.TEXT,
) -> None:
    """Time create, commands, pause, resume, snapshot and fork, in milliseconds."""
    import asyncio

    from aenv_cli.bench.client import Client
    from aenv_cli.bench.rounds import Benchmark, percentile
    from aenv_cli.client import login

    async def measure() -> Benchmark:
        client = Client(login.find())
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

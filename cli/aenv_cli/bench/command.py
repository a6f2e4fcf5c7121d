"""The command `aenv bench`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from aenv_cli.setup.commands import Output
from aenv_core.errors import AenvError

# One crowded round gives as many samples as sixteen others.
ROUNDS_PER_CROWD = 5
# Starts are sustained for a second a round, up to this.
MOST_SUSTAINED_SECONDS = 20


def bench(
    rounds: Annotated[int, typer.Option(min=1, max=10000, help="How often to time each step.")] = 20,
    template: Annotated[str, typer.Option(help="What the sandboxes start from.")] = "base",
    output: Annotated[Output, typer.Option(help="How to print the times.")] = "text",
    chart: Annotated[Path | None, typer.Option(dir_okay=False, help="Also draw them, as SVG.")] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Fail unless resume is under 50 ms, and pause and capture 100.")
    ] = False,
) -> None:
    """Time each step of a sandbox's life, alone and 16 at once, and count sustained starts."""
    import asyncio
    import dataclasses

    from aenv_cli.bench.client import Client
    from aenv_cli.bench.report import Report
    from aenv_cli.bench.rounds import Benchmark
    from aenv_cli.client import login

    async def measure() -> Report:
        client = Client(login.find())
        try:
            await Benchmark(client, template).round()  # the first use of a template boots it
            benchmark = Benchmark(client, template)
            for _ in range(rounds):
                await benchmark.round()
            for _ in range(0, rounds, ROUNDS_PER_CROWD):
                await benchmark.crowded_round()
            starts = await benchmark.starts_per_second(min(rounds, MOST_SUSTAINED_SECONDS))
            return Report(benchmark.runtime, benchmark.alone.summary(), benchmark.crowded.summary(), starts)
        finally:
            client.close()

    report = asyncio.run(measure())
    typer.echo(json.dumps(dataclasses.asdict(report)) if output == "json" else "\n".join(report.table()))
    if chart:
        try:
            chart.write_text(report.chart())
        except OSError as error:
            raise AenvError(f"cannot write the chart to {chart}: {error.strerror}") from None
    if check and (misses := report.misses()):
        raise AenvError(f"this cluster misses the figures: {'; '.join(misses)}")

"""The benchmark's results, as JSON, a table, a chart and a verdict."""

import math
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from html import escape

FORMAT_VERSION = 1
CROWD = 16
RANKS = (50, 95, 99)
STALL = "stall of a snapshot"
RESTORED, THAWED = "resume", "resume by thawing"
# The medians that `--check` asks for, in milliseconds.
FIGURES = {RESTORED: 50, "pause": 100, STALL: 100}


def percentile(samples: list[float], rank: int) -> float:
    """The smallest sample that at least `rank` percent of them do not exceed."""
    return sorted(samples)[math.ceil(len(samples) * rank / 100) - 1]


@dataclass(frozen=True)
class Step:
    """In milliseconds. Each stage has its median."""

    samples: int
    p50: float
    p95: float
    p99: float
    stages: dict[str, float]


class Samples:
    def __init__(self) -> None:
        self._steps: dict[str, list[tuple[float, Mapping[str, float]]]] = {}

    def add(self, step: str, milliseconds: float, stages: Mapping[str, float] | None = None) -> None:
        self._steps.setdefault(step, []).append((milliseconds, stages or {}))

    def summary(self) -> dict[str, Step]:
        steps = {}
        for step, samples in self._steps.items():
            p50, p95, p99 = (round(percentile([total for total, _ in samples], rank), 1) for rank in RANKS)
            names = dict.fromkeys(name for _, stages in samples for name in stages)
            medians = {name: statistics.median(it.get(name, 0) for _, it in samples) for name in names}
            stages = {name: round(median, 1) for name, median in medians.items() if median >= 0.05}
            steps[step] = Step(len(samples), p50, p95, p99, stages)
        return steps


@dataclass(frozen=True)
class Report:
    runtime: str
    alone: dict[str, Step]
    crowded: dict[str, Step]
    starts_per_second: float
    format_version: int = FORMAT_VERSION

    def misses(self) -> list[str]:
        return [
            f"{step} took {self.alone[step].p50:g} ms, not under {most}"
            for step, most in FIGURES.items()
            if self.alone[step].p50 >= most
        ]

    def table(self) -> Iterator[str]:
        yield f"Milliseconds on the {self.runtime} runtime"
        for title, steps in self._sections():
            yield f"\n{title:32}{'n':>5}" + "".join(f"{f'p{rank}':>9}" for rank in RANKS)
            for name, step in steps.items():
                yield f"{name:32}{step.samples:5}{step.p50:9.1f}{step.p95:9.1f}{step.p99:9.1f}"
        yield f"\nSustained starts, each with its kill: {self.starts_per_second:g} a second"
        yield "\nStages, alone. A service's time includes the next one's, and a fork sums its children's"
        for name, step in self.alone.items():
            if step.stages:
                yield f"{name}: " + ", ".join(f"{stage} {ms:g}" for stage, ms in step.stages.items())

    def chart(self) -> str:
        """SVG. Each step is a bar on a logarithmic scale, darkest up to its median."""
        left, width, row = 250, 560, 22
        slowest = max(step.p99 for _, steps in self._sections() for step in steps.values())
        decades = max(math.ceil(math.log10(max(slowest, 1))), 1)

        def x(milliseconds: float) -> float:
            return round(left + width * math.log10(max(milliseconds, 1)) / decades, 1)

        parts, y = [], 2 * row
        for title, steps in self._sections():
            y += row
            parts.append(f'<text x="10" y="{y}" font-weight="bold">{title}</text>')
            for name, step in steps.items():
                y += row
                parts.append(f'<text x="10" y="{y}">{escape(name)}</text>')
                for value, colour in ((step.p99, "#c6dbef"), (step.p95, "#6baed6"), (step.p50, "#08519c")):
                    size = f'width="{x(value) - left:.1f}" height="14"'
                    parts.append(f'<rect x="{left}" y="{y - 12}" {size} fill="{colour}"/>')
                parts.append(f'<text x="{x(step.p99) + 5}" y="{y}">{step.p50:g}</text>')
        scale = [
            f'<path d="M{x(tick)} {2 * row + 6}V{y + 8}" stroke="#ddd"/>'
            f'<text x="{x(tick)}" y="{2 * row}" text-anchor="middle">{tick:,}</text>'
            for tick in (10**power for power in range(decades + 1))
        ]
        heading = (
            f"Milliseconds on the {escape(self.runtime)} runtime: p50 (dark, and the figure), p95 and p99"
        )
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{left + width + 70}" height="{y + row}" '
            'font-family="sans-serif" font-size="13"><rect width="100%" height="100%" fill="white"/>\n'
            + "\n".join([f'<text x="10" y="{row - 2}">{heading}</text>', *scale, *parts, "</svg>\n"])
        )

    def _sections(self) -> list[tuple[str, dict[str, Step]]]:
        return [("Alone", self.alone), (f"{CROWD} at once", self.crowded)]

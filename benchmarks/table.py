"""Rows that set a measurement beside its baseline and its target."""

import os
import statistics
import time
from pathlib import Path


def milliseconds(work, *arguments, **options):
    began = time.perf_counter()
    work(*arguments, **options)
    return (time.perf_counter() - began) * 1000


def medians_of(rounds, measures, rest=0.25):
    """They take turns, each after `rest` seconds of quiet. One round comes first that is not counted."""
    samples = [[] for _ in measures]
    for _ in range(rounds + 1):
        for measure, taken in zip(measures, samples, strict=True):
            time.sleep(rest)
            taken.append(measure())
    return [statistics.median(taken[1:]) for taken in samples]


def median_of(rounds, measure, rest=0.25):
    return medians_of(rounds, [measure], rest)[0]


def head():
    print("\n| Work | aenv | Baseline | Ratio | Target | |\n|---|---|---|---|---|---|", flush=True)


def row(work, ours, baseline, ratio, target, met):
    print(
        f"| {work} | {ours} | {baseline} | {ratio} | {target} | {'met' if met else '**missed**'} |",
        flush=True,
    )


def at_most(work, ours, name, baseline, ratio, unit="ms"):
    figures = (f"{ours:,.1f} {unit}", f"{name}: {baseline:,.1f} {unit}", f"{ours / baseline:.2f}")
    row(work, *figures, f"at most {ratio:g}", ours <= ratio * baseline)


def faster(work, ours, name, baseline, times):
    figures = (f"{ours:,.1f} ms", f"{name}: {baseline:,.1f} ms", f"{baseline / ours:.1f} times faster")
    row(work, *figures, f"{times:g} times", ours * times <= baseline)


def under(work, ours, unit, limit):
    row(work, f"{ours:,.1f} {unit}", "", "", f"under {limit:g} {unit}", ours < limit)


def cpu_seconds(pid):
    """Of a process with all its threads, and without its children."""
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")

"""The work of `fla-book bench`, which needs no notebook packages."""

import dataclasses
from collections.abc import Sequence

import torch
from rich.markdown import Markdown
from rich.pretty import pretty_repr

from fla_book.lab import experiments, measurements, records, timing
from fla_book.lab.benchmarks import Benchmark
from fla_book.lab.experiments import Experiment, Outcome
from fla_book.lab.first_call import first_call_seconds
from fla_book.lab.measurements import Measurement
from fla_book.lab.reports import caption, report
from fla_book.tools.console import console, progress_bars
from fla_book.tools.errors import ToolError


def run_benchmarks(chosen: Sequence[Benchmark | Experiment], *, record: bool) -> None:
    obstacle = timing.obstacle()
    if obstacle and record:
        raise ToolError(f"cannot record: {obstacle}")
    if obstacle:
        console.print(f"Nothing is timed, because {obstacle}. These are the recorded figures.")
    for each in chosen:
        console.print(f"\n{each.title} ({each.name})", style="bold")
        if isinstance(each, Benchmark):
            measurement = measurements.load(each.name) if obstacle else _measure(each)
            console.print(Markdown(report(each, measurement)), soft_wrap=False)
            result: Measurement | Outcome = measurement
        else:
            outcome = experiments.load(each.name) if obstacle else experiments.perform(each)
            console.print(pretty_repr(outcome.findings, max_length=8, max_string=80))
            console.print(Markdown(caption(each.workload, outcome.machine, outcome.code_hash)), soft_wrap=False)
            result = outcome
        if record:
            console.print(f"Recorded in {records.save(result)}")


def _measure(benchmark: Benchmark) -> Measurement:
    with progress_bars() as progress:
        bar = progress.add_task(benchmark.name, total=len(benchmark.sweep) + len(benchmark.variants))
        measurement = timing.measure(benchmark, on_point=lambda: progress.advance(bar))
    torch.cuda.empty_cache()  # the first call runs in another process, which needs the room
    seconds = None if benchmark.target is None else first_call_seconds(benchmark)
    return dataclasses.replace(measurement, first_call_seconds=seconds)

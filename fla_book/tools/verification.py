"""The work of `fla-book check` and `fla-book bench`, which need no notebook packages."""

import traceback
from collections.abc import Sequence
from typing import TypeVar

import torch
from rich.markdown import Markdown
from rich.pretty import pretty_repr

from fla_book.lab import experiments, measurements, timing
from fla_book.lab.benchmarks import Benchmark
from fla_book.lab.catalogue import catalogue
from fla_book.lab.checks import DEVICE, Check
from fla_book.lab.examples import Example
from fla_book.lab.experiments import Experiment
from fla_book.lab.reports import caption, report
from fla_book.tools.console import console, progress_bars
from fla_book.tools.errors import ToolError

Named = TypeVar("Named", bound=Check | Benchmark | Experiment)


def select(words: Sequence[str], *kinds: type[Named]) -> list[Named]:
    """Those with one of `words` in their own name, their chapter's, or that of an operator of their chapter."""
    aliases: list[tuple[Named, str]] = []
    try:
        examples = catalogue(Example)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise ToolError(f"cannot import the checks: {error!r} at {place.filename}:{place.lineno}") from error
    for chapter, in_chapter in catalogue(*kinds).items():
        operators = " ".join(example.name for example in examples[chapter])
        aliases += [(each, f"{each.name} {chapter} {operators}") for each in in_chapter]
    for word in words:
        if not any(word in names for _, names in aliases):
            known = ", ".join(each.name for each, _ in aliases)
            raise ToolError(f"no {kinds[0].__name__.lower()} matches {word!r}; there are {known}")
    return [each for each, names in aliases if not words or any(word in names for word in words)]


def run_checks(checks: Sequence[Check]) -> int:
    """Run every case that this machine can, going on after a failure. Returns the number that failed."""
    console.print(f"Checking on {torch.cuda.get_device_name() if DEVICE.type == 'cuda' else 'the CPU, interpreted'}")
    runnable = {check.name: [each for each in check.cases if each.runs_here] for check in checks}
    total, failed = sum(map(len, runnable.values())), 0
    with progress_bars() as progress:
        bar = progress.add_task("", total=total)
        for check in checks:
            progress.update(bar, description=check.name)
            failed_before = failed
            for each in runnable[check.name]:
                try:
                    check.run_case(each)
                except Exception as error:
                    failed += 1
                    console.print(f"FAILED {check.label(each)}: {type(error).__name__}: {error}", style="red")
                progress.advance(bar)
            if failed == failed_before:
                console.print(f"ok {check.name}")
    skipped = sum(len(check.cases) for check in checks) - total
    if skipped:
        console.print("The full-size cases are skipped, as they need a GPU.")
    console.print(f"{total - failed} passed, {failed} failed, {skipped} skipped")
    return failed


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
            path = record and measurements.save(measurement)
        else:
            outcome = experiments.load(each.name) if obstacle else experiments.perform(each)
            console.print(pretty_repr(outcome.findings, max_length=8, max_string=80))
            console.print(Markdown(caption(each.workload, outcome.machine, outcome.code_hash)), soft_wrap=False)
            path = record and experiments.save(outcome)
        if path:
            console.print(f"Recorded in {path}")


def _measure(benchmark: Benchmark) -> measurements.Measurement:
    with progress_bars() as progress:
        bar = progress.add_task(benchmark.name, total=len(benchmark.sweep) + len(benchmark.variants))
        return timing.measure(benchmark, on_point=lambda: progress.advance(bar))

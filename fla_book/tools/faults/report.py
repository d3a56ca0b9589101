"""Runs the trial of the chosen functions, and prints what it finds as it goes."""

import collections
import time
from collections.abc import Collection, Sequence

from fla_book.lab.checks import Check
from fla_book.tools import selection
from fla_book.tools.console import console, progress_bars
from fla_book.tools.errors import require_kernels
from fla_book.tools.faults.functions import Function, book_functions, select
from fla_book.tools.faults.harmless import LIST, read_harmless, unmatched
from fla_book.tools.faults.running import Verdict
from fla_book.tools.faults.trial import Outcome, Plan
from fla_book.tools.faults.workers import try_functions

CAUGHT = (Verdict.CAUGHT, Verdict.CAUGHT_LATER)
PLANTED = (*CAUGHT, Verdict.SURVIVED, Verdict.INVALID, Verdict.ENDLESS)


def _print_function(function: Function, outcomes: Sequence[Outcome], harmless: Collection[str], verbose: bool) -> int:
    """Returns how many of the outcomes are failures."""
    failures = 0
    for each in outcomes:
        text = f"{function.file}:{each.line} in {function.name}, {each.kind}: {each.change}"
        if each.verdict is Verdict.SURVIVED or (each.verdict in CAUGHT and each.change in harmless):
            console.print(f"{'SURVIVED' if each.verdict is Verdict.SURVIVED else 'NOT HARMLESS'} {text}", style="red")
            failures += 1
        elif verbose and each.verdict not in (Verdict.NOT_RUN, Verdict.UNREACHED):
            console.print(f"{each.verdict} {text}")
    for line in sorted({each.line for each in outcomes if each.verdict is Verdict.UNREACHED}):
        console.print(f"UNREACHED {function.file}:{line} in {function.name}, by any CPU case", style="yellow")
    if not failures:
        console.print(f"ok {function.name}: {sum(each.verdict in CAUGHT for each in outcomes)} caught")
    return failures


def run_faults(words: Sequence[str], plan: Plan, *, workers: int = 1, verbose: bool = False) -> int:
    """Returns the number of failures: faults that survived, and wrong entries in the harmless list."""
    require_kernels()
    selection.select([], Check)  # explains a package that cannot be imported
    functions, harmless, began = book_functions(), read_harmless(), time.monotonic()
    chosen = select(words, functions)
    stale = unmatched(harmless, functions)
    for name, change in stale:
        console.print(f"STALE entry of {LIST.name}, which matches nothing in {name}: {change}", style="red")
    failures = len(stale)
    counts: collections.Counter[Verdict] = collections.Counter()
    with progress_bars() as progress:
        bar = progress.add_task("Planting faults", total=len(chosen))
        for function, outcomes in zip(chosen, try_functions(functions, chosen, plan, harmless, workers), strict=True):
            failures += _print_function(function, outcomes, harmless.get(function.name, {}), verbose)
            counts.update(each.verdict for each in outcomes)
            progress.advance(bar)
    planted = sum(counts[verdict] for verdict in PLANTED) + plan.plant_harmless * counts[Verdict.HARMLESS]
    console.print(
        f"Functions: {len(chosen)}. Possible faults: {counts.total()}."
        f" Planted: {planted}, in {time.monotonic() - began:.0f} s."
    )
    console.print(", ".join(f"{counts[verdict]} {verdict}" for verdict in Verdict))
    return failures

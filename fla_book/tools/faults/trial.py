"""Chooses which of a function's faults to plant, and gives every fault its verdict."""

import collections
import dataclasses
import hashlib
from collections.abc import Collection

from fla_book.tools.faults.finding import Fault, Kind, find_faults
from fla_book.tools.faults.functions import Function
from fla_book.tools.faults.planting import Place, places
from fla_book.tools.faults.running import Runner, Verdict

# These say nothing about the checks, so another fault of the same kind is drawn in their place.
REDRAWN = (Verdict.INVALID, Verdict.ENDLESS, Verdict.UNREACHED)


@dataclasses.dataclass(frozen=True)
class Plan:
    sample: int | None  # of each kind in each function, or None for all
    seed: int = 0
    later_chapters: bool = True
    plant_harmless: bool = False


@dataclasses.dataclass(frozen=True)
class Outcome:
    line: int
    kind: Kind
    change: str
    verdict: Verdict


def _shuffled(function: Function, seed: int) -> list[Fault]:
    """Ordered by a hash of each fault alone, so that editing one line leaves the rest of the sample as it was."""
    return sorted(
        find_faults(function),
        key=lambda fault: hashlib.sha256(f"{seed} {function.name} {fault.change}".encode()).digest(),
    )


def _verdict(runner: Runner, function: Function, fault: Fault, place: Place, later: list[str]) -> Verdict:
    verdict = runner.attempt(function, fault, runner.reaching(function, place, [function.chapter]))
    if verdict is not Verdict.SURVIVED:
        return verdict
    verdict = runner.attempt(function, fault, runner.reaching(function, place, later))
    return Verdict.CAUGHT_LATER if verdict is Verdict.CAUGHT else verdict


def try_function(runner: Runner, function: Function, plan: Plan, harmless: Collection[str]) -> list[Outcome]:
    """An outcome for each of its faults, by line. `harmless` holds the changes that are excused."""
    later = runner.chapters_after(function) if plan.later_chapters else []
    place_of = places(function)
    drawn: collections.Counter[Kind] = collections.Counter()
    outcomes = []
    for fault in _shuffled(function, plan.seed):
        place, is_excused = place_of[fault.node], fault.change in harmless
        if not any(runner.reaching(function, place, [chapter]) for chapter in (function.chapter, *later)):
            verdict = Verdict.UNREACHED
        elif plan.sample is not None and drawn[fault.kind] >= plan.sample:
            verdict = Verdict.NOT_RUN
        elif is_excused and not plan.plant_harmless:
            verdict = Verdict.HARMLESS
        else:
            verdict = _verdict(runner, function, fault, place, later)
            verdict = Verdict.HARMLESS if is_excused and verdict is Verdict.SURVIVED else verdict
        drawn[fault.kind] += verdict not in REDRAWN
        outcomes.append(Outcome(fault.node.lineno, fault.kind, fault.change, verdict))
    return sorted(outcomes, key=lambda outcome: (outcome.line, outcome.change))

"""Work on a GPU that is no race between contenders, such as a training run, and whose findings are recorded."""

import dataclasses
import datetime
from collections.abc import Callable
from typing import Any

import torch

from fla_book.lab import timing
from fla_book.lab.fingerprint import fingerprint
from fla_book.lab.records import Machine, NotRecordedError, fields_of, find
from fla_book.lab.reports import caption


@dataclasses.dataclass(frozen=True)
class Experiment:
    workload: Callable[[], dict[str, Any]]
    title: str

    @property
    def name(self) -> str:
        return self.workload.__name__


@dataclasses.dataclass(frozen=True)
class Outcome:
    name: str
    date: str
    code_hash: str
    machine: Machine
    findings: dict[str, Any]


def experiment(title: str) -> Callable[[Callable[[], dict[str, Any]]], Experiment]:
    """Decorates a function that needs a GPU, and returns its findings as a dictionary that JSON can hold."""
    return lambda workload: Experiment(workload, title)


def perform(each: Experiment) -> Outcome:
    machine = timing.this_machine()
    torch.manual_seed(0)
    return Outcome(each.name, datetime.date.today().isoformat(), fingerprint(each.workload), machine, each.workload())


def load(name: str) -> Outcome:
    with fields_of(find(name), "an experiment's outcome") as fields:
        return Outcome(**fields)


def findings(each: Experiment, *, measure: bool = False) -> dict[str, Any]:
    """For a notebook: as recorded, or found now on this machine's GPU. It prints where they come from."""
    outcome = perform(each) if measure else load(each.name)
    print(caption(each.workload, outcome.machine, outcome.code_hash).replace("**", ""))
    return outcome.findings


def show_findings(each: Experiment, view: Callable[[dict[str, Any]], object], *, measure: bool = False) -> None:
    """Display what `view` makes of the `findings`, or a note if they have not been recorded."""
    from IPython.display import display

    try:
        display(view(findings(each, measure=measure)))
    except NotRecordedError as error:  # so that a new chapter can run before it has met a GPU
        print(error)

"""Work on a GPU that is no race between contenders, such as a training run, and whose findings are recorded."""

import dataclasses
import datetime
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from fla_book.lab import measurements, timing
from fla_book.lab.files import write_files
from fla_book.lab.fingerprint import fingerprint
from fla_book.lab.measurements import Machine, MeasurementError
from fla_book.lab.reports import caption

FORMAT = 1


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


def save(outcome: Outcome) -> Path:
    path = measurements.recording_folder() / f"{outcome.name}.json"
    write_files({path: json.dumps({"format": FORMAT, **dataclasses.asdict(outcome)}, indent=1) + "\n"})
    return path


def load(name: str) -> Outcome:
    path = measurements.find(name)
    try:
        fields = json.loads(path.read_bytes())
        if (version := fields.pop("format")) != FORMAT:
            raise MeasurementError(f"{path} has format {version}; this version of fla_book reads format {FORMAT}")
        return Outcome(**fields | {"machine": Machine(**fields["machine"])})
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise MeasurementError(f"{path} is not an experiment's outcome: {error!r}") from error


def findings(each: Experiment, *, measure: bool = False) -> dict[str, Any]:
    """For a notebook: as recorded, or found now on this machine's GPU. It prints where they come from."""
    outcome = perform(each) if measure else load(each.name)
    print(caption(each.workload, outcome.machine, outcome.code_hash).replace("**", ""))
    return outcome.findings

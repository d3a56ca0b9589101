"""Recorded GPU measurements: their format, and where they are kept."""

import dataclasses
import json
import os
from pathlib import Path

from fla_book.lab.files import PACKAGE, checkout, write_files

FORMAT = 1
OURS = "fla_book"
SHIPPED = PACKAGE / "measurements"


class MeasurementError(Exception):
    """A measurement cannot be made or read."""


class NotRecordedError(MeasurementError):
    pass


@dataclasses.dataclass(frozen=True)
class Machine:
    card: str
    bytes_per_second: float
    flops_per_second: float
    versions: dict[str, str]


@dataclasses.dataclass(frozen=True)
class Point:
    floor_ms: float
    ms: dict[str, float]  # by contender


@dataclasses.dataclass(frozen=True)
class Measurement:
    name: str
    date: str
    method: str
    code_hash: str
    machine: Machine
    axis: str
    headline_size: int
    peers: list[str]
    sweep: dict[int, Point]
    variants: dict[str, Point]
    errors: dict[str, float | None]  # at the headline size, like the next
    peak_bytes: dict[str, int]
    failures: list[str]

    @property
    def headline(self) -> Point:
        return self.sweep[self.headline_size]


def recording_folder() -> Path:
    """In a checkout, the package's own folder, to be committed. Elsewhere a folder of the user's."""
    if checkout() is not None:
        return SHIPPED
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "fla-book/measurements"


def save(measurement: Measurement) -> Path:
    path = recording_folder() / f"{measurement.name}.json"
    write_files({path: json.dumps({"format": FORMAT, **dataclasses.asdict(measurement)}, indent=1) + "\n"})
    return path


def read(path: Path) -> Measurement:
    try:
        fields = json.loads(path.read_bytes())
        if (version := fields.pop("format")) != FORMAT:
            raise MeasurementError(f"{path} has format {version}; this version of fla_book reads format {FORMAT}")
        fields["machine"] = Machine(**fields["machine"])
        fields["sweep"] = {int(size): Point(**point) for size, point in fields["sweep"].items()}
        fields["variants"] = {name: Point(**point) for name, point in fields["variants"].items()}
        measurement = Measurement(**fields)
        timed = measurement.headline.ms.keys()
        complete = timed & measurement.errors.keys() & measurement.peak_bytes.keys()
        if incomplete := {OURS, *timed} - complete:
            raise KeyError(min(incomplete))
        return measurement
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise MeasurementError(f"{path} is not a measurement: {error!r}") from error


def find(name: str) -> Path:
    """The user's own record if there is one, and otherwise the book's."""
    for folder in (recording_folder(), SHIPPED):
        if (path := folder / f"{name}.json").exists():
            return path
    raise NotRecordedError(f"{name} has not been recorded; on a GPU, run `fla-book bench --record {name}`")


def load(name: str) -> Measurement:
    return read(find(name))

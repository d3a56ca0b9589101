"""What a benchmark records."""

import dataclasses
from pathlib import Path

from fla_book.lab.records import Machine, fields_of, find

OURS = "fla_book"


@dataclasses.dataclass(frozen=True)
class Point:
    floor_ms: float
    ms: dict[str, float]  # by contender
    our_peak_bytes: int | None = None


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
    host_microseconds: dict[str, float] = dataclasses.field(default_factory=dict)  # for a step of decoding
    first_call_seconds: float | None = None

    @property
    def headline(self) -> Point:
        return self.sweep[self.headline_size]

    @property
    def fastest_peer(self) -> str | None:
        return min(self.peers, key=self.headline.ms.__getitem__, default=None)

    def time_per_token(self, point: Point) -> float:
        """Our time at another point, as a multiple of the headline's. The floor stands for the amount of work."""
        return (point.ms[OURS] / point.floor_ms) / (self.headline.ms[OURS] / self.headline.floor_ms)

    def memory_per_token(self, point: Point) -> float | None:
        if point.our_peak_bytes is None or not self.peak_bytes[OURS]:
            return None
        return (point.our_peak_bytes / point.floor_ms) / (self.peak_bytes[OURS] / self.headline.floor_ms)


def read(path: Path) -> Measurement:
    with fields_of(path, "a measurement") as fields:
        fields["sweep"] = {int(size): Point(**point) for size, point in fields["sweep"].items()}
        fields["variants"] = {name: Point(**point) for name, point in fields["variants"].items()}
        measurement = Measurement(**fields)
        timed = measurement.headline.ms.keys()
        complete = timed & measurement.errors.keys() & measurement.peak_bytes.keys()
        if incomplete := {OURS, *timed} - complete:
            raise KeyError(min(incomplete))
        return measurement


def load(name: str) -> Measurement:
    return read(find(name))

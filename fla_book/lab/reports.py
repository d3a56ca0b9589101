"""A measurement in words and tables, as Markdown, for notebooks, the site and the terminal alike."""

from collections.abc import Iterable, Sequence

from fla_book.lab.benchmarks import Benchmark, FasterThan, NearFloor, NearPeer
from fla_book.lab.fingerprint import fingerprint
from fla_book.lab.gradients import Function
from fla_book.lab.measurements import OURS, Machine, Measurement


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = [":--", *["--:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))


def caption(workload: Function, machine: Machine, code_hash: str) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in machine.versions.items())
    text = f"Measured on an {machine.card} with {versions}."
    if code_hash != fingerprint(workload):
        text += " **The kernels or the workload have changed since.**"
    return text


def _verdict_beside_peer(target: NearPeer | FasterThan, measurement: Measurement) -> str:
    ms, is_limit = measurement.headline.ms, isinstance(target, NearPeer)
    if is_limit:
        goal = f"at most {target.ratio:g} × the time of {target.peer}"
    else:
        goal = f"{target.ratio:g} × as fast as {target.peer or 'the best peer'}"
    peer = target.peer or min(measurement.peers, key=ms.__getitem__, default=None)
    if peer not in ms:
        return f"The target is {goal}, which was not timed."
    ratio = ms[OURS] / ms[peer] if is_limit else ms[peer] / ms[OURS]
    met, reached = ratio <= target.ratio if is_limit else ratio >= target.ratio, f"{ratio:.3f} ×"
    if target.memory_ratio is not None:
        ratio = measurement.peak_bytes[OURS] / measurement.peak_bytes[peer]
        goal += f", in at most {target.memory_ratio:g} × its memory"
        met, reached = met and ratio <= target.memory_ratio, f"{reached} and {ratio:.2f} ×"
    return f"The target is {goal}: {'met' if met else '**missed**'}, at {reached}."


def verdict(benchmark: Benchmark, measurement: Measurement) -> str:
    """How the headline time stands to the benchmark's target."""
    target, point = benchmark.target, measurement.headline
    if target is None:
        return ""
    if not isinstance(target, NearFloor):
        return _verdict_beside_peer(target, measurement)
    ratio = point.ms[OURS] / point.floor_ms
    outcome = "met" if ratio <= target.ratio else "**missed**"
    return f"The target is at most {target.ratio:g} × the floor: {outcome}, at {ratio:.3f} ×."


def report(benchmark: Benchmark, measurement: Measurement) -> str:
    point = measurement.headline
    rows = [
        (
            f"**{name}**" if name == OURS else name,
            f"{ms:.3f}",
            f"{ms / point.floor_ms:.2f}",
            f"{ms / point.ms[OURS]:.2f}",
            f"{measurement.peak_bytes[name] / 1e6:.0f}",
            "n/a" if measurement.errors[name] is None else f"{measurement.errors[name]:.1e}",
        )
        for name, ms in sorted(point.ms.items(), key=lambda item: item[1])
    ]
    header = (f"{measurement.axis} = {measurement.headline_size}", "ms", "× floor", "× ours", "MB", "error")
    notes = [f"The floor is {point.floor_ms:.3f} ms.", verdict(benchmark, measurement)]
    for name, variant in measurement.variants.items():
        cost = (variant.ms[OURS] / variant.floor_ms) / (point.ms[OURS] / point.floor_ms)
        notes.append(f"With {name}, a token costs {cost:.2f} × as much.")
    notes += [f"{failure}." for failure in measurement.failures]
    source = caption(benchmark.workload, measurement.machine, measurement.code_hash)
    return "\n\n".join([table(header, rows), " ".join(filter(None, notes)), source])

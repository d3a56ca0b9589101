"""Performance plots, drawn from GPU measurements and never from the interpreter."""

import collections
import itertools
from collections.abc import Mapping
from typing import Any

from fla_book.lab import measurements, timing
from fla_book.lab.benchmarks import Benchmark
from fla_book.lab.figures import COLOURS, INK, Picture, drawing
from fla_book.lab.measurements import OURS, Measurement
from fla_book.lab.records import Machine, NotRecordedError
from fla_book.lab.reports import report

PEER_COLOURS = {OURS: 0, "fla": 1, "torch.compile": 2, "eager": 3, "Liger": 4}
FAR_FROM_FLOOR = 4  # if nobody comes nearer, a linear axis would squash all the curves together


def _label_log_axis(axis: Any) -> None:
    low, high = axis.get_view_interval()
    steps = (1, 2, 5) if high > 10 * low else (1, 1.5, 2, 3, 5, 7) if high > 2 * low else (1, 1.2, 1.5, 2, 3, 5, 7, 9)
    ticks = [step * 10.0**power for power in range(-3, 5) for step in steps]
    ticks = [tick for tick in ticks if low <= tick <= high]
    axis.set_ticks(ticks, [f"{tick:g}" for tick in ticks])


def plot_sweep(title: str, measurement: Measurement) -> Picture:
    """Each contender's speed as a share of the GPU's limit, over the sweep."""
    picture = Picture(f"{title}: speed against {measurement.axis}")
    timed = collections.Counter(name for point in measurement.sweep.values() for name in point.ms)
    names = [name for name, sizes in timed.items() if sizes > 1 or name in PEER_COLOURS]
    free = itertools.cycle(sorted(set(range(len(COLOURS))) - {PEER_COLOURS.get(name) for name in names}))
    with drawing(picture, height=3.9) as axes:
        axes.axhline(100, color=INK, linestyle=":", linewidth=1.2, label="the floor")
        for name in names:
            shares = {size: 100 * at.floor_ms / at.ms[name] for size, at in measurement.sweep.items() if name in at.ms}
            colour = PEER_COLOURS[name] if name in PEER_COLOURS else next(free)
            axes.plot(
                list(shares),
                list(shares.values()),
                "o-" if name == OURS else ".-" if name in measurement.peers else ".--",
                color=COLOURS[colour],
                linewidth=2.4 if name == OURS else 1.4,
                zorder=3 if name == OURS else 2,
                label=name,
            )
        axes.set(xscale="log", xlabel=measurement.axis, ylabel="floor ÷ time, %", title=title)
        if all(min(at.ms.values()) > FAR_FROM_FLOOR * at.floor_ms for at in measurement.sweep.values()):
            axes.set_yscale("log")
            _label_log_axis(axes.yaxis)
        else:
            axes.set_ylim(0, None)
        axes.set_xticks(list(measurement.sweep), [f"{size:,}" for size in measurement.sweep])
        axes.minorticks_off()
        axes.grid(axis="y")
        axes.figure.legend(loc="outside lower center", ncols=3, columnspacing=1.2, handlelength=1.6)
    return picture


def plot_time_and_memory(title: str, measurement: Measurement) -> Picture:
    """Each contender as one point at the headline size. Our operator's versions share its colour."""
    picture = Picture(f"{title}: time against memory")
    point, markers = measurement.headline, itertools.cycle("s^vDPX")
    with drawing(picture, height=4.4) as axes:
        axes.axhline(point.floor_ms, color=INK, linestyle=":", linewidth=1.2, label="the floor")
        for name, ms in point.ms.items():
            is_version = name != OURS and name not in measurement.peers
            colour = COLOURS[0 if is_version else PEER_COLOURS.get(name, -1)]
            style = {"marker": next(markers), "markerfacecolor": "none"} if is_version else {"marker": "o"}
            axes.plot(measurement.peak_bytes[name] / 1e9, ms, linestyle="", color=colour, label=name, **style)
        axes.set(xscale="log", yscale="log", xlabel="peak memory, GB", ylabel="time, ms")
        axes.set_title(f"Time against memory at {measurement.axis} = {measurement.headline_size:,}")
        for axis in (axes.xaxis, axes.yaxis):
            _label_log_axis(axis)
        axes.minorticks_off()
        axes.grid()
        axes.figure.legend(loc="outside lower center", ncols=3, columnspacing=1.2, handlelength=1.6)
    return picture


def plot_roofline(machine: Machine, kernels: Mapping[str, float]) -> Picture:
    """The GPU's roofline, with a mark for each kernel at its flops per byte."""
    picture = Picture(f"The roofline of an {machine.card}")

    def teraflops(intensity: float) -> float:
        return min(intensity * machine.bytes_per_second, machine.flops_per_second) / 1e12

    with drawing(picture, height=3.2) as axes:
        corners = [0.1, machine.flops_per_second / machine.bytes_per_second, 1e4]
        axes.loglog(corners, [teraflops(each) for each in corners], color=COLOURS[0], linewidth=2.4)
        for name, intensity in kernels.items():
            axes.plot(intensity, teraflops(intensity), "o", color=COLOURS[1])
            side = {"ha": "center", "xytext": (4, -20)} if intensity > corners[1] else {"xytext": (8, -10)}
            axes.annotate(name, (intensity, teraflops(intensity)), textcoords="offset points", **side)
        axes.set(xlabel="flops per byte", ylabel="TFLOP/s at best", title=picture.description)
        axes.grid()
    return picture


def show(benchmark: Benchmark, *, measure: bool = False, memory: bool = False) -> None:
    """Show a benchmark's plot and table in a notebook: as recorded, or measured now on this machine's GPU.

    `memory` adds a plot of time against memory.
    """
    from IPython.display import Markdown, display

    try:
        measurement = timing.measure(benchmark) if measure else measurements.load(benchmark.name)
    except NotRecordedError as error:  # so that a new chapter can run before it has met a GPU
        print(error)
        return
    plots = [plot_sweep, plot_time_and_memory] if memory else [plot_sweep]
    display(*(plot(benchmark.title, measurement) for plot in plots), Markdown(report(benchmark, measurement)))

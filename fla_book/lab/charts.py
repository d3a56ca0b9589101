"""Plots of what an experiment or a training run found."""

from collections.abc import Mapping, Sequence

import numpy as np

from fla_book.lab.figures import COLOURS, INK, Picture, drawing

Curve = Sequence[Sequence[float]]  # pairs of a step and a loss


def plot_losses(
    title: str,
    runs: Mapping[str, Mapping[str, Curve]],
    to_beat: float,
    label: str = "bigram entropy",
    unit: str = "byte",
) -> Picture:
    """Each run has a "training" curve and a "held out" one, in nats. Later runs are drawn thinner, to hide nothing."""
    picture = Picture(title)
    with drawing(picture, height=3.9) as axes:
        for index, (name, curves) in enumerate(runs.items()):
            colour, is_first = COLOURS[index], index == 0
            training, held_out = (np.reshape(curves[kind], (-1, 2)).T for kind in ("training", "held out"))
            axes.plot(*training, color=colour, linewidth=2.2 if is_first else 0.9, label=f"{name}, training")
            axes.plot(*held_out, "o" if is_first else "x", color=colour, zorder=3, label=f"{name}, held out")
        axes.axhline(to_beat, color=INK, linestyle=":", linewidth=1.2, label=label)
        axes.set(xlabel="step", ylabel=f"nats for each {unit}", title=title, ylim=(0, None))
        axes.grid(axis="y")
        axes.figure.legend(loc="outside lower center", ncols=2, columnspacing=1.2, handlelength=1.6)
    return picture


def plot_bars(title: str, unit: str, series: Mapping[str, Mapping[str, float]]) -> Picture:
    """A row for each key of the first series, with a labelled bar for each series."""
    picture, rows, thickness = Picture(title), list(next(iter(series.values()))), 0.8 / len(series)
    with drawing(picture, height=1.1 + len(rows) * (0.14 + 0.17 * len(series))) as axes:
        for index, (name, values) in enumerate(series.items()):
            places = [row - 0.4 + (index + 0.5) * thickness for row in range(len(rows))]
            bars = axes.barh(places, [values[row] for row in rows], thickness, color=COLOURS[index], label=name)
            axes.bar_label(bars, fmt="%.1f", padding=3)
        axes.set_yticks(range(len(rows)), rows)
        axes.set(xlabel=unit, ylim=(len(rows) - 0.5, -0.5))
        axes.margins(x=0.12)
        axes.figure.suptitle(title, fontsize="medium")
        if len(series) > 1:
            axes.figure.legend(loc="outside lower center", ncols=len(series))
    return picture


def plot_lines(title: str, x_label: str, y_label: str, lines: Mapping[str, Sequence[float]]) -> Picture:
    """Each line's values against their index, on a logarithmic axis."""
    picture = Picture(title)
    with drawing(picture, height=3.3) as axes:
        for colour, (name, values) in zip(COLOURS, lines.items(), strict=False):
            axes.semilogy(values, color=colour, label=name)
        axes.set(xlabel=x_label, ylabel=y_label, title=title)
        axes.grid(axis="y")
        axes.figure.legend(loc="outside lower center", ncols=len(lines))
    return picture

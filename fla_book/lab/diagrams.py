"""Flow diagrams: steps in rows, with arrows that run straight down between them."""

import dataclasses
from collections.abc import Mapping, Sequence

from fla_book.lab.figures import INK, Picture, add_box, drawing

ROW_HEIGHT, BOX_HEIGHT = 1.0, 0.56


@dataclasses.dataclass(frozen=True)
class Step:
    """A box from `left` to `right`. Each of its `inputs` is an arrow's place and name, from whatever stands above."""

    label: str
    left: float
    right: float
    colour: int | None = None
    inputs: Mapping[float, str] = dataclasses.field(default_factory=dict)


def _bottom_of_source(rows_above: Sequence[Sequence[Step]], x: float) -> float:
    covering = [number for number, row in enumerate(rows_above) if any(step.left < x < step.right for step in row)]
    return max(covering, default=-1) * ROW_HEIGHT + BOX_HEIGHT


def draw_flow(description: str, rows: Sequence[Sequence[Step]]) -> Picture:
    """Rows of steps, to be read from the top."""
    picture = Picture(description)
    arrow = {"arrowstyle": "-|>", "color": INK, "linewidth": 0.9, "shrinkA": 0, "shrinkB": 0}
    with drawing(picture, height=0.56 * len(rows) + 0.1) as axes:
        for number, row in enumerate(rows):
            top = number * ROW_HEIGHT
            for step in row:
                width = step.right - step.left
                add_box(axes, (step.left, top), width, BOX_HEIGHT, step.colour)
                axes.text(step.left + width / 2, top + BOX_HEIGHT / 2, step.label, ha="center", va="center")
                for x, name in step.inputs.items():
                    axes.annotate("", (x, top), (x, _bottom_of_source(rows[:number], x)), arrowprops=arrow)
                    axes.annotate(name, (x, top), (5, 5), textcoords="offset points")
        widest = max(step.right for row in rows for step in row)
        axes.set(xlim=(-0.05, widest + 0.05), ylim=((len(rows) - 1) * ROW_HEIGHT + BOX_HEIGHT + 0.05, -0.5))
        axes.axis("off")
    return picture

"""A training run's folder: the model, its losses, and all that is needed to resume."""

import contextlib
import dataclasses
import fcntl
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fla_book.lab.charts import plot_losses
from fla_book.runtime import drafts_of, load_safely, save_atomically, write_files
from fla_book.tools.errors import ToolError
from fla_book.tools.language.settings import Settings

FORMAT = 1
MODEL, PROGRESS, TABLE, PLOT = "model.pth", "training.pt", "loss.csv", "loss.svg"


@dataclasses.dataclass
class Progress:
    settings: Settings
    text_sha256: str
    training: list[float] = dataclasses.field(default_factory=list)  # the loss of each step, before its update
    held_out: dict[int, float] = dataclasses.field(default_factory=dict)  # by the number of steps taken
    weights: dict[str, Any] = dataclasses.field(default_factory=dict)
    optimiser: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def done(self) -> int:
        return len(self.training)


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Keeps other runs out. The system drops the claim when the process ends, however it ends."""
    if folder.exists() and not folder.is_dir():
        raise ToolError(f"{folder} is a file; expected a folder for --out")
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ToolError(f"another run is training in {folder}; wait for it, or choose another --out") from None
        for name in (MODEL, PROGRESS, TABLE, PLOT):
            for left_by_a_kill in drafts_of(folder / name):
                left_by_a_kill.unlink()
        yield


def read_progress(folder: Path) -> Progress | None:
    path = folder / PROGRESS
    if not path.exists():
        if found := [name for name in (MODEL, TABLE, PLOT) if (folder / name).exists()]:
            raise ToolError(f"{folder} has a {found[0]}, but no {PROGRESS} to resume from; choose another --out")
        return None
    try:
        fields = load_safely(path)
    except ValueError as error:
        raise ToolError(f"cannot resume: {error}") from error
    try:
        if (version := fields.pop("format")) != FORMAT:
            raise ToolError(f"{path} has format {version}; this version of fla_book reads format {FORMAT}")
        return Progress(**fields | {"settings": Settings(**fields["settings"])})
    except (KeyError, TypeError, AttributeError) as error:
        raise ToolError(f"cannot resume: {path} was not written by `fla-book train`") from error


def write_progress(folder: Path, progress: Progress) -> None:
    save_atomically(vars(progress) | {"format": FORMAT, "settings": vars(progress.settings)}, folder / PROGRESS)


def write_results(folder: Path, progress: Progress, bigram_entropy: float) -> None:
    save_atomically(progress.weights, folder / MODEL)
    curves = {"training": dict(enumerate(progress.training)), "held out": progress.held_out}
    rows = [[step, *(curve.get(step, "") for curve in curves.values())] for step in range(progress.done + 1)]
    table = "step,training,held_out\n" + "".join(",".join(map(str, row)) + "\n" for row in rows)
    plot = plot_losses("Loss", {"RWKV-7": {name: list(each.items()) for name, each in curves.items()}}, bigram_entropy)
    write_files({folder / TABLE: table, folder / PLOT: plot.svg})

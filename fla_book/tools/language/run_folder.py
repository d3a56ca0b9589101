"""A training run's folder: the claim on it, and the file with all that is needed to resume."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from fla_book.runtime import drafts_of, load_safely, save_atomically
from fla_book.runtime.checkpoint_files import WEIGHTS_IN_A_FOLDER
from fla_book.tools.errors import ToolError
from fla_book.tools.language.settings import SAVE_EVERY, Settings

FORMAT = 3
FILES = MODEL, STATE, PROGRESS, TABLE, PLOT = "model.pth", "state.pth", "training.pt", "loss.csv", "loss.svg"


@dataclasses.dataclass
class Origin:
    """What a fine-tuning run started from."""

    checkpoint: str
    state: str | None
    sha256: str  # of the weights, so the same for any form of the file
    vocab_size: int
    inner_widths: list[int]
    has_time_state: bool
    state_only: bool
    held_out: float | None = None  # its loss, before any step


@dataclasses.dataclass
class Progress:
    settings: Settings
    text_sha256: str
    book: bytes | None = None  # the text itself, if it is the book's
    save_every: int = SAVE_EVERY
    training: list[float] = dataclasses.field(default_factory=list)  # the loss of each step, before its update
    held_out: dict[int, float] = dataclasses.field(default_factory=dict)  # by the number of steps taken
    weights: dict[str, Any] = dataclasses.field(default_factory=dict)
    optimiser: dict[str, Any] = dataclasses.field(default_factory=dict)
    best_step: int | None = None
    best_weights: dict[str, Any] = dataclasses.field(default_factory=dict)
    origin: Origin | None = None

    @property
    def is_state_only(self) -> bool:
        """If so, its weights are just `time_state`, and the checkpoint has the rest."""
        return self.origin is not None and self.origin.state_only

    @property
    def result(self) -> str:
        """The file that holds `kept_weights`."""
        return STATE if self.is_state_only else MODEL

    @property
    def done(self) -> int:
        return len(self.training)

    @property
    def is_finished(self) -> bool:
        return self.done == self.settings.steps

    @property
    def is_at_its_best(self) -> bool:
        """Whether the latest weights have a held-out loss, and it is lower than that of `best_weights`."""
        if self.done not in self.held_out:
            return False
        return self.best_step is None or self.held_out[self.done] < self.held_out[self.best_step]

    @property
    def awaits_evaluation(self) -> bool:
        """Whether a resumed run needs the held-out loss of its latest weights before anything else."""
        was_cut_short = self.is_finished and self.done not in self.held_out  # by lowering --steps
        has_lost_its_best = bool(self.held_out) and self.best_step is None  # in format 1
        return was_cut_short or has_lost_its_best

    @property
    def kept_weights(self) -> dict[str, Any]:
        """The best, or the latest until there is a held-out loss to choose by."""
        return self.weights if self.best_step is None else self.best_weights


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Keeps other runs out. The system drops the claim when the process ends, however it ends."""
    if folder.exists() and not folder.is_dir():
        raise ToolError(f"{folder} is a file; expected a folder for --out")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise ToolError(f"another run is training in {folder}; wait for it, or choose another --out") from None
    with lock:
        for name in FILES:
            for left_by_a_kill in drafts_of(folder / name):
                left_by_a_kill.unlink()
        yield


def _from_format_1(fields: dict[str, Any]) -> dict[str, Any]:
    """It has only the latest weights, so those are the best that there are."""
    done = len(fields["training"])
    if done not in fields["held_out"]:
        return fields
    return fields | {"best_step": done, "best_weights": fields["weights"]}


def read_progress(folder: Path) -> Progress | None:
    path = folder / PROGRESS
    if not path.exists():
        # A hub's weights would not be written over, but the folder would come to stand for the run's model.
        if found := [name for name in (*FILES, *WEIGHTS_IN_A_FOLDER) if (folder / name).exists()]:
            raise ToolError(f"{folder} has a {found[0]}, but no {PROGRESS} to resume from; choose another --out")
        return None
    try:
        fields = load_safely(path)
    except ValueError as error:
        raise ToolError(f"cannot resume: {error}") from error
    try:
        version = fields.pop("format")
        if version == 1:
            fields = _from_format_1(fields)
        elif version not in range(2, FORMAT + 1):
            raise ToolError(f"{path} has format {version}; this version of fla_book reads formats 1 to {FORMAT}")
        origin = Origin(**fields["origin"]) if fields.get("origin") else None
        return Progress(**fields | {"settings": Settings(**fields["settings"]), "origin": origin})
    except (KeyError, TypeError, AttributeError) as error:
        raise ToolError(f"cannot resume: {path} was not written by `fla-book train`") from error


def write_progress(folder: Path, progress: Progress) -> None:
    as_dictionaries = {"settings": vars(progress.settings), "origin": progress.origin and vars(progress.origin)}
    save_atomically(vars(progress) | as_dictionaries | {"format": FORMAT}, folder / PROGRESS)

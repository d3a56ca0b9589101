"""Opens the checkpoint and the tuned state that a command names. Each may be given as a run's folder."""

import shlex
from pathlib import Path
from typing import Any

from fla_book.ops.rwkv7.model import RWKV7
from fla_book.tools.errors import ToolError
from fla_book.tools.language.run_folder import MODEL, PROGRESS, STATE, read_progress


def model_path(path: Path) -> Path:
    """The model.pth of a run's folder. Any other folder is a model from the hub."""
    return path / MODEL if (path / MODEL).exists() or (path / PROGRESS).exists() else path


def state_path(path: Path) -> Path:
    return path / STATE if path.is_dir() else path


def with_state(checkpoint: str, folder: Path) -> str:
    """The words that name a tuned state and its model."""
    return shlex.join([checkpoint, "--state", str(folder)])


def _require_a_model(path: Path) -> None:
    if path.name == PROGRESS and path.with_name(MODEL).exists():
        raise ToolError(f"{path} is for resuming; name {path.parent} or its {MODEL}")
    if (path / STATE).exists() and (path / PROGRESS).exists() and not (path / MODEL).exists():
        progress = read_progress(path)
        if progress and progress.origin:
            words = with_state(progress.origin.checkpoint, path)
            raise ToolError(f"{path} holds only a tuned state; name its model too, as in `{words}`")


def open_model(path: Path, state: Path | None, **options: Any) -> RWKV7:
    """The `options` are those of `RWKV7.load`."""
    _require_a_model(path)
    remedy = ""
    if (path / PROGRESS).exists():
        remedy = f". Run the same `fla-book train` again, which writes it from {PROGRESS}"
    try:
        model = RWKV7.load(model_path(path), **options)
    except (ValueError, FileNotFoundError) as error:
        raise ToolError(f"{error}{remedy}") from error
    for name, weight in model.named_parameters():
        if not weight.isfinite().all():
            raise ToolError(f"{model_path(path)} cannot be used: its {name} holds NaN or infinity{remedy}")
    if state is not None:
        if state.is_dir() and not state_path(state).exists():
            raise ToolError(f"{state} has no {STATE}. Without --state-only, a run keeps its state in its {MODEL}")
        try:
            model.load_time_state(state_path(state))
        except ValueError as error:
            raise ToolError(str(error)) from error
        if not model.add_time_state().isfinite().all():
            raise ToolError(f"{state_path(state)} cannot be used: it holds NaN or infinity")
    return model

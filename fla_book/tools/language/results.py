"""What a run makes for its user: the model or state, and its losses' table and plot. All follow from its `Progress`."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import torch

from fla_book.lab.charts import plot_losses
from fla_book.ops.rwkv7.checkpoints import read_time_state
from fla_book.ops.rwkv7.model import RWKV7
from fla_book.runtime import write_files
from fla_book.tools.language.advice import Baseline
from fla_book.tools.language.run_folder import PLOT, PROGRESS, STATE, TABLE, Progress
from fla_book.tools.language.settings import BYTE_VOCABULARY


def weightless_model(progress: Progress) -> RWKV7:
    settings, origin = progress.settings, progress.origin
    sizes = settings.width, settings.layers, settings.head_size
    with torch.device("meta"):
        if origin is None:
            return RWKV7(BYTE_VOCABULARY, *sizes, kernels=False)
        model = RWKV7(origin.vocab_size, *sizes, kernels=False, inner_widths=origin.inner_widths)
    if origin.has_time_state:
        model.add_time_state()
    return model


def _write_model(folder: Path, progress: Progress) -> None:
    model = weightless_model(progress)
    model.load_state_dict(progress.kept_weights, strict=not progress.is_state_only, assign=True)
    save = model.save_time_state if progress.is_state_only else model.save
    save(folder / progress.result)


def _losses(folder: Path, progress: Progress, baseline: Baseline) -> dict[Path, str]:
    at_first = {0: baseline.loss} if progress.origin else {}
    curves = {"training": dict(enumerate(progress.training)), "held out": at_first | progress.held_out}
    rows = [[step, *(curve.get(step, "") for curve in curves.values())] for step in range(progress.done + 1)]
    table = "step,training,held_out\n" + "".join(",".join(map(str, row)) + "\n" for row in rows)
    runs = {"RWKV-7": {name: list(each.items()) for name, each in curves.items()}}
    plot = plot_losses("Loss", runs, baseline.loss, baseline.name, unit="token" if progress.origin else "byte")
    return {folder / TABLE: table, folder / PLOT: plot.svg}


def write_results(folder: Path, progress: Progress, baseline: Baseline) -> None:
    write_files(_losses(folder, progress, baseline))
    _write_model(folder, progress)


def _set_aside(path: Path) -> str:
    """Clears the way, and says what was there. It is kept, since it may be the user's own work."""
    if not path.exists():
        return f"{path} was missing."
    if path.is_file() and not path.stat().st_size:
        return f"{path} was empty."
    names = (path.with_stem(f"{path.stem}.old{number}") for number in itertools.count(1))
    aside = next(each for each in names if not each.exists())
    path.rename(aside)
    return f"{path} did not match the run, and is kept as {aside.name}."


def _usable_weights(path: Path) -> dict[str, torch.Tensor] | None:
    if not path.is_file():
        return None
    try:
        weights = {"time_state": read_time_state(path)} if path.name == STATE else RWKV7.load(path).state_dict()
    except ValueError:
        return None
    return weights if all(each.isfinite().all() for each in weights.values()) else None


def _are_equal(found: dict[str, torch.Tensor], expected: dict[str, torch.Tensor]) -> bool:
    return found.keys() == expected.keys() and all(found[name].equal(expected[name]) for name in expected)


def holds_another_model(folder: Path, progress: Progress) -> bool:
    """A sound one, such as the user has tuned further and saved in its place."""
    found = _usable_weights(folder / progress.result)
    return found is not None and not _are_equal(found, progress.kept_weights)


def repair_model(folder: Path, progress: Progress) -> Iterator[str]:
    """Makes model.pth or state.pth the run's own, and yields a sentence if it was not."""
    path = folder / progress.result
    if not progress.done:
        if path.exists():
            yield _set_aside(path)
        return
    found = _usable_weights(path)
    if found is None or not _are_equal(found, progress.kept_weights):
        finding = _set_aside(path)
        _write_model(folder, progress)
        yield f"{finding} It is written again from {PROGRESS}."


def repair_losses(folder: Path, progress: Progress, baseline: Baseline) -> Iterator[str]:
    """The same for the table and the plot."""
    for path, text in _losses(folder, progress, baseline).items():
        if not path.is_file() or path.read_bytes() != text.encode():
            finding = _set_aside(path)
            write_files({path: text})
            yield f"{finding} It is written again from {PROGRESS}."

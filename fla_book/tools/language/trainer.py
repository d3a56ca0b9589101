"""The loop of `fla-book train`. Each step of it is from the chapter on training."""

import contextlib
import copy
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

from fla_book.ops.rwkv7.generating import RWKV7, fitted
from fla_book.ops.rwkv7.training import (
    bigram_entropy,
    draw_windows,
    held_out_loss,
    make_optimiser,
    share_of_peak,
    split_text,
    spread_over_ranks,
    train_step,
)
from fla_book.tools.console import console, progress_bars
from fla_book.tools.errors import ToolError
from fla_book.tools.language import hardware, results, run_folder
from fla_book.tools.language.advice import advice
from fla_book.tools.language.processes import Ranks, joined_ranks, noted_signals
from fla_book.tools.language.settings import BYTE_VOCABULARY, WITH_KERNELS, WITHOUT_KERNELS
from fla_book.tools.language.starting import Start, starting_point
from fla_book.tools.language.text import read_files, text_of


def is_finite(state: Any) -> bool:
    """Whether every tensor in these nested dictionaries is."""
    if isinstance(state, Mapping):
        return all(map(is_finite, state.values()))
    return not isinstance(state, torch.Tensor) or bool(state.isfinite().all())


class Trainer:
    def __init__(self, start: Start, folder: Path, ranks: Ranks, kernels: bool, shard: bool) -> None:
        progress, settings = start.progress, start.progress.settings
        self.progress, self.settings, self.folder, self.ranks = progress, settings, folder, ranks
        self.saved_step = progress.done
        self.training, self.held_out = split_text(start.text)
        self.entropy = bigram_entropy(self.training, self.held_out)
        try:
            weightless = results.weightless_model(settings)
        except ValueError as error:
            raise ToolError(str(error)) from error
        self.size = sum(each.numel() for each in weightless.parameters())
        hardware.require_room(self.size, ranks, shard)

        torch.manual_seed(settings.seed)
        model = RWKV7(BYTE_VOCABULARY, settings.width, settings.layers, settings.head_size, kernels=kernels)
        model.to(ranks.device)
        self.model = spread_over_ranks(model, shard) if torch.distributed.is_initialized() else model
        self.optimiser = make_optimiser(model, settings.lr)
        if progress.done:
            self.require_sound_progress(weightless)
            self.restore()
        elif ranks.rank == 0:
            run_folder.write_progress(folder, progress)  # marks the results to come as this command's own

    def say(self, text: str) -> None:
        if self.ranks.rank == 0:
            with contextlib.suppress(OSError, SystemExit):  # a closed pipe or terminal must not cost any work
                console.print(text)

    def require_sound_progress(self, model: RWKV7) -> None:
        refusal = f"cannot resume from {self.folder / run_folder.PROGRESS}"
        try:
            fitted(self.progress.weights, model)
            fitted(self.progress.kept_weights, model)
        except ValueError as error:
            raise ToolError(f"{refusal}: {error}") from error
        if not is_finite(vars(self.progress)):
            raise ToolError(f"{refusal}: it holds NaN or infinity; start again, with another --out")

    def restore(self) -> None:
        own_groups = [dict(group) for group in self.optimiser.param_groups]
        # A copy, since torch renames and shards the entries of the dictionary that it is given.
        stored: Any = {"model_state_dict": dict(self.progress.weights), "optim_state_dict": self.progress.optimiser}
        set_state_dict(self.model, self.optimiser, **stored, options=StateDictOptions(full_state_dict=True))
        for group, own in zip(self.optimiser.param_groups, own_groups, strict=True):
            group["fused"] = own["fused"]  # this follows the device, which may be another one now
        self.optimiser.load_state_dict(self.optimiser.state_dict())  # moves the counters to where `fused` wants them

    def divergence(self, finding: str) -> ToolError:
        kept = f"The run stays as it was saved at step {self.saved_step}" if self.saved_step else "Nothing is saved"
        return ToolError(f"{finding} at step {self.progress.done}. {kept}; try a lower --lr, with another --out")

    def require_finite(self, loss: float) -> float:
        if not math.isfinite(loss):
            raise self.divergence(f"the loss is {loss}")
        return loss

    def save(self) -> None:
        progress, whole = self.progress, StateDictOptions(full_state_dict=True, cpu_offload=True)
        weights, optimiser = get_state_dict(self.model, self.optimiser, options=whole)  # empty, except on rank 0
        # A step's loss is from before its update, so it cannot vouch for these.
        if self.ranks.any(not (is_finite(weights) and is_finite(optimiser))):
            raise self.divergence("the weights or the optimiser's state hold NaN or infinity")
        progress.weights, progress.optimiser = weights, optimiser
        if progress.is_at_its_best:
            progress.best_step = progress.done
            progress.best_weights = copy.deepcopy(weights)  # on a CPU, these are the model's own tensors
        if self.ranks.rank == 0:
            results.write_results(self.folder, progress, self.entropy)
            run_folder.write_progress(self.folder, progress)  # last, so that the results are never behind it
        self.saved_step = progress.done

    def evaluate(self) -> None:
        done, settings = self.progress.done, self.settings
        own = held_out_loss(self.model, self.held_out, settings.batch // self.ranks.count, settings.length)
        (loss,) = self.ranks.mean(own)  # so that all ranks decide alike
        self.progress.held_out[done] = self.require_finite(loss)
        self.say(f"Step {done} of {settings.steps}: held-out loss {loss:.3f}")

    def step(self) -> float:
        step, settings = self.progress.done, self.settings
        windows = draw_windows(self.training, settings.batch, settings.length, settings.seed, step)
        own = windows.chunk(self.ranks.count)[self.ranks.rank]
        return train_step(self.model, self.optimiser, own, share_of_peak(step, settings.steps)).item()

    def run(self) -> None:
        """Until the last step, or a signal."""
        progress, stopping = self.progress, 0.0
        if self.ranks.rank == 0:
            for repair in results.repair_model(self.folder, progress):
                self.say(repair)
        with noted_signals() as signals, progress_bars(shown=self.ranks.rank == 0) as bars:
            bar = bars.add_task("Starting", total=self.settings.steps, completed=progress.done)
            if progress.awaits_evaluation:
                self.evaluate()
                self.save()
            while not progress.is_finished and not stopping:
                loss, stopping = self.ranks.mean(self.step(), len(signals))
                progress.training.append(self.require_finite(loss))
                bars.update(bar, completed=progress.done, description=f"Loss {loss:.3f}")
                if is_due := progress.done % progress.save_every == 0 or progress.is_finished:
                    self.evaluate()
                if is_due or stopping:
                    self.save()

    def conclude(self) -> None:
        """Makes sure of a finished run's results, and says what they are."""
        folder, progress, model = self.folder, self.progress, self.folder / run_folder.MODEL
        for repair in results.repair_losses(folder, progress, self.entropy):
            self.say(repair)
        if results.holds_another_model(folder, progress):
            self.say(f"{model} is not this run's model, and is left alone. Move it away to get the run's own again.")
        else:
            for repair in results.repair_model(folder, progress):
                self.say(repair)
            step = progress.best_step or progress.done
            self.say(f"The best model is in {model}: that of step {step}, at {progress.held_out[step]:.3f} held out.")
        self.say(f"The loss plot is in {folder / run_folder.PLOT}.")
        if next_time := advice(progress.training, progress.held_out, self.entropy):
            self.say(next_time)


def train(
    paths: Sequence[Path],
    folder: Path,
    asked: Mapping[str, Any],
    *,
    save_every: int | None,
    kernels: bool | None,
    shard: bool,
) -> bool:
    """Start or resume the run in `folder`. Returns whether it is finished."""
    files = read_files(paths)
    if not folder.exists():
        text_of(files)  # so that a refusal leaves no folder behind
    with joined_ranks() as ranks, run_folder.claimed(folder) if ranks.rank == 0 else contextlib.nullcontext():
        if shard and not torch.distributed.is_initialized():
            raise ToolError("--shard needs processes to share the model: start it with `torchrun -m fla_book train`")
        kernels = hardware.choose_kernels(kernels, ranks.device)
        defaults = WITH_KERNELS if hardware.suits_kernels(ranks.device) else WITHOUT_KERNELS
        start = starting_point(folder, files, asked, defaults)
        del files  # a second copy of the whole text
        progress, settings = start.progress, start.progress.settings
        if settings.batch % ranks.count:
            raise ToolError(f"--batch is {settings.batch}; expected a multiple of the {ranks.count} processes")
        progress.save_every = save_every or progress.save_every
        trainer = Trainer(start, folder, ranks, kernels, shard)

        trainer.say(hardware.way_taken(kernels, ranks.device, ranks.count))
        trainer.say(f"The model has {trainer.size:,} weights. A step takes {settings.batch} × {settings.length} bytes.")
        trainer.say(
            f"The text has {len(start.text):,} bytes. The loss to beat is its bigram entropy, {trainer.entropy:.3f}."
        )
        if progress.done:
            trainer.say(f"The run in {folder} has taken {progress.done} of its {settings.steps} steps.")
        if start.has_new_text:
            trainer.say(
                "It began on an earlier edition of the book, and goes on with this one, so its losses may jump."
            )

        if not progress.is_finished or progress.awaits_evaluation:
            trainer.run()
        if not progress.is_finished:
            trainer.say(f"Stopped and saved at step {progress.done}. Run the same command to go on.")
        elif ranks.rank == 0:
            trainer.conclude()
        return progress.is_finished

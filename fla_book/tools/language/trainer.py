"""The loop of `fla-book train`. Each step of it is from the chapter on training."""

import contextlib
import hashlib
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

from fla_book.ops.generating import RWKV7, fitted
from fla_book.ops.training import (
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
from fla_book.tools.language import run_folder
from fla_book.tools.language.processes import Ranks, joined_ranks, noted_signals
from fla_book.tools.language.run_folder import Progress
from fla_book.tools.language.settings import new_settings, read_text, require_enough, resumed_settings


class Trainer:
    def __init__(self, progress: Progress, text: bytes, folder: Path, ranks: Ranks, kernels: bool, shard: bool) -> None:
        self.progress, self.settings, self.folder, self.ranks = progress, progress.settings, folder, ranks
        self.training, self.held_out = split_text(text)
        self.entropy = bigram_entropy(self.training, self.held_out)
        torch.manual_seed(self.settings.seed)
        try:
            model = RWKV7(256, self.settings.width, self.settings.layers, self.settings.head_size, kernels=kernels)
        except ValueError as error:
            raise ToolError(str(error)) from error
        self.size = sum(each.numel() for each in model.parameters())
        model.to(ranks.device)
        self.model = spread_over_ranks(model, shard) if torch.distributed.is_initialized() else model
        self.optimiser = make_optimiser(model, self.settings.lr)
        if progress.done:
            self.require_weights_for(model)
            self.restore()
        elif ranks.rank == 0:
            run_folder.write_progress(folder, progress)  # marks the results to come as this command's own

    def say(self, text: str) -> None:
        if self.ranks.rank == 0:
            with contextlib.suppress(OSError, SystemExit):  # a closed pipe or terminal must not cost any work
                console.print(text)

    def require_weights_for(self, model: RWKV7) -> None:
        try:
            fitted(self.progress.weights, model)
        except ValueError as error:
            raise ToolError(f"cannot resume from {self.folder / run_folder.PROGRESS}: {error}") from error

    def restore(self) -> None:
        own_groups = [dict(group) for group in self.optimiser.param_groups]
        stored: Any = {"model_state_dict": self.progress.weights, "optim_state_dict": self.progress.optimiser}
        set_state_dict(self.model, self.optimiser, **stored, options=StateDictOptions(full_state_dict=True))
        for group, own in zip(self.optimiser.param_groups, own_groups, strict=True):
            group["fused"] = own["fused"]  # this follows the device, which may be another one now
        self.optimiser.load_state_dict(self.optimiser.state_dict())  # moves the counters to where `fused` wants them

    def save(self) -> None:
        whole = StateDictOptions(full_state_dict=True, cpu_offload=True)
        self.progress.weights, self.progress.optimiser = get_state_dict(self.model, self.optimiser, options=whole)
        if self.ranks.rank == 0:
            run_folder.write_results(self.folder, self.progress, self.entropy)
            run_folder.write_progress(self.folder, self.progress)  # last, so that the results are never behind it

    def require_finite(self, loss: float) -> float:
        if not math.isfinite(loss):
            raise ToolError(f"the loss is {loss} at step {self.progress.done}; try a lower --lr, with another --out")
        return loss

    def evaluate(self) -> None:
        done, settings = self.progress.done, self.settings
        loss = held_out_loss(self.model, self.held_out, settings.batch // self.ranks.count, settings.length)
        self.progress.held_out[done] = self.require_finite(loss)
        self.say(f"Step {done} of {settings.steps}: held-out loss {loss:.3f}")

    def step(self) -> float:
        step, settings = self.progress.done, self.settings
        windows = draw_windows(self.training, settings.batch, settings.length, settings.seed, step)
        own = windows.chunk(self.ranks.count)[self.ranks.rank]
        return train_step(self.model, self.optimiser, own, share_of_peak(step, settings.steps)).item()

    def run(self, save_every: int) -> bool:
        """Returns whether the last step was reached."""
        progress, steps, stopping = self.progress, self.settings.steps, 0.0
        with noted_signals() as signals, progress_bars(shown=self.ranks.rank == 0) as bars:
            bar = bars.add_task("Starting", total=steps, completed=progress.done)
            if progress.done == steps and not (self.folder / run_folder.MODEL).exists():
                self.save()
            while progress.done < steps and not stopping:
                loss, stopping = self.ranks.mean(self.step(), len(signals))
                progress.training.append(self.require_finite(loss))
                bars.update(bar, completed=progress.done, description=f"Loss {loss:.3f}")
                if is_due := progress.done % save_every == 0 or progress.done == steps:
                    self.evaluate()
                if is_due or stopping:
                    self.save()
        return progress.done == steps


def starting_point(folder: Path, text: bytes, asked: Mapping[str, Any], ranks: Ranks) -> Progress:
    digest, progress = hashlib.sha256(text).hexdigest(), run_folder.read_progress(folder)
    if progress is None or not progress.done:
        progress = Progress(new_settings(asked, ranks.device.type == "cuda"), digest)
    elif progress.text_sha256 != digest:
        raise ToolError(f"the run in {folder} began on another text; name the same files, or choose another --out")
    else:
        progress.settings = resumed_settings(progress.settings, asked, progress.done)
    require_enough(text, progress.settings.length)
    if progress.settings.batch % ranks.count:
        raise ToolError(f"--batch is {progress.settings.batch}; expected a multiple of the {ranks.count} processes")
    return progress


def train(
    files: Sequence[Path], folder: Path, asked: Mapping[str, Any], *, save_every: int, kernels: bool | None, shard: bool
) -> bool:
    """Start or resume the run in `folder`. Returns whether it is finished."""
    text = read_text(files)
    with joined_ranks() as ranks, run_folder.claimed(folder) if ranks.rank == 0 else contextlib.nullcontext():
        if shard and not torch.distributed.is_initialized():
            raise ToolError("--shard needs processes to share the model: start it with `torchrun -m fla_book train`")
        on_gpu, progress = ranks.device.type == "cuda", starting_point(folder, text, asked, ranks)
        kernels = on_gpu if kernels is None else kernels
        trainer, settings = Trainer(progress, text, folder, ranks, kernels, shard), progress.settings

        path = "the Triton kernels" if kernels else "the PyTorch path"
        if on_gpu:
            trainer.say(f"Training with {path}, on {ranks.count} × {torch.cuda.get_device_name()}.")
        else:
            trainer.say(f"There is no GPU, so this uses {path}{', interpreted and very slowly' if kernels else ''}.")
        trainer.say(f"The model has {trainer.size:,} weights. A step takes {settings.batch} × {settings.length} bytes.")
        trainer.say(f"The text has {len(text):,} bytes. The loss to beat is its bigram entropy, {trainer.entropy:.3f}.")
        if progress.done:
            trainer.say(f"The run in {folder} has taken {progress.done} of its {settings.steps} steps.")

        if is_finished := trainer.run(save_every):
            if progress.held_out.get(progress.done, 0) >= trainer.entropy:
                trainer.say("The model has not beaten the bigram entropy. Try more text, more --steps or another --lr.")
            trainer.say(
                f"The model is in {folder / run_folder.MODEL}, and its loss plot in {folder / run_folder.PLOT}."
            )
        else:
            trainer.say(f"Stopped and saved at step {progress.done}. Run the same command to go on.")
        return is_finished

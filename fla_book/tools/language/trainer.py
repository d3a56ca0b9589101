"""The loop of `fla-book train`. Each step of it is from the chapters on training and fine-tuning."""

import contextlib
import copy
import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

from fla_book.ops.rwkv7.checkpoints import fitted
from fla_book.ops.rwkv7.model import RWKV7
from fla_book.ops.rwkv7.training import make_optimiser, share_of_peak, spread_over_ranks, train_step
from fla_book.tools.console import console, progress_bars
from fla_book.tools.errors import ToolError
from fla_book.tools.language import fine_tuning, hardware, results, run_folder
from fla_book.tools.language.advice import Baseline, advice
from fla_book.tools.language.corpora import ByteText
from fla_book.tools.language.documents import is_jsonl
from fla_book.tools.language.opening import with_state
from fla_book.tools.language.processes import Ranks, joined_ranks, noted_signals
from fla_book.tools.language.settings import BYTE_VOCABULARY, WITH_KERNELS, WITHOUT_KERNELS
from fla_book.tools.language.starting import Request, Start, from_scratch
from fla_book.tools.language.text import TextFile, read_files


@dataclasses.dataclass(frozen=True)
class Means:
    """How a run is carried out. Unlike its settings, these may change when it is resumed."""

    save_every: int | None
    kernels: bool | None
    checkpointing: bool
    shard: bool


def is_finite(state: Any) -> bool:
    """Whether every tensor in these nested dictionaries is."""
    if isinstance(state, Mapping):
        return all(map(is_finite, state.values()))
    return not isinstance(state, torch.Tensor) or bool(state.isfinite().all())


class Trainer:
    def __init__(self, start: Start, folder: Path, ranks: Ranks, means: Means) -> None:
        progress, settings = start.progress, start.progress.settings
        self.progress, self.settings, self.corpus = progress, settings, start.corpus
        self.folder, self.ranks, self.saved_step = folder, ranks, progress.done
        try:
            weightless = results.weightless_model(progress)
        except ValueError as error:
            raise ToolError(str(error)) from error
        trained = {"time_state": weightless.add_time_state()} if progress.is_state_only else weightless.state_dict()
        self.size = sum(each.numel() for each in weightless.parameters())
        self.trained_size = sum(each.numel() for each in trained.values())
        remedy = "use --state-only, or --shard over more GPUs" if progress.origin else "lower --width or --layers"
        hardware.require_room(self.trained_size, self.size - self.trained_size, ranks, means.shard, remedy)
        if progress.done:
            self.require_sound_progress(trained)

        model = self.first_model(start, weightless).to(ranks.device)
        model.kernels, model.checkpointing = bool(means.kernels), means.checkpointing
        for name, weight in model.named_parameters():
            weight.requires_grad_(name in trained)
        self.model = spread_over_ranks(model, means.shard) if torch.distributed.is_initialized() else model
        self.optimiser = make_optimiser(model, settings.lr)
        if progress.done:
            self.restore()
        elif ranks.rank == 0:
            run_folder.write_progress(folder, progress)  # marks the results to come as this command's own

    def first_model(self, start: Start, weightless: RWKV7) -> RWKV7:
        settings = self.settings
        if start.model is not None:
            return start.model
        if self.progress.done:
            return weightless.to_empty(device="cpu")  # `restore` fills it
        torch.manual_seed(settings.seed)
        return RWKV7(BYTE_VOCABULARY, settings.width, settings.layers, settings.head_size)

    @property
    def baseline(self) -> Baseline:
        if isinstance(self.corpus, ByteText):
            return Baseline("bigram entropy", self.corpus.entropy)
        assert self.progress.origin is not None
        assert self.progress.origin.held_out is not None  # measured before the first step
        return Baseline("checkpoint's held-out loss", self.progress.origin.held_out)

    def whole_state(self, cpu_offload: bool = False) -> StateDictOptions:
        """The frozen weights are left to the checkpoint."""
        is_partial = self.progress.is_state_only
        return StateDictOptions(
            full_state_dict=True, ignore_frozen_params=is_partial, strict=not is_partial, cpu_offload=cpu_offload
        )

    def say(self, text: str) -> None:
        if self.ranks.rank == 0:
            with contextlib.suppress(OSError, SystemExit):  # a closed pipe or terminal must not cost any work
                console.print(text)

    def require_sound_progress(self, trained: Mapping[str, torch.Tensor]) -> None:
        refusal = f"cannot resume from {self.folder / run_folder.PROGRESS}"
        try:
            fitted(self.progress.weights, trained)
            fitted(self.progress.kept_weights, trained)
        except ValueError as error:
            raise ToolError(f"{refusal}: {error}") from error
        if not is_finite(vars(self.progress)):
            raise ToolError(f"{refusal}: it holds NaN or infinity; start again, with another --out")

    def restore(self) -> None:
        own_groups = [dict(group) for group in self.optimiser.param_groups]
        # A copy, since torch renames and shards the entries of the dictionary that it is given.
        stored: Any = {"model_state_dict": dict(self.progress.weights), "optim_state_dict": self.progress.optimiser}
        set_state_dict(self.model, self.optimiser, **stored, options=self.whole_state())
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
        progress, whole = self.progress, self.whole_state(cpu_offload=True)
        weights, optimiser = get_state_dict(self.model, self.optimiser, options=whole)  # empty, except on rank 0
        # A step's loss is from before its update, so it cannot vouch for these.
        if self.ranks.any(not (is_finite(weights) and is_finite(optimiser))):
            raise self.divergence("the weights or the optimiser's state hold NaN or infinity")
        progress.weights, progress.optimiser = weights, optimiser
        if progress.is_at_its_best:
            progress.best_step = progress.done
            progress.best_weights = copy.deepcopy(weights)  # on a CPU, these are the model's own tensors
        if self.ranks.rank == 0:
            results.write_results(self.folder, progress, self.baseline)
            run_folder.write_progress(self.folder, progress)  # last, so that the results are never behind it
        self.saved_step = progress.done

    def held_out_loss(self) -> float:
        (loss,) = self.ranks.mean(self.corpus.held_out_loss(self.model, self.ranks))  # so that all ranks decide alike
        return loss

    def evaluate_origin(self, origin: run_folder.Origin) -> None:
        origin.held_out = self.held_out_loss()
        if not math.isfinite(origin.held_out):
            raise ToolError(f"{origin.checkpoint} cannot be fine-tuned: its own loss is {origin.held_out}")
        self.say(f"The loss to beat is the checkpoint's own, {origin.held_out:.3f} held out.")

    def evaluate(self) -> None:
        done = self.progress.done
        self.progress.held_out[done] = loss = self.require_finite(self.held_out_loss())
        self.say(f"Step {done} of {self.settings.steps}: held-out loss {loss:.3f}")

    def step(self) -> float:
        step = self.progress.done
        loss = self.corpus.loss(self.model, step, self.ranks)
        return train_step(self.model, self.optimiser, loss, share_of_peak(step, self.settings.steps)).item()

    def run(self) -> None:
        """Until the last step, or a signal."""
        progress, stopping = self.progress, 0.0
        if is_first := self.ranks.rank == 0:
            for repair in results.repair_model(self.folder, progress):
                self.say(repair)
        with noted_signals(shown=is_first) as signals, progress_bars(shown=is_first) as bars:
            bar = bars.add_task("Starting", total=self.settings.steps, completed=progress.done)
            if progress.origin and not progress.done:
                self.evaluate_origin(progress.origin)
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
        folder, progress = self.folder, self.progress
        path, kind = folder / progress.result, "state" if progress.is_state_only else "model"
        for repair in results.repair_losses(folder, progress, self.baseline):
            self.say(repair)
        if results.holds_another_model(folder, progress):
            self.say(f"{path} is not this run's {kind}, and is left alone. Move it away to get the run's own again.")
        else:
            for repair in results.repair_model(folder, progress):
                self.say(repair)
            step = progress.best_step or progress.done
            self.say(f"The best {kind} is in {path}: that of step {step}, at {progress.held_out[step]:.3f} held out.")
        if progress.origin and progress.is_state_only:
            self.say(f"To use it: fla-book generate {with_state(progress.origin.checkpoint, folder)}")
        self.say(f"The loss plot is in {folder / run_folder.PLOT}.")
        if next_time := advice(progress.training, progress.held_out, self.baseline):
            self.say(next_time)


def starting_point(request: Request, files: Sequence[TextFile], device: torch.device) -> Start:
    stored, suits_kernels = run_folder.read_progress(request.folder), hardware.suits_kernels(device)
    # Until a step is saved, a command may start afresh. But one with no --from leans on the run for its checkpoint.
    if stored and not stored.done and (request.checkpoint or not stored.origin):
        stored = None
    if stored and stored.origin:
        return fine_tuning.resumed_tuning(request, stored, stored.origin, files)
    if request.checkpoint is None:
        if request.state_only:
            raise ToolError("--state-only needs --from, the checkpoint whose state is to be tuned")
        return from_scratch(request, stored, files, WITH_KERNELS if suits_kernels else WITHOUT_KERNELS)
    if stored:
        raise ToolError(f"the run in {request.folder} began with no --from; leave that out, or choose another --out")
    return fine_tuning.new_tuning(request, request.checkpoint, files, suits_kernels)


def train(paths: Sequence[Path], request: Request, means: Means) -> bool:
    """Start or resume the run in the request's folder. Returns whether it is finished."""
    folder = request.folder
    if request.state and not request.checkpoint:
        raise ToolError("--state needs --from, the checkpoint that it was tuned for")
    fine_tuning.require_apart(folder, request.checkpoint, request.state)
    files = read_files(paths)
    with joined_ranks() as ranks, contextlib.ExitStack() as claim:
        if means.shard and not torch.distributed.is_initialized():
            raise ToolError("--shard needs processes to share the model: start it with `torchrun -m fla_book train`")
        means = dataclasses.replace(means, kernels=hardware.choose_kernels(means.kernels, ranks.device))
        # A new run is checked before its folder is made, so that a refusal leaves none behind.
        start = None if folder.exists() else starting_point(request, files, ranks.device)
        if ranks.rank == 0:
            claim.enter_context(run_folder.claimed(folder))
        if start is None or (folder / run_folder.PROGRESS).exists():
            start = starting_point(request, files, ranks.device)
        has_jsonl = any(map(is_jsonl, files))
        del files  # a second copy of the whole text
        progress, settings = start.progress, start.progress.settings
        if settings.batch % ranks.count:
            raise ToolError(f"--batch is {settings.batch}; expected a multiple of the {ranks.count} processes")
        progress.save_every = means.save_every or progress.save_every
        trainer = Trainer(start, folder, ranks, means)

        trainer.say(hardware.way_taken(bool(means.kernels), ranks.device, ranks.count))
        of_which = f", of which the state's {trainer.trained_size:,} are trained" if progress.is_state_only else ""
        trainer.say(f"The model has {trainer.size:,} weights{of_which}. {start.corpus.describe()}")
        if has_jsonl and not progress.origin:
            trainer.say("The JSON is read as it stands, braces and all. Only a run with --from reads documents.")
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

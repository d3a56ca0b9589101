"""What a run learns from: windows of one long text, or packed documents. Each gives a step's loss, and the held-out."""

import math
from collections.abc import Sequence

from torch import Tensor, nn

from fla_book.ops.rwkv7.documents import Epochs, count_targets, loss_in_batches, packed_loss
from fla_book.ops.rwkv7.training import bigram_entropy, draw_windows, held_out_loss, loss_on, split_text
from fla_book.tools.language.processes import Ranks
from fla_book.tools.language.settings import Settings

HELD_OUT_BATCHES = 16


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


class ByteText:
    def __init__(self, text: bytes, settings: Settings) -> None:
        self.settings = settings
        self.training, self.held_out = split_text(text)
        self.entropy = bigram_entropy(self.training, self.held_out)

    def describe(self) -> str:
        size, settings = len(self.training) + len(self.held_out), self.settings
        return (
            f"A step takes {settings.batch} × {settings.length} bytes.\n"
            f"The text has {size:,} bytes. The loss to beat is its bigram entropy, {self.entropy:.3f}."
        )

    def loss(self, model: nn.Module, step: int, ranks: Ranks) -> Tensor:
        settings = self.settings
        windows = draw_windows(self.training, settings.batch, settings.length, settings.seed, step)
        return loss_on(model, windows.chunk(ranks.count)[ranks.rank])

    def held_out_loss(self, model: nn.Module, ranks: Ranks) -> float:
        return held_out_loss(model, self.held_out, self.settings.batch // ranks.count, self.settings.length)


class Documents:
    def __init__(self, count: int, training: Sequence[Tensor], held_out: Sequence[Tensor], settings: Settings) -> None:
        self.count = count  # of the documents, before they were cut into sequences
        self.settings, self.step_targets = settings, settings.batch * settings.length
        self.epochs = Epochs(training, settings.seed)
        self.held_out_targets = count_targets(held_out)
        self.scored = held_out[:: math.ceil(self.held_out_targets / (HELD_OUT_BATCHES * self.step_targets))]

    def describe(self) -> str:
        settings, targets = self.settings, self.epochs.targets
        return (
            f"A step takes about {settings.batch} × {settings.length} tokens.\n"
            f"The files hold {_counted(self.count, 'document')}. "
            f"There are {targets:,} tokens to train on, in {_counted(len(self.epochs.sequences), 'sequence')}, and "
            f"{self.held_out_targets:,} held out. "
            f"The run takes {_counted(settings.steps, 'step')}, "
            f"or {settings.steps * self.step_targets / targets:,.2f} epochs."
        )

    def loss(self, model: nn.Module, step: int, ranks: Ranks) -> Tensor:
        """This rank's, weighted so that the mean over the ranks is the mean over all the step's targets."""
        share = self.step_targets // ranks.count
        start = step * self.step_targets + ranks.rank * share
        sequences = self.epochs.starting_within(start, start + share)
        (mean_count,) = ranks.mean(count := count_targets(sequences))
        return packed_loss(model, sequences) * (count / mean_count)

    def held_out_loss(self, model: nn.Module, ranks: Ranks) -> float:
        return loss_in_batches(model, self.scored, self.step_targets // ranks.count)

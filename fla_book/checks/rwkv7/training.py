# Extracted from chapters/6_models/05_training.py. Edit there, and run `fla-book extract`.
"""For checks and benchmarks. The steps of a training run."""

import copy
import hashlib
import math
from typing import Any

import torch
from torch import Tensor

from fla_book import lab
from fla_book.ops.rwkv7.generating import GeneratingModel
from fla_book.ops.rwkv7.language_model import LanguageModel
from fla_book.ops.rwkv7.training import bigram_entropy, draw_windows, held_out_loss, loss_on, make_optimiser
from fla_book.ops.rwkv7.training import share_of_peak, split_text, train_step


def losses_on_one_batch(model: LanguageModel, windows: Tensor, steps: int) -> Tensor:
    optimiser = make_optimiser(model, 3e-3)
    return torch.stack([train_step(model, optimiser, loss_on(model, windows), 1) for _ in range(steps)])


@lab.check()
def kernels_train_like_the_reference() -> None:
    model = LanguageModel(256, 16, 2, 16).to(lab.DEVICE)
    plain, windows = copy.deepcopy(model), torch.tensor([list(b"kernels, kernels")])
    plain.kernels = False
    losses, expected = losses_on_one_batch(model, windows, 4), losses_on_one_batch(plain, windows, 4)
    lab.assert_close(losses, expected, tolerance=5e-3 if losses.is_cuda else 1e-4)
    assert (losses.diff() < -0.01).all(), losses


@lab.check(lab.case(text=b"abababab", nats=0), lab.case(text=b"aabbaabba", nats=math.log(2)))
def bigram_entropy_is_right(text: bytes, nats: float) -> None:
    assert math.isclose(bigram_entropy(torch.tensor(list(text), dtype=torch.uint8)), nats, abs_tol=1e-12)


def train(
    model: LanguageModel, training: Tensor, held_out: Tensor, steps: int, B: int, T: int, lr: float
) -> dict[str, Any]:
    optimiser = make_optimiser(model, lr)
    curves: dict[str, Any] = {"training": [], "held out": []}
    for step in range(steps):
        windows = draw_windows(training, B, T, 0, step)
        loss = train_step(model, optimiser, loss_on(model, windows), share_of_peak(step, steps))
        curves["training"].append([step, round(loss.item(), 4)])
        if (step + 1) % 50 == 0:
            curves["held out"].append([step + 1, round(held_out_loss(model, held_out, B, T), 4)])
    return curves


@lab.experiment("Training on the book's text, with the kernels and without")
def training_run() -> dict[str, Any]:
    text, model = lab.book_text(), GeneratingModel(256, 256, 4).to(lab.DEVICE)
    plain, parts = copy.deepcopy(model), split_text(text)
    plain.kernels = False
    runs = {name: train(each, *parts, 400, 32, 256, 3e-3) for name, each in {"plain": plain, "kernels": model}.items()}
    prompts = b"# The backward pass ", b"@jit\ndef "
    written = [model.bfloat16().generate(each, 240, temperature=0.8, top_p=0.9).tolist() for each in prompts]
    return {
        "text": {"bytes": len(text), "sha256": hashlib.sha256(text).hexdigest()},
        "bigram entropy": round(bigram_entropy(*parts), 4),
        "bigram entropy, held out": round(bigram_entropy(parts[1]), 4),
        "runs": runs,
        "samples": [bytes(each).decode(errors="replace") for each in written],
    }

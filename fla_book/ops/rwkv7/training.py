# Extracted from chapters/6_models/05_training.py. Edit there, and run `fla-book extract`.
"""The steps of a training run."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from fla_book.ops.rwkv7.language_model import LanguageModel


def split_text(text: bytes) -> tuple[Tensor, Tensor]:
    """The bytes to train on, and those held out."""
    tokens, cut = torch.frombuffer(bytearray(text), dtype=torch.uint8), len(text) - len(text) // 10
    return tokens[:cut], tokens[cut:]


def bigram_entropy(*texts: Tensor) -> float:
    n, piece = torch.zeros(256 * 256, dtype=torch.float64), 2**24
    for text in texts:
        for i, j in zip(text[:-1].split(piece), text[1:].split(piece), strict=True):
            n += (256 * i.long() + j).bincount(minlength=256 * 256)
    n = n.view(256, 256)
    return abs(torch.xlogy(n, n / n.sum(1, keepdim=True).clamp(min=1)).sum().item()) / n.sum().item()


def draw_windows(text: Tensor, B: int, T: int, seed: int, step: int) -> Tensor:
    starts = np.random.default_rng([seed, step]).integers(len(text) - T, size=B)
    return text.unfold(0, T + 1, 1)[torch.from_numpy(starts)]


def has_bfloat16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def loss_on(model: nn.Module, windows: Tensor) -> Tensor:
    windows = windows.to(next(model.parameters()).device).long()
    with torch.autocast("cuda", torch.bfloat16, enabled=has_bfloat16(windows.device)):
        return model(windows[:, :-1], targets=windows[:, 1:])[0]


def held_out_loss(model: nn.Module, text: Tensor, B: int, T: int) -> float:
    """Always on the same windows: up to 16 batches, evenly spread over the text."""
    windows = text.unfold(0, T + 1, T)
    windows = windows[:: math.ceil(len(windows) / (16 * B))]
    with torch.no_grad():
        return sum(len(batch) * loss_on(model, batch).item() for batch in windows.split(B)) / len(windows)


def make_optimiser(model: LanguageModel, lr: float) -> torch.optim.Optimizer:
    groups = []
    for group in model.parameter_groups(lr):
        if trained := [each for each in group["params"] if each.requires_grad]:
            groups.append(group | {"params": trained, "peak_lr": group["lr"]})
    return torch.optim.AdamW(groups, betas=(0.9, 0.99), eps=1e-18, fused=model.emb.weight.is_cuda)


def share_of_peak(step: int, steps: int) -> float:
    return min((step + 1) / 10, 1) * (0.55 + 0.45 * math.cos(math.pi * step / steps))


def train_step(model: nn.Module, optimiser: torch.optim.Optimizer, loss: Tensor, share: float) -> Tensor:
    """Updates the weights, and returns the loss from before that."""
    for group in optimiser.param_groups:
        group["lr"] = share * group["peak_lr"]
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimiser.step()
    optimiser.zero_grad()
    return loss.detach()


def spread_over_ranks(model: LanguageModel, shard: bool) -> nn.Module:
    """The module to call. Make the optimiser after this, since sharding replaces the weights."""
    from torch.distributed.fsdp import fully_shard  # slow to import

    if not shard:
        return nn.parallel.DistributedDataParallel(model)
    ranks = torch.distributed.get_world_size()
    mesh = torch.distributed.device_mesh.init_device_mesh(model.emb.weight.device.type, (ranks,))
    for unit in (*model.blocks, model):
        fully_shard(unit, mesh=mesh)
    return model

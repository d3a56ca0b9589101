# Extracted from chapters/5_layers_and_losses/01_dropout.py. Edit there, and run `fla-book extract`.
"""Dropout from counter-based random numbers."""

import torch
from torch import Tensor

from fla_book.runtime import cdiv, jit
from fla_book.runtime.stand_ins import tl

WORD = 2**32 - 1


def multiply_words(word: Tensor, constant: int) -> tuple[Tensor, Tensor]:
    """The high and the low half of the 64-bit product."""
    lower = word * (constant & 0xFFFF)
    upper = word * (constant >> 16) + (lower >> 16)
    return upper >> 16, (upper & 0xFFFF) << 16 | lower & 0xFFFF


def philox(seed: Tensor, counter: list[Tensor], rounds: int = 10) -> list[Tensor]:
    """Four words of random bits, from a 64-bit seed and four words of counter."""
    c0, c1, c2, c3 = counter
    key0, key1 = seed & WORD, seed >> 32 & WORD
    for _ in range(rounds):
        high0, low0 = multiply_words(c0, 0xD2511F53)
        high2, low2 = multiply_words(c2, 0xCD9E8D57)
        c0, c1, c2, c3 = high2 ^ c1 ^ key0, low2, high0 ^ c3 ^ key1, low0
        key0, key1 = (key0 + 0x9E3779B9) & WORD, (key1 + 0xBB67AE85) & WORD
    return [c0, c1, c2, c3]


def threshold_and_gain(p: float) -> tuple[int, float]:
    return round(p * 2**16), 0.0 if p == 1 else 1 / (1 - p)


def keep_mask_ref(seed: Tensor, T: int, D: int, p: float) -> Tensor:
    """`[T, D]`, True where an element is kept."""
    t, group = torch.arange(T, device=seed.device)[:, None], torch.arange(cdiv(D, 8), device=seed.device)
    words = philox(seed, [group, t & WORD, t >> 32, 0 * group])
    draws = torch.stack([half for word in words for half in (word & 0xFFFF, word >> 16)], dim=-1)
    return draws.flatten(1)[:, :D] >= threshold_and_gain(p)[0]


def draw_seed(device: torch.device) -> Tensor:
    return torch.randint(2**63 - 1, (1,), device=device)


@jit
def keep_mask(seed_ptr: tl.tensor, t: tl.tensor, d: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    t, d = tl.broadcast(t, d)
    group = (d // 8).to(tl.uint32)
    w0, w1, w2, w3 = tl.philox(tl.load(seed_ptr), group, t.to(tl.uint32), (t >> 32).to(tl.uint32), 0 * group)
    word = tl.where(d & 4 == 0, tl.where(d & 2 == 0, w0, w1), tl.where(d & 2 == 0, w2, w3))
    draw = tl.where(d & 1 == 0, word & 0xFFFF, word >> 16)
    return draw.to(tl.int32) >= threshold

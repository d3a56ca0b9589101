# Extracted from chapters/5_layers_and_losses/01_dropout.py. Edit there, and run `fla-book extract`.
"""For checks and benchmarks. Dropout from counter-based random numbers."""

import math

import torch
from torch import Tensor

from fla_book import lab
from fla_book.ops.layers.dropout import draw_seed, keep_mask, keep_mask_ref, philox, threshold_and_gain
from fla_book.runtime import cdiv, jit
from fla_book.runtime.stand_ins import tl


@jit
def dropout_kernel(
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    seed_ptr: tl.tensor,
    threshold: tl.int32,
    gain: tl.float32,
    T: tl.int64,
    D: tl.constexpr,
    BT: tl.constexpr,
    BD: tl.constexpr,
) -> None:
    t = tl.program_id(0).to(tl.int64) * BT + tl.arange(0, BT)[:, None]
    d = tl.program_id(1) * BD + tl.arange(0, BD)[None, :]
    inside = (t < T) & (d < D)
    x = tl.load(x_ptr + t * D + d, mask=inside).to(tl.float32)
    tl.store(y_ptr + t * D + d, x * tl.where(keep_mask(seed_ptr, t, d, threshold), gain, 0), mask=inside)


def dropout(x: Tensor, seed: Tensor, p: float, tile: tuple[int, int] = (32, 128)) -> Tensor:
    y, (T, D) = torch.empty_like(x), x.shape
    dropout_kernel[(cdiv(T, tile[0]), cdiv(D, tile[1]))](x, y, seed, *threshold_and_gain(p), T, D, *tile)
    return y


@lab.check(
    lab.case(T=9, D=45, tile=(4, 16)),
    lab.case(T=9, D=45, tile=(16, 64)),
    lab.case(T=3, D=10, tile=(2, 4)),
    lab.full_size(T=4099, D=3000, tile=(1, 4096)),
)
def mask_is_the_same_for_any_tile(T: int, D: int, tile: tuple[int, int]) -> None:
    x, seed = lab.randn(T, D), draw_seed(lab.DEVICE)
    lab.assert_close(dropout(x, seed, 0.3, tile), x * keep_mask_ref(seed, T, D, 0.3) / 0.7)


def assert_rate(events: Tensor, q: float, name: str) -> None:
    rate = events.double().mean().item()
    assert abs(rate - q) <= 5 * math.sqrt(q * (1 - q) / events.numel()), f"{name} at a rate of {rate:.3g}, not {q:.3g}"


def assert_random_mask(kept: Tensor, p: float) -> None:
    dropped = kept == 0
    assert_rate(dropped, p, "elements are dropped")
    for axis, name, gap in [(1, "columns", 1), (1, "columns", 2), (1, "columns", 4), (1, "columns", 8), (0, "rows", 1)]:
        first, second = dropped.unflatten(axis, (-1, 2, gap)).unbind(axis + 1)
        assert_rate(first & second, p * p, f"{name} {gap} apart are dropped together")


@lab.check(lab.case(p=0), lab.case(p=0.1), lab.case(p=0.5), lab.case(p=1), lab.full_size(p=0.001, T=32768))
def mask_is_random(p: float, T: int = 128) -> None:
    assert_random_mask(dropout(torch.ones(T, 256, device=lab.DEVICE), draw_seed(lab.DEVICE), p), p)


@lab.check()
def a_draw_at_the_threshold_is_kept() -> None:
    seed, zero = draw_seed(lab.DEVICE), torch.zeros(1, dtype=torch.int64, device=lab.DEVICE)
    draw = int(philox(seed, [zero] * 4)[0]) & 0xFFFF
    kept = [bool(dropout(lab.randn(1, 1), seed, threshold / 2**16, (1, 1))) for threshold in (draw, draw + 1)]
    assert kept == [True, False]

# Extracted from chapters/09_add_norm_forward.py. Edit there, and run `fla-book extract`.
"""Dropout, residual and norm: references, kernels and operators."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fla_book.ops.dropout import draw_seed, keep_mask, keep_mask_ref, threshold_and_gain
from fla_book.ops.normalisation import choose_tile, norm_ref, normalise
from fla_book.runtime import (
    accumulator,
    accumulator_dtype,
    allocate,
    cdiv,
    contiguous,
    is_traced,
    jit,
    operator,
    unless_empty,
)
from fla_book.runtime.stand_ins import tl


def residual_dtype(x0: Tensor, x1: Tensor | None, residual_in_fp32: bool) -> torch.dtype:
    if x1 is not None:
        return x1.dtype
    return accumulator_dtype(x0.dtype) if residual_in_fp32 else x0.dtype


def asked_for(y: Tensor, r: Tensor, mask: Tensor, prenorm: bool, return_dropout_mask: bool) -> Any:
    results = [y] + [r] * prenorm + [mask] * return_dropout_mask
    return y if len(results) == 1 else tuple(results)


def dropout_add_layer_norm_ref(
    x0: Tensor,
    x1: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    dropout_p: float,
    epsilon: float,
    rowscale: Tensor | None = None,
    *,
    layerscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    return_dropout_mask: bool = False,
    rms: bool = False,
) -> Any:
    """`dropout_add_layer_norm` in plain PyTorch. After the same `torch.manual_seed` it drops the same elements."""
    r, k = x0.to(accumulator_dtype(x0.dtype)), torch.ones_like(x0, dtype=torch.bool)
    if dropout_p > 0:
        k = keep_mask_ref(draw_seed(x0.device), math.prod(x0.shape[:-1]), x0.shape[-1], dropout_p).reshape(x0.shape)
        r = r * k * threshold_and_gain(dropout_p)[1]
    r = r if rowscale is None else r * rowscale[..., None]
    r = r if layerscale is None else r * layerscale
    r = r if x1 is None else r + x1
    y = norm_ref(r, weight, bias, epsilon, rms).to(x0.dtype)
    return asked_for(y, r.to(residual_dtype(x0, x1, residual_in_fp32)), k.byte(), prenorm, return_dropout_mask)


def dropout_add_rms_norm_ref(*args: Any, **kwargs: Any) -> Any:
    """`dropout_add_rms_norm` in plain PyTorch."""
    return dropout_add_layer_norm_ref(*args, **kwargs, rms=True)


@jit
def load_or_one(ptr: tl.tensor, index: tl.tensor, mask: tl.tensor, ACC: tl.constexpr) -> tl.tensor:
    return tl.full([1, 1], 1, ACC) if ptr is None else tl.load(ptr + index, mask=mask, other=0).to(ACC)


@jit(do_not_specialize=["threshold", "T"])
def add_norm_kernel(
    x0_ptr: tl.tensor,
    x1_ptr: tl.tensor,
    w_ptr: tl.tensor,
    b_ptr: tl.tensor,
    rho_ptr: tl.tensor,
    gamma_ptr: tl.tensor,
    seed_ptr: tl.tensor,
    y_ptr: tl.tensor,
    r_ptr: tl.tensor,
    held_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    threshold: tl.int32,
    gain: tl.float64,
    eps: tl.float64,
    T: tl.int64,
    D: tl.constexpr,
    BT: tl.constexpr,
    BD: tl.constexpr,
    NORMALISED: tl.constexpr,
    RMS: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    t, d = tl.program_id(0).to(tl.int64) * BT + tl.arange(0, BT)[:, None], tl.arange(0, BD)[None, :]
    at, inside = t * D + d, (t < T) & (d < D)
    r = tl.load(x0_ptr + at, mask=inside).to(ACC)
    x1 = 0 if x1_ptr is None else tl.load(x1_ptr + at, mask=inside).to(ACC)
    r *= load_or_one(rho_ptr, t, t < T, ACC) * load_or_one(gamma_ptr, d, d < D, ACC)
    k = True
    if seed_ptr is not None:
        k = keep_mask(seed_ptr, t, d, threshold)
        r *= tl.where(k, gain.to(ACC), 0)
    r = tl.where(d < D, r + x1, 0)
    if r_ptr is not None:
        tl.store(r_ptr + at, r, mask=inside)
    if mask_ptr is not None:
        tl.store(mask_ptr + at, k, mask=inside)

    n, mean, s = normalise(r, d < D, eps, D, RMS)
    if held_ptr is not None:
        tl.store(held_ptr + at, n if NORMALISED else r, mask=inside)
    y = n * tl.load(w_ptr + d, mask=d < D).to(ACC)
    if b_ptr is not None:
        y += tl.load(b_ptr + d, mask=d < D).to(ACC)
    tl.store(y_ptr + at, y, mask=inside)
    tl.store(statistics_ptr + 2 * t, mean, mask=t < T)
    tl.store(statistics_ptr + 2 * t + 1, s, mask=t < T)


class NormOptions(NamedTuple):
    p: float
    eps: float
    rms: bool
    r_dtype: torch.dtype | None
    mask_dtype: torch.dtype | None
    held_dtype: torch.dtype | None
    normalised: bool


@operator
def add_norm(
    x0: Tensor,
    x1: Tensor | None,
    w: Tensor,
    b: Tensor | None,
    rho: Tensor | None,
    gamma: Tensor | None,
    seed: Tensor | None,
    options: NormOptions,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    T, D = math.prod(x0.shape[:-1]), x0.shape[-1]
    y, statistics = x0.new_empty(x0.shape), x0.new_empty((T, 2), dtype=accumulator_dtype(x0.dtype))
    dtypes = options.r_dtype, options.held_dtype, options.mask_dtype
    r, held, mask = (allocate(x0, x0.shape, dtype) for dtype in dtypes)
    if not is_traced(x0):
        tile = choose_tile(D)
        pointers = *map(contiguous, (x0, x1, w, b, rho, gamma)), seed, y, *unless_empty(r, held, mask), statistics
        numbers = *threshold_and_gain(options.p), options.eps, T, D, tile.BT, tile.BD, options.normalised, options.rms
        add_norm_kernel[(cdiv(T, tile.BT),)](
            *pointers, *numbers, accumulator(statistics.dtype), num_warps=tile.forward_warps
        )
    return y, r, mask, held, statistics

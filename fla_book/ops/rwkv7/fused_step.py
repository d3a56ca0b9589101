# Extracted from chapters/6_models/03_rwkv7_decoding.py. Edit there, and run `fla-book extract`.
"""One token through the blocks, in seven launches each."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fla_book.ops.common.memory import load, load_operand, store_if_wanted
from fla_book.ops.common.norms import normalise
from fla_book.ops.rwkv7.gates import LARGEST_DECAY
from fla_book.ops.rwkv7.gemv import Map
from fla_book.ops.rwkv7.heads import load_all
from fla_book.runtime import accumulator, all_contiguous, cdiv, jit, next_power_of_2
from fla_book.runtime.stand_ins import tl


@jit
def norm_and_mix_kernel(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    norm_ptrs: tl.tuple,
    mu_ptrs: tl.tuple,
    total_ptr: tl.tensor,
    mixed_ptrs: tl.tuple,
    eps: tl.float64,
    D: tl.constexpr,
    BD: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    d = tl.arange(0, BD)[None, :]
    at, inside = tl.program_id(0).to(tl.int64) * D + d, d < D
    total, previous = load(x_ptr, at, inside, ACC), load(cache_ptr, at, inside, ACC)
    gamma, beta = load_all(norm_ptrs, d, inside, ACC)
    mu = load_all(mu_ptrs, d, inside, ACC)
    if residual_ptr is not None:
        total += load(residual_ptr, at, inside, ACC)

    normalised, _, _ = normalise(total, inside, eps, D, RMS=False)
    y = normalised * gamma + beta
    for j in tl.static_range(len(mu_ptrs)):
        tl.store(mixed_ptrs[j] + at, y + mu[j] * (previous - y), mask=inside)
    store_if_wanted(total_ptr, at, total, inside)
    tl.debug_barrier()
    tl.store(cache_ptr + at, y, mask=inside)


def norm_and_mix(
    x: Tensor, residual: Tensor | None, cache: Tensor, norm: nn.LayerNorm, *mu: Tensor
) -> tuple[Tensor, Sequence[Tensor]]:
    """The new residual, and a `[B, D]` mix for each `mu`."""
    (B, D), BD = x.shape, next_power_of_2(x.shape[1])
    total = None if residual is None else torch.empty_like(residual)
    mixed = tuple(torch.empty_like(x) for _ in mu)
    affine, mixes = all_contiguous([norm.weight, norm.bias]), all_contiguous(mu)
    ACC, warps = accumulator(x.dtype), min(cdiv(BD, 256), 16)
    norm_and_mix_kernel[(B,)](x, residual, cache, affine, mixes, total, mixed, norm.eps, D, BD, ACC, num_warps=warps)
    return x if total is None else total, mixed


class LowRank(NamedTuple):
    middle: Any  # [B, R], before its activation
    second: Any  # [R, D]


@jit
def load_low_rank(
    ptrs: LowRank, n: tl.tensor, d: tl.tensor, inside: tl.tensor, R: tl.constexpr, BR: tl.constexpr, D: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Sequence n's middle as a column, and the columns `d` of the second matrix."""
    m = tl.arange(0, BR)[:, None]
    return load_operand(ptrs.middle, n * R + m, m < R), load_operand(ptrs.second, m * D + d, (m < R) & inside)


class LowRankMaps(NamedTuple):
    """The four low-rank maps. The first layer has no value residual, so that comes last."""

    decay: LowRank
    rate: LowRank
    gate: LowRank
    value: LowRank | None = None


@jit
def step_heads_kernel(
    rk_ptrs: tl.tuple,
    v_ptr: tl.tensor,
    key_weight_ptrs: tl.tuple,
    norm_ptrs: tl.tuple,
    maps: LowRankMaps,
    v_first_ptr: tl.tensor,
    v0_ptr: tl.tensor,
    S_ptr: tl.tensor,
    y_ptr: tl.tensor,
    largest: tl.float64,
    key_eps: tl.float64,
    norm_eps: tl.float64,
    RANKS: tl.constexpr,
    H: tl.constexpr,
    K: tl.constexpr,
    BR: tl.constexpr,
    BK: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    place = tl.program_id(0).to(tl.int64)
    n, h = place // H, place % H
    i, j = tl.arange(0, BK)[:, None], tl.arange(0, BK)[None, :]
    is_key, is_value = i < K, j < K
    d, at, state_at = h * K + j, place * K + j, (place * K + i) * K + j

    S = load(S_ptr, state_at, is_key & is_value, ACC)
    r, k = load_all(rk_ptrs, place * K + i, is_key, ACC)
    v = load(v_ptr, at, is_value, ACC)
    w0, alpha0, nu, mu, rho = load_all(key_weight_ptrs, h * K + i, is_key, ACC)
    gamma, beta = load_all(norm_ptrs, d, is_value, ACC)
    w_middle, w2 = load_low_rank(maps.decay, n, d, is_value, RANKS[0], BR[0], H * K)
    a_middle, a2 = load_low_rank(maps.rate, n, d, is_value, RANKS[1], BR[1], H * K)
    g_middle, g2 = load_low_rank(maps.gate, n, d, is_value, RANKS[2], BR[2], H * K)
    if v_first_ptr is not None:
        v_middle, v2 = load_low_rank(maps.value, n, d, is_value, RANKS[3], BR[3], H * K)
        v_first, v0 = load(v_first_ptr, at, is_value, ACC), load(v0_ptr, d, is_value, ACC)
        z = tl.sum(v_middle.to(ACC) * v2, axis=0)[None, :]
        v += tl.sigmoid(z + v0) * (v_first - v)

    tanh = 2 * tl.sigmoid(2 * w_middle.to(ACC)) - 1  # Triton has no tanh of its own
    zw = tl.sum(tanh * w2, axis=0)[:, None]
    za = tl.sum(a_middle.to(ACC) * a2, axis=0)[:, None]
    g = tl.sum(tl.sigmoid(g_middle.to(ACC)) * g2, axis=0)[None, :]
    w, alpha = -largest.to(ACC) * tl.sigmoid(zw + w0), tl.sigmoid(za + alpha0)
    kappa = k * nu
    kappa /= tl.sqrt(tl.sum(kappa * kappa) + key_eps.to(ACC))
    k *= 1 + (alpha - 1) * mu

    u = tl.sum(-kappa * S, axis=0)[None, :]
    S = tl.exp(w) * S + kappa * alpha * u + k * v
    o = tl.sum(r * S, axis=0)[None, :]

    normalised, _, _ = normalise(o, is_value, norm_eps, K, RMS=False)
    c = tl.sum(r * k * rho)
    tl.store(y_ptr + at, (normalised * gamma + beta + c * v) * g, mask=is_value)
    tl.debug_barrier()
    tl.store(S_ptr + state_at, S, mask=is_key & is_value)


KEY_EPS = 1e-24  # the default of prepare_rwkv7


def held_by_a_head(K: int, ranks: Sequence[int]) -> int:
    """The size of a program's tiles, in 16-bit numbers. The state is twice as wide."""
    BK = next_power_of_2(K)
    return BK * (2 * BK + sum(map(next_power_of_2, ranks)))


def step_heads(
    att: Any, r: Tensor, k: Tensor, v: Tensor, middles: Sequence[Tensor], v_first: Tensor | None, S: Tensor
) -> Tensor:
    (B, H, K, _), y = S.shape, torch.empty_like(v)
    seconds, v0 = [att.w2, att.a2, att.g2], None
    if v_first is not None:
        seconds, v0 = [*seconds, att.v2], att.v0.contiguous()
    ranks = tuple(len(each) for each in seconds)
    step_heads_kernel[(B * H,)](
        rk_ptrs=(r, k),
        v_ptr=v,
        key_weight_ptrs=all_contiguous([att.w0, att.a0, att.k_k, att.k_a, att.r_k]),
        norm_ptrs=all_contiguous([att.ln_x.weight, att.ln_x.bias]),
        maps=LowRankMaps(*map(LowRank, middles, all_contiguous(seconds))),
        v_first_ptr=v_first,
        v0_ptr=v0,
        S_ptr=S,
        y_ptr=y,
        largest=LARGEST_DECAY,
        key_eps=KEY_EPS,
        norm_eps=att.ln_x.eps,
        RANKS=ranks,
        H=H,
        K=K,
        BR=tuple(map(next_power_of_2, ranks)),
        BK=next_power_of_2(K),
        ACC=accumulator(S.dtype),
        num_warps=4 if held_by_a_head(K, ranks) <= 2**15 else 8,
    )
    return y


Multiply = Callable[..., Sequence[Tensor]]


def step_blocks(blocks: Any, x: Tensor, state: Sequence[Any], multiply: Multiply) -> tuple[Tensor, Any]:
    """From `[B, D]` tokens to the last result and the residual. It overwrites the state. All must be contiguous."""
    residual = v_first = None
    for block, (time_cache, S, channel_cache) in zip(blocks, state, strict=True):
        att, ffn = block.att, block.ffn
        mu = att.x_r, att.x_w, att.x_k, att.x_v, att.x_a, att.x_g
        residual, (xr, xw, xk, xv, xa, xg) = norm_and_mix(x, residual, time_cache, block.ln1, *mu)
        low_rank = [Map(xw, att.w1.T), Map(xa, att.a1.T), Map(xg, att.g1.T)]
        if v_first is not None:
            low_rank.append(Map(xv, att.v1.T))
        full_rank = Map(xr, att.receptance.weight), Map(xk, att.key.weight), Map(xv, att.value.weight)
        *middles, r, k, v = multiply(*low_rank, *full_rank)  # a strided read is slower, so those programs start first
        y = step_heads(att, r, k, v, middles, v_first, S)
        (x,) = multiply(Map(y, att.output.weight))
        v_first = v if v_first is None else v_first

        residual, (m,) = norm_and_mix(x, residual, channel_cache, block.ln2, ffn.x_k)
        (z,) = multiply(Map(m, ffn.key.weight), with_squared_relu=True)
        (x,) = multiply(Map(z, ffn.value.weight))
    return x, residual

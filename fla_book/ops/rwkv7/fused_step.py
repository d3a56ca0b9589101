# Extracted from chapters/6_models/03_rwkv7_decoding.py. Edit there, and run `fla-book extract`.
"""One token through the model, in seven launches a block."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fla_book.ops.common.memory import load, load_operand, store_if_wanted
from fla_book.ops.common.norms import normalise
from fla_book.ops.rwkv7.block import KERNELS, Block, ChannelMixing, TimeMixing, add_norm
from fla_book.ops.rwkv7.gates import LARGEST_DECAY
from fla_book.ops.rwkv7.gemv import Map
from fla_book.ops.rwkv7.heads import load_all
from fla_book.ops.rwkv7.language_model import LanguageModel, State
from fla_book.runtime import accumulator, all_contiguous, cdiv, jit, next_power_of_2
from fla_book.runtime.modules import has_plain_weights, is_plain_module, is_stock_function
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

    n, _, _ = normalise(total, inside, eps, D, RMS=False)
    y = n * gamma + beta
    for j in tl.static_range(len(mu_ptrs)):
        tl.store(mixed_ptrs[j] + at, y + mu[j] * (previous - y), mask=inside)
    store_if_wanted(total_ptr, at, total, inside)
    tl.debug_barrier()  # two threads may hold the same element, and both must have read it
    tl.store(cache_ptr + at, y, mask=inside)


def norm_and_mix(
    x: Tensor, residual: Tensor | None, cache: Tensor, norm: nn.LayerNorm, *mu: Tensor
) -> tuple[Tensor, Sequence[Tensor]]:
    """The new residual, and a `[B, D]` mix for each `mu`."""
    (B, D), BD = x.shape, next_power_of_2(x.shape[1])
    total = None if residual is None else torch.empty_like(residual)
    mixed = tuple(torch.empty_like(x) for _ in mu)
    rows = all_contiguous([norm.weight, norm.bias]), all_contiguous(mu)
    numbers, warps = (norm.eps, D, BD, accumulator(x.dtype)), min(cdiv(BD, 256), 16)
    norm_and_mix_kernel[(B,)](x, residual, cache, *rows, total, mixed, *numbers, num_warps=warps)
    return x if total is None else total, mixed


class LowRank(NamedTuple):
    middle: Any  # [B, R], before its activation
    second: Any  # [R, D]


@jit
def load_low_rank(
    ptrs: LowRank, n: tl.tensor, d: tl.tensor, inside: tl.tensor, R: tl.constexpr, BR: tl.constexpr, D: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Sequence n's middle as a column, and the columns `d` of the second matrix."""
    i = tl.arange(0, BR)[:, None]
    return load_operand(ptrs.middle, n * R + i, i < R), load_operand(ptrs.second, i * D + d, (i < R) & inside)


class LowRankMaps(NamedTuple):
    """The four low-rank maps. The first layer has no value residual."""

    decay: LowRank
    rate: LowRank
    gate: LowRank
    residual: LowRank | None = None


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
    head = tl.program_id(0).to(tl.int64)
    n, i, j = head // H, tl.arange(0, BK)[:, None], tl.arange(0, BK)[None, :]
    first, is_key, is_value = head % H * K, i < K, j < K
    d, at, state_at = first + j, head * K + j, (head * K + i) * K + j

    S = load(S_ptr, state_at, is_key & is_value, ACC)
    r, k = load_all(rk_ptrs, head * K + i, is_key, ACC)
    v = load(v_ptr, at, is_value, ACC)
    w0, alpha0, nu, mu, rho = load_all(key_weight_ptrs, first + i, is_key, ACC)
    gamma, beta = load_all(norm_ptrs, d, is_value, ACC)
    w_middle, w2 = load_low_rank(maps.decay, n, d, is_value, RANKS[0], BR[0], H * K)
    a_middle, a2 = load_low_rank(maps.rate, n, d, is_value, RANKS[1], BR[1], H * K)
    g_middle, g2 = load_low_rank(maps.gate, n, d, is_value, RANKS[2], BR[2], H * K)
    if v_first_ptr is not None:
        v_middle, v2 = load_low_rank(maps.residual, n, d, is_value, RANKS[3], BR[3], H * K)
        v_first, v0 = load(v_first_ptr, at, is_value, ACC), load(v0_ptr, d, is_value, ACC)
        z = tl.sum(v_middle.to(ACC) * v2, axis=0)[None, :]
        v += tl.sigmoid(z + v0) * (v_first - v)

    tanh = 2 * tl.sigmoid(2 * w_middle.to(ACC)) - 1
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
    tl.debug_barrier()  # two threads may hold the same element, and both must have read it
    tl.store(S_ptr + state_at, S, mask=is_key & is_value)


KEY_EPS, HEAD_WARPS = 1e-24, 8


def step_heads(
    att: TimeMixing, r: Tensor, k: Tensor, v: Tensor, middles: Sequence[Tensor], v_first: Tensor | None, S: Tensor
) -> Tensor:
    (B, H, K, _), y = S.shape, torch.empty_like(v)
    seconds, v0 = [att.w2, att.a2, att.g2], None
    if v_first is not None:
        seconds, v0 = [*seconds, att.v2], att.v0.contiguous()
    maps = LowRankMaps(*map(LowRank, middles, all_contiguous(seconds)))
    key_weights = all_contiguous([att.w0, att.a0, att.k_k, att.k_a, att.r_k])
    pointers = (r, k), v, key_weights, all_contiguous([att.ln_x.weight, att.ln_x.bias]), maps, v_first, v0, S, y
    ranks = tuple(len(each) for each in seconds)
    constants = ranks, H, K, tuple(map(next_power_of_2, ranks)), next_power_of_2(K), accumulator(S.dtype)
    step_heads_kernel[(B * H,)](*pointers, LARGEST_DECAY, KEY_EPS, att.ln_x.eps, *constants, num_warps=HEAD_WARPS)
    return y


Multiply = Callable[..., Sequence[Tensor]]


def fused_step(model: LanguageModel, tokens: Tensor, state: State, multiply: Multiply) -> Tensor:
    """The `[B, V]` logits after `[B, 1]` tokens. It overwrites the state, which must be contiguous."""
    x, residual, v_first = model.emb(tokens)[:, 0].contiguous(), None, None
    block: Any
    for block, (time_cache, S, channel_cache) in zip(model.blocks, state, strict=True):
        att, ffn = block.att, block.ffn
        if block.ln0 is not None:
            x = add_norm(KERNELS, block.ln0, x, None)

        mu = att.x_r, att.x_w, att.x_k, att.x_v, att.x_a, att.x_g
        residual, (xr, xw, xk, xv, xa, xg) = norm_and_mix(x, residual, time_cache, block.ln1, *mu)
        firsts = [Map(xw, att.w1.T), Map(xa, att.a1.T), Map(xg, att.g1.T)]
        if v_first is not None:
            firsts.append(Map(xv, att.v1.T))
        squares = Map(xr, att.receptance.weight), Map(xk, att.key.weight), Map(xv, att.value.weight)
        *middles, r, k, v = multiply(*firsts, *squares)  # a strided read is slower, so those programs start first
        y = step_heads(att, r, k, v, middles, v_first, S)
        (x,) = multiply(Map(y, att.output.weight))
        v_first = v if v_first is None else v_first

        residual, (m,) = norm_and_mix(x, residual, channel_cache, block.ln2, ffn.x_k)
        (z,) = multiply(Map(m, ffn.key.weight), with_squared_relu=True)
        (x,) = multiply(Map(z, ffn.value.weight))
    return model.head(add_norm(KERNELS, model.ln_out, x, residual))


def fits_in_registers(att: TimeMixing) -> bool:
    K, ranks = att.r_k.shape[1], [len(getattr(att, name, ())) for name in ("w2", "a2", "g2", "v2")]
    return K * max(2 * K, *ranks) <= 2**15


def is_plain_block(block: Any) -> bool:
    if type(block) is not Block or type(block.att) is not TimeMixing or type(block.ffn) is not ChannelMixing:
        return False
    att, ffn = block.att, block.ffn
    maps = att.receptance, att.key, att.value, att.output, ffn.key, ffn.value
    norms = (block.ln1, nn.LayerNorm), (block.ln2, nn.LayerNorm), (att.ln_x, nn.GroupNorm)
    return (
        all(is_plain_module(each, nn.Linear) and each.bias is None for each in maps)
        and all(is_plain_module(each, kind) and each.bias is not None for each, kind in norms)
        and att.ln_x.num_groups == len(att.r_k)
        and fits_in_registers(att)
        and is_stock_function(att.finish)
        and has_plain_weights(att)
        and has_plain_weights(ffn)
    )


def may_fuse_step(model: LanguageModel) -> bool:
    """For a model that runs only stock code."""
    if model.parts != KERNELS or not is_stock_function(model.features):
        return False
    return all(map(is_plain_block, model.blocks))

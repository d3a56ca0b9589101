# Extracted from chapters/3_delta_rules/10_kda.py. Edit there, and run `fla-book extract`.
"""KDA's gates, and all that a chunk can do with no state."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fla_book.ops.common.memory import load
from fla_book.ops.common.numerics import matmul, operand_dtype, round_inverse
from fla_book.ops.common.varlen import sequence_bounds
from fla_book.ops.recurrences.decay import clamp_decay, softplus
from fla_book.ops.recurrences.delta.factors import BETA_K, F_K, F_Q, FACTORS, G_HIGH, G_LOW, GAIN, RATE, RHO_K, RHO_Q
from fla_book.ops.recurrences.delta.factors import Z_K, open_table, store_row
from fla_book.ops.recurrences.delta.gates import DeltaInputs
from fla_book.ops.recurrences.delta.wy import NORM_EPS, delta_rule_kept_errors_kernel, for_kernels, group_size
from fla_book.ops.recurrences.halves import allocate_tau, as_summand, beside, crosses, fade, halves_chain_tiles
from fla_book.ops.recurrences.halves import halves_constants, is_reader, level_pairs
from fla_book.ops.recurrences.segments import Plan
from fla_book.ops.recurrences.states import boundary
from fla_book.ops.recurrences.tiles import tile_side
from fla_book.ops.recurrences.triangular.inverse import invert, invert_by_blocks
from fla_book.ops.recurrences.windows import Window, open_window, own_span, read_tile, token_stride, write_tile
from fla_book.runtime import accumulator_dtype, cdiv, jit
from fla_book.runtime.stand_ins import tl


class KdaTensors(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    A_log: Tensor | None  # None if g is the decay itself
    dt_bias: Tensor | None
    q_stride: int
    k_stride: int
    v_stride: int
    fq: Any = None
    fk: Any = None
    zk: Any = None
    X: Any = None
    W: Any = None
    tau: Any = None
    factors: Any = None


class Gate(NamedTuple):
    value: Any
    slope: Any  # by the logit
    by_A_log: Any = None


@jit
def quick_sigmoid(x: tl.tensor) -> tl.tensor:
    """In five instructions. `tl.sigmoid` takes three times as many, to be right below 1e-38 too."""
    root = tl.rsqrt(1 + tl.exp2(x * -1.4426950408889634))  # 1 / ln 2
    return root * root


@jit
def decay_gate(
    tensors: tl.tuple, x: tl.tensor, channel: tl.tensor, h: tl.tensor, live: tl.tensor, LOWER: tl.constexpr
) -> Gate:
    """The decays for a tile x of `tensors.g`. `channel` is each column's place in `dt_bias`, or −1 if it has none."""
    if tensors.dt_bias is not None:
        x += load(tensors.dt_bias, channel, channel >= 0, x.dtype)
    if tensors.A_log is None:
        gate = Gate(clamp_decay(x), tl.full([], 1, x.dtype), tl.zeros([], x.dtype))
    else:
        strength = tl.exp(tl.load(tensors.A_log + h).to(x.dtype))
        if LOWER is None:
            g = clamp_decay(-strength * softplus(x))
            slope, by_A_log = -strength * quick_sigmoid(x), g
        else:
            g = LOWER * quick_sigmoid(strength * x)
            slope = strength * g * quick_sigmoid(-strength * x)
            by_A_log = tl.where(slope == 0, 0, slope * x)  # an infinite logit has no slope
            g = clamp_decay(g) if LOWER < -800 else g
        gate = Gate(tl.where(live & (channel >= 0), g, 0), slope, by_A_log)
    return gate


@jit
def rate_gate(ptr: tl.tensor, at: tl.tensor, live: tl.tensor, TOP: tl.constexpr, ACC: tl.constexpr) -> Gate:
    x = load(ptr, at, live, ACC)
    beta, slope = x, tl.full([], 1, ACC)
    if TOP:
        beta, slope = tl.where(live, TOP * quick_sigmoid(x), 0), TOP * quick_sigmoid(x) * quick_sigmoid(-x)
    return Gate(beta, slope, tl.zeros([], ACC))


@jit
def read_decays(tensors: tl.tuple, g: Window, column: tl.tensor, h: tl.tensor, LOWER: tl.constexpr) -> Gate:
    """A block of a chunk's features, from the window g."""
    i = column + g.i[None, :]
    x = read_tile(g, 0, column).to(tensors.tau.dtype.element_ty)
    return decay_gate(tensors, x, tl.where(i < g.width, h * g.width + i, -1), h, g.t[:, None] < g.length, LOWER)


SUB_CHUNK = tl.constexpr(32)


@jit
def from_middle(first: tl.tensor, summands: tl.tensor, layout_of: tl.tensor) -> tl.tensor:
    """G − Gₘ in base 2, for the sub-chunk that starts at `first`. Each row may name another."""
    t, s = tl.arange(0, summands.shape[0])[:, None], tl.arange(0, summands.shape[0])[None, :]
    M = tl.where(s <= tl.maximum(t, first), 1.0, 0.0) - tl.where(s < first + SUB_CHUNK // 2, 1.0, 0.0)
    return matmul(beside(M, layout_of).to(summands.dtype), summands, summands.dtype)


@jit
def add_sub_chunks(W: tl.tensor, A: tl.tensor, q: tl.tensor, k: tl.tensor, summands: tl.tensor) -> Any:
    """W and A with a block of features added, in bfloat16. Above the diagonal they may overflow."""
    t = tl.arange(0, k.shape[0])[:, None]
    for first in tl.static_range(0, k.shape[0], SUB_CHUNK):
        exponent = from_middle(first, summands, W)
        F = tl.exp2(exponent)
        writers = tl.where(t // SUB_CHUNK == first // SUB_CHUNK, tl.exp2(-exponent) * k, 0).T
        W += matmul(F * q, writers, tl.bfloat16)
        A += matmul(F * k, writers, tl.bfloat16)
    return W, A


@jit
def squared_lengths(window: Window, K: tl.constexpr, ACC: tl.constexpr) -> tl.tensor:
    squares = tl.zeros([window.t.shape[0], window.i.shape[0]], ACC)
    for block in tl.static_range((K + window.i.shape[0] - 1) // window.i.shape[0]):
        x = read_tile(window, 0, block * window.i.shape[0]).to(ACC)
        squares += x * x
    return tl.sum(squares, axis=1)


@jit(do_not_specialize=["N", "T"])
def kda_wy_kernel(
    tensors: tl.tuple,
    cu_seqlens: tl.tensor,
    scale: tl.float64,
    N: tl.int64,
    T: tl.int64,
    EPS: tl.constexpr,
    TOP: tl.constexpr,
    LOWER: tl.constexpr,
    SHORTCUT: tl.constexpr,
    GROUP: tl.constexpr,
    H: tl.constexpr,
    K: tl.constexpr,
    C: tl.constexpr,
    BK: tl.constexpr,
    LEVELS: tl.constexpr,
    UNROLL: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    DOT: tl.constexpr = tensors.v.dtype.element_ty
    chunk, n, h = own_span(cu_seqlens, N, T, H, C)
    if chunk.length == 0:
        return
    queries = open_window(tensors.q, tensors.q_stride, chunk, h // GROUP, K, BK)
    keys = open_window(tensors.k, tensors.k_stride, chunk, h // GROUP, K, BK)
    table = open_table(tensors.factors, chunk, h, H, FACTORS)
    beta = rate_gate(tensors.beta, (chunk.first + chunk.t) * H + h, table.live, TOP, ACC).value
    rho_q, rho_k = tl.full([C], 1, ACC), tl.full([C], 1, ACC)
    if EPS is not None:
        rho_q /= tl.sqrt(squared_lengths(queries, K, ACC) + EPS)
        rho_k /= tl.sqrt(squared_lengths(keys, K, ACC) + EPS)
    store_row(table, F_K, 0)  # KDA reads none of these four, but all of an operator's result must be written
    store_row(table, F_Q, 0)
    store_row(table, Z_K, 0)
    store_row(table, G_LOW, 0)
    store_row(table, RHO_Q, rho_q)
    store_row(table, RHO_K, rho_k)
    rate = beta * squared_lengths(keys, K, ACC) if EPS is None else beta
    margin = tl.clamp(2 / rate, 1, 1.1) if DOT == tl.bfloat16 else 1
    store_row(table, BETA_K, margin * beta * rho_k)
    store_row(table, RATE, margin * rate)

    t, s = chunk.t[:, None], chunk.t[None, :]
    zeros = tl.zeros([C, C], ACC) + 0 * T.to(ACC)  # which the compiler must not see, as in GLA's backward pass
    W, A = zeros, zeros
    own, slowest = tl.zeros([C], ACC), tl.full([BK], float("-inf"), ACC)
    for column in tl.range(0, K, BK, num_stages=1, disable_licm=True):
        g = read_decays(tensors, open_window(tensors.g, H * K, chunk, h, K, BK), column, h, LOWER).value
        i, whole, summands = column + tl.arange(0, BK), tl.sum(g, axis=0), as_summand(g, DOT)
        tl.store(tensors.tau + boundary(chunk.first, n, h, H, C) * K + i, tl.exp(whole), mask=i < K)
        slowest = tl.where(i < K, tl.maximum(slowest, whole), slowest)

        f = fade(s <= t, summands, W)
        q = rho_q[:, None] * beside(read_tile(queries, 0, column), f)
        k = rho_k[:, None] * beside(read_tile(keys, 0, column), f)
        write_tile(open_window(tensors.fq, H * K, chunk, h, K, BK), 0, column, scale.to(ACC) * f * q)
        write_tile(open_window(tensors.fk, H * K, chunk, h, K, BK), 0, column, f * k)
        write_tile(
            open_window(tensors.zk, H * K, chunk, h, K, BK), 0, column, fade(s > t, summands, W) * beta[:, None] * k
        )

        if SHORTCUT:
            W, A = add_sub_chunks(W, A, q, k, summands)
        else:
            own += tl.sum(q * k, axis=1)
            for level in tl.range(0, LEVELS, num_stages=1, loop_unroll_factor=UNROLL):
                F = fade(crosses(t, s, level), summands, W)
                W += level_pairs(F * tl.where(is_reader(t, level), q, k), F * k, level, DOT)
    if not SHORTCUT:
        W, A = tl.where(s == t, own[:, None], W), W.T

    W = tl.where(s <= t, W, 0)
    write_tile(open_window(tensors.W, H * C, chunk, h, C, C), 0, 0, W * (scale.to(ACC) * beta)[None, :])
    A = tl.where(s < t, A * beta[None, :], 0)
    X = invert_by_blocks(A) if C == 64 else invert(A, DOT)
    count = (chunk.first - sequence_bounds(cu_seqlens, n, T)[0]) // C
    write_tile(open_window(tensors.X, H * C, chunk, h, C, C), 0, 0, round_inverse(X, count, DOT))
    store_row(table, GAIN, tl.sum(X * X) / C)
    store_row(table, G_HIGH, tl.max(slowest) * 1.4426950408889634)  # 1 / ln 2


class Kda(NamedTuple):
    scale: float
    normalise: bool = False
    keep_final: bool = False
    beta_top: int = 0  # β is this multiple of its logit's sigmoid. With 0 it is given as it is.
    lower_bound: float | None = None
    v_first: bool = False  # only the recurrent kernel takes its states that way
    segment: int | None = None
    group: str | None = None


def gate_constants(options: Kda) -> dict[str, Any]:
    return {"EPS": NORM_EPS if options.normalise else None, "TOP": options.beta_top, "LOWER": options.lower_bound}


def takes_shortcut(options: Kda, v: Tensor) -> bool:
    is_bounded = options.lower_bound is not None and options.lower_bound >= -5
    return is_bounded and options.normalise and v.dtype == torch.bfloat16


def kda_tensors(inputs: DeltaInputs, *made: Tensor) -> KdaTensors:
    inputs = for_kernels(inputs)
    fields: Any = *inputs, token_stride(inputs.q), token_stride(inputs.k), token_stride(inputs.v), *made
    return KdaTensors(*fields)


def allocate_kda_wy(k: Tensor, v: Tensor, cu_seqlens: Tensor | None) -> list[Tensor]:
    """The last seven of the `KdaTensors`."""
    (B, T, H, _), K, C = v.shape, k.shape[3], halves_chain_tiles(k, v).C
    fq, fk, zk, W = (v.new_empty(B, T, H, width, dtype=operand_dtype(v)) for width in (K, K, K, C))
    factors = v.new_empty(B, T, H, FACTORS.value, dtype=accumulator_dtype(v.dtype))
    return [fq, fk, zk, v.new_empty(B, T, H, C), W, allocate_tau(k, v, cu_seqlens, C), factors]


def run_kda_wy(tensors: KdaTensors, plan: Plan, options: Kda) -> None:
    k, v, where = tensors.k, tensors.v, (plan.N, plan.T)
    (_, _, H, C), K = tensors.X.shape, k.shape[3]
    constants, shortcut = halves_constants(k, v, block=64) | gate_constants(options), takes_shortcut(options, v)
    kda_wy_kernel[(plan.slots(C) * H,)](tensors, plan.cu_seqlens, options.scale, *where, SHORTCUT=shortcut, **constants)
    if v.itemsize == 2 and not (options.normalise and options.beta_top == 1):
        heads = 8
        sizes = H, group_size(k, v), heads, K, C, tile_side(K)
        delta_rule_kept_errors_kernel[(plan.slots(C) * cdiv(H, heads),)](
            tensors, plan.cu_seqlens, *where, *sizes, num_warps=constants["num_warps"]
        )

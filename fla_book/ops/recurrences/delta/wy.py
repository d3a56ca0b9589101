# Extracted from chapters/3_delta_rules/03_delta_rule.py, chapters/3_delta_rules/04_conditioning.py. Edit there, and run
# `fla-book extract`.
"""The delta rules' intra-chunk matrices."""

from typing import NamedTuple

import torch
from torch import Tensor

from fla_book.ops.common.numerics import matmul, operand_dtype, round_inverse
from fla_book.ops.common.reductions import diagonal
from fla_book.ops.common.varlen import count_sequences, count_slots, sequence_bounds
from fla_book.ops.recurrences.delta.factors import BETA_K, FACTORS, GAIN, RATE, RHO_K, load_row, load_tau, open_table
from fla_book.ops.recurrences.delta.factors import pair_decays, store_factors, store_row
from fla_book.ops.recurrences.delta.gates import DeltaInputs, load_gates
from fla_book.ops.recurrences.tiles import chunk_length, is_tuned, tile_side
from fla_book.ops.recurrences.triangular.conditioning import REFLECTING, keeps_its_errors
from fla_book.ops.recurrences.triangular.inverse import invert, invert_by_blocks
from fla_book.ops.recurrences.windows import Span, open_window, own_span, read_tile, token_stride, with_windows
from fla_book.ops.recurrences.windows import write_tile
from fla_book.runtime import accumulator, accumulator_dtype, all_contiguous, architecture, cdiv, contiguous, jit
from fla_book.runtime import next_power_of_2
from fla_book.runtime.stand_ins import tl


class Prepared(NamedTuple):
    """All that the chain reads."""

    q: Tensor
    k: Tensor
    v: Tensor
    X: Tensor
    W: Tensor
    factors: Tensor
    q_stride: int
    k_stride: int
    v_stride: int


NORM_EPS = 1e-6


@jit(do_not_specialize=["N", "T"])
def delta_rule_wy_kernel(
    inputs: tl.tuple,
    prepared: tl.tuple,
    cu_seqlens: tl.tensor,
    scale: tl.float64,
    N: tl.int64,
    T: tl.int64,
    EPS: tl.constexpr,
    TOP: tl.constexpr,
    H: tl.constexpr,
    GROUP: tl.constexpr,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    C: tl.constexpr,
    BK: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    DOT: tl.constexpr = inputs.k.dtype.element_ty
    chunk, n, key_head = own_span(cu_seqlens, N, T, H // GROUP, C)
    if chunk.length == 0:
        return
    t, s, member = chunk.t[:, None], chunk.t[None, :], tl.arange(0, HEADS)[None, :]
    heads = tl.where(member < GROUP, key_head * GROUP + member, H)
    tables = open_table(prepared.factors, Span(chunk.first, chunk.length, t), heads, H, FACTORS)
    gates = load_gates(inputs, chunk.first + t, heads, tables.live, H, TOP, ACC)
    q = read_tile(open_window(inputs.q, prepared.q_stride, chunk, key_head, K, BK), 0, 0)
    k = read_tile(open_window(inputs.k, prepared.k_stride, chunk, key_head, K, BK), 0, 0)

    kk = matmul(k, k.T, DOT)
    rho_q, rho_k = tl.full([C, 1], 1, ACC) * scale.to(ACC), tl.full([C, 1], 1, ACC)
    squared_lengths = diagonal(kk)[:, None]
    if EPS is not None:
        rho_q /= tl.sqrt(diagonal(matmul(q, q.T, DOT)) + EPS)[:, None]
        rho_k /= tl.sqrt(squared_lengths + EPS)
    store_factors(tables, gates, rho_q, rho_k)
    store_row(tables, RATE, gates.beta * squared_lengths if EPS is None else gates.beta)
    qk, kk = rho_q * matmul(q, k.T, DOT), rho_k * kk
    count = (chunk.first - sequence_bounds(cu_seqlens, n, T)[0]) // C
    tl.debug_barrier()

    for index in tl.range(0, GROUP, num_stages=1, disable_licm=True):
        h = key_head * GROUP + index
        table = open_table(prepared.factors, chunk, h, H, FACTORS)
        columns = pair_decays(table, 0, inputs.g is not None) * load_row(table, BETA_K)[None, :]
        write_tile(open_window(prepared.W, H * C, chunk, h, C, C), 0, 0, columns * qk)
        A = tl.where(t > s, columns * kk, 0)
        X = invert_by_blocks(A) if C == 64 else invert(A, DOT)
        write_tile(open_window(prepared.X, H * C, chunk, h, C, C), 0, 0, round_inverse(X, count, DOT))
        store_row(table, GAIN, tl.sum(X * X) / C)


def is_delta_tuned(k: Tensor, v: Tensor) -> bool:
    if is_tuned(k, v):
        return True
    has_odd_heads = (k.shape[3], v.shape[3]) in ((96, 96), (96, 192), (192, 192))
    return has_odd_heads and v.dtype == torch.bfloat16 and architecture(v) == "sm90"


def delta_chunk_length(k: Tensor, v: Tensor) -> int:
    return 64 if is_delta_tuned(k, v) else chunk_length(k, v)


def group_size(k: Tensor, v: Tensor) -> int:
    return max(v.shape[2] // max(k.shape[2], 1), 1)


class Delta(NamedTuple):
    scale: float
    normalise: bool = False
    keep_final: bool = False
    beta_top: int = 0  # β is this multiple of its logit's sigmoid. With 0 it is given as it is.
    v_first: bool = False
    segment: int | None = None
    group: str | None = None


def for_kernels(inputs: DeltaInputs) -> DeltaInputs:
    q, k, v, *gates = inputs
    return DeltaInputs._make([with_windows(q), with_windows(k), with_windows(v), *all_contiguous(gates)])


def allocate_wy(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """X, W and the factors."""
    (B, T, H, _), C = v.shape, delta_chunk_length(k, v)
    X, W = v.new_empty(B, T, H, C), v.new_empty(B, T, H, C, dtype=operand_dtype(v))
    return X, W, v.new_empty(B, T, H, FACTORS.value, dtype=accumulator_dtype(v.dtype))


def prepared_from(inputs: DeltaInputs, X: Tensor, W: Tensor, factors: Tensor) -> Prepared:
    q, k, v = inputs.q, inputs.k, inputs.v
    return Prepared(q, k, v, X, W, factors, token_stride(q), token_stride(k), token_stride(v))


def run_wy(inputs: DeltaInputs, prepared: Prepared, cu_seqlens: Tensor | None, options: Delta) -> None:
    k, v = inputs.k, inputs.v
    (_, T, H, C), K, group = prepared.X.shape, k.shape[3], group_size(k, v)
    N, eps = count_sequences(v, cu_seqlens), NORM_EPS if options.normalise else None
    sizes = {"H": H, "GROUP": group, "HEADS": next_power_of_2(group), "K": K, "C": C, "BK": tile_side(K)}
    tuning = {"num_warps": 4, "maxnreg": 168} if C == 64 else {"num_warps": 2}
    arguments = inputs, prepared, contiguous(cu_seqlens), options.scale, N, T, eps, options.beta_top
    delta_rule_wy_kernel[(count_slots(v, cu_seqlens, C) * (H // group),)](
        *arguments, ACC=accumulator(v.dtype), **sizes, **tuning
    )


@jit(do_not_specialize=["N", "T"])
def delta_rule_kept_errors_kernel(
    prepared: tl.tuple,
    cu_seqlens: tl.tensor,
    N: tl.int64,
    T: tl.int64,
    H: tl.constexpr,
    GROUP: tl.constexpr,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    C: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    chunk, _, part = own_span(cu_seqlens, N, T, (H + HEADS - 1) // HEADS, C)
    heads = part * HEADS + tl.arange(0, HEADS)[None, :]
    tables = open_table(prepared.factors, Span(chunk.first, chunk.length, chunk.t[:, None]), heads, H, FACTORS)
    if tl.max(load_row(tables, RATE)) > REFLECTING:
        for h in tl.range(part * HEADS, tl.minimum(part * HEADS + HEADS, H), num_stages=1):
            k = read_tile(open_window(prepared.k, prepared.k_stride, chunk, h // GROUP, K, BK), 0, 0)
            table = open_table(prepared.factors, chunk, h, H, FACTORS)
            A = load_row(table, RHO_K)[:, None] * matmul(k, k.T, k.dtype) * load_row(table, BETA_K)[None, :]
            if keeps_its_errors(A, tl.log(load_tau(table))):
                store_row(table, GAIN, float("inf"))


def prepare_chunks(inputs: DeltaInputs, prepared: Prepared, cu_seqlens: Tensor | None, options: Delta) -> None:
    """Fills `prepared` with all that a chain needs."""
    run_wy(inputs, prepared, cu_seqlens, options)
    k, v, heads = inputs.k, inputs.v, 8
    if v.itemsize > 2 or (options.normalise and options.beta_top == 1):
        return
    (_, T, H, C), K = prepared.X.shape, k.shape[3]
    where = contiguous(cu_seqlens), count_sequences(v, cu_seqlens), T
    delta_rule_kept_errors_kernel[(count_slots(v, cu_seqlens, C) * cdiv(H, heads),)](
        prepared, *where, H, group_size(k, v), heads, K, C, tile_side(K), num_warps=4 if C == 64 else 2
    )

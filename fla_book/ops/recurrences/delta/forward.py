# Extracted from chapters/3_delta_rules/03_delta_rule.py. Edit there, and run `fla-book extract`.
"""The delta rules' chunked forward pass."""

from typing import Any, NamedTuple

from torch import Tensor

from fla_book.ops.common.l2norm import launch_l2norm
from fla_book.ops.common.memory import load, slot_and_channels, store_if_wanted
from fla_book.ops.common.numerics import dither_to_bfloat16, matmul, operand_dtype
from fla_book.ops.common.varlen import clear_tail, count_sequences, count_slots, sequence_bounds
from fla_book.ops.recurrences.chunks import (
    chunk_rows,
    load_rows,
    load_scalars,
    own_chunk,
    pairwise_dots,
    store_rows,
    store_scalars,
)
from fla_book.ops.recurrences.decay import chunk_factors
from fla_book.ops.recurrences.states import allocate_outputs, state_tile, states_or_none
from fla_book.ops.recurrences.tiles import Tiles, carrying_tiles, chunk_length, is_tuned, tile_side
from fla_book.ops.recurrences.triangular.inverse import invert
from fla_book.runtime import (
    accumulator,
    accumulator_dtype,
    cdiv,
    check_bounds,
    contiguous,
    is_traced,
    jit,
    unless_empty,
)
from fla_book.runtime.stand_ins import tl


def group_size(k: Tensor, v: Tensor) -> int:
    return max(v.shape[2] // max(k.shape[2], 1), 1)


@jit
def key_rows(rows: tl.tuple, GROUP: tl.constexpr) -> tl.tuple:
    place, apart, live = rows
    return place // GROUP, apart // GROUP, live


@jit(do_not_specialize=["N", "T"])
def delta_rule_wy_kernel(
    input_ptrs: tl.tuple,
    prepared_ptrs: tl.tuple,
    cu_seqlens: tl.tensor,
    scale: tl.float64,
    N: tl.int64,
    T: tl.int64,
    H: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    C: tl.constexpr,
    BK: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    q_ptr, k_ptr, g_ptr, beta_ptr = input_ptrs
    X_ptr, W_ptr, scalars_ptr = prepared_ptrs
    DOT: tl.constexpr = k_ptr.dtype.element_ty
    rows, _, is_empty = own_chunk(cu_seqlens, N, T, H, C)
    if is_empty:
        return
    s, beta = tl.arange(0, C), load_scalars(beta_ptr, rows, ACC)
    W = pairwise_dots(q_ptr, k_ptr, key_rows(rows, GROUP), K, BK, DOT, ACC)
    A = pairwise_dots(k_ptr, k_ptr, key_rows(rows, GROUP), K, BK, DOT, ACC)
    f, E, z, tau = chunk_factors(g_ptr, rows, C, ACC)
    store_rows(W_ptr, rows, s, C, scale.to(ACC) * E * W)
    scalars, spread = (beta, f, z, tau), (4 * rows[0], 4 * rows[1], rows[2])
    for number in tl.static_range(4):
        store_scalars(scalars_ptr + number, spread, scalars[number])
    A = tl.where(s[:, None] > s[None, :], beta[:, None] * E * A, 0)
    X = invert(A, DOT)
    store_rows(X_ptr, rows, s, C, dither_to_bfloat16(X) if DOT == tl.bfloat16 else X)


@jit
def load_wy(prepared_ptrs: tl.tuple, rows: tl.tuple, C: tl.constexpr) -> Any:
    """X and W; then β, f and z, each as a row; and τ."""
    X_ptr, W_ptr, scalars_ptr = prepared_ptrs
    X, W = load_rows(X_ptr, rows, tl.arange(0, C), C), load_rows(W_ptr, rows, tl.arange(0, C), C)
    place, apart, live = rows
    at = scalars_ptr + 4 * place + 4 * apart
    beta, f, z = tl.load(at, live, other=0), tl.load(at + 1, live, other=0), tl.load(at + 2, live, other=0)
    return X, W, beta[None, :], f[None, :], z[None, :], tl.load(scalars_ptr + 4 * place + 3)


@jit(do_not_specialize=["given", "T"])
def delta_rule_fwd_states_kernel(
    input_ptrs: tl.tuple,
    prepared_ptrs: tl.tuple,
    initial_ptr: tl.tensor,
    output_ptrs: tl.tuple,
    cu_seqlens: tl.tensor,
    scale: tl.float64,
    given: tl.int64,
    T: tl.int64,
    GROUP: tl.constexpr,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    C: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    STAGES: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    q_ptr, k_ptr, v_ptr = input_ptrs
    o_ptr, final_ptr, u_ptr, states_ptr = output_ptrs
    DOT: tl.constexpr = v_ptr.dtype.element_ty
    head, j = slot_and_channels(V, BV)
    n, h, i = head // H, head % H, tl.arange(0, BK)
    first, stop = sequence_bounds(cu_seqlens, n, T)
    state, inside = state_tile(head, i, j, K, V)
    St = load(initial_ptr, state, inside & (n < given), ACC).T
    for start in tl.range(first, stop, C, num_stages=STAGES):
        rows = chunk_rows(start, stop, h, H, C)
        keys = key_rows(rows, GROUP)
        q, k = load_rows(q_ptr, keys, i, K), load_rows(k_ptr, keys, i, K)
        v = load_rows(v_ptr, rows, j, V)
        X, W, beta, f, z, tau = load_wy(prepared_ptrs, rows, C)
        kept, in_kept = state_tile(head + start // C * H, j, i, V, K)
        store_if_wanted(states_ptr, kept, St, in_kept)

        yt = beta * (v.T - f * matmul(St, k.T, DOT))
        ut = matmul(yt, X.T, DOT)
        ot = scale.to(ACC) * f * matmul(St, q.T, DOT) + matmul(ut, W.T, DOT)
        St = tau * St + matmul(z * ut, k, DOT)
        store_rows(o_ptr, rows, j, V, ot.T)
        store_rows(u_ptr, rows, j, V, ut.T)
    store_if_wanted(final_ptr, state, St.T, inside)


def prepare(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, beta: Tensor, cu_seqlens: Tensor | None, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    N, (B, T, H, _), K, C = count_sequences(v, cu_seqlens), v.shape, k.shape[3], chunk_length(k, v)
    X, W = v.new_empty(B, T, H, C), v.new_empty(B, T, H, C, dtype=operand_dtype(v))
    prepared = X, W, v.new_empty(B, T, H, 4, dtype=accumulator_dtype(v.dtype))
    sizes = N, T, H, group_size(k, v), K, C, tile_side(K, 256 // v.itemsize), accumulator(v.dtype)
    options = {"num_warps": 4, "maxnreg": 168} if is_tuned(k, v) else {"num_warps": 2}
    delta_rule_wy_kernel[(count_slots(v, cu_seqlens, C) * H,)](
        (q, k, g, beta), prepared, cu_seqlens, scale, *sizes, **options
    )
    return prepared


def carry(
    kernel: Any,
    inputs: tuple[Tensor, ...],
    prepared: tuple[Tensor, ...],
    initial: Tensor | None,
    outputs: tuple[Tensor | None, ...],
    cu_seqlens: Tensor | None,
    scale: float,
    tiles: Tiles,
) -> None:
    """Launch a kernel that carries a state, or its gradient, through the chunks of each sequence."""
    _, k, v = inputs
    N, (_, T, H, V) = count_sequences(v, cu_seqlens), v.shape
    initial, given = states_or_none(initial, v)
    kernel[(N * H * cdiv(V, tiles.BV),)](
        inputs, prepared, initial, outputs, cu_seqlens, scale, given, T, group_size(k, v), **tiles.constants(k, v)
    )


class Delta(NamedTuple):
    scale: float
    normalise: bool
    keep_final: bool


NORM_EPS = 1e-6


def queries_and_keys(q: Tensor, k: Tensor, options: Delta) -> tuple[Tensor, Tensor]:
    q, k = (launch_l2norm(each, None, NORM_EPS) if options.normalise else each.contiguous() for each in (q, k))
    return q, k


def run_delta(
    inputs: tuple[Any, ...], initial: Tensor | None, cu_seqlens: Tensor | None, options: Delta
) -> tuple[Tensor, Tensor]:
    """`inputs` are q, k, v, g and β."""
    q, k, v, g, beta = inputs
    check_bounds(cu_seqlens, total=v.shape[1])
    o, final = allocate_outputs(k, v, cu_seqlens, options.keep_final)
    if not is_traced(v):
        (q, k), bounds = queries_and_keys(q, k, options), contiguous(cu_seqlens)
        prepared = prepare(q, k, v, contiguous(g), beta.contiguous(), bounds, options.scale)
        outputs, tiles = (*unless_empty(o, final), None, None), carrying_tiles(k, v)
        carry(
            delta_rule_fwd_states_kernel,
            (q, k, v.contiguous()),
            prepared,
            initial,
            outputs,
            bounds,
            options.scale,
            tiles,
        )
        clear_tail(bounds, o)
    return o, final

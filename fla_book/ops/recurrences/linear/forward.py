# Extracted from chapters/2_linear_attention/02_linear_attention.py. Edit there, and run `fla-book extract`.
"""Linear attention's chunked kernel."""

from typing import Any

from torch import Tensor

from fla_book.ops.common.memory import load, slot_and_channels, store_if_wanted
from fla_book.ops.common.numerics import matmul
from fla_book.ops.common.varlen import count_sequences, sequence_bounds
from fla_book.ops.recurrences.chunks import chunk_rows, load_rows, store_rows
from fla_book.ops.recurrences.decay import chunk_factors
from fla_book.ops.recurrences.states import state_tile, states_or_none
from fla_book.ops.recurrences.tiles import Tiles, carrying_tiles
from fla_book.runtime import cdiv, contiguous, jit
from fla_book.runtime.stand_ins import tl


@jit(do_not_specialize=["given", "T"])
def linear_attn_chunk_kernel(
    input_ptrs: tl.tuple,
    initial_ptr: tl.tensor,
    output_ptrs: tl.tuple,
    cu_seqlens: tl.tensor,
    scale: tl.float64,
    given: tl.int64,
    T: tl.int64,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    C: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    STAGES: tl.constexpr,
    ACC: tl.constexpr,
    REVERSE: tl.constexpr,
) -> None:
    q_ptr, k_ptr, v_ptr, g_ptr = input_ptrs
    o_ptr, final_ptr, states_ptr = output_ptrs
    DOT: tl.constexpr = v_ptr.dtype.element_ty
    head, j = slot_and_channels(V, BV)
    n, h, i = head // H, head % H, tl.arange(0, BK)
    first, stop = sequence_bounds(cu_seqlens, n, T)
    state, inside = state_tile(head, i, j, K, V)
    S = load(initial_ptr, state, inside & (n < given), ACC)
    chunks = tl.cdiv(stop - first, C)
    for c in tl.range(0, chunks, num_stages=STAGES):
        start = first + C * (chunks - 1 - c if REVERSE else c)
        rows = chunk_rows(start, stop, h, H, C)
        q, k = load_rows(q_ptr, rows, i, K), load_rows(k_ptr, rows, i, K)
        v = load_rows(v_ptr, rows, j, V)
        f, E, z, tau = chunk_factors(g_ptr, rows, C, ACC)
        f, E = scale.to(ACC) * f, scale.to(ACC) * E
        if REVERSE:
            f, E, z = z, E.T, f
        store_if_wanted(states_ptr, state + start // C * H * K * V, S, inside)

        W = E * matmul(q, k.T, DOT)
        store_rows(o_ptr, rows, j, V, f[:, None] * matmul(q, S, DOT) + matmul(W, v, DOT))
        S = tau * S + matmul(k.T, z[:, None] * v, DOT)
    store_if_wanted(final_ptr, state, S, inside)


def attend(
    inputs: tuple[Any, ...],
    initial: Tensor | None,
    outputs: tuple[Any, ...],
    cu_seqlens: Tensor | None,
    scale: float,
    reverse: bool = False,
    tiles: Tiles | None = None,
) -> None:
    """From contiguous q, k, v and g, fill o, the final state and the chunks' states. Any of those may be None."""
    _, k, v, g = inputs
    N, (_, T, H, V) = count_sequences(v, cu_seqlens), v.shape
    tiles = tiles or carrying_tiles(k, v, stages=3 if g is None else 2)
    initial, given = states_or_none(initial, v)
    linear_attn_chunk_kernel[(N * H * cdiv(V, tiles.BV),)](
        inputs, initial, outputs, contiguous(cu_seqlens), scale, given, T, REVERSE=reverse, **tiles.constants(k, v)
    )

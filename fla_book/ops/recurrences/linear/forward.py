# Extracted from chapters/2_linear_attention/04_linear_attention.py, chapters/2_linear_attention/05_segments.py. Edit
# there, and run `fla-book extract`.
"""Linear attention's chunked kernel."""

from typing import NamedTuple

from torch import Tensor

from fla_book.ops.common.memory import load, slot_and_channels, store_if_wanted
from fla_book.ops.common.numerics import matmul
from fla_book.ops.common.varlen import sequence_bounds
from fla_book.ops.recurrences.chunks import chunk_rows, load_rows, store_rows
from fla_book.ops.recurrences.decay import chunk_factors
from fla_book.ops.recurrences.driver import Chain
from fla_book.ops.recurrences.states import boundary, state_tile
from fla_book.ops.recurrences.tiles import Tiles, chain_tiles
from fla_book.runtime import jit
from fla_book.runtime.stand_ins import tl


class LinearInputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor | None


@jit(do_not_specialize=["given", "T"])
def linear_attn_chunk_kernel(
    inputs: tl.tuple,
    initial_ptr: tl.tensor,
    outputs: tl.tuple,
    cu_seqlens: tl.tensor,
    scale: tl.float64,
    given: tl.int64,
    T: tl.int64,
    COLUMNS: tl.constexpr,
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
    DOT: tl.constexpr = inputs.v.dtype.element_ty
    head, j = slot_and_channels(COLUMNS, BV)
    n, h, i = head // H, head % H, tl.arange(0, BK)
    first, stop = sequence_bounds(cu_seqlens, n, T)
    state, inside = state_tile(head, i, j, K, COLUMNS)
    S = load(initial_ptr, state, inside & (n < given), ACC)
    chunks = tl.cdiv(stop - first, C)
    for c in tl.range(0, chunks, num_stages=STAGES):
        start = first + C * (chunks - 1 - c if REVERSE else c)
        rows = chunk_rows(start, stop, h, H, C)
        q, k = load_rows(inputs.q, rows, i, K), load_rows(inputs.k, rows, i, K)
        v = load_rows(inputs.v, rows, j, V)
        f, E, z, tau = chunk_factors(inputs.g, rows, C, ACC)
        f, E = scale.to(ACC) * f, scale.to(ACC) * E
        if REVERSE:
            f, E, z = z, E.T, f
        if outputs.states is not None:
            kept_ptr = outputs.states + (boundary(start, n, h, H, C) + REVERSE * H) * K * V
            tl.store(kept_ptr + state_tile(0, i, j, K, V)[0], S, mask=inside)

        W = E * matmul(q, k.T, DOT)
        store_rows(outputs.o, rows, j, V, f[:, None] * matmul(q, S, DOT) + matmul(W, v, DOT))
        S = tau * S + matmul(k.T, z[:, None] * v, DOT)
    store_if_wanted(outputs.final, state, S, inside)


def linear_tiles(inputs: LinearInputs) -> Tiles:
    return chain_tiles(inputs.k, inputs.v, stages=3 if inputs.g is None else 2)


def linear_chain(inputs: LinearInputs, scale: float, reverse: bool = False) -> Chain:
    constants = {"REVERSE": reverse}
    return Chain(linear_attn_chunk_kernel, inputs, scale, linear_tiles(inputs), constants, reverse, fewest_segments=4)

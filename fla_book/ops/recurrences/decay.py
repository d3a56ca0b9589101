# Extracted from chapters/2_linear_attention/04_linear_attention.py,
# chapters/2_linear_attention/07_linear_attention_backward.py, chapters/2_linear_attention/13_mamba2_chain.py. Edit
# there, and run `fla-book extract`.
"""The factors of a scalar decay within a chunk, and its gradient."""

from typing import Any

from fla_book.ops.common.numerics import matmul
from fla_book.ops.recurrences.chunks import Rows, load_scalars
from fla_book.runtime import jit
from fla_book.runtime.stand_ins import tl


@jit
def clamp_decay(g: tl.tensor) -> tl.tensor:
    return tl.where(g < -800, -800, g).to(g.dtype)  # not tl.maximum, which would hide a NaN


@jit
def chunk_factors(g_ptr: tl.tensor, rows: Rows, C: tl.constexpr, ACC: tl.constexpr) -> Any:
    t, s = tl.arange(0, C)[:, None], tl.arange(0, C)[None, :]
    if g_ptr is None:
        f, E, z, tau = tl.full([C], 1, ACC), (t >= s).to(ACC), tl.full([C], 1, ACC), tl.full([], 1, ACC)
    else:
        g = clamp_decay(load_scalars(g_ptr, rows, tl.float64))
        G, whole = tl.cumsum(g, axis=0), tl.sum(g, axis=0)
        high = G.to(ACC)
        low = (G - high).to(ACC)
        between = (high[:, None] - high[None, :]) + (low[:, None] - low[None, :])
        f, E = tl.exp(high), tl.where(t >= s, tl.exp(between), 0)
        z, tau = tl.exp((whole - G).to(ACC)), tl.exp(whole.to(ACC))
    return f, E, z, tau


@jit
def crossing_pairs(pairs: tl.tensor, DOT: tl.constexpr) -> tl.tensor:
    """For each token, the sum of the pairs whose writer is before it, and whose reader is not."""
    t, s = tl.arange(0, pairs.shape[0])[:, None], tl.arange(0, pairs.shape[0])[None, :]
    ones = (s >= t).to(pairs.dtype)
    return tl.sum(tl.where(s < t, matmul(ones, pairs, DOT), 0), axis=1)


@jit
def crossing_ends(reads: tl.tensor, writes: tl.tensor) -> tl.tensor:
    """For each token, the sum of the writes before it, and of the reads from it on."""
    t, s = tl.arange(0, reads.shape[0])[:, None], tl.arange(0, reads.shape[0])[None, :]
    return tl.sum(tl.where(s < t, writes[None, :], reads[None, :]), axis=1)


@jit
def softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    added = (1 + small) - 1
    return tl.maximum(x, 0) + tl.where(added == 0, small, tl.log(1 + small) * small / added)


@jit
def sums_in_base_two(g: tl.tensor) -> Any:
    """Down each column, in float64: the sum up to each token, and the sum after it."""
    wide, per_ln_2 = g.to(tl.float64), tl.full([], 1.4426950408889634, tl.float64)
    G, whole = tl.cumsum(wide, axis=0), tl.sum(wide, axis=0, keep_dims=True)
    return per_ln_2 * G, per_ln_2 * (whole - G)

# Extracted from chapters/20_linear_attention.py. Edit there, and run `fla-book extract`.
"""Linear attention, by chunks: references, kernels and operators."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fla_book.ops.finding_chunks import count_sequences
from fla_book.ops.local_cumsum import slot_and_channels
from fla_book.ops.packed_sequences import sequence_bounds
from fla_book.ops.row_norms import load, store_if_wanted
from fla_book.ops.states import state_tile, states_or_none
from fla_book.runtime import accumulator, architecture, cdiv, contiguous, jit, next_power_of_2
from fla_book.runtime.stand_ins import tl


@jit
def round_to_tf32(x: tl.tensor) -> tl.tensor:
    return ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)


@jit
def as_operand(x: tl.tensor, DOT: tl.constexpr) -> tl.tensor:
    """`x`, rounded to the precision of `DOT` for a product."""
    if DOT == tl.float16 and x.dtype != tl.float16:
        wide = x.to(tl.float32)
        operand = tl.where(wide == wide, round_to_tf32(wide), wide)  # the bits of a NaN could wrap around to zero
    else:
        operand = x.to(DOT)
    return operand


def operand_dtype(v: Tensor) -> torch.dtype:
    """The dtype in which one kernel leaves an operand for another."""
    return torch.float32 if v.dtype == torch.float16 else v.dtype


@jit
def product(a: tl.tensor, b: tl.tensor, DOT: tl.constexpr) -> tl.tensor:
    """`a @ b`, with both rounded to the precision of `DOT`, and summed in float32 or better."""
    a, b = as_operand(a, DOT), as_operand(b, DOT)
    if DOT == tl.float32:
        a_high, b_high = round_to_tf32(a), round_to_tf32(b)
        result = tl.dot(a_high, b_high, tl.dot(a - a_high, b_high, tl.dot(a_high, b - b_high)))
    elif a.dtype != DOT or b.dtype != DOT:
        result = tl.dot(a.to(tl.float32), b.to(tl.float32))
    else:
        result = tl.dot(a, b, input_precision="ieee")  # or AMD's compiler would try tf32 on float64
    return result


@jit
def chunk_rows(start: tl.tensor, stop: tl.tensor, h: tl.tensor, H: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    """The place of the chunk's first token, how far each token's is from it, and which tokens exist."""
    t = tl.arange(0, C)
    return start * H + h, t.to(tl.int64) * H, t < tl.minimum(stop - start, C).to(tl.int32)


@jit
def load_rows(ptr: tl.tensor, rows: tl.tuple, i: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    place, apart, live = rows
    return tl.load(ptr + place * WIDTH + (apart[:, None] * WIDTH + i), mask=live[:, None] & (i < WIDTH), other=0)


@jit
def store_rows(ptr: tl.tensor, rows: tl.tuple, i: tl.tensor, WIDTH: tl.constexpr, tile: tl.tensor) -> None:
    place, apart, live = rows
    if ptr is not None:
        tl.store(ptr + place * WIDTH + (apart[:, None] * WIDTH + i), tile, mask=live[:, None] & (i < WIDTH))


@jit
def load_scalars(ptr: tl.tensor, rows: tl.tuple, ACC: tl.constexpr) -> tl.tensor:
    return load(ptr + rows[0], rows[1], rows[2], ACC)


@jit
def store_scalars(ptr: tl.tensor, rows: tl.tuple, scalars: tl.tensor) -> None:
    store_if_wanted(ptr, rows[0] + rows[1], scalars, rows[2])


@jit
def bounded(g: tl.tensor) -> tl.tensor:
    return tl.where(g < -800, -800, g).to(g.dtype)  # not tl.maximum, which would hide a NaN


@jit
def chunk_factors(g_ptr: tl.tensor, rows: tl.tuple, C: tl.constexpr, ACC: tl.constexpr) -> Any:
    t, s = tl.arange(0, C)[:, None], tl.arange(0, C)[None, :]
    if g_ptr is None:
        f, E, z, tau = tl.full([C], 1, ACC), (t >= s).to(ACC), tl.full([C], 1, ACC), tl.full([], 1, ACC)
    else:
        g = bounded(load_scalars(g_ptr, rows, tl.float64))
        G, whole = tl.cumsum(g, axis=0), tl.sum(g, axis=0)
        high = G.to(ACC)
        low = (G - high).to(ACC)
        between = (high[:, None] - high[None, :]) + (low[:, None] - low[None, :])
        f, E = tl.exp(high), tl.where(t >= s, tl.exp(between), 0)
        z, tau = tl.exp((whole - G).to(ACC)), tl.exp(whole.to(ACC))
    return f, E, z, tau


@jit(do_not_specialize=["given", "T"])
def linear_kernel(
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

        W = E * product(q, k.T, DOT)
        store_rows(o_ptr, rows, j, V, f[:, None] * product(q, S, DOT) + product(W, v, DOT))
        S = tau * S + product(k.T, z[:, None] * v, DOT)
    store_if_wanted(final_ptr, state, S, inside)


class Tiles(NamedTuple):
    C: int
    BK: int
    BV: int
    stages: int
    warps: int

    def constants(self, k: Tensor, v: Tensor) -> dict[str, Any]:
        sizes = {"H": v.shape[2], "K": k.shape[3], "V": v.shape[3], "C": self.C, "BK": self.BK, "BV": self.BV}
        return sizes | {"STAGES": self.stages, "ACC": accumulator(v.dtype), "num_warps": self.warps}


def tile_side(size: int, at_most: int = 256) -> int:
    return min(max(next_power_of_2(size), 16), at_most)


def is_tuned(k: Tensor, v: Tensor) -> bool:
    usual_sizes = (64, 128) if v.dtype == torch.float16 else (64, 128, 256)  # its operands take twice the room
    usual_heads = all(size in usual_sizes for size in (k.shape[3], v.shape[3]))
    return usual_heads and v.itemsize == 2 and architecture(v) == "sm90"


def chunk_length(k: Tensor, v: Tensor) -> int:
    return 64 if is_tuned(k, v) else 32 if max(k.shape[3], v.shape[3]) * v.itemsize <= 256 else 16


def carrying_tiles(k: Tensor, v: Tensor, stages: int = 2) -> Tiles:
    """For a kernel whose programs each hold all the rows, and some columns, of a state."""
    BK, C = tile_side(k.shape[3]), chunk_length(k, v)
    if is_tuned(k, v):
        return Tiles(C, BK, 64, stages=stages if BK < 256 else 1, warps=4)
    return Tiles(C, BK, tile_side(v.shape[3], C), stages=2 if BK * v.itemsize <= 512 else 1, warps=2)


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
    linear_kernel[(N * H * cdiv(V, tiles.BV),)](
        inputs, initial, outputs, contiguous(cu_seqlens), scale, given, T, REVERSE=reverse, **tiles.constants(k, v)
    )

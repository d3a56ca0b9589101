# Extracted from chapters/2_linear_attention/03_states.py, chapters/2_linear_attention/04_linear_attention.py,
# chapters/2_linear_attention/07_linear_attention_backward.py, chapters/2_linear_attention/10_gla_operators.py,
# chapters/3_delta_rules/05_delta_chain.py. Edit there, and run `fla-book extract`.
"""Allocating, addressing and keeping states."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fla_book.ops.common.memory import load, store_if_wanted
from fla_book.ops.common.numerics import as_operand, matmul, operand_dtype
from fla_book.ops.common.pools import Pool, clear_rows, open_pool, pool_row, require_pool
from fla_book.ops.common.varlen import count_sequences
from fla_book.runtime import accumulator_dtype, allocate, jit
from fla_book.runtime.stand_ins import tl


def starting_state(k: Tensor, v: Tensor, initial_state: Tensor | None, cu_seqlens: Tensor | None) -> Tensor:
    wide = accumulator_dtype(v.dtype)
    shape = count_sequences(v, cu_seqlens), v.shape[2], k.shape[3], v.shape[3]
    return v.new_zeros(shape, dtype=wide) if initial_state is None else initial_state.to(wide, copy=True)


def turned(state: Any, is_wanted: bool) -> Any:
    """A view of `[N, H, K, V]` states as `[N, H, V, K]`, or the other way. A state that is absent stays so."""
    return state.mT if is_wanted and state is not None and state.ndim == 4 else state


def returned_state(final: Tensor, is_wanted: bool, v_first: bool) -> Tensor | None:
    if not is_wanted:
        return None
    return final.mT.contiguous() if v_first else final


@jit
def state_tile(head: tl.tensor, i: tl.tensor, j: tl.tensor, K: tl.constexpr, V: tl.constexpr) -> Any:
    return (head * K + i[:, None]) * V + j[None, :], (i[:, None] < K) & (j[None, :] < V)


def allocate_outputs(k: Tensor, v: Tensor, cu_seqlens: Tensor | None, keep_final: bool) -> tuple[Tensor, Tensor]:
    B, T, H, V = v.shape
    shape = count_sequences(v, cu_seqlens), H, k.shape[3], V
    return v.new_empty(B, T, H, V), allocate(v, shape, accumulator_dtype(v.dtype) if keep_final else None)


def states_or_none(states: Tensor | None, v: Tensor) -> tuple[Tensor, int]:
    """A pointer that a kernel can always load from, and how many sequences' states lie there."""
    if states is None:
        return v.new_empty(0, dtype=accumulator_dtype(v.dtype)), 0
    return states.contiguous(), states.shape[0]


@jit
def boundary(start: tl.tensor, n: tl.tensor, h: tl.tensor, H: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """The number of the state before a chunk. The one after it is H further on."""
    return (start // C + 2 * n) * H + h


@jit
def state_dot(
    S_ptr: tl.tensor, dS_ptr: tl.tensor, number: tl.tensor, SIZE: tl.constexpr, ACC: tl.constexpr
) -> tl.tensor:
    """The sum of `S * dS` for one chunk, where a state has `SIZE` elements."""
    BLOCK: tl.constexpr = 8192  # two whole states might not fit in the registers
    total = tl.zeros([], ACC)
    for block in tl.static_range((SIZE + BLOCK - 1) // BLOCK):
        at = block * BLOCK + tl.arange(0, BLOCK)
        S = load(S_ptr + number * SIZE, at, at < SIZE, ACC)
        total += tl.sum(S * load(dS_ptr + number * SIZE, at, at < SIZE, ACC))
    return total


def count_boundaries(v: Tensor, N: Any, C: int) -> int:
    return v.shape[0] * v.shape[1] // C + 2 * N


def allocate_states(k: Tensor, v: Tensor, N: Any, C: int) -> Tensor:
    """A transposed state for each boundary and head. They only enter matmuls, so they can be rounded."""
    return v.new_empty(count_boundaries(v, N, C), *v.shape[2:], k.shape[3], dtype=operand_dtype(v))


def upstream_of(v: Tensor, do: Tensor | None, dfinal: Tensor | None, keep_final: bool) -> tuple[Tensor, Tensor | None]:
    """Autograd gives None for a result that was not used. The kernels can do without `dfinal`, but not without `do`."""
    return torch.zeros_like(v) if do is None else do, dfinal if keep_final else None


class StepStates(NamedTuple):
    """Where a recurrent kernel finds its states, and where it leaves them."""

    initial: Tensor
    given: int
    final: Tensor  # empty if it is not wanted
    pool: Pool | None = None


def own_states(
    k: Tensor, v: Tensor, initial: Tensor | None, cu_seqlens: Tensor | None, keep_final: bool, v_first: bool
) -> StepStates:
    N, (_, _, H, V), K = count_sequences(v, cu_seqlens), v.shape, k.shape[3]
    final = allocate(v, (N, H, V, K) if v_first else (N, H, K, V), accumulator_dtype(v.dtype) if keep_final else None)
    return StepStates(*states_or_none(initial, v), final)


def pooled_states(pool: Tensor, indices: Tensor) -> StepStates:
    return StepStates(pool, indices.shape[0], pool, open_pool(pool, indices))


def require_state_pool(pool: Any, indices: Any, k: Tensor, v: Tensor, cu_seqlens: Tensor | None, v_first: bool) -> None:
    (_, _, H, V), K = v.shape, k.shape[3]
    require_pool(pool, indices, count_sequences(v, cu_seqlens), (H, V, K) if v_first else (H, K, V), v)


@jit
def into_pool(
    pool: Pool,
    tile: tl.tuple,
    o_ptr: tl.tensor,
    head: tl.tensor,
    j: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
) -> Any:
    """A state's offsets and mask within the pool, and where its steps stop. Padding has none, and outputs of zero."""
    state, inside = tile
    row = pool_row(pool, head // H)
    stop_steps = tl.where(row >= 0, stop, first)
    clear_rows(o_ptr, head % H * V + j, j < V, stop_steps, stop, H * V)
    return state + (row * pool.stride - head // H * H * K * V), inside & (row >= 0), stop_steps


@jit
def leave_state(ptr: tl.tensor, pool: Pool, state: tl.tensor, S: tl.tensor, inside: tl.tensor) -> None:
    if pool is not None:
        tl.debug_barrier()  # two threads may hold the same element, and both must have read it
    store_if_wanted(ptr, state, S, inside)


@jit
def keep_state(
    ptr: tl.tensor, number: tl.tensor, St: tl.tensor, j: tl.tensor, K: tl.constexpr, V: tl.constexpr
) -> None:
    if ptr is not None:
        at, inside = state_tile(0, j, tl.arange(0, St.shape[1]), V, K)
        tl.store(ptr + number * K * V + at, St, inside)


@jit
def read_state(St: tl.tensor, k: tl.tensor, FINDS_MAP: tl.constexpr, DOT: tl.constexpr) -> tl.tensor:
    held = matmul(St, k.T, DOT)
    if FINDS_MAP and DOT.primitive_bitwidth == 16:
        held += matmul(St - as_operand(St, DOT), k.T, DOT)
    return held

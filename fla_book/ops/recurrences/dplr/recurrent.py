# Extracted from chapters/4_dplr/01_dplr_recurrent.py. Edit there, and run `fla-book extract`.
"""The DPLR rule's forward pass, token by token."""

from typing import Any, NamedTuple

from torch import Tensor

from fla_book.ops.common.memory import load, slot_and_channels, store_if_wanted
from fla_book.ops.common.varlen import clear_tail, count_sequences, sequence_bounds
from fla_book.ops.recurrences.arguments import default_scale, require_recurrence
from fla_book.ops.recurrences.states import StepStates, into_pool, leave_state, state_tile
from fla_book.runtime import accumulator, all_contiguous, cdiv, check_bounds, contiguous, count_sms, is_traced, jit
from fla_book.runtime import next_power_of_2, require_flag, unless_empty
from fla_book.runtime.stand_ins import tl


@jit
def load_keys(
    ptrs: tl.tuple, place: tl.tensor, i: tl.tensor, K: tl.constexpr, RATE: tl.constexpr, ACC: tl.constexpr
) -> Any:
    q_ptr, k_ptr, a_ptr, b_ptr, w_ptr = ptrs
    at, inside = place * K + i, i < K
    q, k = load(q_ptr, at, inside, ACC), load(k_ptr, at, inside, ACC)
    a, b = load(a_ptr, at, inside, ACC), load(b_ptr, at, inside, ACC)
    if RATE:
        a, b = -a, a * b
    return q[:, None], k[:, None], a[:, None], b[:, None], tl.exp(load(w_ptr, at, inside, ACC))[:, None]


@jit
def place_at(
    step: tl.tensor, first: tl.tensor, stop: tl.tensor, h: tl.tensor, H: tl.constexpr, REVERSE: tl.constexpr
) -> Any:
    return (stop - 1 - step if REVERSE else first + step) * H + h


@jit(do_not_specialize=["given", "T", "C"])
def dplr_recurrent_kernel(
    key_ptrs: tl.tuple,
    v_ptr: tl.tensor,
    initial_ptr: tl.tensor,
    o_ptr: tl.tensor,
    final_ptr: tl.tensor,
    u_ptr: tl.tensor,
    checkpoints_ptr: tl.tensor,
    cu_seqlens: tl.tensor,
    scale: tl.float64,
    given: tl.int64,
    T: tl.int64,
    C: tl.int64,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    RATE: tl.constexpr,
    REVERSE: tl.constexpr,
    STAGES: tl.constexpr,
    ACC: tl.constexpr,
    V_FIRST: tl.constexpr = False,
    pool: tl.tuple = None,
) -> None:
    head, j = slot_and_channels(V, BV)
    n, h, i = head // H, head % H, tl.arange(0, BK)
    first, stop = sequence_bounds(cu_seqlens, n, T)
    state, inside = state_tile(head, i, j, K, V)
    if V_FIRST:
        state = (head * V + j[None, :]) * K + i[:, None]
    if pool is not None:
        state, inside, stop = into_pool(pool, (state, inside), o_ptr, head, j, first, stop, H, K, V)
    S = load(initial_ptr, state, inside & (n < given), ACC)
    v = load(v_ptr, place_at(0, first, stop, h, H, REVERSE) * V + j, (j < V) & (first < stop), ACC)
    for step in tl.range(0, stop - first, num_stages=STAGES):
        if checkpoints_ptr is not None and step & (C - 1) == 0:
            tl.store(checkpoints_ptr + state + (first + step) // C * H * K * V, S, mask=inside)
        place, next_place = place_at(step, first, stop, h, H, REVERSE), place_at(step + 1, first, stop, h, H, REVERSE)
        next_v = load(v_ptr, next_place * V + j, (j < V) & (step + 1 < stop - first), ACC)
        q, k, a, b, factor = load_keys(key_ptrs, place, i, K, RATE, ACC)

        u = tl.sum(a * S, axis=0)
        S = factor * S + b * u[None, :] + k * v[None, :]
        store_if_wanted(o_ptr, place * V + j, scale.to(ACC) * tl.sum(q * S, axis=0), j < V)
        store_if_wanted(u_ptr, place * V + j, u, j < V)
        v = next_v
    leave_state(final_ptr, pool, state, S, inside)


class Tuning(NamedTuple):
    elements: int
    warps: int = 1
    stages: int = 4


def tune_recurrent(v: Tensor, state_elements: int) -> Tuning:
    return Tuning(min(max(next_power_of_2(state_elements // (4 * count_sms(v))), 512), 2048))


class Recurrent(NamedTuple):
    scale: float
    rate: bool
    reverse: bool
    keep_final: bool
    v_first: bool = False  # only a pool is taken that way, and other states are transposed


def by_columns(
    k: Tensor, v: Tensor, N: int, options: Recurrent, tuning: Tuning | None = None
) -> tuple[Any, dict[str, Any]]:
    """The grid and the constants of a kernel whose programs hold whole columns of a state."""
    (H, K), V, BK = k.shape[2:], v.shape[3], next_power_of_2(k.shape[3])
    tuning = tuning or tune_recurrent(v, N * H * K * V)
    BV = min(next_power_of_2(V), tuning.elements // BK)
    sizes = {"H": H, "K": K, "V": V, "BK": BK, "BV": BV, "ACC": accumulator(v.dtype)}
    flags = {"RATE": options.rate, "REVERSE": options.reverse, "STAGES": tuning.stages, "num_warps": tuning.warps}
    return (N * H * cdiv(V, BV),), sizes | flags


def run_recurrent(
    keys: Any,
    v: Tensor,
    states: StepStates,
    cu_seqlens: Tensor | None,
    options: Recurrent,
    tuning: Tuning | None = None,
) -> Tensor:
    """`keys` are q, k, a, b and w."""
    N, (B, T, H, V) = count_sequences(v, cu_seqlens), v.shape
    check_bounds(cu_seqlens, total=T)
    o = v.new_empty(B, T, H, V)
    if not is_traced(v):
        grid, constants = by_columns(keys[0], v, N, options, tuning)
        pointers = all_contiguous(keys), v.contiguous(), states.initial, o, *unless_empty(states.final), None, None
        others = contiguous(cu_seqlens), options.scale, states.given, T, 1
        dplr_recurrent_kernel[grid](*pointers, *others, **constants, V_FIRST=options.v_first, pool=states.pool)
        clear_tail(cu_seqlens, o)
    return o


def checked_recurrent(
    keys: dict[str, Tensor],
    v: Tensor,
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
    asked: Any,
    v_first: bool = False,
) -> Recurrent:
    """`asked` is a `Recurrent` as the caller gave it. The result is safe to use."""
    require_recurrence(keys, v, initial_state, cu_seqlens, v_first=v_first)
    require_flag("reverse", asked.reverse)
    require_flag("output_final_state", asked.keep_final)
    return Recurrent(default_scale(asked.scale, keys["k"].shape[3]), *asked[1:])

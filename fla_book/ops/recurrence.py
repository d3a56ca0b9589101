# Extracted from chapters/18_recurrence.py. Edit there, and run `fla-book extract`.
"""The recurrence: references, kernels and operators."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fla_book.ops.finding_chunks import count_sequences, with_zero_tail
from fla_book.ops.local_cumsum import slot_and_channels
from fla_book.ops.packed_sequences import clear_tail, sequence_bounds
from fla_book.ops.row_norms import load, store_if_wanted
from fla_book.ops.states import (
    allocate_outputs,
    default_scale,
    each_sequence,
    require_recurrence,
    starting_state,
    state_tile,
    states_or_none,
)
from fla_book.runtime import (
    accumulator,
    accumulator_dtype,
    all_contiguous,
    cdiv,
    check_bounds,
    contiguous,
    is_traced,
    jit,
    multiprocessors,
    next_power_of_2,
    require_flag,
    unless_empty,
)
from fla_book.runtime.stand_ins import tl


def walk_batch(v: Tensor, q: Tensor, k: Tensor, a: Tensor, b: Tensor, w: Tensor, S: Tensor, reverse: bool) -> Any:
    tokens = list(zip(*(each.unbind(1) for each in (q, k, v, a, b, w)), strict=True))
    direction, outputs = -1 if reverse else 1, []
    for q_t, k_t, v_t, a_t, b_t, w_t in tokens[::direction]:
        u = (a_t[..., None] * S).sum(-2)
        S = w_t[..., None].exp() * S + b_t[..., None] * u[..., None, :] + k_t[..., None] * v_t[..., None, :]
        outputs.append((q_t[..., None] * S).sum(-2))
    return torch.stack(outputs[::direction], dim=1) if outputs else v, S


def fused_recurrent_dplr_delta_rule_ref(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    gk: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`fused_recurrent_dplr_delta_rule` in plain PyTorch."""
    S = starting_state(k, v, initial_state, cu_seqlens)
    tensors = [each.to(S.dtype) for each in (v, q, k, a, b, gk)]
    o, S = each_sequence(functools.partial(walk_batch, reverse=reverse), tensors, S, cu_seqlens)
    return (default_scale(scale, k.shape[3]) * o).to(v.dtype), S if output_final_state else None


def fused_mul_recurrent_rwkv7_ref(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    kk: Tensor,
    a: Tensor,
    scale: float | None = 1.0,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`fused_mul_recurrent_rwkv7` in plain PyTorch."""
    kk, a = with_zero_tail(kk, cu_seqlens), with_zero_tail(a, cu_seqlens)
    b = kk.to(accumulator_dtype(v.dtype)) * a
    options = scale, initial_state, output_final_state, reverse, cu_seqlens
    return fused_recurrent_dplr_delta_rule_ref(r, k, v, -kk, b, w, *options)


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
def walk_kernel(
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
) -> None:
    head, j = slot_and_channels(V, BV)
    n, h, i = head // H, head % H, tl.arange(0, BK)
    first, stop = sequence_bounds(cu_seqlens, n, T)
    state, inside = state_tile(head, i, j, K, V)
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
    store_if_wanted(final_ptr, state, S, inside)


class Tuning(NamedTuple):
    elements: int
    warps: int = 1
    stages: int = 4


def tune_walk(v: Tensor, state_elements: int) -> Tuning:
    return Tuning(min(max(next_power_of_2(state_elements // (4 * multiprocessors(v))), 512), 2048))


class Walk(NamedTuple):
    scale: float
    rate: bool
    reverse: bool
    keep_final: bool


def by_columns(k: Tensor, v: Tensor, N: int, options: Walk, tuning: Tuning | None = None) -> tuple[Any, dict[str, Any]]:
    """The grid and the constants of a kernel whose programs hold whole columns of a state."""
    (H, K), V, BK = k.shape[2:], v.shape[3], next_power_of_2(k.shape[3])
    tuning = tuning or tune_walk(v, N * H * K * V)
    BV = min(next_power_of_2(V), tuning.elements // BK)
    sizes = {"H": H, "K": K, "V": V, "BK": BK, "BV": BV, "ACC": accumulator(v.dtype)}
    flags = {"RATE": options.rate, "REVERSE": options.reverse, "STAGES": tuning.stages, "num_warps": tuning.warps}
    return (N * H * cdiv(V, BV),), sizes | flags


def run_walk(
    keys: tuple[Tensor, ...],
    v: Tensor,
    initial: Tensor | None,
    cu_seqlens: Tensor | None,
    options: Walk,
    tuning: Tuning | None = None,
) -> tuple[Tensor, Tensor]:
    """`keys` are q, k, a, b and w."""
    N, T = count_sequences(v, cu_seqlens), v.shape[1]
    check_bounds(cu_seqlens, total=T)
    o, final = allocate_outputs(keys[0], v, cu_seqlens, options.keep_final)
    if not is_traced(v):
        grid, constants = by_columns(keys[0], v, N, options, tuning)
        states, given = states_or_none(initial, v)
        pointers = all_contiguous(keys), v.contiguous(), states, o, *unless_empty(final), None, None
        walk_kernel[grid](*pointers, contiguous(cu_seqlens), options.scale, given, T, 1, **constants)
        clear_tail(cu_seqlens, o)
    return o, final


def checked_walk(
    keys: dict[str, Tensor], v: Tensor, initial_state: Tensor | None, cu_seqlens: Tensor | None, asked: Any
) -> Walk:
    """`asked` is a `Walk` as the caller gave it. The result is safe to use."""
    require_recurrence(keys, v, initial_state, cu_seqlens)
    require_flag("reverse", asked.reverse)
    require_flag("output_final_state", asked.keep_final)
    return asked._replace(scale=default_scale(asked.scale, next(iter(keys.values())).shape[3]))

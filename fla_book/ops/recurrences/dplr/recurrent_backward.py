# Extracted from chapters/4_dplr/02_dplr_recurrent_backward.py. Edit there, and run `fla-book extract`.
"""The DPLR rule's backward pass token by token, and its recurrent operators."""

import math
from typing import Any

import torch
from torch import Tensor

from fla_book.ops.common.memory import load, slot_and_channels, store_if_wanted
from fla_book.ops.common.pools import has_pool
from fla_book.ops.common.varlen import clear_tail, count_sequences, sequence_bounds
from fla_book.ops.recurrences.dplr.recurrent import Recurrent, Tuning, by_columns, checked_recurrent
from fla_book.ops.recurrences.dplr.recurrent import dplr_recurrent_kernel, load_keys, place_at, run_recurrent
from fla_book.ops.recurrences.states import own_states, pooled_states, require_state_pool, returned_state, state_tile
from fla_book.ops.recurrences.states import states_or_none, turned, upstream_of
from fla_book.runtime import Call, accumulator_dtype, all_contiguous, allocate_gradients, by_narrow_heads, cdiv
from fla_book.runtime import contiguous, is_traced, jit, next_power_of_2, operator, pool_operator, unless_empty
from fla_book.runtime.stand_ins import tl


def checkpoint_interval(tokens: int, N: int) -> int:
    return next_power_of_2(math.isqrt(tokens // max(2 * N, 1)))


@jit(do_not_specialize=["given", "T"])
def dplr_recurrent_bwd_columns_kernel(
    key_ptrs: tl.tuple,
    do_ptr: tl.tensor,
    dfinal_ptr: tl.tensor,
    du_ptr: tl.tensor,
    dv_ptr: tl.tensor,
    dinitial_ptr: tl.tensor,
    cu_seqlens: tl.tensor,
    scale: tl.float64,
    given: tl.int64,
    T: tl.int64,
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
    dS = load(dfinal_ptr, state, inside & (n < given), ACC)
    for step in tl.range(0, stop - first, num_stages=STAGES):
        place = place_at(step, first, stop, h, H, not REVERSE)
        value = place * V + j
        q, k, a, b, factor = load_keys(key_ptrs, place, i, K, RATE, ACC)
        dS += q * (scale.to(ACC) * load(do_ptr, value, j < V, ACC))[None, :]
        du = tl.sum(b * dS, axis=0)
        store_if_wanted(du_ptr, value, du, j < V)
        store_if_wanted(dv_ptr, value, tl.sum(k * dS, axis=0), j < V)
        dS = factor * dS + a * du[None, :]
    store_if_wanted(dinitial_ptr, state, dS, inside)


@jit
def store_erasure(
    key_ptrs: tl.tuple,
    gradient_ptrs: tl.tuple,
    at: tl.tensor,
    inside: tl.tensor,
    da: tl.tensor,
    db: tl.tensor,
    RATE: tl.constexpr,
) -> None:
    if RATE:
        kappa, alpha = load(key_ptrs[2], at, inside, da.dtype), load(key_ptrs[3], at, inside, da.dtype)
        da, db = alpha * db - da, kappa * db
    store_if_wanted(gradient_ptrs[2], at, da, inside)
    store_if_wanted(gradient_ptrs[3], at, db, inside)


@jit(do_not_specialize=["given", "T", "C"])
def dplr_recurrent_bwd_rows_kernel(
    key_ptrs: tl.tuple,
    value_ptrs: tl.tuple,
    dfinal_ptr: tl.tensor,
    checkpoints_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    gradient_ptrs: tl.tuple,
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
    v_ptr, u_ptr, do_ptr, du_ptr = value_ptrs
    dq_ptr, dk_ptr, _, _, dw_ptr = gradient_ptrs
    head, i = slot_and_channels(K, BK)
    n, h, j = head // H, head % H, tl.arange(0, BV)
    first, stop = sequence_bounds(cu_seqlens, n, T)
    state, inside = state_tile(head, i, j, K, V)
    scratch = state + head * (C - 1) * K * V
    dS = load(dfinal_ptr, state, inside & (n < given), ACC)
    for c in tl.range(tl.cdiv(stop - first, C) - 1, -1, -1):
        L = tl.minimum(C, stop - first - c * C)
        S = load(checkpoints_ptr, state + (first // C + c) * H * K * V, inside, ACC)
        for s in tl.range(0, L, num_stages=STAGES):
            tl.store(scratch_ptr + scratch + s * K * V, S, mask=inside)
            place = place_at(c * C + s, first, stop, h, H, REVERSE)
            value = (place * V + j)[None, :]
            q, k, a, b, factor = load_keys(key_ptrs, place, i, K, RATE, ACC)
            S = factor * S + b * load(u_ptr, value, j < V, ACC) + k * load(v_ptr, value, j < V, ACC)
            dq = scale.to(ACC) * tl.sum(S * load(do_ptr, value, j < V, ACC), axis=1)
            store_if_wanted(dq_ptr, place * K + i, dq, i < K)
        tl.debug_barrier()
        for back in tl.range(0, L, num_stages=STAGES):
            s = L - 1 - back
            S = load(scratch_ptr, scratch + s * K * V, inside, ACC)
            place = place_at(c * C + s, first, stop, h, H, REVERSE)
            key, value = place * K + i, (place * V + j)[None, :]
            q, k, a, b, factor = load_keys(key_ptrs, place, i, K, RATE, ACC)
            u, du = load(u_ptr, value, j < V, ACC), load(du_ptr, value, j < V, ACC)
            dS += q * (scale.to(ACC) * load(do_ptr, value, j < V, ACC))
            store_if_wanted(dk_ptr, key, tl.sum(dS * load(v_ptr, value, j < V, ACC), axis=1), i < K)
            store_erasure(key_ptrs, gradient_ptrs, key, i < K, tl.sum(S * du, axis=1), tl.sum(dS * u, axis=1), RATE)
            dS *= factor
            store_if_wanted(dw_ptr, key, tl.sum(dS * S, axis=1), i < K)
            dS += a * du
        tl.debug_barrier()


BY_ROWS = Tuning(1024, 1, 3)


@operator
def dplr_recurrent(
    q: Tensor,
    k: Tensor,
    a: Tensor,
    b: Tensor,
    w: Tensor,
    v: Tensor,
    initial: Tensor | None,
    cu_seqlens: Tensor | None,
    options: Recurrent,
) -> tuple[Tensor, Tensor]:
    states = own_states(k, v, initial, cu_seqlens, options.keep_final, v_first=False)
    return run_recurrent((q, k, a, b, w), v, states, cu_seqlens, options), states.final


@pool_operator
def dplr_in_pool(
    inputs: list[Tensor], pool: Tensor, indices: Tensor, cu_seqlens: Tensor | None, options: Recurrent
) -> Tensor:
    return run_recurrent(inputs[:5], inputs[5], pooled_states(pool, indices), cu_seqlens, options)


@operator
def dplr_recurrent_backward(
    q: Tensor,
    k: Tensor,
    a: Tensor,
    b: Tensor,
    w: Tensor,
    v: Tensor,
    initial: Tensor | None,
    cu_seqlens: Tensor | None,
    do: Tensor,
    dfinal: Tensor | None,
    wanted: list[bool],
    options: Recurrent,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    (initial, given), (dfinal, dgiven) = states_or_none(initial, v), states_or_none(dfinal, v)
    dq, dk, da, db, dw, dv, dinitial = allocate_gradients([q, k, a, b, w, v, initial], wanted)
    if not is_traced(v):
        keys, v, do, bounds = all_contiguous((q, k, a, b, w)), v.contiguous(), do.contiguous(), contiguous(cu_seqlens)
        N, (B, T, H, K), V, wide = count_sequences(v, bounds), k.shape, v.shape[3], accumulator_dtype(v.dtype)
        du = torch.empty_like(v, dtype=wide) if any(wanted[:5]) else None
        grid, constants = by_columns(k, v, N, options)
        pointers = keys, do, dfinal, du, *unless_empty(dv, dinitial), bounds
        dplr_recurrent_bwd_columns_kernel[grid](*pointers, options.scale, dgiven, T, **constants)
        if du is not None:
            C, u = checkpoint_interval(B * T, N), torch.empty_like(du)
            checkpoints, scratch = u.new_empty(B * T // C + N, H, K, V), u.new_empty(N, H, C, K, V)
            dplr_recurrent_kernel[grid](
                keys, v, initial, None, None, u, checkpoints, bounds, 1.0, given, T, C, **constants
            )

            BK = min(next_power_of_2(K), BY_ROWS.elements // next_power_of_2(V))
            constants |= {"BK": BK, "BV": next_power_of_2(V), "STAGES": BY_ROWS.stages, "num_warps": BY_ROWS.warps}
            pointers = (
                keys,
                (v, u, do, du),
                dfinal,
                checkpoints,
                scratch,
                tuple(unless_empty(dq, dk, da, db, dw)),
                bounds,
            )
            dplr_recurrent_bwd_rows_kernel[(N * H * cdiv(K, BK),)](*pointers, options.scale, dgiven, T, C, **constants)
        clear_tail(bounds, dq, dk, da, db, dw, dv)
    return dq, dk, da, db, dw, dv, dinitial


RECURRENT_INPUTS = "q", "k", "a", "b", "w", "v", "initial"


@dplr_recurrent.backward(saving=[*RECURRENT_INPUTS, "cu_seqlens"], outputs=["o", "final"])
def dplr_recurrent_gradients(call: Call, do: Tensor | None, dfinal: Tensor | None) -> dict[str, Tensor]:
    upstream = upstream_of(call.v, do, dfinal, call.options.keep_final)
    inputs = call.values(*RECURRENT_INPUTS)
    arguments: Any = *inputs, call.cu_seqlens, *upstream, call.wants(*RECURRENT_INPUTS), call.options
    return dict(zip(RECURRENT_INPUTS, dplr_recurrent_backward(*arguments), strict=True))


def recur(
    keys: dict[str, Tensor], v: Tensor, states: Any, cu_seqlens: Tensor | None, *asked: Any, v_first: bool
) -> Any:
    initial, pool, indices = states
    options = checked_recurrent(keys, v, initial, cu_seqlens, Recurrent(*asked), v_first)
    if has_pool(pool, indices, initial):
        require_state_pool(pool, indices, keys["k"], v, cu_seqlens, v_first)
        return dplr_in_pool([*keys.values(), v], pool, indices, cu_seqlens, options._replace(v_first=v_first)), None

    def recurrence(*tensors: Any) -> Any:
        arguments: Any = *tensors, cu_seqlens, options
        return dplr_recurrent(*arguments)

    o, final = by_narrow_heads(recurrence, list(keys.values()), v, turned(initial, v_first))
    return o, returned_state(final, options.keep_final, v_first)


def fused_recurrent_dplr_delta_rule(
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
    *,
    state_v_first: bool = False,
    state_pool: Tensor | None = None,
    state_indices: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """For each token in turn, `S ← diag(exp gk) S + b (aᵀS) + k vᵀ`, and then `o = scale · qᵀS`.

    Args:
        q: `[B, T, H, K]`, with K at most 256. So are `k`, `a`, `b` and `gk`, each in any floating dtype.
        v: `[B, T, H, V]`.
        gk: The natural logarithm of the decay factor, from 0 to −inf.
        scale: None means `K ** -0.5`.
        initial_state: `[N, H, K, V]`. None stands for zeros.
        output_final_state: Return the state after each sequence. For an empty one, that is its initial state.
        reverse: Take each sequence from its last token to its first.
        cu_seqlens: The `[N + 1]` bounds of packed sequences. B is then 1.
        state_v_first: Both states are `[N, H, V, K]`.
        state_pool: In place of `initial_state`, any number of states. Sequence n starts from row `state_indices[n]`,
            and overwrites it. The call then returns no state, and has no gradient.
        state_indices: `[N]` integers. A negative one marks padding, which gets zeros and touches no row.

    Returns:
        The output, like `v`, and the final state or None. The state is float32, or float64 if `v` is.
    """
    keys = {"q": q, "k": k, "a": a, "b": b, "gk": gk}
    states = initial_state, state_pool, state_indices
    return recur(keys, v, states, cu_seqlens, scale, False, reverse, output_final_state, v_first=state_v_first)


def fused_mul_recurrent_rwkv7(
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
    *,
    state_v_first: bool = False,
    state_pool: Tensor | None = None,
    state_indices: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`fused_recurrent_dplr_delta_rule(r, k, v, -kk, kk * a, w, ...)`, with a default scale of 1.

    `kk` should have length one in each head, and `a` is the rate. `w` is the logarithm of the decay factor.
    """
    keys = {"r": r, "k": k, "kk": kk, "a": a, "w": w}
    states = initial_state, state_pool, state_indices
    return recur(keys, v, states, cu_seqlens, scale, True, reverse, output_final_state, v_first=state_v_first)


def fused_recurrent_rwkv7(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    scale: float | None = 1.0,
    initial_state: Tensor | None = None,
    output_final_state: bool = True,
    cu_seqlens: Tensor | None = None,
    *,
    state_v_first: bool = False,
    state_pool: Tensor | None = None,
    state_indices: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`fused_recurrent_dplr_delta_rule(r, k, v, a, b, w, ...)`, with a default scale of 1.

    By default it returns the final state. `w` is the logarithm of the decay factor.
    """
    keys = {"r": r, "k": k, "a": a, "b": b, "w": w}
    states = initial_state, state_pool, state_indices
    return recur(keys, v, states, cu_seqlens, scale, False, False, output_final_state, v_first=state_v_first)

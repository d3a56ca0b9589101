# Extracted from chapters/2_linear_attention/10_gla_operators.py. Edit there, and run `fla-book extract`.
"""GLA's operators, by chunks and token by token."""

from typing import Any

from torch import Tensor

from fla_book.ops.common.memory import load, slot_and_channels, store_if_wanted
from fla_book.ops.common.pools import has_pool
from fla_book.ops.common.varlen import clear_tail, count_sequences, sequence_bounds
from fla_book.ops.recurrences.arguments import default_scale, require_recurrence, require_scalars
from fla_book.ops.recurrences.driver import Outputs, allocate_entering, from_entering, run_chunks
from fla_book.ops.recurrences.halves import require_decays
from fla_book.ops.recurrences.linear.backward import Linear, linear_backward
from fla_book.ops.recurrences.linear.gla.backward import Gla, gla_backward
from fla_book.ops.recurrences.linear.gla.forward import GlaInputs, prepare_gla
from fla_book.ops.recurrences.linear.gla.reference import chunk_gla_ref
from fla_book.ops.recurrences.states import StepStates, allocate_outputs, into_pool, leave_state, own_states
from fla_book.ops.recurrences.states import pooled_states, require_state_pool, returned_state, state_tile, turned
from fla_book.ops.recurrences.states import upstream_of
from fla_book.runtime import Call, accumulator, by_narrow_heads, cdiv, check_bounds, contiguous, count_parts, group_of
from fla_book.runtime import in_dtype_of, is_traced, jit, next_power_of_2, operator, pool_operator, require_flag
from fla_book.runtime import share_among, sliced, unless_empty
from fla_book.runtime.stand_ins import tl


@operator
def gla_by_chunks(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, initial: Tensor | None, cu_seqlens: Tensor | None, options: Gla
) -> tuple[Tensor, Tensor, Tensor]:
    check_bounds(cu_seqlens, total=v.shape[1])
    o, final = allocate_outputs(k, v, cu_seqlens, options.keep_final)
    entering = allocate_entering(k, v, initial, options.group)
    if not is_traced(v):
        inputs = GlaInputs._make(each.contiguous() for each in (q, k, v, g))
        chain, plan = prepare_gla(inputs, cu_seqlens, options.scale, options.segment, options.group)
        run_chunks(chain, plan, initial=initial, into=Outputs(*unless_empty(o, final)), entering=entering)
        clear_tail(cu_seqlens, o)
    return o, final, entering


GLA_INPUTS = *GlaInputs._fields, "initial"


def gradients_by(backward: Any, options: Any, call: Call, do: Tensor | None, dfinal: Tensor | None) -> dict[str, Any]:
    v_first = call.options.v_first
    upstream = upstream_of(call.v, do, turned(dfinal, v_first), call.options.keep_final)
    inputs = call.q, call.k, call.v, call.g, turned(call.initial, v_first), call.cu_seqlens
    *gradients, dinitial = backward(*inputs, *upstream, call.wants(*GLA_INPUTS), options)
    return dict(zip(GLA_INPUTS, [*gradients, turned(dinitial, v_first)], strict=True))


@gla_by_chunks.backward(
    saving=[*GLA_INPUTS, "cu_seqlens", "entering"], outputs=["o", "final"], by_products=["entering"]
)
def gla_chunk_gradients(call: Call, do: Tensor | None, dfinal: Tensor | None) -> dict[str, Tensor]:
    return gradients_by(gla_backward, call.options, from_entering(call), do, dfinal)


@sliced("v")
def chunk_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    process_group: Any = None,
) -> tuple[Tensor, Tensor | None]:
    """Gated linear attention, by chunks: for each token `S ← diag(exp g) S + k vᵀ`, and then `o = scale · qᵀS`.

    Args:
        q: `[B, T, H / group, K]`, with K at most 256. So is `k`. Both are rounded to the dtype of `v`.
            Each head serves a group of neighbouring heads of `v`, which is often just one.
        v: `[B, T, H, V]`.
        g: `[B, T, H, K]`, the natural logarithms of the decay factors, from 0 to −inf.
        scale: None means `K ** -0.5`.
        initial_state: `[N, H, K, V]`. None stands for zeros.
        output_final_state: Return the state after each sequence. For an empty one, that is its initial state.
        state_v_first: Both states are `[N, H, V, K]`.
        cu_seqlens: The `[N + 1]` bounds of packed sequences. B is then 1.
        process_group: Each of its ranks passes an equal slice of the T axis, in order. `cu_seqlens` and both states
            describe the whole.

    Returns:
        The output, like `v`, and the final state or None. The state is float32, or float64 if `v` is.
    """
    require_recurrence({"q": q, "k": k}, v, initial_state, cu_seqlens, grouped=True, v_first=state_v_first)
    require_decays("g", g, k, v)
    require_flag("output_final_state", output_final_state)
    options = Gla(default_scale(scale, q.shape[3]), output_final_state, group=group_of(process_group))
    initial = turned(initial_state, state_v_first)
    o, final, _ = gla_by_chunks(q.to(v.dtype), k.to(v.dtype), v, g, initial, cu_seqlens, options)
    return o, returned_state(final, output_final_state, state_v_first)


@jit(do_not_specialize=["given", "T"])
def gla_recurrent_kernel(
    inputs: tl.tuple,
    initial_ptr: tl.tensor,
    outputs: tl.tuple,
    pool: tl.tuple,
    cu_seqlens: tl.tensor,
    scale: tl.float64,
    given: tl.int64,
    T: tl.int64,
    GROUP: tl.constexpr,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    SCALAR: tl.constexpr,
    V_FIRST: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    head, j = slot_and_channels(V, BV)
    n, h, i = head // H, head % H, tl.arange(0, BK)
    first, stop = sequence_bounds(cu_seqlens, n, T)
    state, inside = state_tile(head, i, j, K, V)
    if V_FIRST:
        state = (head * V + j[None, :]) * K + i[:, None]
    if pool is not None:
        state, inside, stop = into_pool(pool, (state, inside), outputs.o, head, j, first, stop, H, K, V)
    S = load(initial_ptr, state, inside & (n < given), ACC)
    for token in tl.range(first, stop, num_stages=3):
        row = tl.cast(token, tl.int64) * H + h
        q, k = load(inputs.q, row // GROUP * K + i, i < K, ACC), load(inputs.k, row // GROUP * K + i, i < K, ACC)
        if SCALAR:
            S *= tl.exp(tl.load(inputs.g + row).to(ACC))
        elif inputs.g is not None:
            S *= tl.exp(load(inputs.g, row * K + i, i < K, ACC))[:, None]
        S += k[:, None] * load(inputs.v, row * V + j, j < V, ACC)[None, :]
        store_if_wanted(outputs.o, row * V + j, scale.to(ACC) * tl.sum(q[:, None] * S, axis=0), j < V)
    leave_state(outputs.final, pool, state, S, inside)


def run_gla_steps(inputs: Any, states: StepStates, cu_seqlens: Tensor | None, options: Gla) -> Tensor:
    _, k, v, g = inputs
    N, (B, T, H, V), (_, _, key_heads, K) = count_sequences(v, cu_seqlens), v.shape, k.shape
    check_bounds(cu_seqlens, total=T)
    o = v.new_empty(B, T, H, V)
    if not is_traced(v):
        inputs, outputs = GlaInputs._make(map(contiguous, inputs)), Outputs(*unless_empty(o, states.final))
        BK = next_power_of_2(K)
        BV = min(next_power_of_2(V), 4096 // BK)
        pointers = inputs, states.initial, outputs, states.pool, contiguous(cu_seqlens)
        sizes = max(H // max(key_heads, 1), 1), H, K, V, BK, BV
        choices = g is not None and g.ndim == 3, options.v_first, accumulator(v.dtype)
        grid = (N * H * cdiv(V, BV),)
        gla_recurrent_kernel[grid](*pointers, options.scale, states.given, T, *sizes, *choices, num_warps=2)
        clear_tail(cu_seqlens, o)
    return o


@operator
def gla_by_steps(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, initial: Tensor | None, cu_seqlens: Tensor | None, options: Gla
) -> tuple[Tensor, Tensor]:
    states = own_states(k, v, initial, cu_seqlens, options.keep_final, options.v_first)
    return run_gla_steps((q, k, v, g), states, cu_seqlens, options), states.final


@pool_operator
def gla_in_pool(
    inputs: list[Tensor | None], pool: Tensor, indices: Tensor, cu_seqlens: Tensor | None, options: Gla
) -> Tensor:
    return run_gla_steps(inputs, pooled_states(pool, indices), cu_seqlens, options)


def scalar_backward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, initial: Tensor | None, bounds: Any, do: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    group = v.shape[2] // max(k.shape[2], 1)
    if group <= 1:
        return linear_backward(q, k, v, g, initial, bounds, do, *rest)

    def summed(gradient: Tensor) -> Tensor:
        is_wanted = gradient.ndim == 4
        return gradient.unflatten(2, (k.shape[2], group)).sum(3).to(k.dtype) if is_wanted else gradient

    queries, keys = share_among(group, q, dim=2), share_among(group, k, dim=2)
    dq, dk, dv, *others = linear_backward(queries, keys, v.to(keys.dtype), g, initial, bounds, do.to(keys.dtype), *rest)
    return summed(dq), summed(dk), dv.to(v.dtype), *others


@gla_by_steps.backward(saving=[*GLA_INPUTS, "cu_seqlens"], outputs=["o", "final"])
def gla_step_gradients(call: Call, do: Tensor | None, dfinal: Tensor | None) -> dict[str, Tensor]:
    if call.g is not None and call.g.ndim == 4:
        return gradients_by(gla_backward, call.options, call, do, dfinal)
    return gradients_by(scalar_backward, Linear(call.options.scale, call.options.keep_final), call, do, dfinal)


def scalar_steps(inputs: Any, initial: Tensor | None, cu_seqlens: Tensor | None, options: Gla) -> tuple[Tensor, Tensor]:
    q, k, v, g = inputs

    def recurrence(q: Tensor, k: Tensor, g: Tensor | None, v: Tensor, start: Tensor | None) -> Any:
        o, final = gla_by_steps(q.to(v.dtype), k.to(v.dtype), v, g, turned(start, options.v_first), cu_seqlens, options)
        return o, turned(final, options.v_first)

    o, final = by_narrow_heads(recurrence, (q, k, g), v, turned(initial, options.v_first))
    return o, turned(final, options.v_first).contiguous()


def checked_gla_steps(
    inputs: Any, scale: float | None, states: Any, keep_final: bool, v_first: bool, cu_seqlens: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    (q, k, v, g), (initial, pool, indices) = inputs, states
    require_flag("output_final_state", keep_final)
    options = Gla(default_scale(scale, q.shape[3]), keep_final, v_first)
    if has_pool(pool, indices, initial):
        require_state_pool(pool, indices, k, v, cu_seqlens, v_first)
        return gla_in_pool([*in_dtype_of(v, q, k), v, g], pool, indices, cu_seqlens, options), None
    if (g is None or g.ndim == 3) and count_parts(v) > 1:
        o, final = scalar_steps(inputs, initial, cu_seqlens, options)
    else:
        q, k = in_dtype_of(v, q, k)
        o, final = gla_by_steps(q, k, v, g, initial, cu_seqlens, options)
    return o, final if keep_final else None


def fused_recurrent_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gk: Tensor | None = None,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    state_pool: Tensor | None = None,
    state_indices: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_gla` one token at a time, for decoding. `gk` is its `g`, and None means no decay.

    With `state_pool` in place of `initial_state`, sequence n starts from its row `state_indices[n]`, and overwrites
    it. A negative index marks padding. The call then returns no state, and has no gradient.
    """
    require_recurrence({"q": q, "k": k}, v, initial_state, cu_seqlens, grouped=True, v_first=state_v_first)
    if gk is not None:
        require_decays("gk", gk, k, v)
    states = initial_state, state_pool, state_indices
    return checked_gla_steps((q, k, v, gk), scale, states, output_final_state, state_v_first, cu_seqlens)


def fused_recurrent_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    state_pool: Tensor | None = None,
    state_indices: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_simple_gla` one token at a time, for decoding. It takes a pool as `fused_recurrent_gla` does."""
    require_recurrence({"q": q, "k": k}, v, initial_state, cu_seqlens, grouped=True, v_first=state_v_first)
    if g is not None:
        require_scalars(v, g=g)
    states = initial_state, state_pool, state_indices
    return checked_gla_steps((q, k, v, g), scale, states, output_final_state, state_v_first, cu_seqlens)


def fused_recurrent_gla_ref(
    q: Tensor, k: Tensor, v: Tensor, gk: Tensor | None = None, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    """`fused_recurrent_gla` in plain PyTorch."""
    return chunk_gla_ref(q, k, v, v.new_zeros(*v.shape[:3], 1) if gk is None else gk, **kwargs)


def fused_recurrent_simple_gla_ref(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None = None, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    """`fused_recurrent_simple_gla` in plain PyTorch."""
    return fused_recurrent_gla_ref(q, k, v, None if g is None else g[..., None], **kwargs)

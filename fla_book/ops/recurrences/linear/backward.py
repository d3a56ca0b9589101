# Extracted from chapters/2_linear_attention/07_linear_attention_backward.py. Edit there, and run `fla-book extract`.
"""Linear attention's backward pass, as three runs of its kernel."""

from typing import Any, NamedTuple

from torch import Tensor

from fla_book.ops.common.memory import load_operand
from fla_book.ops.common.numerics import matmul
from fla_book.ops.common.varlen import clear_tail
from fla_book.ops.recurrences.chunks import load_rows, own_chunk, pairwise_dots, store_scalars
from fla_book.ops.recurrences.decay import chunk_factors, crossing_ends, crossing_pairs
from fla_book.ops.recurrences.driver import Outputs, allocate_entering, from_entering, plan_chunks, run_chunks
from fla_book.ops.recurrences.linear.forward import LinearInputs, linear_chain
from fla_book.ops.recurrences.states import allocate_outputs, allocate_states, state_dot, state_tile, upstream_of
from fla_book.ops.recurrences.tiles import block_tiles
from fla_book.runtime import Call, allocate_gradients, by_narrow_heads, check_bounds, contiguous, is_traced, jit
from fla_book.runtime import operator, unless_empty
from fla_book.runtime.stand_ins import tl


@jit(do_not_specialize=["N", "T"])
def linear_attn_bwd_decay_kernel(
    inputs: tl.tuple,
    do_ptr: tl.tensor,
    states_ptr: tl.tensor,
    dstates_ptr: tl.tensor,
    dg_ptr: tl.tensor,
    cu_seqlens: tl.tensor,
    scale: tl.float64,
    N: tl.int64,
    T: tl.int64,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    C: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    STAGES: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    DOT: tl.constexpr = inputs.v.dtype.element_ty
    rows, number, is_empty = own_chunk(cu_seqlens, N, T, H, C)
    if is_empty:
        return
    dnext_ptr = dstates_ptr + H * K * V
    through = state_dot(states_ptr, dnext_ptr, number, K * V, ACC)
    f, E, z, tau = chunk_factors(inputs.g, rows, C, ACC)
    W = scale.to(ACC) * E * pairwise_dots(inputs.q, inputs.k, rows, K, BK, DOT, ACC)
    dg = tau * through + crossing_pairs(W * pairwise_dots(do_ptr, inputs.v, rows, V, BV, DOT, ACC), DOT)
    reads, writes = tl.zeros([C], ACC), tl.zeros([C], ACC)
    for block in tl.range(0, tl.cdiv(K, BK) * tl.cdiv(V, BV), num_stages=STAGES):
        i = block // tl.cdiv(V, BV) * BK + tl.arange(0, BK)
        j = block % tl.cdiv(V, BV) * BV + tl.arange(0, BV)
        state, inside = state_tile(number, j, i, V, K)
        S, dS = load_operand(states_ptr, state, inside), load_operand(dnext_ptr, state, inside)
        do, v = load_rows(do_ptr, rows, j, V), load_rows(inputs.v, rows, j, V)
        reads += tl.sum(matmul(do, S, DOT) * load_rows(inputs.q, rows, i, K), axis=1)
        writes += tl.sum(matmul(v, dS, DOT) * load_rows(inputs.k, rows, i, K), axis=1)
    store_scalars(dg_ptr, rows, dg + crossing_ends(scale.to(ACC) * f * reads, z * writes))


class Linear(NamedTuple):
    scale: float
    keep_final: bool
    segment: int | None = None
    group: str | None = None


@operator
def linear(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    initial: Tensor | None,
    cu_seqlens: Tensor | None,
    options: Linear,
) -> tuple[Tensor, Tensor, Tensor]:
    check_bounds(cu_seqlens, total=v.shape[1])
    o, final = allocate_outputs(k, v, cu_seqlens, options.keep_final)
    entering = allocate_entering(k, v, initial, options.group)
    if not is_traced(v):
        chain = linear_chain(LinearInputs(q.contiguous(), k.contiguous(), v.contiguous(), contiguous(g)), options.scale)
        plan = plan_chunks(chain, cu_seqlens, options.segment, options.group)
        run_chunks(chain, plan, initial=initial, into=Outputs(*unless_empty(o, final)), entering=entering)
        clear_tail(cu_seqlens, o)
    return o, final, entering


def transposed(states: Tensor | None) -> Tensor | None:
    return None if states is None else states.mT


@operator
def linear_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    initial: Tensor | None,
    cu_seqlens: Tensor | None,
    do: Tensor,
    dfinal: Tensor | None,
    wanted: list[bool],
    options: Linear,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    gradients: Any = tuple(allocate_gradients([q, k, v, g, initial], wanted))
    if is_traced(v):
        return gradients
    dq, dk, dv, dg, dinitial = unless_empty(*gradients)
    q, k, v, g, do = q.contiguous(), k.contiguous(), v.contiguous(), contiguous(g), do.contiguous()
    for_dq = linear_chain(LinearInputs(q=do, k=v, v=k, g=g), options.scale)
    for_dk = linear_chain(LinearInputs(q=v, k=do, v=q, g=g), options.scale, reverse=True)
    for_dv = linear_chain(LinearInputs(q=k, k=q, v=do, g=g), options.scale, reverse=True)
    widest = max(for_dv, for_dk, key=lambda chain: chain.inputs.k.shape[3])
    plan = plan_chunks(widest, cu_seqlens, options.segment, options.group)
    tiles = block_tiles(k, v)
    states, dstates = (None if dg is None else allocate_states(k, v, plan.N, tiles.C) for _ in range(2))

    if dv is not None or dinitial is not None or plan.group is not None:
        dfinal = run_chunks(for_dv, plan, initial=dfinal, into=Outputs(o=dv, final=dinitial))
    if dk is not None or dg is not None:
        run_chunks(for_dk, plan.alone, initial=transposed(dfinal), into=Outputs(o=dk, states=dstates))
    if dq is not None or dg is not None:
        run_chunks(for_dq, plan.alone, initial=transposed(initial), into=Outputs(o=dq, states=states))
    if dg is not None:
        inputs, constants = LinearInputs(q, k, v, g), tiles.constants(k, v)
        linear_attn_bwd_decay_kernel[(plan.slots(tiles.C) * v.shape[2],)](
            inputs, do, states, dstates, dg, plan.cu_seqlens, options.scale, plan.N, plan.T, **constants
        )
    clear_tail(cu_seqlens, *gradients[:4])
    return gradients


LINEAR_INPUTS = "q", "k", "v", "g", "initial"


@linear.backward(saving=[*LINEAR_INPUTS, "cu_seqlens", "entering"], outputs=["o", "final"], by_products=["entering"])
def linear_gradients(call: Call, do: Tensor | None, dfinal: Tensor | None) -> dict[str, Tensor]:
    upstream = upstream_of(call.v, do, dfinal, call.options.keep_final)
    inputs = from_entering(call).values(*LINEAR_INPUTS, "cu_seqlens")
    arguments: Any = *inputs, *upstream, call.wants(*LINEAR_INPUTS), call.options
    return dict(zip(LINEAR_INPUTS, linear_backward(*arguments), strict=True))


def by_three_runs(
    inputs: LinearInputs, initial: Tensor | None, cu_seqlens: Tensor | None, options: Linear
) -> tuple[Tensor, Tensor]:
    def recurrence(q: Tensor, k: Tensor, g: Tensor | None, v: Tensor, initial: Tensor | None) -> Any:
        return linear(q.to(v.dtype), k.to(v.dtype), v, g, initial, cu_seqlens, options)

    return by_narrow_heads(recurrence, (inputs.q, inputs.k, inputs.g), inputs.v, initial)

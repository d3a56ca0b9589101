# Extracted from chapters/4_dplr/06_dplr_backward.py. Edit there, and run `fla-book extract`.
"""The DPLR rule's chunked backward pass."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fla_book.ops.common.memory import load_operand, slot_and_channels
from fla_book.ops.common.numerics import matmul, operand_dtype, quick_exp
from fla_book.ops.common.varlen import clear_tail, count_sequences, find_chunk
from fla_book.ops.recurrences.chunks import chunk_rows, load_rows
from fla_book.ops.recurrences.decay import clamp_decay
from fla_book.ops.recurrences.dplr.forward import Dplr, DplrInputs, dplr_chain, dplr_tiles, is_bounded, root_if_bounded
from fla_book.ops.recurrences.dplr.parts import in_parts, masked, merged, multiply, transposed
from fla_book.ops.recurrences.dplr.stacks import load_stack, scale_queries, stack_index, stack_rows, store_stack
from fla_book.ops.recurrences.dplr.weights import as_summands, at_level, causal_pairs, mask_layout, only, span_sums
from fla_book.ops.recurrences.dplr.weights import stack_crosses, stack_factors, total_decay
from fla_book.ops.recurrences.driver import Outputs, plan_chunks, run_chunks
from fla_book.ops.recurrences.halves import as_matrix, beside, is_reader, serves
from fla_book.ops.recurrences.segments import Plan, most_cuts
from fla_book.ops.recurrences.states import allocate_outputs, allocate_states, boundary, count_boundaries, state_tile
from fla_book.ops.recurrences.states import upstream_of
from fla_book.ops.recurrences.tiles import Tiles, tile_side
from fla_book.runtime import Call, allocate_gradients, cdiv, check_bounds, is_traced, jit, operator, unless_empty
from fla_book.runtime.stand_ins import tl


def allocate_saved(k: Tensor, v: Tensor, cu_seqlens: Tensor | None, options: Dplr) -> tuple[Tensor, Tensor, Tensor]:
    """X, u and the transposed states, which are empty unless a backward pass will follow."""
    if not options.saving:
        return v.new_empty(0), v.new_empty(0), v.new_empty(0)
    C, most_segments = dplr_tiles(k, v).C, count_sequences(v, cu_seqlens) + most_cuts(v, options.segment)
    X = v.new_empty(*v.shape[:3], C)
    u = v.new_empty(v.shape, dtype=operand_dtype(v))
    return X, u, allocate_states(k, v, most_segments, C)


class Operands(NamedTuple):
    q_hat: Any
    k_hat: Any
    w: Any
    dW: Any
    v_hat: Any  # this one and the rest are in parts
    do_hat: Any
    St: Any
    dSt_next: Any


@jit
def multiply_fully(a: tl.tuple, b: tl.tuple, onto: tl.tensor) -> tl.tensor:
    total = multiply(a, b, onto)
    if len(a) == 2:
        total += matmul(a[1], b[1], a[1].dtype)
    return total


@jit
def sum_of_parts(x: tl.tuple) -> tl.tensor:
    return x[0].to(tl.float32) + x[1] if len(x) == 2 else x[0]


@jit
def bounded_gradients(
    chunk: Operands, root: tl.tensor, entering: tl.tensor, scale: tl.tensor, into: tl.tuple, K: tl.constexpr
) -> None:
    DOT: tl.constexpr = chunk.q_hat.dtype
    C: tl.constexpr = chunk.w.shape[0]
    gradients, rows, i = into
    dW = in_parts(only(causal_pairs(C), chunk.dW), DOT)
    dfq = root[None, :] * scale_queries(multiply(chunk.do_hat, chunk.St), scale)
    dzk = root[None, :] * multiply(chunk.v_hat, chunk.dSt_next)
    f, z = stack_factors(as_summands(chunk.w, DOT), mask_layout(C), 0.5)
    fq, zk = in_parts(f * chunk.q_hat, DOT), in_parts(z * chunk.k_hat, DOT)

    dfq = multiply_fully(dW, zk, onto=dfq)
    reads = sum_of_parts(fq) * dfq
    store_stack(gradients.a, gradients.q, rows, i, K, f * dfq)
    dzk = multiply_fully(transposed(dW), fq, onto=dzk)
    writes = sum_of_parts(zk) * dzk
    store_stack(gradients.b, gradients.k, rows, i, K, z * dzk)

    t, _ = stack_index(C)
    shares = in_parts(writes - reads, DOT, PRECISE=True)
    dw = span_sums(t[None, :] < t[:, None], shares, chunk.dW, onto=entering[None, :] - reads)
    store_stack(gradients.w, None, rows, i, K, dw)


@jit
def strong_gradients(chunk: Operands, through: tl.tensor, scale: tl.tensor, into: tl.tuple, K: tl.constexpr) -> None:
    """`through` is the share of τ."""
    DOT: tl.constexpr = chunk.q_hat.dtype
    C: tl.constexpr = chunk.w.shape[0]
    gradients, rows, i = into
    token, top = stack_index(C)
    t, s, dW = token[:, None], token[None, :], chunk.dW
    dfq, dzk = scale_queries(multiply(chunk.do_hat, chunk.St), scale), multiply(chunk.v_hat, chunk.dSt_next)
    summands, layout = as_summands(clamp_decay(chunk.w), DOT), mask_layout(C)
    f, z = stack_factors(summands, layout, 0.0)
    q_hat, k_hat, dq_hat, dk_hat = beside(chunk.q_hat, f), beside(chunk.k_hat, f), f * dfq, z * dzk
    dw = span_sums(t <= s - top[None, :], in_parts(q_hat * dq_hat, DOT), dW, onto=through[None, :])
    dw = span_sums(t > s, in_parts(k_hat * dk_hat, DOT), dW, onto=dw)

    own = in_parts(only((s == t) & ~top[:, None], dW), DOT)
    dq_hat = multiply(own, in_parts(k_hat, DOT), onto=dq_hat)
    dk_hat = multiply(transposed(own), in_parts(q_hat, DOT), onto=dk_hat)
    below = in_parts(only(s < t, dW), DOT)
    mirrored = merged(below, transposed(below))
    for level in tl.range(0, 5 if C == 32 else 4, disable_licm=True):
        factors, x = at_level(q_hat, k_hat, summands, layout, level)
        served = masked(mirrored, as_matrix(serves(t, s, level), dW, mirrored[0].dtype))
        dx = factors * multiply(served, in_parts(factors * x, DOT))
        dq_hat += tl.where(is_reader(t, level), 1.0, 0.0) * dx
        dk_hat += tl.where(is_reader(t, level), 0.0, 1.0) * dx
        dw = span_sums(stack_crosses(s, top[None, :], t, level), in_parts(x * dx, DOT), dW, onto=dw)
    store_stack(gradients.a, gradients.q, rows, i, K, dq_hat)
    store_stack(gradients.b, gradients.k, rows, i, K, dk_hat)
    store_stack(gradients.w, None, rows, i, K, dw)


class Chained(NamedTuple):
    do: Tensor
    u: Tensor
    du: Tensor
    states: Tensor
    dstates: Tensor


@jit(do_not_specialize=["N", "T"])
def dplr_chunk_bwd_inputs_kernel(
    inputs: tl.tuple,
    chained: tl.tuple,
    gradients: tl.tuple,
    cu_seqlens: tl.tensor,
    scale: tl.float64,
    N: tl.int64,
    T: tl.int64,
    LIMIT: tl.constexpr,
    HINTED: tl.constexpr,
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
    program, i = slot_and_channels(K, BK)
    n, _, start, end = find_chunk(program // H, cu_seqlens, N, T, C)
    if start == end:
        return
    h, j = program % H, tl.arange(0, BV)
    rows, before = stack_rows(start, end, h, H, C), boundary(start, n, h, H, C) * K * V
    v_hat, do_hat = load_stack(chained.u, inputs.v, rows, j, V), load_stack(chained.du, chained.do, rows, j, V)
    q_hat, k_hat = load_stack(inputs.a, inputs.q, rows, i, K), load_stack(inputs.b, inputs.k, rows, i, K)
    w = load_rows(inputs.w, chunk_rows(start, end, h, H, C), i, K)
    at, inside = state_tile(0, j, i, V, K)
    St = load_operand(chained.states + before, at, inside)
    dSt_next = load_operand(chained.dstates + before + H * K * V, at, inside)
    entering = tl.sum(St.to(ACC) * load_operand(chained.dstates + before, at, inside), axis=0)

    v_hat, do_hat = in_parts(v_hat, DOT), in_parts(do_hat, DOT)
    dW = scale_queries(multiply(do_hat, transposed(v_hat)), scale)
    chunk = Operands(q_hat, k_hat, w, dW, v_hat, do_hat, in_parts(St, DOT), in_parts(dSt_next, DOT))
    total = total_decay(w, DOT, ACC)
    bounded = is_bounded(total, start, end, C, LIMIT)
    if HINTED or tl.min(bounded):
        bounded_gradients(chunk, root_if_bounded(total, bounded), entering, scale, (gradients, rows, i), K)
    else:
        through = quick_exp(total) * tl.sum(St.to(ACC) * dSt_next, axis=0)
        strong_gradients(chunk, through, scale, (gradients, rows, i), K)


def launch_dplr_gradients(
    inputs: DplrInputs, chained: Chained, gradients: DplrInputs, plan: Plan, options: Dplr
) -> None:
    k, v = inputs.k, inputs.v
    _, _, H, K = k.shape
    C = dplr_tiles(k, v).C
    tiles = Tiles(C, tile_side(K, 64 if C == 32 else 32), tile_side(v.shape[3]), stages=1, warps=4)
    constants = tiles.constants(k, v) | {"LIMIT": options.limit, "HINTED": options.hinted}
    dplr_chunk_bwd_inputs_kernel[(plan.slots(C) * H * cdiv(K, tiles.BK),)](
        inputs, chained, gradients, plan.cu_seqlens, options.scale, plan.N, plan.T, **constants
    )


@operator
def dplr(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    w: Tensor,
    initial: Tensor | None,
    cu_seqlens: Tensor | None,
    options: Dplr,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    check_bounds(cu_seqlens, total=v.shape[1])
    o, final = allocate_outputs(k, v, cu_seqlens, options.keep_final)
    X, u, states = allocate_saved(k, v, cu_seqlens, options)
    if not is_traced(v):
        chain = dplr_chain(DplrInputs(*(each.contiguous() for each in (q, k, v, a, b, w))), options)
        plan = plan_chunks(chain, cu_seqlens, options.segment, options.group)
        run_chunks(chain, plan, initial=initial, into=Outputs(*unless_empty(o, final, states, u, X)))
        clear_tail(cu_seqlens, o)
        if options.saving:
            states[count_boundaries(v, plan.N, chain.tiles.C) :].zero_()
    return o, final, X, u, states


@operator
def dplr_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    w: Tensor,
    initial: Tensor | None,
    cu_seqlens: Tensor | None,
    X: Tensor,
    u: Tensor,
    states: Tensor,
    do: Tensor,
    dfinal: Tensor | None,
    wanted: list[bool],
    options: Dplr,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    results: Any = tuple(allocate_gradients([q, k, v, a, b, w, initial], wanted))
    if is_traced(v):
        return results
    *of_tokens, dinitial = unless_empty(*results)
    gradients = DplrInputs._make([*of_tokens, None])
    inputs, do = DplrInputs(*(each.contiguous() for each in (q, k, v, a, b, w))), do.contiguous()
    chain = dplr_chain(inputs._replace(v=do, X=X), options, reverse=True)
    plan = plan_chunks(chain, cu_seqlens, options.segment, options.group)
    into = Outputs(o=gradients.v, final=dinitial)
    if all(each is None for each in (gradients.q, gradients.k, gradients.a, gradients.b, gradients.w)):
        run_chunks(chain, plan, initial=dfinal, into=into)
    else:
        du, dstates = torch.empty_like(u), torch.empty_like(states)
        run_chunks(chain, plan, initial=dfinal, into=into._replace(u=du, states=dstates))
        launch_dplr_gradients(inputs, Chained(do, u, du, states, dstates), gradients, plan, options)
    clear_tail(cu_seqlens, *results[:6])
    return results


DPLR_INPUTS = "q", "k", "v", "a", "b", "w", "initial"
SAVED = "X", "u", "states"


@dplr.backward(saving=[*DPLR_INPUTS, "cu_seqlens", *SAVED], outputs=["o", "final"], by_products=SAVED)
def dplr_gradients(call: Call, do: Tensor | None, dfinal: Tensor | None) -> dict[str, Tensor]:
    inputs, saved = call.values(*DPLR_INPUTS, "cu_seqlens"), call.values(*SAVED)
    if not call.options.saving:  # the call was traced while no gradient was wanted
        again: Any = *inputs, call.options._replace(saving=True)
        saved = list(dplr(*again)[2:])
    upstream = upstream_of(call.v, do, dfinal, call.options.keep_final)
    arguments: Any = *inputs, *saved, *upstream, call.wants(*DPLR_INPUTS), call.options
    return dict(zip(DPLR_INPUTS, dplr_backward(*arguments), strict=True))

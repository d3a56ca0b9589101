# Extracted from chapters/2_linear_attention/09_gla_backward.py. Edit there, and run `fla-book extract`.
"""GLA's backward pass."""

import functools
from typing import NamedTuple

from torch import Tensor

from fla_book.ops.common.memory import load_operand
from fla_book.ops.common.numerics import matmul, operand_dtype
from fla_book.ops.common.varlen import clear_tail
from fla_book.ops.recurrences.chunks import load_rows, store_rows
from fla_book.ops.recurrences.decay import clamp_decay
from fla_book.ops.recurrences.driver import Chain, Outputs, run_chunks, run_together
from fla_book.ops.recurrences.halves import as_summand, beside, crosses, fade, halves_backward_constants, is_reader
from fla_book.ops.recurrences.halves import mirror, shares_of_steps, through_level
from fla_book.ops.recurrences.linear.gla.forward import GlaInputs, chunk_at, prepare_gla
from fla_book.ops.recurrences.segments import Plan
from fla_book.ops.recurrences.states import allocate_states, state_tile
from fla_book.runtime import allocate_gradients, cdiv, is_traced, jit, operator, unless_empty
from fla_book.runtime.stand_ins import tl


class GlaKept(NamedTuple):
    do: Tensor
    states: Tensor
    dnext: Tensor  # each chunk's dS′, under the number of its S


@jit(do_not_specialize=["N", "T"])
def gla_bwd_inputs_kernel(
    inputs: tl.tuple,
    kept: tl.tuple,
    gradients: tl.tuple,
    cu_seqlens: tl.tensor,
    scale: tl.float64,
    N: tl.int64,
    T: tl.int64,
    GROUP: tl.constexpr,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    C: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    LEVELS: tl.constexpr,
    UNROLL: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    DOT: tl.constexpr = inputs.v.dtype.element_ty
    program, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(K, BK)
    chunk, i = chunk_at(program // blocks, cu_seqlens, N, T, GROUP, H, C), program % blocks * BK + tl.arange(0, BK)
    if chunk.is_empty:
        return
    zero = 0 * T.to(ACC)
    dW, dtau = tl.zeros([C, C], ACC) + zero, tl.zeros([BV, BK], ACC)
    dfq, dzk = tl.zeros([C, BK], ACC) + zero, tl.zeros([C, BK], ACC) + zero
    for column in tl.range(0, V, BV, num_stages=2):
        j = column + tl.arange(0, BV)
        do, v = load_rows(kept.do, chunk.rows, j, V), load_rows(inputs.v, chunk.rows, j, V)
        state, inside = state_tile(chunk.number, j, i, V, K)
        St, dSt = load_operand(kept.states, state, inside), load_operand(kept.dnext, state, inside)
        dW += matmul(do, v.T, DOT)
        dfq += matmul(do, St, DOT)
        dzk += matmul(v, dSt, DOT)
        dtau += St.to(ACC) * dSt

    t, s = tl.arange(0, C)[:, None], tl.arange(0, C)[None, :]
    q = beside(load_rows(inputs.q, chunk.key_rows, i, K), dfq)
    k = beside(load_rows(inputs.k, chunk.key_rows, i, K), dfq)
    g = clamp_decay(load_rows(inputs.g, chunk.rows, i, K).to(ACC))
    summands, through_tau = as_summand(g, DOT), tl.exp(tl.sum(g, axis=0)) * tl.sum(dtau, axis=0)
    dq, dk = scale.to(ACC) * fade(s <= t, summands, dW) * dfq, fade(s > t, summands, dW) * dzk
    dg = through_tau[None, :] + shares_of_steps(s >= t, q * dq, dW, DOT) + shares_of_steps(s < t, k * dk, dW, DOT)

    dW *= scale.to(ACC)
    own, mirrored = tl.sum(tl.where(s == t, dW, 0), axis=1)[:, None], mirror(dW, DOT)
    dq += own * k
    dk += own * q
    for level in tl.range(0, LEVELS, num_stages=1, loop_unroll_factor=UNROLL):
        reads = is_reader(t, level)
        x = tl.where(reads, q, k)
        dx = through_level(mirrored, x, fade(crosses(t, s, level), summands, mirrored), level, DOT)
        dq += tl.where(reads, 1.0, 0.0) * dx
        dk += tl.where(reads, 0.0, 1.0) * dx
        dg += shares_of_steps(crosses(s, t, level), x * dx, mirrored, DOT)
    store_rows(gradients.q, chunk.rows, i, K, dq)
    store_rows(gradients.k, chunk.rows, i, K, dk)
    store_rows(gradients.g, chunk.rows, i, K, dg)


class Gla(NamedTuple):
    scale: float
    keep_final: bool = False
    v_first: bool = False  # only the recurrent kernel takes its states that way
    segment: int | None = None
    group: str | None = None


def reversed_gla(forward: Chain, do: Tensor) -> Chain:
    faded = forward.inputs
    swapped = faded._replace(q=faded.k, k=faded.q, v=do)
    return forward._replace(inputs=swapped, constants={"REVERSE": True}, reverse=True)


def run_gla_gradients(inputs: GlaInputs, kept: GlaKept, gradients: GlaInputs, plan: Plan, scale: float) -> None:
    k, v = inputs.k, inputs.v
    constants, by_head = halves_backward_constants(k, v), gradients
    if constants["GROUP"] > 1:
        dq, dk = (v.new_empty(inputs.g.shape, dtype=operand_dtype(v)) for _ in range(2))
        by_head = gradients._replace(q=dq, k=dk)
    programs = plan.slots(constants["C"]) * v.shape[2] * cdiv(k.shape[3], constants["BK"])
    gla_bwd_inputs_kernel[(programs,)](inputs, kept, by_head, plan.cu_seqlens, scale, plan.N, plan.T, **constants)
    if constants["GROUP"] > 1:
        gradients.q.copy_(by_head.q.unflatten(2, (k.shape[2], constants["GROUP"])).sum(3))
        gradients.k.copy_(by_head.k.unflatten(2, (k.shape[2], constants["GROUP"])).sum(3))


@operator
def gla_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    initial: Tensor | None,
    cu_seqlens: Tensor | None,
    do: Tensor,
    dfinal: Tensor | None,
    wanted: list[bool],
    options: Gla,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    wants_q, wants_k, wants_v, wants_g, wants_initial = wanted
    needs_states = wants_q or wants_k or wants_g
    made = [needs_states, needs_states, wants_v, wants_g, wants_initial]
    dq, dk, dv, dg, dinitial = allocate_gradients([q, k, v, g, initial], made)
    if not is_traced(v):
        inputs, do = GlaInputs._make(each.contiguous() for each in (q, k, v, g)), do.contiguous()
        forward, plan = prepare_gla(inputs, cu_seqlens, options.scale, options.segment, options.group)
        go_back = functools.partial(run_chunks, reversed_gla(forward, do), plan, initial=dfinal)
        into = Outputs(*unless_empty(dv, dinitial))
        if needs_states:
            states, dstates = (allocate_states(k, v, plan.N, forward.tiles.C) for _ in range(2))
            go_forth = functools.partial(run_chunks, forward, plan.alone, initial=initial, into=Outputs(states=states))
            run_together(plan, functools.partial(go_back, into=into._replace(states=dstates)), go_forth)
            gradients = GlaInputs._make([dq, dk, dv, *unless_empty(dg)])
            run_gla_gradients(inputs, GlaKept(do, states, dstates[1:]), gradients, plan, options.scale)
        else:
            go_back(into=into)
        clear_tail(cu_seqlens, dq, dk, dv, dg)
    return dq, dk, dv, dg, dinitial

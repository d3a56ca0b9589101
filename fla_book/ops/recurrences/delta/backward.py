# Extracted from chapters/3_delta_rules/06_delta_rule_backward.py. Edit there, and run `fla-book extract`.
"""The delta rules' backward chain."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from fla_book.ops.common.memory import load, slot_and_channels, store_if_wanted
from fla_book.ops.common.numerics import matmul, operand_dtype
from fla_book.ops.common.varlen import sequence_bounds
from fla_book.ops.recurrences.delta.forward import open_sources, read_link
from fla_book.ops.recurrences.delta.steps import delta_bwd_steps, next_ill_conditioned, nth_chunk
from fla_book.ops.recurrences.driver import Chain, Outputs, run_chunks, run_together
from fla_book.ops.recurrences.segments import Plan
from fla_book.ops.recurrences.states import allocate_states, boundary, keep_state, read_state, state_tile
from fla_book.ops.recurrences.windows import open_window, span_of, token_stride, write_tile
from fla_book.runtime import jit
from fla_book.runtime.stand_ins import tl


@jit(do_not_specialize=["given", "T"])
def delta_rule_bwd_states_kernel(
    prepared: tl.tuple,
    dfinal_ptr: tl.tensor,
    outputs: tl.tuple,
    cu_seqlens: tl.tensor,
    scale: tl.float64,
    given: tl.int64,
    T: tl.int64,
    COLUMNS: tl.constexpr,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    C: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    STAGES: tl.constexpr,
    ACC: tl.constexpr,
    GROUP: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    DOT: tl.constexpr = prepared.v.dtype.element_ty
    head, j = slot_and_channels(COLUMNS, BV)
    n, h, column = head // H, head % H, tl.program_id(0) % tl.cdiv(COLUMNS, BV) * BV
    first, stop = sequence_bounds(cu_seqlens, n, T)
    span = span_of(first, stop, C)
    sources = open_sources(prepared, span, h, H, GROUP, K, V, BK, BV, TMA)
    if outputs.o is not None:
        dv = open_window(outputs.o, H * V, span, h, V, BV, TMA)
    if outputs.u is not None:
        wide_dv = open_window(outputs.u, H * V, span, h, V, BV)
    state, inside = state_tile(head, tl.arange(0, BK), j, K, COLUMNS)
    dSt = load(dfinal_ptr, state, inside & (n < given), ACC).T
    done, chunks = tl.full([], 0, tl.int32), tl.cdiv(span.length, C)
    while done < chunks:
        ill = next_ill_conditioned(prepared.factors, span, done, h, H, REVERSE=True)
        for back in tl.range(done, ill, num_stages=STAGES):
            row = C * (chunks - 1 - back)
            link = read_link(sources, prepared.factors, span, row, column, h, H)
            keep_state(outputs.states, boundary(first + row, n, h, H, C) + H, dSt, j, K, V)

            do = link.v
            det = link.z_k * read_state(dSt, link.k, COLUMNS > V, DOT) + matmul(do.T, link.W, DOT)
            dvt = matmul(det, link.X, DOT)
            if outputs.o is not None:
                write_tile(dv, row, column, dvt.T)
            if outputs.u is not None:
                write_tile(wide_dv, row, column, dvt.T)
            dSt = link.tau * dSt + matmul(link.f_q * do.T, link.q, DOT) + matmul(-link.f_k * dvt, link.k, DOT)
        if ill < chunks:
            chunk = nth_chunk(span, ill, REVERSE=True)
            keep_state(outputs.states, boundary(chunk.first, n, h, H, C) + H, dSt, j, K, V)
            dSt = delta_bwd_steps(dSt, prepared, outputs, chunk, h, j, H, GROUP, K, V)
        done = ill + 1
    store_if_wanted(outputs.final, state, dSt.T, inside)


class Kept(NamedTuple):
    do: Tensor
    dv: Tensor
    e: Tensor
    states: Tensor
    dnext: Tensor  # each chunk's dS′, under the number of its S


def reversed_chain(forward: Chain, do: Tensor) -> Chain:
    inputs = forward.inputs._replace(v=do, v_stride=token_stride(do))
    return forward._replace(kernel=delta_rule_bwd_states_kernel, inputs=inputs, reverse=True)


def run_both_chains(
    forward: Chain, plan: Plan, initial: Tensor | None, do: Tensor, dfinal: Tensor | None, into: Outputs
) -> Kept:
    """`into` has the places for dv and for the initial state's gradient."""
    k, v = forward.inputs.k, forward.inputs.v
    e = v.new_empty(*v.shape, dtype=operand_dtype(v))
    states, dstates = (allocate_states(k, v, plan.N, forward.tiles.C) for _ in range(2))
    dv = into.o if into.o is not None and into.o.dtype == e.dtype else torch.empty_like(e)
    into = into._replace(states=dstates, u=None if dv is into.o else dv)
    go_back = functools.partial(run_chunks, reversed_chain(forward, do), plan, initial=dfinal, into=into)
    go_forth = functools.partial(run_chunks, forward, plan.alone, initial=initial, into=Outputs(u=e, states=states))
    run_together(plan, go_back, go_forth)
    return Kept(do, dv, e, states, dnext=dstates[1:])

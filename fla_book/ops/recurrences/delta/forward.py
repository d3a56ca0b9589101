# Extracted from chapters/3_delta_rules/05_delta_chain.py. Edit there, and run `fla-book extract`.
"""The delta rules' chain, and their chunked forward pass."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fla_book.ops.common.memory import load, slot_and_channels, store_if_wanted
from fla_book.ops.common.numerics import matmul
from fla_book.ops.common.varlen import clear_tail, sequence_bounds
from fla_book.ops.recurrences.delta.factors import F_K, FACTORS, Z_K, Table, load_tau, open_table
from fla_book.ops.recurrences.delta.gates import DeltaInputs
from fla_book.ops.recurrences.delta.steps import delta_fwd_steps, next_ill_conditioned, nth_chunk
from fla_book.ops.recurrences.delta.wy import Delta, Prepared, allocate_wy, for_kernels, group_size, is_delta_tuned
from fla_book.ops.recurrences.delta.wy import prepare_chunks, prepared_from
from fla_book.ops.recurrences.driver import Chain, Outputs, allocate_entering, plan_chunks, run_chunks
from fla_book.ops.recurrences.segments import Plan, segment_length
from fla_book.ops.recurrences.states import allocate_outputs, boundary, keep_state, read_state, state_tile, turned
from fla_book.ops.recurrences.tiles import Tiles, chain_tiles, tile_side
from fla_book.ops.recurrences.windows import Span, open_window, read_tile, span_of, write_tile
from fla_book.runtime import cdiv, check_bounds, is_traced, jit, unless_empty
from fla_book.runtime.stand_ins import tl


class Sources(NamedTuple):
    q: Any
    k: Any
    v: Any
    X: Any
    W: Any


class Link(NamedTuple):
    q: Any
    k: Any
    v: Any
    X: Any
    W: Any
    f_k: Any  # these three are rows
    f_q: Any
    z_k: Any
    tau: Any


@jit
def open_sources(
    prepared: tl.tuple,
    span: Span,
    h: tl.tensor,
    H: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    TMA: tl.constexpr,
) -> Sources:
    C: tl.constexpr = span.t.shape[0]
    q = open_window(prepared.q, prepared.q_stride, span, h // GROUP, K, BK, TMA)
    k = open_window(prepared.k, prepared.k_stride, span, h // GROUP, K, BK, TMA)
    v = open_window(prepared.v, prepared.v_stride, span, h, V, BV, TMA)
    X, W = open_window(prepared.X, H * C, span, h, C, C, TMA), open_window(prepared.W, H * C, span, h, C, C, TMA)
    return Sources(q, k, v, X, W)


@jit
def load_two_rows(table: Table, ROW: tl.constexpr) -> Any:
    """This row and the next."""
    rows = ROW + tl.arange(0, 2)[None, :]
    return tl.split(tl.load(table.corner + rows * table.length + table.t[:, None], mask=table.live[:, None], other=0))


@jit
def read_link(
    sources: Sources,
    factors_ptr: tl.tensor,
    span: Span,
    row: tl.tensor,
    column: tl.tensor,
    h: tl.tensor,
    H: tl.constexpr,
) -> Link:
    """The chunk that begins at this row of the span, with the values from this column on."""
    q, k, v = read_tile(sources.q, row, 0), read_tile(sources.k, row, 0), read_tile(sources.v, row, column)
    X, W = read_tile(sources.X, row, 0), read_tile(sources.W, row, 0)
    chunk = Span(span.first + row, tl.minimum(span.length - row, span.t.shape[0]), span.t)
    table = open_table(factors_ptr, chunk, h, H, FACTORS)
    f_k, f_q = load_two_rows(table, F_K)
    z_k, _ = load_two_rows(table, Z_K)
    return Link(q, k, v, X, W, f_k[None, :], f_q[None, :], z_k[None, :], load_tau(table))


@jit(do_not_specialize=["given", "T"])
def delta_rule_fwd_states_kernel(
    prepared: tl.tuple,
    initial_ptr: tl.tensor,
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
        o = open_window(outputs.o, H * V, span, h, V, BV, TMA)
    if outputs.u is not None:
        e = open_window(outputs.u, H * V, span, h, V, BV)
    state, inside = state_tile(head, tl.arange(0, BK), j, K, COLUMNS)
    St = load(initial_ptr, state, inside & (n < given), ACC).T
    done, chunks = tl.full([], 0, tl.int32), tl.cdiv(span.length, C)
    while done < chunks:
        ill = next_ill_conditioned(prepared.factors, span, done, h, H, REVERSE=False)
        for row in tl.range(done * C, ill * C, C, num_stages=STAGES):
            link = read_link(sources, prepared.factors, span, row, column, h, H)
            keep_state(outputs.states, boundary(first + row, n, h, H, C), St, j, K, V)

            held, read = read_state(St, link.k, COLUMNS > V, DOT), matmul(St, link.q.T, DOT)
            et = matmul(link.v.T - link.f_k * held, link.X.T, DOT)
            if outputs.o is not None:
                write_tile(o, row, column, (link.f_q * read + matmul(et, link.W.T, DOT)).T)
            if outputs.u is not None:
                write_tile(e, row, column, et.T)
            St = link.tau * St + matmul(link.z_k * et, link.k, DOT)
        if ill < chunks:
            chunk = nth_chunk(span, ill, REVERSE=False)
            keep_state(outputs.states, boundary(chunk.first, n, h, H, C), St, j, K, V)
            St = delta_fwd_steps(St, prepared, outputs, chunk, h, j, H, GROUP, K, V)
        done = ill + 1
    store_if_wanted(outputs.final, state, St.T, inside)


def delta_chain(prepared: Prepared) -> Chain:
    k, v = prepared.k, prepared.v
    BK, is_fast = tile_side(k.shape[3]), is_delta_tuned(k, v)
    has_room = BK <= 128 and v.dtype == torch.bfloat16
    tiles = Tiles(64, BK, 64, stages=3 if has_room else 2, warps=4) if is_fast else chain_tiles(k, v)
    return Chain(delta_rule_fwd_states_kernel, prepared, 1.0, tiles, {"GROUP": group_size(k, v), "TMA": is_fast})


def plan_delta(
    chain: Chain, cu_seqlens: Tensor | None, segment: int | None, most_programs: int, group: str | None
) -> Plan:
    if segment is None and chain.constants["TMA"]:
        k, v = chain.inputs.k, chain.inputs.v
        whole = Plan(v, cu_seqlens, group=group)
        programs = whole.N * v.shape[2] * cdiv(v.shape[3], chain.tiles.BV)
        usual = segment_length(whole, k.shape[3], chain.tiles, chain.fewest_segments)
        segment = 0 if programs > most_programs else 2 * usual
    return plan_chunks(chain, cu_seqlens, segment, group)


def turned_copy(states: Tensor) -> Tensor:
    """An operator must not return a view, as `contiguous` would for a state of one row."""
    return turned(states, True).clone(memory_format=torch.contiguous_format)


def run_delta(
    inputs: DeltaInputs, initial: Tensor | None, cu_seqlens: Tensor | None, options: Delta
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The output and the final state; then X, W and the factors; then the states that entered a rank's slice."""
    check_bounds(cu_seqlens, total=inputs.v.shape[1])
    o, final = allocate_outputs(inputs.k, inputs.v, cu_seqlens, options.keep_final)
    X, W, factors = allocate_wy(inputs.k, inputs.v)
    entering = allocate_entering(inputs.k, inputs.v, initial, options.group)
    if not is_traced(o):
        inputs = for_kernels(inputs)
        prepared = prepared_from(inputs, X, W, factors)
        prepare_chunks(inputs, prepared, cu_seqlens, options)
        chain = delta_chain(prepared)
        plan = plan_delta(chain, cu_seqlens, options.segment, 36 if options.group is None else 64, options.group)
        into = Outputs(*unless_empty(o, final))
        run_chunks(chain, plan, initial=turned(initial, options.v_first), into=into, entering=entering)
        clear_tail(cu_seqlens, o)
    return o, turned_copy(final) if options.v_first else final, X, W, factors, entering

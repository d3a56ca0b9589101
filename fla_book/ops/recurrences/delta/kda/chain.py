# Extracted from chapters/3_delta_rules/11_kda_chain.py. Edit there, and run `fla-book extract`.
"""KDA's chain in both directions, and its chunked forward pass."""

from typing import Any, NamedTuple

from torch import Tensor

from fla_book.ops.common.memory import load, slot_and_channels, store_if_wanted
from fla_book.ops.common.numerics import matmul
from fla_book.ops.common.varlen import clear_tail, sequence_bounds
from fla_book.ops.recurrences.delta.forward import plan_delta
from fla_book.ops.recurrences.delta.gates import DeltaInputs
from fla_book.ops.recurrences.delta.kda.wy import Kda, KdaTensors, allocate_kda_wy, decay_gate, gate_constants
from fla_book.ops.recurrences.delta.kda.wy import kda_tensors, rate_gate, run_kda_wy
from fla_book.ops.recurrences.delta.steps import next_ill_conditioned, nth_chunk
from fla_book.ops.recurrences.delta.wy import group_size
from fla_book.ops.recurrences.driver import Chain, Outputs, allocate_entering, run_chunks
from fla_book.ops.recurrences.halves import halves_are_tuned, halves_chain_tiles
from fla_book.ops.recurrences.segments import Plan
from fla_book.ops.recurrences.states import allocate_outputs, boundary, keep_state, read_state, state_tile
from fla_book.ops.recurrences.windows import Span, open_window, read_tile, span_of, write_tile
from fla_book.runtime import check_bounds, is_traced, jit, unless_empty
from fla_book.runtime.stand_ins import tl


@jit
def kda_by_tokens(
    St: tl.tensor,
    tensors: tl.tuple,
    outputs: tl.tuple,
    span: Span,
    h: tl.tensor,
    j: tl.tensor,
    scale: tl.tensor,
    EPS: tl.constexpr,
    TOP: tl.constexpr,
    LOWER: tl.constexpr,
    GROUP: tl.constexpr,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    REVERSE: tl.constexpr = False,
    STAGES: tl.constexpr = 1,
) -> tl.tensor:
    """The columns j of a state, transposed, after the span's tokens. In reverse, v holds do and the state is dS."""
    ACC: tl.constexpr = St.dtype
    i = tl.arange(0, St.shape[1])
    for count in tl.range(0, span.length, num_stages=STAGES, disable_licm=True):
        token = span.first + (span.length - 1 - count if REVERSE else count)
        row = token * H + h
        q = load(tensors.q, token * tensors.q_stride + h // GROUP * K + i, i < K, ACC)
        k = load(tensors.k, token * tensors.k_stride + h // GROUP * K + i, i < K, ACC)
        v = load(tensors.v, token * tensors.v_stride + h * V + j, j < V, ACC)
        x = load(tensors.g, row * K + i, i < K, ACC)
        decay = tl.exp(decay_gate(tensors, x, tl.where(i < K, h * K + i, -1), h, i < K, LOWER).value)[None, :]
        beta = rate_gate(tensors.beta, row, h < H, TOP, ACC).value
        if EPS is not None:
            q, k = q / tl.sqrt(tl.sum(q * q) + EPS), k / tl.sqrt(tl.sum(k * k) + EPS)

        if REVERSE:
            St += (scale.to(ACC) * v)[:, None] * q[None, :]
            dv = beta * tl.sum(St * k[None, :], axis=1)
            St = decay * (St - dv[:, None] * k[None, :])
            store_if_wanted(outputs.o, row * V + j, dv, j < V)
        else:
            St *= decay
            e = v - tl.sum(St * k[None, :], axis=1)
            St += (beta * e)[:, None] * k[None, :]
            store_if_wanted(outputs.o, row * V + j, scale.to(ACC) * tl.sum(St * q[None, :], axis=1), j < V)
            store_if_wanted(outputs.u, row * V + j, e, j < V)
    return St


class KdaTiles(NamedTuple):
    """Windows on these tensors, or one chunk's tiles."""

    fq: Any
    fk: Any
    zk: Any
    X: Any
    W: Any
    v: Any


@jit
def open_kda(
    tensors: tl.tuple,
    span: Span,
    h: tl.tensor,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    TMA: tl.constexpr,
) -> KdaTiles:
    C: tl.constexpr = span.t.shape[0]
    return KdaTiles(
        open_window(tensors.fq, H * K, span, h, K, BK, TMA),
        open_window(tensors.fk, H * K, span, h, K, BK, TMA),
        open_window(tensors.zk, H * K, span, h, K, BK, TMA),
        open_window(tensors.X, H * C, span, h, C, C, TMA),
        open_window(tensors.W, H * C, span, h, C, C, TMA),
        open_window(tensors.v, tensors.v_stride, span, h, V, BV, TMA),
    )


@jit
def read_kda(windows: KdaTiles, row: tl.tensor, column: tl.tensor) -> KdaTiles:
    fq, fk, zk = read_tile(windows.fq, row, 0), read_tile(windows.fk, row, 0), read_tile(windows.zk, row, 0)
    X, W = read_tile(windows.X, row, 0), read_tile(windows.W, row, 0)
    return KdaTiles(fq, fk, zk, X, W, read_tile(windows.v, row, column))


@jit(do_not_specialize=["given", "T"])
def kda_states_kernel(
    tensors: tl.tuple,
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
    EPS: tl.constexpr,
    TOP: tl.constexpr,
    LOWER: tl.constexpr,
    GROUP: tl.constexpr,
    TMA: tl.constexpr,
    REVERSE: tl.constexpr,
) -> None:
    DOT: tl.constexpr = tensors.v.dtype.element_ty
    head, j = slot_and_channels(COLUMNS, BV)
    n, h, column = head // H, head % H, tl.program_id(0) % tl.cdiv(COLUMNS, BV) * BV
    first, stop = sequence_bounds(cu_seqlens, n, T)
    span, i = span_of(first, stop, C), tl.arange(0, BK)
    windows = open_kda(tensors, span, h, H, K, V, BK, BV, TMA)
    if outputs.o is not None:
        o = open_window(outputs.o, H * V, span, h, V, BV, TMA)
    if outputs.u is not None:
        e = open_window(outputs.u, H * V, span, h, V, BV)
    state, inside = state_tile(head, i, j, K, COLUMNS)
    St = load(initial_ptr, state, inside & (n < given), ACC).T
    done, chunks = tl.full([], 0, tl.int32), tl.cdiv(span.length, C)
    while done < chunks:
        ill = next_ill_conditioned(tensors.factors, span, done, h, H, REVERSE)
        for count in tl.range(done, ill, num_stages=STAGES):
            row = C * (chunks - 1 - count if REVERSE else count)
            link, number = read_kda(windows, row, column), boundary(first + row, n, h, H, C)
            tau = load(tensors.tau + number * K, i, i < K, ACC)[None, :]
            keep_state(outputs.states, number + REVERSE * H, St, j, K, V)
            if REVERSE:
                upstream = link.v.T
                det = read_state(St, link.zk, COLUMNS > V, DOT) + matmul(upstream, link.W, DOT)
                dvt = matmul(det, link.X, DOT)
                if outputs.o is not None:
                    write_tile(o, row, column, dvt.T)
                St = tau * St + matmul(upstream, link.fq, DOT) + matmul(-dvt, link.fk, DOT)
            else:
                held, read = read_state(St, link.fk, COLUMNS > V, DOT), matmul(St, link.fq.T, DOT)
                et = matmul(link.v.T - held, link.X.T, DOT)
                if outputs.o is not None:
                    write_tile(o, row, column, (read + matmul(et, link.W.T, DOT)).T)
                if outputs.u is not None:
                    write_tile(e, row, column, et.T)
                St = tau * St + matmul(et, link.zk, DOT)
        if ill < chunks:
            chunk = nth_chunk(span, ill, REVERSE)
            keep_state(outputs.states, boundary(chunk.first, n, h, H, C) + REVERSE * H, St, j, K, V)
            St = kda_by_tokens(St, tensors, outputs, chunk, h, j, scale, EPS, TOP, LOWER, GROUP, H, K, V, REVERSE)
        done = ill + 1
    store_if_wanted(outputs.final, state, St.T, inside)


def plan_kda(tensors: KdaTensors, cu_seqlens: Tensor | None, options: Kda) -> tuple[Chain, Plan]:
    k, v = tensors.k, tensors.v
    constants = gate_constants(options) | {"GROUP": group_size(k, v), "TMA": halves_are_tuned(k, v), "REVERSE": False}
    chain = Chain(kda_states_kernel, tensors, options.scale, halves_chain_tiles(k, v), constants)
    return chain, plan_delta(chain, cu_seqlens, options.segment, most_programs=16, group=options.group)


def run_kda(inputs: DeltaInputs, initial: Tensor | None, cu_seqlens: Tensor | None, options: Kda) -> Any:
    """The output and the final state, then all that the chain read, and the states that entered a rank's slice."""
    check_bounds(cu_seqlens, total=inputs.v.shape[1])
    o, final = allocate_outputs(inputs.k, inputs.v, cu_seqlens, options.keep_final)
    made = allocate_kda_wy(inputs.k, inputs.v, cu_seqlens)
    entering = allocate_entering(inputs.k, inputs.v, initial, options.group)
    if not is_traced(o):
        chain, plan = plan_kda(kda_tensors(inputs, *made), cu_seqlens, options)
        chain.inputs.tau.zero_()  # some rows belong to no chunk, and an operator's results must repeat
        run_kda_wy(chain.inputs, plan, options)
        run_chunks(chain, plan, initial=initial, into=Outputs(*unless_empty(o, final)), entering=entering)
        clear_tail(cu_seqlens, o)
    return o, final, *made, entering

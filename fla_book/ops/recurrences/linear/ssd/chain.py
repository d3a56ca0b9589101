# Extracted from chapters/2_linear_attention/13_mamba2_chain.py. Edit there, and run `fla-book extract`.
"""The chain that reads its factors from a table, in both directions."""

from typing import Any

import torch
from torch import Tensor

from fla_book.ops.common.memory import load, slot_and_channels, store_if_wanted
from fla_book.ops.common.numerics import matmul, operand_dtype, scaled_matmul
from fla_book.ops.common.varlen import sequence_bounds
from fla_book.ops.recurrences.driver import Chain, plan_chunks
from fla_book.ops.recurrences.linear.ssd.factors import G_HIGH, STEP, TABLE_ROWS, F, Ssd, SsdInputs, Tabled
from fla_book.ops.recurrences.linear.ssd.factors import decays_between, load_pair, ssd_table_kernel
from fla_book.ops.recurrences.segments import Plan
from fla_book.ops.recurrences.states import boundary, count_boundaries, state_tile
from fla_book.ops.recurrences.tiles import Tiles, is_tuned, tile_side
from fla_book.ops.recurrences.windows import Span, open_window, read_tile, span_of, token_stride, write_tile
from fla_book.runtime import accumulator, accumulator_dtype, jit, next_power_of_2
from fla_book.runtime.stand_ins import tl


@jit
def open_states(
    ptr: tl.tensor,
    number: tl.tensor,
    count: tl.tensor,
    K: tl.constexpr,
    HEIGHT: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    TMA: tl.constexpr = False,
) -> Any:
    """A window on `count` states from this one on, each of which takes HEIGHT rows."""
    return open_window(ptr, K, Span(number * HEIGHT, count * HEIGHT, tl.arange(0, BV)), 0, K, BK, TMA)


@jit(do_not_specialize=["given", "T"])
def ssd_states_kernel(
    tabled: tl.tuple,
    initial_ptr: tl.tensor,
    outputs: tl.tuple,
    cu_seqlens: tl.tensor,
    scale: tl.float64,  # unused, as it is in the table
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
    SKIPS: tl.constexpr,
    TMA: tl.constexpr,
    REVERSE: tl.constexpr,
) -> None:
    DOT: tl.constexpr = tabled.k.dtype.element_ty
    HEIGHT: tl.constexpr = (V + BV - 1) // BV * BV
    head, j = slot_and_channels(COLUMNS, BV)
    n, h, column = head // H, head % H, tl.program_id(0) % tl.cdiv(COLUMNS, BV) * BV
    first, stop = sequence_bounds(cu_seqlens, n, T)
    span = span_of(first, stop, C)
    number, chunks = boundary(span.first, n, h, H, C), tl.cdiv(span.length, C)

    queries = open_window(tabled.q, tabled.q_stride, span, h // GROUP, K, BK, TMA)
    keys = open_window(tabled.k, tabled.k_stride, span, h // GROUP, K, BK, TMA)
    values = open_window(tabled.v, tabled.v_stride, span, h, V, BV, TMA)
    if outputs.states is not None:
        kept = open_states(outputs.states, number, chunks * H, K, HEIGHT, BK, BV, TMA)
    if outputs.o is not None:
        o = open_window(outputs.o, H * V, span, h, V, BV, TMA)
        if tabled.qk is not None:
            dots = open_window(tabled.qk, H // GROUP * C, span, h // GROUP, C, C, TMA)
        if tabled.gate is not None:
            gates = open_window(tabled.gate, tabled.gate_stride, span, h, V, BV, TMA)
        if tabled.skip is not None:
            skip = load(tabled.skip, h * SKIPS + j % SKIPS, j < V, ACC)[:, None]
    state, inside = state_tile(head, tl.arange(0, BK), j, K, COLUMNS)
    St = load(initial_ptr, state, inside & (n < given), ACC).T

    for done in tl.range(0, chunks, num_stages=STAGES):
        c = chunks - 1 - done if REVERSE else done
        row, table = c * C, tabled.tables + (number + tl.cast(c, tl.int64) * H) * TABLE_ROWS * C
        q, k, vt = read_tile(queries, row, 0), read_tile(keys, row, 0), read_tile(values, row, column).T
        f, z_step = load_pair(table, F, C)
        tau = tl.exp2(tl.load(table + G_HIGH * C + C - 1))
        reader, reader_factor = (k, z_step) if REVERSE else (q, f)
        writer, writer_factor = (q, f) if REVERSE else (k, z_step)
        if outputs.states is not None:
            write_tile(kept, c * H * HEIGHT + column, 0, St)
        if outputs.o is not None:
            qk = matmul(q, k.T, DOT) if tabled.qk is None else read_tile(dots, row, 0)
            step, _ = load_pair(table, STEP, C)
            W = decays_between(table, 0, C) * step[None, :] * qk
            ot = reader_factor[None, :] * scaled_matmul(St, reader.T, DOT) + matmul(vt, W if REVERSE else W.T, DOT)
            if tabled.skip is not None:
                ot += skip * vt
            if tabled.gate is not None:
                gate = read_tile(gates, row, column).T.to(ACC)
                ot *= gate * tl.sigmoid(gate)
            write_tile(o, row, column, ot.T)
        St = tau * St + scaled_matmul(writer_factor[None, :] * vt, writer, DOT)
    store_if_wanted(outputs.final, state, St.T, inside)


def ssd_tiles(k: Tensor, v: Tensor) -> Tiles:
    BK = tile_side(k.shape[3])
    if is_tuned(k, v[..., :64] if v.shape[3] == 80 and v.dtype == torch.bfloat16 else v):
        return Tiles(64, BK, 64, stages=3 if BK <= 128 and v.dtype == torch.bfloat16 else 2, warps=4)
    C = 32 if BK * v.itemsize <= 256 else 16
    return Tiles(C, BK, C, stages=2 if BK * v.itemsize <= 512 else 1, warps=2)


def prepare_ssd(inputs: SsdInputs, cu_seqlens: Tensor | None, options: Ssd) -> tuple[Chain, Plan]:
    """The forward chain, with its tables filled. `inputs` are as the kernels read them."""
    q, k, v, skip, gate = inputs.q, inputs.k, inputs.v, inputs.skip, inputs.gate
    (H, V), (G, K), tiles = v.shape[2:], k.shape[2:], ssd_tiles(k, v)
    group = max(H // max(G, 1), 1)
    strides = [0 if each is None else token_stride(each) for each in (q, k, v, gate)]
    skips = V if skip is not None and skip.ndim == 2 else 1
    constants = {"GROUP": group, "SKIPS": skips, "TMA": tiles.C == 64, "REVERSE": False}
    chain = Chain(ssd_states_kernel, Tabled._make([q, k, v, skip, gate, *strides, None, None]), 1.0, tiles, constants)
    plan = plan_chunks(chain, cu_seqlens, options.segment, options.group)

    C, wide = tiles.C, accumulator_dtype(v.dtype)
    tables = v.new_empty(count_boundaries(v, plan.N, C), H, TABLE_ROWS.value, C, dtype=wide)
    qk = v.new_empty(*k.shape[:3], C, dtype=operand_dtype(v)) if group > 1 else None
    tabled = chain.inputs._replace(tables=tables, qk=qk)
    numbers = options.scale, options.shortest, options.longest, plan.N, plan.T
    sizes = H, group, min(next_power_of_2(group), 16), K, C, tiles.BK
    ssd_table_kernel[(plan.slots(C) * (H // group),)](
        inputs, tabled, plan.cu_seqlens, *numbers, options.softplus, *sizes, accumulator(v.dtype), num_warps=tiles.warps
    )
    return chain._replace(inputs=tabled), plan

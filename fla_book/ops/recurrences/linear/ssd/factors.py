# Extracted from chapters/2_linear_attention/13_mamba2_chain.py. Edit there, and run `fla-book extract`.
"""The step sizes, and the table of each token's factors within its chunk."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from fla_book.ops.common.memory import load
from fla_book.ops.common.numerics import matmul
from fla_book.ops.recurrences.decay import clamp_decay, softplus, sums_in_base_two
from fla_book.ops.recurrences.states import boundary
from fla_book.ops.recurrences.windows import open_window, own_span, read_tile, with_windows, write_tile
from fla_book.runtime import contiguous, jit
from fla_book.runtime.stand_ins import tl


class SsdInputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor | None
    A: Tensor | None = None
    dt_bias: Tensor | None = None
    skip: Tensor | None = None  # [H] or [H, V]
    gate: Tensor | None = None
    restarts: Tensor | None = None


class Ssd(NamedTuple):
    scale: float
    keep_final: bool
    softplus: bool = False
    shortest: float = 0.0
    longest: float = math.inf
    segment: int | None = None
    group: str | None = None


def as_kernels_read(inputs: SsdInputs) -> SsdInputs:
    q, k, v = map(with_windows, inputs[:3])
    gate = None if inputs.gate is None else with_windows(inputs.gate)
    g, A, dt_bias, skip, restarts = map(contiguous, (inputs.g, inputs.A, inputs.dt_bias, inputs.skip, inputs.restarts))
    return SsdInputs(q, k, v, g, A, dt_bias, skip, gate, restarts)


@jit
def load_steps(
    inputs: tl.tuple,
    at: tl.tensor,
    h: tl.tensor,
    live: tl.tensor,
    shortest: tl.tensor,
    longest: tl.tensor,
    H: tl.constexpr,
    SOFTPLUS: tl.constexpr,
    ACC: tl.constexpr,
) -> Any:
    logits = load(inputs.g, at, live, ACC)
    if inputs.dt_bias is not None:
        logits += load(inputs.dt_bias, h, h < H, ACC)
    free = softplus(logits) if SOFTPLUS else logits
    step = tl.where(free < shortest.to(ACC), shortest.to(ACC), tl.where(free > longest.to(ACC), longest.to(ACC), free))
    slope = tl.where(live & (step == free), tl.sigmoid(logits) if SOFTPLUS else 1, 0).to(ACC)
    return tl.where(live, step, 0), slope


@jit
def rate_at(step: tl.tensor, A: tl.tensor) -> tl.tensor:
    return tl.where((step == 0) & (A == -float("inf")), 0, A)


G_HIGH, G_LOW, F, Z_STEP, STEP, Z, TABLE_ROWS = (tl.constexpr(row) for row in range(7))


@jit
def load_pair(table: tl.tensor, ROW: tl.constexpr, C: tl.constexpr) -> Any:
    """This row and the next."""
    return tl.split(tl.load(table + (ROW + tl.arange(0, 2)[None, :]) * C + tl.arange(0, C)[:, None]))


@jit
def decays_between(table: tl.tensor, READERS: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """E, with its readers along the axis `READERS`, and its writers along the other."""
    high, low = load_pair(table, G_HIGH, C)
    t, s = tl.expand_dims(tl.arange(0, C), 1 - READERS), tl.expand_dims(tl.arange(0, C), READERS)
    between = tl.expand_dims(high, 1 - READERS) - tl.expand_dims(high, READERS)
    between += tl.expand_dims(low, 1 - READERS) - tl.expand_dims(low, READERS)
    return tl.where(s <= t, tl.exp2(between), 0)


@jit
def store_table(columns: tl.tensor, g: tl.tensor, step: tl.tensor, scale: tl.tensor, exists: tl.tensor) -> None:
    """Each tile has a row for each token, and a column for each head. `columns` points into the tables' first rows."""
    C: tl.constexpr = g.shape[0]
    G, after = sums_in_base_two(clamp_decay(g))
    high, z = G.to(g.dtype), tl.exp2(after.to(g.dtype))
    tl.store(columns + G_HIGH * C, high, mask=exists)
    tl.store(columns + G_LOW * C, (G - high).to(g.dtype), mask=exists)
    tl.store(columns + F * C, scale * tl.exp2(high), mask=exists)
    tl.store(columns + Z_STEP * C, z * step, mask=exists)
    tl.store(columns + STEP * C, scale * step, mask=exists)
    tl.store(columns + Z * C, z, mask=exists)


class Tabled(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    skip: Tensor | None
    gate: Tensor | None
    q_stride: int
    k_stride: int
    v_stride: int
    gate_stride: int
    tables: Any = None
    qk: Tensor | None = None


@jit(do_not_specialize=["N", "T"])
def ssd_table_kernel(
    inputs: tl.tuple,
    tabled: tl.tuple,
    cu_seqlens: tl.tensor,
    scale: tl.float64,
    shortest: tl.float64,
    longest: tl.float64,
    N: tl.int64,
    T: tl.int64,
    SOFTPLUS: tl.constexpr,
    H: tl.constexpr,
    GROUP: tl.constexpr,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    C: tl.constexpr,
    BK: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    chunk, n, group = own_span(cu_seqlens, N, T, H // GROUP, C)
    if chunk.length == 0:
        return
    if tabled.qk is not None:
        q = read_tile(open_window(tabled.q, tabled.q_stride, chunk, group, K, BK), 0, 0)
        k = read_tile(open_window(tabled.k, tabled.k_stride, chunk, group, K, BK), 0, 0)
        write_tile(open_window(tabled.qk, H // GROUP * C, chunk, group, C, C), 0, 0, matmul(q, k.T, k.dtype))
    t = chunk.t[:, None]
    for done in tl.range(0, GROUP, HEADS, num_stages=1):
        member = done + tl.arange(0, HEADS)[None, :]
        h, exists = group * GROUP + member, member < GROUP
        at, live = (chunk.first + t) * H + h, (t < chunk.length) & exists
        g, step = tl.zeros([C, HEADS], ACC), live.to(ACC)
        if inputs.A is not None:
            step, _ = load_steps(inputs, at, h, live, shortest, longest, H, SOFTPLUS, ACC)
            g = tl.where(live, step * rate_at(step, load(inputs.A, h, exists, ACC)), 0)
        elif inputs.g is not None:
            g = load(inputs.g, at, live, ACC)
        if inputs.restarts is not None:
            restarts = tl.load(inputs.restarts + chunk.first + t, mask=t < chunk.length, other=0)
            g = tl.where(restarts != 0, -float("inf"), g)
        columns = tabled.tables + boundary(chunk.first, n, h, H, C) * TABLE_ROWS * C + t
        store_table(columns, g, step, scale.to(ACC), exists)

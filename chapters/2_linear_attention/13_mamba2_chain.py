# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # A table of factors, and a shorter link
#
# **Needs:** [Mamba-2 is linear attention](12_mamba2.py); [One driver, and long sequences](05_segments.py);
# [Back through the chunks](06_backward_form.py); [Windows](11_windows.py).
#
# Mamba-2 is trained on long sequences, and has about as many heads as an H100 has SMs. So each SM runs one chain, and
# the time is that of a link, times the number of chunks. In [our kernel](04_linear_attention.py) a decay makes a link
# much longer. This chapter moves out of the link all that need not be there, and gives the result to the same driver.
# It serves Mamba-2, and linear attention with grouped heads.

# %%
import math
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from fla_book import lab
from fla_book.checks.common.inputs import BF16
from fla_book.checks.recurrences.linear.forward import linear_chunk
from fla_book.checks.recurrences.linear.ssd.reference import mamba_inputs
from fla_book.ops.common.memory import load, slot_and_channels, store_if_wanted
from fla_book.ops.common.numerics import matmul, operand_dtype
from fla_book.ops.common.varlen import sequence_bounds
from fla_book.ops.recurrences.decay import clamp_decay
from fla_book.ops.recurrences.driver import Chain, Outputs, plan_chunks, run_chunks
from fla_book.ops.recurrences.linear.ssd.reference import mamba_chunk_scan_combined_ref
from fla_book.ops.recurrences.segments import Plan
from fla_book.ops.recurrences.states import allocate_outputs, boundary, count_boundaries, state_tile
from fla_book.ops.recurrences.tiles import Tiles, is_tuned, tile_side
from fla_book.ops.recurrences.windows import (
    Span,
    open_window,
    own_span,
    read_tile,
    span_of,
    token_stride,
    with_windows,
    write_tile,
)
from fla_book.runtime import accumulator, accumulator_dtype, contiguous, jit, next_power_of_2

# %% [markdown]
# ## Derivation
#
# We go back to our own letters, since $C$ is a chunk's length and $z$ a factor. So $q$, $k$ and $v$ are Mamba's $C$,
# $B$ and $x$, while $D$ is still the skip. The step size $\Delta_s$ scales what token $s$ writes. But we do not want to
# make $\Delta \odot v$, so we put it in the two factors that lead *from* a token, $E$ and $z$:
#
# $$
# \begin{aligned}
# W_{ts} &= E_{ts}\, \Delta_s\, (q_t \cdot k_s), \\
# o &= f \odot (q\, S) + W v + D\, v, \\
# S' &= \tau\, S + k^\top (z \odot \Delta \odot v) .
# \end{aligned}
# $$
#
# Linear attention is the case of $\Delta = 1$ and $D = 0$. Now ask what a link waits for.
#
# **Its factors.** They take a softplus, then sums in `float64` that pass from warp to warp, and then exponentials. None
# of that needs the state. So a first kernel does it for all the chunks at once, and leaves the results in a *table*. It
# also makes $q\, k^\top$, once for a whole group. It does not make $W$, which would be as large as $v$.
#
# **Its tiles.** We read them through [windows](11_windows.py), so they may be slices, and the TMA can fetch them.
#
# **Its state.** A matmul leaves its result in registers, and Hopper's tensor cores can take only their *left* side from
# there. A right side must first be written to shared memory, while all the warps wait. Above, both $S$ and the scaled
# $v$ are on the right. Transposing every line, [as for GLA](08_gla.py#The-chain), moves them left. That sends $W$ to
# the right, but it is one tile where they were two, and it does not wait for the state. The factors become rows.
#
# $$
# \begin{aligned}
# o^\top &= f^\top \odot (S^\top q^\top) + v^\top W^\top + D\, v^\top, \\
# S'^\top &= \tau\, S^\top + \big((z \odot \Delta)^\top \odot v^\top\big)\, k .
# \end{aligned}
# $$

# %%
(q, k), v, S = (lab.randn(*shape, dtype=torch.float64) for shape in ((2, 6, 4), (6, 3), (4, 3)))
step = lab.randn(6, 1, dtype=torch.float64).sigmoid()
G = (-0.7 * step).cumsum(0)
W = (G - G.T).exp().tril() * step.T * (q @ k.T)
o, S_next = linear_chunk(S, q, k, step * v, -0.7 * step)
lab.assert_close(G.exp().T * (S.T @ q.T) + v.T @ W.T, o.T)
lab.assert_close(G[-1].exp() * S.T + (((G[-1] - G).exp() * step).T * v.T) @ k, S_next.T)

# %% tags=["figure"]
lab.draw_flow(
    "One kernel makes the factors and the dot products for all the chunks at once, and the chain only reads them",
    [
        [lab.Step("for all the chunks at once", 0, 8, 0, {2: "dt, A", 6: "q, k"})],
        [lab.Step("the chain, a chunk at a time", 0, 12, 1, {2: "table", 6: "q kᵀ", 10: "q, k, v"})],
    ],
)

# %% [markdown]
# ## The table
#
# ### The step sizes
#
# The inputs are those of linear attention, and five more that may be absent. `skip` and `gate` are Mamba's $D$ and $z$,
# and `restarts` comes from `find_restarts`. With no `A`, `g` is the decay, as ever. With one, `g` is Mamba's `dt`: the
# *logits*, which the bias and the softplus turn into step sizes. `Ssd` holds the options, of which `shortest` and
# `longest` are the two numbers of `dt_limit`.


# %% tags=["ops"] module="recurrences.linear.ssd.factors"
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


# %% [markdown]
# The softplus needs care at both ends. We compute it as $\max(x, 0) + \log(1 + e^{-\lvert x \rvert})$, which cannot
# overflow. But if $e^{-\lvert x \rvert}$ is small, adding 1 rounds most of its digits away. So we correct the logarithm
# by the ratio of what we meant to add to what was really added.


# %% tags=["ops"] module="recurrences.decay"
@jit
def softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    added = (1 + small) - 1
    return tl.maximum(x, 0) + tl.where(added == 0, small, tl.log(1 + small) * small / added)


# %% [markdown]
# `load_steps` gives the step sizes of a tile of tokens and heads. For the backward pass, it also gives each one's
# *slope*, which is its derivative by its logit. A step that was clamped has a slope of zero. So has a token beyond the
# chunk's end, whose step is zero too. Like the reference, `rate_at` counts an $A$ of $-\infty$ as zero at a step of
# zero, where their product would be NaN.


# %% tags=["ops"] module="recurrences.linear.ssd.factors"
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


# %% [markdown]
# ### The factors
#
# Each chunk and head has a table, under the number of the [boundary](04_linear_attention.py#Through-the-chunks) before
# the chunk. It has a row for each kind of factor, and always $C$ columns, so that nobody needs a mask to read it.
#
# | Row | Holds |
# |---|---|
# | `G_HIGH`, `G_LOW` | The running sum of the decays, [in two parts](04_linear_attention.py#Factors-for-any-decay) |
# | `F`, `Z_STEP` | The scale times $f$, and $z\, \Delta$ |
# | `STEP`, `Z` | The scale times $\Delta$, and $z$ |
#
# We keep the running sum $G$ in base 2, since a GPU makes a power of two in one instruction. It gives $E$, and its last
# entry gives $\tau$. Only the backward pass uses $z$ alone. We load the rows two at a time. One row has fewer numbers
# than a program has threads, and Triton 3.6 would have every thread fetch its own copy of them.


# %% tags=["ops"] module="recurrences.decay"
@jit
def sums_in_base_two(g: tl.tensor) -> Any:
    """Down each column, in float64: the sum up to each token, and the sum after it."""
    wide, per_ln_2 = g.to(tl.float64), tl.full([], 1.4426950408889634, tl.float64)
    G, whole = tl.cumsum(wide, axis=0), tl.sum(wide, axis=0, keep_dims=True)
    return per_ln_2 * G, per_ln_2 * (whole - G)


# %% tags=["ops"] module="recurrences.linear.ssd.factors"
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


# %% [markdown]
# A program takes one chunk of one group. A group has `GROUP` heads, and the program takes `HEADS` of them at a time.
# `Tabled` is all that the chain will read. A head that shares its keys with no other would gain nothing from a stored
# $q\, k^\top$, and then `qk` is `None`.


# %% tags=["ops"] module="recurrences.linear.ssd.factors"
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


# %% [markdown]
# ## The chain
#
# ### Keeping states
#
# The backward pass will want each chunk's state. We keep them transposed, one below another, as one tall matrix that is
# $K$ wide. A window can then start at any state. Each gets a whole number of tiles, so that none overhangs the next.


# %% tags=["ops"] module="recurrences.linear.ssd.chain"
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


# %% [markdown]
# ### Fitting into float16
#
# With `float16` inputs a state may be too large for that type, so `matmul` takes it as tf32. But then the other side
# must be widened too, which sends every $q$ and $k$ through the registers, and back to shared memory. It is cheaper to
# narrow the state. We divide each of its rows by a power of two, its `unit`, so that the largest entry lies between
# $2^{14}$ and $2^{15}$. That changes no digit, and the unit can be put back after the matmul, which sums along the row.
# Entries down to $2^{-28}$ of the largest keep all their 11 bits. For a right side, the same goes for columns.


# %% tags=["ops"] module="common.numerics"
@jit
def fit_float16(x: tl.tensor, AXIS: tl.constexpr) -> Any:
    largest = tl.maximum(tl.max(tl.abs(x), axis=AXIS, keep_dims=True), 1e-30)
    exponent = (largest.to(tl.int32, bitcast=True) & 0x7F800000) - (14 << 23)
    unit, inverse = exponent.to(tl.float32, bitcast=True), ((254 << 23) - exponent).to(tl.float32, bitcast=True)
    return (x * inverse).to(tl.float16), unit


@jit
def scaled_matmul(a: tl.tensor, b: tl.tensor, DOT: tl.constexpr) -> tl.tensor:
    """`matmul`, except that a wide side is fitted into float16 if the other side is float16 already."""
    if DOT == tl.float16 and a.dtype == tl.float32 and b.dtype == DOT:
        fitted, unit = fit_float16(a, 1)
        result = unit * tl.dot(fitted, b)
    elif DOT == tl.float16 and a.dtype == DOT and b.dtype == tl.float32:
        fitted, unit = fit_float16(b, 0)
        result = tl.dot(a, fitted) * unit
    else:
        result = matmul(a, b, DOT)
    return result


# %% [markdown]
# ### The kernel
#
# A program opens its windows once, and head $h$ takes the queries and keys of group `h // GROUP`. The skip has `SKIPS`
# numbers for each head, which is 1 or $V$. `St` is $S^\top$, and so on.
#
# With `REVERSE` the kernel is [the run for $dv$](06_backward_form.py#The-same-recurrence,-in-reverse). Its `v` is then
# $do$, and its state is $dS^\top$. The queries and keys change places, and so do their factors. $W$ stays as it is, but
# is used untransposed. The skip needs no change, since its gradient is $D\, do$.


# %% tags=["ops"] module="recurrences.linear.ssd.chain"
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


# %% [markdown]
# ### Launching
#
# The tuned shapes are linear attention's, and the heads of 80 that some Nemotron models have. They get the TMA, and a
# third stage where it fits. In every shape a program takes as many columns as a chunk has tokens, so that the tiles of
# the backward pass will all be square.


# %% tags=["ops"] module="recurrences.linear.ssd.chain"
def ssd_tiles(k: Tensor, v: Tensor) -> Tiles:
    BK = tile_side(k.shape[3])
    if is_tuned(k, v[..., :64] if v.shape[3] == 80 and v.dtype == torch.bfloat16 else v):
        return Tiles(64, BK, 64, stages=3 if BK <= 128 and v.dtype == torch.bfloat16 else 2, warps=4)
    C = 32 if BK * v.itemsize <= 256 else 16
    return Tiles(C, BK, C, stages=2 if BK * v.itemsize <= 512 else 1, warps=2)


# %% [markdown]
# The tables are numbered by the plan's boundaries, so we ask the driver for its plan before we fill them.
# `count_boundaries` says how many there can be, as it does for
# [kept states](07_linear_attention_backward.py#Joining-PyTorch). On the host, `G` is Mamba's number of groups.


# %% tags=["ops"] module="recurrences.linear.ssd.chain"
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


# %% [markdown]
# ## Checks
#
# Here we check only that the forward pass is right on its way through the driver. Once it is an operator,
# [two chapters on](15_mamba2_operators.py#Checks), we try every option and shape, with the gradients.


# %% tags=["checks"] module="recurrences.linear.ssd.chain"
def ssd_forward(mamba: dict[str, Any], segment: int) -> tuple[Tensor, Tensor]:
    inputs = as_kernels_read(SsdInputs._make([*map(mamba.get, ("C", "B", "x", "dt", "A", "dt_bias", "D", "z")), None]))
    options = Ssd(scale=1.0, keep_final=True, softplus=True, segment=segment)
    o, final = allocate_outputs(inputs.k, inputs.v, mamba["cu_seqlens"], keep_final=True)
    chain, plan = prepare_ssd(inputs, mamba["cu_seqlens"], options)
    run_chunks(chain, plan, initial=mamba["initial_states"].mT, into=Outputs(o, final))
    return o, final.mT


@lab.check(lab.case(segment=0), lab.case(segment=32))
def ssd_forward_matches_reference(segment: int) -> None:
    inputs = mamba_inputs((1, 70, 4, 6, 2, 10), lengths=[3, 0, 67], has="DP z initial_states")
    for actual, expected in zip(ssd_forward(inputs, segment), mamba_chunk_scan_combined_ref(**inputs), strict=True):
        lab.assert_close(actual, expected)


# %% [markdown]
# No comparison of values can show a needless copy, so one check asks whether the chain gets the projection's own
# memory.


# %% tags=["checks"] module="recurrences.linear.ssd.chain"
@lab.check()
def ssd_reads_slices_in_place() -> None:
    mamba = mamba_inputs((2, 3, 2, 16, 1, 16), BF16, has="z")
    slices = SsdInputs(mamba["C"], mamba["B"], mamba["x"], g=None, gate=mamba["z"])
    chain, _ = prepare_ssd(as_kernels_read(slices), None, Ssd(1.0, False))
    for name in ("q", "k", "v", "gate"):
        assert getattr(chain.inputs, name) is getattr(slices, name)


# %%
lab.run(ssd_forward_matches_reference, ssd_reads_slices_in_place)

# %% [markdown]
# A step size belongs to the token that writes, so it scales a column of $W$. It is easy to scale a row instead, and a
# check with equal steps would not notice.

# %%
with lab.rejected():
    lab.assert_close(G.exp().T * (S.T @ q.T) + v.T @ (W / step.T * step).T, o.T)

# %% [markdown]
# We [time it](15_mamba2_operators.py#Performance) as an operator, beside Mamba's own kernels.
#
# ## Takeaways
#
# - When each SM has one chain, only the length of a link matters. Do elsewhere whatever does not need the state.
# - A number for each token need not touch the values. Fold it into factors that you apply anyway.
# - Hold the state so that it is the left side of its matmuls.
#
# ## Exercises
#
# **1.** With heads of 64 in `bfloat16`, and 16 heads in a group, how large are the table and $q\, k^\top$ beside $v$?
#
# <details markdown="1">
# <summary>Solution</summary>
#
# A token's head of $v$ has 128 bytes. Its six factors have 24. A row of $q\, k^\top$ has 128 bytes too, but shared
# among 16 heads it is 8. Together they are a quarter of $v$, and $W$ alone would be the whole of it.
#
# </details>
#
# **2.** Write a transposed chain that finds only the final state of one head, from a state of zeros. `k` is `[T, 32]`,
# `v` is `[T, 64]`, and $T$ is a multiple of 16. `z_step` is `[T]`, and holds $z\, \Delta$. `tau` has a number for each
# chunk of 16. Use `matmul` in `float32`, and store $S^\top$.


# %%
# The checker of exercise 2. Run it before the cell below.
@lab.exercise(hint="In the transposed values a token is a column, so its factor is part of a row.")
def transposed_state(kernel):
    keys, values, steps = lab.randn(48, 32), lab.randn(48, 64), lab.randn(3, 16).sigmoid()
    sums, St = (-steps / 8).cumsum(1), lab.unwritten(64, 32)
    kernel[(1,)](keys, values, (sums[:, -1:] - sums).exp() * steps, sums[:, -1].exp(), St, 48)
    column = steps.view(48, 1)
    lab.assert_close(St, linear_chunk(keys.new_zeros(32, 64), keys, keys, column * values, -column / 8)[1].T, name="St")


# %% tags=["exercise"]
@jit
def my_transposed_kernel(k_ptr, v_ptr, z_step_ptr, tau_ptr, St_ptr, T):
    i, j = tl.arange(0, 32), tl.arange(0, 64)
    St = tl.zeros([64, 32], tl.float32)
    # For each chunk, load k, v and the factors, and update St.
    tl.store(St_ptr + j[:, None] * 32 + i, St)


transposed_state.attempt(my_transposed_kernel)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# The link has no sum over tokens but the matmul's, and no exponential.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 2, in code
@jit
def transposed_kernel(k_ptr, v_ptr, z_step_ptr, tau_ptr, St_ptr, T):
    i, j = tl.arange(0, 32), tl.arange(0, 64)
    St = tl.zeros([64, 32], tl.float32)
    for c in range(T // 16):
        t = c * 16 + tl.arange(0, 16)
        k, v = tl.load(k_ptr + t[:, None] * 32 + i), tl.load(v_ptr + t[:, None] * 64 + j)
        St = tl.load(tau_ptr + c) * St + matmul(tl.load(z_step_ptr + t)[None, :] * v.T, k, tl.float32)
    tl.store(St_ptr + j[:, None] * 32 + i, St)


transposed_state.verify(transposed_kernel)

# %% [markdown]
# ## Sources
#
# - [mamba_ssm](https://github.com/state-spaces/mamba/blob/main/mamba_ssm/ops/triton/ssd_combined.py) also makes the
#   running sums and $C B^\top$ in kernels of their own. It then writes every chunk's state to memory, which we avoid.

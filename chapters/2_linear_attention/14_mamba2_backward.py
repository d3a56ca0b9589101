# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Gradients for a group of heads
#
# **Needs:** [A table of factors, and a shorter link](13_mamba2_chain.py);
# [The backward pass that ships](07_linear_attention_backward.py).
#
# Linear attention got $dq$ and $dk$ from two more runs of its chain. With groups, those runs would write a gradient for
# every head, only for us to add them up. This chapter sums them in registers instead. It also finds the gradients of
# Mamba-2's step size $\Delta$, rate $A$, skip $D$ and gate.

# %%
import functools
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from fla_book import lab
from fla_book.checks.recurrences.linear.forward import factors, linear_chunk
from fla_book.ops.common.memory import load, slot_and_channels, store_if_wanted
from fla_book.ops.common.numerics import matmul, operand_dtype, scaled_matmul
from fla_book.ops.recurrences.driver import Chain, Outputs, run_chunks, run_together
from fla_book.ops.recurrences.linear.ssd.chain import open_states
from fla_book.ops.recurrences.linear.ssd.factors import (
    G_HIGH,
    STEP,
    TABLE_ROWS,
    Z_STEP,
    F,
    Ssd,
    SsdInputs,
    Z,
    decays_between,
    load_pair,
    load_steps,
    rate_at,
)
from fla_book.ops.recurrences.segments import Plan
from fla_book.ops.recurrences.states import boundary, count_boundaries
from fla_book.ops.recurrences.windows import open_window, own_span, read_tile, token_stride, write_tile
from fla_book.runtime import accumulator, cdiv, jit, next_power_of_2

# %% [markdown]
# ## Derivation
#
# The chain gives $dv$ and each chunk's $dS'$ when it runs in reverse, and each chunk's $S$ when it runs forwards. After
# that no chunk needs another. [The formulas](06_backward_form.py#The-same-recurrence,-in-reverse) for $dq$ and $dk$
# never asked what the factors hold, so they stand, with $\Delta$ in $E$ and in $z$. We only add a sum over the group's
# heads $h$. The intra-chunk terms all multiply the same $k$ or $q$, so we add up their left sides first. That sum is
# $Z$, the gradient of the group's $q\, k^\top$:
#
# $$
# \begin{aligned}
# Z &= \sum_h E \odot \Delta^\top \odot do\, v^\top, \\
# dq &= Z\, k + \sum_h f \odot (do\, S^\top), \\
# dk &= Z^\top q + \sum_h z \odot \Delta \odot (v\, dS'^\top) .
# \end{aligned}
# $$
#
# The decay's gradient is again the sum of the [shares](06_backward_form.py#The-decay's-gradient) of the paths that
# cross each step. The step size acts twice. It sets the decay, $g = \Delta A$. And it scales every path that begins at
# its token, so it gets the shares of those paths, with the factor $\Delta$ itself left out:
#
# $$
# \begin{aligned}
# d\Delta_s &= A\, dg_s + \sum_t E_{ts}\, (q_t \cdot k_s)\, (do_t \cdot v_s) + z_s\, (v\, dS'^\top)_s \cdot k_s, \\
# dA &= \sum_s \Delta_s\, dg_s, \qquad dD = \sum_t do_t \odot v_t .
# \end{aligned}
# $$
#
# If a head has only one $D$, its $dD$ is summed over the features too. We check the others on one chunk of a group of
# two heads.

# %%
shapes = (2, 4, 3), (6, 4), (6, 4), (2, 6, 3), (2, 6, 1), (2, 1, 1)
S, q, k, v, step, A = (lab.randn(*shape, dtype=torch.float64).sigmoid().requires_grad_() for shape in shapes)
g, do, dS_next = step * A, torch.randn_like(v), torch.randn_like(S)
dq, dk, dg, dstep, dA = torch.autograd.grad(linear_chunk(S, q, k, step * v, g), (q, k, g, step, A), (do, dS_next))

f, E, z, _ = factors(g)
dW, from_S, from_dS = do @ v.mT, do @ S.mT, v @ dS_next.mT
group_Z = (E * step.mT * dW).sum(0)
begun = (E * (q @ k.T) * dW).sum(1)[..., None] + z * (from_dS * k).sum(2, keepdim=True)
lab.assert_close(group_Z @ k + (f * from_S).sum(0), dq)
lab.assert_close(group_Z.T @ q + (z * step * from_dS).sum(0), dk)
lab.assert_close(A * dg + begun, dstep)
lab.assert_close((step * dg).sum(1, keepdim=True), dA)

# %% [markdown]
# It is tempting to leave $\Delta$ in the shares, and divide it out afterwards. But a step may be zero, and a token that
# writes nothing still has a gradient.

# %%
no_step = step.detach().index_fill(1, torch.tensor([2], device=lab.DEVICE), 0)
with lab.rejected():
    lab.assert_close(no_step * begun / no_step, begun)

# %% [markdown]
# ## The cost
#
# We again take Nemotron-H's sizes, and count in passes over $v$. A chunk's state is twice the size of its values, so
# each kind of state costs two passes to write and two to read. Besides those, the chain for $S$ reads $v$, and the
# reverse chain reads $do$ and writes $dv$. Then $v$ and $do$ are read twice more: for the pairs of tokens, which give
# $Z$, and for $dq$ and $dk$.

# %%
one_pass = 32768 * 128 * 64 * 2 / lab.recorded("squared_relu_speed").machine.bytes_per_second * 1e3
passes = {"forward": 2, "the chain for S": 3, "the chain for dv and dS": 4, "the pairs": 2, "dq and dk": 6}
print(f"{sum(passes.values())} passes take {sum(passes.values()) * one_pass:.1f} ms, without the keys and the tables")

# %% [markdown]
# ## The kernels
#
# One program cannot hold $Z$, $dq$ and $dk$ in its registers, with room left to work. So three kernels share the job.

# %% tags=["figure"]
lab.draw_flow(
    "The pairs kernel sums Z, the keys kernel sums dq and dk, and both leave shares for the steps kernel",
    [
        [lab.Step("pairs", 0, 6, 0, {3: "v, do"})],
        [lab.Step("keys: dq and dk", 4, 12, 1, {5: "Z", 9: "v, do, S, dS′"})],
        [lab.Step("steps: the gradients of dt and A", 0, 12, 2, {2: "shares", 9: "shares"})],
    ],
)

# %% [markdown]
# Every term above but $dD$ is a sum over the features of $v$. So a wide head can be taken as several *pieces* of $C$
# features, just as if they were more heads of the group. Then one loop covers both, and the values may be of any width.
# Each piece leaves its part of $dD$ in `dskips`, and its shares in the rows below. The keys' features are cut into
# *blocks* of $C$ too, and the last three rows come again for each block.
#
# | Row | Holds, for each token |
# |---|---|
# | `BEGUN` | The sum of the shares of the pairs that begin at it, without $\Delta$ |
# | `CROSSING` | The sum of the shares of the pairs that cross its step |
# | `READS`, `WRITES` | $(do\, S^\top) \cdot q$ and $(v\, dS'^\top) \cdot k$, without their factors |
# | `THROUGH` | Not for a token: the sums along the rows of $S^\top \odot dS'^\top$ |
#
# `row_dots` takes the dot product of each row of one tile with that of another, as the diagonal of a matmul. That does
# $C$ times the arithmetic, but on tensor cores that would be idle, and those read the tiles as they lie. With
# `float16` inputs the states are kept in `float32`, and would first need converting, so there we just multiply.

# %% tags=["ops"] module="recurrences.linear.ssd.backward"
BEGUN, CROSSING, READS, WRITES, THROUGH = (tl.constexpr(row) for row in range(5))


class Summed(NamedTuple):
    """What the chunks' kernels read, and leave for each other. The last two are None if no gradient needs them."""

    do: Tensor
    states: Tensor
    dstates: Tensor
    Zt: Tensor
    shares: Tensor | None
    dskips: Tensor | None


@jit
def shares_of(ptr: tl.tensor, piece: tl.tensor, block: tl.tensor, K: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """Where to count rows from, for this block of the keys. The pieces are numbered through all the boundaries."""
    return ptr + (piece * (2 + 3 * ((K + C - 1) // C)) + 3 * block) * C


@jit
def row_dots(a: tl.tensor, b: tl.tensor, DOT: tl.constexpr) -> tl.tensor:
    if a.dtype == DOT:
        t = tl.arange(0, a.shape[0])
        dots = tl.sum(tl.where(t[:, None] == t[None, :], matmul(a, b.T, DOT), 0), axis=1)
    else:
        dots = tl.sum(a * b, axis=1)
    return dots


# %% [markdown]
# ### The pairs
#
# A program takes one chunk of one group. A sum along a row of a tile is cheap, since a row lies within one warp, and a
# sum down a column is not. We want sums over the readers, so we make all the matrices transposed. A row is then a
# writer, `Zt` is $Z^\top$, and `faded` is the transpose of $E \odot do\, v^\top$. For the crossing pairs, a matmul with
# a triangle of ones adds up the writers before each step, and we then add up the readers from that step on. As ever,
# nothing is subtracted.


# %% tags=["ops"] module="recurrences.linear.ssd.backward"
@jit(do_not_specialize=["N", "T"])
def ssd_bwd_pairs_kernel(
    tabled: tl.tuple,
    summed: tl.tuple,
    cu_seqlens: tl.tensor,
    N: tl.int64,
    T: tl.int64,
    H: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    C: tl.constexpr,
    BK: tl.constexpr,
    STAGES: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    DOT: tl.constexpr = tabled.k.dtype.element_ty
    PIECES: tl.constexpr = (V + C - 1) // C
    chunk, n, group = own_span(cu_seqlens, N, T, H // GROUP, C)
    if chunk.length == 0:
        return
    s, t, number = chunk.t[:, None], chunk.t[None, :], boundary(chunk.first, n, group * GROUP, H, C)
    q = read_tile(open_window(tabled.q, tabled.q_stride, chunk, group, K, BK), 0, 0)
    k = read_tile(open_window(tabled.k, tabled.k_stride, chunk, group, K, BK), 0, 0)
    kq, Zt = matmul(k, q.T, DOT), tl.zeros([C, C], ACC)
    for piece in tl.range(0, GROUP * PIECES, num_stages=STAGES):
        member, column = piece // PIECES, piece % PIECES * C
        v = read_tile(open_window(tabled.v, tabled.v_stride, chunk, group * GROUP + member, V, C), 0, column)
        do = read_tile(open_window(summed.do, H * V, chunk, group * GROUP + member, V, C), 0, column)
        table = tabled.tables + (number + member) * TABLE_ROWS * C
        step, _ = load_pair(table, STEP, C)

        faded = decays_between(table, 1, C) * matmul(v, do.T, DOT)
        Zt += step[:, None] * faded
        if summed.shares is not None:
            shares, pairs = shares_of(summed.shares, number * PIECES + piece, 0, K, C) + chunk.t, faded * kq
            written_before = matmul((t < s).to(DOT), step[:, None] * pairs, DOT)
            tl.store(shares + BEGUN * C, tl.sum(pairs, axis=1))
            tl.store(shares + CROSSING * C, tl.sum(tl.where(s <= t, written_before, 0), axis=1))
        if summed.dskips is not None:
            tl.store(summed.dskips + (number * PIECES + piece) * C + chunk.t, row_dots(do.T, v.T, DOT))
    write_tile(open_window(summed.Zt, H // GROUP * C, chunk, group, C, C), 0, 0, Zt)


# %% [markdown]
# ### The keys
#
# A program takes one block of $C$ features of a group's $dq$ and $dk$. So it reads that block of each $S$ and $dS'$,
# and no other program does. The programs of a group all read the same $v$ and $do$, but they run together, so the L2
# cache serves all but the first. Both sides of every matmul come straight from memory, and the factors are applied
# after.


# %% tags=["ops"] module="recurrences.linear.ssd.backward"
@jit(do_not_specialize=["N", "T"])
def ssd_bwd_keys_kernel(
    tabled: tl.tuple,
    summed: tl.tuple,
    dq_ptr: tl.tensor,
    dk_ptr: tl.tensor,
    cu_seqlens: tl.tensor,
    N: tl.int64,
    T: tl.int64,
    H: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    C: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    DOT: tl.constexpr = tabled.k.dtype.element_ty
    PIECES: tl.constexpr = (V + C - 1) // C
    BLOCKS: tl.constexpr = (K + C - 1) // C
    chunk, n, part = own_span(cu_seqlens, N, T, H // GROUP * BLOCKS, C)
    if chunk.length == 0:
        return
    group, block = part // BLOCKS, (part % BLOCKS).to(tl.int32)
    number, count = boundary(chunk.first, n, group * GROUP, H, C), tl.full([], GROUP, tl.int32)
    states = open_states(summed.states, number, count, K, PIECES * C, C, C)
    dstates = open_states(summed.dstates, number, count, K, PIECES * C, C, C)
    q = read_tile(open_window(tabled.q, tabled.q_stride, chunk, group, K, C), 0, block * C)
    k = read_tile(open_window(tabled.k, tabled.k_stride, chunk, group, K, C), 0, block * C)
    Zt = read_tile(open_window(summed.Zt, H // GROUP * C, chunk, group, C, C), 0, 0)
    dq, dk = matmul(Zt.T, k, DOT), matmul(Zt, q, DOT)
    for piece in tl.range(0, GROUP * PIECES, num_stages=STAGES):
        member, column = piece // PIECES, piece % PIECES * C
        v = read_tile(open_window(tabled.v, tabled.v_stride, chunk, group * GROUP + member, V, C), 0, column)
        do = read_tile(open_window(summed.do, H * V, chunk, group * GROUP + member, V, C), 0, column)
        St, dSt = read_tile(states, piece * C, block * C), read_tile(dstates, piece * C, block * C)
        f, z_step = load_pair(tabled.tables + (number + member) * TABLE_ROWS * C, F, C)

        from_S, from_dS = scaled_matmul(do, St, DOT), scaled_matmul(v, dSt, DOT)
        dq += f[:, None] * from_S
        dk += z_step[:, None] * from_dS
        if summed.shares is not None:
            shares = shares_of(summed.shares, number * PIECES + piece, block, K, C) + chunk.t
            tl.store(shares + READS * C, tl.sum(from_S * q, axis=1))
            tl.store(shares + WRITES * C, tl.sum(from_dS * k, axis=1))
            tl.store(shares + THROUGH * C, row_dots(St, dSt, DOT))
    if dq_ptr is not None:
        write_tile(open_window(dq_ptr, H // GROUP * K, chunk, group, K, C), 0, block * C, dq)
    if dk_ptr is not None:
        write_tile(open_window(dk_ptr, H // GROUP * K, chunk, group, K, C), 0, block * C, dk)


# %% [markdown]
# ### The steps
#
# The last kernel has only numbers for each token, so a program takes a chunk of several heads. It adds up the pieces'
# shares, and applies their factors. A step is crossed by the reads from it on, and by the writes before it. For those
# we load each token's write into the next token's column, and take a running sum. The `Z` in this kernel is the row of
# the table that holds $z$.
#
# Where $A = -\infty$, nothing crosses, so $dg$ is exactly zero. Then $A\, dg$ would be NaN, and we take zero instead.
# $A$ and the bias are shared by all the tokens, so each chunk stores a partial sum of their gradients, and the host
# adds those up in a fixed order.


# %% tags=["ops"] module="recurrences.linear.ssd.backward"
@jit(do_not_specialize=["N", "T"])
def ssd_bwd_steps_kernel(
    inputs: tl.tuple,
    tables_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    gradients: tl.tuple,
    cu_seqlens: tl.tensor,
    shortest: tl.float64,
    longest: tl.float64,
    N: tl.int64,
    T: tl.int64,
    SOFTPLUS: tl.constexpr,
    H: tl.constexpr,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    C: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    PARTS: tl.constexpr = (H + HEADS - 1) // HEADS
    PIECES: tl.constexpr = (V + C - 1) // C
    chunk, n, part = own_span(cu_seqlens, N, T, PARTS, C)
    h, t = part * HEADS + tl.arange(0, HEADS)[:, None], chunk.t[None, :]
    exists, number = (h < H) & (chunk.length > 0), boundary(chunk.first, n, h, H, C)
    at, live, has_earlier = (chunk.first + t) * H + h, exists & (t < chunk.length), exists & (t > 0)
    zeros = tl.zeros([HEADS, C], ACC)
    begun, crossing, reads, writes, earlier_writes, through = zeros, zeros, zeros, zeros, zeros, zeros
    for piece in tl.range(0, PIECES):
        shares = shares_of(shares_ptr, number * PIECES + piece, 0, K, C) + t
        begun += load(shares, BEGUN * C, live, ACC)
        crossing += load(shares, CROSSING * C, live, ACC)
        for block in tl.range(0, (K + C - 1) // C):
            shares = shares_of(shares_ptr, number * PIECES + piece, block, K, C) + t
            reads += load(shares, READS * C, exists, ACC)
            writes += load(shares, WRITES * C, exists, ACC)
            earlier_writes += load(shares, WRITES * C - 1, has_earlier, ACC)
            through += load(shares, THROUGH * C, exists, ACC)

    table = tables_ptr + number * TABLE_ROWS * C
    tau = tl.exp2(load(table, G_HIGH * C + C - 1, exists, ACC))
    dg = crossing + tau * tl.sum(through, axis=1, keep_dims=True)
    dg += tl.cumsum(load(table + t, F * C, exists, ACC) * reads, axis=1, reverse=True)
    dg += tl.cumsum(load(table + t, Z_STEP * C - 1, has_earlier, ACC) * earlier_writes, axis=1)
    if inputs.A is None:
        tl.store(gradients.g + at, dg, mask=live)
    else:
        step, slope = load_steps(inputs, at, h, live, shortest, longest, H, SOFTPLUS, ACC)
        by_decay = tl.where(dg == 0, 0, rate_at(step, load(inputs.A, h, exists, ACC)) * dg)
        dstep = by_decay + begun + load(table + t, Z * C, exists, ACC) * writes
        dlogits = tl.where(slope == 0, 0, slope * dstep)
        store_if_wanted(gradients.g, at, dlogits, live)
        sums_at = tl.program_id(0).to(tl.int64) // PARTS * H + h
        store_if_wanted(gradients.A, sums_at, tl.sum(tl.where(live, step * dg, 0), axis=1, keep_dims=True), h < H)
        store_if_wanted(gradients.dt_bias, sums_at, tl.sum(dlogits, axis=1, keep_dims=True), h < H)


# %% [markdown]
# ### The gate
#
# All of the above starts from $do$, but with a gate we are given the gradient of
# $y = o \odot \operatorname{silu}(\text{gate})$. So a fourth kernel runs before the other three, and before the reverse
# chain. It finds $do = dy \odot \operatorname{silu}(\text{gate})$. The gate's own gradient needs the $o$ that we never
# stored. But the chain runs forwards for the states anyway, and can make $o$ again on its way. This kernel then
# overwrites $o$ with $do$.


# %% tags=["ops"] module="recurrences.linear.ssd.backward"
@jit(do_not_specialize=["tokens"])
def ssd_bwd_gate_kernel(
    gate_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    o_ptr: tl.tensor,
    dgate_ptr: tl.tensor,
    gate_stride: tl.tensor,
    tokens: tl.int64,
    M: tl.constexpr,
    BT: tl.constexpr,
    BM: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    tile, m = slot_and_channels(M, BM)
    token = tile * BT + tl.arange(0, BT)[:, None]
    at, inside = token * M + m, (token < tokens) & (m < M)
    gate, dy = load(gate_ptr, token * gate_stride + m, inside, ACC), load(dy_ptr, at, inside, ACC)
    sigma = tl.sigmoid(gate)
    store_if_wanted(dgate_ptr, at, dy * load(o_ptr, at, inside, ACC) * sigma * (1 + gate * (1 - sigma)), inside)
    tl.debug_barrier()  # two threads may hold the same element
    tl.store(o_ptr + at, dy * gate * sigma, mask=inside)


def through_gate(gate: Tensor, dy: Tensor, o: Tensor, dgate: Tensor | None) -> None:
    B, T, H, V = o.shape
    BM = min(next_power_of_2(H * V), 512)
    BT = 2048 // BM
    ssd_bwd_gate_kernel[(cdiv(B * T, BT) * cdiv(H * V, BM),)](
        gate, dy, o, dgate, token_stride(gate), B * T, H * V, BT, BM, accumulator(o.dtype)
    )


# %% [markdown]
# ## Launching
#
# With no gate, the two chains do not depend on each other, and one alone seldom fills the GPU. So they
# [run together](09_gla_backward.py#Launching), as GLA's do.


# %% tags=["ops"] module="recurrences.linear.ssd.backward"
def run_ssd_chains(
    forward: Chain,
    plan: Plan,
    initial: Tensor | None,
    dy: Tensor,
    dfinal: Tensor | None,
    into: Outputs,
    *,
    states: Tensor | None,
    dgate: Tensor | None,
) -> Tensor:
    """Fills `into` going back, and `states` and `dgate`, where those are not None, going forth. Returns do."""
    v, gate = forward.inputs.v, forward.inputs.gate
    do = dy if gate is None else torch.empty_like(dy, dtype=operand_dtype(v))
    ungated = forward._replace(inputs=forward.inputs._replace(gate=None, gate_stride=0))
    inputs = ungated.inputs._replace(v=do, v_stride=token_stride(do))
    backward = forward._replace(inputs=inputs, constants=forward.constants | {"REVERSE": True}, reverse=True)
    again = Outputs(o=None if gate is None else do, states=states)
    go_forth = functools.partial(run_chunks, ungated, plan.alone, initial=initial, into=again)
    go_back = functools.partial(run_chunks, backward, plan, initial=dfinal, into=into)
    if gate is not None:
        go_forth()
        through_gate(gate, dy, do, dgate)
        go_back()
    elif states is None:
        go_back()
    else:
        run_together(plan, go_back, go_forth)
    return do


# %% [markdown]
# The rest allocates what the three kernels hand to each other, launches them, and adds up their partial sums.
# `gradients` has a tensor for each input's gradient, or `None` if it is not wanted.


# %% tags=["ops"] module="recurrences.linear.ssd.backward"
def allocate_summed(chain: Chain, plan: Plan, dy: Tensor, gradients: SsdInputs) -> Summed:
    k, v, tables, C = chain.inputs.k, chain.inputs.v, chain.inputs.tables, chain.tiles.C
    (H, V), K = v.shape[2:], k.shape[3]
    pieces = count_boundaries(v, plan.N, C), H, cdiv(V, C)
    states, dstates = (v.new_empty(*pieces, C, K, dtype=operand_dtype(v)) for _ in range(2))
    wants_steps = any(each is not None for each in (gradients.g, gradients.A, gradients.dt_bias))
    shares = tables.new_empty(*pieces, 2 + 3 * cdiv(K, C), C) if wants_steps else None
    dskips = None if gradients.skip is None else tables.new_zeros(*pieces, C)  # some boundaries have no chunk
    return Summed(dy, states, dstates, states.new_empty(*k.shape[:3], C), shares, dskips)


def run_group_gradients(chain: Chain, plan: Plan, summed: Summed, gradients: SsdInputs) -> None:
    tabled, tiles, group = chain.inputs, chain.tiles, chain.constants["GROUP"]
    (H, V), K, C = tabled.v.shape[2:], tabled.k.shape[3], tiles.C
    programs, where, sizes = plan.slots(C) * (H // group), (plan.cu_seqlens, plan.N, plan.T), (H, group, K, V, C)
    tuning = {"STAGES": 3 if tabled.v.dtype == torch.bfloat16 else 2, "num_warps": tiles.warps}
    ssd_bwd_pairs_kernel[(programs,)](
        tabled, summed, *where, *sizes, tiles.BK, ACC=accumulator(tabled.v.dtype), **tuning
    )
    ssd_bwd_keys_kernel[(programs * cdiv(K, C),)](tabled, summed, gradients.q, gradients.k, *where, *sizes, **tuning)
    if gradients.skip is not None and summed.dskips is not None:
        by_feature = summed.dskips.sum(0).flatten(1)[:, :V]
        gradients.skip.copy_(by_feature if gradients.skip.ndim == 2 else by_feature.sum(1))


def run_step_gradients(
    inputs: SsdInputs, tables: Tensor, shares: Tensor, gradients: SsdInputs, plan: Plan, options: Ssd
) -> None:
    (H, V), K, C = inputs.v.shape[2:], inputs.k.shape[3], tables.shape[3]
    slots, heads = plan.slots(C), min(next_power_of_2(H), 8)
    totals = {name: total for name in ("A", "dt_bias") if (total := getattr(gradients, name)) is not None}
    sums: Any = {name: shares.new_empty(slots, H) for name in totals}
    pointers = inputs, tables, shares, gradients._replace(**sums), plan.cu_seqlens
    numbers = options.shortest, options.longest, plan.N, plan.T
    ssd_bwd_steps_kernel[(slots * cdiv(H, heads),)](
        *pointers, *numbers, options.softplus, H, heads, K, V, C, accumulator(inputs.v.dtype)
    )
    for name, total in totals.items():
        total.copy_(sums[name].sum(0))


# %% [markdown]
# [The next chapter](15_mamba2_operators.py) joins these to PyTorch, checks every gradient, and times them.
#
# ## Takeaways
#
# - If many heads share an input, give one program all of them, and sum its gradient in registers. No programs then add
#   to the same address, so every run gives the same bits.
# - Terms that multiply the same matrix can be added up before the matmul.
# - A factor's gradient is its paths' shares without that factor. Leave it out, and do not divide by it.
#
# ## Exercises
#
# **1.** Write the sum for $Z$, for one chunk of 16 tokens and one group. `v` and `do` are `[H, 16, 32]`, and `step` and
# the running sums `G` are `[H, 16]`. Store $Z$ with a row for each reader.


# %%
# The checker of exercise 1. Run it before the cell below.
@lab.exercise(hint="Carry Z through a loop over the heads. A step size scales its writer's column.")
def group_sum(kernel):
    (values, upstream), steps, total = lab.randn(2, 3, 16, 32), lab.randn(3, 16, 1).sigmoid(), lab.unwritten(16, 16)
    kernel[(1,)](values, upstream, steps, (-steps).cumsum(1), total, 3)
    lab.assert_close(total, (factors(-steps)[1] * steps.mT * (upstream @ values.mT)).sum(0), name="Z")


# %% tags=["exercise"]
@jit
def my_group_sum_kernel(v_ptr, do_ptr, step_ptr, G_ptr, Z_ptr, H):
    t = tl.arange(0, 16)
    total = tl.zeros([16, 16], tl.float32)
    # For each head, load its tiles, make E, and add its term.
    tl.store(Z_ptr + t[:, None] * 16 + t[None, :], total)


group_sum.attempt(my_group_sum_kernel)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# The kernel reads neither $q$ nor $k$. They enter once for the whole group, after the sum.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 1, in code
@jit
def group_sum_kernel(v_ptr, do_ptr, step_ptr, G_ptr, Z_ptr, H):
    t, j = tl.arange(0, 16), tl.arange(0, 32)
    total = tl.zeros([16, 16], tl.float32)
    for h in range(H):
        at = (h * 16 + t[:, None]) * 32 + j
        step, G = tl.load(step_ptr + h * 16 + t), tl.load(G_ptr + h * 16 + t)
        E = tl.where(t[:, None] >= t[None, :], tl.exp(G[:, None] - G[None, :]), 0)
        total += E * step[None, :] * matmul(tl.load(do_ptr + at), tl.load(v_ptr + at).T, tl.float32)
    tl.store(Z_ptr + t[:, None] * 16 + t[None, :], total)


group_sum.verify(group_sum_kernel)

# %% [markdown]
# ## Sources
#
# - The backward pass of
#   [mamba_ssm](https://github.com/state-spaces/mamba/blob/main/mamba_ssm/ops/triton/ssd_combined.py) also makes the
#   states again, and keeps none from its forward pass.

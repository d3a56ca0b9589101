# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Back through the delta rule
#
# **Needs:** [The delta rule, by chunks](03_delta_rule.py), and
# [Back through the chunks](../2_linear_attention/06_backward_form.py). Only the shipped code also needs
# [Carrying the delta rule's state](05_delta_chain.py).
#
# The delta rule has six inputs, an inverse, and a state that feeds into its own update. Its backward pass still needs
# only the rules that we already have, applied to one line at a time. This chapter derives it, and writes the kernel
# that mirrors the chain. The [next](07_delta_gradients.py) writes those for $dq$, $dk$ and the gates.

# %%
import functools
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from fla_book import lab
from fla_book.checks.common.inputs import FP32
from fla_book.checks.recurrences.delta.forward import delta_inputs
from fla_book.checks.recurrences.delta.wy import chunk_matrices, delta_chunk
from fla_book.checks.recurrences.linear.forward import factors
from fla_book.ops.common.l2norm import l2norm_ref
from fla_book.ops.common.memory import load, slot_and_channels, store_if_wanted
from fla_book.ops.common.numerics import matmul, operand_dtype
from fla_book.ops.common.varlen import sequence_bounds
from fla_book.ops.recurrences.delta.forward import delta_chain, open_sources, read_link
from fla_book.ops.recurrences.delta.gates import DeltaInputs
from fla_book.ops.recurrences.delta.reference import chunk_gated_delta_rule_ref
from fla_book.ops.recurrences.delta.steps import next_ill_conditioned, nth_chunk, read_token
from fla_book.ops.recurrences.delta.wy import (
    Delta,
    Prepared,
    allocate_wy,
    for_kernels,
    prepared_from,
    run_wy,
)
from fla_book.ops.recurrences.driver import Chain, Outputs, run_chunks, run_together
from fla_book.ops.recurrences.segments import Plan
from fla_book.ops.recurrences.states import allocate_states, boundary, keep_state, read_state, state_tile
from fla_book.ops.recurrences.windows import (
    Span,
    open_window,
    span_of,
    token_stride,
    write_tile,
)
from fla_book.runtime import jit

# %% [markdown]
# ## The gradients
#
# Here is a chunk again, with the system left unsolved. [Recall](03_delta_rule.py) that $X = (I + A)^{-1}$, and that
# $\rho_q$ and $\rho_k$ are the norm's factors. A subscript shows that a factor includes one: $f_q = f\, \rho_q$,
# $f_k = f\, \rho_k$, $\beta_k = \beta\, \rho_k$ and $z_k = z\, \beta_k$.
#
# $$
# \begin{aligned}
# (I + A)\, e &= v - f_k \odot (k\, S), \\
# o &= f_q \odot (q\, S) + W e, \\
# S' &= \tau\, S + k^\top (z_k \odot e) .
# \end{aligned}
# $$
#
# ### The chain
#
# We are given $do$ and $dS'$. The last two lines are linear attention with $e$ for $v$, so we can copy $de$ from there.
# Call $v - f_k \odot (k\, S)$ the system's *target*. The first line makes $e$ by multiplying that by $X$, so the target
# has the gradient $X^\top de$, which is also $dv$. The old state is used three times, so $dS$ has linear attention's
# two terms, and a third from the first line.
#
# $$
# \begin{aligned}
# de &= z_k \odot (k\, dS') + W^\top do, \\
# dv &= X^\top de, \\
# dS &= \tau\, dS' + q^\top (f_q \odot do) - k^\top (f_k \odot dv) .
# \end{aligned}
# $$
#
# This is all that must go from chunk to chunk. It mirrors the forward, and never mentions $S$ or $e$.
#
# ### The queries and keys
#
# The two $C \times C$ matrices come next. $W$ multiplies $e$, so $dW = do\, e^\top$. For $A$, subtract $A\, e$ from
# both sides of the system. A change in $A$ then acts just like a change in $v$ of $-\Delta A\, e$, so
# $dA = -dv\, e^\top$, below the diagonal. We never need the gradient of the inverse.
#
# $W$ and $A$ are $q\, k^\top$ and $k\, k^\top$ times some factors, so the same factors take the gradients back. Let $Z$
# be the gradient of $q\, k^\top$, and $Y$ that of $k\, k^\top$. $Z$ is not related to $z$.
#
# $$
# Z = \rho_q \odot E \odot dW \odot \beta_k^\top, \qquad Y = \rho_k \odot E \odot dA \odot \beta_k^\top .
# $$
#
# Now collect, treating the norm's factors as constants for the moment. The queries appear twice. The keys appear five
# times: in $S'$, in the target, in $W$, and on both sides in $A$.
#
# $$
# \begin{aligned}
# dq &= f_q \odot (do\, S^\top) + Z\, k, \\
# dk &= z_k \odot (e\, dS'^\top) - f_k \odot (dv\, S^\top) \\
# &\quad + Z^\top q + (Y + Y^\top)\, k .
# \end{aligned}
# $$
#
# With [the norm](../1_triton/07_l2_norm.py), making a vector longer changes nothing. So all that is left is to remove
# from each row of $dq$ its part along that row of $q$, and likewise for $dk$. The check below calls the results
# `across_q` and `across_k`.
#
# ### The gates
#
# A factor's [share](../2_linear_attention/06_backward_form.py#The-decay's-gradient) is the factor times its gradient.
# For each kind, it is a sum that the lines above nearly hold already.
#
# | Factor | Its share | In code |
# |---|---|---|
# | Of the pair $t, s$ | $dW_{ts}\, W_{ts} + dA_{ts}\, A_{ts}$ | `pairs` |
# | $f_q$ and $f_k$ | $f_q\, (do\, S^\top)_t \cdot q_t - f_k\, (dv\, S^\top)_t \cdot k_t$ | `reads` |
# | $z_k$ | $z_k\, (e\, dS'^\top)_s \cdot k_s$ | `writes` |
# | $\tau$ | $\tau \sum_{ij} S_{ij}\, dS'_{ij}$ | `through` |
#
# As in linear attention, a token's decay gets the shares of the paths that cross it. And $\beta_s$ is a factor of
# column $s$ of the pairs, and of $z_k$. So $d\beta_s$ is the sum of those shares, divided by $\beta_s$.

# %%
shapes = (4, 3), (6, 4), (6, 4), (6, 3), (6, 1), (6, 1)
S, q, k, v, g, beta = inputs = [(lab.randn(*shape, dtype=torch.float64) / 2).requires_grad_() for shape in shapes]
do, dS_next = torch.randn_like(v), torch.randn_like(S)
rho_q, rho_k = 1 / q.norm(dim=1, keepdim=True), 1 / k.norm(dim=1, keepdim=True)
expected = torch.autograd.grad(delta_chunk(S, rho_q * q, rho_k * k, v, g, beta), inputs, (do, dS_next))

(f, E, z, tau), (W, A), beta_k = factors(g), chunk_matrices(q, k, g, beta), beta * rho_k
f_q, f_k, z_k = f * rho_q, f * rho_k, z * beta_k
X = torch.linalg.inv(torch.eye(6, device=lab.DEVICE) + A)
e = X @ (v - f_k * (k @ S))

dv = X.T @ (z_k * (k @ dS_next) + W.T @ do)
dS = tau * dS_next + q.T @ (f_q * do) - k.T @ (f_k * dv)

dW, dA = do @ e.T, -(dv @ e.T).tril(-1)
Z, Y = rho_q * E * dW * beta_k.T, rho_k * E * dA * beta_k.T
dq = f_q * (do @ S.T) + Z @ k
dk = z_k * (e @ dS_next.T) - f_k * (dv @ S.T) + Z.T @ q + (Y + Y.T) @ k
across_q = dq - rho_q**2 * q * (q * dq).sum(1, keepdim=True)
across_k = dk - rho_k**2 * k * (k * dk).sum(1, keepdim=True)

pairs, through = dW * W + dA * A, tau * (S * dS_next).sum()
reads, writes = f_q * (do @ S.T) * q - f_k * (dv @ S.T) * k, z_k * (e @ dS_next.T) * k
dg = torch.cat([pairs[r:, :r].sum() + reads[r:].sum() + writes[:r].sum() + through for r in range(6)])
dbeta = (pairs.sum(0) + writes.sum(1))[:, None] / beta
for ours, autograds in zip((dS, across_q, across_k, dv, dg, dbeta), expected, strict=True):
    lab.assert_close(ours, autograds)

# %% [markdown]
# Of the five terms of $dk$, the easiest to lose is $Y^\top k$, from the second side of $k\, k^\top$.

# %%
with lab.rejected():
    lab.assert_close(across_k - Y.T @ k, expected[2])

# %% [markdown]
# ## The cost
#
# The forward pass saves $X$, $W$ and the factors, which are about the size of $v$. It does not save the chunks' states,
# which with heads of 128 are twice that size. So we run the forward chain again, to remake them and $e$, and the
# backward takes four large launches. Here are their passes, when no heads share their keys. $Z$ and $Y$ are triangles
# that will share one tile, so together they cost half a pass.
#
# | Launch | Reads | Writes | Passes |
# |---|---|---|---|
# | Carry $dS$ backwards | $q$, $k$, $do$, $X$, $W$ | $dv$, each $dS'$ | 7 |
# | Carry $S$ again | $k$, $v$, $X$ | $e$, each $S$ | 5.5 |
# | The pairs | $q$, $k$, $do$, $dv$, $e$ | $Z$, $Y$ | 5.5 |
# | The queries and keys | those five, $Z$, $Y$, each $S$ and $dS'$ | $dq$, $dk$ | 11.5 |
#
# With the forward's eight, that is 37.5 passes, or 3.4 times the floor of eleven. The last two launches could be one,
# with six passes fewer. But that kernel runs out of registers, and reads its tiles again when they have left the
# cache.
#
# A fifth, small launch adds up the gates' shares. In the picture, the two chains do not depend on each other, and all
# that follows them takes the chunks at once.

# %% tags=["figure"]
lab.draw_flow(
    "Two chains give dv, e and the chunks' states. Then come the pairs, the queries and keys, and the gates",
    [
        [lab.Step("carry dS backwards", 0, 5.8, 1, {2: "do"}), lab.Step("carry S again", 6.2, 12, 1, {7.5: "v"})],
        [lab.Step("the pairs", 3.6, 8.4, 0, {4.5: "dv", 7: "e"})],
        [lab.Step("the queries and keys: dq, dk", 0, 12, 0, {0.5: "dv, dS′", 5.5: "Z, Y", 10: "e, S"})],
        [lab.Step("the gates: dg, dβ", 0, 12, 0, {5.5: "the shares"})],
    ],
)

# %% [markdown]
# ## A first kernel
#
# Here are [the chain's](#The-chain) three lines as a kernel, for one head and whole chunks of 16. It is given the $X$
# and $W$ that the forward saved, with a row for each token. The queries and keys already have length one, so $f_q$ and
# $f_k$ are $f$, and $z_k$ is $z\, \beta$. It starts from the final state's gradient, and takes the last chunk first.
# `dS` holds $dS'$ until the loop's last line.


# %%
@jit
def first_reverse_kernel(saved_ptrs, do_ptr, dfinal_ptr, dv_ptr, dinitial_ptr, T, K: tl.constexpr, V: tl.constexpr):
    q_ptr, k_ptr, g_ptr, beta_ptr, X_ptr, W_ptr = saved_ptrs
    c, i, j = tl.arange(0, 16), tl.arange(0, K), tl.arange(0, V)
    dS = tl.load(dfinal_ptr + i[:, None] * V + j)
    for done in tl.range(0, T, 16):
        token = T - 16 - done + c
        t = token[:, None]
        q, k, do = tl.load(q_ptr + t * K + i), tl.load(k_ptr + t * K + i), tl.load(do_ptr + t * V + j)
        X, W = tl.load(X_ptr + t * 16 + c), tl.load(W_ptr + t * 16 + c)
        g, beta = tl.load(g_ptr + token), tl.load(beta_ptr + token)
        G, whole = tl.cumsum(g, axis=0), tl.sum(g)
        f, z_k, tau = tl.exp(G)[:, None], (tl.exp(whole - G) * beta)[:, None], tl.exp(whole)

        de = z_k * tl.dot(k, dS, input_precision="ieee") + tl.dot(W.T, do, input_precision="ieee")
        dv = tl.dot(X.T, de, input_precision="ieee")
        tl.store(dv_ptr + t * V + j, dv)
        dS = tau * dS + tl.dot(q.T, f * do, input_precision="ieee") - tl.dot(k.T, f * dv, input_precision="ieee")
    tl.store(dinitial_ptr + i[:, None] * V + j, dS)


# %% [markdown]
# PyTorch stands in for the WY kernel. Autograd goes back through the reference, one token at a time.

# %%
(q, k), (v, do) = l2norm_ref(lab.randn(2, 1, 48, 1, 16)), lab.randn(2, 1, 48, 1, 32)
g, beta, (S, dfinal) = -lab.randn(1, 48, 1).sigmoid() / 8, lab.randn(1, 48, 1).sigmoid(), lab.randn(2, 1, 1, 16, 32)
W, A = torch.vmap(chunk_matrices)(*(each.view(3, 16, -1) for each in (q, k, g, beta)))
X = torch.linalg.inv(torch.eye(16).to(A) + A).contiguous()
dv, dinitial = lab.unwritten(*v.shape), lab.unwritten(*S.shape)
first_reverse_kernel[(1,)]((q, k, g, beta, X, W), do, dfinal, dv, dinitial, 48, K=16, V=32)

results = chunk_gated_delta_rule_ref(q, k, v.requires_grad_(), g, beta, 1.0, S.requires_grad_(), True)
for ours, autograds in zip((dv, dinitial), torch.autograd.grad(results, (v, S), (do, dfinal)), strict=True):
    lab.assert_close(ours, autograds)

# %% [markdown]
# ## The backward chain
#
# The kernel that ships is that one with [the forward chain's](05_delta_chain.py) tricks: windows, the table of factors,
# transposed lines, and single steps through an [ill-conditioned chunk](04_conditioning.py).
#
# The steps come first. Each goes back through the output, the write, $e$ and the decay, in that order. To the driver
# this is one more chain, whose values are $do$. So its `o` is $dv$, and its `final` is the gradient of the initial
# state. With `float16` inputs, its `u` receives a `float32` copy of $dv$, so that the later kernels' operand cannot
# overflow.


# %% tags=["ops"] module="recurrences.delta.steps"
@jit
def delta_bwd_steps(
    dSt: tl.tensor,
    prepared: tl.tuple,
    outputs: tl.tuple,
    chunk: Span,
    h: tl.tensor,
    j: tl.tensor,
    H: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
) -> tl.tensor:
    for back in tl.range(0, chunk.length, disable_licm=True):
        t = chunk.length - 1 - back
        token = read_token(prepared, chunk, t, h, tl.arange(0, dSt.shape[1]), j, H, GROUP, K, V)
        do = token.v
        dSt += (token.rho_q * do)[:, None] * token.q
        dv = token.beta_k * tl.sum(dSt * token.k, axis=1)
        dSt = token.decay * (dSt - (token.rho_k * dv)[:, None] * token.k)
        at = ((chunk.first + t) * H + h) * V + j
        store_if_wanted(outputs.o, at, dv, j < V)
        store_if_wanted(outputs.u, at, dv, j < V)
    return dSt


# %% [markdown]
# The kernel also keeps each $dS'$, for the next chapter. It goes at the boundary *after* its chunk. A boundary holds
# $H$ states, so its number is that of the chunk's $S$ plus $H$.


# %% tags=["ops"] module="recurrences.delta.backward"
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


# %% [markdown]
# ## Launching
#
# On one long sequence with 32 heads of 128, each chain has 64 programs for an H100's 132 SMs. But the two do not depend
# on each other, so `run_together` can overlap them on two *streams*, or queues of launches,
# [as it does GLA's](../2_linear_attention/09_gla_backward.py#Launching).
#
# `dstates` holds each $dS'$ one boundary later than its $S$. Dropping its first boundary lets the later kernels use one
# number for both. `Kept` holds all that those kernels read from the two chains.


# %% tags=["ops"] module="recurrences.delta.backward"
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


# %% [markdown]
# ## Checks
#
# [A later chapter](08_gated_deltanet.py#Checks) checks every option and shape, through autograd. Here we launch the
# chains by hand, for one group of two heads, with a short last chunk. They give $dv$ and the initial state's gradient.
# `AfterChains` also keeps what the next chapter's check needs.


# %% tags=["checks"] module="recurrences.delta.backward"
class AfterChains(NamedTuple):
    inputs: DeltaInputs
    prepared: Prepared
    kept: Kept
    dinitial: Tensor
    options: Delta
    exact: dict[str, Tensor]


def after_both_chains() -> AfterChains:
    named = delta_inputs((1, 40, 2, 8, 5), group=2, use_qk_l2norm_in_kernel=True)
    inputs = for_kernels(DeltaInputs(*(named[name] for name in DeltaInputs._fields[:5])))
    initial, options = named["initial_state"], Delta(8**-0.5, normalise=True)
    do, dfinal = torch.randn_like(inputs.v), torch.randn_like(initial)
    dv, dinitial = torch.empty_like(do), torch.empty_like(dfinal)
    prepared = prepared_from(inputs, *allocate_wy(inputs.k, inputs.v))
    run_wy(inputs, prepared, None, options)
    kept = run_both_chains(delta_chain(prepared), Plan(inputs.v, None), initial, do, dfinal, Outputs(dv, dinitial))
    exact = lab.evaluate_exactly(chunk_gated_delta_rule_ref, named, [do, dfinal])
    return AfterChains(inputs, prepared, kept, dinitial, options, exact)


@lab.check()
def backward_chain_matches_reference() -> None:
    after = after_both_chains()
    lab.assert_close(after.kept.dv, after.exact["gradient of v"], dtype=FP32)
    lab.assert_close(after.dinitial, after.exact["gradient of initial_state"], dtype=FP32)


# %%
lab.run(backward_chain_matches_reference)

# %% [markdown]
# ## Takeaways
#
# - The backward of solving a system is solving its transpose: $dv = X^\top de$, and then $dA = -dv\, e^\top$.
# - Split a backward as you split the forward: a short chain, and a rest that takes all the chunks at once.
# - Two chains that do not depend on each other can share a GPU that neither fills.
#
# ## Exercises
#
# **1.** How many passes would we save by keeping $e$ and the states from the forward, and at what price?
#
# <details markdown="1">
# <summary>Solution</summary>
#
# One launch would go, with 5.5 passes, and the forward would write 3 more: a saving of 2.5 in 37.5. Each layer would
# hold three more tensors the size of $v$. On one long sequence it would save less still, since that launch runs beside
# the other chain.
#
# </details>
#
# **2.** Write the backward of $e = (I + A)^{-1}\, v$ by itself: from $X$, $e$ and $de$, make $dv$ and $dA$. `X` and
# `dA` are `[T, 16]`, with a row for each token, and the others are `[T, V]`. Only the entries of $A$ below the diagonal
# count, so the rest of `dA` must be zeros. Each chunk of 16 tokens gets a program, and the last chunk is short.


# %%
# The checker of exercise 2. Run it before the cell below.
@lab.exercise(hint="A token's v reaches the errors of the tokens after it, so its gradient comes from a column of X.")
def back_through_a_system(kernel):
    A, (v, de) = (lab.randn(3, 16, 16) / 4).requires_grad_(), lab.randn(2, 3, 16, 32)
    de[2, 8:] = 0  # there are only 40 tokens
    X = torch.linalg.inv(torch.eye(16).to(A) + A.tril(-1))
    e = X @ v.requires_grad_()
    dv, dA = lab.unwritten(40, 32), lab.unwritten(40, 16)
    kernel[(3,)](*(each.detach().flatten(0, 1)[:40].clone() for each in (X, e, de)), dv, dA, 40, V=32)
    for name, ours, exact in zip(("dv", "dA"), (dv, dA), torch.autograd.grad(e, (v, A), de), strict=True):
        lab.assert_close(ours, exact.flatten(0, 1)[:40], name=name)


# %% tags=["exercise"]
@jit
def my_system_kernel(X_ptr, e_ptr, de_ptr, dv_ptr, dA_ptr, T, V: tl.constexpr):
    t, s = tl.arange(0, 16)[:, None], tl.arange(0, 16)[None, :]
    token = 16 * tl.program_id(0) + t
    pairs, values, live = token * 16 + s, token * V + tl.arange(0, V), token < T
    X, de = tl.load(X_ptr + pairs, mask=live, other=0), tl.load(de_ptr + values, mask=live, other=0)
    # Load e. Make dv, and from it dA.
    dv, dA = de, X
    tl.store(dv_ptr + values, dv, mask=live)
    tl.store(dA_ptr + pairs, dA, mask=live)


back_through_a_system.attempt(my_system_kernel)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# $dv = X^\top de$, and $dA = -dv\, e^\top$. That is two matmuls. Going through
# [the inverse's own gradient](02_ut_transform.py#The-backward,-and-the-operator) would take four.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 2, in code
@jit
def system_backward_kernel(X_ptr, e_ptr, de_ptr, dv_ptr, dA_ptr, T, V: tl.constexpr):
    t, s = tl.arange(0, 16)[:, None], tl.arange(0, 16)[None, :]
    token = 16 * tl.program_id(0) + t
    pairs, values, live = token * 16 + s, token * V + tl.arange(0, V), token < T
    X, de = tl.load(X_ptr + pairs, mask=live, other=0), tl.load(de_ptr + values, mask=live, other=0)
    e = tl.load(e_ptr + values, mask=live, other=0)
    dv = tl.dot(X.T, de, input_precision="ieee")
    dA = tl.where(s < t, -tl.dot(dv, e.T, input_precision="ieee"), 0)
    tl.store(dv_ptr + values, dv, mask=live)
    tl.store(dA_ptr + pairs, dA, mask=live)


back_through_a_system.verify(system_backward_kernel)

# %% [markdown]
# ## Sources
#
# - The rule is from [Gated Delta Networks](https://arxiv.org/abs/2412.06464), by Songlin Yang, Jan Kautz and Ali
#   Hatamizadeh.
# - The backward of Qwen's [FlashQLA](https://github.com/QwenLM/FlashQLA), by Chengruidong Zhang and others, is likewise
#   given the forward's triangular matrices, and none of its chunks' states.

# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Back through the DPLR rule
#
# **Needs:** [GLA's backward pass](../2_linear_attention/09_gla_backward.py);
# [The DPLR rule, by chunks](05_dplr_rule.py).
#
# The DPLR rule has seven gradients: those of $q$, $k$, $v$, $a$, $b$, $w$ and the initial state. In stacks they come to
# four short formulas and one for the decay. Two of the four turn out to be the forward kernel again.

# %%
import functools
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from fla_book import lab
from fla_book.checks.common.inputs import BF16, FP16, FP32
from fla_book.checks.recurrences.dplr.forward import DPLR_DECAYS, by_steps, dplr_inputs, dplr_workload
from fla_book.checks.recurrences.dplr.forward import rwkv7_speed_inputs
from fla_book.checks.recurrences.linear.backward import assert_gradients_match
from fla_book.checks.recurrences.linear.forward import with_decays
from fla_book.ops.common.memory import load_operand, slot_and_channels
from fla_book.ops.common.numerics import matmul, operand_dtype, quick_exp
from fla_book.ops.common.varlen import clear_tail, count_sequences, find_chunk
from fla_book.ops.recurrences.chunks import chunk_rows, load_rows
from fla_book.ops.recurrences.decay import clamp_decay
from fla_book.ops.recurrences.dplr.forward import Dplr, DplrInputs, dplr_chain, dplr_tiles, is_bounded, limit_and_hint
from fla_book.ops.recurrences.dplr.forward import root_if_bounded
from fla_book.ops.recurrences.dplr.parts import in_parts, masked, merged, multiply, transposed
from fla_book.ops.recurrences.dplr.reference import chunk_rwkv7_ref
from fla_book.ops.recurrences.dplr.stacks import load_stack, scale_queries, stack_index, stack_rows, store_stack
from fla_book.ops.recurrences.dplr.weights import as_summands, at_level, causal_pairs, dplr_chunk, mask_layout, only
from fla_book.ops.recurrences.dplr.weights import span_sums, stack_crosses, stack_factors, total_decay
from fla_book.ops.recurrences.dplr.weights import weights_by_definition
from fla_book.ops.recurrences.driver import Outputs, plan_chunks, run_chunks
from fla_book.ops.recurrences.halves import as_matrix, beside, is_reader, serves
from fla_book.ops.recurrences.segments import PROGRAMS, SHORTEST, Plan
from fla_book.ops.recurrences.states import allocate_outputs, allocate_states, boundary, count_boundaries, state_tile
from fla_book.ops.recurrences.states import upstream_of
from fla_book.ops.recurrences.tiles import Tiles, tile_side
from fla_book.runtime import Call, allocate_gradients, cdiv, check_bounds, is_traced, jit, operator, unless_empty

# %% [markdown]
# ## The gradients
#
# Here is a chunk again, with the scale as part of $q$. We are given $do$, and $dS'$ from the next chunk.
#
# $$
# \begin{aligned}
# \hat o &= (f \odot \hat q)\, S + W \hat v, \\
# S' &= \tau \odot S + (z \odot \hat k)^\top \hat v .
# \end{aligned}
# $$
#
# ### The chain
#
# Suppose that we knew all of $d\hat o$. Then $\hat v$ and $S$ each appear once in each line, and as for
# [linear attention](../2_linear_attention/06_backward_form.py),
#
# $$
# \begin{aligned}
# d\hat v &= (z \odot \hat k)\, dS' + W^\top d\hat o, \\
# dS &= \tau \odot dS' + (f \odot \hat q)^\top d\hat o .
# \end{aligned}
# $$
#
# We know only the bottom half of $d\hat o$. Its top half is the gradient of $u$ as an *output*, and the only use of
# that output is to be the top half of $\hat v$. So the two top halves are the same thing, $du$:
#
# $$
# d\hat o = \begin{bmatrix} du \\ do \end{bmatrix}, \qquad d\hat v = \begin{bmatrix} du \\ dv \end{bmatrix} .
# $$
#
# Now compare with the forward. *It is the same recurrence.* The writers read and the readers write, time runs
# backwards, and $W$ is transposed. The top half of the first line says that $du$ is some known terms plus
# $W_{ab}^\top\, du$. So there is a triangular system again. Its matrix is $I - W_{ab}^\top$, whose inverse is $X^\top$.
#
# | | Readers | Writers | Given | Inverse | Gives |
# |---|---|---|---|---|---|
# | Forward | $f \odot \hat q$ | $z \odot \hat k$ | $v$, $S$ | $X$ | $o$, $S'$ |
# | Reverse | $z \odot \hat k$ | $f \odot \hat q$ | $do$, $dS'$ | $X^\top$ | $dv$, $dS$ |
#
# That is what `REVERSE` does in `dplr_chunk_kernel`, whose `v`, `u` and `o` are then $do$, $du$ and $dv$. It takes
# steps wherever the forward did. The $dS$ of the first chunk is the gradient of the initial state. The same code can
# cut the reverse into [segments](../2_linear_attention/05_segments.py), if their maps are joined from last to first.
#
# ### The readers and the writers
#
# Once the chain has given $du$ and every $dS'$, the chunks no longer depend on each other. $W$ multiplies $\hat v$, so
# its gradient, where the mask lets anything through, is
#
# $$
# dW = M \odot d\hat o\, \hat v^\top .
# $$
#
# The inverse needs no gradient of its own, since $du$ has already been through the system.
#
# With one split, the stacks $\mathit{fq}$ and $\mathit{zk}$ each appear twice: in
# $W = M \odot \mathit{fq}\; \mathit{zk}^\top$, and in a matmul with a state. So
#
# $$
# \begin{aligned}
# d\mathit{fq} &= d\hat o\, (\sqrt\tau \odot S)^\top + dW\, \mathit{zk}, \\
# d\mathit{zk} &= \hat v\, (\sqrt\tau \odot dS')^\top + dW^\top \mathit{fq} .
# \end{aligned}
# $$
#
# Multiply each by the factor that made its stack, and we have $d\hat q$ and $d\hat k$. Their halves are $da$ and $dq$,
# and $db$ and $dk$.
#
# ### The decay
#
# Each path has a [share](../2_linear_attention/06_backward_form.py#The-decay's-gradient), which it hands to every step
# that it crosses. Now a path belongs to one feature, and so does its share. For bounded chunks we can afford
# [the shortcut that failed there](../2_linear_attention/06_backward_form.py#A-shortcut-that-fails). It counts the paths
# as a doorman counts the guests inside: those who have come in, less those who have left.
#
# A share is a product that has one entry of its reader as a factor, and the rest of that product is what the path adds
# to the entry's gradient. So the shares of all the paths that *end* at a reader add up to $\hat q \odot d\hat q$, which
# we call `reads`. Likewise, those that *begin* at a writer add up to $\hat k \odot d\hat k$, or `writes`. And those
# that begin at row $i$ of the old state add up to $\sum_j S_{ij}\, dS_{ij}$, or `entering`. Unlike their namesakes in
# that chapter, `reads` and `writes` include the paths between tokens. In the picture, each vector stands for its
# `reads` or `writes`.

# %% tags=["figure"]
lab.draw_boxes(
    "The gradient of step 2 is what entered, plus the writes before it, less the reads before it",
    {
        "The shares that are under way at step 2" if t == 0 else " " * t: [
            lab.Boxes(["+ entering"], 3, 1.6) if t == 0 else lab.Boxes([""], width=1.6),
            lab.Boxes([f"− a{sub}"], 0),
            lab.Boxes([f"step {t}"], 2 if t == 2 else None, 1.3),
            lab.Boxes([f"+ b{sub}", f"+ k{sub}"], 1) if t < 2 else lab.Boxes(["", ""]),
            lab.Boxes([f"− q{sub}"], 0) if t < 2 else lab.Boxes([""]),
        ]
        for t, sub in enumerate("₀₁₂")
    },
)

# %% [markdown]
# The paths that cross step $r$ have begun before it, and have not yet ended. Before it come all the reads and writes of
# the earlier tokens, and token $r$'s own read with $a$:
#
# $$
# \begin{aligned}
# dw_r = {} & \text{entering} - a_r \odot da_r \\
# & + \sum_{\text{tokens} < r} (\text{writes} - \text{reads}) .
# \end{aligned}
# $$
#
# ## A first kernel
#
# For bounded decays, that is the whole backward, and it fits in one kernel. One program goes back through one head's
# chunks, in `float32`. It is handed what the forward found: each chunk's $S$, its padded $X$, and $u$ as part of
# $\hat v$. The tokens come ready stacked, as `[chunks, 2C, K]` or `[chunks, 2C, V]`, with $do$ padded by zeros on top.
# So `du + do` is $d\hat o$. `known` holds only the known terms of $d\hat v$, and lacks $W^\top du$. As in the forward,
# `root` is $\sqrt\tau$, and `f` and `z` are divided by it. `reads` takes `fq * dfq`, which is $\hat q \odot d\hat q$.


# %%
@jit
def first_backward_kernel(inputs, gradients, chunks, K: tl.constexpr, V: tl.constexpr, C: tl.constexpr):
    q_hat_ptr, k_hat_ptr, w_ptr, v_hat_ptr, states_ptr, X_ptr, do_ptr, dfinal_ptr = inputs
    dq_hat_ptr, dk_hat_ptr, dv_ptr, dw_ptr, dinitial_ptr = gradients
    row, r, i, j = tl.arange(0, 2 * C)[:, None], tl.arange(0, C), tl.arange(0, K), tl.arange(0, V)
    t, top, state = row % C, row < C, i[:, None] * V + j
    F, Z, M = tl.where(r <= t - top, 0.5, -0.5), tl.where(r > t, 0.5, -0.5), t.T <= t - top
    dS = tl.load(dfinal_ptr + state)
    for c in range(chunks - 1, -1, -1):
        at = 2 * C * c + row
        q_hat, k_hat = tl.load(q_hat_ptr + at * K + i), tl.load(k_hat_ptr + at * K + i)
        v_hat, do = tl.load(v_hat_ptr + at * V + j), tl.load(do_ptr + at * V + j)
        w, X = tl.load(w_ptr + (c * C + r[:, None]) * K + i), tl.load(X_ptr + at * 2 * C + row.T)
        S, root = tl.load(states_ptr + c * K * V + state), tl.exp(tl.sum(w, axis=0) / 2)[:, None]
        f, z = tl.exp(tl.dot(F, w, input_precision="ieee")), tl.exp(tl.dot(Z, w, input_precision="ieee"))
        fq, zk = f * q_hat, z * k_hat
        W = tl.where(M, tl.dot(fq, zk.T, input_precision="ieee"), 0)

        known = tl.dot(zk, root * dS, input_precision="ieee") + tl.dot(W.T, do, input_precision="ieee")
        du = tl.dot(X.T, known, input_precision="ieee")
        tl.store(dv_ptr + (c * C + t) * V + j, known + tl.dot(W.T, du, input_precision="ieee"), mask=~top)
        dS_next, dS = dS, root * root * dS + root * tl.dot(fq.T, du + do, input_precision="ieee")

        dW = tl.where(M, tl.dot(du + do, v_hat.T, input_precision="ieee"), 0)
        dfq = tl.dot(du + do, (root * S).T, input_precision="ieee") + tl.dot(dW, zk, input_precision="ieee")
        dzk = tl.dot(v_hat, (root * dS_next).T, input_precision="ieee") + tl.dot(dW.T, fq, input_precision="ieee")
        tl.store(dq_hat_ptr + at * K + i, f * dfq)
        tl.store(dk_hat_ptr + at * K + i, z * dzk)

        entering, reads, writes = tl.sum(S * dS, axis=1), fq * dfq, zk * dzk
        earlier = tl.dot((t.T < t).to(tl.float32), writes - reads, input_precision="ieee")
        tl.store(dw_ptr + (c * C + t) * K + i, entering - reads + earlier, mask=top)
    tl.store(dinitial_ptr + state, dS)


# %% [markdown]
# The last sum has a stack's height. We store its top half, since that is where `reads` has $a \odot da$. To test the
# kernel, and so every formula above, we run three chunks forward with `dplr_chunk`, and ask autograd.

# %%
(q_hat, k_hat), (v, do), (S, dfinal) = lab.randn(2, 3, 32, 16) / 5, lab.randn(2, 3, 16, 32), lab.randn(2, 16, 32)
inputs = [each.clone().requires_grad_() for each in (q_hat, k_hat, v, -lab.randn(3, 16, 16).abs() / 5, S)]
S, found = inputs[4], []
for chunk in zip(*inputs[:4], strict=True):
    o_hat, S_next = dplr_chunk(S, *chunk, weights_by_definition)
    X = (torch.eye(16).to(S) - weights_by_definition(*chunk[:2], chunk[3])[:16, :16]).inverse()
    found.append((o_hat[16:], torch.cat([o_hat[:16], chunk[2]]), S, torch.block_diag(X, 0 * X)))
    S = S_next
(o, *saved), gradients = map(torch.stack, zip(*found, strict=True)), tuple(lab.unwritten(*x.shape) for x in inputs)
given = *inputs[:2], inputs[3], *saved, torch.cat([0 * do, do], dim=1), dfinal
first_backward_kernel[(1,)](given, gradients, chunks=3, K=16, V=32, C=16)
for ours, exact in zip(gradients, torch.autograd.grad((o, S), inputs, (do, dfinal)), strict=True):
    lab.assert_close(ours, exact)

# %% [markdown]
# ## What to save, and the cost
#
# The backward needs $W$, $X$, $u$ and each chunk's $S$. We can keep each, or make it again. Take $K = V = 64$.
#
# | | Size, in passes | To make it again | So it is |
# |---|---|---|---|
# | $W$, $f$, $z$ | 2 each | One matmul each, from tiles that are loaded anyway | Made again |
# | $X$ | ½ | Eight matmuls in a row | Kept |
# | $u$ and the states | 1 and 2 | The whole forward pass | Kept |
#
# [The delta rule](../3_delta_rules/06_delta_rule_backward.py#The-cost) made its states again. Here that would be a
# whole second forward pass. So we have three launches: the forward, the chain in reverse, and the other gradients.
#
# | Launch | Reads | Writes | Passes |
# |---|---|---|---|
# | Forward | The six inputs | $o$, $u$, $X$, $S$ | 6 + 4½ |
# | Reverse | Five inputs, $do$, $X$ | $dv$, $du$, $dS$ | 6½ + 4 |
# | Gradients | The six inputs, $do$, $u$, $du$, $S$, $dS$ | Five gradients | 13 + 5 |

# %%
pass_ms = 8 * 4096 * 64 * 64 * 2 / lab.recorded("squared_relu_speed").machine.bytes_per_second * 1e3
passes = {"forward": 10.5, "reverse": 10.5, "gradients": 18}
for name, count in (passes | {"in all": sum(passes.values()), "the floor": 20}).items():
    print(f"{name}: {count} passes, {count * pass_ms:.2f} ms")

# %% [markdown]
# The floor counts only inputs, outputs and their gradients. This design moves about twice as much.
#
# It remains to make room for what we keep. A segment's boundaries are numbered like a sequence's, so each cut needs two
# more. How many cuts there are depends on the length, and `torch.compile` must know the shapes without branching on
# that. So we allow for the most that [the driver](../2_linear_attention/05_segments.py#Choosing) can ask for: each
# segment takes at least $H$ of the `PROGRAMS` that it aims at, and has at least `SHORTEST` tokens. `sym_min` is a `min`
# that does not branch.


# %% tags=["ops"] module="recurrences.segments"
def most_cuts(v: Tensor, segment: int | None) -> Any:
    """How many more segments than sequences a plan can have."""
    B, T, H, _ = v.shape
    return B * T // segment if segment else torch.sym_min(PROGRAMS // max(H, 1), B * T // SHORTEST)


# %% tags=["ops"] module="recurrences.dplr.backward"
def allocate_saved(k: Tensor, v: Tensor, cu_seqlens: Tensor | None, options: Dplr) -> tuple[Tensor, Tensor, Tensor]:
    """X, u and the transposed states, which are empty unless a backward pass will follow."""
    if not options.saving:
        return v.new_empty(0), v.new_empty(0), v.new_empty(0)
    C, most_segments = dplr_tiles(k, v).C, count_sequences(v, cu_seqlens) + most_cuts(v, options.segment)
    X = v.new_empty(*v.shape[:3], C)
    u = v.new_empty(v.shape, dtype=operand_dtype(v))
    return X, u, allocate_states(k, v, most_segments, C)


# %% [markdown]
# ## The kernel
#
# We ship the first kernel cut in two. Its chain is the forward kernel in `REVERSE`, which also stores $du$ and every
# $dS$. The rest is a new kernel that takes all the chunks at once, and goes by halves where it must.
#
# ### Bounded chunks
#
# These are the first kernel's last lines. `Operands` holds a chunk's tiles, with the scale in $dW$. The states were
# stored transposed, which is how the matmuls want them. Each gradient is stored at once, which frees its registers.
# `span_sums` makes the sum over earlier tokens, and takes `dW` only for its layout.
#
# In 16 bits, `reads` and `writes` are made from the *rounded* stacks, and are summed in two parts. So, as
# [in KDA](../3_delta_rules/12_kda_backward.py#Back-through-the-shortcut), a pair's share cancels between its writer and
# its reader. In `float16` that also takes the product of the two low parts, which `multiply` leaves out. Without it,
# one large token would swamp the $dw$ of all later ones.


# %% tags=["ops"] module="recurrences.dplr.backward"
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


# %% [markdown]
# ### Strong chunks
#
# The count for $dw$ subtracts. Under strong decays its terms dwarf the result, and rounding swamps it. So the other
# chunks do [as GLA does](../2_linear_attention/09_gla_backward.py#Through-a-factor). Each factor hands its shares to
# the steps that it crosses, through the transpose of its mask: first $\tau$, $f$ and $z$, and then each level. One
# matmul with the mirrored $dW$ serves a level's readers and writers together. `own` has the pairs within one token,
# which cross no step. Each mask is made as late as it can be, since the registers are full.


# %% tags=["ops"] module="recurrences.dplr.backward"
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


# %% [markdown]
# ### One program for each chunk
#
# These formulas never mix one key feature with another, so a program takes one chunk and up to 64 of its features. It
# decides for itself whether those are bounded. That need not agree with what the forward kernel decided, since both
# ways save the same $u$ and states. `Chained` holds what it reads from the two chains.


# %% tags=["ops"] module="recurrences.dplr.backward"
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


# %% [markdown]
# A program takes all of the values' features, and 64 of the keys', or 32 with the shorter chunks. If it took 32
# in a chunk that uses `wgmma`, Triton 3.6 would assemble the kernel wrongly. An unwanted gradient's pointer is `None`.


# %% tags=["ops"] module="recurrences.dplr.backward"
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


# %% [markdown]
# ### Joining PyTorch
#
# The forward returns what it saves as [by-products](../3_delta_rules/08_gated_deltanet.py#Joining-PyTorch), which have
# no gradient. Any states that were not needed are cleared, so that the same call returns the same bits. Only what
# belongs to a [tail](../1_triton/02_packed_sequences.py#The-format) is left unwritten. Nothing reads that.
#
# The caller sets `options.saving` if any input wants a gradient. In inference it is false, and nothing is saved. But
# `torch.compile` may trace a call that wants no gradient and differentiate it later. Then the backward must first run
# the forward again.
#
# The backward's plan is the forward's again, since the same shapes choose it. If only $dv$ or the initial state's
# gradient is wanted, the chain is all that runs.


# %% tags=["ops"] module="recurrences.dplr.backward"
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


# %% [markdown]
# ## Checks
#
# `with_options` calls the operator with any options that we like. First come all seven gradients in the ordinary cases,
# whole and in segments, and then with every kind of decay. When all the features fade fast, a row of a result is
# little more than one dot product times a vector. That can cancel by chance, so in `bfloat16` we judge each result as a
# whole.


# %% tags=["checks"] module="recurrences.dplr.backward"
def with_options(r: Tensor, w: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, **others: Any) -> Any:
    """`chunk_rwkv7`, which also takes the fields of `Dplr`."""
    keep_final = others.get("output_final_state", False)
    options = Dplr(1.0, *limit_and_hint(others.get("lower_bound")), keep_final, saving=True)
    options = options._replace(**{name: others[name] for name in Dplr._fields if name in others})
    o, final, *_ = dplr(r, k, v, a, b, w, others.get("initial_state"), others.get("cu_seqlens"), options)
    return o, final if keep_final else None


@lab.check(
    lab.case(shape=(2, 20, 1, 20, 7), scale=0.3),
    lab.case(shape=(1, 70, 1, 64, 64), dtype=BF16, lower_bound=-0.61),
    lab.case(shape=(2, 35, 1, 8, 3), segment=16),
    lab.case(shape=(1, 40, 1, 64, 64), dtype=BF16, lower_bound=-0.61, segment=32),
    lab.case(shape=(1, 20, 2, 6, 4), lengths=[17, 0, 3]),
    lab.case(shape=(1, 38, 1, 6, 4), lengths=[0, 3, 33, 0, 2], segment=16),
)
def dplr_matches_reference(segment: int = 0, **options: Any) -> None:
    assert_gradients_match(functools.partial(with_options, segment=segment), chunk_rwkv7_ref, dplr_inputs(**options))


@lab.check(*(lab.case(kind=kind) for kind in range(len(DPLR_DECAYS))))
def dplr_takes_any_decay(kind: int) -> None:
    inputs = with_decays(dplr_inputs((1, 32, 1, 8, 5)), DPLR_DECAYS[kind], "w")
    assert_gradients_match(with_options, chunk_rwkv7_ref, inputs)


def assert_wholes_match(function: Any, inputs: dict[str, Any], tolerance: float) -> None:
    upstream = [torch.randn_like(inputs[name]) for name in ("v", "initial_state")]
    results = lab.evaluate(function, inputs, upstream)
    for name, exact in lab.evaluate_exactly(chunk_rwkv7_ref, inputs, upstream).items():
        lab.assert_close(results[name].double().flatten(), exact.flatten(), tolerance=tolerance, name=name)


@lab.check(
    *((lab.case if kind in (3, 5) else lab.full_size)(kind=kind) for kind in range(len(DPLR_DECAYS))),
    lab.case(kind=3, dtype=FP16),
)
def tuned_tiles_take_any_decay(kind: int, dtype: torch.dtype = BF16) -> None:
    inputs = with_decays(dplr_inputs((1, 64, 1, 64, 64), dtype), DPLR_DECAYS[kind], "w")
    assert_wholes_match(with_options, inputs, 2 * lab.TOLERANCES[dtype])


@lab.check(lab.case(K=16), lab.case(K=64))
def a_large_token_spares_the_others(K: int) -> None:
    inputs = with_decays(dplr_inputs((1, 32, 1, K, K), FP16), (-0.5,), "w")
    upstream = [torch.randn_like(inputs[name]) for name in ("v", "initial_state")]
    for each in (inputs["r"], inputs["k"], inputs["v"], upstream[0]):
        each[:, 0] *= 30
    ours = lab.evaluate(with_options, inputs, upstream)["gradient of w"]
    exact = lab.evaluate_exactly(chunk_rwkv7_ref, inputs, upstream)["gradient of w"]
    tolerance = 2 * lab.TOLERANCES[FP16] + 30**3 * 2**-23  # that token's terms cancel only to float32's last place
    lab.assert_close(ours.double().flatten(), exact.flatten(), tolerance=tolerance, name="dw")


@lab.check(lab.case(strength=1), lab.case(strength=20))
def dplr_passes_gradcheck(strength: float) -> None:
    inputs = dplr_inputs((1, 18, 1, 3, 2), torch.float64)
    lab.assert_gradcheck(with_options, **inputs | {"w": strength * inputs["w"]})


# %%
lab.run(dplr_matches_reference, dplr_takes_any_decay, tuned_tiles_take_any_decay, dplr_passes_gradcheck)
lab.run(a_large_token_spares_the_others)

# %% [markdown]
# To see that the limit is needed, loosen it. In chunks of 16, a decay of −7 does not yet overflow, and the outputs are
# still right. But $dw$ is not.

# %%
inputs = with_decays(dplr_inputs((1, 32, 1, 8, 5)), (-7,), "w")
upstream = [torch.randn_like(inputs[name]) for name in ("v", "initial_state")]
ours = lab.evaluate(functools.partial(with_options, limit=-8.0), inputs, upstream)
exact = lab.evaluate_exactly(chunk_rwkv7_ref, inputs, upstream)
lab.assert_close(ours["output 0"], exact["output 0"], dtype=FP32)
with lab.rejected():
    lab.assert_close(ours["gradient of w"], exact["gradient of w"], dtype=FP32, name="dw")

# %% [markdown]
# ## Performance
#
# The ladder has only the rungs that `Dplr`'s options can reach. Again the last step, to `fla_book`, is the hint.


# %% tags=["checks"] module="recurrences.dplr.backward"
@lab.benchmark("The DPLR rule, forward and backward, 8 × T × 64 × 64", sizes=[256, 1024, 4096])
def dplr_backward_speed(T: int = 4096) -> lab.Workload:
    ladder: Any = {
        "token by token": by_steps,
        "by halves": functools.partial(with_options, limit=1.0, hinted=False),
        "+ one split": functools.partial(with_options, hinted=False),
    }
    return dplr_workload(with_options, rwkv7_speed_inputs(8, T), backward=True, alternatives=ladder)


# %%
lab.show(dplr_backward_speed)

# %% [markdown]
# With the hint, the three launches take about 1.4 times what their 39 passes would at the speed of a copy. Going by
# halves everywhere takes a little over twice as long, which is still far less than the recurrence. At 256 tokens our
# time is the host's.
#
# ## Takeaways
#
# - The gradient of a linear recurrence is a linear recurrence. Here it is the same one, with the readers and the
#   writers exchanged.
# - A decay's gradient is a running count of the paths that are under way. That is cheap, but it subtracts.
# - Keep what is small and slow to make, and make again what is large and quick.
#
# ## Exercises
#
# **1.** The count for $dw$ can run from the other end, and on across the chunks. Start from `leaving`, which is
# $\sum_j S_{ij}\, dS_{ij}$ for the final state, and is `[K]`. You are given $a \odot da$, $q \odot dq$, and the sum of
# both writers' `writes`, each as `[T, K]`. Write $dw$ for one head, in tiles of $C$ tokens, of which the last is short.
# The grid is `(K // BK,)`. Why does our kernel start the count afresh in each chunk?


# %%
# The checker of exercise 1. Run it before the cell below.
@lab.exercise(hint="A path crosses step r if it ends after it, and does not begin after it. Where does a_r read?")
def count_from_the_end(kernel):
    inputs, upstream = dplr_inputs((1, 21, 1, 8, 5)), [lab.randn(1, 21, 1, 5), lab.randn(1, 1, 8, 5)]
    found, dw = lab.evaluate(chunk_rwkv7_ref, inputs, upstream), lab.unwritten(21, 8)
    a, q, b, k = ((inputs[name] * found[f"gradient of {name}"]).reshape(21, 8) for name in "arbk")
    kernel[(2,)](a, q, b + k, (found["output 1"] * upstream[1]).sum(3), dw, 21, K=8, C=8, BK=4)
    lab.assert_close(dw, found["gradient of w"][0, :, 0], tolerance=1e-4, name="dw")


# %% tags=["exercise"]
@jit
def my_count(a_ptr, q_ptr, writes_ptr, leaving_ptr, dw_ptr, T, K: tl.constexpr, C: tl.constexpr, BK: tl.constexpr):
    # Load this program's features of `leaving`. Take the tiles from last to first, and carry the count between them.
    # Within a tile, use `tl.cumsum(..., reverse=True)`.
    pass


count_from_the_end.attempt(my_count)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# $dw_r$ is `leaving`, plus `reads` less `writes` for the tokens from $r$ on, but without $a_r$, which reads before the
# step. In so long a count every token's rounding error stays, and their sum grows with the square root of the length,
# while $dw$ does not grow. And the chunks depend on each other again.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 1, in code
@jit
def count_back(a_ptr, q_ptr, writes_ptr, leaving_ptr, dw_ptr, T, K: tl.constexpr, C: tl.constexpr, BK: tl.constexpr):
    i = tl.program_id(0) * BK + tl.arange(0, BK)
    later = tl.load(leaving_ptr + i)
    for c in range(tl.cdiv(T, C) - 1, -1, -1):
        t = c * C + tl.arange(0, C)[:, None]
        a, q = tl.load(a_ptr + t * K + i, mask=t < T, other=0), tl.load(q_ptr + t * K + i, mask=t < T, other=0)
        change = a + q - tl.load(writes_ptr + t * K + i, mask=t < T, other=0)
        tl.store(dw_ptr + t * K + i, later + tl.cumsum(change, axis=0, reverse=True) - a, mask=t < T)
        later += tl.sum(change, axis=0)


count_from_the_end.verify(count_back)

# %% [markdown]
# ## Sources
#
# - [fla](https://github.com/fla-org/flash-linear-attention/tree/main/fla/ops/generalized_delta_rule) also gets the
#   decay's gradient from running sums of $q \odot dq$ and its like.
# - Like our first kernel, Johan Sokrates Wind's
#   [`wind_rwkv`](https://github.com/johanwind/wind_rwkv/blob/main/wind_rwkv/rwkv7/triton_bighead.py) makes all the
#   gradients on one way back, from a saved state for each chunk.

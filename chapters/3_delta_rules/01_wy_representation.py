# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # The delta rule and its WY representation
#
# **Needs:** [Linear attention, by chunks](../2_linear_attention/02_chunked_form.py). Only the shipped code, from
# "Reference" on, also needs [The chunked kernel that ships](../2_linear_attention/04_linear_attention.py) and
# [The backward pass that ships](../2_linear_attention/07_linear_attention_backward.py).
#
# Linear attention only ever adds to its state. The *delta rule* corrects it instead, and remembers far better. It is
# the rule of DeltaNet, and with a decay that of Gated DeltaNet and Qwen3-Next. But what it writes depends on what the
# state already holds, and that seems to rule out chunks. This chapter shows that it does not. The tokens of a chunk are
# tied together by one small system of linear equations, which leads to what papers call the *WY representation*. With
# that, the whole rule fits in one short kernel. The rest of this part makes it fast, and gives it a backward pass.

# %%
import functools
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from fla_book import lab
from fla_book.checks.common.inputs import BF16, FP16, FP32
from fla_book.checks.recurrences.linear.backward import assert_gradients_match
from fla_book.checks.recurrences.linear.forward import LENGTHS, VARIANTS, factors
from fla_book.ops.common.arguments import require_heads
from fla_book.ops.common.l2norm import l2norm_ref
from fla_book.ops.common.numerics import matmul
from fla_book.ops.common.varlen import clear_tail, count_sequences, count_slots, join_pieces, split_chunks
from fla_book.ops.recurrences.chunks import (
    Rows,
    load_rows,
    load_scalars,
    own_chunk,
    pairwise_dots,
    store_rows,
    store_scalars,
)
from fla_book.ops.recurrences.tiles import tile_side
from fla_book.ops.sequences.local_cumsum import chunk_local_cumsum_ref
from fla_book.runtime import (
    FLOATS,
    Call,
    accumulator,
    accumulator_dtype,
    allocate_gradients,
    check_bounds,
    contiguous,
    jit,
    operator,
    require_choice,
    require_integer,
    require_sequences,
    require_shape,
    unless_empty,
)

# %% [markdown]
# ## Writing the difference
#
# Writing twice under one key leaves the sum of the two values, where we usually want the newer. So to file $v$ under a
# key $k$ [of length one](../1_triton/07_l2_norm.py), first ask the state what it has there, which is $S^\top k$. Then
# write only the difference, or *delta*. That replaces the value, and spares those under keys at right angles to $k$.

# %%
k1, k2, v1, v2, v3 = torch.tensor([[0.6, 0.8], [-0.8, 0.6], [1, 2], [3, 4], [5, 6]])
S = k1.outer(v1) + k2.outer(v2)
lab.assert_close(S.T @ k1, v1)
lab.assert_close((S + k1.outer(v3)).T @ k1, v1 + v3)

S = S + k1.outer(v3 - S.T @ k1)
lab.assert_close(S.T @ k1, v3)
lab.assert_close(S.T @ k2, v2)

# %% [markdown]
# The delta rule scales that difference by a *rate* $\beta$, and the *gated* delta rule lets the state fade first:
#
# $$
# \begin{aligned}
# u_t &= \beta_t\, (v_t - e^{g_t}\, S_{t-1}^\top k_t), \\
# S_t &= e^{g_t}\, S_{t-1} + k_t\, u_t^\top, \\
# o_t &= S_t^\top q_t .
# \end{aligned}
# $$
#
# With $\beta = 1$ the key then reads back exactly $v$, and with $\beta = 0$ nothing is written. We call $u$ the
# *correction* that a token writes. DeltaNet's plain rule is the case $g = 0$. Here is the rule in PyTorch.


# %%
def delta_by_tokens(q, k, v, g, beta, S):
    """The outputs, the last state and the corrections of one head."""
    o, u = torch.empty_like(v), torch.empty_like(v)
    for t in range(len(v)):
        S = g[t].exp() * S
        u[t] = beta[t] * (v[t] - S.T @ k[t])
        S = S + k[t].outer(u[t])
        o[t] = S.T @ q[t]
    return o, S, u


# %% [markdown]
# ## Unrolling a chunk
#
# Look at the formulas for $S_t$ and $o_t$. *They are linear attention*, with $u$ in place of $v$. If we knew $u$, we
# would be done. But $u_t$ needs the faded state, so unroll that, as we did for linear attention's $o$. It is made of
# $S$, the state before the chunk, and the corrections of the tokens before $t$. Each has faded by the factor of its
# path, which is $f_t$ or $E_{ts}$ as before:
#
# $$
# e^{g_t}\, S_{t-1} = f_t\, S + \sum_{s < t} E_{ts}\, k_s\, u_s^\top .
# $$
#
# Put that into the formula for $u_t$:
#
# $$
# \begin{aligned}
# u_t &= y_t - \sum_{s < t} A_{ts}\, u_s, \quad \text{where} \\
# y_t &= \beta_t\, (v_t - f_t\, S^\top k_t), \\
# A_{ts} &= \beta_t\, E_{ts}\, (k_t \cdot k_s) .
# \end{aligned}
# $$
#
# Here $y_t$ is what token $t$ would write if the chunk's earlier tokens had written nothing. $A_{ts}$ says how much of
# token $s$'s correction it finds under its own key, because the two keys *overlap*. Let $A_{ts}$ be zero unless
# $s < t$, and stack the tokens as rows, with $\beta$ a column like $f$. Then $u = y - A\, u$, so
#
# $$
# (I + A)\, u = y, \qquad u = (I + A)^{-1}\, y .
# $$
#
# The matrix $I + A$ is $C \times C$, with ones on its diagonal and zeros above. Its determinant is 1, so it always has
# an inverse. To test the system, `l2norm_ref` brings rows to length one, and `factors` gives $f$, $E$, $z$ and $\tau$.

# %%
k, v = l2norm_ref(lab.randn(2, 6, 4, dtype=torch.float64))
beta, rate_of_fading = lab.randn(2, 6, 1, dtype=torch.float64).sigmoid()
g, initial = -rate_of_fading, lab.randn(4, 4, dtype=torch.float64)
_, _, u = delta_by_tokens(k, k, v, g, beta, initial)

f, E, _, _ = factors(g)
y, A = beta * (v - f * (k @ initial)), (beta * E * (k @ k.T)).tril(-1)
lab.assert_close(u + A @ u, y)

# %% [markdown]
# Have we gained anything? Solving for $u$ row by row would just be the recurrence again. But **$A$ does not depend on
# the state.** It is made of keys, rates and decays alone. So all the chunks can build and invert their matrices at the
# same time, before any state is known. Only a few matmuls must still go from chunk to chunk, in order.

# %% tags=["figure"]
lab.draw_flow(
    "The inverse is made without the state; the state then gives y, and the inverse turns y into u",
    [
        [lab.Step("k, β and g", 0, 5.8, 0), lab.Step("the state S, and v", 6.2, 12, 3)],
        [lab.Step("A: all chunks at once", 0, 5.8, 0, {2.9: ""})],
        [lab.Step("invert I + A", 0, 5.8, 0, {2.9: ""}), lab.Step("y: chunk by chunk", 6.2, 12, 3, {9.1: ""})],
        [lab.Step("their matmul is u", 0, 12, 3, {2.9: "", 9.1: ""})],
        [lab.Step("linear attention, with u as the values", 0, 12, 3, {6: ""})],
    ],
)

# %% [markdown]
# ## The WY representation
#
# Papers reach the same system by another road. With no decay, put $u_t$ into the rule's second line. A step then
# multiplies the old state by $I - \beta_t\, k_t\, k_t^\top$, a (generalised) *Householder matrix*, and adds
# $\beta_t\, k_t\, v_t^\top$. A chunk applies $C$ such matrices in turn. To find their product, set $v = 0$, so that
# nothing is added, and write $X$ for $(I + A)^{-1}$. Then $u = -X\, (\beta \odot k)\, S$, and the new state is
# $S + k^\top u$. So, with later tokens on the left,
#
# $$
# \prod_t \big(I - \beta_t\, k_t\, k_t^\top\big) = I - k^\top X\, (\beta \odot k) .
# $$
#
# The whole product is the identity less one matmul of two thin matrices, $k^\top$ and $X\, (\beta \odot k)$. This is
# its **WY representation**, named after the usual letters for such a pair, and not after our $W$ and $y$. Finding the
# second of them by inverting a triangular matrix is the **UT transform**.

# %%
eye_K, eye_C = k.new_ones(4).diag(), k.new_ones(6).diag()
householders = [eye_K - beta[t] * k[t].outer(k[t]) for t in reversed(range(6))]
X = torch.linalg.inv(eye_C + (beta * (k @ k.T)).tril(-1))
lab.assert_close(torch.linalg.multi_dot(householders), eye_K - k.T @ X @ (beta * k))

# %% [markdown]
# In papers and in fla, $X\, (\beta \odot k)$ is called $W$, and $X\, (\beta \odot v)$ is called $U$, so that with no
# decay the corrections are $U - W S$. That $W$ is not our matrix of weights. We form neither, and apply $X$ to $y$.
#
# ## A first kernel
#
# Here is a whole chunk, with the decay again. The first line and the last two are linear attention's, and the three
# between them make its values. As before, we keep only the part of $A$ that is below its diagonal.
#
# $$
# \begin{aligned}
# W &= E \odot q\, k^\top, \\
# A &= \beta \odot E \odot k\, k^\top, \\
# X &= (I + A)^{-1}, \\[1ex]
# u &= X\, \big(\beta \odot (v - f \odot (k\, S))\big), \\
# o &= f \odot (q\, S) + W u, \\
# S' &= \tau\, S + k^\top (z \odot u) .
# \end{aligned}
# $$
#
# Triton has no inverse, so we make one. Since $(I + A)\, X = I$, we have $X = I - A\, X$, and each row of $X$ follows
# from the rows above it. Start from $I$, whose row 0 is already right. Once row $r$ is right, subtract $A_{tr}$ times
# it from every later row $t$, and then row $r + 1$ is right too. This is *forward substitution*. A tile cannot be
# indexed, so to pick out a row or a column, we zero the others and sum.
#
# One program takes a single head, so $q$ is just `[T, K]`, in `float32`, and goes through whole chunks of 16 tokens.
# The inputs come as one tuple, and `tl.range` acts as `range`. This time `c` numbers the chunk's tokens, and `t` and
# `s` are `c` as a column and as a row. A tile with one axis broadcasts as a row, which spares us most of the `None`s.


# %%
@jit
def first_delta_kernel(input_ptrs, o_ptr, final_ptr, T, K: tl.constexpr, V: tl.constexpr):
    q_ptr, k_ptr, v_ptr, g_ptr, beta_ptr, initial_ptr = input_ptrs
    c, i, j = tl.arange(0, 16), tl.arange(0, K), tl.arange(0, V)
    t, s = c[:, None], c[None, :]
    S = tl.load(initial_ptr + i[:, None] * V + j)
    for start in tl.range(0, T, 16):
        q, k = tl.load(q_ptr + (start + t) * K + i), tl.load(k_ptr + (start + t) * K + i)
        v, beta = tl.load(v_ptr + (start + t) * V + j), tl.load(beta_ptr + start + t)
        g = tl.load(g_ptr + start + c)
        G, whole = tl.cumsum(g, axis=0), tl.sum(g)
        f, z, tau = tl.exp(G)[:, None], tl.exp(whole - G)[:, None], tl.exp(whole)
        E = tl.where(s <= t, tl.exp(G[:, None] - G[None, :]), 0)

        # This part does not involve the state.
        W = E * tl.dot(q, k.T, input_precision="ieee")
        A = tl.where(s < t, beta * E * tl.dot(k, k.T, input_precision="ieee"), 0)
        X = (s == t).to(tl.float32)
        for r in tl.range(0, 15):
            column, row = tl.sum(tl.where(s == r, A, 0), axis=1), tl.sum(tl.where(t == r, X, 0), axis=0)
            X -= column[:, None] * row[None, :]

        # This part must take the chunks in order.
        y = beta * (v - f * tl.dot(k, S, input_precision="ieee"))
        u = tl.dot(X, y, input_precision="ieee")
        o = f * tl.dot(q, S, input_precision="ieee") + tl.dot(W, u, input_precision="ieee")
        tl.store(o_ptr + (start + t) * V + j, o)
        S = tau * S + tl.dot(k.T, z * u, input_precision="ieee")
    tl.store(final_ptr + i[:, None] * V + j, S)


# %% [markdown]
# Three chunks must give what 48 single steps do. The decay is slow, so that the first state still counts at the end.

# %%
head = *l2norm_ref(lab.randn(2, 48, 16)), lab.randn(48, 32), -lab.randn(48).sigmoid() / 8, lab.randn(48).sigmoid()
start, o, final = lab.randn(16, 32), lab.unwritten(48, 32), lab.unwritten(16, 32)
first_delta_kernel[(1,)]((*head, start), o, final, 48, K=16, V=32)
expected_o, expected_final, _ = delta_by_tokens(*head, start)
lab.assert_close(o, expected_o)
lab.assert_close(final, expected_final)

# %% [markdown]
# That is the chunked gated delta rule. It is not yet fast, since the state waits while each chunk is inverted, a row at
# a time. The [next chapter](02_ut_transform.py) inverts with matmuls, and [the kernels that ship](03_delta_rule.py)
# move the first part of the loop out of the state's way.
#
# ## Reference
#
# Building $A$ and inverting it are useful by themselves, to anyone who is putting a new rule together. So each step
# also ships as an operator, for any shape.
#
# This chapter's operator builds $A$. It takes the running sums $G$, as
# [`chunk_local_cumsum`](../1_triton/04_local_cumsum.py) makes them, and not the decays themselves, although fla calls
# the argument `g`. Each token stores its own row of its chunk's matrix. So the result is `[B, T, H, C]`, like any other
# tensor of tokens, and [packed sequences](../1_triton/02_packed_sequences.py) need no new layout. The reference cuts
# them into [chunks](../1_triton/03_finding_chunks.py) with `split_chunks`.


# %% tags=["api"] module="recurrences.triangular.system"
def chunk_scaled_dot_kkt_fwd_ref(
    k: Tensor,
    g: Tensor | None = None,
    beta: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    chunk_size: int = 64,
    output_dtype: torch.dtype | None = torch.float32,
) -> Tensor:
    """`chunk_scaled_dot_kkt_fwd` in plain PyTorch."""
    wide, zero = accumulator_dtype(k.dtype, output_dtype or k.dtype), k.new_zeros(k.shape[:3])
    tensors, blocks = (k, zero if g is None else g, zero + 1 if beta is None else beta), []
    for chunk in zip(*(split_chunks(each.to(wide), cu_seqlens, chunk_size) for each in tensors), strict=True):
        keys, G, rates = (each.transpose(1, 2) for each in chunk)
        E = (G[..., :, None] - G[..., None, :]).tril(-1).exp()
        with torch.autocast(k.device.type, enabled=False):
            A = (rates[..., None] * E * (keys @ keys.mT)).tril(-1)
        blocks.append(torch.nn.functional.pad(A, (0, chunk_size - A.shape[-1])).transpose(1, 2))
    return join_pieces(blocks, k.shape[1]).to(output_dtype or k.dtype)


# %% [markdown]
# Taking $G$ has a price. It falls into [both traps](../2_linear_attention/04_linear_attention.py#Factors-for-any-decay)
# of the subtraction: $G$ must be finite, and small decays after a strong one are rounded away. And $dG$ will be a
# difference of two sums, which loses digits when the decay is strong. The delta rule's own kernels take $g$, and have
# none of these troubles.
#
# ## The cost
#
# The kernel reads $k$ and writes $A$. With $K = 128$ in `bfloat16`, and $C = 64$ in `float32`, each takes 256 bytes for
# one head of one token. The matmul takes $2 C K$ flops for the same, which is 32 for each byte, where the GPU could do
# over 200. So this is memory-bound, and should run at the speed of a copy. For 8 × 4,096 tokens and 32 heads:

# %%
print(f"{8 * 4096 * 32 * 512 / lab.recorded('squared_relu_speed').machine.bytes_per_second * 1e3:.3f} ms")

# %% [markdown]
# ## The kernels
#
# This is the first kernel's line for $A$, with a program for each chunk and head.
# [Two helpers](../2_linear_attention/07_linear_attention_backward.py#One-program-for-each-chunk) do most of the work:
# `own_chunk` finds the program's rows, and `pairwise_dots` makes $k\, k^\top$.


# %% tags=["ops"] module="recurrences.triangular.system"
@jit
def pair_weights(G_ptr: tl.tensor, beta_ptr: tl.tensor, rows: Rows, C: tl.constexpr, ACC: tl.constexpr) -> Any:
    """β as a column, E, and where A can be other than zero."""
    below = (tl.arange(0, C)[:, None] > tl.arange(0, C)[None, :]) & rows.live[:, None]
    beta = tl.full([C], 1, ACC) if beta_ptr is None else load_scalars(beta_ptr, rows, ACC)
    if G_ptr is None:
        E = tl.full([C, C], 1, ACC)
    else:
        G = load_scalars(G_ptr, rows, ACC)
        E = tl.exp(G[:, None] - G[None, :])
    return beta[:, None], E, below


@jit(do_not_specialize=["N", "T"])
def kkt_kernel(
    input_ptrs: tl.tuple,
    A_ptr: tl.tensor,
    cu_seqlens: tl.tensor,
    N: tl.int64,
    T: tl.int64,
    H: tl.constexpr,
    K: tl.constexpr,
    C: tl.constexpr,
    BK: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    k_ptr, G_ptr, beta_ptr = input_ptrs
    rows, _, _ = own_chunk(cu_seqlens, N, T, H, C)
    beta, E, below = pair_weights(G_ptr, beta_ptr, rows, C, ACC)
    A = beta * E * pairwise_dots(k_ptr, k_ptr, rows, K, BK, k_ptr.dtype.element_ty, ACC)
    store_rows(A_ptr, rows, tl.arange(0, C), C, tl.where(below, A, 0))


# %% [markdown]
# ### The backward
#
# $A$ is an elementwise product of three things: $\beta$, $E$, and the overlaps $k\, k^\top$. The gradient of each is
# $dA$ times the other two. In all that follows, only the entries below the diagonal count.
#
# - $\beta_t$ is in all of row $t$, so $d\beta$ is the row sums of $dA \odot E \odot k\, k^\top$.
# - $E_{ts} = \exp(G_t - G_s)$ has the [share](../2_linear_attention/06_backward_form.py#The-decay's-gradient)
#   $dA_{ts}\, A_{ts}$. It goes to $G_t$, and with a minus sign to $G_s$. So $dG$ is the row sums of the shares, less
#   their column sums.
# - Call the overlaps' gradient $Y = \beta \odot E \odot dA$. The keys are on both sides of $k\, k^\top$, so
#   $dk = (Y + Y^\top)\, k$.

# %%
G, dA = g.cumsum(0), torch.randn_like(A).tril(-1)
inputs = {"k": k[None, :, None], "g": G[None], "beta": beta[None], "chunk_size": 6}
_, dk, dG, dbeta = lab.evaluate_exactly(chunk_scaled_dot_kkt_fwd_ref, inputs, [dA[None, :, None]]).values()

Y = beta * E * dA
lab.assert_close((dA * E * (k @ k.T)).sum(1), dbeta.flatten())
lab.assert_close((dA * A).sum(1) - (dA * A).sum(0), dG.flatten())
lab.assert_close((Y + Y.T) @ k, dk.squeeze())


# %% tags=["ops"] module="recurrences.triangular.system"
@jit(do_not_specialize=["N", "T"])
def kkt_backward_kernel(
    input_ptrs: tl.tuple,
    dA_ptr: tl.tensor,
    gradient_ptrs: tl.tuple,
    cu_seqlens: tl.tensor,
    N: tl.int64,
    T: tl.int64,
    H: tl.constexpr,
    K: tl.constexpr,
    C: tl.constexpr,
    BK: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    k_ptr, G_ptr, beta_ptr = input_ptrs
    dk_ptr, dG_ptr, dbeta_ptr = gradient_ptrs
    rows, _, _ = own_chunk(cu_seqlens, N, T, H, C)
    beta, E, below = pair_weights(G_ptr, beta_ptr, rows, C, ACC)
    faded = E * load_rows(dA_ptr, rows, tl.arange(0, C), C).to(ACC)
    kkt = pairwise_dots(k_ptr, k_ptr, rows, K, BK, k_ptr.dtype.element_ty, ACC)
    store_scalars(dbeta_ptr, rows, tl.sum(tl.where(below, faded * kkt, 0), axis=1))
    pairs = tl.where(below, beta * faded * kkt, 0)
    store_scalars(dG_ptr, rows, tl.sum(pairs, axis=1) - tl.sum(pairs, axis=0))
    if dk_ptr is not None:
        Y = tl.where(below, beta * faded, 0)
        both_ways = Y + Y.T
        for block in tl.range(0, K, BK, num_stages=1):
            i = block + tl.arange(0, BK)
            k = load_rows(k_ptr, rows, i, K)
            store_rows(dk_ptr, rows, i, K, matmul(both_ways, k, k.dtype))


# %% [markdown]
# ### Joining PyTorch
#
# The two kernels have the same grid and constants, so one function launches either. The public function
# [checks its arguments](../2_linear_attention/03_states.py) as linear attention does.

# %% tags=["ops"] module="recurrences.triangular.system"
CHUNK_SIZES = 16, 32, 64


def launch_kkt(kernel: Any, inputs: tuple[Any, ...], others: Any, cu_seqlens: Tensor | None, C: int) -> None:
    k = inputs[0]
    N, (_, T, H, K) = count_sequences(k, cu_seqlens), k.shape
    numbers = N, T, H, K, C, tile_side(K, 256 // k.itemsize), accumulator(k.dtype)
    kernel[(count_slots(k, cu_seqlens, C) * H,)](
        tuple(map(contiguous, inputs)), *others, contiguous(cu_seqlens), *numbers, num_warps=2
    )


@operator
def kkt(
    k: Tensor, G: Tensor | None, beta: Tensor | None, cu_seqlens: Tensor | None, C: int, dtype: torch.dtype
) -> Tensor:
    check_bounds(cu_seqlens, total=k.shape[1])
    A = k.new_empty(*k.shape[:3], C, dtype=dtype)
    launch_kkt(kkt_kernel, (k, G, beta), [A], cu_seqlens, C)
    clear_tail(cu_seqlens, A)
    return A


@operator
def kkt_backward(
    k: Tensor, G: Tensor | None, beta: Tensor | None, cu_seqlens: Tensor | None, dA: Tensor, wanted: list[bool]
) -> tuple[Tensor, Tensor, Tensor]:
    dk, dG, dbeta = allocate_gradients([k, G, beta], wanted)
    others = dA.contiguous(), tuple(unless_empty(dk, dG, dbeta))
    launch_kkt(kkt_backward_kernel, (k, G, beta), others, cu_seqlens, dA.shape[3])
    clear_tail(cu_seqlens, dk, dG, dbeta)
    return dk, dG, dbeta


@kkt.backward(saving=["k", "G", "beta", "cu_seqlens"])
def kkt_gradients(call: Call, dA: Tensor) -> dict[str, Tensor]:
    dk, dG, dbeta = kkt_backward(call.k, call.G, call.beta, call.cu_seqlens, dA, call.wants("k", "G", "beta"))
    return {"k": dk, "G": dG, "beta": dbeta}


# %% tags=["api"] module="recurrences.triangular.system"
def chunk_scaled_dot_kkt_fwd(
    k: Tensor,
    g: Tensor | None = None,
    beta: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    chunk_size: int = 64,
    output_dtype: torch.dtype | None = torch.float32,
) -> Tensor:
    """For each chunk, the matrix of `beta[t] · exp(g[t] − g[s]) · (k[t] · k[s])` where s < t, and zero elsewhere.

    Despite its name, which is fla's, it has a backward pass.

    Args:
        k: `[B, T, H, K]`, with K at most 256.
        g: `[B, T, H]`, natural logarithms that are already summed within each chunk, and finite. None means zeros.
        beta: `[B, T, H]`. None means ones.
        cu_seqlens: The `[N + 1]` bounds of packed sequences. B is then 1.
        chunk_size: 16, 32 or 64. Chunks count from each sequence's start.
        output_dtype: The result's dtype, or None for that of `k`.

    Returns:
        `[B, T, H, chunk_size]`, in which each token has its row of its chunk's matrix.
    """
    require_heads("k", k, "B T H K")
    require_sequences("k", k, cu_seqlens)
    for name, tensor in {"g": g, "beta": beta}.items():
        if tensor is not None:
            require_shape(name, tensor, k.shape[:3], "one number for each token and head", k.device)
    C = require_integer("chunk_size", chunk_size, at_least=1)
    if C not in CHUNK_SIZES:
        raise ValueError(f"chunk_size is {C}; expected 16, 32 or 64")
    require_choice("output_dtype", output_dtype, (*FLOATS, None))
    keys = k.double() if output_dtype == torch.float64 else k
    return kkt(keys, g, beta, cu_seqlens, C, output_dtype or k.dtype)


# %% [markdown]
# ## Checks
#
# A product of two 16-bit numbers is exact in `float32`, so whatever the keys' dtype, we hold $A$ to `float32` accuracy.
# The backward rounds $Y$ as well as its result, so we allow it two roundings. With strong decays, the differences in
# $dG$ get a wider allowance.


# %% tags=["checks"] module="recurrences.triangular.system"
def kkt_inputs(
    shape: tuple[int, ...], C: int = 64, dtype: torch.dtype = FP32, lengths: list[int] | None = None
) -> dict[str, Any]:
    k, cu_seqlens = lab.sequences(shape, dtype, lengths)
    G = chunk_local_cumsum_ref(-lab.randn(*shape[:3], dtype=dtype).sigmoid() / 8, C, cu_seqlens=cu_seqlens)
    scalars = {"g": G.to(accumulator_dtype(dtype)), "beta": lab.randn(*shape[:3], dtype=dtype).sigmoid()}
    return {"k": l2norm_ref(k), "cu_seqlens": cu_seqlens, "chunk_size": C} | scalars


@lab.check(
    lab.case(shape=(2, 70, 2, 20), C=64),
    lab.case(shape=(1, 40, 3, 200), C=32, dtype=BF16),
    lab.case(shape=(1, 50, 2, 8), C=16, lengths=[0, 16, 1, 33, 0]),
    lab.case(shape=(1, 20, 1, 8), C=16, dtype=FP16, g=None, beta=None),
    lab.full_size(shape=(8, 4096, 32, 128), C=64, dtype=BF16),
    *(lab.full_size(shape=(2, 200, 3, 256), C=C, dtype=dtype) for C in CHUNK_SIZES for dtype in (FP16, FP32)),
)
def kkt_matches_reference(
    shape: tuple[int, ...], C: int, dtype: torch.dtype = FP32, lengths: list[int] | None = None, **changes: Any
) -> None:
    inputs = kkt_inputs(shape, C, dtype, lengths) | changes
    (exact,) = lab.evaluate_exactly(chunk_scaled_dot_kkt_fwd_ref, inputs, None).values()
    lab.assert_close(chunk_scaled_dot_kkt_fwd(**inputs), exact, dtype=FP32)
    wide = functools.partial(chunk_scaled_dot_kkt_fwd_ref, output_dtype=None)
    assert_gradients_match(functools.partial(chunk_scaled_dot_kkt_fwd, output_dtype=None), wide, inputs)


@lab.check(lab.case(decay=-5), lab.case(decay=-27))
def kkt_takes_strong_decays(decay: float) -> None:
    inputs = kkt_inputs((1, 60, 1, 8))
    inputs["g"] = torch.full_like(inputs["g"], decay).cumsum(1)
    lab.assert_matches_reference(chunk_scaled_dot_kkt_fwd, chunk_scaled_dot_kkt_fwd_ref, tolerance=1e-4, **inputs)


@lab.check(lab.case(lengths=None), lab.case(lengths=[17, 0, 2]))
def kkt_passes_gradcheck(lengths: list[int] | None) -> None:
    inputs = kkt_inputs((1, 19, 1, 3), 16, torch.float64, lengths)
    lab.assert_gradcheck(chunk_scaled_dot_kkt_fwd, **inputs, output_dtype=torch.float64)


@lab.example(chunk_scaled_dot_kkt_fwd, chunk_scaled_dot_kkt_fwd_ref, roundings=4, chunkwise=True)
def kkt_example(sample: lab.Sample) -> dict[str, Any]:
    scalars = {name: sample.choose(None, sample.tokens(sample.H)) for name in ("g", "beta")}
    options = {
        "chunk_size": sample.choose(*CHUNK_SIZES),
        "output_dtype": sample.choose(None, accumulator_dtype(sample.dtype)),
    }
    return {"k": sample.tokens(sample.H, sample.D), "cu_seqlens": sample.cu_seqlens()} | scalars | options


# %%
lab.run(kkt_matches_reference, kkt_takes_strong_decays, kkt_passes_gradcheck)

# %% [markdown]
# It is easy to give a pair the rate of the token that wrote, where it should have that of the token that asks. With one
# rate for all tokens nothing would show.


# %%
def with_the_writers_rate(k, beta, **others):
    return chunk_scaled_dot_kkt_fwd_ref(k, **others) * beta.transpose(1, 2)[:, None]


inputs = kkt_inputs((1, 16, 2, 8), 16)
alike = inputs | {"beta": torch.full_like(inputs["beta"], 0.5)}
lab.assert_close(with_the_writers_rate(**alike), chunk_scaled_dot_kkt_fwd(**alike))
with lab.rejected():
    lab.assert_close(with_the_writers_rate(**inputs), chunk_scaled_dot_kkt_fwd(**inputs))

# %% [markdown]
# ## Performance
#
# We time the forward, with rates and no decay.


# %% tags=["checks"] module="recurrences.triangular.system"
@lab.benchmark("The matrix A, 8 × T × 32 × 128", sizes=LENGTHS, target=lab.NearFloor(1.07), variants=VARIANTS)
def overlaps_speed(T: int = 4096, packed: bool = False) -> lab.Workload:
    k, cu_seqlens = lab.batch((8, T, 32, 128), BF16, packed)
    inputs: Any = {"k": l2norm_ref(k), "beta": torch.randn_like(k[..., 0]).sigmoid(), "cu_seqlens": cu_seqlens}
    peers = lab.installed_peer("fla.ops.common.chunk_scaled_dot_kkt", "chunk_scaled_dot_kkt_fwd")
    least_bytes = 2 * k.nbytes + inputs["beta"].nbytes
    return lab.Workload(chunk_scaled_dot_kkt_fwd, chunk_scaled_dot_kkt_fwd_ref, inputs, least_bytes, peers=peers)


# %%
lab.show(overlaps_speed)

# %% [markdown]
# As we predicted, our kernel runs at a copy's speed once there is enough work, and so does fla's. The matmul is free.
# With no chain between the chunks, packed sequences cost nothing extra either.
#
# ## Takeaways
#
# - The delta rule is linear attention on corrections $u$.
# - When what a token writes depends on the state, unroll that too. The writes of a chunk then solve a triangular
#   system, whose solution gives the WY representation.
# - The system's matrix does not depend on the state, so all the chunks can invert theirs at once.
#
# ## Exercises
#
# **1.** What is $u$ if the keys of a chunk are at right angles to each other?
#
# <details markdown="1">
# <summary>Solution</summary>
#
# No two keys overlap, so $A = 0$ and $u = y$. Each token corrects the old state, and none disturbs another. That can
# hold for at most $K$ tokens.
#
# </details>
#
# **2.** Write a kernel for the papers' $W$, which is $X\, (\beta \odot k)$, with no decay. Do it without making $X$. We
# call the result `w`. Both `k` and `w` are `[T, K]`, and `beta` is `[T]`. Each chunk of 16 tokens gets a program, and
# the last chunk is short.


# %%
# The checker of exercise 2. Run it before the cell below.
@lab.exercise(hint="Substitution turned I into X. What would the same steps turn another matrix into?")
def papers_w(kernel):
    k, beta, w = l2norm_ref(lab.randn(40, 32) + 1), lab.randn(40, 1).sigmoid(), lab.unwritten(40, 32)
    kernel[(3,)](k, beta, w, 40, K=32)
    A = torch.block_diag(*(rows @ rows.T for rows in k.split(16))).tril(-1) * beta
    lab.assert_close(w, torch.linalg.solve_triangular(A, beta * k, upper=False, unitriangular=True), name="w")


# %% tags=["exercise"]
@jit
def my_w_kernel(k_ptr, beta_ptr, w_ptr, T, K: tl.constexpr):
    t = tl.arange(0, 16)[:, None]
    token = 16 * tl.program_id(0) + t
    at = token * K + tl.arange(0, K)
    k = tl.load(k_ptr + at, mask=token < T, other=0)
    # Load beta, make A, and solve (I + A) w = beta * k.
    w = k
    tl.store(w_ptr + at, w, mask=token < T)


papers_w.attempt(my_w_kernel)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# Since $w = \beta \odot k - A\, w$, substitution works on $w$ as it did on $X$. Start from $\beta \odot k$ in place of
# $I$. The missing tokens have $k = 0$, so they overlap with nothing.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 2, in code
@jit
def papers_w_kernel(k_ptr, beta_ptr, w_ptr, T, K: tl.constexpr):
    t, s = tl.arange(0, 16)[:, None], tl.arange(0, 16)[None, :]
    token = 16 * tl.program_id(0) + t
    at = token * K + tl.arange(0, K)
    k = tl.load(k_ptr + at, mask=token < T, other=0)
    w = tl.load(beta_ptr + token, mask=token < T, other=0) * k
    A = tl.where(s < t, tl.dot(w, k.T, input_precision="ieee"), 0)
    for r in tl.range(0, 15):
        w -= tl.sum(tl.where(s == r, A, 0), axis=1)[:, None] * tl.sum(tl.where(t == r, w, 0), axis=0)[None, :]
    tl.store(w_ptr + at, w, mask=token < T)


papers_w.verify(papers_w_kernel)

# %% [markdown]
# ## Sources
#
# - Imanol Schlag, Kazuki Irie and Jürgen Schmidhuber bring the delta rule, also called the Widrow–Hoff rule, to linear
#   attention in [Linear Transformers Are Secretly Fast Weight Programmers](https://arxiv.org/abs/2102.11174).
# - Songlin Yang, Bailin Wang, Yu Zhang, Yikang Shen and Yoon Kim give it its chunked form in
#   [Parallelizing Linear Transformers with the Delta Rule over Sequence Length](https://arxiv.org/abs/2406.06484).
#   They reach it through products of Householder matrices, where we unroll. fla's
#   [note on DeltaNet](https://github.com/fla-org/flash-linear-attention/blob/main/fla/ops/delta_rule/README.md) gives
#   that proof, with its $W$ and $U$.
# - Christian Bischof and Charles Van Loan made such a product out of matmuls, for the QR factorisation, in *The WY
#   Representation for Products of Householder Matrices* ([a review](https://zbmath.org/?q=an:0628.65033)).
# - Songlin Yang, Jan Kautz and Ali Hatamizadeh add the gate in
#   [Gated Delta Networks](https://arxiv.org/abs/2412.06464).
# - The operator's name, arguments and layout are [fla's](https://github.com/fla-org/flash-linear-attention).

# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Linear attention, by chunks
#
# **Needs:** [Linear attention, token by token](01_recurrent_form.py).
#
# Taking one token at a time leaves the tensor cores idle. This chapter shows how to take many at a time, with matmuls,
# and get the same answer. Every later recurrence builds on this idea, so we meet it on the simplest rule there is. By
# the end you will have used it on rules of your own.

# %%
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from fla_book import lab
from fla_book.ops.recurrences.linear.reference import linear_steps
from fla_book.runtime import jit

# %% [markdown]
# ## One computation, three forms
#
# We begin with no decay. The **recurrent form** is then $S_t = S_{t-1} + k_t\, v_t^\top$ and $o_t = S_t^\top q_t$.
#
# Now *unroll* it: replace $S_{t-1}$ by its own formula, and so on, back to the state $S$ that we began with.
#
# $$
# \begin{aligned}
# S_t &= S + \sum_{s \le t} k_s\, v_s^\top, \\
# o_t &= S^\top q_t + \sum_{s \le t} (q_t \cdot k_s)\, v_s .
# \end{aligned}
# $$
#
# The states in between have gone. So stack the tokens' vectors as the *rows* of matrices, which we call $q$, $k$, $v$
# and $o$ with no index, as the code does. Entry $(t, s)$ of $q\, k^\top$ is $q_t \cdot k_s$. Let $E$ be 1 where
# $s \le t$ and 0 elsewhere, and call the state after the last token $S'$. The sign $\odot$ multiplies elementwise. It
# is taken *after* matmuls, so $E \odot q\, k^\top$ is `E * (q @ k.T)`.
#
# $$
# \begin{aligned}
# o &= q\, S + (E \odot q\, k^\top)\, v, \\
# S' &= S + k^\top v .
# \end{aligned}
# $$
#
# This is the **parallel form**. Nothing waits, but $q\, k^\top$ has $T^2$ entries, as in softmax attention.
#
# Notice, though, that it takes a state and returns a state, so we can apply it to any piece of a sequence. Cut the
# tokens into chunks of $C$, use the parallel form within each, and hand the state from one to the next. That is the
# **chunked form**, or *chunkwise parallel* form. Its term with $q\, k^\top$ is called *intra-chunk*, and its term with
# $S$ *inter-chunk*. With $C = 1$ it is the recurrent form, and with $C = T$ the parallel one. The picture has $C = 3$.

# %%
q, k, v = lab.randn(3, 12, 4, dtype=torch.float64)
initial = lab.randn(4, 4, dtype=torch.float64)
states = initial + (k[:, :, None] * v[:, None, :]).cumsum(0)
recurrent = (q[:, :, None] * states).sum(1)

for C in (1, 4, 5, 12):
    S, outputs = initial, []
    for q_c, k_c, v_c in zip(q.split(C), k.split(C), v.split(C), strict=True):
        outputs.append(q_c @ S + (q_c @ k_c.T).tril() @ v_c)
        S = S + k_c.T @ v_c
    lab.assert_close(torch.cat(outputs), recurrent)
    lab.assert_close(S, states[-1])

# %% tags=["figure"]
lab.draw_boxes(
    "Nine tokens in chunks of three: each reads its own chunk directly, and the earlier chunks through the state",
    {
        "Row t, column s: how token t reads what token s wrote" if t == 0 else " " * t: [
            lab.Boxes(["S"] * (t // 3 * 3), 1),
            lab.Boxes(["q·k"] * (t % 3 + 1), 0),
            lab.Boxes([""] * (8 - t)),
        ]
        for t in range(9)
    },
)

# %% [markdown]
# ## Adding a decay
#
# Now bring back the decay, so that $S_t = e^{g_t}\, S_{t-1} + k_t\, v_t^\top$.
#
# Unroll it in the same way. Whatever is in the state meets one factor at each later step, and a product of factors is
# the exponential of a sum. So let $G_t = g_0 + \dots + g_t$, counting from the chunk's start, and let $L$ be the
# chunk's length. Something can enter from the old state or from a token, and it can leave in an output or in the new
# state. That makes four kinds of path, each with its own factor.
#
# | From | To the output of token $t$ | To the new state |
# |---|---|---|
# | The old state | $f_t = \exp(G_t)$ | $\tau = \exp(G_{L-1})$ |
# | Token $s$ | $E_{ts} = \exp(G_t - G_s)$ if $s \le t$, or 0 | $z_s = \exp(G_{L-1} - G_s)$ |
#
# To remember them: $f$ is *from* the start, $z$ leads to the end, and $\tau$ is the *total*. The unrolled sums are now
#
# $$
# \begin{aligned}
# o_t &= f_t\, S^\top q_t + \sum_{s \le t} E_{ts}\, (q_t \cdot k_s)\, v_s, \\
# S' &= \tau\, S + \sum_s z_s\, k_s\, v_s^\top .
# \end{aligned}
# $$
#
# Each factor is a single number, so it may stand anywhere in its term. We let $f_t$ scale the result of the read, and
# $z_s$ the value. Now stack the tokens again, with $f$ and $z$ as columns, so that with $\odot$ they scale rows. We
# call $W_{ts}$ the *weight* with which token $t$ reads the value of token $s$.
#
# $$
# \begin{aligned}
# W &= E \odot q\, k^\top, \\
# o &= f \odot (q\, S) + W v, \\
# S' &= \tau\, S + k^\top (z \odot v) .
# \end{aligned}
# $$
#
# Here are those lines in PyTorch. Above the diagonal $G_t - G_s$ is positive, and its exponential may overflow. Masking
# it afterwards with `tril` mends the result, but leaves a gradient of $0 \cdot \infty$, so we mask the exponent too.
# `by_chunks` puts the heads before the tokens, as `@` wants, and loops over chunks of 64. It starts from a zero state,
# and applies the usual scale, $K^{-1/2}$. Its `scalars` are for later rules.


# %% tags=["checks"] module="recurrences.linear.forward"
def factors(g: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """f, E, z and τ, from a chunk's decays as a column."""
    G = g.cumsum(-2)
    whole = G[..., -1:, :]
    return G.exp(), (G - G.mT).tril().exp().tril(), (whole - G).exp(), whole.exp()


def linear_chunk(S: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    f, E, z, tau = factors(g)
    W = E * (q @ k.mT)
    return f * (q @ S) + W @ v, tau * S + k.mT @ (z * v)


def by_chunks(step: Any, q: Tensor, k: Tensor, v: Tensor, g: Tensor | None = None, *scalars: Tensor) -> Tensor:
    columns = [each[..., None] for each in (v.new_zeros(v.shape[:3]) if g is None else g, *scalars)]
    pieces = [each.transpose(1, 2).split(64, dim=2) for each in (q * q.shape[3] ** -0.5, k, v, *columns)]
    S, outputs = v.new_zeros(k.shape[3], v.shape[3]), []
    for chunk in zip(*pieces, strict=True):
        o, S = step(S, *chunk)
        outputs.append(o)
    return torch.cat(outputs, dim=2).transpose(1, 2)


# %% [markdown]
# A reference should not share the idea that it is meant to check. Ours, `linear_steps`, takes one token at a time.
# We give it the same scale, and the same zero state.

# %%
q, k, v = lab.randn(3, 2, 150, 3, 4, dtype=torch.float64)
g = -lab.randn(2, 150, 3, dtype=torch.float64).sigmoid() / 8
lab.assert_close(by_chunks(linear_chunk, q, k, v, g), linear_steps(v, q / 4**0.5, k, g, S=0)[0])

# %% [markdown]
# It is tempting to write $E_{ts} = e^{G_t} \cdot e^{-G_s}$, and to fold the two halves into $q$ and $k$. That takes
# $2C$ exponentials in place of $C^2$, and it is right while the decay is slow. But $e^{-G_s}$ overflows `float32` once
# $G$ is below −88, which a decay of −2 reaches within a chunk.


# %%
def split_factor_chunk(S, q, k, v, g):
    f, _, z, tau = factors(g)
    return (f * q) @ S + ((f * q) @ (k / f).mT).tril() @ v, tau * S + k.mT @ (z * v)


q, k, v = lab.randn(3, 1, 64, 1, 4)
slow, strong = (q.new_full((1, 64, 1), decay) for decay in (-0.1, -2))
lab.assert_close(by_chunks(split_factor_chunk, q, k, v, slow), linear_steps(v, q / 4**0.5, k, slow, S=0)[0])
with lab.rejected():
    lab.assert_close(by_chunks(split_factor_chunk, q, k, v, strong), linear_steps(v, q / 4**0.5, k, strong, S=0)[0])

# %% [markdown]
# ## The cost
#
# A matmul of an $m \times n$ matrix with an $n \times p$ one takes $2\, m\, n\, p$ flops. So for each token, $q\, S$
# and $k^\top v$ take $4 K V$ between them, which is what the recurrent form does. The two matmuls within the chunk add
# $2 C (K + V)$. *Chunks do more arithmetic, not less.* They win because all of it is in matmuls, which the tensor cores
# do about ten times as fast as the GPU does anything else. And the chain of steps is $C$ times shorter.
#
# The memory traffic is four passes, for $q$, $k$, $v$ and $o$. For 8 × 4,096 tokens with 16 heads of 128:

# %%
machine, places, size = lab.recorded("squared_relu_speed").machine, 8 * 4096 * 16, 128
print(f"Memory: {4 * places * size * 2 / machine.bytes_per_second * 1e3:.2f} ms")
flops_per_ms = 2 * 132 * 128 * 1.98e6  # 132 SMs, each with 128 units that multiply and add, at 1.98 GHz
print(f"Token by token, without tensor cores: {places * 4 * size**2 / flops_per_ms:.2f} ms at best")
for C in (16, 64, 256, 4096):
    flops = places * (4 * size**2 + 4 * C * size)
    print(f"Chunks of {C}: {flops / machine.flops_per_second * 1e3:.2f} ms on the tensor cores")

# %% [markdown]
# At $C = 64$ the arithmetic hides well under the memory time, and a $C \times C$ tile still fits easily in registers.
# So that is the usual length. Here we take 16, which makes several chunks of a short input.
#
# ## The kernel
#
# ### One chunk
#
# We start with the intra-chunk term alone, for one chunk of one head, with no decay. It needs three new calls.
#
# - `tl.dot(a, b)` is the matmul of two tiles. Keep all their sides at 16 or more, or the compiler may refuse them. On a
#   GPU it rounds `float32` tiles to about three digits, a format called *tf32*. With `input_precision="ieee"` it keeps
#   every digit, but does without the tensor cores. For now we want only to be right.
# - `tl.trans(k)`, or `k.T`, transposes a tile.
# - There is no `tril`. We compare the rows' numbers with the columns', and `tl.where` applies that *causal mask*.


# %%
@jit
def one_chunk_kernel(q_ptr, k_ptr, v_ptr, o_ptr, K: tl.constexpr, V: tl.constexpr, C: tl.constexpr):
    t, i, j = tl.arange(0, C), tl.arange(0, K), tl.arange(0, V)
    q = tl.load(q_ptr + t[:, None] * K + i[None, :])  # [C, K]
    k = tl.load(k_ptr + t[:, None] * K + i[None, :])  # [C, K]
    v = tl.load(v_ptr + t[:, None] * V + j[None, :])  # [C, V]
    W = tl.where(t[:, None] >= t[None, :], tl.dot(q, tl.trans(k), input_precision="ieee"), 0)  # [C, C]
    tl.store(o_ptr + t[:, None] * V + j[None, :], tl.dot(W, v, input_precision="ieee"))


q, k, v, o = lab.randn(16, 32), lab.randn(16, 32), lab.randn(16, 64), lab.unwritten(16, 64)
one_chunk_kernel[(1,)](q, k, v, o, K=32, V=64, C=16)
lab.assert_close(o, (q @ k.T).tril() @ v)

# %% [markdown]
# ### All the chunks
#
# Now put that inside the last chapter's loop. The grid is `(B, H)` again, and the loop again carries $S$, but it
# strides by $C$ tokens. Three things are left to settle.
#
# **The rows.** The chunk's tokens are `start + t`, so `place` is now a tile, with a place for each of them. Note that
# `t` is a tile too, and counts from the chunk's start. Row by row, the keys are at `place[:, None] * K + i[None, :]`.
#
# **The last chunk** may be short, so `live` marks the tokens that exist. With `other=0`, the rest load as zeros. A
# token with $k = 0$ and $g = 0$ leaves the state alone, so they need no other care, except that we must not store
# their outputs. If your own rule divides, those rows may hold 0 / 0, so keep them out of any sum over the tokens.
#
# **The factors.** `tl.cumsum` gives $G$. A tile cannot be indexed, so there is no `G[-1]`, but the last of the running
# sums is the sum of them all. Above the diagonal, $E$ may overflow. `tl.where` discards that, where multiplying by a
# mask of zeros would give NaN.


# %%
@jit
def first_chunked_kernel(
    q_ptr, k_ptr, v_ptr, g_ptr, initial_ptr, o_ptr, final_ptr, T, H, K: tl.constexpr, V: tl.constexpr, C: tl.constexpr
):
    b, h = tl.program_id(0), tl.program_id(1)
    t, i, j = tl.arange(0, C), tl.arange(0, K), tl.arange(0, V)
    state = (b * H + h) * K * V + i[:, None] * V + j[None, :]
    S = tl.load(initial_ptr + state)
    for start in range(0, T, C):
        place, live = (b * T + start + t) * H + h, start + t < T
        q = tl.load(q_ptr + place[:, None] * K + i[None, :], mask=live[:, None], other=0)
        k = tl.load(k_ptr + place[:, None] * K + i[None, :], mask=live[:, None], other=0)
        v = tl.load(v_ptr + place[:, None] * V + j[None, :], mask=live[:, None], other=0)
        g = tl.load(g_ptr + place, mask=live, other=0)

        G, whole = tl.cumsum(g, axis=0), tl.sum(g, axis=0)
        f, z, tau = tl.exp(G), tl.exp(whole - G), tl.exp(whole)
        E = tl.where(t[:, None] >= t[None, :], tl.exp(G[:, None] - G[None, :]), 0)

        W = E * tl.dot(q, tl.trans(k), input_precision="ieee")
        o = f[:, None] * tl.dot(q, S, input_precision="ieee") + tl.dot(W, v, input_precision="ieee")
        S = tau * S + tl.dot(tl.trans(k), z[:, None] * v, input_precision="ieee")
        tl.store(o_ptr + place[:, None] * V + j[None, :], o, mask=live[:, None])
    tl.store(final_ptr + state, S)


# %% [markdown]
# The lines for `W`, `o` and `S` are our three formulas. Their order matters: `o` reads the state from *before* the
# chunk.
#
# ## Checks
#
# Good inputs have several sequences and heads, $K \ne V$, and a few chunks, of which the last is short. One head gets
# slow decays, so that what the state carries still matters. The other gets strong ones, which would make split factors
# overflow. They also make $G$ large, which costs $G_t - G_s$ a digit, so we allow an error of $10^{-4}$.
# A huge decay costs more, and one of $-\infty$ gives NaN. [The kernel that ships](04_linear_attention.py) mends both.


# %%
def random_inputs(B, T, H, K, V):
    g = -lab.randn(B, T, H).sigmoid() * torch.logspace(-1, 1.2, H, device=lab.DEVICE)
    return lab.randn(B, T, H, K), lab.randn(B, T, H, K), lab.randn(B, T, H, V), g, lab.randn(B, H, K, V)


B, T, H, K, V = 2, 41, 2, 32, 64
q, k, v, g, initial = random_inputs(B, T, H, K, V)
o, final = lab.unwritten(B, T, H, V), lab.unwritten(B, H, K, V)
first_chunked_kernel[(B, H)](q, k, v, g, initial, o, final, T, H, K, V, C=16)

expected_o, expected_final = linear_steps(v, q, k, g, initial)
lab.assert_close(o, expected_o, tolerance=1e-4, name="o")
lab.assert_close(final, expected_final, tolerance=1e-4, name="final")

# %% [markdown]
# ## Triton's traps
#
# Tiles look so much like tensors that the differences come as surprises. These are the ones that you will meet first.
# [Debugging and profiling](../1_triton/08_debugging.py) shows how to track down others.
#
# | The trap | The way round it |
# |---|---|
# | A tile's sides are powers of two, fixed when compiling. | Round up and mask, as in the last chapter's exercise. |
# | `tl.dot` takes no vectors, and may refuse sides under 16. | For a vector: `tl.sum(q[:, None] * S, axis=0)`. |
# | On a GPU, `tl.dot` silently rounds to tf32. | Pass `input_precision="ieee"`. A CPU will not show the loss. |
# | `G[-1]`, `G[1:]` and `S[0] = 0` do not exist. | Select with a mask: `tl.sum(tl.where(t == C - 1, G, 0))`. |
# | `f * tile` scales the columns, as in PyTorch. | To scale the rows, write `f[:, None] * tile`. |
# | A masked load is undefined, and is NaN on a CPU. | Pass `other=0`, and ask if such a token changes your state. |
# | A loop cannot change a tile's shape or dtype. | Start from `tl.zeros([K, V], tl.float32)`, and not from `0`. |
# | `if` cannot choose for each element of a tile. | Use `tl.where`, and combine masks with `&`. |
# | `&` binds more tightly than `<`. | Add brackets: `mask=live[:, None] & (i[None, :] < K)`. |
#
# ## Takeaways
#
# To write a chunked kernel for a new rule:
#
# 1. **Write the rule as a loop over tokens**, in PyTorch. That is your reference.
# 2. **Unroll it** from the state at a chunk's start, until no state in between is left.
# 3. **Find the factor on each path**, from the old state or a token, to an output or the new state. Keep every exponent
#    at or below zero. If the rule has several states, each has its own paths.
# 4. **Stack the tokens as rows**, so that each sum over tokens becomes a matmul. Try the formulas in PyTorch. Where a
#    side is a vector, use `tl.sum` in place of a matmul. It works along either axis, and so does `tl.cumsum`.
# 5. **Put them in the kernel's loop**: load, make the factors, store the outputs, and only then update the state.
# 6. **Check it** as above: outputs from `lab.unwritten`, awkward sizes, and `lab.assert_close` against your loop.
#    If that runs in `float64`, pass `dtype=torch.float32`, to say what the kernel should give.
#
# The interpreter runs some code that the compiler would refuse. So make your check a `@lab.exercise`, like the one
# that exercise 3 leaves open. Once the values are right, `attempt` also compiles the kernel for an H100, with no GPU.
#
# ## Exercises
#
# The first three are kernels, each with less help than the last. Their tensors are laid out as above, in `float32`, and
# their grid is `(B, H)`.
#
# **1.** In RetNet a head has the same decay at every token, so $g$ is `[H]`. Write a chunked kernel that finds only the
# final state, as a model might for a long prompt.


# %%
# The checker of exercise 1. Run it before the cell below.
@lab.exercise(hint="The last chunk has fewer than C tokens. How many times should the state fade there?")
def retnet_state(kernel):
    B, T, H, K, V = 2, 41, 2, 16, 32
    q, k, v, _, initial = random_inputs(B, T, H, K, V)
    g, final = k.new_tensor([-0.02, -0.3]), lab.unwritten(B, H, K, V)
    kernel[(B, H)](k, v, g, initial, final, T, H, K, V, C=16)
    lab.assert_close(final, linear_steps(v, q, k, g.expand(B, T, H), initial)[1], name="final")


# %% tags=["exercise"]
@jit
def my_state_kernel(
    k_ptr, v_ptr, g_ptr, initial_ptr, final_ptr, T, H, K: tl.constexpr, V: tl.constexpr, C: tl.constexpr
):
    b, h = tl.program_id(0), tl.program_id(1)
    i, j = tl.arange(0, K), tl.arange(0, V)
    state = (b * H + h) * K * V + i[:, None] * V + j[None, :]
    S = tl.load(initial_ptr + state)
    # For each chunk:
    # 1. Find its tokens' places, and which are live. Load k and v.
    # 2. Make z and tau from the head's decay, and update S.
    tl.store(final_ptr + state, S)


retnet_state.attempt(my_state_kernel)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# A chunk of $L$ tokens has $\tau = e^{L g}$ and $z_s = e^{(L - 1 - s)\, g}$. The trap is to take $L = C$ in the last
# chunk. Giving the missing tokens a decay of zero avoids it.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 1, in code
@jit
def retnet_kernel(k_ptr, v_ptr, g_ptr, initial_ptr, final_ptr, T, H, K: tl.constexpr, V: tl.constexpr, C: tl.constexpr):
    b, h = tl.program_id(0), tl.program_id(1)
    t, i, j = tl.arange(0, C), tl.arange(0, K), tl.arange(0, V)
    state = (b * H + h) * K * V + i[:, None] * V + j[None, :]
    S = tl.load(initial_ptr + state)
    for start in range(0, T, C):
        place, live = (b * T + start + t) * H + h, start + t < T
        k = tl.load(k_ptr + place[:, None] * K + i[None, :], mask=live[:, None], other=0)
        v = tl.load(v_ptr + place[:, None] * V + j[None, :], mask=live[:, None], other=0)
        g = tl.where(live, tl.load(g_ptr + h), 0)
        z, tau = tl.exp(tl.sum(g, axis=0) - tl.cumsum(g, axis=0)), tl.exp(tl.sum(g, axis=0))
        S = tau * S + tl.dot(tl.trans(k), z[:, None] * v, input_precision="ieee")
    tl.store(final_ptr + state, S)


retnet_state.verify(retnet_kernel)

# %% [markdown]
# **2.** Suppose that each token reads *first*, before the state fades or is written: $o_t = S_{t-1}^\top q_t$. Find the
# four factors, and write the kernel. The state starts at zero, and only $o$ is wanted.


# %%
# The checker of exercise 2. Run it before the cell below.
@lab.exercise(hint="Token t sees the decays up to step t − 1, and not its own write. G[t − 1] is G[t] less something.")
def read_first(kernel):
    B, T, H, K, V = 2, 41, 2, 16, 32
    (q, k, v, g, _), o = random_inputs(B, T, H, K, V), lab.unwritten(B, T, H, V)
    kernel[(B, H)](q, k, v, g, o, T, H, K, V, C=16)
    one_early, _ = linear_steps(v, q.roll(-1, dims=1), k, g, S=0)  # each query reads the state of the token before
    lab.assert_close(o, torch.cat([0 * v[:, :1], one_early[:, :-1]], dim=1), tolerance=1e-4, name="o")


# %% tags=["exercise"]
@jit
def my_read_first_kernel(q_ptr, k_ptr, v_ptr, g_ptr, o_ptr, T, H, K: tl.constexpr, V: tl.constexpr, C: tl.constexpr):
    # 1. Make the indices, and a state of zeros.
    # 2. For each chunk, load q, k, v and g, and make f, E, z and tau. Which of them change?
    # 3. Store o, and update the state.
    pass


read_first.attempt(my_read_first_kernel)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# The state is the same, so $z$ and $\tau$ stay. A path to $o_t$ now ends one step sooner, at $G_{t-1} = G_t - g_t$. So
# $f_t = \exp(G_{t-1})$, and $E_{ts} = \exp(G_{t-1} - G_s)$ if $s < t$. The diagonal has gone.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 2, in code
@jit
def read_first_kernel(q_ptr, k_ptr, v_ptr, g_ptr, o_ptr, T, H, K: tl.constexpr, V: tl.constexpr, C: tl.constexpr):
    b, h = tl.program_id(0), tl.program_id(1)
    t, i, j = tl.arange(0, C), tl.arange(0, K), tl.arange(0, V)
    S = tl.zeros([K, V], tl.float32)
    for start in range(0, T, C):
        place, live = (b * T + start + t) * H + h, start + t < T
        q = tl.load(q_ptr + place[:, None] * K + i[None, :], mask=live[:, None], other=0)
        k = tl.load(k_ptr + place[:, None] * K + i[None, :], mask=live[:, None], other=0)
        v = tl.load(v_ptr + place[:, None] * V + j[None, :], mask=live[:, None], other=0)
        g = tl.load(g_ptr + place, mask=live, other=0)
        G, whole = tl.cumsum(g, axis=0), tl.sum(g, axis=0)
        E = tl.where(t[:, None] > t[None, :], tl.exp((G - g)[:, None] - G[None, :]), 0)
        W = E * tl.dot(q, k.T, input_precision="ieee")
        o = tl.exp(G - g)[:, None] * tl.dot(q, S, input_precision="ieee") + tl.dot(W, v, input_precision="ieee")
        S = tl.exp(whole) * S + tl.dot(k.T, tl.exp(whole - G)[:, None] * v, input_precision="ieee")
        tl.store(o_ptr + place[:, None] * V + j[None, :], o, mask=live[:, None])


read_first.verify(read_first_kernel)

# %% [markdown]
# **3.** Give the state *momentum*, as an optimiser does. The writes go into a matrix $M$, which fades, and each step
# adds $M$ to the state. Both start at zero. Derive the chunked form, and write its kernel.
#
# $$
# M_t = e^{g_t}\, M_{t-1} + k_t\, v_t^\top, \qquad S_t = S_{t-1} + M_t, \qquad o_t = S_t^\top q_t .
# $$
#
# The checker is open this time. Copy it for any rule of your own.


# %% fold=false
@lab.exercise(hint="M is this chapter's state, with the same f and E. S at token t adds up M over the tokens to t.")
def momentum(kernel):
    B, T, H, K, V = 2, 41, 2, 16, 32
    q, k, v, g, _ = random_inputs(B, T, H, K, V)
    M, S, expected = k.new_zeros(B, H, K, V), k.new_zeros(B, H, K, V), []
    for t in range(T):
        M = g[:, t, :, None, None].exp() * M + k[:, t, :, :, None] * v[:, t, :, None, :]
        S = S + M
        expected.append((q[:, t, :, :, None] * S).sum(-2))
    o = lab.unwritten(B, T, H, V)
    kernel[(B, H)](q, k, v, g, o, T, H, K, V, C=16)
    lab.assert_close(o, torch.stack(expected, dim=1), tolerance=1e-4, name="o")


# %% tags=["exercise"]
@jit
def my_momentum_kernel(q_ptr, k_ptr, v_ptr, g_ptr, o_ptr, T, H, K: tl.constexpr, V: tl.constexpr, C: tl.constexpr):
    pass


momentum.attempt(my_momentum_kernel)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# The loop carries both matrices. We know that $M_r = f_r\, M + \sum_s E_{rs}\, k_s\, v_s^\top$, and $S_t$ is $S$ plus
# those for $r \le t$. So the factors that lead to $o_t$ are running sums of $f$, and of $E$ down its columns. Those
# that lead to $S'$ are the whole sums. The missing tokens of a short chunk would go on adding $M$ to $S$, so a kernel
# that returned its final state would have to mask them.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 3, in code
@jit
def momentum_kernel(q_ptr, k_ptr, v_ptr, g_ptr, o_ptr, T, H, K: tl.constexpr, V: tl.constexpr, C: tl.constexpr):
    b, h = tl.program_id(0), tl.program_id(1)
    t, i, j = tl.arange(0, C), tl.arange(0, K), tl.arange(0, V)
    M, S = tl.zeros([K, V], tl.float32), tl.zeros([K, V], tl.float32)
    for start in range(0, T, C):
        place, live = (b * T + start + t) * H + h, start + t < T
        q = tl.load(q_ptr + place[:, None] * K + i[None, :], mask=live[:, None], other=0)
        k = tl.load(k_ptr + place[:, None] * K + i[None, :], mask=live[:, None], other=0)
        v = tl.load(v_ptr + place[:, None] * V + j[None, :], mask=live[:, None], other=0)
        g = tl.load(g_ptr + place, mask=live, other=0)
        G, whole = tl.cumsum(g, axis=0), tl.sum(g, axis=0)
        f, E = tl.exp(G), tl.where(t[:, None] >= t[None, :], tl.exp(G[:, None] - G[None, :]), 0)
        W = tl.cumsum(E, axis=0) * tl.dot(q, k.T, input_precision="ieee")
        o = tl.dot(q, S, input_precision="ieee") + tl.dot(W, v, input_precision="ieee")
        o += tl.cumsum(f, axis=0)[:, None] * tl.dot(q, M, input_precision="ieee")
        S += tl.sum(f, axis=0) * M + tl.dot(k.T, tl.sum(E, axis=0)[:, None] * v, input_precision="ieee")
        M = tl.exp(whole) * M + tl.dot(k.T, tl.exp(whole - G)[:, None] * v, input_precision="ieee")
        tl.store(o_ptr + place[:, None] * V + j[None, :], o, mask=live[:, None])


momentum.verify(momentum_kernel)

# %% [markdown]
# **4.** In full GLA, $g_t$ has a number for each feature of the keys. What becomes of the formulas for $o$, $S'$ and
# $W$? Can $W$ still be made from matmuls, with no exponent above zero?
#
# <details markdown="1">
# <summary>Solution</summary>
#
# Now $f$ and $z$ have a number for each feature, so they must scale $q$ and $k$ themselves: $o = (f \odot q)\, S + W v$
# and $S' = \tau \odot S + (z \odot k)^\top v$, with $\tau$ a column. The trouble is
# $W_{ts} = \sum_i q_{ti}\, k_{si} \exp(G_{ti} - G_{si})$, whose factor cannot leave the sum. To make it a matmul we
# must split the factor, but we may do that at any token $m$: it is $\exp(G_t - G_m) \cdot \exp(G_m - G_s)$. If
# $s \le m \le t$, neither half is above 1. So one $m$ in the middle serves all the pairs that lie on both sides of it,
# and each half of the chunk is then the same problem again. [GLA](08_gla.py) makes a kernel of that.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 4, in code
def weights_by_halves(q, k, G):
    if (m := len(q) // 2) == 0:
        return q @ k.T
    W = torch.block_diag(weights_by_halves(q[:m], k[:m], G[:m]), weights_by_halves(q[m:], k[m:], G[m:]))
    W[m:, :m] = (q[m:] * (G[m:] - G[m]).exp()) @ (k[:m] * (G[m] - G[:m]).exp()).T
    return W


q, k, g = lab.randn(3, 64, 8)
G = (-5 * g.abs()).cumsum(0)
lab.assert_close(weights_by_halves(q, k, G), (q[:, None] * k * (G[:, None] - G).exp()).sum(-1).tril())

# %% [markdown]
# ## Where next
#
# You can now write a correct chunked kernel. The rest of the book makes such kernels general and fast.
#
# - For real inputs at full speed, read the rest of [part 1](../1_triton/02_packed_sequences.py), and then
#   [States for any input](03_states.py) and [The chunked kernel that ships](04_linear_attention.py).
# - For gradients, read [Back through the chunks](06_backward_form.py).
# - For a rule that also erases, see [the delta rule](../3_delta_rules/01_wy_representation.py).
#
# ## Sources
#
# - Weizhe Hua, Zihang Dai, Hanxiao Liu and Quoc Le mix quadratic attention within chunks with linear attention across
#   them, in [Transformer Quality in Linear Time](https://arxiv.org/abs/2202.10447).
# - The three forms, with a decay, are in [Retentive Network](https://arxiv.org/abs/2307.08621), by Yutao Sun and
#   others.
# - Tri Dao and Albert Gu call this chunked form SSD, in [Transformers are SSMs](https://arxiv.org/abs/2405.21060).
# - Songlin Yang and others chunk a decay for each feature, the problem of exercise 4, in
#   [Gated Linear Attention Transformers](https://arxiv.org/abs/2312.06635).

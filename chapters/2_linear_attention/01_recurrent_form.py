# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Linear attention, token by token
#
# **Needs:** [Start here](../1_triton/01_start_here.py).
#
# Softmax attention keeps the key and value of every past token, and looks through them all at each step. So each new
# token costs more than the last. *Linear attention* keeps one matrix of fixed size instead, and edits it as each token
# arrives. This chapter derives that edit, and runs it in a small kernel.

# %%
import torch
import triton.language as tl
from torch import Tensor

from fla_book import lab
from fla_book.runtime import jit

# %% [markdown]
# ## From attention to a state
#
# Take one head of one sequence. Token $t$ has a *query* $q_t$ and a *key* $k_t$, with $K$ features numbered $i$, and a
# *value* $v_t$, with $V$ features numbered $j$. Softmax attention averages the values so far, and weights each by how
# well its key matches the query:
#
# $$
# o_t = \frac{\sum_{s \le t} \exp(q_t \cdot k_s)\, v_s}{\sum_{s \le t} \exp(q_t \cdot k_s)} .
# $$
#
# The exponential ties $q_t$ to each $k_s$, so no part of the sum can be made before the query is known. Drop it. Drop
# the division too, as most models do, since they normalise the output afterwards. Vectors are columns, so the *outer
# product* $k\, v^\top$ is a $K \times V$ matrix, and $(q \cdot k)\, v$ is its transpose times $q$. Now the query can
# leave the sum:
#
# $$
# o_t = \sum_{s \le t} (q_t \cdot k_s)\, v_s = S_t^\top q_t, \qquad S_t = \sum_{s \le t} k_s\, v_s^\top .
# $$
#
# The *state* $S_t$ is all that we need of the past, and it is a running sum. Here are both sides for twelve tokens,
# with a row for each. `tril` keeps the pairs with $s \le t$.

# %%
q, k, v = lab.randn(3, 12, 4, dtype=torch.float64)
states = (k[:, :, None] * v[:, None, :]).cumsum(0)
lab.assert_close((q[:, :, None] * states).sum(1), (q @ k.T).tril() @ v)

# %% [markdown]
# Think of the state as a memory. Adding $k\, v^\top$ files a value under a key, and $S^\top q$ reads. If the keys have
# length one and are at right angles to each other, a key reads back exactly its own value.
#
# ## The recurrent form
#
# But only $K$ keys can be at right angles, and old entries would crowd the state for ever. So let it fade at each step,
# by a *factor* $e^{g_t}$. We call the logarithm $g_t$ the *decay*, and papers often call it a *gate*. A decay of 0
# keeps everything, and one of $-\infty$ keeps nothing. This is the **recurrent form**:
#
# $$
# S_t = e^{g_t}\, S_{t-1} + k_t\, v_t^\top, \qquad o_t = S_t^\top q_t .
# $$
#
# The state before the first token, $S_{-1}$, is the *initial state*, or zero. The one after the last token is the
# *final state*, from which a later call can go on. Models also multiply $o$ by a fixed *scale*, by default $K^{-1/2}$
# as in attention. We leave that out for now: think of it as part of $q$.

# %% tags=["figure"]
lab.draw_flow(
    "One step: the old state fades, an outer product is added, and the new state is read",
    [
        [lab.Step("the state before token t", 0, 5.8, 3)],
        [lab.Step("fade by exp(g)", 0, 5.8, inputs={2.9: ""}), lab.Step("write v under k", 6.2, 12)],
        [lab.Step("their sum: the state after token t", 0, 12, 3, {2.9: "", 9.1: ""})],
        [lab.Step("read with q, to get o", 3, 9, inputs={6: ""})],
    ],
)

# %% [markdown]
# Several models are this rule, and differ in where the decay comes from.
#
# | Model | Its decay |
# |---|---|
# | The first linear transformers | None. They also keep attention's division. |
# | RetNet | A constant for each head |
# | Mamba-2, where $q$, $k$ and $v$ are called $C$, $B$ and $X$ | One number for each head, computed from the token |
# | Gated linear attention, or GLA | One number for each row of the state, computed from the token |
#
# We take one number for each token and head, which fla calls *simple* GLA. That covers RetNet and Mamba-2.
# [Full GLA](08_gla.py) comes later.
#
# ## Reference
#
# The reference is the rule in a loop. Here $q$ and $k$ are `[B, T, H, K]`, $v$ is `[B, T, H, V]`, $g$ is `[B, T, H]`,
# and $S$ is `[B, H, K, V]`. It returns the output and the final state. The output has the shape of $v$, which is why
# $v$ comes first, and why the empty $v$ serves if there are no tokens.


# %% tags=["ops"] module="recurrences.linear.reference"
def linear_steps(v: Tensor, q: Tensor, k: Tensor, g: Tensor, S: Tensor) -> tuple[Tensor, Tensor]:
    tokens = zip(*(each.unbind(1) for each in (q, k, v, g)), strict=True)
    outputs = []
    for q_t, k_t, v_t, g_t in tokens:
        S = g_t[..., None, None].exp() * S + k_t[..., None] * v_t[..., None, :]
        outputs.append((q_t[..., None] * S).sum(-2))
    return torch.stack(outputs, dim=1) if outputs else v, S


# %% [markdown]
# ## The cost
#
# The write and the read each take a multiplication and an addition for every element of the state. So a step takes
# about $4 K V$ flops, however long the past is. A kernel can keep the state in *registers*, the threads' own storage
# on the SM. Then only the tokens pass through HBM, which is as little as we could hope for.
#
# Single steps are how a model generates text. But on a long sequence there are two troubles. No step has a matmul, so
# the tensor cores stay idle. And each step needs the one before, so any wait within a step is paid $T$ times over. The
# [next chapter](02_chunked_form.py) removes both.
#
# ## The kernel
#
# A *recurrent kernel* loops over the tokens of a sequence, one at a time. To write one we need three new things: the
# address of a token, tiles with two axes, and a loop.
#
# ### Where a token lies
#
# A kernel sees a tensor as one flat row of numbers. In a contiguous tensor the last index runs fastest. So first come
# the features of one head, then the token's other heads, then the next token, and at last the next sequence.

# %% tags=["figure"]
lab.draw_boxes(
    "Three tokens, each with two heads of four features, as they lie in memory",
    {
        "Tokens, for H = 2 and K = 4": [lab.Boxes([f"t = {t}" for t in range(3)], width=8)],
        "Their heads": [lab.Boxes([f"h = {place % 2}"], place % 2, width=4) for place in range(6)],
        "Their places": [lab.Boxes([place], place % 2, width=4) for place in range(6)],
        "The features' offsets": [lab.Boxes(range(4 * place, 4 * place + 4), place % 2) for place in range(6)],
    },
)

# %% [markdown]
# Number the heads of all the tokens in that order, and call the number a *place*. Head $h$ of token $t$ of sequence $b$
# has the place $(bT + t)\, H + h$. One place serves every tensor: the decay is element `place` of $g$, the key begins
# at `place * K`, and the value at `place * V`.

# %%
B, T, H, K = 2, 3, 2, 4
k, (b, t, h) = lab.randn(B, T, H, K), (1, 2, 0)
place = (b * T + t) * H + h
lab.assert_close(k.flatten()[place * K + torch.arange(K)], k[b, t, h])

# %% [markdown]
# ### Tiles with two axes
#
# Tiles broadcast as tensors do. If `i` numbers the rows and `j` the columns, then `i[:, None]` is a column,
# `j[None, :]` is a row, and `i[:, None] * V + j[None, :]` is the $K \times V$ tile of a matrix's offsets. A load from
# those gives a tile of the same shape.
#
# Broadcasting also does the arithmetic. The outer product is `k[:, None] * v[None, :]`. To read, we scale row $i$ of
# the state by $q_i$, and add up the rows with `tl.sum`, whose `axis` is PyTorch's `dim`. Here is a read by itself.


# %%
@jit
def read_kernel(q_ptr, S_ptr, o_ptr, K: tl.constexpr, V: tl.constexpr):
    i, j = tl.arange(0, K), tl.arange(0, V)
    q = tl.load(q_ptr + i)  # [K]
    S = tl.load(S_ptr + i[:, None] * V + j[None, :])  # [K, V]
    tl.store(o_ptr + j, tl.sum(q[:, None] * S, axis=0))  # [V]


q, S, o = lab.randn(4), lab.randn(4, 8), torch.empty(8, device=lab.DEVICE)
read_kernel[(1,)](q, S, o, K=4, V=8)
lab.assert_close(o, S.T @ q)

# %% [markdown]
# ### A loop that carries the state
#
# Programs run in no fixed order, so they cannot share out the tokens of a sequence. But sequences and heads are
# independent. So we launch a grid with two axes, `(B, H)`, and each program takes one head through all its tokens.
#
# Python's `for` works in a kernel, and its bound need not be a `tl.constexpr`. A tile that is assigned before the loop,
# and again inside it, is *carried* from one turn to the next. It must keep its shape and its dtype. That tile is our
# state. A load from a single address, as for `g`, gives a single number.
#
# To keep it short, this kernel takes only `float32`, with $K$ and $V$ powers of two, and indexes in 32 bits.


# %%
@jit
def first_recurrent_kernel(
    q_ptr, k_ptr, v_ptr, g_ptr, initial_ptr, o_ptr, final_ptr, T, H, K: tl.constexpr, V: tl.constexpr
):
    b, h = tl.program_id(0), tl.program_id(1)
    i, j = tl.arange(0, K), tl.arange(0, V)
    state = (b * H + h) * K * V + i[:, None] * V + j[None, :]
    S = tl.load(initial_ptr + state)
    for t in range(T):
        place = (b * T + t) * H + h
        q = tl.load(q_ptr + place * K + i)
        k = tl.load(k_ptr + place * K + i)
        v = tl.load(v_ptr + place * V + j)
        g = tl.load(g_ptr + place)

        S = tl.exp(g) * S + k[:, None] * v[None, :]
        tl.store(o_ptr + place * V + j, tl.sum(q[:, None] * S, axis=0))
    tl.store(final_ptr + state, S)


# %% [markdown]
# ## Checks
#
# The sizes all differ, so that one cannot stand in for another. The decays are slow, so that the initial state still
# matters at the last token. `lab.unwritten` makes room for an output, and marks it, so that `lab.assert_close` can name
# any element that the kernel left out.

# %%
B, T, H, K, V = 2, 9, 3, 4, 8
q, k, v = lab.randn(B, T, H, K), lab.randn(B, T, H, K), lab.randn(B, T, H, V)
g, initial = -lab.randn(B, T, H).sigmoid() / 8, lab.randn(B, H, K, V)
o, final = lab.unwritten(B, T, H, V), lab.unwritten(B, H, K, V)
first_recurrent_kernel[(B, H)](q, k, v, g, initial, o, final, T, H, K, V)

expected_o, expected_final = linear_steps(v, q, k, g, initial)
lab.assert_close(o, expected_o, name="o")
lab.assert_close(final, expected_final, name="final")

# %% [markdown]
# Mind the order: the state fades *before* the write. Fading after it would also shrink the token's own key, by its own
# factor. With no decay, nothing would show the mistake.

# %%
first_recurrent_kernel[(B, H)](q, k * g[..., None].exp(), v, g, initial, o, final, T, H, K, V)
with lab.rejected():
    lab.assert_close(o, expected_o, name="o")

# %% [markdown]
# ## Takeaways
#
# - Without the softmax, attention's whole past sums to one $K \times V$ state for each head.
# - A step fades the state, writes $v$ under $k$, and reads with $q$.
# - A token's place is $(bT + t)\, H + h$. Times a tensor's width, it gives the offset of that token's features.
# - What is independent goes in the grid. What must wait goes in a loop, which carries the state as a tile.
#
# ## Exercises
#
# **1.** When a model generates, each call brings one token. Write a kernel for that, which updates the state in place.
# The tensors are as above with no $T$ axis, and the grid is `(B, H)`.
#
# This time $K$ and $V$ are not powers of two, so the tiles have larger sides, `BK` and `BV`, and need masks. Masks
# broadcast too, and combine with `&`. With `other=0`, `tl.load` gives zeros where its mask is false.


# %%
# The checker of exercise 1. Run it before the cell below.
@lab.exercise(hint="Offsets use K and V, not BK and BV. The sum runs over all BK rows: what do the last ones hold?")
def one_step(kernel):
    B, H, K, V = 2, 3, 12, 20
    q, k, v = lab.randn(B, 1, H, K), lab.randn(B, 1, H, K), lab.randn(B, 1, H, V)
    g, S, o = -lab.randn(B, 1, H).sigmoid(), lab.randn(B, H, K, V), lab.unwritten(B, H, V)
    expected_o, expected_S = linear_steps(v, q, k, g, S)
    kernel[(B, H)](q, k, v, g, S, o, H, K, V, BK=16, BV=32)
    lab.assert_close(o, expected_o[:, 0], name="o")
    lab.assert_close(S, expected_S, name="S")


# %% tags=["exercise"]
@jit
def my_step_kernel(q_ptr, k_ptr, v_ptr, g_ptr, S_ptr, o_ptr, H, K, V, BK: tl.constexpr, BV: tl.constexpr):
    # 1. Find the place, which is also the number of the state, and the state's offsets and mask.
    # 2. Load q, k, v, g and S.
    # 3. Fade, write and read. Store S and o.
    pass


one_step.attempt(my_step_kernel)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# The rows beyond $K$ take part in the sum, so they must load as zeros. No other program reads that state, so we may
# write in place. But on a GPU two of our own threads may hold the same element, so `tl.debug_barrier()` lets all read
# first.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 1, in code
@jit
def one_step_kernel(q_ptr, k_ptr, v_ptr, g_ptr, S_ptr, o_ptr, H, K, V, BK: tl.constexpr, BV: tl.constexpr):
    place, i, j = tl.program_id(0) * H + tl.program_id(1), tl.arange(0, BK), tl.arange(0, BV)
    state, inside = place * K * V + i[:, None] * V + j[None, :], (i[:, None] < K) & (j[None, :] < V)
    q = tl.load(q_ptr + place * K + i, mask=i < K, other=0)
    k = tl.load(k_ptr + place * K + i, mask=i < K, other=0)
    v = tl.load(v_ptr + place * V + j, mask=j < V, other=0)
    S = tl.exp(tl.load(g_ptr + place)) * tl.load(S_ptr + state, mask=inside, other=0) + k[:, None] * v[None, :]
    tl.store(o_ptr + place * V + j, tl.sum(q[:, None] * S, axis=0), mask=j < V)
    tl.debug_barrier()
    tl.store(S_ptr + state, S, mask=inside)


one_step.verify(one_step_kernel)

# %% [markdown]
# **2.** With $K = V = 128$, after how many tokens do softmax attention's `bfloat16` keys and values take more room than
# a `float32` state?
#
# <details markdown="1">
# <summary>Solution</summary>
#
# A state takes 128 × 128 × 4 bytes, which is 64 KB. A token's key and value take 512 bytes. They meet at 128 tokens.
#
# </details>
#
# ## Sources
#
# - Angelos Katharopoulos, Apoorv Vyas, Nikolaos Pappas and François Fleuret show that linear attention is a recurrence,
#   in [Transformers are RNNs](https://arxiv.org/abs/2006.16236).
# - The constant decay is from [Retentive Network](https://arxiv.org/abs/2307.08621), by Yutao Sun and others.
# - Mamba-2 is from [Transformers are SSMs](https://arxiv.org/abs/2405.21060), by Tri Dao and Albert Gu.
# - GLA is from [Gated Linear Attention Transformers](https://arxiv.org/abs/2312.06635), by Songlin Yang, Bailin Wang,
#   Yikang Shen, Rameswar Panda and Yoon Kim. fla's
#   [note on simple GLA](https://github.com/fla-org/flash-linear-attention/blob/main/fla/ops/simple_gla/README.md)
#   compares the two decays.

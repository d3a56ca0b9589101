# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Back through the chunks
#
# **Needs:** [Linear attention, by chunks](02_chunked_form.py).
#
# A recurrence's gradient needs the states in reverse order, and there are too many to keep. For linear attention that
# is no trouble, and the backward pass needs almost nothing new: three of its gradients are the forward kernel again,
# with the arguments exchanged, and for two of them with time reversed. Only the decay's takes some thought.

# %%
import torch
import triton.language as tl

from fla_book import lab
from fla_book.checks.recurrences.linear.forward import factors, linear_chunk
from fla_book.ops.recurrences.linear.reference import linear_steps
from fla_book.runtime import jit

# %% [markdown]
# ## The same recurrence, in reverse
#
# Here is a chunk again. As before, the scale is left out.
#
# $$
# \begin{aligned}
# o &= f \odot (q\, S) + (E \odot q\, k^\top)\, v, \\
# S' &= \tau\, S + k^\top (z \odot v) .
# \end{aligned}
# $$
#
# We are given $do$, and the gradient $dS'$ that the next chunk hands back. Two rules are enough. For a matmul
# $c = a\, b$, we have $da = dc\, b^\top$ and $db = a^\top dc$. And if $c = m \odot a$, then $da = m \odot dc$.
#
# Begin with $v$ and $S$. Each appears once in each line, so each gradient has two terms:
#
# $$
# \begin{aligned}
# dv &= z \odot (k\, dS') + (E^\top \odot k\, q^\top)\, do, \\
# dS &= \tau\, dS' + q^\top (f \odot do) .
# \end{aligned}
# $$
#
# Compare these with the forward. *They are the same two lines*, with $k$ as the query, $q$ as the key, $do$ as the
# value, and $dS'$ as the state. Time runs backwards: the state goes from later chunks to earlier ones, $f$ and $z$
# change places, and $E$ is transposed.
#
# Now $q$ and $k$. The weights $W = E \odot q\, k^\top$ multiply $v$, so $dW = do\, v^\top$, and the gradient of
# $q\, k^\top$ is $E \odot dW$. That gives the second term of each line below. The first terms come from $q\, S$ and
# from $k^\top (z \odot v)$.
#
# $$
# \begin{aligned}
# dq &= f \odot (do\, S^\top) + (E \odot do\, v^\top)\, k, \\
# dk &= z \odot (v\, dS'^\top) + (E^\top \odot v\, do^\top)\, q .
# \end{aligned}
# $$
#
# These are linear attention too. Their states are $S^\top$ and $dS'^\top$. Exchanging key and value writes $v\, k^\top$
# in place of $k\, v^\top$, and so builds just those transposes. Each row of this table is therefore one *run* of the
# same kernel.
#
# | Result | Query | Key | Value | State | Direction |
# |---|---|---|---|---|---|
# | $o$ | $q$ | $k$ | $v$ | $S$ | Forwards |
# | $dq$ | $do$ | $v$ | $k$ | $S^\top$ | Forwards |
# | $dv$ | $k$ | $q$ | $do$ | $dS$ | Backwards |
# | $dk$ | $v$ | $do$ | $q$ | $dS^\top$ | Backwards |
#
# A backward run carries $dS$, and what one chunk leaves is the $dS'$ of the chunk before it. Each run makes its own
# states as it goes, so none has to be kept. In the check below, $dS'$ is `dS_next`.

# %%
shapes = (4, 3), (6, 4), (6, 4), (6, 3), (6, 1)
S, q, k, v, g = inputs = [lab.randn(*shape, dtype=torch.float64).requires_grad_() for shape in shapes]
do, dS_next = torch.randn_like(v), torch.randn_like(S)
dS, dq, dk, dv, dg = torch.autograd.grad(linear_chunk(*inputs), inputs, (do, dS_next))

f, E, z, tau = factors(g)
lab.assert_close(z * (k @ dS_next) + (E.T * (k @ q.T)) @ do, dv)
lab.assert_close(tau * dS_next + q.T @ (f * do), dS)
lab.assert_close(linear_chunk(S.T, do, v, k, g)[0], dq)
lab.assert_close(z * (v @ dS_next.T) + (E.T * (v @ do.T)) @ q, dk)

# %% [markdown]
# ## A first backward kernel
#
# Here are the lines for $dv$, $dk$ and $dS$, in the style of our [first chunked kernel](02_chunked_form.py). The loop
# starts at the last chunk, from the gradient of the final state, and ends with that of the initial one. It needs no
# state from the forward pass. Nor does it make $dq$, which runs the other way.
#
# `dS` holds $dS'$ until the line that updates it. `Wt` is $W^\top$, and `Zt` is $E^\top \odot v\, do^\top$, which has
# nothing to do with $z$.


# %%
@jit
def first_backward_kernel(
    q_ptr, k_ptr, v_ptr, g_ptr, do_ptr, dfinal_ptr, dk_ptr, dv_ptr, dinitial_ptr, T, H, K: tl.constexpr, V: tl.constexpr
):
    C: tl.constexpr = 16
    b, h = tl.program_id(0), tl.program_id(1)
    t, i, j = tl.arange(0, C), tl.arange(0, K), tl.arange(0, V)
    state = (b * H + h) * K * V + i[:, None] * V + j[None, :]
    dS = tl.load(dfinal_ptr + state)
    for c in range(tl.cdiv(T, C) - 1, -1, -1):
        place, live = (b * T + c * C + t) * H + h, c * C + t < T
        keys, values, mask = place[:, None] * K + i[None, :], place[:, None] * V + j[None, :], live[:, None]
        q, k = tl.load(q_ptr + keys, mask=mask, other=0), tl.load(k_ptr + keys, mask=mask, other=0)
        v, do = tl.load(v_ptr + values, mask=mask, other=0), tl.load(do_ptr + values, mask=mask, other=0)
        g = tl.load(g_ptr + place, mask=live, other=0)

        G, whole = tl.cumsum(g, axis=0), tl.sum(g, axis=0)
        f, z, tau = tl.exp(G)[:, None], tl.exp(whole - G)[:, None], tl.exp(whole)
        Et = tl.where(t[None, :] >= t[:, None], tl.exp(G[None, :] - G[:, None]), 0)  # E, transposed

        Wt, Zt = Et * tl.dot(k, q.T, input_precision="ieee"), Et * tl.dot(v, do.T, input_precision="ieee")
        dv = z * tl.dot(k, dS, input_precision="ieee") + tl.dot(Wt, do, input_precision="ieee")
        dk = z * tl.dot(v, dS.T, input_precision="ieee") + tl.dot(Zt, q, input_precision="ieee")
        dS = tau * dS + tl.dot(q.T, f * do, input_precision="ieee")
        tl.store(dv_ptr + values, dv, mask=mask)
        tl.store(dk_ptr + keys, dk, mask=mask)
    tl.store(dinitial_ptr + state, dS)


# %% [markdown]
# We check it against autograd of the token loop, with a random upstream gradient for both of its results.

# %%
B, T, H, K, V = 2, 41, 2, 16, 32
shapes = (B, T, H, K), (B, T, H, V), (B, H, K, V)
keys, values, initial = leaves = [lab.randn(*shape).requires_grad_() for shape in shapes]
queries, decays = lab.randn(B, T, H, K), -lab.randn(B, T, H).sigmoid() / 8
upstream, ours = (torch.randn_like(values), torch.randn_like(initial)), [lab.unwritten(*shape) for shape in shapes]
first_backward_kernel[(B, H)](queries, keys, values, decays, *upstream, *ours, T, H, K, V)
expected = torch.autograd.grad(linear_steps(values, queries, keys, decays, initial), leaves, upstream)
for name, actual, right in zip(("dk", "dv", "dinitial"), ours, expected, strict=True):
    lab.assert_close(actual, right, name=name)

# %% [markdown]
# That kernel makes $dv$ and $dk$ together. But $k\, dS'$ sums down the columns of the state, and $v\, dS'^\top$ along
# its rows, so a program needs all of it. For heads of 256 that is all the registers of an SM. So
# [the next chapter](07_linear_attention_backward.py) ships separate runs. Each sums only down the columns of its own
# state, so several programs can take a few columns each.
#
# ## The decay's gradient
#
# Each factor is the exponential of a sum of decays, namely those of the steps on its path. For example,
# $E_{ts} = \exp(g_{s+1} + \dots + g_t)$. An exponential is its own derivative, so for the decay of any step $r$,
#
# $$
# \frac{\partial E_{ts}}{\partial g_r} = E_{ts} \quad \text{if } s < r \le t,
# $$
#
# and 0 otherwise. By the chain rule, each step on the path receives the same amount, $E_{ts}\, dE_{ts}$. Call that the
# path's *share*. Since $E_{ts}$ puts $E_{ts}\, (q_t \cdot k_s)\, v_s$ into $o_t$, we have
# $dE_{ts} = (q_t \cdot k_s)\, (do_t \cdot v_s)$. The other factors go the same way. In the table, $(q\, S)_t$ is row
# $t$ of $q\, S$.
#
# | Factor | Its share | Goes to $g_r$ if | In code |
# |---|---|---|---|
# | $E_{ts}$ | $W_{ts}\, (do_t \cdot v_s)$ | $s < r \le t$ | `pairs` |
# | $f_t$ | $f_t\, (q\, S)_t \cdot do_t$ | $r \le t$ | `reads` |
# | $z_s$ | $z_s\, (k\, dS')_s \cdot v_s$ | $s < r$ | `writes` |
# | $\tau$ | $\tau \sum_{ij} S_{ij}\, dS'_{ij}$ | Always | `through` |
#
# So $dg_r$ is the sum of the shares of all the paths that *cross* step $r$. For the pairs, that is a rectangle.

# %% tags=["figure"]
lab.draw_boxes(
    "The pairs that cross step 3 are those in rows 3 and below, and in columns 0 to 2",
    {
        "Row t, column s: the pairs that cross step 3" if t == 0 else " " * t: [
            lab.Boxes([f"{t}, {s}" if s <= t else ""], 1 if s < 3 <= t else None) for s in range(6)
        ]
        for t in range(6)
    },
)

# %%
pairs, through = E * (q @ k.T) * (do @ v.T), tau * (S * dS_next).sum()
reads, writes = (f * (q @ S) * do).sum(1), (z * (k @ dS_next) * v).sum(1)
for r in range(6):
    lab.assert_close(pairs[r:, :r].sum() + reads[r:].sum() + writes[:r].sum() + through[0], dg[r])

# %% [markdown]
# ### A shortcut that fails
#
# There is a much shorter way to $dg$. Take a sequence with no states in or out. Then $q_t \cdot dq_t$ is the sum of the
# shares of the paths that end at token $t$, and $k_t \cdot dk_t$ is the same for the paths that begin there. Of the
# paths that end at $r$ or later, take away those that also begin at $r$ or later, and only the crossing ones are left:
#
# $$
# dg_r = \sum_{t \ge r} (q_t \cdot dq_t - k_t \cdot dk_t) .
# $$
#
# That is true, and passes with slow decays. But it gets a small number as the difference of two large ones. When the
# decay is strong, the paths that cross are faint, and rounding errors are all that is left. Worse, many models compute
# $g = -e^x$. Then $dx = g\, dg$, so a strong decay also magnifies those errors.
#
# Below, `lab.evaluate_exactly` is `lab.evaluate` in `float64`.


# %%
def stateless(q, k, v, g):
    return linear_steps(v, q, k, g, S=0)[0]


def assert_short_cut_matches(decay):
    inputs = dict(zip("qkv", lab.randn(3, 1, 16, 8, 8), strict=True)) | {"g": lab.randn(1, 16, 8).fill_(decay)}
    do = [torch.randn_like(inputs["v"])]
    _, dq, dk, _, _ = lab.evaluate(stateless, inputs, do).values()
    dg = (inputs["q"] * dq - inputs["k"] * dk).sum(-1).flip(1).cumsum(1).flip(1)
    lab.assert_close(dg, lab.evaluate_exactly(stateless, inputs, do)["gradient of g"], dtype=torch.float32)


assert_short_cut_matches(-0.1)
with lab.rejected():
    assert_short_cut_matches(-15)

# %% [markdown]
# ## Takeaways
#
# - Differentiate the chunk's matrix formulas, and not the single steps. Two rules for matmuls are enough.
# - The backward of linear attention is linear attention, once forwards and twice in reverse.
# - A decay's gradient is the sum of the shares of the paths that cross it. Add those up, and do not get them by
#   subtracting.
#
# ## Exercises
#
# **1.** With no initial state, what is $dg_0$, the gradient of a sequence's very first decay?
#
# <details markdown="1">
# <summary>Solution</summary>
#
# Exactly zero. No token comes before step 0, so the only paths that cross it begin in the initial state. The shortcut
# gives it the rounding errors of the whole sequence.
#
# </details>
#
# **2.** Write a kernel for $dg$. It is given the states, so the chunks do not depend on each other, and each of `N`
# whole chunks gets a program: the grid is `(N,)`. The tensors are `float32`. `q` and `k` are `[N, C, K]`, `v` and `do`
# are `[N, C, V]`, `g` and `dg` are `[N, C]`, and $S$ and $dS'$ are `[N, K, V]`.


# %%
# The checker of exercise 2. Run it before the cell below.
@lab.exercise(hint="With reverse=True, tl.cumsum sums from row r down. Of that row, keep only the columns before r.")
def decay_gradient(kernel):
    N, C, K, V = 2, 16, 16, 32
    (q, k), (v, do), (S, dS) = lab.randn(2, N, C, K), lab.randn(2, N, C, V), lab.randn(2, N, K, V)
    g, dg = (-lab.randn(N, C).sigmoid() / 8).requires_grad_(), lab.unwritten(N, C)
    kernel[(N,)](q, k, v, g, do, S, dS, dg, K, V, C)
    (expected,) = torch.autograd.grad(linear_chunk(S, q, k, v, g[..., None]), g, (do, dS))
    lab.assert_close(dg, expected, tolerance=1e-4, name="dg")


# %% tags=["exercise"]
@jit
def my_decay_kernel(
    q_ptr, k_ptr, v_ptr, g_ptr, do_ptr, S_ptr, dS_ptr, dg_ptr, K: tl.constexpr, V: tl.constexpr, C: tl.constexpr
):
    n, t, i, j = tl.program_id(0), tl.arange(0, C), tl.arange(0, K), tl.arange(0, V)
    place, state = n * C + t, n * K * V + i[:, None] * V + j[None, :]
    keys, values = place[:, None] * K + i[None, :], place[:, None] * V + j[None, :]
    # 1. Load the tiles, and make f, E, z and tau.
    # 2. Make the four kinds of share.
    # 3. For all the steps at once, add up the shares that cross. Store dg.


decay_gradient.attempt(my_decay_kernel)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# Let row $r$ of a $C \times C$ tile stand for step $r$. A column $s < r$ holds what begins at token $s$ and crosses
# $r$: its write, and its pairs from row $r$ down. Any other column holds that token's read. So one `tl.where` and one
# sum along the rows do it all, and nothing is subtracted.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 2, in code
@jit
def decay_kernel(
    q_ptr, k_ptr, v_ptr, g_ptr, do_ptr, S_ptr, dS_ptr, dg_ptr, K: tl.constexpr, V: tl.constexpr, C: tl.constexpr
):
    n, t, i, j = tl.program_id(0), tl.arange(0, C), tl.arange(0, K), tl.arange(0, V)
    place, state = n * C + t, n * K * V + i[:, None] * V + j[None, :]
    keys, values = place[:, None] * K + i[None, :], place[:, None] * V + j[None, :]
    q, k, v, do = tl.load(q_ptr + keys), tl.load(k_ptr + keys), tl.load(v_ptr + values), tl.load(do_ptr + values)
    g, S, dS = tl.load(g_ptr + place), tl.load(S_ptr + state), tl.load(dS_ptr + state)
    G, whole = tl.cumsum(g, axis=0), tl.sum(g, axis=0)
    E = tl.where(t[:, None] >= t[None, :], tl.exp(G[:, None] - G[None, :]), 0)

    pairs = E * tl.dot(q, k.T, input_precision="ieee") * tl.dot(do, v.T, input_precision="ieee")
    reads = tl.exp(G) * tl.sum(tl.dot(q, S, input_precision="ieee") * do, axis=1)
    writes = tl.exp(whole - G) * tl.sum(tl.dot(k, dS, input_precision="ieee") * v, axis=1)
    begun = tl.cumsum(pairs, axis=0, reverse=True) + writes[None, :]
    crossing = tl.where(t[None, :] < t[:, None], begun, reads[None, :])
    tl.store(dg_ptr + place, tl.sum(crossing, axis=1) + tl.exp(whole) * tl.sum(S * dS))


decay_gradient.verify(decay_kernel)

# %% [markdown]
# ## Sources
#
# - Angelos Katharopoulos and Apoorv Vyas find $dq$ going forwards, and $dk$ and $dv$ going backwards, with no decay and
#   no kept states, in `causal_product_cpu.cpp` of [fast-transformers](https://github.com/idiap/fast-transformers).
# - [fla](https://github.com/fla-org/flash-linear-attention) makes such passes by chunks, with a decay, in
#   `fla/ops/gla/fused_chunk.py`.

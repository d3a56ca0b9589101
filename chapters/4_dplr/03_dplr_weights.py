# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Two readers and two writers
#
# **Needs:** [GLA: a decay for each feature](../2_linear_attention/08_gla.py);
# [The DPLR rule, token by token](01_dplr_recurrent.py).
#
# Token by token, RWKV-7's rule is too slow to train with, so we give it a chunked form. This chapter has the algebra,
# and a first kernel. The next three have [the helpers](04_dplr_tiles.py) of the kernel that ships,
# [its forward pass](05_dplr_rule.py) and [its backward](06_dplr_backward.py).

# %%
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from fla_book import lab
from fla_book.checks.recurrences.halves import level_masks
from fla_book.ops.common.numerics import matmul
from fla_book.ops.recurrences.dplr.reference import fused_recurrent_dplr_delta_rule_ref
from fla_book.runtime import jit

# %% [markdown]
# ## The rule is linear attention, twice over
#
# Here is the DPLR rule again. The decay $w_t$ is a column, with a number for each of the state's $K$ rows, so
# $e^{w_t} \odot S$ multiplies each row by its factor. The output's scale is left out, as part of $q$.
#
# $$
# \begin{aligned}
# u_t &= S_{t-1}^\top a_t, \\
# S_t &= e^{w_t} \odot S_{t-1} + b_t\, u_t^\top + k_t\, v_t^\top, \\
# o_t &= S_t^\top q_t .
# \end{aligned}
# $$
#
# Suppose for a moment that someone told us every $u_t$. Then nothing here would be new. Each token *reads* the state
# twice, with $a$ and with $q$. It *writes* twice, with $b$ and with $k$. And in between, the state fades.

# %% tags=["figure"]
events = [("a", 0), ("fade", 2), ("b, k", 1), ("q", 0)]
lab.draw_boxes(
    "Each token reads with a, lets the state fade, writes with b and k, and reads with q",
    {
        "What happens to the state, in order. Blue reads, and orange writes." if t == 0 else " " * t: [
            lab.Boxes([f"token {t}"]),
            *(lab.Boxes([name], colour) for name, colour in events),
        ]
        for t in range(3)
    },
)

# %% [markdown]
# So take a chunk of $C$ tokens, and put its two kinds of reader in one matrix of $2C$ rows, one above the other. We
# call that a *stack*, and mark it with a hat. Do the same for the writers, for the values that they write, and for what
# the readers get.
#
# $$
# \hat q = \begin{bmatrix} a \\ q \end{bmatrix}, \quad
# \hat k = \begin{bmatrix} b \\ k \end{bmatrix}, \quad
# \hat v = \begin{bmatrix} u \\ v \end{bmatrix}, \quad
# \hat o = \begin{bmatrix} u \\ o \end{bmatrix} .
# $$
#
# This is [linear attention](../2_linear_attention/02_chunked_form.py) with queries $\hat q$, keys $\hat k$ and
# values $\hat v$. Its one oddity is that $u$ is both an output and a value.
#
# ### The factors
#
# As in that chapter, we must find the factor on each kind of path. A factor is the exponential of the sum of the decays
# on the path, so what we need to know is which steps a path crosses. Here *step* $r$ means the moment at which token
# $r$ fades the state.
#
# We write that down in two matrices of zeros and ones, with a row for each row of a stack and a column for each step.
# They are named after the factors $f$ and $z$ that they will give. They are not GLA's $F$, or the $Z$ of the delta
# rule's backward.
#
# - $F$ marks the steps *from* the chunk's start to a reader. For $a_t$ these are $r < t$, and for $q_t$ they are
#   $r \le t$.
# - $Z$ marks the steps from a writer to the chunk's end. For both $b_s$ and $k_s$ these are $r > s$.


# %% tags=["figure"]
def marked(name, steps, colour):
    return [lab.Boxes([name]), *(lab.Boxes([int(r in steps)], colour if r in steps else None) for r in range(3))]


lab.draw_boxes(
    "F marks the steps before each reader, and Z the steps after each writer",
    {
        "Three tokens: F on the left, Z on the right" if row == 0 else " " * row: [
            *marked("aq"[row // 3] + sub, range(row % 3 + row // 3), 0),
            lab.GAP,
            *marked("bk"[row // 3] + sub, range(row % 3 + 1, 3), 1),
        ]
        for row, sub in enumerate("₀₁₂" * 2)
    },
)

# %% [markdown]
# Let $w$ be the $C \times K$ matrix of the chunk's decays, with a row for each step. Multiplying it by $F$ or $Z$ adds
# up the decays of the marked steps. So the factors of the paths that touch a state are
#
# $$
# \begin{aligned}
# f &= \exp(F w), \\
# z &= \exp(Z w), \\
# \tau &= \exp\Big(\sum_r w_r\Big).
# \end{aligned}
# $$
#
# Now $f$ and $z$ are $2C \times K$, like the stacks that they scale, and $\tau$ is a column with a number for each row
# of the state.
#
# That leaves the intra-chunk paths, from a writer to a reader. From here on, $t$ and $s$ number the rows of the stacks.
# The mask $M_{ts}$ is 1 if reader $t$ comes after writer $s$. A $q$ sees the writers of its own token and the earlier
# ones, and an $a$ sees only the earlier ones. That is the pattern of $F$, so $M$ is two copies of $F$ side by side, one
# for the $b$ and one for the $k$.
#
# A path crosses the steps that lie both before its reader and after its writer, which is where $F_{tr}\, Z_{sr}$ is 1.
# So its factor for feature $i$ is
#
# $$
# E_{tsi} = \exp\Big(\sum_r F_{tr}\, Z_{sr}\, w_{ri}\Big),
# $$
#
# and the weight of the pair is a dot product in which each feature has its own factor:
#
# $$
# W_{ts} = M_{ts} \sum_i \hat q_{ti}\, E_{tsi}\, \hat k_{si} .
# $$


# %% tags=["ops"] module="recurrences.dplr.weights"
def spans(C: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """F and Z: for each row of a stack, the steps before it reads, and those after it writes."""
    ones = like.new_ones(C, C)
    return torch.cat([ones.tril(-1), ones.tril()]), torch.cat([ones.triu(1), ones.triu(1)])


def causal(C: int, like: Tensor) -> Tensor:
    """M: whether a reader comes after a writer."""
    return spans(C, like)[0].tile(1, 2) > 0


def weights_by_definition(q_hat: Tensor, k_hat: Tensor, w: Tensor) -> Tensor:
    F, Z = spans(w.shape[0], w)
    E = ((F[:, None] * Z) @ w).exp()
    return causal(w.shape[0], w) * (q_hat[:, None] * E * k_hat).sum(-1)


# %% [markdown]
# ### The chunk
#
# With these, the formulas of linear attention hold again. Since $f$ and $z$ now differ from feature to feature, they
# must scale $\hat q$ and $\hat k$ before the matmuls, and not the results:
#
# $$
# \begin{aligned}
# \hat o &= (f \odot \hat q)\, S + W \hat v, \\
# S' &= \tau \odot S + (z \odot \hat k)^\top \hat v .
# \end{aligned}
# $$
#
# But nobody has told us $u$. So look at the top half of the first line, which says what $u$ is. $W$ has four quarters,
# one for each kind of reader with each kind of writer. Call the top two $W_{ab}$ and $W_{ak}$, and the top half of $f$
# likewise $f_a$:
#
# $$
# u = \underbrace{(f_a \odot a)\, S + W_{ak}\, v}_{y} + W_{ab}\, u .
# $$
#
# An $a$ sees only earlier tokens, so $W_{ab}$ is zero on and above its diagonal. This is the triangular system
# $(I + A)\, u = y$ of [the WY representation](../3_delta_rules/01_wy_representation.py), with $A = -W_{ab}$, and its
# solution is $u = X y$ for $X = (I + A)^{-1}$. So a chunk finds $y$, solves for $u$ by the UT transform, and is then
# linear attention.


# %% tags=["ops"] module="recurrences.dplr.weights"
def dplr_chunk(S: Tensor, q_hat: Tensor, k_hat: Tensor, v: Tensor, w: Tensor, weigh: Any) -> tuple[Tensor, Tensor]:
    """The stacked output, and the next state. `weigh` makes W."""
    C = w.shape[-2]
    F, Z = spans(C, w)
    f, z, tau, W = (F @ w).exp(), (Z @ w).exp(), w.sum(-2).exp()[..., None], weigh(q_hat, k_hat, w)
    old = (f * q_hat) @ S
    y = old[..., :C, :] + W[..., :C, C:] @ v
    u = torch.linalg.solve_triangular(-W[..., :C, :C], y, upper=False, unitriangular=True)
    v_hat = torch.cat([u, v], dim=-2)
    return old + W @ v_hat, tau * S + (z * k_hat).mT @ v_hat


# %% [markdown]
# Let us hold that against the recurrence, on six tokens. The example is in `float64`, with a state of 4 × 3.


# %% fold="The example" tags=["checks"] module="recurrences.dplr.weights"
def chunk_example(C: int = 6) -> tuple[Tensor, ...]:
    """S, the stacks of readers and of writers, v and w."""
    shapes = (4, 3), (2 * C, 4), (2 * C, 4), (C, 3), (C, 4)
    S, q_hat, k_hat, v, w = (lab.randn(*shape, dtype=torch.float64) for shape in shapes)
    return S, q_hat / 2, k_hat / 2, v, -w.sigmoid()


# %%
S, q_hat, k_hat, v, w = chunk_example()
o_hat, S_next = dplr_chunk(S, q_hat, k_hat, v, w, weights_by_definition)

(a, q), (b, k) = q_hat.chunk(2), k_hat.chunk(2)
one_head = [each[None, :, None] for each in (q, k, v, a, b, w)]
o, final = fused_recurrent_dplr_delta_rule_ref(*one_head, 1.0, S[None, None], output_final_state=True)
lab.assert_close(o_hat[6:], o[0, :, 0])
lab.assert_close(S_next, final[0, 0])

# %% [markdown]
# ## Making W a matmul
#
# Everything in a chunk is a matmul, except $W$. [As for GLA](../2_linear_attention/08_gla.py#By-chunks), we must
# *split* $E_{tsi}$ into a part that belongs to the reader and a part that belongs to the writer. GLA always goes by
# halves, which we will call the *slow way*. But RWKV-7's decays are *bounded*, which means not too far below zero. For
# those there is a *fast way*, which splits only once.
#
# ### One split, for bounded decays
#
# If the writer comes first, then every step is before the reader or after the writer, and just the steps between them
# are both. So $F_{tr} + Z_{sr} = 1 + F_{tr} Z_{sr}$. Multiply this by $w_{ri}$, sum over the steps, and take the
# exponential. The left side becomes $f_{ti}\, z_{si}$ and the right side $\tau_i\, E_{tsi}$, so
#
# $$
# E_{tsi} = \frac{f_{ti}\, z_{si}}{\tau_i} = \frac{f_{ti}}{\sqrt{\tau_i}} \cdot \frac{z_{si}}{\sqrt{\tau_i}} .
# $$
#
# To divide by $\sqrt\tau$ is to take half of every decay out of the exponent, so it costs nothing: we take $\frac12$
# from every entry of $F$ and $Z$. We name the two scaled stacks after their parts, so $\mathit{fq}$ and $\mathit{zk}$
# are each a single matrix.
#
# $$
# \begin{aligned}
# \mathit{fq} &= \exp\big((F - \tfrac12)\, w\big) \odot \hat q, \\
# \mathit{zk} &= \exp\big((Z - \tfrac12)\, w\big) \odot \hat k, \\
# W &= M \odot \mathit{fq}\; \mathit{zk}^\top .
# \end{aligned}
# $$


# %% tags=["ops"] module="recurrences.dplr.weights"
def weights_by_one_split(q_hat: Tensor, k_hat: Tensor, w: Tensor) -> Tensor:
    F, Z = spans(w.shape[-2], w)
    fq, zk = ((F - 0.5) @ w).exp() * q_hat, ((Z - 0.5) @ w).exp() * k_hat
    return torch.where(causal(w.shape[-2], w), fq @ zk.mT, 0)


# %%
lab.assert_close(weights_by_one_split(q_hat, k_hat, w), weights_by_definition(q_hat, k_hat, w))

# %% [markdown]
# The same two stacks serve for the state, if we give the $\sqrt\tau$ back on the other side of the matmul:
# $(f \odot \hat q)\, S$ is $\mathit{fq}\, (\sqrt\tau \odot S)$, and $(z \odot \hat k)^\top \hat v$ is
# $\sqrt\tau \odot \mathit{zk}^\top \hat v$.
#
# The price is that the factors now go above 1. They lie between $\sqrt\tau$ and $1 / \sqrt\tau$, which is why we shared
# $\tau$ evenly. RWKV-7's decays are never below −0.61, so in 32 tokens they reach $e^{\pm 10}$ at most. That is nothing
# to `float32` or `bfloat16`, which go up to $e^{88}$. Stronger decays need the slow way.
#
# ### By halves, for any decay
#
# [GLA's levels](../2_linear_attention/08_gla.py#Sub-chunks,-and-halves) serve stacks too. At each level a token either
# reads or writes. So one stack $x$ holds $a$ and $q$ for the readers, and $b$ and $k$ for the writers. A mask $L$
# marks the steps that its factors cross. Each half of $L$ is what GLA called $M$, except that an $a$ does not cross its
# own step.
#
# The faded stack is $\exp(L w) \odot x$. Its product with its own transpose has the level's pairs in all four quarters
# of $W$. The pairs within one token belong to no level, and have no decay. So we start from $\hat q\, \hat k^\top$,
# and let each level overwrite its pairs. Our six tokens need three levels.


# %%
def stack_masks(level, w):
    """For stacks: which rows read, L, and which pairs are served."""
    reads, crossed, served = level_masks(level, w)
    return reads.tile(2, 1), torch.cat([crossed - crossed.diag().diag(), crossed]), served.tile(2, 2)


for decays in (w, 1000 * w):
    W = q_hat @ k_hat.T
    for level in range(3):
        reads, L, served = stack_masks(level, decays)
        faded = (L @ decays).exp() * torch.where(reads, q_hat, k_hat)
        W = torch.where(served, faded @ faded.T, W)
    lab.assert_close(causal(6, w) * W, weights_by_definition(q_hat, k_hat, decays))

# %% [markdown]
# A chunk of 32 has five levels, each with two matmuls and a tile of exponentials. The kernel that ships has both ways,
# and chooses for each chunk.

# %% [markdown]
# ## One chunk, in order
#
# A kernel cannot cheaply take half of a tile, so we use only whole ones. Pad $v$ to a stack with zeros in its *top*
# half, and $X$ to $2C \times 2C$ with zeros outside its top left quarter. With one split, a chunk is then four lines:
#
# $$
# \begin{aligned}
# \hat o &\leftarrow \mathit{fq}\, (\sqrt\tau \odot S) + W v, \\
# u &\leftarrow X \hat o, \\
# \hat o &\leftarrow \hat o + W u, \\
# S &\leftarrow \tau \odot S + \sqrt\tau \odot \mathit{zk}^\top (u + v) .
# \end{aligned}
# $$
#
# After the first line, the top half of $\hat o$ is the system's $y$. The second makes $u$ from that, with zeros in its
# *bottom* half, so that $u + v$ is the stack $\hat v$. The third adds what the readers get from $u$. The same lines
# serve a chunk that goes by halves. There $\mathit{fq}$ and $\mathit{zk}$ have the plain $f$ and $z$ in them, and 1
# stands in place of $\sqrt\tau$.

# %% tags=["figure"]
lab.draw_flow(
    "The weights and the inverse need only the chunk's inputs; the rest waits for the state",
    [
        [lab.Step("Scale the stacks", 0, 6, 0, {1: "q̂", 3: "k̂", 5: "w"})],
        [lab.Step("Weigh the pairs", 0, 3.6, 0, {1.8: "fq, zk"})],
        [lab.Step("Invert", 0, 1.8, 0, {0.9: "W"})],
        [lab.Step("Solve for u, read o, write S′", 0, 10, 1, {0.9: "X", 2.7: "W", 4.6: "fq, zk", 7.3: "v", 9: "S"})],
    ],
)

# %% [markdown]
# ## A first kernel
#
# One program takes one head through whole chunks, in `float32`, with decays that allow one split. In the code, `root`
# is $\sqrt\tau$, and `F` and `Z` have $\frac12$ taken from every entry. `row` numbers a stack's rows, and `t` is a
# row's token. `top` is 1 in the top half. It picks the pointers to $a$ and $b$ there, and `t - top` stops an $a$ one
# token short of its $q$.
#
# It finds $X$ in the simplest way. The inverse obeys $X = I + W_{ab}\, X$, in which a row depends only on the rows
# above it. So each time that we apply this, one more row becomes right. The padding lets $W$ stand for $W_{ab}$.


# %%
@jit
def first_chunk_kernel(inputs, initial_ptr, o_ptr, final_ptr, T, K: tl.constexpr, V: tl.constexpr, C: tl.constexpr):
    q_ptr, k_ptr, v_ptr, a_ptr, b_ptr, w_ptr = inputs
    row, r, i, j = tl.arange(0, 2 * C)[:, None], tl.arange(0, C), tl.arange(0, K), tl.arange(0, V)
    t, top = row % C, row < C
    F, Z = tl.where(r <= t - top, 0.5, -0.5), tl.where(r > t, 0.5, -0.5)
    S = tl.load(initial_ptr + i[:, None] * V + j)
    for start in range(0, T, C):
        keys, values = (start + t) * K + i, (start + t) * V + j
        q_hat, k_hat = tl.load(tl.where(top, a_ptr, q_ptr) + keys), tl.load(tl.where(top, b_ptr, k_ptr) + keys)
        v, w = tl.load(v_ptr + values, mask=~top, other=0), tl.load(w_ptr + (start + r[:, None]) * K + i)

        fq = tl.exp(tl.dot(F, w, input_precision="ieee")) * q_hat
        zk = tl.exp(tl.dot(Z, w, input_precision="ieee")) * k_hat
        W = tl.where(t.T <= t - top, tl.dot(fq, zk.T, input_precision="ieee"), 0)
        root, X = tl.exp(tl.sum(w, axis=0) / 2)[:, None], tl.zeros_like(W)
        for _ in range(C):
            X = tl.where(top, (row == row.T) + tl.dot(W, X, input_precision="ieee"), 0)

        o_hat = tl.dot(fq, root * S, input_precision="ieee") + tl.dot(W, v, input_precision="ieee")
        u = tl.dot(X, o_hat, input_precision="ieee")
        o_hat += tl.dot(W, u, input_precision="ieee")
        S = root * root * S + root * tl.dot(zk.T, u + v, input_precision="ieee")
        tl.store(o_ptr + values, o_hat, mask=~top)
    tl.store(final_ptr + i[:, None] * V + j, S)


(q, k, a, b, w), v, S = lab.randn(5, 1, 48, 1, 16) / 5, lab.randn(1, 48, 1, 32), lab.randn(1, 1, 16, 32)
tokens, o, final = (q, k, v, a, b, -w.abs()), lab.unwritten(*v.shape), lab.unwritten(*S.shape)
first_chunk_kernel[(1,)](tokens, S, o, final, T=48, K=16, V=32, C=16)
for ours, exact in zip((o, final), fused_recurrent_dplr_delta_rule_ref(*tokens, 1.0, S, True), strict=True):
    lab.assert_close(ours, exact)

# %% [markdown]
# ## Takeaways
#
# - The DPLR rule is linear attention on stacks of two readers and two writers, with a triangular system to find $u$.
# - A factor is the exponential of a mask times the decays, so the tensor cores can do its sums.
# - Bounded decays need only one split between the reader and the writer. Going by halves takes any.
# - Padding with zeros lets every step be a matmul of whole tiles.
#
# ## Exercises
#
# **1.** The gated delta rule is [a DPLR rule](01_dplr_recurrent.py#The-rules-that-it-contains), with $a = -e^g\, k$,
# and with $\beta\, k$ for both writers. Why did [its chunks](../3_delta_rules/03_delta_rule.py) need no stacks?
#
# <details markdown="1">
# <summary>Solution</summary>
#
# Its two writers are the same vector, so they can write $u + v$ together, and $\beta\, (u + v)$ is what we called the
# correction. The left and right halves of $W$ are then equal, which leaves one $C \times C$ matrix for each reader. The
# one for $a$ comes from $k\, k^\top$, and gave us $A$. The one for $q$ comes from $q\, k^\top$, and gave us that
# chapter's $W$.
#
# </details>
#
# **2.** Make the two quarters of $W$ that $b$ writes, $W_{ab}$ and $W_{qb}$, with no stacks. Take the running sums of
# the decays from `tl.cumsum`, and split once. The inputs are `[T, K]`, and each result is `[chunks, C, C]`. There is a
# program for each chunk of 32, and the last is short: take its missing tokens as zeros. Some features have decays of
# about −3.3. Why can you not split at the chunk's start, into $f$ and $z / \tau$?


# %%
# The checker of exercise 2. Run it before the cell below.
@lab.exercise(hint="Take half of the total from each running sum. An a has not seen its own token's decay or write.")
def two_quarters(kernel):
    q, a, b, w = padded = lab.randn(4, 96, 16)
    w[:] = -0.6 * w.sigmoid() - 3 * (torch.arange(16, device=lab.DEVICE) < 4)
    padded[:, 75:] = 0
    W_ab, W_qb = lab.unwritten(2, 3, 32, 32)
    kernel[(3,)](*(each[:75].clone() for each in padded), W_ab, W_qb, 75, K=16, C=32)
    chunks = padded.double().split(32, dim=1)
    W = torch.stack([weights_by_definition(torch.cat([a, q]), torch.cat([b, b]), w) for q, a, b, w in chunks]).float()
    lab.assert_close(W_qb, W[:, 32:, :32], tolerance=1e-4, name="W_qb")
    lab.assert_close(W_ab, W[:, :32, :32], tolerance=1e-4, name="W_ab")


# %% tags=["exercise"]
@jit
def my_quarters_kernel(q_ptr, a_ptr, b_ptr, w_ptr, W_ab_ptr, W_qb_ptr, T, K: tl.constexpr, C: tl.constexpr):
    c, t, s = tl.program_id(0), tl.arange(0, C)[:, None], tl.arange(0, C)[None, :]
    at, live, pair = (c * C + t) * K + tl.arange(0, K), c * C + t < T, (c * C + t) * C + s
    # Load the four tiles from `at`, where they are `live`. Scale q, a and b by their factors.
    # Multiply with `matmul(x, y.T, tl.float32)`, mask, and store at `pair`.


two_quarters.attempt(my_quarters_kernel)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# The last writer's factor would be $1 / \tau$, which overflows once the total is below −88. The even split reaches only
# about $e^{53}$. It too makes infinities, in the pairs whose reader comes *first*. That is why the mask must be a
# `where`, and not a multiplication.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 2, in code
@jit
def quarters_kernel(q_ptr, a_ptr, b_ptr, w_ptr, W_ab_ptr, W_qb_ptr, T, K: tl.constexpr, C: tl.constexpr):
    c, t, s = tl.program_id(0), tl.arange(0, C)[:, None], tl.arange(0, C)[None, :]
    at, live, pair = (c * C + t) * K + tl.arange(0, K), c * C + t < T, (c * C + t) * C + s
    q, a = tl.load(q_ptr + at, mask=live, other=0), tl.load(a_ptr + at, mask=live, other=0)
    b, w = tl.load(b_ptr + at, mask=live, other=0), tl.load(w_ptr + at, mask=live, other=0)
    G = tl.cumsum(w, axis=0) - tl.sum(w, axis=0)[None, :] / 2
    fq, fa, zb = tl.exp(G) * q, tl.exp(G - w) * a, tl.exp(-G) * b
    tl.store(W_ab_ptr + pair, tl.where(s < t, matmul(fa, zb.T, tl.float32), 0))
    tl.store(W_qb_ptr + pair, tl.where(s <= t, matmul(fq, zb.T, tl.float32), 0))


two_quarters.verify(quarters_kernel)

# %% [markdown]
# ## Sources
#
# - Johan Sokrates Wind's
#   [`wind_rwkv`](https://github.com/johanwind/wind_rwkv/blob/main/wind_rwkv/rwkv7/triton_bighead.py) keeps the quarters
#   of $W$ apart, and splits at a chunk's start.
# - [fla](https://github.com/fla-org/flash-linear-attention/tree/main/fla/ops/generalized_delta_rule) derives the WY
#   representation for this rule, and has the four quarters of $W$ as four matrices. Given a bound on the decays it also
#   splits once, at the chunk's middle token.

# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # GLA: a decay for each feature
#
# **Needs:** [The backward pass that ships](07_linear_attention_backward.py).
#
# So far a head forgets everything at one speed. *Gated linear attention*, or GLA, gives each row of the state a decay
# of its own. The recurrence barely changes, but the chunked form loses the step that made it cheap. This chapter finds
# another, which [KDA](../3_delta_rules/10_kda.py) will use too, and writes the forward pass.

# %%
import math
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from fla_book import lab
from fla_book.checks.common.inputs import BF16, FP16, FP32
from fla_book.checks.recurrences.linear.forward import DECAYS, assert_outputs_match, attention_inputs, with_decays
from fla_book.ops.common.memory import load, slot_and_channels, store_if_wanted
from fla_book.ops.common.numerics import matmul, operand_dtype
from fla_book.ops.common.varlen import count_sequences, each_sequence, find_chunk, sequence_bounds
from fla_book.ops.recurrences.arguments import default_scale
from fla_book.ops.recurrences.chunks import chunk_rows, load_rows, store_rows
from fla_book.ops.recurrences.decay import clamp_decay
from fla_book.ops.recurrences.driver import Chain, Outputs, plan_chunks, run_chunks
from fla_book.ops.recurrences.segments import Plan
from fla_book.ops.recurrences.states import (
    allocate_outputs,
    boundary,
    count_boundaries,
    returned_state,
    starting_state,
    state_tile,
    turned,
)
from fla_book.ops.recurrences.tiles import Tiles, is_tuned, tile_side
from fla_book.runtime import accumulator, accumulator_dtype, architecture, jit

# %% [markdown]
# ## The problem
#
# The decay $g_t$ is now a column of $K$ numbers, and $e^{g_t} \odot S$ multiplies each row of the state by its factor:
#
# $$
# S_t = e^{g_t} \odot S_{t-1} + k_t\, v_t^\top, \qquad o_t = S_t^\top q_t .
# $$
#
# So one head can keep a name for a page in some rows, while others hold only the last few words. The GLA Transformer is
# built of this rule, and Kimi Linear and RWKV-7 have the same kind of decay.

# %% tags=["figure"]
lab.draw_boxes(
    "What is left of one write after 0 to 7 steps, in three rows of one state",
    {f"g = {g}": [lab.Boxes([f"{math.exp(g * age):.2f}" for age in range(8)], 1, width=2)] for g in (-0.01, -0.3, -2)},
)

# %% [markdown]
# The reference is linear attention's, with one axis more on `g`. This time the kernels will take its
# [groups of heads](03_states.py#Reference) too. Each head of $v$ still has its own decay and its own state.


# %% tags=["ops"] module="recurrences.linear.gla.reference"
def gla_steps(v: Tensor, q: Tensor, k: Tensor, g: Tensor, S: Tensor) -> tuple[Tensor, Tensor]:
    tokens = zip(*(each.unbind(1) for each in (q, k, v, g)), strict=True)
    outputs = []
    for q_t, k_t, v_t, g_t in tokens:
        S = g_t[..., None].exp() * S + k_t[..., None] * v_t[..., None, :]
        outputs.append((q_t[..., None] * S).sum(-2))
    return torch.stack(outputs, dim=1) if outputs else v, S


# %% tags=["api"] module="recurrences.linear.gla.reference"
def chunk_gla_ref(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_gla` in plain PyTorch, one token at a time."""
    S = starting_state(k, v, turned(initial_state, state_v_first), cu_seqlens)
    q, k = (each.to(S.dtype).repeat_interleave(v.shape[2] // max(k.shape[2], 1), dim=2) for each in (q, k))
    o, S = each_sequence(gla_steps, [v.to(S.dtype), q, k, g.to(S.dtype)], S, cu_seqlens)
    return (default_scale(scale, k.shape[3]) * o).to(v.dtype), returned_state(S, output_final_state, state_v_first)


# %% [markdown]
# ## By chunks
#
# The [factors](02_chunked_form.py) keep their meanings, and each gains an axis for the features. With $G$ the running
# sum of $g$ in the chunk, $f = e^G$ leads from the state to a token. Likewise $z$ leads from a token to the next state,
# and $\tau$ from state to state. They now scale $q$ and $k$ *before* the matmuls:
#
# $$
# o = (f \odot q)\, S + W v, \qquad S' = \tau \odot S + (z \odot k)^\top v .
# $$
#
# The trouble is $W$. The factor between a writer $s$ and a reader $t$ used to stand outside their dot product. Now it
# is inside:
#
# $$
# W_{ts} = \sum_i q_{ti}\, e^{G_{ti} - G_{si}}\, k_{si} \quad \text{for } s \le t .
# $$
#
# As it stands, that is an exponential for each pair and each feature, and no matmul. But the exponential of a
# difference is a quotient, so $W$ is the lower triangle of $(f \odot q)\,(k / f)^\top$. This is the *factored form*.
#
# ## A first kernel
#
# Here it is for one head, in `float32`, with chunks of 16 that divide the length.


# %%
@jit
def first_gla_kernel(q_ptr, k_ptr, v_ptr, g_ptr, o_ptr, T, D: tl.constexpr):
    t, i = tl.arange(0, 16), tl.arange(0, D)
    S = tl.zeros([D, D], tl.float32)
    for start in range(0, T, 16):
        at = (start + t[:, None]) * D + i[None, :]
        q, k, v, g = tl.load(q_ptr + at), tl.load(k_ptr + at), tl.load(v_ptr + at), tl.load(g_ptr + at)
        G, whole = tl.cumsum(g, axis=0), tl.sum(g, axis=0)
        fq, zk = tl.exp(G) * q, tl.exp(whole[None, :] - G) * k
        W = tl.where(t[:, None] >= t[None, :], tl.dot(fq, (tl.exp(-G) * k).T, input_precision="ieee"), 0)
        tl.store(o_ptr + at, tl.dot(fq, S, input_precision="ieee") + tl.dot(W, v, input_precision="ieee"))
        S = tl.exp(whole)[:, None] * S + tl.dot(zk.T, v, input_precision="ieee")


def try_first_kernel(g):
    q, k, v = lab.randn(3, *g.shape)
    o = torch.empty_like(v)
    first_gla_kernel[(1,)](q, k, v, g, o, 48, 16)
    lab.assert_close(o, chunk_gla_ref(q, k, v, g, scale=1)[0])


try_first_kernel(-lab.randn(1, 48, 1, 16).sigmoid())

# %% [markdown]
# It has [the flaw that we met before](02_chunked_form.py#Adding-a-decay): $1 / f$ overflows at $e^{88}$. Sixteen decays
# of −6 pass that. In a chunk of 64, which the tensor cores prefer, −1.4 is enough.

# %%
with lab.rejected():
    try_first_kernel(torch.full((1, 48, 1, 16), -6.0, device=lab.DEVICE))

# %% [markdown]
# ## Sub-chunks, and halves
#
# The factored form *splits* each path at the chunk's start: it goes back from the writer to there, and then forward to
# the reader. Going back is what overflows. A split that lies *between* the two is safe, since both parts then fade.
#
# No point lies between all pairs. The usual cure is to cut the chunk into *sub-chunks* of 16 tokens. Pairs in different
# sub-chunks split at a border between them, and get a matmul. Pairs within one are left to the slow definition.
#
# But the cure can be applied to itself. The middle of a chunk serves every pair with the writer in the first half and
# the reader in the second. The middle of each half serves half of what remains, and so on down to single tokens. We
# call these *levels*. Level $l$ cuts the chunk into runs of $2^l$ tokens, and pairs them off. The second run of each
# pair reads the first, and their paths split at the border. Here is the level that serves each pair of eight tokens,
# with the writers from left to right.

# %% tags=["figure"]
lab.draw_boxes(
    "Each pair of a reader and an earlier writer is served by one level",
    {
        f"reader {t}": [lab.Boxes([str((t ^ s).bit_length() - 1)], (t ^ s).bit_length() - 1) for s in range(t)]
        for t in range(1, 8)
    },
)

# %% [markdown]
# A pair's level is the highest bit in which its tokens' numbers differ. The reader has that bit set, and the writer
# has it clear. So at each level a token has just one role, and needs just one factor:
#
# - A reader's goes from the start of its run up to itself.
# - A writer's goes from after itself to the end of its run.
#
# At level 1, then, writer 0 crosses step 1, and reader 3 crosses steps 2 and 3. Together that is their whole path.
#
# We mark the steps that a factor crosses in a matrix $M$ of zeros and ones, with a row for each token. The factors are
# then $F = \exp(M g)$, and the level's weights are its share of $(F \odot q)\,(F \odot k)^\top$. On the diagonal a
# token reads its own write, with no decay at all.


# %% tags=["checks"] module="recurrences.halves"
def level_masks(level: int, like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For a chunk with a row for each token: which tokens read, M, and which pairs are served, in either order."""
    t = torch.arange(like.shape[-2], device=like.device)[:, None]
    s, reads = t.T, (t >> level) % 2 == 1
    same_run, paired_runs = t >> level == s >> level, (t >> level) ^ 1 == s >> level
    M = same_run & torch.where(reads, s <= t, s > t)
    return reads, M.to(like.dtype), paired_runs


def weights_by_halves(q: Tensor, k: Tensor, g: Tensor) -> Tensor:
    W = torch.diag_embed((q * k).sum(-1))
    for level in range((q.shape[-2] - 1).bit_length()):
        reads, M, served = level_masks(level, g)
        F = (M @ g).exp()
        W = W + torch.where(reads & served, (F * q) @ (F * k).mT, 0)
    return W


# %%
q, k, logits = lab.randn(3, 8, 5, dtype=torch.float64)
G = -logits.exp().cumsum(0)
by_definition = (q[:, None] * (G[:, None] - G[None, :]).exp() * k[None, :]).sum(-1).tril()
lab.assert_close(weights_by_halves(q, k, -logits.exp()), by_definition)

# %% [markdown]
# Nothing here divides, and no running sum is subtracted from another. So a decay of −700 cannot swamp its mild
# neighbours, as it would in $G_t - G_s$. The work is the same for every input, with no slow case to detect.
#
# ## The cost
#
# A chunk of 64 has six levels. With $f$ and $z$, that is 8 exponentials for each token and feature, where the
# definition averages 32. It is also 14 matmuls of $64 \times 64 \times K$, eight for the sums and six for the pairs.
#
# That is too much to put in a chain, whose links wait for each other. But none of it needs the state. So a *weights
# kernel* takes all the chunks at once, reads $q$, $k$ and $g$, and writes $f \odot q$, $z \odot k$, $W$ and $\tau$. The
# chain reads those and $v$, and writes $o$. We count with heads of 128, and every input in 16 bits. Then $W$ is half a
# pass, and there are ten passes for a floor of five. With 8,192 tokens and 32 heads, a pass takes an H100 22 µs. So if
# HBM is the limit, we should take 0.22 ms.
#
# ## The kernels that ship
#
# ### The factors
#
# $M g$ is a matmul, so $g$ has to be an operand. In `bfloat16` it would have 8 bits, and a factor near $e^{-4}$ would
# be off by up to 1.6%. `float16` is as fast and has 11 bits, and `clamp_decay` keeps $g$ within its range. For
# inputs that are more precise than `bfloat16`, we do not round $g$ at all. We also change to base 2, which is the GPU's
# own. Only $\tau$ is applied again and again, so it alone is always summed without rounding.


# %% tags=["ops"] module="recurrences.halves"
@jit
def as_summand(g: tl.tensor, DOT: tl.constexpr) -> tl.tensor:
    """Clamped decays, in base 2, and in the dtype in which `fade` sums them."""
    return (g * 1.4426950408889634).to(tl.float16 if DOT == tl.bfloat16 else g.dtype)  # 1 / ln 2


# %% [markdown]
# The next two helpers are only for the compiler. A matmul leaves its result spread over the threads in a *layout* of
# its own. A tile that we build from indices starts in another, and Triton would move each mask across through shared
# memory, two bytes at a time. But a tile takes the layout of any result that it meets in an elementwise operation. So
# `beside` lets it meet one, in a choice that always goes the same way. That result's values are never used.


# %% tags=["ops"] module="recurrences.halves"
@jit
def beside(x: tl.tensor, result: tl.tensor) -> tl.tensor:
    """`x`, spread over the threads as this result of a matmul is. The choice is folded away after that is settled."""
    return tl.where(tl.arange(0, result.shape[0])[:, None] >= 0, x, result.to(x.dtype))


@jit
def as_matrix(mask: tl.tensor, layout_of: tl.tensor, DOT: tl.constexpr) -> tl.tensor:
    """Zeros and ones, as an operand. `layout_of` is any square result of a matmul."""
    return beside(tl.where(mask, 1.0, 0.0), layout_of).to(DOT)


# %% [markdown]
# The rest is `level_masks` and one round of `weights_by_halves`. `fade` is $\exp(M g)$, `crosses` is $M$, and `serves`
# marks a level's pairs. It marks both triangles, and we discard the upper one at the end.


# %% tags=["ops"] module="recurrences.halves"
@jit
def fade(M: tl.tensor, summands: tl.tensor, layout_of: tl.tensor) -> tl.tensor:
    """For each token and feature, the factor over the steps that the token's row of M marks."""
    return tl.exp2(matmul(as_matrix(M, layout_of, summands.dtype), summands, summands.dtype))


@jit
def is_reader(t: tl.tensor, level: tl.tensor) -> tl.tensor:
    return (t >> level) & 1 == 1


@jit
def crosses(t: tl.tensor, r: tl.tensor, level: tl.tensor) -> tl.tensor:
    """M: whether token t's factor at this level crosses step r."""
    within = (1 << level) - 1
    return (t >> level == r >> level) & ((r & within <= t & within) == is_reader(t, level))


@jit
def serves(t: tl.tensor, s: tl.tensor, level: tl.tensor) -> tl.tensor:
    """Whether this level serves the pair, in either order."""
    return (t >> level) ^ 1 == s >> level


@jit
def level_pairs(readers: tl.tensor, writers: tl.tensor, level: tl.tensor, DOT: tl.constexpr) -> tl.tensor:
    """This level's weights, from tiles that hold its factors. Above the diagonal, the roles are swapped."""
    t = tl.arange(0, readers.shape[0])
    return tl.where(serves(t[:, None], t[None, :], level), matmul(readers, writers.T, DOT), 0)


# %% [markdown]
# ### The tiles
#
# The features do not meet until the sum in $W$, so a program can take them a block at a time, and its registers do not
# depend on $K$. On the tuned shapes we unroll the levels. With the level a constant, each mask comes to a few tests of
# bits. Elsewhere we keep the loop, which compiles sooner. Heads of 256 by 512 are tuned too, since they are the default
# of fla's GLA model.


# %% tags=["ops"] module="recurrences.halves"
def halves_are_tuned(k: Tensor, v: Tensor) -> bool:
    has_wide_heads = (k.shape[3], v.shape[3]) == (256, 512) and architecture(v) == "sm90"
    return v.dtype == torch.bfloat16 and (is_tuned(k, v) or has_wide_heads)


def halves_chain_tiles(k: Tensor, v: Tensor) -> Tiles:
    BK = tile_side(k.shape[3])
    if halves_are_tuned(k, v):
        return Tiles(64, BK, 64, stages=3 if BK <= 128 else 1, warps=4)
    row_bytes = BK * operand_dtype(v).itemsize
    C = 32 if row_bytes <= 256 else 16
    return Tiles(C, BK, tile_side(v.shape[3], C), stages=2 if row_bytes <= 512 else 1, warps=2)


def halves_constants(k: Tensor, v: Tensor, block: int) -> dict[str, Any]:
    """For a kernel whose programs each take one chunk, and at most `block` features at a time."""
    (_, _, H, _), K, C = v.shape, k.shape[3], halves_chain_tiles(k, v).C
    levels, is_fast = C.bit_length() - 1, halves_are_tuned(k, v)
    sizes = {"GROUP": max(H // max(k.shape[2], 1), 1), "H": H, "K": K, "C": C, "LEVELS": levels}
    if is_fast:
        return sizes | {"BK": block, "UNROLL": levels, "ACC": accumulator(v.dtype), "num_warps": 4}
    return sizes | {"BK": tile_side(K, 32), "UNROLL": 1, "ACC": accumulator(v.dtype), "num_warps": 2}


def allocate_tau(k: Tensor, v: Tensor, cu_seqlens: Tensor | None, C: int) -> Tensor:
    """A row for each boundary and head, however the sequences may be cut into segments."""
    most_segments = count_sequences(v, cu_seqlens) + v.shape[0] * v.shape[1] // C
    shape = count_boundaries(v, most_segments, C), v.shape[2], k.shape[3]
    return v.new_empty(shape, dtype=accumulator_dtype(v.dtype))


# %% [markdown]
# ### All that needs no state
#
# A chunk's $\tau$ is filed under the number of the boundary before it. The chain has the usual names for what it reads,
# so in `Faded`, `q` is $f \odot q$ with the scale, and `k` is $z \odot k$. `own` is the diagonal of $W$.
# `chunk_at` is the last chapter's `own_chunk`, for groups of `GROUP` heads.
#
# A compiler likes to *hoist* what does not change out of a loop, and to keep it in registers. Here that would be a
# crowd of masks, which would spill. `disable_licm` makes it work them out afresh in each round.


# %% tags=["ops"] module="recurrences.linear.gla.forward"
class GlaInputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor


class Faded(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    W: Tensor
    tau: Tensor


class ChunkAt(NamedTuple):
    rows: Any
    key_rows: Any  # in q and k, which have a head for each group
    number: Any  # of the boundary before the chunk
    is_empty: Any


@jit
def chunk_at(
    index: tl.tensor,
    cu_seqlens: tl.tensor,
    N: tl.tensor,
    T: tl.tensor,
    GROUP: tl.constexpr,
    H: tl.constexpr,
    C: tl.constexpr,
) -> ChunkAt:
    """One of the `slots * H` pairs of a chunk and a head."""
    n, _, start, end = find_chunk(index // H, cu_seqlens, N, T, C)
    h = index % H
    rows, key_rows = chunk_rows(start, end, h, H, C), chunk_rows(start, end, h // GROUP, H // GROUP, C)
    return ChunkAt(rows, key_rows, boundary(start, n, h, H, C), start == end)


@jit(do_not_specialize=["N", "T"])
def gla_weights_kernel(
    inputs: tl.tuple,
    faded: tl.tuple,
    cu_seqlens: tl.tensor,
    scale: tl.float64,
    N: tl.int64,
    T: tl.int64,
    GROUP: tl.constexpr,
    H: tl.constexpr,
    K: tl.constexpr,
    C: tl.constexpr,
    BK: tl.constexpr,
    LEVELS: tl.constexpr,
    UNROLL: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    DOT: tl.constexpr = inputs.v.dtype.element_ty
    chunk = chunk_at(tl.program_id(0).to(tl.int64), cu_seqlens, N, T, GROUP, H, C)
    if chunk.is_empty:
        return
    t, s = tl.arange(0, C)[:, None], tl.arange(0, C)[None, :]
    W, own = tl.zeros([C, C], ACC), tl.zeros([C], ACC)
    for column in tl.range(0, K, BK, num_stages=1, disable_licm=True):
        i = column + tl.arange(0, BK)
        q, k = load_rows(inputs.q, chunk.key_rows, i, K), load_rows(inputs.k, chunk.key_rows, i, K)
        g = clamp_decay(load_rows(inputs.g, chunk.rows, i, K).to(ACC))
        tl.store(faded.tau + chunk.number * K + i, tl.exp(tl.sum(g, axis=0)), mask=i < K)
        summands = as_summand(g, DOT)
        store_rows(faded.q, chunk.rows, i, K, scale.to(ACC) * fade(s <= t, summands, W) * q)
        store_rows(faded.k, chunk.rows, i, K, fade(s > t, summands, W) * k)

        own += tl.sum(q.to(ACC) * k, axis=1)
        for level in tl.range(0, LEVELS, num_stages=1, loop_unroll_factor=UNROLL):
            F = fade(crosses(t, s, level), summands, W)
            W += level_pairs(F * q, F * k, level, DOT)
    W = tl.where(s < t, W, tl.where(s == t, own[:, None], 0))
    store_rows(faded.W, chunk.rows, tl.arange(0, C), C, scale.to(ACC) * W)


# %% [markdown]
# ### The chain
#
# Three matmuls remain. The program holds its columns of the state transposed, as `St`. On Hopper the left operand of a
# matmul can come straight from registers, so the state never goes through shared memory. As before, the run for $dv$
# is the same chain in reverse.


# %% tags=["ops"] module="recurrences.linear.gla.forward"
@jit(do_not_specialize=["given", "T"])
def gla_states_kernel(
    faded: tl.tuple,
    initial_ptr: tl.tensor,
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
    REVERSE: tl.constexpr,
) -> None:
    DOT: tl.constexpr = faded.v.dtype.element_ty
    head, j = slot_and_channels(COLUMNS, BV)
    n, h, i = head // H, head % H, tl.arange(0, BK)
    first, stop = sequence_bounds(cu_seqlens, n, T)
    state, inside = state_tile(head, i, j, K, COLUMNS)
    St = load(initial_ptr, state, inside & (n < given), ACC).T
    chunks = tl.cdiv(stop - first, C)
    for c in tl.range(0, chunks, num_stages=STAGES):
        start = first + C * (chunks - 1 - c if REVERSE else c)
        rows, number = chunk_rows(start, stop, h, H, C), boundary(start, n, h, H, C)
        if outputs.states is not None:
            at, is_kept = state_tile(0, j, i, V, K)
            tl.store(outputs.states + (number + REVERSE * H) * K * V + at, St, mask=is_kept)

        vt = load_rows(faded.v, rows, j, V).T
        if outputs.o is not None:
            q, W = load_rows(faded.q, rows, i, K), load_rows(faded.W, rows, tl.arange(0, C), C)
            ot = matmul(St, q.T, DOT) + matmul(vt, W if REVERSE else W.T, DOT)
            store_rows(outputs.o, rows, j, V, ot.T)
        tau = load(faded.tau + number * K, i, i < K, ACC)
        St = tau[None, :] * St + matmul(vt, load_rows(faded.k, rows, i, K), DOT)
    store_if_wanted(outputs.final, state, St.T, inside)


# %% [markdown]
# [The driver](05_segments.py) does the rest. We plan first, since a cut into segments changes the boundaries' numbers.


# %% tags=["ops"] module="recurrences.linear.gla.forward"
def prepare_gla(
    inputs: GlaInputs, cu_seqlens: Tensor | None, scale: float, segment: int | None, group: str | None = None
) -> tuple[Chain, Plan]:
    """The forward chain, with all that it reads. The inputs must be contiguous."""
    k, v = inputs.k, inputs.v
    tiles = halves_chain_tiles(k, v)
    widths = k.shape[3], k.shape[3], tiles.C
    fq, zk, W = (v.new_empty(*v.shape[:3], width, dtype=operand_dtype(v)) for width in widths)
    faded = Faded(fq, zk, v, W, allocate_tau(k, v, cu_seqlens, tiles.C))
    chain = Chain(gla_states_kernel, faded, 1.0, tiles, {"REVERSE": False})
    plan = plan_chunks(chain, cu_seqlens, segment, group)
    gla_weights_kernel[(plan.slots(tiles.C) * v.shape[2],)](
        inputs, faded, plan.cu_seqlens, scale, plan.N, plan.T, **halves_constants(k, v, block=64)
    )
    return chain, plan


# %% [markdown]
# ## Checks
#
# The features of each head get decays from mild to strong, so that every level matters to some of them. The second
# check mixes decays down to $-\infty$ at random, among both the tokens and the features.


# %% tags=["checks"] module="recurrences.linear.gla.forward"
def gla_inputs(
    shape: tuple[int, ...], dtype: torch.dtype = FP32, lengths: list[int] | None = None, group: int = 1, **changes: Any
) -> dict[str, Any]:
    """The arguments of `chunk_gla`, for a shape of B, T, H, K, V."""
    inputs = attention_inputs(shape, dtype, lengths)
    strengths = torch.logspace(-2.5, 0.5, shape[3], device=lab.DEVICE)
    g = -strengths * lab.randn(*shape[:4], dtype=accumulator_dtype(dtype)).sigmoid()
    return inputs | {name: inputs[name][:, :, ::group].contiguous() for name in ("q", "k")} | {"g": g} | changes


def gla_forward(q: Tensor, k: Tensor, v: Tensor, g: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    """`chunk_gla`, so far with no backward pass."""
    o, final = allocate_outputs(k, v, options["cu_seqlens"], keep_final=True)
    chain, plan = prepare_gla(GlaInputs(q, k, v, g), options["cu_seqlens"], k.shape[3] ** -0.5, segment=None)
    run_chunks(chain, plan, initial=options["initial_state"], into=Outputs(o, final))
    return o, final


@lab.check(
    lab.case(shape=(2, 40, 1, 40, 7)),
    lab.case(shape=(1, 70, 1, 128, 64), dtype=BF16),
    lab.case(shape=(1, 36, 2, 8, 12), dtype=FP16, lengths=[0, 33, 3], group=2),
    lab.full_size(shape=(2, 2048, 16, 128, 128), dtype=BF16),
)
def gla_forward_matches_reference(**options: Any) -> None:
    assert_outputs_match(gla_forward, chunk_gla_ref, gla_inputs(**options))


@lab.check(*(lab.case(decays=each) for each in DECAYS[3:]))
def gla_forward_takes_any_decay(decays: tuple[float, ...]) -> None:
    assert_outputs_match(gla_forward, chunk_gla_ref, with_decays(gla_inputs((1, 40, 1, 8, 5)), decays))


# %%
lab.run(gla_forward_matches_reference, gla_forward_takes_any_decay)

# %% [markdown]
# [The chapter after next](10_gla_operators.py#Performance) times the finished operator.
#
# ## Takeaways
#
# - A decay for each feature moves inside the dot product. To get a matmul back, split each path in two.
# - A split between the writer and the reader cannot overflow. Halving finds one for every pair in $\log_2 C$ levels.
# - Work that needs no state belongs in a kernel that takes all the chunks at once.
#
# ## Exercises
#
# **1.** Split the factored form at the middle of its 16 tokens, and not at their start. How strong may the decays be?
#
# <details markdown="1">
# <summary>Solution</summary>
#
# No factor then crosses more than 8 steps, so it stays in range down to −11. Above the diagonal two large factors meet,
# and their product can overflow. So the mask must select, and not multiply.
#
# </details>
#
# **2.** Write a kernel for level 2 of $W$, on one chunk of 16 tokens and 32 features, with zeros for all other pairs.
# Some decays are $-\infty$. Use only `tl` functions.


# %%
# The checker of exercise 2. Run it before the cell below.
@lab.exercise(hint="A writer's factor does not cross its own step. Zero times infinity is NaN, so clamp first.")
def one_level(kernel):
    queries, keys, decays = lab.randn(16, 32), lab.randn(16, 32), -lab.randn(16, 32).sigmoid()
    decays[5, ::3] = -math.inf
    result = lab.unwritten(16, 16)
    kernel[(1,)](queries, keys, decays, result)
    served = level_masks(2, keys)[2].tril()
    lab.assert_close(result, served * weights_by_halves(queries, keys, decays.clamp(min=-800)), name="W")


# %% tags=["exercise"]
@jit
def my_level_kernel(q_ptr, k_ptr, g_ptr, W_ptr):
    t, s = tl.arange(0, 16)[:, None], tl.arange(0, 16)[None, :]
    # Build M for runs of four tokens, find the factors, multiply, and keep this level's pairs.
    tl.store(W_ptr + t * 16 + s, tl.zeros([16, 16], tl.float32))


one_level.attempt(my_level_kernel)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# The odd runs read, each from the run before it. One tile of factors serves both operands.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 2, in code
@jit
def level_kernel(q_ptr, k_ptr, g_ptr, W_ptr):
    t, s = tl.arange(0, 16)[:, None], tl.arange(0, 16)[None, :]
    at, reads = t * 32 + tl.arange(0, 32)[None, :], t // 4 % 2 == 1
    M = (s // 4 == t // 4) & tl.where(reads, s <= t, s > t)
    F = tl.exp(tl.dot(M.to(tl.float32), tl.maximum(tl.load(g_ptr + at), -800), input_precision="ieee"))
    pairs = tl.dot(F * tl.load(q_ptr + at), (F * tl.load(k_ptr + at)).T, input_precision="ieee")
    tl.store(W_ptr + t * 16 + s, tl.where(reads & (s // 4 == t // 4 - 1), pairs, 0))


one_level.verify(level_kernel)

# %% [markdown]
# ## Sources
#
# - GLA is from
#   [Gated Linear Attention Transformers with Hardware-Efficient Training](https://arxiv.org/abs/2312.06635), by Songlin
#   Yang and others. [fla](https://github.com/fla-org/flash-linear-attention) has its authors' kernels, which use
#   sub-chunks of 16.

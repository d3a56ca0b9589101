# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # KDA: the delta rule with a decay for each feature
#
# **Needs:** [GLA, for training and for decoding](../2_linear_attention/10_gla_operators.py);
# [Gated DeltaNet, as models call it](08_gated_deltanet.py).
#
# *Kimi Delta Attention*, or KDA, is to Gated DeltaNet what GLA is to linear attention. It is the layer of Kimi Linear.
# We already have both of its ideas, so this chapter only has to fit them together. It ends with the kernel that does
# all the work that needs no state. The next three have [the chain](11_kda_chain.py),
# [the backward pass](12_kda_backward.py) and [the operators](13_kda_operators.py).

# %%
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from fla_book import lab
from fla_book.checks.common.inputs import BF16, FP16, FP32
from fla_book.checks.recurrences.halves import level_masks, weights_by_halves
from fla_book.checks.recurrences.linear.gla.forward import gla_inputs
from fla_book.ops.common.l2norm import l2norm_ref
from fla_book.ops.common.memory import load
from fla_book.ops.common.numerics import matmul, operand_dtype, round_inverse
from fla_book.ops.common.varlen import each_sequence, sequence_bounds, with_zero_tail
from fla_book.ops.recurrences.arguments import default_scale
from fla_book.ops.recurrences.decay import clamp_decay, softplus
from fla_book.ops.recurrences.delta.factors import (
    BETA_K,
    F_K,
    F_Q,
    FACTORS,
    G_HIGH,
    G_LOW,
    GAIN,
    RATE,
    RHO_K,
    RHO_Q,
    Z_K,
    open_table,
    store_row,
)
from fla_book.ops.recurrences.delta.gates import DeltaInputs
from fla_book.ops.recurrences.delta.wy import NORM_EPS, delta_rule_kept_errors_kernel, for_kernels, group_size
from fla_book.ops.recurrences.halves import (
    allocate_tau,
    as_summand,
    beside,
    crosses,
    fade,
    halves_chain_tiles,
    halves_constants,
    is_reader,
    level_pairs,
)
from fla_book.ops.recurrences.segments import Plan
from fla_book.ops.recurrences.states import boundary, returned_state, starting_state, turned
from fla_book.ops.recurrences.tiles import tile_side
from fla_book.ops.recurrences.triangular.inverse import invert, invert_by_blocks
from fla_book.ops.recurrences.windows import Window, open_window, own_span, read_tile, token_stride, write_tile
from fla_book.runtime import accumulator_dtype, cdiv, jit

# %% [markdown]
# ## The problem
#
# Each row of the state fades at its own speed. Then comes the delta rule's step, which finds the error $e$ of what the
# state holds under the key, and corrects a share $\beta$ of it:
#
# $$
# S \leftarrow e^{g_t} \odot S, \qquad e_t = v_t - S^\top k_t, \qquad S \leftarrow S + \beta_t\, k_t\, e_t^\top,
# \qquad o_t = S^\top q_t .
# $$
#
# A model gives the decay as a logit $x$, to which each feature adds its own bias. Each head has a *strength* $c$, which
# is `exp(A_log)`. The decay's gate has two forms. One is Gated DeltaNet's, $-c \operatorname{softplus}(x)$, which has
# no limit. The *bounded* gate is `lower_bound` times the sigmoid $\sigma(c\, x)$, and that bound is usually −5. Our
# kernels again take [Mamba-2's `softplus`](../2_linear_attention/13_mamba2_chain.py#The-step-sizes).

# %% tags=["figure"]
logits = torch.arange(-6.0, 13, 3)
curves = {"logit": logits, "softplus": -torch.nn.functional.softplus(logits), "bounded": -5 * logits.sigmoid()}
lab.draw_boxes(
    "With a strength of 1, the softplus gate falls without end, and the bounded one stops at −5",
    {
        name: [lab.Boxes([f"{x:.2g}"], None if name == "logit" else 1, width=2) for x in values.tolist()]
        for name, values in curves.items()
    },
)

# %% [markdown]
# The reference is those four formulas in a loop, after the gate.


# %% tags=["ops"] module="recurrences.delta.kda.reference"
def kda_steps(v: Tensor, q: Tensor, k: Tensor, g: Tensor, beta: Tensor, S: Tensor) -> tuple[Tensor, Tensor]:
    tokens = zip(*(each.unbind(1) for each in (q, k, v, g, beta)), strict=True)
    outputs = []
    for q_t, k_t, v_t, g_t, beta_t in tokens:
        S = g_t[..., None].exp() * S
        u = beta_t[..., None] * (v_t - (k_t[..., None] * S).sum(-2))
        S = S + k_t[..., None] * u[..., None, :]
        outputs.append((q_t[..., None] * S).sum(-2))
    return torch.stack(outputs, dim=1) if outputs else v, S


def kda_gate(g: Tensor, A_log: Tensor | None, dt_bias: Tensor | None, lower_bound: float | None) -> Tensor:
    x = g if dt_bias is None else g + dt_bias.to(g.dtype).reshape(g.shape[2:])
    x = x.clamp(-1e30, 1e30)  # or an infinite logit would give A_log a gradient of NaN
    strength = 1 if A_log is None else A_log.to(g.dtype).exp().reshape(-1, 1)
    if lower_bound is None:
        return strength * torch.nn.functional.logsigmoid(-x)  # which is −softplus(x)
    return lower_bound * (strength * x).sigmoid()


# %% fold="The reference, with every option" tags=["api"] module="recurrences.delta.kda.reference"
def chunk_kda_ref(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_kda` in plain PyTorch, one token at a time."""
    S = starting_state(k, v, turned(initial_state, state_v_first), cu_seqlens)
    q, k, g, beta = (with_zero_tail(each, cu_seqlens).to(S.dtype) for each in (q, k, g, beta))
    q, k = (each.repeat_interleave(group_size(k, v), dim=2) for each in (q, k))
    if use_qk_l2norm_in_kernel:
        q, k = l2norm_ref(q), l2norm_ref(k)
    if use_gate_in_kernel:
        g = torch.where(g.isnan(), g, kda_gate(g, A_log, dt_bias, lower_bound))  # its clamp gives a NaN no gradient
    if use_beta_sigmoid_in_kernel:
        beta = (2 if allow_neg_eigval else 1) * beta.sigmoid()
    o, S = each_sequence(kda_steps, [v.to(S.dtype), q, k, g, beta], S, cu_seqlens)
    return (default_scale(scale, k.shape[3]) * o).to(v.dtype), returned_state(S, output_final_state, state_v_first)


# %% [markdown]
# ## By chunks
#
# If we knew the errors, this would be GLA, with $\beta \odot k$ as the writers and $e$ as the values. It has two
# kinds of reader. The queries read to make the output, through weights $W$. The keys read to make the errors, through
# weights $A$, which leave out the diagonal because a token finds its error before it writes:
#
# $$
# W_{ts} = \beta_s \sum_i q_{ti}\, e^{G_{ti} - G_{si}}\, k_{si} \;\text{ for } s \le t, \qquad
# A_{ts} = \beta_s \sum_i k_{ti}\, e^{G_{ti} - G_{si}}\, k_{si} \;\text{ for } s < t .
# $$
#
# Both come [by halves](../2_linear_attention/08_gla.py#Sub-chunks,-and-halves), and share each level's factors.
#
# So $e = v - \mathit{fk}\, S - A e$, which is the usual triangular system. With $X = (I + A)^{-1}$, and with
# $\mathit{fq} = f \odot q$, $\mathit{fk} = f \odot k$ and $\mathit{zk} = z \odot \beta \odot k$,
#
# $$
# e = X\, (v - \mathit{fk}\, S), \qquad o = \mathit{fq}\, S + W e, \qquad S' = \tau \odot S + \mathit{zk}^\top e .
# $$


# %% tags=["checks"] module="recurrences.delta.kda.wy"
def kda_matrices(q: Tensor, k: Tensor, g: Tensor, beta: Tensor) -> dict[str, Tensor]:
    """All that a chunk's chain reads. β is a column."""
    G, whole = g.cumsum(-2), g.sum(-2, keepdim=True)
    W, A = weights_by_halves(q, k, g) * beta.mT, weights_by_halves(k, k, g).tril(-1) * beta.mT
    wide = A.to(accumulator_dtype(A.dtype))
    eye = torch.eye(A.shape[-1], dtype=wide.dtype, device=A.device)
    X = torch.linalg.solve_triangular(eye + wide, eye, upper=False).to(A.dtype)
    return {"fq": G.exp() * q, "fk": G.exp() * k, "zk": (whole - G).exp() * beta * k, "X": X, "W": W}


def kda_chunk(S: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    fq, fk, zk, X, W = kda_matrices(q, k, g, beta).values()
    e = X @ (v - fk @ S)
    return fq @ S + W @ e, g.sum(-2).exp()[..., None] * S + zk.mT @ e


def kda_inputs(shape: tuple[int, ...], dtype: torch.dtype = FP32, **options: Any) -> dict[str, Any]:
    """The arguments of `chunk_kda`, for a shape of B, T, H, K, V."""
    return {"beta": lab.randn(*shape[:3], dtype=dtype).sigmoid()} | gla_inputs(shape, dtype, **options)


# %%
example = kda_inputs((1, 11, 1, 6, 4), torch.float64, scale=1)
q, k, v, g = (example[name][0, :, 0] for name in "qkvg")
o, S = kda_chunk(example["initial_state"][0, 0], q, k, v, g, example["beta"][0])
exact_o, exact_S = chunk_kda_ref(**example)
lab.assert_close(o, exact_o[0, :, 0])
lab.assert_close(S, exact_S[0, 0])

# %% [markdown]
# [The DPLR rule](../4_dplr/01_dplr_recurrent.py) of the next part includes KDA as a special case. It erases with one
# vector and writes with another, so it has two kinds of writer too, and four matrices of weights. KDA has two.
#
# ## A first kernel
#
# Here is one head in `float32`, with chunks of 16 in the factored form, so only for mild decays. It solves the system
# by substitution. Once row $s$ of $e$ is final, every later row gives up its share of it. Since $z = \tau / f$,
# the same `writers` update the state.


# %%
@jit
def first_kda_kernel(q_ptr, k_ptr, v_ptr, g_ptr, beta_ptr, o_ptr, T, D: tl.constexpr):
    t, s, i = tl.arange(0, 16)[:, None], tl.arange(0, 16)[None, :], tl.arange(0, D)[None, :]
    S = tl.zeros([D, D], tl.float32)
    for start in range(0, T, 16):
        at = (start + t) * D + i
        q, k, v, g = tl.load(q_ptr + at), tl.load(k_ptr + at), tl.load(v_ptr + at), tl.load(g_ptr + at)
        f, tau = tl.exp(tl.cumsum(g, axis=0)), tl.exp(tl.sum(g, axis=0))
        writers = (tl.load(beta_ptr + start + t) * k / f).T
        W = tl.where(s <= t, tl.dot(f * q, writers, input_precision="ieee"), 0)
        A = tl.where(s < t, tl.dot(f * k, writers, input_precision="ieee"), 0)
        e = v - tl.dot(f * k, S, input_precision="ieee")
        for row in range(15):
            e -= tl.sum(tl.where(s == row, A, 0), axis=1)[:, None] * tl.sum(tl.where(t == row, e, 0), axis=0)[None, :]
        tl.store(o_ptr + at, tl.dot(f * q, S, input_precision="ieee") + tl.dot(W, e, input_precision="ieee"))
        S = tau[:, None] * (S + tl.dot(writers, e, input_precision="ieee"))


example = kda_inputs((1, 32, 1, 16, 16), scale=1, initial_state=None)
o = torch.empty_like(example["v"])
first_kda_kernel[(1,)](*(example[name] for name in ("q", "k", "v", "g", "beta")), o, 32, 16)
lab.assert_close(o, chunk_kda_ref(**example)[0])

# %% [markdown]
# ## The cost
#
# Gated DeltaNet's chain reads $q$ and $k$ as they are, and applies its factors to the matmuls' results. Here the
# factors must come first, and a chain has no time for exponentials. So the WY kernel writes $\mathit{fq}$,
# $\mathit{fk}$ and $\mathit{zk}$ out, as well as $X$ and $W$. With heads of 128 and all inputs in 16 bits, that is 4
# passes, after reading 3. The chain reads those 4 and $v$, and writes $o$. In all there are 13 passes, for a floor of
# 5. With 8,192 tokens and 32 heads, they take an H100 0.29 ms.
#
# ## The kernel that ships
#
# ### The gates
#
# One tuple holds the inputs, their strides, and what we make from them. Each gate returns its derivatives too, by the
# logit and by `A_log`, for the backward pass. The compiler drops whatever a kernel does not use. The decay's gate runs
# once for each feature of each token, so its sigmoid has to be cheap. The square of `rsqrt` is a quick reciprocal.


# %% tags=["ops"] module="recurrences.delta.kda.wy"
class KdaTensors(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    A_log: Tensor | None  # None if g is the decay itself
    dt_bias: Tensor | None
    q_stride: int
    k_stride: int
    v_stride: int
    fq: Any = None
    fk: Any = None
    zk: Any = None
    X: Any = None
    W: Any = None
    tau: Any = None
    factors: Any = None


class Gate(NamedTuple):
    value: Any
    slope: Any  # by the logit
    by_A_log: Any = None


@jit
def quick_sigmoid(x: tl.tensor) -> tl.tensor:
    """In five instructions. `tl.sigmoid` takes three times as many, to be right below 1e-38 too."""
    root = tl.rsqrt(1 + tl.exp2(x * -1.4426950408889634))  # 1 / ln 2
    return root * root


@jit
def decay_gate(
    tensors: tl.tuple, x: tl.tensor, channel: tl.tensor, h: tl.tensor, live: tl.tensor, LOWER: tl.constexpr
) -> Gate:
    """The decays for a tile x of `tensors.g`. `channel` is each column's place in `dt_bias`, or −1 if it has none."""
    if tensors.dt_bias is not None:
        x += load(tensors.dt_bias, channel, channel >= 0, x.dtype)
    if tensors.A_log is None:
        gate = Gate(clamp_decay(x), tl.full([], 1, x.dtype), tl.zeros([], x.dtype))
    else:
        strength = tl.exp(tl.load(tensors.A_log + h).to(x.dtype))
        if LOWER is None:
            g = clamp_decay(-strength * softplus(x))
            slope, by_A_log = -strength * quick_sigmoid(x), g
        else:
            g = LOWER * quick_sigmoid(strength * x)
            slope = strength * g * quick_sigmoid(-strength * x)
            by_A_log = tl.where(slope == 0, 0, slope * x)  # an infinite logit has no slope
            g = clamp_decay(g) if LOWER < -800 else g
        gate = Gate(tl.where(live & (channel >= 0), g, 0), slope, by_A_log)
    return gate


@jit
def rate_gate(ptr: tl.tensor, at: tl.tensor, live: tl.tensor, TOP: tl.constexpr, ACC: tl.constexpr) -> Gate:
    x = load(ptr, at, live, ACC)
    beta, slope = x, tl.full([], 1, ACC)
    if TOP:
        beta, slope = tl.where(live, TOP * quick_sigmoid(x), 0), TOP * quick_sigmoid(x) * quick_sigmoid(-x)
    return Gate(beta, slope, tl.zeros([], ACC))


@jit
def read_decays(tensors: tl.tuple, g: Window, column: tl.tensor, h: tl.tensor, LOWER: tl.constexpr) -> Gate:
    """A block of a chunk's features, from the window g."""
    i = column + g.i[None, :]
    x = read_tile(g, 0, column).to(tensors.tau.dtype.element_ty)
    return decay_gate(tensors, x, tl.where(i < g.width, h * g.width + i, -1), h, g.t[:, None] < g.length, LOWER)


# %% [markdown]
# ### Both weights from one matmul
#
# At each level a token either reads or writes, and GLA threw away what its matmul left above the diagonal. We can put
# $A$ there. Let the left operand hold $q$ for the readers and $k$ for the writers, and the right one $k$ for all. A
# reader's row then meets its writers' keys, which is $W$. A writer's row meets its readers' keys, which is $A^\top$. So
# KDA's weights take no more matmuls or registers than GLA's.

# %%
q, k, g = (kda_inputs((1, 11, 1, 6, 4), torch.float64)[name][0, :, 0] for name in "qkg")
both = torch.diag((q * k).sum(1))
for level in range(4):
    reads, M, served = level_masks(level, g)
    F = (M @ g).exp()
    both += served * ((F * torch.where(reads, q, k)) @ (F * k).T)
lab.assert_close(both.tril(), weights_by_halves(q, k, g))
lab.assert_close(both.T.tril(-1), weights_by_halves(k, k, g).tril(-1))

# %% [markdown]
# ### The bounded gate's shortcut
#
# The six levels are still most of the work, and the bounded gate needs none. Cut the *writers* into sub-chunks of 32.
# Let $m$ be the last token of a sub-chunk's first half, and split every path from that sub-chunk there. A reader's
# factor is then $e^{G_t - G_m}$, and a writer's is $e^{G_m - G_s}$. One of the two may go back in time, but never by
# more than 16 steps. So with no decay below −5, neither is above $e^{80}$, even if every gate is saturated.

# %%
q, k = lab.randn(2, 64, 8)
g = torch.full_like(q, -5)
from_middle = g.cumsum(0) - g[:16].sum(0)
first_columns = (from_middle.exp() * q) @ ((-from_middle).exp() * k)[:32].T
lab.assert_close(first_columns.tril(), weights_by_halves(q, k, g)[:, :32], tolerance=1e-3)

# %% [markdown]
# In the kernel, a row of $M$ holds −1 for the steps that go back. Readers before the sub-chunk will be masked out, and
# until then we treat them as its first token, so that their factors stay finite. Writers outside it are zeroed. So each
# matmul adds straight into its total, with no mask between. That is four exponentials, where the levels take six.
#
# The host knows the bound, so no kernel has to look at the decays. But $e^{80}$ is near the end of the range. So we
# take the shortcut only with the norm, and apply the scale afterwards: then no entry of $q$ or $k$ exceeds 1 in size.
# At the other end, a reader's factor can underflow while its writer's is $e^{80}$. That loses a weight below 0.001,
# which only `bfloat16` is coarse enough to ignore.


# %% tags=["ops"] module="recurrences.delta.kda.wy"
SUB_CHUNK = tl.constexpr(32)


@jit
def from_middle(first: tl.tensor, summands: tl.tensor, layout_of: tl.tensor) -> tl.tensor:
    """G − Gₘ in base 2, for the sub-chunk that starts at `first`. Each row may name another."""
    t, s = tl.arange(0, summands.shape[0])[:, None], tl.arange(0, summands.shape[0])[None, :]
    M = tl.where(s <= tl.maximum(t, first), 1.0, 0.0) - tl.where(s < first + SUB_CHUNK // 2, 1.0, 0.0)
    return matmul(beside(M, layout_of).to(summands.dtype), summands, summands.dtype)


@jit
def add_sub_chunks(W: tl.tensor, A: tl.tensor, q: tl.tensor, k: tl.tensor, summands: tl.tensor) -> Any:
    """W and A with a block of features added, in bfloat16. Above the diagonal they may overflow."""
    t = tl.arange(0, k.shape[0])[:, None]
    for first in tl.static_range(0, k.shape[0], SUB_CHUNK):
        exponent = from_middle(first, summands, W)
        F = tl.exp2(exponent)
        writers = tl.where(t // SUB_CHUNK == first // SUB_CHUNK, tl.exp2(-exponent) * k, 0).T
        W += matmul(F * q, writers, tl.bfloat16)
        A += matmul(F * k, writers, tl.bfloat16)
    return W, A


# %% [markdown]
# ### All that needs no state
#
# A program takes one chunk of one head. It goes through the features twice: once for the lengths of $q$ and $k$, and
# once for everything else. The unit vectors stay in `float32` until they have their factors, so each operand is rounded
# just once.
#
# It also fills some rows of [Gated DeltaNet's table](03_delta_rule.py#A-table-of-factors), so that
# [the tests for an ill-conditioned chunk](04_conditioning.py) work as they are. Those want one decay for the chunk. We
# give them that of the slowest feature, which is where an error would last the longest.
#
# One error is new. Gated DeltaNet never rounds a unit key, but $\mathit{fk}$ and $\mathit{zk}$ are rounded. With no
# decay, a key that recurs is rounded alike each time, so its rate is always a little off. At a rate of 1.9, that can
# grow to 6% in `bfloat16`. So we tell the test for kept errors of rates that are a tenth higher, up to 2.


# %% tags=["ops"] module="recurrences.delta.kda.wy"
@jit
def squared_lengths(window: Window, K: tl.constexpr, ACC: tl.constexpr) -> tl.tensor:
    squares = tl.zeros([window.t.shape[0], window.i.shape[0]], ACC)
    for block in tl.static_range((K + window.i.shape[0] - 1) // window.i.shape[0]):
        x = read_tile(window, 0, block * window.i.shape[0]).to(ACC)
        squares += x * x
    return tl.sum(squares, axis=1)


@jit(do_not_specialize=["N", "T"])
def kda_wy_kernel(
    tensors: tl.tuple,
    cu_seqlens: tl.tensor,
    scale: tl.float64,
    N: tl.int64,
    T: tl.int64,
    EPS: tl.constexpr,
    TOP: tl.constexpr,
    LOWER: tl.constexpr,
    SHORTCUT: tl.constexpr,
    GROUP: tl.constexpr,
    H: tl.constexpr,
    K: tl.constexpr,
    C: tl.constexpr,
    BK: tl.constexpr,
    LEVELS: tl.constexpr,
    UNROLL: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    DOT: tl.constexpr = tensors.v.dtype.element_ty
    chunk, n, h = own_span(cu_seqlens, N, T, H, C)
    if chunk.length == 0:
        return
    queries = open_window(tensors.q, tensors.q_stride, chunk, h // GROUP, K, BK)
    keys = open_window(tensors.k, tensors.k_stride, chunk, h // GROUP, K, BK)
    table = open_table(tensors.factors, chunk, h, H, FACTORS)
    beta = rate_gate(tensors.beta, (chunk.first + chunk.t) * H + h, table.live, TOP, ACC).value
    rho_q, rho_k = tl.full([C], 1, ACC), tl.full([C], 1, ACC)
    if EPS is not None:
        rho_q /= tl.sqrt(squared_lengths(queries, K, ACC) + EPS)
        rho_k /= tl.sqrt(squared_lengths(keys, K, ACC) + EPS)
    store_row(table, F_K, 0)  # KDA reads none of these four, but all of an operator's result must be written
    store_row(table, F_Q, 0)
    store_row(table, Z_K, 0)
    store_row(table, G_LOW, 0)
    store_row(table, RHO_Q, rho_q)
    store_row(table, RHO_K, rho_k)
    rate = beta * squared_lengths(keys, K, ACC) if EPS is None else beta
    margin = tl.clamp(2 / rate, 1, 1.1) if DOT == tl.bfloat16 else 1
    store_row(table, BETA_K, margin * beta * rho_k)
    store_row(table, RATE, margin * rate)

    t, s = chunk.t[:, None], chunk.t[None, :]
    zeros = tl.zeros([C, C], ACC) + 0 * T.to(ACC)  # which the compiler must not see, as in GLA's backward pass
    W, A = zeros, zeros
    own, slowest = tl.zeros([C], ACC), tl.full([BK], float("-inf"), ACC)
    for column in tl.range(0, K, BK, num_stages=1, disable_licm=True):
        g = read_decays(tensors, open_window(tensors.g, H * K, chunk, h, K, BK), column, h, LOWER).value
        i, whole, summands = column + tl.arange(0, BK), tl.sum(g, axis=0), as_summand(g, DOT)
        tl.store(tensors.tau + boundary(chunk.first, n, h, H, C) * K + i, tl.exp(whole), mask=i < K)
        slowest = tl.where(i < K, tl.maximum(slowest, whole), slowest)

        f = fade(s <= t, summands, W)
        q = rho_q[:, None] * beside(read_tile(queries, 0, column), f)
        k = rho_k[:, None] * beside(read_tile(keys, 0, column), f)
        write_tile(open_window(tensors.fq, H * K, chunk, h, K, BK), 0, column, scale.to(ACC) * f * q)
        write_tile(open_window(tensors.fk, H * K, chunk, h, K, BK), 0, column, f * k)
        write_tile(
            open_window(tensors.zk, H * K, chunk, h, K, BK), 0, column, fade(s > t, summands, W) * beta[:, None] * k
        )

        if SHORTCUT:
            W, A = add_sub_chunks(W, A, q, k, summands)
        else:
            own += tl.sum(q * k, axis=1)
            for level in tl.range(0, LEVELS, num_stages=1, loop_unroll_factor=UNROLL):
                F = fade(crosses(t, s, level), summands, W)
                W += level_pairs(F * tl.where(is_reader(t, level), q, k), F * k, level, DOT)
    if not SHORTCUT:
        W, A = tl.where(s == t, own[:, None], W), W.T

    W = tl.where(s <= t, W, 0)
    write_tile(open_window(tensors.W, H * C, chunk, h, C, C), 0, 0, W * (scale.to(ACC) * beta)[None, :])
    A = tl.where(s < t, A * beta[None, :], 0)
    X = invert_by_blocks(A) if C == 64 else invert(A, DOT)
    count = (chunk.first - sequence_bounds(cu_seqlens, n, T)[0]) // C
    write_tile(open_window(tensors.X, H * C, chunk, h, C, C), 0, 0, round_inverse(X, count, DOT))
    store_row(table, GAIN, tl.sum(X * X) / C)
    store_row(table, G_HIGH, tl.max(slowest) * 1.4426950408889634)  # 1 / ln 2


# %% [markdown]
# `run_kda_wy` launches it. In 16 bits, the test for errors that are kept follows, unless no rate can be above 1.


# %% tags=["ops"] module="recurrences.delta.kda.wy"
class Kda(NamedTuple):
    scale: float
    normalise: bool = False
    keep_final: bool = False
    beta_top: int = 0  # β is this multiple of its logit's sigmoid. With 0 it is given as it is.
    lower_bound: float | None = None
    v_first: bool = False  # only the recurrent kernel takes its states that way
    segment: int | None = None
    group: str | None = None


def gate_constants(options: Kda) -> dict[str, Any]:
    return {"EPS": NORM_EPS if options.normalise else None, "TOP": options.beta_top, "LOWER": options.lower_bound}


def takes_shortcut(options: Kda, v: Tensor) -> bool:
    is_bounded = options.lower_bound is not None and options.lower_bound >= -5
    return is_bounded and options.normalise and v.dtype == torch.bfloat16


def kda_tensors(inputs: DeltaInputs, *made: Tensor) -> KdaTensors:
    inputs = for_kernels(inputs)
    fields: Any = *inputs, token_stride(inputs.q), token_stride(inputs.k), token_stride(inputs.v), *made
    return KdaTensors(*fields)


def allocate_kda_wy(k: Tensor, v: Tensor, cu_seqlens: Tensor | None) -> list[Tensor]:
    """The last seven of the `KdaTensors`."""
    (B, T, H, _), K, C = v.shape, k.shape[3], halves_chain_tiles(k, v).C
    fq, fk, zk, W = (v.new_empty(B, T, H, width, dtype=operand_dtype(v)) for width in (K, K, K, C))
    factors = v.new_empty(B, T, H, FACTORS.value, dtype=accumulator_dtype(v.dtype))
    return [fq, fk, zk, v.new_empty(B, T, H, C), W, allocate_tau(k, v, cu_seqlens, C), factors]


def run_kda_wy(tensors: KdaTensors, plan: Plan, options: Kda) -> None:
    k, v, where = tensors.k, tensors.v, (plan.N, plan.T)
    (_, _, H, C), K = tensors.X.shape, k.shape[3]
    constants, shortcut = halves_constants(k, v, block=64) | gate_constants(options), takes_shortcut(options, v)
    kda_wy_kernel[(plan.slots(C) * H,)](tensors, plan.cu_seqlens, options.scale, *where, SHORTCUT=shortcut, **constants)
    if v.itemsize == 2 and not (options.normalise and options.beta_top == 1):
        heads = 8
        sizes = H, group_size(k, v), heads, K, C, tile_side(K)
        delta_rule_kept_errors_kernel[(plan.slots(C) * cdiv(H, heads),)](
            tensors, plan.cu_seqlens, *where, *sizes, num_warps=constants["num_warps"]
        )


# %% [markdown]
# ## Checks
#
# We hold one chunk's matrices against PyTorch's. A logit of 30 saturates the gate throughout, which is the shortcut's
# hardest case. With a bound of −20 the shortcut would overflow, so that case fails unless the host declines it.


# %% tags=["checks"] module="recurrences.delta.kda.wy"
@lab.check(
    lab.case(T=20, K=40, dtype=FP32, lower_bound=None, logit=-2),
    lab.case(T=32, K=16, dtype=FP16, lower_bound=-5.0, logit=30),
    lab.case(T=32, K=16, dtype=BF16, lower_bound=-5.0, logit=30),
    lab.case(T=16, K=130, dtype=BF16, lower_bound=-5.0, logit=0),
    lab.case(T=32, K=16, dtype=BF16, lower_bound=-20.0, logit=30),
    *(lab.case(T=61, K=64, dtype=BF16, lower_bound=-5.0, logit=logit) for logit in (-5, 30)),
)
def kda_matrices_are_right(T: int, K: int, dtype: torch.dtype, lower_bound: float | None, logit: float) -> None:
    noise, k, x = (lab.randn(1, T, 1, K, dtype=dtype) for _ in range(3))
    q = k + noise  # under a strong decay a row of W is only its own q · k, which must not cancel by chance
    beta, A_log, dt_bias = lab.randn(1, T, 1).sigmoid(), lab.randn(1) / 4, logit + lab.randn(K)
    tensors = kda_tensors(DeltaInputs(q, k, k, x, beta, A_log, dt_bias), *allocate_kda_wy(k, k, None))
    run_kda_wy(tensors, Plan(k, None), Kda(1.0, normalise=True, lower_bound=lower_bound))
    g = kda_gate(x.double(), A_log, dt_bias, lower_bound)
    unit_q, unit_k = (l2norm_ref(each[0, :, 0].double()) for each in (q, k))
    for name, exact in kda_matrices(unit_q, unit_k, g[0, :, 0], beta[0].double()).items():
        ours = getattr(tensors, name)[0, :, 0, : exact.shape[1]]
        lab.assert_close(ours.double(), exact, tolerance=2 * lab.TOLERANCES[dtype], name=name)


# %%
lab.run(kda_matrices_are_right)

# %% [markdown]
# ## Takeaways
#
# - KDA is GLA with a second kind of reader, whose weights make the delta rule's triangular system.
# - A bound that the host knows can choose a faster kernel, with no test in the kernel itself.
#
# ## Exercises
#
# **1.** A scalar $e^{g_t}$ commutes with $I - \beta\, k\, k^\top$, which let Gated DeltaNet take its factors outside
# $k\, k^\top$. When does $\operatorname{diag}(e^{g_t})$ commute with it?
#
# <details markdown="1">
# <summary>Solution</summary>
#
# Only if all the features in which $k$ is not zero have the same decay. That is why the decays cannot be taken out of
# $A$.
#
# </details>
#
# **2.** Write a kernel for $A$ on one sub-chunk of 16 tokens and 32 features, with $\beta = 1$. Every decay is between
# −10 and −9, so the factored form overflows unless you split it well.


# %%
# The checker of exercise 2. Run it before the cell below.
@lab.exercise(hint="Measure the running sum from the middle. A has nothing on its diagonal.")
def one_sub_chunk(kernel):
    keys, decays, result = lab.randn(16, 32), -9 - lab.randn(16, 32).sigmoid(), lab.unwritten(16, 16)
    kernel[(1,)](keys, decays, result)
    lab.assert_close(result, weights_by_halves(keys, keys, decays).tril(-1), tolerance=1e-3, name="A")


# %% tags=["exercise"]
@jit
def my_sub_chunk_kernel(k_ptr, g_ptr, A_ptr):
    t, s = tl.arange(0, 16)[:, None], tl.arange(0, 16)[None, :]
    # Sum the decays from the middle, scale k once as reader and once as writer, multiply, and mask.
    tl.store(A_ptr + t * 16 + s, tl.zeros([16, 16], tl.float32))


one_sub_chunk.attempt(my_sub_chunk_kernel)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# Half of the total decay is as good a place as the middle token, when the decays are all alike.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 2, in code
@jit
def sub_chunk_kernel(k_ptr, g_ptr, A_ptr):
    t, s, i = tl.arange(0, 16)[:, None], tl.arange(0, 16)[None, :], tl.arange(0, 32)[None, :]
    k, g = tl.load(k_ptr + t * 32 + i), tl.load(g_ptr + t * 32 + i)
    G = tl.cumsum(g, axis=0) - tl.sum(g, axis=0)[None, :] / 2
    pairs = tl.dot(tl.exp(G) * k, (tl.exp(-G) * k).T, input_precision="ieee")
    tl.store(A_ptr + t * 16 + s, tl.where(s < t, pairs, 0))


one_sub_chunk.verify(sub_chunk_kernel)

# %% [markdown]
# ## Sources
#
# - KDA is from [Kimi Linear: An Expressive, Efficient Attention Architecture](https://arxiv.org/abs/2510.26692), by the
#   Kimi Team, who present it as a special case of DPLR that needs less work.
# - The two gates are those of [fla's KDA](https://github.com/fla-org/flash-linear-attention/tree/main/fla/ops/kda).

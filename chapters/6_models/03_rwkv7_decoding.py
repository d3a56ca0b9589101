# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Decoding RWKV-7
#
# **Needs:** [The language model](02_language_model.py).
#
# A model writes by [decoding](../3_delta_rules/09_delta_decoding.py): it takes one token and a state, and gives the
# next token's logits and the next state. Someone is waiting for each of those steps, so what counts is *latency*, the
# time from a step's start to its end. The cost is quite unlike that of training. There is hardly any arithmetic, and
# a small model spends nearly all its time on launches. In this chapter we make them few, and then we make them cheap.

# %%
import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor, nn

from fla_book import lab
from fla_book.checks.common.inputs import BF16, FP32
from fla_book.checks.rwkv7.language_model import random_model
from fla_book.ops.common.memory import load, load_operand, store_if_wanted
from fla_book.ops.common.norms import normalise
from fla_book.ops.layers.squared_relu import squared_relu
from fla_book.ops.rwkv7.block import KERNELS, Block, InnerWidths, State, add_norm
from fla_book.ops.rwkv7.gates import LARGEST_DECAY
from fla_book.ops.rwkv7.heads import load_all
from fla_book.ops.rwkv7.language_model import LanguageModel
from fla_book.runtime import accumulator, all_contiguous, cdiv, jit, matmul_dtype, next_power_of_2
from fla_book.runtime.modes import is_transformed
from fla_book.runtime.modules import has_plain_weights, is_stock_function, runs_only_stock_code

# %% [markdown]
# ## The cost
#
# For one sequence, each weight is read once and used once, so the floor is set by HBM's bandwidth. Here it is for the
# last chapter's model, which is called 0.1B, and for the published one of 2.9 billion weights, both in `bfloat16`.

# %%
gpu = lab.recorded("squared_relu_speed").machine
for name, (layers, D) in {"0.1B": (12, 768), "2.9B": (32, 2560)}.items():
    weights = layers * 12.75 * D**2 + 65536 * D
    print(f"Reading the weights of {name}: {2 * weights / gpu.bytes_per_second * 1e3:.2f} ms")

# %% [markdown]
# But a block launches some 25 kernels, so a token of the small model takes about 300 launches. Python needs tens of
# microseconds for each, which makes a hundred times the floor or more. The cure for that is a
# [CUDA graph](../1_triton/02_packed_sequences.py#The-cost-of-asking-the-GPU-a-question), which records the launches
# once and replays them all in one call.
#
# A graph removes the host's time, but not the GPU's. There a kernel must still start, wait for its first loads, and
# end, before the next may begin. That takes about 3 µs however little it does, and 300 of those are ten times the
# floor. So we must also fuse.
#
# How far? A kernel's programs cannot wait for each other. So wherever a result needs what many programs wrote, one
# kernel must end and another begin. A large matmul needs all of a token's features, and so do `ln1` and `ln2`. But from
# the maps that make $r$, $k$ and $v$ to the output map, each head works alone. That leaves seven launches a block, of
# three different kernels.

# %% tags=["figure"]
lab.draw_flow(
    "A block's step is seven launches: two of norm_and_mix, four of gemv and one of step_heads",
    [
        [lab.Step("norm_and_mix: add, ln1, shift, six mixes", 0, 12, 2, {6: "x and the residual"})],
        [lab.Step("gemv: r, k, v, and the four low-rank middles", 0, 12, 0, {6: ""})],
        [lab.Step("step_heads: gates, recurrence, gated group norm", 0, 12, 3, {6: ""})],
        [lab.Step("gemv: output", 0, 12, 0, {6: ""})],
        [lab.Step("norm_and_mix: add, ln2, shift, one mix", 0, 12, 2, {6: ""})],
        [lab.Step("gemv: key, and the squared ReLU", 0, 12, 0, {6: ""})],
        [lab.Step("gemv: value", 0, 12, 0, {6: ""})],
    ],
)

# %% [markdown]
# ## A matrix times a vector
#
# With one token, a linear map is a matrix times a vector, which libraries call a *GEMV*. Tensor cores are no help, as
# each weight is used just once. All that matters is to read the matrix at full speed, which takes many programs. The
# matrix is `[M, D]`, for $M$ outputs and $D$ inputs. A first kernel gives each program one row, and so one output.


# %%
@jit
def first_gemv_kernel(x_ptr, weight_ptr, y_ptr, D: tl.constexpr):
    m, d = tl.program_id(0), tl.arange(0, D)
    tl.store(y_ptr + m, tl.sum(tl.load(weight_ptr + m * D + d) * tl.load(x_ptr + d)))


x, weight, y = lab.randn(32), lab.randn(10, 32), lab.unwritten(10)
first_gemv_kernel[(10,)](x, weight, y, D=32)
lab.assert_close(y, weight @ x)

# %% [markdown]
# The shipped one gives a program `BM` rows, so that it reads `x` less often, and takes them `BD` columns at a time. It
# keeps a whole `[BM, BD]` tile of running products, and sums along the rows only once, after the loop. Such a sum makes
# the threads wait for each other, and no load that is written after that barrier can start before it. With the one sum
# at the end, all of a program's loads can be in flight together. It then waits for HBM once, and not for each piece.
#
# Few launches matter more than a fast loop, so one launch takes several maps. The grid has the first map's tiles of
# rows, then the second's, and so on. A program subtracts each map's number of tiles in turn, and works on the map for
# which what remains is in range. The first matrix of a low-rank map is stored transposed, so each map brings its
# strides. With a few sequences, neighbouring programs take the same rows, and all but one find them in the L2 cache.


# %% tags=["ops"] module="rwkv7.gemv"
@jit
def rows_times_vector(
    row_ptrs: tl.tensor,
    exists: tl.tensor,
    x_ptr: tl.tensor,
    D: tl.constexpr,
    STRIDE: tl.constexpr,
    BD: tl.constexpr,
    ACC: tl.constexpr,
) -> tl.tensor:
    products = tl.zeros([row_ptrs.shape[0], BD], ACC)
    for start in tl.static_range(0, D, BD):
        d = start + tl.arange(0, BD)[None, :].to(tl.int64)
        x = load(x_ptr, d, d < D, ACC)
        products += x * load(row_ptrs[:, None], d * STRIDE, exists[:, None] & (d < D), ACC)
    return tl.sum(products, axis=1)


@jit
def gemv_kernel(
    x_ptrs: tl.tuple,
    weight_ptrs: tl.tuple,
    y_ptrs: tl.tuple,
    B: tl.constexpr,
    D: tl.constexpr,
    M: tl.constexpr,
    M_STRIDES: tl.constexpr,
    D_STRIDES: tl.constexpr,
    SQUARED_RELU: tl.constexpr,
    BM: tl.constexpr,
    BD: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    n, tile = program % B, program // B
    for j in tl.static_range(len(weight_ptrs)):
        if (tile >= 0) & (tile * BM < M[j]):
            m = tile * BM + tl.arange(0, BM)
            row_ptrs = weight_ptrs[j] + m * M_STRIDES[j]
            y = rows_times_vector(row_ptrs, m < M[j], x_ptrs[j] + n * D, D, D_STRIDES[j], BD, ACC)
            if SQUARED_RELU:
                y = tl.where(y < 0, 0, y * y)
            tl.store(y_ptrs[j] + n * M[j] + m, y, mask=m < M[j])
        tile -= (M[j] + BM - 1) // BM


# %% [markdown]
# With more sequences, the GEMV reads each weight again and again. Then cuBLAS's matmuls win, although a block takes
# twice as many launches with them. So `by_gemv` and `by_matmuls` take the same arguments.


# %% tags=["ops"] module="rwkv7.gemv"
class Map(NamedTuple):
    x: Tensor  # [B, D], and contiguous
    weight: Tensor  # [M, D]


def by_gemv(*maps: Map, with_squared_relu: bool = False) -> Sequence[Tensor]:
    xs, weights = zip(*maps, strict=True)
    (B, D), M = xs[0].shape, tuple(len(each) for each in weights)
    ys = tuple(xs[0].new_empty(B, size, dtype=matmul_dtype(xs[0])) for size in M)
    m_strides, d_strides = zip(*(each.stride() for each in weights), strict=True)
    BM, BD = 4, min(next_power_of_2(D), 1024)  # each of 128 threads loads eight neighbouring weights
    grid, ACC = (B * sum(cdiv(size, BM) for size in M),), accumulator(xs[0].dtype)
    gemv_kernel[grid](xs, weights, ys, B, D, M, m_strides, d_strides, with_squared_relu, BM, BD, ACC, num_warps=4)
    return ys


def by_matmuls(*maps: Map, with_squared_relu: bool = False) -> Sequence[Tensor]:
    ys = [nn.functional.linear(each.x, each.weight) for each in maps]
    return [squared_relu(y) for y in ys] if with_squared_relu else ys


# %% [markdown]
# ## The norm and the mixes
#
# With one token, the token before is simply the cache. So one program can take a sequence's row through the addition,
# the norm, the shift and the mixes, and then overwrite the cache. Again it asks for all that it needs before its first
# sum. To overwrite what it has read takes [a barrier](../1_triton/08_debugging.py#What-the-interpreter-cannot-show),
# since the compiler may give the same element to several threads.


# %% tags=["ops"] module="rwkv7.fused_step"
@jit
def norm_and_mix_kernel(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    norm_ptrs: tl.tuple,
    mu_ptrs: tl.tuple,
    total_ptr: tl.tensor,
    mixed_ptrs: tl.tuple,
    eps: tl.float64,
    D: tl.constexpr,
    BD: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    d = tl.arange(0, BD)[None, :]
    at, inside = tl.program_id(0).to(tl.int64) * D + d, d < D
    total, previous = load(x_ptr, at, inside, ACC), load(cache_ptr, at, inside, ACC)
    gamma, beta = load_all(norm_ptrs, d, inside, ACC)
    mu = load_all(mu_ptrs, d, inside, ACC)
    if residual_ptr is not None:
        total += load(residual_ptr, at, inside, ACC)

    normalised, _, _ = normalise(total, inside, eps, D, RMS=False)
    y = normalised * gamma + beta
    for j in tl.static_range(len(mu_ptrs)):
        tl.store(mixed_ptrs[j] + at, y + mu[j] * (previous - y), mask=inside)
    store_if_wanted(total_ptr, at, total, inside)
    tl.debug_barrier()
    tl.store(cache_ptr + at, y, mask=inside)


def norm_and_mix(
    x: Tensor, residual: Tensor | None, cache: Tensor, norm: nn.LayerNorm, *mu: Tensor
) -> tuple[Tensor, Sequence[Tensor]]:
    """The new residual, and a `[B, D]` mix for each `mu`."""
    (B, D), BD = x.shape, next_power_of_2(x.shape[1])
    total = None if residual is None else torch.empty_like(residual)
    mixed = tuple(torch.empty_like(x) for _ in mu)
    affine, mixes = all_contiguous([norm.weight, norm.bias]), all_contiguous(mu)
    ACC, warps = accumulator(x.dtype), min(cdiv(BD, 256), 16)
    norm_and_mix_kernel[(B,)](x, residual, cache, affine, mixes, total, mixed, norm.eps, D, BD, ACC, num_warps=warps)
    return x if total is None else total, mixed


# %% [markdown]
# ## A head's step
#
# A low-rank map has two matrices. The GEMV above takes the token through the first, to a *middle* of $R$ numbers. Each
# column of the second serves one feature, so a head can take its own $K$ columns, and needs no launch for them. We keep
# the loading apart from the multiplying, so that again every load can come before the first sum. `load_operand` leaves
# a tile in its own dtype, which in 16 bits saves registers.


# %% tags=["ops"] module="rwkv7.fused_step"
class LowRank(NamedTuple):
    middle: Any  # [B, R], before its activation
    second: Any  # [R, D]


@jit
def load_low_rank(
    ptrs: LowRank, n: tl.tensor, d: tl.tensor, inside: tl.tensor, R: tl.constexpr, BR: tl.constexpr, D: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Sequence n's middle as a column, and the columns `d` of the second matrix."""
    m = tl.arange(0, BR)[:, None]
    return load_operand(ptrs.middle, n * R + m, m < R), load_operand(ptrs.second, m * D + d, (m < R) & inside)


# %% [markdown]
# The kernel has a program for each head of each sequence. It joins
# [the gates and the value residual](../5_layers_and_losses/12_rwkv7_gates.py), one step of
# [the recurrence](../4_dplr/01_dplr_recurrent.py), and
# [the gated group norm](../5_layers_and_losses/13_gated_group_norm.py). The weights `k_k`, `k_a` and `r_k` are $\nu$,
# $\mu$ and $\rho$, as they are there.
#
# $$
# \begin{aligned}
# w &= -e^{-1/2}\, \sigma(z^w + w_0), \qquad \alpha = \sigma(z^\alpha + \alpha_0), \qquad
# \kappa = \frac{k \odot \nu}{\lVert k \odot \nu \rVert}, \\
# k &\leftarrow k \odot (1 + (\alpha - 1) \odot \mu), \qquad
# v \leftarrow v + \sigma(z + v_0) \odot (v_\text{first} - v), \\
# S &\leftarrow \operatorname{diag}(e^w)\, S - (\kappa \odot \alpha)\, \kappa^\top S + k\, v^\top, \\
# y &= \left(\operatorname{norm}(S^\top r) \odot \gamma + \beta + (r \odot k)^\top \rho \; v\right) \odot g .
# \end{aligned}
# $$
#
# Whatever runs along the keys of $S$ is a column, with the index `i`, and whatever runs along its values is a row, with
# `j`. A second matrix always has a head's features along `j`, so we stand the sums for the decay and the rate up as
# columns. The new state goes straight over the old.


# %% tags=["ops"] module="rwkv7.fused_step"
class LowRankMaps(NamedTuple):
    """The four low-rank maps. The first layer has no value residual, so that comes last."""

    decay: LowRank
    rate: LowRank
    gate: LowRank
    value: LowRank | None = None


@jit
def step_heads_kernel(
    rk_ptrs: tl.tuple,
    v_ptr: tl.tensor,
    key_weight_ptrs: tl.tuple,
    norm_ptrs: tl.tuple,
    maps: LowRankMaps,
    v_first_ptr: tl.tensor,
    v0_ptr: tl.tensor,
    S_ptr: tl.tensor,
    y_ptr: tl.tensor,
    largest: tl.float64,
    key_eps: tl.float64,
    norm_eps: tl.float64,
    RANKS: tl.constexpr,
    H: tl.constexpr,
    K: tl.constexpr,
    BR: tl.constexpr,
    BK: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    place = tl.program_id(0).to(tl.int64)
    n, h = place // H, place % H
    i, j = tl.arange(0, BK)[:, None], tl.arange(0, BK)[None, :]
    is_key, is_value = i < K, j < K
    d, at, state_at = h * K + j, place * K + j, (place * K + i) * K + j

    S = load(S_ptr, state_at, is_key & is_value, ACC)
    r, k = load_all(rk_ptrs, place * K + i, is_key, ACC)
    v = load(v_ptr, at, is_value, ACC)
    w0, alpha0, nu, mu, rho = load_all(key_weight_ptrs, h * K + i, is_key, ACC)
    gamma, beta = load_all(norm_ptrs, d, is_value, ACC)
    w_middle, w2 = load_low_rank(maps.decay, n, d, is_value, RANKS[0], BR[0], H * K)
    a_middle, a2 = load_low_rank(maps.rate, n, d, is_value, RANKS[1], BR[1], H * K)
    g_middle, g2 = load_low_rank(maps.gate, n, d, is_value, RANKS[2], BR[2], H * K)
    if v_first_ptr is not None:
        v_middle, v2 = load_low_rank(maps.value, n, d, is_value, RANKS[3], BR[3], H * K)
        v_first, v0 = load(v_first_ptr, at, is_value, ACC), load(v0_ptr, d, is_value, ACC)
        z = tl.sum(v_middle.to(ACC) * v2, axis=0)[None, :]
        v += tl.sigmoid(z + v0) * (v_first - v)

    tanh = 2 * tl.sigmoid(2 * w_middle.to(ACC)) - 1  # Triton has no tanh of its own
    zw = tl.sum(tanh * w2, axis=0)[:, None]
    za = tl.sum(a_middle.to(ACC) * a2, axis=0)[:, None]
    g = tl.sum(tl.sigmoid(g_middle.to(ACC)) * g2, axis=0)[None, :]
    w, alpha = -largest.to(ACC) * tl.sigmoid(zw + w0), tl.sigmoid(za + alpha0)
    kappa = k * nu
    kappa /= tl.sqrt(tl.sum(kappa * kappa) + key_eps.to(ACC))
    k *= 1 + (alpha - 1) * mu

    u = tl.sum(-kappa * S, axis=0)[None, :]
    S = tl.exp(w) * S + kappa * alpha * u + k * v
    o = tl.sum(r * S, axis=0)[None, :]

    normalised, _, _ = normalise(o, is_value, norm_eps, K, RMS=False)
    c = tl.sum(r * k * rho)
    tl.store(y_ptr + at, (normalised * gamma + beta + c * v) * g, mask=is_value)
    tl.debug_barrier()
    tl.store(S_ptr + state_at, S, mask=is_key & is_value)


# %% fold="Launching it" tags=["ops"] module="rwkv7.fused_step"
KEY_EPS = 1e-24  # the default of prepare_rwkv7


def held_by_a_head(K: int, ranks: Sequence[int]) -> int:
    """The size of a program's tiles, in 16-bit numbers. The state is twice as wide."""
    BK = next_power_of_2(K)
    return BK * (2 * BK + sum(map(next_power_of_2, ranks)))


def step_heads(
    att: Any, r: Tensor, k: Tensor, v: Tensor, middles: Sequence[Tensor], v_first: Tensor | None, S: Tensor
) -> Tensor:
    (B, H, K, _), y = S.shape, torch.empty_like(v)
    seconds, v0 = [att.w2, att.a2, att.g2], None
    if v_first is not None:
        seconds, v0 = [*seconds, att.v2], att.v0.contiguous()
    ranks = tuple(len(each) for each in seconds)
    step_heads_kernel[(B * H,)](
        rk_ptrs=(r, k),
        v_ptr=v,
        key_weight_ptrs=all_contiguous([att.w0, att.a0, att.k_k, att.k_a, att.r_k]),
        norm_ptrs=all_contiguous([att.ln_x.weight, att.ln_x.bias]),
        maps=LowRankMaps(*map(LowRank, middles, all_contiguous(seconds))),
        v_first_ptr=v_first,
        v0_ptr=v0,
        S_ptr=S,
        y_ptr=y,
        largest=LARGEST_DECAY,
        key_eps=KEY_EPS,
        norm_eps=att.ln_x.eps,
        RANKS=ranks,
        H=H,
        K=K,
        BR=tuple(map(next_power_of_2, ranks)),
        BK=next_power_of_2(K),
        ACC=accumulator(S.dtype),
        num_warps=4 if held_by_a_head(K, ranks) <= 2**15 else 8,
    )
    return y


# %% [markdown]
# ## The whole step
#
# Here are the seven launches of the picture, for each block in turn.


# %% tags=["ops"] module="rwkv7.fused_step"
Multiply = Callable[..., Sequence[Tensor]]


def step_blocks(blocks: Any, x: Tensor, state: Sequence[Any], multiply: Multiply) -> tuple[Tensor, Any]:
    """From `[B, D]` tokens to the last result and the residual. It overwrites the state. All must be contiguous."""
    residual = v_first = None
    for block, (time_cache, S, channel_cache) in zip(blocks, state, strict=True):
        att, ffn = block.att, block.ffn
        mu = att.x_r, att.x_w, att.x_k, att.x_v, att.x_a, att.x_g
        residual, (xr, xw, xk, xv, xa, xg) = norm_and_mix(x, residual, time_cache, block.ln1, *mu)
        low_rank = [Map(xw, att.w1.T), Map(xa, att.a1.T), Map(xg, att.g1.T)]
        if v_first is not None:
            low_rank.append(Map(xv, att.v1.T))
        full_rank = Map(xr, att.receptance.weight), Map(xk, att.key.weight), Map(xv, att.value.weight)
        *middles, r, k, v = multiply(*low_rank, *full_rank)  # a strided read is slower, so those programs start first
        y = step_heads(att, r, k, v, middles, v_first, S)
        (x,) = multiply(Map(y, att.output.weight))
        v_first = v if v_first is None else v_first

        residual, (m,) = norm_and_mix(x, residual, channel_cache, block.ln2, ffn.x_k)
        (z,) = multiply(Map(m, ffn.key.weight), with_squared_relu=True)
        (x,) = multiply(Map(z, ffn.value.weight))
    return x, residual


# %% [markdown]
# The embedding, the two outer norms and the head happen once for each token, so we leave them as the model has them.
# Beside this fused step we keep a general one, which calls the model, and copies the new state over the old. Both take
# a `LanguageModel` and `[B, 1]` tokens, and return `[B, V]` logits.


# %% tags=["ops"] module="rwkv7.decoder"
def fused_step(model: Any, tokens: Tensor, state: State, multiply: Multiply) -> Tensor:
    x = add_norm(KERNELS, model.blocks[0].ln0, model.emb(tokens), None)
    x, residual = step_blocks(model.blocks, x[:, 0].contiguous(), state, multiply)
    return model.head(add_norm(KERNELS, model.ln_out, x[:, None], residual[:, None]))[:, 0]


def step_by_calling(model: Any, tokens: Tensor, state: State) -> Tensor:
    logits, new_state = model(tokens, state)
    for i in range(3):  # one launch copies this tensor of every layer
        torch._foreach_copy_([layer[i] for layer in state], [layer[i] for layer in new_state])
    return logits[:, 0]


# %% [markdown]
# The fused step reads the weights of a block's modules, and calls none of them. So it needs a model with no
# [hook or adapter](01_block.py#Two-sets-of-parts), whose blocks are just like new ones. To tell, we compare each
# block's outline with that of a twin.


# %% fold="Whether a model is as it was made" tags=["ops"] module="rwkv7.decoder"
def outline(block: nn.Module) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, module in block.named_modules(remove_duplicate=False):
        weights = {own: (each.shape, each.layout) for own, each in module._parameters.items() if each is not None}
        found[name] = type(module), weights, has_plain_weights(module), getattr(module, "num_groups", None)
    return found


@functools.cache
def usual_outline(D: int, K: int, inner: InnerWidths, is_first: bool) -> dict[str, Any]:
    with torch.device("meta"):
        return outline(Block(D, K, inner, is_first))


def is_as_made(model: Any) -> bool:
    if model.parts != KERNELS or not runs_only_stock_code(model) or not is_stock_function(model.features):
        return False
    sizes = model.width, model.head_size, model.inner_widths
    return len(model.blocks) > 0 and all(
        outline(block) == usual_outline(*sizes, layer == 0) and is_stock_function(block.att.finish)
        for layer, block in enumerate(model.blocks)
    )


# %% [markdown]
# It must also pay. A head's tiles have to fit in a program's registers, as they do for both of our models. And every
# sequence reads the second matrices again. If those are as large as the 2.9B model's, then beyond about a thousand
# heads in all, the model's own matmuls are faster. We found these limits, and the GEMV's, by timing both models. The
# interpreter is too slow for the GEMV.


# %% tags=["ops"] module="rwkv7.decoder"
Step = Callable[[Any, Tensor, State], Tensor]
MOST_HELD, MOST_HELD_BY_MANY, MANY_HEADS = 2**16, 2**15, 1024
MOST_FEATURES_FOR_GEMV = 8192


def choose_step(model: Any, tokens: Tensor) -> Step:
    if torch.compiler.is_compiling() or is_transformed():  # our three kernels are not registered with PyTorch
        return step_by_calling
    features, K = len(tokens) * model.width, model.head_size
    most_held = MOST_HELD_BY_MANY if features // K > MANY_HEADS else MOST_HELD
    if held_by_a_head(K, model.inner_widths[:4]) > most_held or not is_as_made(model):
        return step_by_calling
    suits_gemv = tokens.is_cuda and features <= MOST_FEATURES_FOR_GEMV
    return functools.partial(fused_step, multiply=by_gemv if suits_gemv else by_matmuls)


# %% [markdown]
# ## The graph
#
# A graph replays the same kernels on the same addresses. So its inputs must live in buffers that never move. We copy
# each new token into such a buffer, and either kind of step leaves the new state where the old one was. With a
# transformer this is awkward, as it keeps ever more keys and values. For us the shapes never change, and no operator
# makes the host wait. Nothing can be compiled while a graph is recorded, so we first take one step on a spare state.


# %% tags=["ops"] module="rwkv7.decoder"
def copy_of(state: State) -> State:
    dense = functools.partial(torch.clone, memory_format=torch.contiguous_format)
    return [(dense(time_cache), dense(S), dense(channel_cache)) for time_cache, S, channel_cache in state]


class Decoder(nn.Module):
    """Takes `[B, 1]` tokens to `[B, V]` logits, and keeps the state. The next call may overwrite the logits."""

    def __init__(self, model: nn.Module, state: State, use_graph: bool, step: Step | None = None) -> None:
        super().__init__()
        with torch.inference_mode(False), torch.no_grad():  # so that the buffers can be overwritten in any mode
            self.model, self.state = model, copy_of(state)
            self.tokens = state[0][0].new_zeros(len(state[0][0]), 1, dtype=torch.int64)
        self.fixed_step = step
        self.graph = self.capture() if use_graph else None

    def step(self, state: State) -> Tensor:
        step = self.fixed_step or choose_step(self.model, self.tokens)  # anew, as the model may have been changed
        return step(self.model, self.tokens, state)

    def capture(self) -> torch.cuda.CUDAGraph:
        # Autocast's cached copies of the weights could be freed while the graph still reads them.
        uncached = torch.autocast("cuda", enabled=torch.is_autocast_enabled("cuda"), cache_enabled=False)
        with torch.no_grad(), uncached, torch.cuda.device(self.tokens.device):
            self.step(copy_of(self.state))
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
                self.logits = self.step(self.state)
        return graph

    def forward(self, tokens: Tensor) -> Tensor:
        with torch.no_grad():
            self.tokens.copy_(tokens)
            if self.graph is None:
                return self.step(self.state)
        self.graph.replay()
        return self.logits


# %% [markdown]
# ## Checks
#
# Decoding has no gradients. The GEMV is checked alone, on maps of several sizes, of which some are transposed.


# %% tags=["checks"] module="rwkv7.gemv"
@lab.check(lab.case(B=2, D=1100, with_squared_relu=False), lab.case(B=1, D=5, with_squared_relu=True))
def gemv_matches_matmuls(B: int, D: int, with_squared_relu: bool) -> None:
    weights = lab.randn(8, D), lab.randn(7, D), lab.randn(D, 1).T, lab.randn(D, 9).T
    maps = [Map(lab.randn(B, D), each) for each in weights]
    expected = torch.cat([each.x.double() @ each.weight.double().T for each in maps], dim=1)
    expected = expected.relu().square() if with_squared_relu else expected
    lab.assert_close(torch.cat(list(by_gemv(*maps, with_squared_relu=with_squared_relu)), dim=1), expected, dtype=FP32)


# %% [markdown]
# Then a decoder takes two tokens from a state that has a past. Its logits and its state must be those of the plain
# model in `float64`. On a GPU, it goes through the graph.


# %% tags=["checks"] module="rwkv7.decoder"
def tensors_of(state: State) -> list[Tensor]:
    return [each for layer in state for each in layer]


@lab.check(
    lab.case(sizes=(50, 10, 2, 5), B=1, inner=(3, 5, 2, 70, 11)),
    lab.case(sizes=(50, 32, 2, 16), B=2, gemv=False, zero_key=True),
    lab.full_size(sizes=(65536, 768, 2, 64), B=1, dtype=BF16),
    lab.full_size(sizes=(256, 2560, 2, 64), B=2, dtype=BF16),
    lab.full_size(sizes=(256, 768, 2, 64), B=64, gemv=False, dtype=BF16),
    lab.full_size(sizes=(256, 256, 2, 128), B=1, dtype=torch.float16),
)
def decoder_matches_reference(
    sizes: Any,
    B: int,
    gemv: bool = True,
    dtype: torch.dtype = FP32,
    inner: Any = None,
    zero_key: bool = False,
    step: Any = fused_step,
) -> None:
    (V, D, layers, K), multiply = sizes, by_gemv if gemv else by_matmuls
    kind = functools.partial(LanguageModel, inner_widths=inner)
    model, tokens = random_model(V, D, layers, K, dtype, kind).requires_grad_(False), lab.labels(V, B, 5)
    if zero_key:
        model.blocks[1].att.k_k[..., :K] = 0  # a key with no length, which only the epsilon saves
    model.kernels = False  # for the reference; a step that is given to the decoder ignores it
    start, limit = model(tokens[:, :3])[1], 8 * lab.TOLERANCES[dtype]
    expected, expected_state = copy.deepcopy(model).double()(tokens[:, 3:], start)
    decoder = Decoder(model, start, tokens.is_cuda, functools.partial(step, multiply=multiply))
    for t in range(2):
        lab.assert_close(decoder(tokens[:, 3 + t, None]), expected[:, t], dtype=dtype, tolerance=limit, name="logits")
    for ours, right in zip(tensors_of(decoder.state), tensors_of(expected_state), strict=True):
        lab.assert_close(ours.flatten(1), right.flatten(1), dtype=ours.dtype, tolerance=limit, name="state")


# %%
lab.run(gemv_matches_matmuls, decoder_matches_reference)

# %% [markdown]
# A step that fails to keep its new state gets the first token right. That is why the check takes two.


# %%
def forgetful(model, tokens, state, multiply):
    return fused_step(model, tokens, copy_of(state), multiply)


with lab.rejected():
    decoder_matches_reference.function((50, 16, 1, 16), 1, gemv=False, step=forgetful)

# %% [markdown]
# ## Performance
#
# We time one step for $B$ sequences at once. The floor is to read the weights, and to read and write the state. Three
# curves each give up one thing: the graph, the fusing or the GEMV. "Eager" is the model with `kernels=False`, and no
# graph. Each call moves a decoder's state on, so when errors are measured, `restart` first puts it back.


# %% fold="The benchmarks" tags=["checks"] module="rwkv7.decoder"
def decoding_step(model: LanguageModel, start: State, use_graph: bool, step: Step | None = None) -> Any:
    @functools.cache
    def decoder() -> Decoder:
        """It is made in the first call, so that the time of that call includes compiling and recording."""
        return Decoder(model, start, use_graph, step)

    def take_step(tokens: Tensor, restart: bool) -> Tensor:
        if restart:
            torch._foreach_copy_(tensors_of(decoder().state), tensors_of(start))
        return decoder()(tokens)

    return take_step


def decoding_workload(model: LanguageModel, B: int) -> lab.Workload:
    plain, tokens = copy.copy(model.requires_grad_(False)), lab.labels(model.vocab_size, B, 1)
    plain.kernels = False
    _, state = plain(tokens)
    _, state = plain(tokens, state)
    wide_state = [(x.double(), S.double(), y.double()) for x, S, y in state]
    weight_bytes = sum(each.nbytes for name, each in model.named_parameters() if name != "emb.weight")
    return lab.Workload(
        decoding_step(model, state, use_graph=True),
        decoding_step(copy.deepcopy(plain).double(), wide_state, use_graph=False),
        {"tokens": lab.labels(model.vocab_size, B, 1), "restart": False},
        least_bytes=weight_bytes + 2 * sum(each.nbytes for each in tensors_of(state)),
        peers={"eager": decoding_step(plain, state, use_graph=False)},
        alternatives={
            "no graph": decoding_step(model, state, use_graph=False),
            "not fused": decoding_step(model, state, use_graph=True, step=step_by_calling),
            "no GEMV": decoding_step(model, state, True, functools.partial(fused_step, multiply=by_matmuls)),
        },
        when_compared={"restart": True},
    )


@lab.benchmark("RWKV-7 0.1B, one token for each of B sequences", sizes=[1, 8, 64, 512], target=lab.NearFloor(5))
def generation_speed(B: int = 1) -> lab.Workload:
    return decoding_workload(random_model(65536, 768, 12, 64, BF16), B)


@lab.benchmark("RWKV-7 2.9B, one token for each of B sequences", sizes=[1, 16], target=lab.NearFloor(1.6))
def large_generation_speed(B: int = 1) -> lab.Workload:
    return decoding_workload(random_model(65536, 2560, 32, 64, BF16), B)


# %%
lab.show(generation_speed)

# %% [markdown]
# With no graph, the time is all the host's. The graph makes one sequence over 25 times as fast. Only then does fusing
# matter, by a factor of three, and the GEMV is half of what it saves. What is left is some 90 launches, still at 3 to 4
# µs each.
#
# More sequences come cheaply: 64 take under three times as long as one.

# %%
lab.show(large_generation_speed)

# %% [markdown]
# The large model has over 200 launches, which are now the smaller part of its time. So it comes much closer to its
# floor, at 1.4 times that. With 16 sequences it goes through cuBLAS, and fusing saves under a tenth.
#
# These times leave out [the drawing of the token](04_generating.py#Choosing-a-token), which is outside the graph. And a
# graph's memory is set aside when it is recorded, so the tables' MB do not include it.
#
# ## Takeaways
#
# - A small model's decoding is bound by launches. A graph removes what they cost the host, and only fusing removes what
#   they cost the GPU.
# - A kernel must end wherever a result needs what many programs wrote. Between such points, fuse it all.
# - In a short kernel, ask for every load before the first sum.
#
# ## Exercises
#
# **1.** A large model's step is mostly the reading of its weights, so smaller weights make it faster. Write a GEMV for
# `int8` weights with a `float32` scale for each row: $y_m = s_m \sum_d W_{md}\, x_d$. A program takes `BM` rows, whole.


# %%
# The checker of exercise 1. Run it before the cell below.
@lab.exercise(hint="Convert the weights after loading them, and scale each sum, not each weight.")
def int8_gemv(kernel):
    x, scales, y = lab.randn(20), lab.randn(10), lab.unwritten(10)
    weight = (lab.labels(255, 10, 20) - 127).to(torch.int8)
    kernel[(3,)](x, weight, scales, y, 10, 20, BM=4, BD=32)
    lab.assert_close(y, scales * (weight.float() @ x), name="y")


# %% tags=["exercise"]
@jit
def my_gemv_kernel(x_ptr, weight_ptr, scales_ptr, y_ptr, M, D, BM: tl.constexpr, BD: tl.constexpr):
    m, d = tl.program_id(0) * BM + tl.arange(0, BM), tl.arange(0, BD)
    # Load x, this program's rows and their scales. Then sum, scale and store.


int8_gemv.attempt(my_gemv_kernel)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# This halves the floor, but saves no launch. So it pays for the large model, and hardly for the small one.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 1, in code
@jit
def int8_gemv_kernel(x_ptr, weight_ptr, scales_ptr, y_ptr, M, D, BM: tl.constexpr, BD: tl.constexpr):
    m, d = tl.program_id(0) * BM + tl.arange(0, BM), tl.arange(0, BD)
    x, scales = tl.load(x_ptr + d, mask=d < D, other=0), tl.load(scales_ptr + m, mask=m < M)
    weights = tl.load(weight_ptr + m[:, None] * D + d, mask=(m[:, None] < M) & (d < D), other=0)
    tl.store(y_ptr + m, scales * tl.sum(weights.to(tl.float32) * x, axis=1), mask=m < M)


int8_gemv.verify(int8_gemv_kernel)

# %% [markdown]
# **2.** For the small model, from what $B$ on must a step move more bytes of state than of weights?
#
# <details markdown="1">
# <summary>Solution</summary>
#
# A sequence has 12 layers × 12 heads × 64² numbers of four bytes, which is 2.4 MB, read once and written once. The
# weights are 281 MB, so the answer is about 60. `step_by_calling` copies the state back, which moves it twice, and so
# it gets there at 30.
#
# </details>
#
# ## Sources
#
# - [gpt-fast](https://github.com/pytorch-labs/gpt-fast) decodes one sequence of a transformer near the bandwidth of
#   HBM, and goes on to weights of eight and four bits.

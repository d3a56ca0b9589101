# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # One token, quickly
#
# **Needs:** [The language model](02_language_model.py).
#
# A model writes by [decoding](../3_delta_rules/09_delta_decoding.py): it takes one token and a state, and gives the
# next token's logits and the next state. Someone is waiting for each of those steps, so what counts is *latency*, the
# time from a step's start to its end. The cost is quite unlike that of training. There is hardly any arithmetic, and
# nearly all the time goes to launches. In this chapter we make them cheap, and then we make them few.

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
from fla_book.ops.rwkv7.block import KERNELS, Block, ChannelMixing, TimeMixing, add_norm
from fla_book.ops.rwkv7.gates import LARGEST_DECAY
from fla_book.ops.rwkv7.heads import load_all
from fla_book.ops.rwkv7.language_model import LanguageModel, State
from fla_book.runtime import accumulator, all_contiguous, cdiv, jit, next_power_of_2
from fla_book.runtime.modules import has_plain_weights, is_plain_module, is_stock_function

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
# How far? A kernel's programs cannot wait for each other. So wherever a result needs a whole row that many programs
# wrote, one kernel must end and another begin. Each matmul needs its whole input, and each norm needs the whole result
# of the matmul before it. But all that lies between the two sets of maps in time mixing stays within one head. That
# leaves seven launches for a block, of three kernels.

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
# each weight is used just once. All that matters is to read the matrix at full speed, which takes many programs. So a
# first kernel gives each program one row, and one number of the result.


# %%
@jit
def first_gemv_kernel(x_ptr, weight_ptr, y_ptr, D: tl.constexpr):
    m, d = tl.program_id(0), tl.arange(0, D)
    tl.store(y_ptr + m, tl.sum(tl.load(weight_ptr + m * D + d) * tl.load(x_ptr + d)))


x, weight, y = lab.randn(32), lab.randn(10, 32), lab.unwritten(10)
first_gemv_kernel[(10,)](x, weight, y, D=32)
lab.assert_close(y, weight @ x)

# %% [markdown]
# The shipped one gives a program a few rows, so that it reads `x` less often. It takes them `BD` columns at a time, and
# adds the products up *elementwise*. A sum across a tile makes the threads wait for each other, and no load that is
# written after such a barrier can start before it. With the one sum at the end, all of a program's loads can be in
# flight together. It then waits for HBM once, and not once for each piece.
#
# Cheap launches matter more than a fast loop, so one launch takes several maps. The grid has the first map's blocks of
# rows, then the second's, and so on, and each program counts its way to its own map. The low-rank matrices are stored
# with their inputs first, so each map brings its strides. With a few sequences, neighbouring programs take the same
# rows, and all but one find them in the L2 cache.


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
    b, block = program % B, program // B
    for j in tl.static_range(len(weight_ptrs)):
        if (block >= 0) & (block * BM < M[j]):
            m = block * BM + tl.arange(0, BM)
            row_ptrs = weight_ptrs[j] + m * M_STRIDES[j]
            y = rows_times_vector(row_ptrs, m < M[j], x_ptrs[j] + b * D, D, D_STRIDES[j], BD, ACC)
            if SQUARED_RELU:
                y = tl.where(y < 0, 0, y * y)
            tl.store(y_ptrs[j] + b * M[j] + m, y, mask=m < M[j])
        block -= (M[j] + BM - 1) // BM


# %% [markdown]
# With more sequences, each weight is used more often, and cuBLAS's matmuls win in spite of their launches. So we write
# two functions that do the same job.


# %% tags=["ops"] module="rwkv7.gemv"
GEMV_ROWS, GEMV_WARPS, MOST_SEQUENCES_FOR_GEMV = 4, 4, 2


class Map(NamedTuple):
    x: Tensor  # [B, D], and contiguous
    weight: Tensor  # [M, D]


def by_gemv(*maps: Map, with_squared_relu: bool = False) -> Sequence[Tensor]:
    xs, weights = zip(*maps, strict=True)
    (B, D), M = xs[0].shape, tuple(len(each) for each in weights)
    ys = tuple(xs[0].new_empty(B, size) for size in M)
    strides = zip(*(each.stride() for each in weights), strict=True)
    BD = min(next_power_of_2(D), 256 * GEMV_WARPS)  # eight neighbouring weights for each thread
    grid = (B * sum(cdiv(size, GEMV_ROWS) for size in M),)
    constants = B, D, M, *strides, with_squared_relu, GEMV_ROWS, BD, accumulator(xs[0].dtype)
    gemv_kernel[grid](xs, weights, ys, *constants, num_warps=GEMV_WARPS)
    return ys


def by_matmuls(*maps: Map, with_squared_relu: bool = False) -> Sequence[Tensor]:
    ys = [nn.functional.linear(each.x, each.weight) for each in maps]
    return [squared_relu(y) for y in ys] if with_squared_relu else ys


# %% [markdown]
# ## The norm and the mixes
#
# With one token, the token before is simply the cache. So one program can take a sequence's row through the addition,
# the norm, the shift and the mixes, and then overwrite the cache. Again it asks for all that it needs before its first
# sum.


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

    n, _, _ = normalise(total, inside, eps, D, RMS=False)
    y = n * gamma + beta
    for j in tl.static_range(len(mu_ptrs)):
        tl.store(mixed_ptrs[j] + at, y + mu[j] * (previous - y), mask=inside)
    store_if_wanted(total_ptr, at, total, inside)
    tl.debug_barrier()  # two threads may hold the same element, and both must have read it
    tl.store(cache_ptr + at, y, mask=inside)


def norm_and_mix(
    x: Tensor, residual: Tensor | None, cache: Tensor, norm: nn.LayerNorm, *mu: Tensor
) -> tuple[Tensor, Sequence[Tensor]]:
    """The new residual, and a `[B, D]` mix for each `mu`."""
    (B, D), BD = x.shape, next_power_of_2(x.shape[1])
    total = None if residual is None else torch.empty_like(residual)
    mixed = tuple(torch.empty_like(x) for _ in mu)
    rows = all_contiguous([norm.weight, norm.bias]), all_contiguous(mu)
    numbers, warps = (norm.eps, D, BD, accumulator(x.dtype)), min(cdiv(BD, 256), 16)
    norm_and_mix_kernel[(B,)](x, residual, cache, *rows, total, mixed, *numbers, num_warps=warps)
    return x if total is None else total, mixed


# %% [markdown]
# ## A head's step
#
# A low-rank map has two matrices. The GEMV above takes the token through the first, to the narrow *middle*. Each column
# of the second serves one feature, so a head can take its own $K$ columns, and needs no launch for them. We keep the
# loading apart from the multiplying, so that again every load can come before the first sum.


# %% tags=["ops"] module="rwkv7.fused_step"
class LowRank(NamedTuple):
    middle: Any  # [B, R], before its activation
    second: Any  # [R, D]


@jit
def load_low_rank(
    ptrs: LowRank, n: tl.tensor, d: tl.tensor, inside: tl.tensor, R: tl.constexpr, BR: tl.constexpr, D: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Sequence n's middle as a column, and the columns `d` of the second matrix."""
    i = tl.arange(0, BR)[:, None]
    return load_operand(ptrs.middle, n * R + i, i < R), load_operand(ptrs.second, i * D + d, (i < R) & inside)


# %% [markdown]
# The kernel has a program for each head of each sequence, and holds nothing new. It is
# [the gates and the value residual](../5_layers_and_losses/12_rwkv7_gates.py), one step of
# [the recurrence](../4_dplr/01_dplr_recurrent.py), and
# [the gated group norm](../5_layers_and_losses/13_gated_group_norm.py), with the letters of those chapters. Whatever
# runs along the keys of $S$ is a column, with the index `i`, and whatever runs along its values is a row, with `j`. The
# new state goes straight over the old.


# %% tags=["ops"] module="rwkv7.fused_step"
class LowRankMaps(NamedTuple):
    """The four low-rank maps. The first layer has no value residual."""

    decay: LowRank
    rate: LowRank
    gate: LowRank
    residual: LowRank | None = None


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
    head = tl.program_id(0).to(tl.int64)
    n, i, j = head // H, tl.arange(0, BK)[:, None], tl.arange(0, BK)[None, :]
    first, is_key, is_value = head % H * K, i < K, j < K
    d, at, state_at = first + j, head * K + j, (head * K + i) * K + j

    S = load(S_ptr, state_at, is_key & is_value, ACC)
    r, k = load_all(rk_ptrs, head * K + i, is_key, ACC)
    v = load(v_ptr, at, is_value, ACC)
    w0, alpha0, nu, mu, rho = load_all(key_weight_ptrs, first + i, is_key, ACC)
    gamma, beta = load_all(norm_ptrs, d, is_value, ACC)
    w_middle, w2 = load_low_rank(maps.decay, n, d, is_value, RANKS[0], BR[0], H * K)
    a_middle, a2 = load_low_rank(maps.rate, n, d, is_value, RANKS[1], BR[1], H * K)
    g_middle, g2 = load_low_rank(maps.gate, n, d, is_value, RANKS[2], BR[2], H * K)
    if v_first_ptr is not None:
        v_middle, v2 = load_low_rank(maps.residual, n, d, is_value, RANKS[3], BR[3], H * K)
        v_first, v0 = load(v_first_ptr, at, is_value, ACC), load(v0_ptr, d, is_value, ACC)
        z = tl.sum(v_middle.to(ACC) * v2, axis=0)[None, :]
        v += tl.sigmoid(z + v0) * (v_first - v)

    tanh = 2 * tl.sigmoid(2 * w_middle.to(ACC)) - 1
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
    tl.debug_barrier()  # two threads may hold the same element, and both must have read it
    tl.store(S_ptr + state_at, S, mask=is_key & is_value)


# %% fold="Launching it" tags=["ops"] module="rwkv7.fused_step"
KEY_EPS, HEAD_WARPS = 1e-24, 8


def step_heads(
    att: TimeMixing, r: Tensor, k: Tensor, v: Tensor, middles: Sequence[Tensor], v_first: Tensor | None, S: Tensor
) -> Tensor:
    (B, H, K, _), y = S.shape, torch.empty_like(v)
    seconds, v0 = [att.w2, att.a2, att.g2], None
    if v_first is not None:
        seconds, v0 = [*seconds, att.v2], att.v0.contiguous()
    maps = LowRankMaps(*map(LowRank, middles, all_contiguous(seconds)))
    key_weights = all_contiguous([att.w0, att.a0, att.k_k, att.k_a, att.r_k])
    pointers = (r, k), v, key_weights, all_contiguous([att.ln_x.weight, att.ln_x.bias]), maps, v_first, v0, S, y
    ranks = tuple(len(each) for each in seconds)
    constants = ranks, H, K, tuple(map(next_power_of_2, ranks)), next_power_of_2(K), accumulator(S.dtype)
    step_heads_kernel[(B * H,)](*pointers, LARGEST_DECAY, KEY_EPS, att.ln_x.eps, *constants, num_warps=HEAD_WARPS)
    return y


# %% [markdown]
# ## The whole step
#
# Here are the seven launches of the picture. The embedding, the two outer norms and the head happen once for each
# token, so we leave them as the model has them.


# %% tags=["ops"] module="rwkv7.fused_step"
Multiply = Callable[..., Sequence[Tensor]]


def fused_step(model: LanguageModel, tokens: Tensor, state: State, multiply: Multiply) -> Tensor:
    """The `[B, V]` logits after `[B, 1]` tokens. It overwrites the state, which must be contiguous."""
    x, residual, v_first = model.emb(tokens)[:, 0].contiguous(), None, None
    block: Any
    for block, (time_cache, S, channel_cache) in zip(model.blocks, state, strict=True):
        att, ffn = block.att, block.ffn
        if block.ln0 is not None:
            x = add_norm(KERNELS, block.ln0, x, None)

        mu = att.x_r, att.x_w, att.x_k, att.x_v, att.x_a, att.x_g
        residual, (xr, xw, xk, xv, xa, xg) = norm_and_mix(x, residual, time_cache, block.ln1, *mu)
        firsts = [Map(xw, att.w1.T), Map(xa, att.a1.T), Map(xg, att.g1.T)]
        if v_first is not None:
            firsts.append(Map(xv, att.v1.T))
        squares = Map(xr, att.receptance.weight), Map(xk, att.key.weight), Map(xv, att.value.weight)
        *middles, r, k, v = multiply(*firsts, *squares)  # a strided read is slower, so those programs start first
        y = step_heads(att, r, k, v, middles, v_first, S)
        (x,) = multiply(Map(y, att.output.weight))
        v_first = v if v_first is None else v_first

        residual, (m,) = norm_and_mix(x, residual, channel_cache, block.ln2, ffn.x_k)
        (z,) = multiply(Map(m, ffn.key.weight), with_squared_relu=True)
        (x,) = multiply(Map(z, ffn.value.weight))
    return model.head(add_norm(KERNELS, model.ln_out, x, residual))


# %% [markdown]
# This reads the weights of a block's modules, and calls none of them. So every one must be
# [plain](01_block.py#Two-sets-of-parts), and just as the block made it. For any other model, a step calls the model,
# and copies the new state over the old. So does one for a model whose state or low-rank maps would not fit in a
# program's registers. The published ones do, with heads of 64.


# %% fold="Whether a model may take the fused step" tags=["ops"] module="rwkv7.fused_step"
def fits_in_registers(att: TimeMixing) -> bool:
    K, ranks = att.r_k.shape[1], [len(getattr(att, name, ())) for name in ("w2", "a2", "g2", "v2")]
    return K * max(2 * K, *ranks) <= 2**15


def is_plain_block(block: Any) -> bool:
    if type(block) is not Block or type(block.att) is not TimeMixing or type(block.ffn) is not ChannelMixing:
        return False
    att, ffn = block.att, block.ffn
    maps = att.receptance, att.key, att.value, att.output, ffn.key, ffn.value
    norms = (block.ln1, nn.LayerNorm), (block.ln2, nn.LayerNorm), (att.ln_x, nn.GroupNorm)
    return (
        all(is_plain_module(each, nn.Linear) and each.bias is None for each in maps)
        and all(is_plain_module(each, kind) and each.bias is not None for each, kind in norms)
        and att.ln_x.num_groups == len(att.r_k)
        and fits_in_registers(att)
        and is_stock_function(att.finish)
        and has_plain_weights(att)
        and has_plain_weights(ffn)
    )


def may_fuse_step(model: LanguageModel) -> bool:
    """For a model that runs only stock code."""
    if model.parts != KERNELS or not is_stock_function(model.features):
        return False
    return all(map(is_plain_block, model.blocks))


# %% tags=["ops"] module="rwkv7.decoder"
Step = Callable[[LanguageModel, Tensor, State], Tensor]


def step_by_calling(model: LanguageModel, tokens: Tensor, state: State) -> Tensor:
    logits, new_state = model(tokens, state)
    for old, new in zip(zip(*state, strict=True), zip(*new_state, strict=True), strict=True):
        torch._foreach_copy_(old, new)  # one launch for all the layers
    return logits[:, 0]


def choose_step(model: LanguageModel, tokens: Tensor) -> Step:
    if not may_fuse_step(model):
        return step_by_calling
    suits_gemv = tokens.is_cuda and len(tokens) <= MOST_SEQUENCES_FOR_GEMV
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

    def __init__(self, model: LanguageModel, state: State, use_graph: bool, step: Step | None = None) -> None:
        super().__init__()
        with torch.inference_mode(False), torch.no_grad():  # so that the buffers can be overwritten in any mode
            self.model, self.state = model, copy_of(state)
            self.tokens = state[0][0].new_zeros(len(state[0][0]), 1, dtype=torch.int64)
        self.step = step or choose_step(model, self.tokens)
        self.graph = self.capture() if use_graph else None

    def capture(self) -> torch.cuda.CUDAGraph:
        # Autocast's cached copies of the weights could be freed while the graph still reads them.
        uncached = torch.autocast("cuda", enabled=torch.is_autocast_enabled("cuda"), cache_enabled=False)
        with torch.no_grad(), uncached, torch.cuda.device(self.tokens.device):
            self.step(self.model, self.tokens, copy_of(self.state))
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
                self.logits = self.step(self.model, self.tokens, self.state)
        return graph

    def forward(self, tokens: Tensor) -> Tensor:
        with torch.no_grad():
            self.tokens.copy_(tokens)
            if self.graph is None:
                return self.step(self.model, self.tokens, self.state)
        self.graph.replay()
        return self.logits


# %% [markdown]
# ## Checks
#
# Decoding has no gradients. The GEMV is checked alone, on maps whose sizes fit no tile, one of them transposed.


# %% tags=["checks"] module="rwkv7.gemv"
@lab.check(lab.case(B=2, D=1100, with_squared_relu=False), lab.case(B=1, D=5, with_squared_relu=True))
def gemv_matches_matmuls(B: int, D: int, with_squared_relu: bool) -> None:
    weights = lab.randn(7, D), lab.randn(D, 1).T, lab.randn(D, 9).T
    maps = [Map(lab.randn(B, D), each) for each in weights]
    expected = torch.cat([each.x.double() @ each.weight.double().T for each in maps], dim=1)
    expected = expected.relu().square() if with_squared_relu else expected
    lab.assert_close(torch.cat(list(by_gemv(*maps, with_squared_relu=with_squared_relu)), dim=1), expected, dtype=FP32)


# %% [markdown]
# Then a decoder takes two tokens from a state that has a past. Its logits and its state must be those of the plain
# model in `float64`. On a GPU, it goes through the graph.


# %% tags=["checks"] module="rwkv7.decoder"
RAGGED = functools.partial(LanguageModel, inner_widths=(3, 5, 2, 70, 11))


@lab.check(
    lab.case(sizes=(50, 10, 2, 5), B=1, multiply=by_gemv, kind=RAGGED),
    lab.case(sizes=(50, 32, 2, 16), B=2, multiply=by_matmuls),
    lab.full_size(sizes=(65536, 768, 2, 64), B=1, multiply=by_gemv, dtype=BF16),
    lab.full_size(sizes=(256, 2560, 2, 64), B=2, multiply=by_gemv, dtype=BF16),
    lab.full_size(sizes=(256, 768, 2, 64), B=64, multiply=by_matmuls, dtype=BF16),
    lab.full_size(sizes=(256, 256, 2, 128), B=1, multiply=by_gemv, dtype=torch.float16),
)
def decoder_matches_reference(
    sizes: Any, B: int, multiply: Any, dtype: torch.dtype = FP32, kind: Any = LanguageModel, step: Any = fused_step
) -> None:
    V, D, layers, K = sizes
    model, tokens = random_model(V, D, layers, K, dtype, kind).requires_grad_(False), lab.labels(V, B, 5)
    model.kernels = False
    start, limit = model(tokens[:, :3])[1], 8 * lab.TOLERANCES[dtype]
    expected, expected_state = copy.deepcopy(model).double()(tokens[:, 3:], start)
    decoder = Decoder(model, start, tokens.is_cuda, functools.partial(step, multiply=multiply))
    for t in range(2):
        lab.assert_close(decoder(tokens[:, 3 + t, None]), expected[:, t], dtype=dtype, tolerance=limit, name="logits")
    for ours, right in zip(sum(decoder.state, ()), sum(expected_state, ()), strict=True):
        lab.assert_close(ours.flatten(1), right.flatten(1), dtype=ours.dtype, tolerance=limit, name="state")


# %%
lab.run(gemv_matches_matmuls, decoder_matches_reference)

# %% [markdown]
# A step that fails to keep its new state gets the first token right. That is why the check takes two.


# %%
def forgetful(model, tokens, state, multiply):
    return fused_step(model, tokens, copy_of(state), multiply)


with lab.rejected():
    decoder_matches_reference.function((50, 16, 1, 16), 1, by_matmuls, step=forgetful)

# %% [markdown]
# ## Performance
#
# We time one step for $B$ sequences at once. The floor is to read the weights, and to read and write the state. "Not
# fused" calls the model, in a graph. "Eager" calls it with `kernels=False`, and no graph. Each call moves a decoder's
# state on, so when errors are measured, `restart` first puts it back.


# %% fold="The benchmarks" tags=["checks"] module="rwkv7.decoder"
def decoding_step(model: LanguageModel, start: State, use_graph: bool, step: Step | None = None) -> Any:
    decoder = Decoder(model, start, use_graph, step)

    def take_step(tokens: Tensor, restart: bool) -> Tensor:
        if restart:
            torch._foreach_copy_(sum(decoder.state, ()), sum(start, ()))
        return decoder(tokens)

    return take_step


def decoding_workload(model: LanguageModel, B: int) -> lab.Workload:
    plain, tokens = copy.copy(model.requires_grad_(False)), lab.labels(model.vocab_size, B, 1)
    plain.kernels = False
    state = plain(tokens, plain(tokens)[1])[1]
    wide_state = [(x.double(), S.double(), y.double()) for x, S, y in state]
    weight_bytes = sum(each.nbytes for name, each in model.named_parameters() if name != "emb.weight")
    return lab.Workload(
        decoding_step(model, state, use_graph=True),
        decoding_step(copy.deepcopy(plain).double(), wide_state, use_graph=False),
        {"tokens": lab.labels(model.vocab_size, B, 1), "restart": False},
        least_bytes=weight_bytes + 2 * sum(each.nbytes for each in sum(state, ())),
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


@lab.benchmark("RWKV-7 2.9B, one token for each of B sequences", sizes=[1, 64], target=lab.NearFloor(1.6))
def large_generation_speed(B: int = 1) -> lab.Workload:
    return decoding_workload(random_model(65536, 2560, 32, 64, BF16), B)


# %%
lab.show(generation_speed)

# %% [markdown]
# PROSE

# %%
lab.show(large_generation_speed)

# %% [markdown]
# PROSE
#
# These times leave out the drawing of the token, which is outside the graph. And a graph's memory is set aside when it
# is recorded, so the tables' MB do not include it.
#
# ## Takeaways
#
# - Decoding is bound by launches. A graph removes what they cost the host, and only fusing removes what they cost the
#   GPU.
# - A kernel must end wherever a result needs a whole row that many programs wrote. Between such points, fuse it all.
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

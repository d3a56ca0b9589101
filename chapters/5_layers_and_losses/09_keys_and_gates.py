# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Keys and gates
#
# **Needs:** [The RWKV-7 block, and its six mixes](08_mixing.py).
#
# Two small operators stand around the recurrence in [RWKV-7's block](08_mixing.py). The *key update* shapes the key
# that goes in, and the *output gate* scales what comes out. Each works on a single token, and is memory-bound. They
# differ from each other, and from the l2 norm, in which way their sums run, and that alone decides a kernel's shape.
#
# | Operator | Sums along a head | Sums over the tokens, for a parameter |
# |---|---|---|
# | `fused_k_rwkv7` | No | Yes |
# | `l2norm` | Yes | No |
# | `gate_output_correction` | Yes | Yes |
#
# A head's keys have $K$ features, numbered $i$, and its values have $V$, numbered $j$. In RWKV-7 both are 64, and a
# token's $D$ features are $H$ such heads side by side.

# %%
import math
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from fla_book import lab
from fla_book.checks.common.inputs import BF16, FP16, FP32
from fla_book.checks.rwkv7.mixing import SIZES, VARIANTS, workload_of
from fla_book.ops.common.arguments import require_heads, require_row
from fla_book.ops.common.l2norm import l2norm_ref
from fla_book.ops.common.memory import load, slot_and_channels, store_if_wanted
from fla_book.ops.common.reductions import store_partial, sum_partials
from fla_book.ops.common.strips import TILE, allocate_partials, stages_for, strip_grid, strip_tile
from fla_book.runtime import (
    LARGEST_HEAD,
    Call,
    accumulator,
    all_contiguous,
    allocate_gradients,
    cdiv,
    contiguous,
    count_parts,
    is_traced,
    jit,
    join_heads,
    next_power_of_2,
    operator,
    require_shape,
    require_tensor,
    share_among,
    split_heads,
    unless_empty,
)

# %% [markdown]
# ## The key update
#
# A token erases from the state at its rate $\alpha$, which lies between 0 and 1. A token that erases little should
# perhaps also write little, with the weaker key $\alpha k$. RWKV-7 lets a learned row $\mu$ choose for each feature
# between that and the plain $k$. It is a mix again, $k + \mu\, (\alpha k - k)$, which is
#
# $$
# y = k\, \big(1 + (\alpha - 1)\, \mu\big) .
# $$
#
# In the operator's arguments, $\alpha$ is called `a` and $\mu$ is called `ka`.


# %% tags=["api"] module="rwkv7.key_update"
def k_update_ref(k: Tensor, a: Tensor, ka: Tensor) -> Tensor:
    """`fused_k_rwkv7` in plain PyTorch."""
    return (k * (1 + (a - 1) * ka.flatten())).to(k.dtype)


# %% [markdown]
# The formula is linear in each input alone, so each gradient is $dy$ times that input's coefficient:
#
# $$
# \begin{aligned}
# dk &= \big(1 + (\alpha - 1)\, \mu\big)\, dy, \\
# d\alpha &= k\, \mu\, dy, \\
# d\mu &= \textstyle\sum_t k_t\, (\alpha_t - 1)\, dy_t .
# \end{aligned}
# $$

# %%
k, alpha, mu = (lab.randn(*shape, dtype=torch.float64).requires_grad_() for shape in [(5, 8), (5, 8), (8,)])
dy = lab.randn(5, 8, dtype=torch.float64)
dk, dalpha, dmu = torch.autograd.grad(k_update_ref(k, alpha, mu), (k, alpha, mu), dy)

lab.assert_close(dk, (1 + (alpha - 1) * mu) * dy)
lab.assert_close(dalpha, k * mu * dy)
lab.assert_close(dmu, (k * (alpha - 1) * dy).sum(0))

# %% [markdown]
# The forward makes three passes and the backward five. The kernels are the last chapter's strips, with other formulas
# in the middle.


# %% tags=["ops"] module="rwkv7.key_update"
@jit(do_not_specialize=["T"])
def key_update_kernel(
    k_ptr: tl.tensor,
    alpha_ptr: tl.tensor,
    mu_ptr: tl.tensor,
    y_ptr: tl.tensor,
    T: tl.int64,
    D: tl.constexpr,
    BT: tl.constexpr,
    BD: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    tile, columns = slot_and_channels(D, BD)
    t, d = tile * BT + tl.arange(0, BT)[:, None], columns[None, :]
    at, inside = t * D + d, (t < T) & (d < D)
    k, alpha, mu = load(k_ptr, at, inside, ACC), load(alpha_ptr, at, inside, ACC), load(mu_ptr, d, d < D, ACC)
    tl.store(y_ptr + at, k * (1 + (alpha - 1) * mu), mask=inside)


@jit(do_not_specialize=["T"])
def key_update_backward_kernel(
    k_ptr: tl.tensor,
    alpha_ptr: tl.tensor,
    mu_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    dk_ptr: tl.tensor,
    dalpha_ptr: tl.tensor,
    dmu_ptr: tl.tensor,
    T: tl.int64,
    D: tl.constexpr,
    BT: tl.constexpr,
    BD: tl.constexpr,
    STAGES: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    d = tl.program_id(1).to(tl.int64) * BD + tl.arange(0, BD)[None, :]
    mu, dmu = load(mu_ptr, d, d < D, ACC), tl.zeros([BT, BD], ACC)
    for start in tl.range(tl.program_id(0).to(tl.int64) * BT, T, tl.num_programs(0) * BT, num_stages=STAGES):
        t = start + tl.arange(0, BT)[:, None]
        at, inside = t * D + d, (t < T) & (d < D)
        k, alpha, dy = load(k_ptr, at, inside, ACC), load(alpha_ptr, at, inside, ACC), load(dy_ptr, at, inside, ACC)
        store_if_wanted(dk_ptr, at, (1 + (alpha - 1) * mu) * dy, inside)
        store_if_wanted(dalpha_ptr, at, k * mu * dy, inside)
        dmu += k * (alpha - 1) * dy
    store_partial(dmu_ptr, dmu, d, D)


# %% [markdown]
# The host's side also follows the last chapter. Here every input is saved, so `allocate_gradients` can shape each
# wanted gradient after its input.


# %% tags=["ops"] module="rwkv7.key_update"
@operator
def key_update(k: Tensor, alpha: Tensor, mu: Tensor) -> Tensor:
    T, D, y = math.prod(k.shape[:-1]), k.shape[-1], k.new_empty(k.shape)
    if not is_traced(k):
        BT, BD = strip_tile(D)
        key_update_kernel[(cdiv(T, BT) * cdiv(D, BD),)](
            *map(contiguous, (k, alpha, mu)), y, T, D, BT, BD, accumulator(k.dtype)
        )
    return y


@operator
def key_update_backward(
    k: Tensor, alpha: Tensor, mu: Tensor, dy: Tensor, wanted: list[bool]
) -> tuple[Tensor, Tensor, Tensor]:
    T, D = math.prod(k.shape[:-1]), k.shape[-1]
    dk, dalpha, dmu = allocate_gradients([k, alpha, mu], wanted)
    if not is_traced(k):
        BT, BD = strip_tile(D)
        grid = strip_grid(k, cdiv(T, BT), cdiv(D, BD))
        partials = allocate_partials(dmu, grid[0])
        pointers = *map(contiguous, (k, alpha, mu, dy)), *unless_empty(dk, dalpha, partials)
        numbers = T, D, BT, BD, stages_for(k, alpha), accumulator(k.dtype)
        key_update_backward_kernel[grid](*pointers, *numbers)
        sum_partials(partials, dmu)
    return dk, dalpha, dmu


@key_update.backward(saving=["k", "alpha", "mu"])
def key_update_gradients(call: Call, dy: Tensor) -> dict[str, Tensor]:
    names = "k", "alpha", "mu"
    return dict(zip(names, key_update_backward(call.k, call.alpha, call.mu, dy, call.wants(*names)), strict=True))


# %% tags=["api"] module="rwkv7.key_update"
def fused_k_rwkv7(k: Tensor, a: Tensor, ka: Tensor) -> Tensor:
    """RWKV-7's key for writing: `k · (1 + (a − 1) · ka)`.

    Args:
        k: `[..., D]`.
        a: The rate, shaped like `k`.
        ka: `[D]` or `[1, 1, D]`.

    Returns:
        A tensor with the shape and dtype of `k`.
    """
    require_tensor("k", k, "... D")
    require_shape("a", a, k.shape, "like k", k.device)
    require_row("ka", ka, k)
    return key_update(k, a, ka)


# %% [markdown]
# ## The gated output
#
# Here $o$ is what a head has read from its state, after the head's norm. Two things happen to it. First the token gets
# a *bonus*: a direct share of its own value, which does not pass through the state. The size $c$ of that share is the
# match between its query and its key, with a learned weight $\rho_i$ on each feature. Then the gate $g$ scales the
# result. For one head,
#
# $$
# c = \sum_i r_i\, k_i\, \rho_i, \qquad y_j = (o_j + c\, v_j)\, g_j .
# $$
#
# The argument for $\rho$ is called `r_k`. In the model, $o$ and $g$ come with their heads joined into one axis, so the
# reference reshapes to fit.


# %% tags=["api"] module="rwkv7.output_gate"
def gate_output_correction_ref(o: Tensor, r: Tensor, k: Tensor, r_k: Tensor, v: Tensor, g: Tensor) -> Tensor:
    """`gate_output_correction` in plain PyTorch."""
    c = (r * k * r_k).sum(-1, keepdim=True)
    return ((o + (c * v).reshape(o.shape)) * g.reshape(o.shape)).to(o.dtype)


# %% [markdown]
# Backward, the gate comes off first: $do = g\, dy$, and $dg = (o + c\, v)\, dy$. The bonus $c\, v$ has the same
# gradient as $o$. The single number $c$ served every $j$, so $dc$ is a sum over $j$. And $c$ is a sum over $i$, so each
# of its terms receives the whole of $dc$:
#
# $$
# \begin{aligned}
# dv &= c\, do, & dc &= \textstyle\sum_j v_j\, do_j, \\
# dr &= dc\, k\, \rho, & dk &= dc\, r\, \rho, \\
# d\rho &= \textstyle\sum_t dc_t\, r_t\, k_t .
# \end{aligned}
# $$

# %%
shapes = [(5, 4), (5, 8), (5, 8), (8,), (5, 4), (5, 4)]
o, r, k, rho, v, g = inputs = [lab.randn(*shape, dtype=torch.float64).requires_grad_() for shape in shapes]
dy = lab.randn(5, 4, dtype=torch.float64)

c, do = (r * k * rho).sum(-1, keepdim=True), g * dy
dc = (v * do).sum(-1, keepdim=True)
by_hand = do, dc * k * rho, dc * r * rho, (dc * r * k).sum(0), c * do, (o + c * v) * dy
for ours, expected in zip(by_hand, torch.autograd.grad(gate_output_correction_ref(*inputs), inputs, dy), strict=True):
    lab.assert_close(ours, expected)

# %% [markdown]
# The forward reads five tensors and writes one. The backward reads those five and $dy$, and writes five: 17 passes in
# all. It makes $c$ again, as it holds $r$ and $k$ anyway.
#
# Both kinds of sum are here. For $c$, a tile must hold whole heads. For $d\rho$, a program must stay with the *same*
# heads from token to token. So we use strips that are cut between heads. A tile is `BH` heads of one token, with a head
# in each row.

# %% tags=["figure"]
lab.draw_boxes(
    "One token's four heads, cut into two strips; a strip is folded into a tile with a head in each row",
    {
        "A token's features, in two strips of BH = 2 heads": [
            lab.Boxes([f"head {h}"], h // 2, width=2) for h in range(4)
        ],
        "The first strip as a tile, and the sum of each row": [lab.Boxes(["head 0"], 0, 2), lab.GAP, lab.Boxes("c", 2)],
        " ": [lab.Boxes(["head 1"], 0, 2), lab.GAP, lab.Boxes("c", 2)],
    },
)

# %% [markdown]
# `head_tile` gives the addresses and the mask of such a tile, for keys or for values. The weight $\rho$ is laid out
# like a single token, so $t = 0$ gives its addresses, and those of its partial sums.


# %% tags=["ops"] module="rwkv7.heads"
@jit
def head_tile(t: tl.tensor, h: tl.tensor, H: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tuple[Any, Any]:
    i = tl.arange(0, BLOCK)[None, :]
    return (t * H + h[:, None]) * SIZE + i, (h[:, None] < H) & (i < SIZE)


# %% tags=["ops"] module="rwkv7.output_gate"
@jit
def output_gate_kernel(
    input_ptrs: tl.tuple,
    y_ptr: tl.tensor,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BH: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    o_ptr, r_ptr, k_ptr, rho_ptr, v_ptr, g_ptr = input_ptrs
    t, h = slot_and_channels(H, BH)
    key, in_key = head_tile(t, h, H, K, BK)
    value, in_value = head_tile(t, h, H, V, BV)
    r, k = load(r_ptr, key, in_key, ACC), load(k_ptr, key, in_key, ACC)
    o, v, g = load(o_ptr, value, in_value, ACC), load(v_ptr, value, in_value, ACC), load(g_ptr, value, in_value, ACC)
    c = tl.sum(r * k * load(rho_ptr, key - t * H * K, in_key, ACC), axis=1, keep_dims=True)
    tl.store(y_ptr + value, (o + c * v) * g, mask=in_value)


@jit(do_not_specialize=["T"])
def output_gate_backward_kernel(
    input_ptrs: tl.tuple,
    dy_ptr: tl.tensor,
    gradient_ptrs: tl.tuple,
    T: tl.int64,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BH: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    STAGES: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    o_ptr, r_ptr, k_ptr, rho_ptr, v_ptr, g_ptr = input_ptrs
    do_ptr, dr_ptr, dk_ptr, drho_ptr, dv_ptr, dg_ptr = gradient_ptrs
    h = tl.program_id(1).to(tl.int64) * BH + tl.arange(0, BH)
    weight, in_weight = head_tile(0, h, H, K, BK)
    rho, drho = load(rho_ptr, weight, in_weight, ACC), tl.zeros([BH, BK], ACC)
    for t in tl.range(tl.program_id(0).to(tl.int64), T, tl.num_programs(0), num_stages=STAGES):
        key, in_key = head_tile(t, h, H, K, BK)
        value, in_value = head_tile(t, h, H, V, BV)
        r, k = load(r_ptr, key, in_key, ACC), load(k_ptr, key, in_key, ACC)
        o, v = load(o_ptr, value, in_value, ACC), load(v_ptr, value, in_value, ACC)
        g, dy = load(g_ptr, value, in_value, ACC), load(dy_ptr, value, in_value, ACC)
        c, do = tl.sum(r * k * rho, axis=1, keep_dims=True), g * dy
        dc = tl.sum(v * do, axis=1, keep_dims=True)
        store_if_wanted(do_ptr, value, do, in_value)
        store_if_wanted(dg_ptr, value, (o + c * v) * dy, in_value)
        store_if_wanted(dv_ptr, value, c * do, in_value)
        store_if_wanted(dr_ptr, key, dc * k * rho, in_key)
        store_if_wanted(dk_ptr, key, dc * r * rho, in_key)
        drho += dc * r * k
    store_partial(drho_ptr, drho[None, :, :], tl.where(in_weight, weight, H * K)[None, :, :], H * K)


# %% [markdown]
# A tile takes as many whole heads as fit. The recurrences' [`require_heads`](../2_linear_attention/03_states.py) will
# check that a key has at most 256 features.


# %% tags=["ops"] module="rwkv7.heads"
def gate_sizes(k: Tensor, v: Tensor) -> tuple[int, ...]:
    (H, K), V = k.shape[-2:], v.shape[-1]
    BK, BV = next_power_of_2(K), next_power_of_2(V)
    return math.prod(k.shape[:-2]), H, K, V, min(next_power_of_2(H), TILE // max(BK, BV)), BK, BV


# %% tags=["ops"] module="rwkv7.output_gate"
@operator
def gate(o: Tensor, r: Tensor, k: Tensor, rho: Tensor, v: Tensor, g: Tensor) -> Tensor:
    y = o.new_empty(o.shape)
    if not is_traced(o):
        T, H, K, V, BH, BK, BV = gate_sizes(k, v)
        inputs = all_contiguous((o, r, k, rho, v, g))
        output_gate_kernel[(T * cdiv(H, BH),)](inputs, y, H, K, V, BH, BK, BV, accumulator(o.dtype))
    return y


@operator
def gate_backward(
    o: Tensor, r: Tensor, k: Tensor, rho: Tensor, v: Tensor, g: Tensor, dy: Tensor, wanted: list[bool]
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    do, dr, dk, drho, dv, dg = allocate_gradients([o, r, k, rho, v, g], wanted)
    if not is_traced(o):
        T, H, K, V, BH, BK, BV = gate_sizes(k, v)
        grid = strip_grid(o, T, cdiv(H, BH))
        partials = allocate_partials(drho, grid[0])
        inputs = all_contiguous((o, r, k, rho, v, g))
        gradients = tuple(unless_empty(do, dr, dk, partials, dv, dg))
        numbers = T, H, K, V, BH, BK, BV, stages_for(o, r, k, v, g), accumulator(o.dtype)
        output_gate_backward_kernel[grid](inputs, dy.contiguous(), gradients, *numbers)
        sum_partials(partials, drho)
    return do, dr, dk, drho, dv, dg


GATE_INPUTS = "o", "r", "k", "rho", "v", "g"


@gate.backward(saving=GATE_INPUTS)
def gate_gradients(call: Call, dy: Tensor) -> dict[str, Tensor]:
    gradients = gate_backward(call.o, call.r, call.k, call.rho, call.v, call.g, dy, call.wants(*GATE_INPUTS))
    return dict(zip(GATE_INPUTS, gradients, strict=True))


# %% tags=["api"] module="rwkv7.output_gate"
def gate_output_correction(o: Tensor, r: Tensor, k: Tensor, r_k: Tensor, v: Tensor, g: Tensor) -> Tensor:
    """RWKV-7's gated output: `(o + Σ(r · k · r_k) · v) · g`, with the sum over each head's features.

    Args:
        o: `[B, T, H · V]` or `[B, T, H, V]`.
        r: `[B, T, H, K]`, with K at most 256.
        k: Shaped like `r`.
        r_k: `[H, K]`.
        v: `[B, T, H, V]`.
        g: `[B, T, H · V]` or `[B, T, H, V]`.

    Returns:
        A tensor with the shape and dtype of `o`.
    """
    require_tensor("o", o)
    require_heads("r", r, "B T H K", o.device)
    require_tensor("v", v, "B T H V", device=o.device)
    (B, T, H, K), V = r.shape, v.shape[-1]
    for name, tensor, shape in [("k", k, (B, T, H, K)), ("r_k", r_k, (H, K)), ("v", v, (B, T, H, V))]:
        require_shape(name, tensor, shape, "to match r", o.device)
    for name, tensor in [("o", o), ("g", g)]:
        require_shape(name, tensor, (B, T, H * V), "to match v", o.device, also=(B, T, H, V))
    if V <= LARGEST_HEAD:
        return gate(o, r, k, r_k, v, g)
    parts = count_parts(v)  # a wider value goes as several heads, which share their r and k
    r, k, r_k = (share_among(parts, each, dim=-2) for each in (r, k, r_k))
    narrow_o, v, g = (split_heads(each.reshape(B, T, H, V), parts) for each in (o, v, g))
    return join_heads(gate(narrow_o, r, k, r_k, v, g), parts, V).view(o.shape)


# %% [markdown]
# ## Checks
#
# The cases have partly filled strips, odd head sizes, keys and values of different sizes, and a length past 65,535.


# %% tags=["checks"] module="rwkv7.output_gate"
def key_inputs(shape: tuple[int, ...], dtype: torch.dtype) -> dict[str, Any]:
    k, a = lab.randn(*shape, dtype=dtype), lab.randn(*shape, dtype=dtype).sigmoid()
    return {"k": k, "a": a, "ka": lab.randn(shape[-1], dtype=dtype)}


def gate_inputs(shape: tuple[int, ...], dtype: torch.dtype) -> dict[str, Any]:
    B, T, H, K, V = shape
    key, joined = (B, T, H, K), (B, T, H * V)
    shapes = {"o": joined, "r": key, "k": key, "r_k": (H, K), "v": (B, T, H, V), "g": joined}
    return {name: lab.randn(*each, dtype=dtype) for name, each in shapes.items()}


@lab.check(
    lab.case(shape=(2, 37, 100), dtype=FP32),
    lab.case(shape=(1, 5, 1100), dtype=BF16),
    lab.full_size(shape=(8, 4096, 4096), dtype=BF16),
    lab.full_size(shape=(2, 65540, 101), dtype=FP32),
)
def key_update_matches_reference(shape: tuple[int, ...], dtype: torch.dtype) -> None:
    lab.assert_matches_reference(fused_k_rwkv7, k_update_ref, **key_inputs(shape, dtype))


@lab.check(
    lab.case(shape=(2, 5, 3, 20, 7), dtype=FP32),
    lab.case(shape=(1, 3, 7, 64, 256), dtype=BF16),
    lab.full_size(shape=(8, 4096, 64, 64, 64), dtype=BF16),
    lab.full_size(shape=(1, 65537, 2, 8, 8), dtype=FP32),
    lab.full_size(shape=(3, 1001, 12, 256, 100), dtype=FP16),
)
def gate_matches_reference(shape: tuple[int, ...], dtype: torch.dtype) -> None:
    lab.assert_matches_reference(gate_output_correction, gate_output_correction_ref, **gate_inputs(shape, dtype))


@lab.check()
def keys_and_gates_pass_gradcheck() -> None:
    lab.assert_gradcheck(fused_k_rwkv7, **key_inputs((2, 3, 5), torch.float64))
    lab.assert_gradcheck(gate_output_correction, **gate_inputs((1, 3, 2, 5, 3), torch.float64))


# %%
lab.run(key_update_matches_reference, gate_matches_reference, keys_and_gates_pass_gradcheck)

# %% [markdown]
# It is easy to let the sum for $c$ run over the whole token. Only a case with several heads can notice that.


# %%
def one_bonus_for_all_heads(o, r, k, r_k, v, g):
    return (o + (r * k * r_k).sum((2, 3))[..., None] * v.flatten(2)) * g


lab.assert_matches_reference(one_bonus_for_all_heads, gate_output_correction_ref, **gate_inputs((2, 5, 1, 8, 8), FP32))
with lab.rejected():
    inputs = gate_inputs((2, 5, 3, 8, 8), FP32)
    lab.assert_matches_reference(one_bonus_for_all_heads, gate_output_correction_ref, **inputs)


# %% tags=["checks"] module="rwkv7.output_gate"
@lab.example(fused_k_rwkv7, k_update_ref)
def key_update_example(sample: lab.Sample) -> dict[str, Any]:
    D = sample.H * sample.D
    return {"k": sample.tokens(D), "a": sample.tokens(D), "ka": sample.parameter(*sample.choose((D,), (1, 1, D)))}


@lab.example(gate_output_correction, gate_output_correction_ref)
def gate_example(sample: lab.Sample) -> dict[str, Any]:
    H, V, K = sample.H, sample.D, sample.choose(sample.D, sample.D // 2 + 1)
    o, g = (sample.tokens(*sample.choose((H * V,), (H, V))) for _ in range(2))
    r, k, v = sample.tokens(H, K), sample.tokens(H, K), sample.tokens(H, V)
    return {"o": o, "r": r, "k": k, "r_k": sample.parameter(H, K), "v": v, "g": g}


# %% [markdown]
# ## Performance
#
# Both are timed on 64 heads of 64 features. The floors are 8 passes for the key update, and 17 for the gate.


# %% tags=["checks"] module="rwkv7.output_gate"
@lab.benchmark(
    "Key update, forward and backward, 8 × T × 4096",
    sizes=SIZES,
    target=lab.NearFloor(1.12),
    variants=VARIANTS,
    decodes=True,
)
def key_update_speed(T: int = 4096) -> lab.Workload:
    peers = lab.installed_peer("fla.ops.rwkv7.fused_k_update", "fused_k_rwkv7") | lab.torch_peers(k_update_ref)
    return workload_of(fused_k_rwkv7, k_update_ref, key_inputs((8, T, 4096), BF16), passes=8, peers=peers)


@lab.benchmark(
    "Gate, forward and backward, 8 × T × 64 × 64",
    sizes=SIZES,
    target=lab.NearFloor(1.1),
    variants=VARIANTS,
    decodes=True,
)
def gate_speed(T: int = 4096) -> lab.Workload:
    inputs = gate_inputs((8, T, 64, 64, 64), BF16)
    fla = lab.installed_peer("fla.ops.rwkv7.gate_output_correction", "gate_output_correction")
    peers = fla | lab.torch_peers(gate_output_correction_ref)
    return workload_of(gate_output_correction, gate_output_correction_ref, inputs, passes=17, peers=peers)


# %%
for benchmark in (key_update_speed, gate_speed):
    lab.show(benchmark)

# %% [markdown]
# On large tensors, both come within a few percent of their floors, so neither kind of sum costs anything that we can
# see. On `l2norm`, fla and `torch.compile` tied with us. Here they fall behind, as each operator has a parameter, whose
# gradient we form while the tile is at hand. On the left, as usual, the time is the host's.
#
# ## Takeaways
#
# - A sum along a row wants the whole row in one tile. A sum over the tokens wants a program that keeps its columns.
# - Strips that are cut between heads give both.
#
# ## Exercises
#
# **1.** Suppose that only $\rho$ is being trained. How many passes does the gate's backward kernel make?
#
# <details markdown="1">
# <summary>Solution</summary>
#
# Five. It stores no large tensor, and $d\rho$ needs only $r$, $k$, $v$, $g$ and $dy$. The source still loads $o$, but
# nothing uses the value once `dg_ptr` is `None`, so the compiler drops the load.
#
# </details>
#
# **2.** Suppose that `l2norm` and the key update read the same $k$. Write one kernel that gives both results, $\kappa$
# and $y$, with $\varepsilon = 10^{-6}$. `mu` is `[H, K]`, the other tensors are `[T, H, K]`, and the grid has
# `T * cdiv(H, BH)` programs. How many passes does it save?


# %%
# The checker of exercise 2. Run it before the cell below.
@lab.exercise(hint="The norm sums along a head, so take the gate's tile. μ is laid out like token 0.")
def both_keys(kernel):
    T, H, K = 3, 3, 20
    k, alpha, mu = lab.randn(T, H, K), lab.randn(T, H, K).sigmoid(), lab.randn(H, K)
    kappa, y = lab.unwritten(T, H, K), lab.unwritten(T, H, K)
    kernel[(T * cdiv(H, 2),)](k, alpha, mu, kappa, y, H, K, BH=2, BK=32)
    lab.assert_close(kappa, l2norm_ref(k), name="kappa")
    lab.assert_close(y, k * (1 + (alpha - 1) * mu), name="y")


# %% tags=["exercise"]
@jit
def my_both_keys_kernel(
    k_ptr, alpha_ptr, mu_ptr, kappa_ptr, y_ptr, H: tl.constexpr, K: tl.constexpr, BH: tl.constexpr, BK: tl.constexpr
):
    t, h = slot_and_channels(H, BH)
    # Get the addresses from head_tile, and load k, alpha and mu.
    # Store kappa and y.


both_keys.attempt(my_both_keys_kernel)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# The two operators make 2 + 3 passes, and one kernel makes four, since it reads $k$ once.
# [RWKV-7's gates](12_rwkv7_gates.py) take this idea further.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 2, in code
@jit
def both_keys_kernel(
    k_ptr, alpha_ptr, mu_ptr, kappa_ptr, y_ptr, H: tl.constexpr, K: tl.constexpr, BH: tl.constexpr, BK: tl.constexpr
):
    t, h = slot_and_channels(H, BH)
    at, inside = head_tile(t, h, H, K, BK)
    k, alpha = load(k_ptr, at, inside, tl.float32), load(alpha_ptr, at, inside, tl.float32)
    mu = load(mu_ptr, at - t * H * K, inside, tl.float32)
    tl.store(kappa_ptr + at, k / tl.sqrt(tl.sum(k * k, axis=1, keep_dims=True) + 1e-6), mask=inside)
    tl.store(y_ptr + at, k * (1 + (alpha - 1) * mu), mask=inside)


both_keys.verify(both_keys_kernel)

# %% [markdown]
# ## Sources
#
# - Both formulas belong to Peng and others, *RWKV-7 "Goose" with Expressive Dynamic State Evolution*. We take them from
#   that paper's code, RWKV-LM's
#   [demonstration model](https://github.com/BlinkDL/RWKV-LM/blob/main/RWKV-v7/rwkv_v7_demo.py). The operators' names
#   and arguments are [fla's](https://github.com/fla-org/flash-linear-attention).

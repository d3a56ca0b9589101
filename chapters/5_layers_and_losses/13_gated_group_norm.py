# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # The gated group norm
#
# **Needs:** [RWKV-7's gates](12_rwkv7_gates.py).
#
# [The last chapter](12_rwkv7_gates.py) fused the way into the recurrence. This one fuses the way out, where a norm of
# each head and the output gate follow each other. We have derived both, so it remains to join two backward passes.
#
# Many recurrent layers end with [an RMS norm and a gate](16_norm_and_gate.py). We write RWKV-7's version, which has a
# layer norm, and a bonus before the gate.

# %%
from typing import Any

import torch
import triton.language as tl
from torch import Tensor, nn

from fla_book import lab
from fla_book.checks.common.inputs import FP32
from fla_book.checks.rwkv7.gates import HEAD_CASES, SIZES, head_inputs, head_sample, head_workload
from fla_book.checks.rwkv7.mixing import VARIANTS
from fla_book.ops.common.memory import load, slot_and_channels
from fla_book.ops.common.norms import normalise, normalise_backward
from fla_book.ops.layers.add_norm import dropout_add_layer_norm
from fla_book.ops.rwkv7.heads import (
    gradients_by_heads,
    head_tile,
    launch_back_by_heads,
    launch_by_heads,
    load_all,
    require_heads_and_rows,
    store_all,
    store_partials,
)
from fla_book.ops.rwkv7.output_gate import gate_output_correction
from fla_book.runtime import Call, accumulator_dtype, cdiv, jit, operator, require_number

# %% [markdown]
# ## The problem
#
# What a head reads from its state can be of any size. One head may sum thousands of tokens, while its neighbour forgets
# within three. So each head's output $o$ gets a [layer norm](02_normalisation.py) of its own, over its $K$ features.
# This is also called a *group norm*. Then come the [bonus and the gate](09_keys_and_gates.py). For one head of one
# token,
#
# $$
# \begin{aligned}
# n &= s\, (o - \langle o \rangle), \\
# c &= \textstyle\sum_i r_i\, k_i\, \rho_i, \\
# y &= (n\, \gamma + \beta + c\, v)\, g .
# \end{aligned}
# $$
#
# Here $k$ and $v$ are what the recurrence was given: the last chapter's $k'$, and the blended value. In the model
# $V = K$, so $i$ numbers the features of both. As for the norm, $\langle o \rangle$ is a mean, here over the head, and
# $s = 1 / \sqrt{\operatorname{var}(o) + \varepsilon}$. The norm's weight is called $\gamma$ here and its bias $\beta$,
# since $w$ and $b$ are taken. Like the bonus's $\rho$, they are learned rows, with a number for each feature of each
# head.

# %% tags=["figure"]
lab.draw_flow(
    "One head's output is normalised, gets its bonus, and passes the gate",
    [
        [lab.Step("the recurrence", 0, 4.5, 3), lab.Step("what went into it", 5, 10)],
        [
            lab.Step("norm, γ and β", 0, 4.5, 1, {2.2: "o"}),
            lab.Step("bonus", 5, 10, 1, {6: "r", 7.5: "k", 9: "v"}),
        ],
        [lab.Step("add, and multiply by the gate g", 0, 10, 1, {2.2: "", 7.5: "c v"})],
        [lab.Step("the last linear map", 0, 10, inputs={5: "y"})],
    ],
)

# %% [markdown]
# RWKV-7 sets $\varepsilon$ to `64e-5`, which is 64 times PyTorch's default. That is part of the model: weights that
# were trained with it give other results without it.


# %% tags=["api"] module="rwkv7.group_norm"
def finish_rwkv7_ref(
    o: Tensor, r: Tensor, k: Tensor, v: Tensor, g: Tensor, r_k: Tensor, weight: Tensor, bias: Tensor, eps: float = 64e-5
) -> Tensor:
    """`finish_rwkv7` in plain PyTorch."""
    wide = accumulator_dtype(o.dtype)
    n, c = nn.functional.layer_norm(o.to(wide), o.shape[-1:], eps=eps), (r.to(wide) * k * r_k).sum(-1, keepdim=True)
    return ((n * weight + bias + c * v) * g).to(o.dtype)


# %% [markdown]
# ## The backward pass
#
# Call the bracket $u$, so that $y = u\, g$. Then $dg = u\, dy$ and $du = g\, dy$. A sum hands the same $du$ to each of
# its terms. The bonus takes it as before:
#
# $$
# \begin{aligned}
# dv &= c\, du, & dc &= \textstyle\sum_i v_i\, du_i, \\
# dr &= dc\, k\, \rho, & dk &= dc\, r\, \rho .
# \end{aligned}
# $$
#
# So does the norm, with $dn = \gamma\, du$:
#
# $$
# do = s\, \big(dn - n \langle n\, dn \rangle - \langle dn \rangle\big) .
# $$
#
# And the three rows sum over the tokens:
#
# $$
# \begin{aligned}
# d\rho &= \textstyle\sum_t dc_t\, r_t\, k_t, \\
# d\gamma &= \textstyle\sum_t n_t\, du_t, \qquad d\beta = \sum_t du_t .
# \end{aligned}
# $$

# %%
inputs = [lab.randn(*shape, dtype=torch.float64).requires_grad_() for shape in 5 * [(5, 2, 8)] + 3 * [(2, 8)]]
o, r, k, v, g, rho, gamma, beta = inputs
dy = torch.randn_like(o)

s, c = (o.var(-1, correction=0, keepdim=True) + 64e-5).rsqrt(), (r * k * rho).sum(-1, keepdim=True)
n, du = s * (o - o.mean(-1, keepdim=True)), g * dy
dc, dn = (v * du).sum(-1, keepdim=True), gamma * du
do = s * (dn - dn.mean(-1, keepdim=True) - n * (n * dn).mean(-1, keepdim=True))
by_hand = [do, dc * k * rho, dc * r * rho, c * du, (n * gamma + beta + c * v) * dy]
by_hand += [each.sum(0) for each in (dc * r * k, n * du, du)]
for ours, expected in zip(by_hand, torch.autograd.grad(finish_rwkv7_ref(*inputs), inputs, dy), strict=True):
    lab.assert_close(ours, expected)

# %% [markdown]
# ## The cost
#
# The gate alone made 17 passes. The norm brings no new tensor: its input takes the place of the gate's, and $n$ never
# leaves the registers. So the two together make 17 passes too, and the norm is free. We will time that against a
# separate norm, by [`dropout_add_layer_norm`](04_dropout_add_norm.py). The backward makes $n$ and $s$ again from $o$,
# so nothing is held for the norm either.
#
# ## The kernels
#
# The tile and the launchers are the last chapter's. A tile has a head in each row, and the norm's functions work along
# rows, so they need only be told that a row has $K$ features.


# %% tags=["ops"] module="rwkv7.group_norm"
@jit
def gated_group_norm_kernel(
    input_ptrs: tl.tuple,
    row_ptrs: tl.tuple,
    y_ptr: tl.tensor,
    eps: tl.float64,
    H: tl.constexpr,
    K: tl.constexpr,
    BH: tl.constexpr,
    BK: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    t, h = slot_and_channels(H, BH)
    row, inside = head_tile(0, h, H, K, BK)
    o, r, k, v, g = load_all(input_ptrs, t * H * K + row, inside, ACC)
    rho, gamma, beta = load_all(row_ptrs, row, inside, ACC)
    n, _, _ = normalise(o, inside, eps, K, RMS=False)
    c = tl.sum(r * k * rho, axis=1, keep_dims=True)
    tl.store(y_ptr + t * H * K + row, (n * gamma + beta + c * v) * g, mask=inside)


@jit(do_not_specialize=["T"])
def gated_group_norm_backward_kernel(
    input_ptrs: tl.tuple,
    row_ptrs: tl.tuple,
    upstream_ptrs: tl.tuple,
    gradient_ptrs: tl.tuple,
    partials_ptr: tl.tensor,
    eps: tl.float64,
    T: tl.int64,
    H: tl.constexpr,
    K: tl.constexpr,
    BH: tl.constexpr,
    BK: tl.constexpr,
    STAGES: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    row, inside = head_tile(0, tl.program_id(1).to(tl.int64) * BH + tl.arange(0, BH), H, K, BK)
    rho, gamma, beta = load_all(row_ptrs, row, inside, ACC)
    zero = tl.zeros([BH, BK], ACC)
    drho, dgamma, dbeta = zero, zero, zero
    for t in tl.range(tl.program_id(0).to(tl.int64), T, tl.num_programs(0), num_stages=STAGES):
        o, r, k, v, g, dy = load_all(input_ptrs + upstream_ptrs, t * H * K + row, inside, ACC)
        n, _, s = normalise(o, inside, eps, K, RMS=False)
        c, du = tl.sum(r * k * rho, axis=1, keep_dims=True), g * dy
        dc, do = tl.sum(v * du, axis=1, keep_dims=True), normalise_backward(n, gamma * du, s, K, RMS=False)
        if K == 1:  # the norm is then constant, but a fused multiply-add would leave a rounding error
            do = zero
        gradients = do, dc * k * rho, dc * r * rho, c * du, (n * gamma + beta + c * v) * dy
        store_all(gradient_ptrs, t * H * K + row, gradients, inside)
        drho, dgamma, dbeta = drho + dc * r * k, dgamma + n * du, dbeta + du
    store_partials(partials_ptr, row, (drho, dgamma, dbeta), inside, H * K)


# %% [markdown]
# The operator saves all its inputs. The recurrence holds $r$, $k$ and $v$ anyway, so only $o$ and $g$ cost memory.

# %% tags=["ops"] module="rwkv7.group_norm"
GROUP_NORM_NAMES = ("o", "r", "k", "v", "g"), ("r_k", "weight", "bias")
GROUP_NORM_INPUTS = GROUP_NORM_NAMES[0] + GROUP_NORM_NAMES[1]


@operator
def gated_group_norm(
    o: Tensor, r: Tensor, k: Tensor, v: Tensor, g: Tensor, r_k: Tensor, weight: Tensor, bias: Tensor, eps: float
) -> Tensor:
    y = o.new_empty(o.shape)
    launch_by_heads(gated_group_norm_kernel, (o, r, k, v, g), (r_k, weight, bias), y, eps)
    return y


@operator
def gated_group_norm_backward(
    o: Tensor,
    r: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    r_k: Tensor,
    weight: Tensor,
    bias: Tensor,
    dy: Tensor,
    eps: float,
    wanted: list[bool],
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    inputs, rows = (o, r, k, v, g), (r_k, weight, bias)
    return launch_back_by_heads(gated_group_norm_backward_kernel, inputs, rows, (dy,), wanted, eps)


@gated_group_norm.backward(saving=GROUP_NORM_INPUTS)
def gated_group_norm_gradients(call: Call, dy: Tensor) -> dict[str, Tensor]:
    return gradients_by_heads(gated_group_norm_backward, call, GROUP_NORM_INPUTS, dy, call.eps)


# %% tags=["api"] module="rwkv7.group_norm"
def finish_rwkv7(
    o: Tensor, r: Tensor, k: Tensor, v: Tensor, g: Tensor, r_k: Tensor, weight: Tensor, bias: Tensor, eps: float = 64e-5
) -> Tensor:
    """What follows RWKV-7's recurrence: `(layer_norm(o) · weight + bias + Σ(r · k · r_k) · v) · g`, for each head.

    Args:
        o: `[..., H, K]`, with K at most 256. So are `r`, `k`, `v` and `g`.
        r_k: `[H, K]`. So are `weight` and `bias`.
        eps: Added to each head's variance.

    Returns:
        A tensor with the shape and dtype of `o`.
    """
    require_heads_and_rows({"o": o, "r": r, "k": k, "v": v, "g": g}, {"r_k": r_k, "weight": weight, "bias": bias})
    return gated_group_norm(o, r, k, v, g, r_k, weight, bias, require_number("eps", eps, at_least=0))


# %% [markdown]
# ## Checks
#
# The cases are the last chapter's, and one with heads of just two features. One more check holds the operator against
# the two that it replaces, PyTorch's `group_norm` and our gate. It makes $o$ small, so that $\varepsilon$ matters.


# %% tags=["checks"] module="rwkv7.group_norm"
@lab.check(*HEAD_CASES, lab.case(shape=(3, 2, 2), dtype=FP32, row_dtype=FP32, spread=0.03))
def group_norm_matches_reference(**case: Any) -> None:
    lab.assert_matches_reference(finish_rwkv7, finish_rwkv7_ref, **head_inputs(GROUP_NORM_NAMES, **case))


@lab.check()
def group_norm_passes_gradcheck() -> None:
    lab.assert_gradcheck(finish_rwkv7, **head_inputs(GROUP_NORM_NAMES, (3, 2, 5), torch.float64, torch.float64))


@lab.check()
def group_norm_matches_its_steps(eps: float = 64e-5) -> None:
    o, r, k, v, g, rho, gamma, beta = head_inputs(GROUP_NORM_NAMES, (1, 3, 2, 16), FP32, FP32).values()
    normed = nn.functional.group_norm(0.02 * o.view(3, 32), 2, gamma.flatten(), beta.flatten(), eps).view_as(o)
    lab.assert_close(
        finish_rwkv7(0.02 * o, r, k, v, g, rho, gamma, beta), gate_output_correction(normed, r, k, rho, v, g)
    )


# %%
lab.run(group_norm_matches_reference, group_norm_passes_gradcheck, group_norm_matches_its_steps)

# %% [markdown]
# With PyTorch's default $\varepsilon$, that check fails by a wide margin.

# %%
with lab.rejected():
    group_norm_matches_its_steps.function(eps=1e-5)


# %% tags=["checks"] module="rwkv7.group_norm"
@lab.example(finish_rwkv7, finish_rwkv7_ref)
def group_norm_example(sample: lab.Sample) -> dict[str, Any]:
    return head_sample(GROUP_NORM_NAMES, sample) | {"eps": 0.5}


# %% [markdown]
# ## Performance
#
# "Step by step" is the best that the earlier chapters offer. Our layer norm would give every head the same weight, so
# it runs with a weight of ones, and PyTorch applies $\gamma$ and $\beta$.


# %% tags=["checks"] module="rwkv7.group_norm"
def group_norm_by_steps(
    o: Tensor, r: Tensor, k: Tensor, v: Tensor, g: Tensor, r_k: Tensor, weight: Tensor, bias: Tensor, eps: float = 64e-5
) -> Tensor:
    n = dropout_add_layer_norm(o, None, o.new_ones(o.shape[-1]), None, 0.0, eps)
    return gate_output_correction(torch.addcmul(bias, n, weight), r, k, r_k, v, g)


@lab.benchmark("Gated group norm, forward and backward, 32 × T × 12 × 64", sizes=SIZES, variants=VARIANTS, decodes=True)
def finish_speed(T: int = 4096) -> lab.Workload:
    return head_workload(finish_rwkv7, finish_rwkv7_ref, group_norm_by_steps, GROUP_NORM_NAMES, T, 17)


# %%
lab.show(finish_speed)

# %% [markdown]
# The norm is indeed free: with it, the gate is as near to its floor as it was alone. Step by step, the same work takes
# over twice as long. As before, ours waits for the host at the smallest size.
#
# ## Takeaways
#
# - The backward of two fused steps is their two backwards in turn, with the gradient between them left in registers.
# - A step that reads no new tensor is free, once it is inside a kernel that is memory-bound.
# - A constant such as $\varepsilon$ belongs to the model. Check it on inputs where it matters.
#
# ## Exercises
#
# **1.** Our recurrences have a `scale` for their output, and RWKV-7 sets it to 1. Suppose that another program used the
# usual $K^{-1/2}$. What $\varepsilon$ would give the same model, for $K = 64$?
#
# <details markdown="1">
# <summary>Solution</summary>
#
# The variance would be 64 times smaller, and the norm undoes any scale if $\varepsilon$ shrinks along with it. So it
# would be `1e-5`, the usual value.
#
# </details>

# %% tags=["solution"]
# The solution to exercise 1, in code
o, *others = head_inputs(GROUP_NORM_NAMES, (3, 2, 64), FP32, FP32, spread=0.03).values()
lab.assert_close(finish_rwkv7(o / 8, *others, eps=1e-5), finish_rwkv7(o, *others))

# %% [markdown]
# **2.** Both this operator and the recurrence read $r$, $k$ and $v$. How many passes must autograd make for that in the
# backward, beyond those of the two operators?
#
# <details markdown="1">
# <summary>Solution</summary>
#
# Nine. Each of the three tensors gets two gradients, which autograd adds by reading both and writing their sum. If the
# recurrence's backward took this operator's gradients and added to them, it would be three.
#
# </details>
#
# **3.** Join the steps in the other order, with the bonus *inside* the norm: $y = g\, n$, where $n$ is the normalised
# $o + c\, v$. Write the backward, with no $\gamma$ or $\beta$, and with $c$ given. `c` and `dc` are `[T, H]`, the other
# tensors are `[T, H, K]`, and the grid has `T * cdiv(H, BH)` programs.


# %%
# The checker of exercise 3. Run it before the cell below.
@lab.exercise(hint="Last step first: the gate, the norm, the bonus. What leaves the norm is already do.")
def bonus_inside_the_norm(kernel):
    T, H, K = 2, 3, 20
    o, v, g, c = leaves = [lab.randn(T, H, size).requires_grad_() for size in (K, K, K, 1)]
    dy, ours = lab.randn(T, H, K), tuple(lab.unwritten(*each.shape) for each in leaves)
    kernel[(T * cdiv(H, 2),)]((o, v, g, dy), c, ours[:3], ours[3], 0.1, H, K, BH=2, BK=32)
    expected = torch.autograd.grad(g * nn.functional.layer_norm(o + c * v, (K,), eps=0.1), leaves, dy)
    for name, gradient, right in zip(("do", "dv", "dg", "dc"), ours, expected, strict=True):
        lab.assert_close(gradient.flatten(), right.flatten(), name=name)


# %% tags=["exercise"]
@jit
def my_bonus_first_kernel(
    input_ptrs,
    c_ptr,
    gradient_ptrs,
    dc_ptr,
    eps: tl.float64,
    H: tl.constexpr,
    K: tl.constexpr,
    BH: tl.constexpr,
    BK: tl.constexpr,
):
    t, h = slot_and_channels(H, BH)
    at, inside = head_tile(t, h, H, K, BK)
    # input_ptrs holds o, v, g and dy. Load them and c, and make n and s again.
    # gradient_ptrs holds do, dv and dg. Store them, and dc.


bonus_inside_the_norm.attempt(my_bonus_first_kernel)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# The gate gives $dg = n\, dy$ and $dn = g\, dy$. The norm turns $dn$ into $do$, and the bonus takes that where it took
# $du$ above.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 3, in code
@jit
def bonus_first_kernel(
    input_ptrs,
    c_ptr,
    gradient_ptrs,
    dc_ptr,
    eps: tl.float64,
    H: tl.constexpr,
    K: tl.constexpr,
    BH: tl.constexpr,
    BK: tl.constexpr,
):
    t, h = slot_and_channels(H, BH)
    at, inside = head_tile(t, h, H, K, BK)
    o, v, g, dy = load_all(input_ptrs, at, inside, tl.float32)
    c = load(c_ptr, t * H + h, h < H, tl.float32)[:, None]
    n, _, s = normalise(o + c * v, inside, eps, K, RMS=False)
    do = normalise_backward(n, g * dy, s, K, RMS=False)
    store_all(gradient_ptrs, at, (do, c * do, n * dy), inside)
    tl.store(dc_ptr + t * H + h, tl.sum(v * do, axis=1), mask=h < H)


bonus_inside_the_norm.verify(bonus_first_kernel)

# %% [markdown]
# ## Sources
#
# - The norm by groups is from Wu and He, *Group Normalization*. Detectron has the
#   [code of that paper](https://github.com/facebookresearch/Detectron/tree/main/projects/GN).
# - The formula and its $\varepsilon$ are those of the
#   [training code](https://github.com/BlinkDL/RWKV-LM/tree/main/RWKV-v7/train_temp) in RWKV-LM, which fuses the same
#   steps in CUDA.
# - Other models' gated norms are in [fla](https://github.com/fla-org/flash-linear-attention/tree/main/fla/layers).

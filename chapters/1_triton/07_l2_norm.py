# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # The l2 norm
#
# **Needs:** [Start here](01_start_here.py).
#
# The state of a linear-attention model is a memory, in which each token files something under a vector called its
# *key*. DeltaNet, Gated DeltaNet and RWKV-7 also erase what lies in the direction of a key. That key must have length
# one: a longer one would erase more than is there, and the state could grow without bound. So these models divide it by
# its length, which is also called its *l2 norm*.
#
# The length is a sum along a token's features, and every output of the row depends on it. That is a *row reduction*,
# the pattern behind layer norm and softmax too.

# %%
import math
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from fla_book import lab
from fla_book.runtime import (
    Call,
    accumulator,
    accumulator_dtype,
    cdiv,
    contiguous,
    is_traced,
    jit,
    next_power_of_2,
    operator,
    require_number,
    require_tensor,
)

# %% [markdown]
# ## The problem
#
# Each head has its own key, so in this chapter a *row* $x$ is one head of one token. We write $K$ for the number of a
# key's features, and number them $i$ or $j$. We scale the row by $s$, one over its length. The small $\varepsilon$
# keeps $s$ finite for a row of zeros.
#
# $$
# y = s\, x, \qquad s = \frac{1}{\sqrt{\sum_i x_i^2 + \varepsilon}} .
# $$

# %% tags=["figure"]
lab.draw_boxes(
    "A row of four numbers is squared and summed, and then divided by the root of that sum",
    {
        "x": [lab.Boxes([1, "−2", 4, 2], 0, width=2)],
        "The sum of its squares, so that s = 1/5": [lab.Boxes(["1 + 4 + 16 + 4 = 25"], 1, width=8)],
        "y, which has length one": [lab.Boxes([0.2, "−0.4", 0.8, 0.4], 2, width=2)],
    },
)

# %% [markdown]
# The reference widens $x$ before it squares it. In `float16`, the square of 256 already overflows.


# %% tags=["api"] module="common.l2norm"
def l2norm_ref(x: Tensor, eps: float = 1e-6) -> Tensor:
    """`l2norm` in plain PyTorch."""
    wide = x.to(accumulator_dtype(x.dtype))
    return (wide * (wide.square().sum(-1, keepdim=True) + eps).rsqrt()).to(x.dtype)


# %% [markdown]
# ## The backward pass
#
# A feature $x_j$ acts in two ways: directly on $y_j$, and through $s$ on the whole row. The sum under the root has the
# slope $2 x_j$, and $s$ has the slope $-s^3 / 2$ in that sum. So its slope in $x_j$ is $-s^3 x_j$. The chain rule adds
# the two ways, and then we write $y$ for $s\, x$:
#
# $$
# \begin{aligned}
# dx_j &= s\, dy_j - s^3 x_j \sum_i x_i\, dy_i \\
# &= s\, \Big(dy_j - y_j \sum_i y_i\, dy_i\Big) .
# \end{aligned}
# $$
#
# So the backward is a row reduction too. It takes from $dy$ its part along $y$, and scales the rest.

# %%
x, dy = lab.randn(5, 8, dtype=torch.float64).requires_grad_(), lab.randn(5, 8, dtype=torch.float64)
y, s = l2norm_ref(x, 0.1), (x.square().sum(-1, keepdim=True) + 0.1).rsqrt()
lab.assert_close(torch.autograd.grad(y, x, dy)[0], s * (dy - y * (y * dy).sum(-1, keepdim=True)))

# %% [markdown]
# ## The cost
#
# There are only a few flops for each element, so the passes over HBM decide the time. The forward reads $x$ and writes
# $y$. The backward reads $x$ and $dy$, and writes $dx$. For 8 × 4,096 tokens with 64 heads of 64, in `bfloat16`:

# %%
one_pass = 8 * 4096 * 64 * 64 * 2 / lab.recorded("l2norm_speed").machine.bytes_per_second * 1e3
print(f"Five passes: {5 * one_pass:.2f} ms")

# %% [markdown]
# ## The kernel
#
# No element of $y$ is known until the whole row has been seen, which suggests reading the row twice. But a row is
# small. An SM has 256 KB of *registers*, the fast storage in which threads keep their values, and even 16,384 features
# in `float32` take only a quarter of that. So we make the tile as wide as the row, and load it once.
#
# A tile's width `BK` is $K$ rounded up to a power of two, so some columns are padding. `other=0` loads them as zeros,
# which leave a sum alone. Most kernels from here on load their tiles in that way, so we give it a function, in which
# `at` holds the tile's offsets and `inside` is its mask. Its partner is for later chapters, where a kernel may have a
# result that the caller does not want. The pointer is then `None`, and nothing is stored.


# %% tags=["ops"] module="common.memory"
@jit
def load(ptr: tl.tensor, at: tl.tensor, inside: tl.tensor, ACC: tl.constexpr) -> tl.tensor:
    return tl.load(ptr + at, mask=inside, other=0).to(ACC)


@jit
def store_if_wanted(ptr: tl.tensor, at: tl.tensor, value: tl.tensor, inside: tl.tensor) -> None:
    if ptr is not None:
        tl.store(ptr + at, value, mask=inside)


# %% [markdown]
# The kernel sees $x$ as a matrix with `rows` rows, of which a tile holds `BT`. A column of row numbers and a row of
# feature numbers broadcast to a `[BT, BK]` tile of offsets, as they would in PyTorch. `tl.sum` along axis 1 gives a
# number for each row, and `keep_dims` leaves those as a column, which broadcasts back over the tile.
#
# The backward makes $y$ and $s$ again from $x$, which costs no more passes than reading $y$ would, and avoids its
# rounding. So it begins as the forward does, and the two share a kernel. In the forward, `dy_ptr` is `None`,
# and the compiler keeps only one branch. `do_not_specialize` stops a new number of rows from causing a new compile.


# %% tags=["ops"] module="common.l2norm"
@jit(do_not_specialize=["rows"])
def l2norm_kernel(
    x_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    result_ptr: tl.tensor,
    eps: tl.float64,
    rows: tl.int64,
    K: tl.constexpr,
    BT: tl.constexpr,
    BK: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    row, i = tl.program_id(0).to(tl.int64) * BT + tl.arange(0, BT)[:, None], tl.arange(0, BK)[None, :]
    at, inside = row * K + i, (row < rows) & (i < K)
    x = load(x_ptr, at, inside, ACC)
    s = 1 / tl.sqrt(tl.sum(x * x, axis=1, keep_dims=True) + eps.to(ACC))
    y = s * x
    if dy_ptr is None:
        result = y
    else:
        dy = load(dy_ptr, at, inside, ACC)
        result = s * (dy - y * tl.sum(y * dy, axis=1, keep_dims=True))
    tl.store(result_ptr + at, result, mask=inside)


# %% [markdown]
# ### Choosing the tile
#
# A row of 64 would be too little work for a program, so narrow rows share a tile of 1,024 elements. A wide row has the
# opposite trouble. A thread can have at most 255 registers, and what does not fit in them is *spilled* to global
# memory, which is slow. So wider rows get more warps, and we refuse a row that is wider than `WIDEST`.

# %% tags=["ops"] module="common.arguments"
WIDEST = 16384

# %% [markdown]
# The launch takes 4, 8 or 16 warps, so that no thread holds more than 32 elements of a tile. It is skipped when
# `torch.compile` only wants the result's shape, which `is_traced` detects.


# %% tags=["ops"] module="common.l2norm"
def launch_l2norm(x: Tensor, dy: Tensor | None, eps: float) -> Tensor:
    rows, K, result = math.prod(x.shape[:-1]), x.shape[-1], x.new_empty(x.shape)
    if not is_traced(x):
        BK = next_power_of_2(K)
        BT = max(1024 // BK, 1)
        warps = 4 if BK <= 2048 else 8 if BK <= 8192 else 16
        l2norm_kernel[(cdiv(rows, BT),)](
            x.contiguous(), contiguous(dy), result, eps, rows, K, BT, BK, accumulator(x.dtype), num_warps=warps
        )
    return result


# %% [markdown]
# ### Joining PyTorch
#
# Each direction is an operator, and only $x$ is saved between them. The public function checks the row's width.


# %% tags=["ops"] module="common.l2norm"
@operator
def to_unit_length(x: Tensor, eps: float) -> Tensor:
    return launch_l2norm(x, None, eps)


@operator
def to_unit_length_backward(x: Tensor, dy: Tensor, eps: float) -> Tensor:
    return launch_l2norm(x, dy, eps)


@to_unit_length.backward(saving=["x"])
def to_unit_length_gradients(call: Call, dy: Tensor) -> dict[str, Tensor]:
    return {"x": to_unit_length_backward(call.x, dy, call.eps)}


# %% tags=["api"] module="common.l2norm"
def l2norm(x: Tensor, eps: float = 1e-6) -> Tensor:
    """`x / sqrt(Σx² + eps)`, with the sum along the last axis.

    Args:
        x: `[..., K]`, with K at most 16,384.
        eps: Added under the root. `torch.nn.functional.normalize` instead bounds the length from below.

    Returns:
        A tensor with the shape and dtype of `x`.
    """
    require_tensor("x", x, "... K")
    if x.shape[-1] > WIDEST:
        raise ValueError(f"x has {x.shape[-1]} features; expected at most {WIDEST}")
    return to_unit_length(x, require_number("eps", eps, at_least=0))


# %% [markdown]
# ## Checks
#
# From here on most cases name a dtype, so we give the usual three short names.

# %% tags=["checks"] module="common.inputs"
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32

# %% [markdown]
# In the cases, `size` scales the input. They have padded rows, rows of zeros, rows so small that $\varepsilon$ matters,
# and rows whose squares overflow `float16`.


# %% tags=["checks"] module="common.l2norm"
@lab.check(
    lab.case(shape=(2, 9, 3, 50), dtype=FP32, size=1),
    lab.case(shape=(3, 64), dtype=FP32, size=0),
    lab.case(shape=(3, 64), dtype=FP32, size=1e-4),
    lab.case(shape=(3, 64), dtype=FP16, size=300),
    lab.full_size(shape=(8, 4096, 64, 64), dtype=BF16, size=1),
    lab.full_size(shape=(99, 16384), dtype=FP32, size=1),
)
def l2norm_matches_reference(shape: tuple[int, ...], dtype: torch.dtype, size: float) -> None:
    lab.assert_matches_reference(l2norm, l2norm_ref, x=size * lab.randn(*shape, dtype=dtype))


@lab.check()
def l2norm_passes_gradcheck() -> None:
    lab.assert_gradcheck(l2norm, x=lab.randn(3, 5, dtype=torch.float64))


@lab.example(l2norm, l2norm_ref)
def l2norm_example(sample: lab.Sample) -> dict[str, Any]:
    return {"x": sample.tokens(sample.H, sample.D), "eps": 0.5}


# %%
lab.run(l2norm_matches_reference, l2norm_passes_gradcheck)

# %% [markdown]
# It is easy to add $\varepsilon$ after the root. On rows of an ordinary size that passes, and only the small rows
# notice.


# %%
def eps_after_the_root(x):
    return x / (x.norm(dim=-1, keepdim=True) + 1e-6)


lab.assert_matches_reference(eps_after_the_root, l2norm_ref, x=lab.randn(3, 64))
with lab.rejected():
    lab.assert_matches_reference(eps_after_the_root, l2norm_ref, x=1e-4 * lab.randn(3, 64))

# %% [markdown]
# ## Performance
#
# We time both directions together, against the floor of five passes. A model also calls this operator for each token
# that it generates, so `decodes=True` adds the host's time for a call with $T = 1$.


# %% tags=["checks"] module="common.l2norm"
@lab.benchmark(
    "l2norm, forward and backward, 8 × T × 64 × 64",
    sizes=[256, 1024, 4096, 16384],
    variants={"an odd length": {"T": 4099}, "ten times the length": {"T": 40960}},
    decodes=True,
)
def l2norm_speed(T: int = 4096) -> lab.Workload:
    x = lab.randn(8, T, 64, 64, dtype=BF16)
    peers = lab.installed_peer("fla.modules.norm.l2norm", "l2norm") | lab.torch_peers(l2norm_ref)
    return lab.Workload(l2norm, l2norm_ref, {"x": x}, least_bytes=5 * x.nbytes, backward=True, peers=peers)


# %%
lab.show(l2norm_speed)

# %% [markdown]
# On large tensors we run at the floor, so the sums cost nothing that we can see. fla and `torch.compile` tie with us.
# Eager PyTorch writes every step of the formula to HBM, and takes over ten times as long. On the left, the time is the
# host's.
#
# ## Takeaways
#
# - A row reduction wants the whole row in one tile, with zeros in its padding.
# - Narrow rows share a tile, and wide rows need more warps.
# - A value that follows from tensors that the backward reads anyway is free to make again.
#
# ## Exercises
#
# **1.** Show that the gradient of `l2norm` is at right angles to $x$ when $\varepsilon = 0$. Why must that be so?
#
# <details markdown="1">
# <summary>Solution</summary>
#
# With $\sum_i y_i^2 = 1$, the formula for $dx$ gives $\sum_i y_i\, dx_i = 0$, and $x$ points the same way as $y$.
# Stretching $x$ leaves $y$ as it is, so the loss has no slope in that direction.
#
# </details>

# %% tags=["solution"]
# The solution to exercise 1, in code
x = lab.randn(3, 8, dtype=torch.float64).requires_grad_()
(dx,) = torch.autograd.grad(l2norm(x, 0), x, torch.randn_like(x))
assert (x * dx).sum(-1).abs().max() < 1e-12

# %% [markdown]
# **2.** Before a row is rounded to 8 bits, it is divided by its largest absolute value, which is kept as its *scale*.
# Write a kernel that stores the divided rows in `y`, `[rows, K]`, and the scales in `scales`, `[rows]`. A row of zeros
# has the scale 0, and stays zero. A program takes `BT` rows, and `BK` is at least $K$. Is zero still the right padding?


# %%
# The checker of exercise 2. Run it before the cell below.
@lab.exercise(hint="The scales are a column of the tile's height, with offsets and a mask of their own.")
def max_norm(kernel):
    x, y, scales = lab.randn(7, 20), lab.unwritten(7, 20), lab.unwritten(7)
    x[2] = 0
    kernel[(cdiv(7, 4),)](x, y, scales, 7, K=20, BT=4, BK=32)
    lab.assert_close(scales, x.abs().amax(1), name="scales")
    lab.assert_close(y, (x / x.abs().amax(1, keepdim=True)).nan_to_num(), name="y")


# %% tags=["exercise"]
@jit
def my_max_norm_kernel(x_ptr, y_ptr, scales_ptr, rows, K: tl.constexpr, BT: tl.constexpr, BK: tl.constexpr):
    # Load a [BT, BK] tile, and reduce it with tl.abs and tl.max. Store the scales, and then the divided rows.
    pass


max_norm.attempt(my_max_norm_kernel)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# Zero is right, since no absolute value is below it. A maximum of signed values would need $-\infty$. A row of zeros
# would give 0 / 0, so we divide it by 1.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 2, in code
@jit
def max_norm_kernel(x_ptr, y_ptr, scales_ptr, rows, K: tl.constexpr, BT: tl.constexpr, BK: tl.constexpr):
    row, i = tl.program_id(0).to(tl.int64) * BT + tl.arange(0, BT)[:, None], tl.arange(0, BK)[None, :]
    at, inside = row * K + i, (row < rows) & (i < K)
    x = load(x_ptr, at, inside, tl.float32)
    scale = tl.max(tl.abs(x), axis=1, keep_dims=True)
    tl.store(scales_ptr + row, scale, mask=row < rows)
    tl.store(y_ptr + at, x / tl.where(scale == 0, 1, scale), mask=inside)


max_norm.verify(max_norm_kernel)

# %% [markdown]
# ## Sources
#
# - The operator's name and arguments are fla's, whose
#   [DeltaNet layer](https://github.com/fla-org/flash-linear-attention/blob/main/fla/layers/delta_net.py) applies it to
#   queries and keys by default. That is the code of Yang, Wang, Zhang, Shen and Kim,
#   [Parallelizing Linear Transformers with the Delta Rule over Sequence Length](https://arxiv.org/abs/2406.06484).
# - Triton's [softmax tutorial](https://github.com/triton-lang/triton/blob/main/python/tutorials/02-fused-softmax.py)
#   also holds a whole row in one padded tile.
# - RWKV-7's keys are brought to length one in RWKV-LM's
#   [demonstration model](https://github.com/BlinkDL/RWKV-LM/blob/main/RWKV-v7/rwkv_v7_demo.py).

# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Dropout, residual and norm
#
# **Needs:** [Dropout without a mask](01_dropout.py); [Normalisation](02_normalisation.py).
#
# The layers of a deep model do not feed each other directly. Each adds its output to a running sum, the *residual*, and
# the next layer reads a normalised copy of that sum. With dropout in front, that makes three cheap steps in a row, each
# of which would read and write a whole tensor. This chapter fuses them into one kernel. The
# [next chapter](04_dropout_add_norm.py) adds the backward pass.

# %%
import math
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from fla_book import lab
from fla_book.checks.common.inputs import BF16, FP16, FP32
from fla_book.ops.common.norms import choose_tile, norm_ref, normalise
from fla_book.ops.layers.dropout import draw_seed, keep_mask, keep_mask_ref, threshold_and_gain
from fla_book.runtime import (
    accumulator,
    accumulator_dtype,
    allocate,
    cdiv,
    contiguous,
    is_traced,
    jit,
    operator,
    unless_empty,
)

# %% [markdown]
# ## The problem
#
# Let $x_0$ be a layer's output, and $x_1$ the residual so far. For token $t$ and feature $d$, the new residual is
#
# $$
# r_{td} = \rho_t\, \gamma_d\, \frac{k_{td}}{1 - p}\, x_{0,td} + x_{1,td},
# $$
#
# where $k$ is dropout's keep mask and $p$ its probability of dropping. The *row scale* $\rho$ has a number for each
# token, and can switch a whole layer off for some sequences. The *layer scale* $\gamma$ has a learned number for each
# feature, as in ConvNeXt. Both scales are optional, and so is $x_1$, since at the start of a model there is no residual
# yet.
#
# The output is the [norm](02_normalisation.py) of $r$, layer or RMS. As before, $y = w\, n + b$, where $n$ is the
# normalised row, $w$ the weight and $b$ an optional bias.
#
# Some models, such as BERT, carry $y$ on as their residual, which is called *postnorm*. The kind that we described,
# where the sum itself goes on and only its copy is normalised, is called *prenorm*. GPT-2, Llama and RWKV-7 work that
# way. For such models the operator returns $r$ as well as $y$, and $r$ is the next call's $x_1$. It collects many small
# additions, and is often kept in `float32` while everything else has 16 bits.

# %% tags=["figure"]
lab.draw_boxes(
    "Three separate steps make seven passes over HBM; fused, they make four",
    {
        "Apart, each step reads (blue) and writes (orange)": [
            part
            for reads, writes in [(["x0"], ["temp"]), (["temp", "x1"], ["r"]), (["r"], ["y"])]
            for part in (lab.Boxes(reads, 0), lab.Boxes(writes, 1), lab.GAP)
        ],
        "Fused": [lab.Boxes(["x0", "x1"], 0), lab.Boxes(["r", "y"], 1)],
    },
)

# %% [markdown]
# ## Reference
#
# Two small rules are shared by the reference and the operator. The new residual has the dtype of $x_1$. If there is
# none, it has that of $x_0$, unless `residual_in_fp32` widens it. And a call returns $y$, followed by $r$ and the mask
# if they are asked for.


# %% tags=["ops"] module="layers.add_norm"
def residual_dtype(x0: Tensor, x1: Tensor | None, residual_in_fp32: bool) -> torch.dtype:
    if x1 is not None:
        return x1.dtype
    return accumulator_dtype(x0.dtype) if residual_in_fp32 else x0.dtype


def asked_for(y: Tensor, r: Tensor, mask: Tensor, prenorm: bool, return_dropout_mask: bool) -> Any:
    results = [y] + [r] * prenorm + [mask] * return_dropout_mask
    return y if len(results) == 1 else tuple(results)


# %% [markdown]
# The reference draws its seed just as the operator will, so after the same `torch.manual_seed` the two drop the same
# elements. It normalises $r$ *before* rounding it to the residual's dtype.


# %% tags=["api"] module="layers.add_norm"
def dropout_add_layer_norm_ref(
    x0: Tensor,
    x1: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    dropout_p: float,
    epsilon: float,
    rowscale: Tensor | None = None,
    *,
    layerscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    return_dropout_mask: bool = False,
    rms: bool = False,
) -> Any:
    """`dropout_add_layer_norm` in plain PyTorch. After the same `torch.manual_seed` it drops the same elements."""
    r, k = x0.to(accumulator_dtype(x0.dtype)), torch.ones_like(x0, dtype=torch.bool)
    if dropout_p > 0:
        k = keep_mask_ref(draw_seed(x0.device), math.prod(x0.shape[:-1]), x0.shape[-1], dropout_p).reshape(x0.shape)
        r = r * k * threshold_and_gain(dropout_p)[1]
    r = r if rowscale is None else r * rowscale[..., None]
    r = r if layerscale is None else r * layerscale
    r = r if x1 is None else r + x1
    y = norm_ref(r, weight, bias, epsilon, rms).to(x0.dtype)
    return asked_for(y, r.to(residual_dtype(x0, x1, residual_in_fp32)), k.byte(), prenorm, return_dropout_mask)


def dropout_add_rms_norm_ref(*args: Any, **kwargs: Any) -> Any:
    """`dropout_add_rms_norm` in plain PyTorch."""
    return dropout_add_layer_norm_ref(*args, **kwargs, rms=True)


# %% [markdown]
# ## The cost
#
# In a prenorm model the forward makes the four passes in the picture: it reads $x_0$ and $x_1$, and writes $r$ and $y$.
# The weight, the bias and the scales have a number for each feature or each token, which is too little to count. The
# mask moves no bytes unless the caller asks for it, and its [random numbers](01_dropout.py#From-bits-to-a-mask) are
# cheap enough to hide behind the wait for HBM. For 32,768 tokens of 4,096 features, all in 16 bits:

# %%
one_pass = 32768 * 4096 * 2 / lab.recorded("squared_relu_speed").machine.bytes_per_second
print(f"The floor is {4 * one_pass * 1e3:.2f} ms. Three separate steps need at least {7 * one_pass * 1e3:.2f} ms.")

# %% [markdown]
# The next chapter [times this kernel](04_dropout_add_norm.py#Performance) together with its backward.
#
# ## The kernel
#
# Many of the tensors are optional. An absent one is `None`, which is settled when the kernel is compiled. A missing
# scale becomes a plain 1, which the compiler drops.
#
# A program takes one tile of whole rows, and builds $r$ by the formula. It zeroes the columns of padding, as
# `normalise` requires, and hands over $r$ while that is still in registers, and not yet rounded. Last, it stores each
# row's mean and its $s$, one over the standard deviation, as `statistics`. The backward pass can then make $n$ again
# from $r$ without summing the row for them. Where it cannot rely on $r$, it will ask for a tensor of its own to be
# `held`: $n$ itself if `NORMALISED`, or else a copy of $r$.


# %% tags=["ops"] module="layers.add_norm"
@jit
def load_or_one(ptr: tl.tensor, index: tl.tensor, mask: tl.tensor, ACC: tl.constexpr) -> tl.tensor:
    return tl.full([1, 1], 1, ACC) if ptr is None else tl.load(ptr + index, mask=mask, other=0).to(ACC)


@jit(do_not_specialize=["threshold", "T"])
def add_norm_kernel(
    x0_ptr: tl.tensor,
    x1_ptr: tl.tensor,
    w_ptr: tl.tensor,
    b_ptr: tl.tensor,
    rho_ptr: tl.tensor,
    gamma_ptr: tl.tensor,
    seed_ptr: tl.tensor,
    y_ptr: tl.tensor,
    r_ptr: tl.tensor,
    held_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    threshold: tl.int32,
    gain: tl.float64,
    eps: tl.float64,
    T: tl.int64,
    D: tl.constexpr,
    BT: tl.constexpr,
    BD: tl.constexpr,
    NORMALISED: tl.constexpr,
    RMS: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    t, d = tl.program_id(0).to(tl.int64) * BT + tl.arange(0, BT)[:, None], tl.arange(0, BD)[None, :]
    at, inside = t * D + d, (t < T) & (d < D)
    r = tl.load(x0_ptr + at, mask=inside).to(ACC)
    x1 = 0 if x1_ptr is None else tl.load(x1_ptr + at, mask=inside).to(ACC)
    r *= load_or_one(rho_ptr, t, t < T, ACC) * load_or_one(gamma_ptr, d, d < D, ACC)
    k = True
    if seed_ptr is not None:
        k = keep_mask(seed_ptr, t, d, threshold)
        r *= tl.where(k, gain.to(ACC), 0)
    r = tl.where(d < D, r + x1, 0)
    if r_ptr is not None:
        tl.store(r_ptr + at, r, mask=inside)
    if mask_ptr is not None:
        tl.store(mask_ptr + at, k, mask=inside)

    n, mean, s = normalise(r, d < D, eps, D, RMS)
    if held_ptr is not None:
        tl.store(held_ptr + at, n if NORMALISED else r, mask=inside)
    y = n * tl.load(w_ptr + d, mask=d < D).to(ACC)
    if b_ptr is not None:
        y += tl.load(b_ptr + d, mask=d < D).to(ACC)
    tl.store(y_ptr + at, y, mask=inside)
    tl.store(statistics_ptr + 2 * t, mean, mask=t < T)
    tl.store(statistics_ptr + 2 * t + 1, s, mask=t < T)


# %% [markdown]
# ### Joining PyTorch
#
# The options travel together as a `NamedTuple`, which an `operator` accepts as its last argument. Three of them are the
# dtypes of $r$, the mask and what is held, with `None` for a result that nobody wants. `allocate` then makes a tensor
# with no elements, which `unless_empty` turns into `None` for the kernel. The tile is the one that the last chapter
# [chose](02_normalisation.py#Choosing-the-tile).


# %% tags=["ops"] module="layers.add_norm"
class NormOptions(NamedTuple):
    p: float
    eps: float
    rms: bool
    r_dtype: torch.dtype | None
    mask_dtype: torch.dtype | None
    held_dtype: torch.dtype | None
    normalised: bool


@operator
def add_norm(
    x0: Tensor,
    x1: Tensor | None,
    w: Tensor,
    b: Tensor | None,
    rho: Tensor | None,
    gamma: Tensor | None,
    seed: Tensor | None,
    options: NormOptions,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    T, D = math.prod(x0.shape[:-1]), x0.shape[-1]
    y, statistics = x0.new_empty(x0.shape), x0.new_empty((T, 2), dtype=accumulator_dtype(x0.dtype))
    dtypes = options.r_dtype, options.held_dtype, options.mask_dtype
    r, held, mask = (allocate(x0, x0.shape, dtype) for dtype in dtypes)
    if not is_traced(x0):
        tile = choose_tile(D)
        pointers = *map(contiguous, (x0, x1, w, b, rho, gamma)), seed, y, *unless_empty(r, held, mask), statistics
        numbers = *threshold_and_gain(options.p), options.eps, T, D, tile.BT, tile.BD, options.normalised, options.rms
        add_norm_kernel[(cdiv(T, tile.BT),)](
            *pointers, *numbers, accumulator(statistics.dtype), num_warps=tile.forward_warps
        )
    return y, r, mask, held, statistics


# %% [markdown]
# ## Checks
#
# The public functions must wait for the backward pass. Until then, a small stand-in gives the operator the reference's
# arguments. It draws a seed only if there is something to drop, and asks only for the results that it will return.


# %% fold="The stand-in" tags=["checks"] module="layers.add_norm"
def fused_forward(
    x0: Tensor,
    x1: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    dropout_p: float,
    epsilon: float,
    rowscale: Tensor | None = None,
    *,
    layerscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    return_dropout_mask: bool = False,
    rms: bool = False,
) -> Any:
    seed = draw_seed(x0.device) if dropout_p > 0 else None
    r_dtype = residual_dtype(x0, x1, residual_in_fp32) if prenorm else None
    options = NormOptions(dropout_p, epsilon, rms, r_dtype, torch.uint8 if return_dropout_mask else None, None, False)
    y, r, mask, _, _ = add_norm(x0, x1, weight, bias, rowscale, layerscale, seed, options)
    return asked_for(y, r, mask, prenorm, return_dropout_mask)


# %% [markdown]
# Each set of optional tensors compiles to a different kernel, so a case must say which of them it `has`. The input, the
# residual and the parameters can each have a dtype of their own.


# %% fold="The inputs of the checks" tags=["checks"] module="layers.add_norm"
ALL = "x1 bias rowscale layerscale"


def norm_inputs(T: int, D: int, has: str, dtypes: tuple[torch.dtype, ...] = (FP32,) * 3) -> dict[str, Any]:
    """`dtypes` are those of the input, the residual and the parameters."""
    x, r, w = dtypes
    kinds: dict[str, Any] = {
        "x0": (x, T, D),
        "x1": (r, T, D),
        "weight": (w, D),
        "bias": (w, D),
        "rowscale": (x, T),
        "layerscale": (w, D),
    }
    present = ["x0", "weight", *has.split()]
    return {
        name: lab.randn(*shape, dtype=dtype) if name in present else None for name, (dtype, *shape) in kinds.items()
    }


# %% [markdown]
# `lab.assert_matches_reference` would ask for gradients, so we call `lab.evaluate`, where `None` for the upstream
# gradients skips the backward. It gives every function the same random numbers, so the kernel and the reference drop
# the same elements. The reference runs twice: in `float64` for the values, by `lab.evaluate_exactly`, and on the inputs
# as they are for the dtypes. A result's dtype sets its tolerance.


# %% tags=["checks"] module="layers.add_norm"
def assert_forward_matches(function: Any, inputs: dict[str, Any]) -> None:
    arguments = {"dropout_p": 0.0, "epsilon": 0.01} | inputs
    actual, native = (lab.evaluate(each, arguments, None) for each in (function, dropout_add_layer_norm_ref))
    exact = lab.evaluate_exactly(dropout_add_layer_norm_ref, arguments, None)
    assert actual.keys() == exact.keys()
    for name in exact:
        lab.assert_close(actual[name], exact[name], dtype=native[name].dtype, name=name)


@lab.check(
    lab.case(T=37, D=100, has=ALL, dropout_p=0.3, prenorm=True, return_dropout_mask=True),
    lab.case(T=5, D=64, has="", rms=True),
    lab.case(T=5, D=192, has="bias", dropout_p=0.1, prenorm=True, residual_in_fp32=True, dtypes=(FP16, FP16, FP32)),
    lab.case(T=5, D=300, has="x1 bias", offset=100, prenorm=True, dtypes=(BF16, BF16, BF16)),
    lab.full_size(T=8191, D=4096, has="x1 bias", dropout_p=0.1, prenorm=True, dtypes=(BF16, FP32, BF16)),
)
def add_norm_forward_matches_reference(
    T: int, D: int, has: str, dtypes: tuple[torch.dtype, ...] = (FP32,) * 3, offset: float = 0, **options: Any
) -> None:
    inputs = norm_inputs(T, D, has, dtypes)
    if offset:
        inputs["x1"] += offset
    assert_forward_matches(fused_forward, inputs | options)


# %%
lab.run(add_norm_forward_matches_reference)

# %% [markdown]
# Why does one case add an `offset` to the residual? A plausible version stores $r$ first, and normalises what it
# stored, as three separate steps would. On inputs near zero it passes. But near 100, `bfloat16` numbers lie 0.5 apart,
# so storing $r$ moves an element by up to 0.25. Centring removes the 100, and leaves that error among values of about
# 1.


# %%
def rounds_first(x0, x1, weight, bias, dropout_p, epsilon, **options):
    _, r = fused_forward(x0, x1, weight, bias, dropout_p, epsilon, prenorm=True, **options)
    return fused_forward(r, None, weight, bias, 0.0, epsilon)


inputs = norm_inputs(5, 300, "x1 bias", (BF16, BF16, BF16))
assert_forward_matches(rounds_first, inputs)
with lab.rejected():
    assert_forward_matches(rounds_first, inputs | {"x1": inputs["x1"] + 100})

# %% [markdown]
# ## Takeaways
#
# - Fusion turns a chain of cheap steps into the passes of its inputs and outputs alone.
# - An absent tensor is `None`, which the compiler sees, so one kernel serves many uses and none pays for the others.
# - A value that stays in registers is not rounded between the steps, so fusion can be more accurate too.
#
# ## Exercises
#
# **1.** A prenorm model keeps its residual in `float32`, and all else in 16 bits. How many bytes does the fused forward
# move for each element, and how many would the three steps in the picture move?
#
# <details markdown="1">
# <summary>Solution</summary>
#
# Fused, $x_0$ and $y$ take 2 bytes each, and $x_1$ and $r$ take 4. That is 12, against 8 with a 16-bit residual, so
# half as much time again. The separate steps also write and read the 2-byte temporary, and read $r$ back, which makes
# $12 + 2 + 2 + 4 = 20$.
#
# </details>
#
# **2.** Add 0.001 to a `bfloat16` residual of 1, ten times over. What do you get, and what with a `float32` residual?
#
# <details markdown="1">
# <summary>Solution</summary>
#
# The next `bfloat16` number after 1 is 1.0078, so every addition is rounded away, and the residual stays at 1. In
# `float32` it reaches 1.01. This is why the residual's dtype may differ from the input's.
#
# </details>

# %% tags=["solution"]
# The solution to exercise 2, in code
w, step = torch.ones(1, device=lab.DEVICE), torch.tensor([0.001], device=lab.DEVICE).bfloat16()
for dtype in (torch.bfloat16, torch.float32):
    residual = torch.ones_like(step, dtype=dtype)
    for _ in range(10):
        _, residual = fused_forward(step, residual, w, None, 0.0, 1e-5, prenorm=True, rms=True)
    print(f"{dtype}: {residual.item():.3f}")

# %% [markdown]
# **3.** Gemma 2 also normalises a layer's output *before* adding it. With $\operatorname{rms}$ for an RMS norm with no
# weight, that makes $r = w_0 \operatorname{rms}(x_0) + x_1$ and $y = w \operatorname{rms}(r)$. Fuse the three steps.
# The tensors are `[T, D]` and the two weights `[D]`, all in `float32`, and `x1_ptr` may be `None`. The grid has
# `cdiv(T, BT)` programs.


# %%
# The checker of exercise 3. Run it before the cell below.
@lab.exercise(hint="`normalise` returns three values, and needs zeros in the padding of what it is given.")
def two_norms(kernel):
    T, D = 7, 20
    x0, w0, w = lab.randn(T, D), lab.randn(D), lab.randn(D)
    for x1 in (lab.randn(T, D), None):
        r, y = lab.unwritten(T, D), lab.unwritten(T, D)
        kernel[(cdiv(T, 4),)](x0, x1, w0, w, r, y, 0.1, T, D, BT=4, BD=32)
        expected = norm_ref(x0, w0, None, 0.1, rms=True) + (0 if x1 is None else x1)
        lab.assert_close(r, expected, name="r")
        lab.assert_close(y, norm_ref(expected, w, None, 0.1, rms=True), name="y")


# %% tags=["exercise"]
@jit
def my_two_norms_kernel(
    x0_ptr, x1_ptr, w0_ptr, w_ptr, r_ptr, y_ptr, eps: tl.float64, T, D: tl.constexpr, BT: tl.constexpr, BD: tl.constexpr
):
    t, d = tl.program_id(0).to(tl.int64) * BT + tl.arange(0, BT)[:, None], tl.arange(0, BD)[None, :]
    at, inside = t * D + d, (t < T) & (d < D)
    # Normalise x0, and apply w0.
    # Add x1 if there is one, and store r.
    # Normalise r, apply w, and store y.


two_norms.attempt(my_two_norms_kernel)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# It still makes four passes. The second norm brings a sum along the row and a weight, but no new tensor.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 3, in code
@jit
def two_norms_kernel(
    x0_ptr, x1_ptr, w0_ptr, w_ptr, r_ptr, y_ptr, eps: tl.float64, T, D: tl.constexpr, BT: tl.constexpr, BD: tl.constexpr
):
    t, d = tl.program_id(0).to(tl.int64) * BT + tl.arange(0, BT)[:, None], tl.arange(0, BD)[None, :]
    at, inside = t * D + d, (t < T) & (d < D)
    n0, _, _ = normalise(tl.load(x0_ptr + at, mask=inside, other=0), d < D, eps, D, RMS=True)
    r = n0 * tl.load(w0_ptr + d, mask=d < D, other=0)
    if x1_ptr is not None:
        r += tl.load(x1_ptr + at, mask=inside, other=0)
    tl.store(r_ptr + at, r, mask=inside)
    n, _, _ = normalise(r, d < D, eps, D, RMS=True)
    tl.store(y_ptr + at, n * tl.load(w_ptr + d, mask=d < D, other=0), mask=inside)


two_norms.verify(two_norms_kernel)

# %% [markdown]
# ## Sources
#
# - This fusion, with its names and arguments, comes from the
#   [layer norm extension](https://github.com/Dao-AILab/flash-attention/tree/main/csrc/layer_norm) of Tri Dao's
#   flash-attention, which builds on NVIDIA's Apex.
# - The block of [Mamba](https://github.com/state-spaces/mamba) moves each layer's addition to the start of the next, so
#   that it can be fused with the norm in this way.

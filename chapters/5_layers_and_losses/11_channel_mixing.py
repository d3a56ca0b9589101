# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Channel mixing
#
# **Needs:** [Token shift](10_token_shift.py).
#
# The second half of [RWKV-7's block](08_mixing.py) is a feed-forward layer, with a token shift in front. Without the
# shift, it is also the feed-forward layer of Nemotron. It holds two thirds of a block's weights. Nearly all its time
# goes to matmuls that we cannot improve, so this chapter is about what is left to win: the passes between the matmuls,
# and above all the memory that is held for the backward.

# %%
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from fla_book import lab
from fla_book.checks.common.inputs import BF16, FP16, FP32, in_pieces
from fla_book.checks.layers.token_shift import shift_inputs
from fla_book.ops.common.arguments import require_row
from fla_book.ops.common.varlen import with_zero_tail
from fla_book.ops.layers.squared_relu import BLOCK, squared_relu_backward_kernel, squared_relu_kernel
from fla_book.ops.layers.token_shift import checked_cache, shift, token_shift_ref
from fla_book.runtime import (
    Call,
    accumulator,
    allocate_gradients,
    cdiv,
    jit,
    matmul_dtype,
    multiply,
    operator,
    require_flag,
    require_shape,
    require_tensor,
    wants_gradient,
)

# %% [markdown]
# ## The problem
#
# Each token is mixed with the one before, widened from $D$ features to $F$, passed through the
# [squared ReLU](../1_triton/01_start_here.py), and narrowed again. Usually $F = 4D$. With tokens as rows,
#
# $$
# \begin{aligned}
# m &= x + \mu\, \delta, & h &= m\, W_k, \\
# z &= \max(h, 0)^2, & y &= z\, W_v .
# \end{aligned}
# $$
#
# The *key weight* $W_k$ is $D \times F$, and the *value weight* $W_v$ is $F \times D$. Despite the names, they have
# nothing to do with the recurrence's keys and values.

# %% tags=["figure"]
lab.draw_flow(
    "Channel mixing: a narrow token is widened, squared and narrowed again",
    [
        [lab.Step("shift and mix", 4, 8, 2, {6: "x: D features"})],
        [lab.Step("multiply by the key weight", 0, 12, inputs={6: "m: D features"})],
        [lab.Step("squared ReLU", 0, 12, 0, {6: "h: F features"})],
        [lab.Step("multiply by the value weight", 0, 12, inputs={6: "z: F features"})],
        [lab.Step("the residual", 4, 8, inputs={6: "y: D features"})],
    ],
)

# %% [markdown]
# In the arguments, $\mu$ is `x_k` and the shift's cache is `x_prev`. The new cache is always returned. We come to
# `inplace` below.


# %% tags=["api"] module="rwkv7.channel_mixing"
def channel_mixing_rwkv7_torch(
    x: Tensor,
    x_prev: Tensor | None,
    x_k: Tensor,
    key_weight: Tensor,
    value_weight: Tensor,
    inplace: bool = True,
    *,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`channel_mixing_rwkv7` in plain PyTorch."""
    delta, last = token_shift_ref(x, cu_seqlens, x_prev, output_cache=True)
    m = torch.addcmul(with_zero_tail(x, cu_seqlens), delta, x_k).to(x.dtype)
    return with_zero_tail((m @ key_weight).relu().square() @ value_weight, cu_seqlens), last


# %% [markdown]
# ## The backward pass
#
# A matmul $y = z\, W$ hands back $dz = dy\, W^\top$ and $dW = z^\top dy$, as we saw for the
# [linear cross entropy](07_linear_cross_entropy.py#Derivation). From the last step to the first,
#
# $$
# \begin{aligned}
# dW_v &= z^\top dy, & dz &= dy\, W_v^\top, \\
# dh &= 2 \max(h, 0)\, dz, \\
# dW_k &= m^\top dh, & dm &= dh\, W_k^\top,
# \end{aligned}
# $$
#
# and the [last chapter](10_token_shift.py) takes it from $dm$. As written, this needs both $h$ and $z$, which are the
# two widest tensors in the whole block. But one follows from the other: $\max(h, 0) = \sqrt{z}$. So
#
# $$
# dh = 2 \sqrt{z}\, dz .
# $$

# %%
m, Wk, Wv = (lab.randn(*shape, dtype=torch.float64).requires_grad_() for shape in [(5, 3), (3, 12), (12, 3)])
z, dy = (m @ Wk).relu().square(), lab.randn(5, 3, dtype=torch.float64)
dm, dWk, dWv = torch.autograd.grad(z @ Wv, (m, Wk, Wv), dy)

dh = 2 * z.sqrt() * (dy @ Wv.T)
lab.assert_close(dWv, z.T @ dy)
lab.assert_close(dWk, m.T @ dh)
lab.assert_close(dm, dh @ Wk.T)

# %% [markdown]
# ## The cost
#
# There are two matmuls forward and four backward, each of $2\, T D F$ flops, where $T$ counts all the tokens. Between
# them, the shift makes five passes over a narrow tensor, and the activation five over a wide one. For 8 × 4,096 tokens,
# $D = 2048$ and $F = 8192$:

# %%
gpu, T, D, F = lab.recorded("squared_relu_speed").machine, 8 * 4096, 2048, 8192
print(f"Six matmuls: {6 * 2 * T * D * F / gpu.flops_per_second * 1e3:.1f} ms")
print(f"The activation: {5 * T * F * 2 / gpu.bytes_per_second * 1e3:.1f} ms")
print(f"The shift: {5 * T * D * 2 / gpu.bytes_per_second * 1e3:.1f} ms")
print(f"One wide tensor takes {T * F * 2 / 1e6:.0f} MB.")

# %% [markdown]
# The matmuls dominate, and NVIDIA's library, cuBLAS, runs them at the GPU's limit. What we can choose is which wide
# tensors to hold until the backward. Every layer holds its own, so this decides how large a batch fits.
#
# | Hold | Wide tensors | Extra work in the backward |
# |---|---|---|
# | $h$ and $z$ | 2 | None |
# | Neither | 0 | A seventh matmul and two passes, to make both again |
# | $h$ | 1 | One pass, if the kernel for $dh$ also writes $z$ |
# | $z$ | 1 | A square root for each element, which hides behind the wait for HBM |
#
# We hold $z$. Then $h$ is no longer needed once it has been squared, so $z$ can be written over it. In the same way
# $dh$ can overwrite $dz$. Both buffers are our own, so no caller can notice. And it is safe, because each element is
# read and then written by the same thread.
#
# The price is a little accuracy, since $z$ has been rounded. In `bfloat16` that is slight, as a square root halves a
# relative error. In `float16`, whose range is small, $z$ loses digits once $h$ is below about 0.008, and vanishes below
# 0.0002. PyTorch's own $z$ does the same, but its $dh$ comes from $h$, and stays right. So in `float16` we hold both
# tensors, as `inplace=False` always does.
#
# ## The kernels
#
# The kernels of [Start here](../1_triton/01_start_here.py) serve as they are, even with one tensor as both input and
# output. We add only the backward that reads $z$, which was that chapter's exercise.


# %% tags=["ops"] module="rwkv7.channel_mixing"
@jit
def from_square_kernel(
    z_ptr: tl.tensor, dz_ptr: tl.tensor, dh_ptr: tl.tensor, size: tl.int64, BLOCK: tl.constexpr, ACC: tl.constexpr
) -> None:
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    z = tl.load(z_ptr + i, mask=i < size).to(ACC)
    dz = tl.load(dz_ptr + i, mask=i < size).to(ACC)
    tl.store(dh_ptr + i, tl.where(z == 0, 0, 2 * tl.sqrt(z) * dz), mask=i < size)


# %% [markdown]
# The two matmuls and the activation form one operator. It returns the wide tensors as by-products, so that they can be
# saved. `multiply` is PyTorch's matmul into a given buffer. It takes transposed matrices without copying them, so the
# weights of an `nn.Linear` can be passed as `linear.weight.T`.


# %% tags=["ops"] module="rwkv7.channel_mixing"
@operator
def feed_forward(
    m: Tensor, Wk: Tensor, Wv: Tensor, cu_seqlens: Tensor | None, inplace: bool
) -> tuple[Tensor, Tensor, Tensor]:
    h, y = m.new_empty(m.shape[0], Wk.shape[1]), m.new_empty(m.shape)
    multiply(m, Wk, out=h)
    z = h if inplace else torch.empty_like(h)
    squared_relu_kernel[(cdiv(h.numel(), BLOCK),)](h, z, h.numel(), BLOCK, accumulator(h.dtype))
    multiply(z, Wv, out=y)
    return y, z, h.new_empty(0) if inplace else h


# %% [markdown]
# The backward skips each matmul whose result nobody wants. With frozen weights, that is half of them, and $m$ need not
# be held either. In the tail of a packed row $m$ is zero, and so are $z$, $y$ and $dh$. But $dW_v$ sums $z^\top dy$
# over all the tokens, and a zero in $z$ would not cancel a NaN in $dy$. So we clear the tail of $dy$ first.


# %% tags=["ops"] module="rwkv7.channel_mixing"
@operator
def feed_forward_backward(
    m: Tensor | None, Wk: Tensor, Wv: Tensor, z: Tensor, h: Tensor | None, dy: Tensor, wanted: list[bool]
) -> tuple[Tensor, Tensor, Tensor]:
    dm, dWk, dWv = allocate_gradients([dy, Wk, Wv], wanted)
    wants_m, wants_Wk, wants_Wv = wanted
    dy = dy.contiguous()
    if wants_Wv:
        multiply(z.T, dy, out=dWv)
    if wants_m or wants_Wk:
        dz = dh = torch.empty_like(z)
        multiply(dy, Wv.T, out=dz)
        kernel, held = (from_square_kernel, z) if h is None else (squared_relu_backward_kernel, h)
        kernel[(cdiv(z.numel(), BLOCK),)](held, dz, dh, z.numel(), BLOCK, accumulator(z.dtype))
    if m is not None:
        multiply(m.T, dh, out=dWk)
    if wants_m:
        multiply(dh, Wk.T, out=dm)
    return dm, dWk, dWv


def needed_for_matmuls(call: Call) -> list[str]:
    return ["Wk", "Wv", "z", "h", "cu_seqlens", *(["m"] if "Wk" in call.wanted else [])]


@feed_forward.backward(saving=needed_for_matmuls, outputs=["y"], by_products=["z", "h"])
def feed_forward_gradients(call: Call, dy: Tensor) -> dict[str, Tensor]:
    names = "m", "Wk", "Wv"
    m = call.m if "Wk" in call.wanted else None
    h = None if call.inplace else call.h
    if "Wv" in call.wanted:
        dy = with_zero_tail(dy[None], call.cu_seqlens)[0]
    gradients = feed_forward_backward(m, call.Wk, call.Wv, call.z, h, dy, call.wants(*names))
    return dict(zip(names, gradients, strict=True))


# %% [markdown]
# The public function joins this to the shift. Under autocast the matmuls run in 16 bits, and the shift writes $m$
# straight in that dtype.


# %% tags=["api"] module="rwkv7.channel_mixing"
def channel_mixing_rwkv7(
    x: Tensor,
    x_prev: Tensor | None,
    x_k: Tensor,
    key_weight: Tensor,
    value_weight: Tensor,
    inplace: bool = True,
    *,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """RWKV-7's feed-forward layer: `relu(m @ key_weight)² @ value_weight`, with `m = x + (previous token − x) · x_k`.

    Args:
        x: `[B, T, D]`.
        x_prev: `[N, D]` or `[N, 1, D]`, the token before each sequence. None stands for zeros.
        x_k: `[D]` or `[1, 1, D]`.
        key_weight: `[D, F]`, in the dtype of `x` unless autocast is on.
        value_weight: `[F, D]`, likewise.
        inplace: Hold one `[B, T, F]` tensor for the backward pass, not two. No argument is ever overwritten.
            float16 lacks the range for this, and always holds two.
        cu_seqlens: The `[N + 1]` bounds of packed sequences. B is then 1.

    Returns:
        The output, shaped like `x`, and each sequence's last token, `[N, D]`, which is the next call's `x_prev`.
    """
    x_prev = checked_cache("x_prev", x_prev, x, cu_seqlens)
    require_row("x_k", x_k, x)
    require_tensor("key_weight", key_weight, "D F", device=x.device)
    D, F, dtype = x.shape[2], key_weight.shape[1], matmul_dtype(x)
    for name, weight, shape in [("key_weight", key_weight, (D, F)), ("value_weight", value_weight, (F, D))]:
        require_shape(name, weight, shape, "to take x from D features to F and back", x.device)
        if matmul_dtype(weight) != dtype:
            raise TypeError(f"{name} has dtype {weight.dtype}; expected x's {x.dtype}, or autocast to join them")
    require_flag("inplace", inplace)

    if x_prev is not None and wants_gradient(x_k):
        x_prev = x_prev.clone()  # the backward reads it, and by then the caller may have stored the new one there
    m, last = shift(x, x_prev, x_k.flatten(), cu_seqlens, dtype, True)
    inplace = inplace and dtype != torch.float16
    y, _, _ = feed_forward(m.flatten(0, 1), key_weight.to(dtype), value_weight.to(dtype), cu_seqlens, inplace)
    return y.view(x.shape), last


# %% [markdown]
# ## Checks
#
# The weights are scaled as a model's would be, to keep the numbers near 1. Several results are rounded on the way to
# each gradient, which `roundings` allows for.


# %% tags=["checks"] module="rwkv7.channel_mixing"
def layer_inputs(shape: tuple[int, ...], dtype: torch.dtype, lengths: list[int] | None = None) -> dict[str, Any]:
    B, T, D, F = shape
    x, cu_seqlens, x_prev = shift_inputs((B, T, D), dtype, lengths).values()
    Wk, Wv = lab.randn(D, F, dtype=dtype) * D**-0.5, lab.randn(F, D, dtype=dtype) * F**-0.5
    x_k = lab.randn(1, 1, D, dtype=dtype).sigmoid()
    packing = {} if lengths is None else {"cu_seqlens": cu_seqlens}
    return {"x": x, "x_prev": x_prev, "x_k": x_k, "key_weight": Wk, "value_weight": Wv} | packing


@lab.check(
    lab.case(shape=(2, 49, 24, 100)),
    lab.case(shape=(2, 5, 8, 32), inplace=False),
    lab.case(shape=(2, 9, 64, 256), dtype=BF16),
    lab.case(shape=(1, 40, 1100, 64), lengths=[0, 17, 23, 0], dtype=FP16),
    lab.full_size(shape=(8, 4096, 2048, 8192), dtype=BF16),
    lab.full_size(shape=(1, 44850, 768, 3072), lengths=range(300), dtype=FP16, inplace=False),
    lab.full_size(shape=(3, 1001, 100, 333)),
)
def channel_mixing_matches_reference(
    shape: tuple[int, ...], dtype: torch.dtype = FP32, lengths: list[int] | None = None, inplace: bool = True
) -> None:
    inputs = layer_inputs(shape, dtype, lengths)
    lab.assert_matches_reference(
        channel_mixing_rwkv7, channel_mixing_rwkv7_torch, roundings=2, **inputs, inplace=inplace
    )


@lab.check(lab.case(lengths=None), lab.case(lengths=[5, 0, 6]))
def channel_mixing_passes_gradcheck(lengths: list[int] | None) -> None:
    lab.assert_gradcheck(channel_mixing_rwkv7, **layer_inputs((1, 11, 3, 7), torch.float64, lengths))


@lab.check()
def channel_mixing_streams() -> None:
    streamed = in_pieces(channel_mixing_rwkv7, [4, 1, 0, 6], ["x"], "x_prev")
    lab.assert_matches_reference(streamed, channel_mixing_rwkv7_torch, **layer_inputs((2, 11, 8, 32), FP32))


@lab.check()
def channel_mixing_keeps_small_activations() -> None:
    """With h near 0.0001, z underflows in float16, but the gradient that passes through h does not."""
    inputs = layer_inputs((1, 40, 32, 64), FP16)
    inputs |= {name: 0.01 * inputs[name] for name in ("x", "x_prev", "key_weight")}
    upstream = [1000 * torch.randn_like(inputs["x"]), torch.zeros_like(inputs["x_prev"])]
    actual = lab.evaluate(channel_mixing_rwkv7, inputs, upstream)
    exact = lab.evaluate_exactly(channel_mixing_rwkv7_torch, inputs, upstream)
    for name in ("gradient of x", "gradient of key_weight"):
        lab.assert_close(actual[name], exact[name], dtype=FP16, tolerance=1e-3, name=name)


# %%
lab.run(channel_mixing_matches_reference, channel_mixing_passes_gradcheck)
lab.run(channel_mixing_streams, channel_mixing_keeps_small_activations)

# %% [markdown]
# The returned token is easy to get wrong, because training never looks at it. Here is a layer that returns `x[-1]`, the
# last *sequence*, where it should return `x[:, -1]`. When $B = T$ even the shape is right. It shows only when the model
# generates, or in a check like ours.


# %%
def returns_last_sequence(x, **others):
    return channel_mixing_rwkv7_torch(x, **others)[0], x[-1]


with lab.rejected():
    lab.assert_matches_reference(returns_last_sequence, channel_mixing_rwkv7_torch, **layer_inputs((5, 5, 8, 32), FP32))


# %% tags=["checks"] module="rwkv7.channel_mixing"
@lab.example(channel_mixing_rwkv7, channel_mixing_rwkv7_torch, roundings=3)
def channel_mixing_example(sample: lab.Sample) -> dict[str, Any]:
    D, F = max(sample.H * sample.D, 24), 48  # with fewer features, a rounded h too often changes sign
    x_prev = sample.choose(None, sample.per_sequence(D), sample.per_sequence(1, D))
    weights = {"key_weight": sample.parameter(D, F) * D**-0.5, "value_weight": sample.parameter(F, D) * F**-0.5}
    options = {"inplace": sample.choose(True, False), "cu_seqlens": sample.cu_seqlens()}
    return {"x": sample.tokens(D), "x_prev": x_prev, "x_k": sample.parameter(D)} | weights | options


# %% [markdown]
# ## Performance
#
# The floor here is the time of the six matmuls alone.


# %% tags=["checks"] module="rwkv7.channel_mixing"
def only_output(layer: Any, **arguments: Any) -> Tensor:
    """Training has no use for the returned token, so no contender is asked for its gradient."""
    return layer(**arguments)[0]


@lab.benchmark(
    "Channel mixing, forward and backward, 8 × T × 2048",
    sizes=[256, 1024, 4096, 16384],
    target=lab.NearPeer(1.02, "torch.compile"),
    variants={"packed sequences": {"packed": True}, "an odd length": {"T": 4099}, "ten times the length": {"T": 40960}},
    decodes=True,
)
def channel_mixing_speed(T: int = 4096, packed: bool = False) -> lab.Workload:
    def plain(**arguments: Any) -> Tensor:
        return only_output(channel_mixing_rwkv7_torch, **arguments)

    sizes = (1, 8 * T, 2048, 8192) if packed else (8, T, 2048, 8192)
    inputs = layer_inputs(sizes, BF16, lab.mixed_lengths(8 * T) if packed else None)
    return lab.Workload(
        lambda **arguments: only_output(channel_mixing_rwkv7, **arguments),
        plain,
        inputs,
        least_bytes=5 * inputs["x"].nbytes + 6 * inputs["key_weight"].nbytes,
        matrix_flops=6 * 2 * 8 * T * 2048 * 8192,
        backward=True,
        peers=lab.installed_peer("fla.ops.rwkv7.channel_mixing", "channel_mixing_rwkv7", only_output)
        | lab.torch_peers(plain),
        alternatives={
            "inplace=False": lambda **arguments: only_output(channel_mixing_rwkv7, **arguments, inplace=False)
        },
    )


# %%
lab.show(channel_mixing_speed, memory=True)

# %% [markdown]
# The time is the matmuls plus the ten passes, much as we predicted. `torch.compile` does the same six matmuls, and at
# the table's size comes out level with us, in time and in memory. fla makes $h$ again in its backward, and pays for
# that seventh matmul. A GPU slows down as large matmuls heat it, so differences of a few percent here change from run
# to run.
#
# The second plot shows what `inplace` buys: one wide tensor, at no cost in time. It plots the peak during one layer's
# forward and backward, so it gives fla no credit for holding less in between.
#
# ## Takeaways
#
# - When matmuls dominate, leave them to cuBLAS, and compete on memory.
# - If one saved tensor follows cheaply from another, hold only the one that a matmul needs.
# - Overwrite only buffers that you allocated yourself, and never one that a second backward pass would read.
#
# ## Exercises
#
# **1.** We write $dh$ over $dz$. Why not over $z$, which is not needed again either?
#
# <details markdown="1">
# <summary>Solution</summary>
#
# It is needed if the backward runs twice, as with `retain_graph=True`. The second run would take the square root of a
# gradient. $dz$ is made anew in each run.
#
# </details>

# %% tags=["solution"]
# The solution to exercise 1, in code
inputs = layer_inputs((1, 3, 8, 32), FP32)
x = inputs["x"].requires_grad_()
loss = channel_mixing_rwkv7(**inputs)[0].square().sum()
assert torch.equal(*(torch.autograd.grad(loss, x, retain_graph=True)[0] for _ in range(2)))

# %% [markdown]
# **2.** A model has 24 layers of the size in our benchmark. How much memory does `inplace=True` save, and how much time
# would it cost to save as much again by holding neither wide tensor?
#
# <details markdown="1">
# <summary>Solution</summary>
#
# It saves 24 wide tensors of 537 MB, or 12.9 GB. Holding neither adds one matmul to six, and two wide passes to five,
# so the layer takes about a sixth longer. Activation checkpointing offers that kind of trade for any layer.
#
# </details>
#
# **3.** Llama's feed-forward layer has three wide tensors: $h$, $u$ and $z = h\, \sigma(h)\, u$, where $\sigma$ is the
# sigmoid. Hold only $h$ and $u$. Write one backward kernel that stores $dh$ and $du$, and makes $z$ again for the
# matmul that needs it. It gets no buffer for $z$, so choose one to overwrite. The tensors are flat, and the grid has
# `cdiv(size, BLOCK)` programs.


# %%
# The checker of exercise 3. Run it before the cell below.
@lab.exercise(hint="The slope of σ is σ(1 − σ). Which input would a second backward pass not read?")
def three_wide_tensors(kernel):
    h, u, dz = (lab.randn(100).requires_grad_() for _ in range(3))
    z, dh, du = h * h.sigmoid() * u, lab.unwritten(100), lab.unwritten(100)
    buffers = [each.detach().clone() for each in (h, u, dz)]
    kernel[(cdiv(100, 32),)](*buffers, dh, du, 100, BLOCK=32)
    names = "dh", "du", "the saved h", "the saved u", "z"
    for name, ours, right in zip(
        names, (dh, du, *buffers), (*torch.autograd.grad(z, (h, u), dz), h, u, z), strict=True
    ):
        lab.assert_close(ours, right, name=name)


# %% tags=["exercise"]
@jit
def my_gated_backward_kernel(h_ptr, u_ptr, dz_ptr, dh_ptr, du_ptr, size, BLOCK: tl.constexpr):
    # Load h, u and dz. See tl.sigmoid.
    # Store dh and du, and then z over one of the inputs.
    pass


three_wide_tensors.attempt(my_gated_backward_kernel)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# With $a = h\, \sigma(h)$, we get $du = a\, dz$ and $dh = (\sigma + a\, (1 - \sigma))\, u\, dz$. By the first exercise,
# $z$ must go over $dz$. One more pass saves a third of the wide tensors that are held.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 3, in code
@jit
def gated_backward_kernel(h_ptr, u_ptr, dz_ptr, dh_ptr, du_ptr, size, BLOCK: tl.constexpr):
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    h, u = tl.load(h_ptr + i, mask=i < size, other=0), tl.load(u_ptr + i, mask=i < size, other=0)
    dz, sigma = tl.load(dz_ptr + i, mask=i < size, other=0), tl.sigmoid(h)
    a = h * sigma
    tl.store(dh_ptr + i, (sigma + a * (1 - sigma)) * u * dz, mask=i < size)
    tl.store(du_ptr + i, a * dz, mask=i < size)
    tl.store(dz_ptr + i, a * u, mask=i < size)


three_wide_tensors.verify(gated_backward_kernel)

# %% [markdown]
# ## Sources
#
# - The layer is that of RWKV-LM's
#   [demonstration model](https://github.com/BlinkDL/RWKV-LM/blob/main/RWKV-v7/rwkv_v7_demo.py). The operator's name and
#   arguments are [fla's](https://github.com/fla-org/flash-linear-attention), whose version holds neither wide tensor.
# - Squaring the ReLU is one of the two main findings of So and others, *Primer: Searching for Efficient Transformers
#   for Language Modeling*. Here is the
#   [code of that paper](https://github.com/google-research/google-research/tree/master/primer).

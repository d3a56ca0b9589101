# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Linear cross entropy
#
# **Needs:** [Cross entropy](06_cross_entropy.py).
#
# Our [cross entropy](06_cross_entropy.py) is as fast as its logits can be read. The trouble is that they exist at all:
# for 16,384 tokens and 128,256 classes they fill 4 GB, and their gradient fills 4 GB more. Yet they are made by the
# model's last matmul, only to be boiled down to one number. This chapter joins that matmul to the loss, and holds the
# logits of only one chunk of tokens at a time. fla's GLA, Gated DeltaNet and RWKV-7 models can all train in this way.
#
# The chunks here are any runs of tokens: unlike a recurrence's, they hand on no state, and ignore the bounds of
# sequences.

# %%
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch
import triton.language as tl
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fla_book import lab
from fla_book.checks.losses.cross_entropy import EVERY_OPTION, torch_cross_entropy
from fla_book.ops.losses.cross_entropy import (
    cross_entropy_ref,
    loss_options,
    losses_from,
    reduce_losses,
    require_labels,
    shared_options,
    write_gradient,
)
from fla_book.ops.losses.log_sum_exp import LossOptions, summarise
from fla_book.runtime import (
    Call,
    accumulator_dtype,
    allocate,
    cdiv,
    is_traced,
    jit,
    matmul_dtype,
    multiply,
    operator,
    require_integer,
    require_prepared,
    require_shape,
    require_tensor,
    sum_over_ranks,
    wants_gradient,
)

# %% [markdown]
# ## The problem
#
# The last layer of a model is called its *head*, which has nothing to do with the $H$ heads of attention. It has a
# weight $W$ with a row of $D$ features for each of $V$ classes, and perhaps a bias $b$. From the tokens' features $X$,
# of shape $T \times D$, it makes the raw logits
#
# $$
# L = X W^\top + b .
# $$
#
# In the code, $X$, $W$ and $L$ are `x`, `w` and `logits`. So `x` now holds the features, and what the last two chapters
# called $x$ and $dx$ is here $L$ and $dL$. The reference makes the logits, and hands them on.


# %% tags=["api"] module="losses.linear_cross_entropy"
def linear_cross_entropy_ref(
    x: Tensor,
    target: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    *,
    num_chunks: int | None = None,
    **options: Any,
) -> Tensor:
    """`linear_cross_entropy` in plain PyTorch, on one device. It holds all the logits, whatever `num_chunks` is."""
    options |= {"ignore_index": ignore_index, "label_smoothing": label_smoothing, "logit_scale": logit_scale}
    return cross_entropy_ref(nn.functional.linear(x, weight, bias), target, **options)


# %% [markdown]
# ## Derivation
#
# The last chapter gave us $dL$, the gradient of the raw logits. Each $L_{tv} = \sum_d X_{td} W_{vd} + b_v$ has the
# slope $W_{vd}$ in $X_{td}$, and the slope $X_{td}$ in $W_{vd}$. Summing over everything that each one touches,
#
# $$
# \begin{gathered}
# dX = dL\, W, \qquad dW = dL^\top X, \\
# db_v = \sum_t dL_{tv} .
# \end{gathered}
# $$
#
# A token's loss and its row of $dL$ depend on its own logits alone. So we can cut the tokens into chunks, and finish
# with one chunk's logits before we make the next. Chunk $c$ gives its own rows of $dX$, and one term of a sum for $dW$:
#
# $$
# dX_c = dL_c\, W, \qquad dW = \sum_c dL_c^\top X_c .
# $$

# %% tags=["figure"]
lab.draw_boxes(
    "The logits of one chunk of tokens exist at a time; they become their own gradient, which feeds two matmuls",
    {
        "Only one chunk of the tokens has logits": [
            lab.Boxes(["done"], None, width=2),
            lab.Boxes(["logits"], 0, width=2),
            lab.Boxes(["to come"] * 2, None, width=2),
        ],
        "They give the losses, and are overwritten": [lab.Boxes([""], None, width=2), lab.Boxes(["dL"], 1, width=2)],
        "Two matmuls use them up": [
            lab.Boxes(["its rows of dX"], 2, width=4),
            lab.Boxes(["a term of dW"], 3, width=4),
        ],
    },
)

# %% [markdown]
# Here it is on numbers, for a summed loss, with $dL = p - q$.

# %%
X, W, y = lab.randn(6, 4).double().requires_grad_(), lab.randn(5, 4).double().requires_grad_(), lab.labels(5, 6)
dX, dW = torch.autograd.grad(linear_cross_entropy_ref(X, y, W, reduction="sum"), (X, W))

dL = [(X_c @ W.T).softmax(1) - nn.functional.one_hot(y_c, 5) for X_c, y_c in zip(X.chunk(3), y.chunk(3), strict=True)]
lab.assert_close(dX, torch.cat([dL_c @ W for dL_c in dL]))
lab.assert_close(dW, sum(dL_c.T @ X_c for dL_c, X_c in zip(dL, X.chunk(3), strict=True)))

# %% [markdown]
# ### Early, or again
#
# There is a catch. $dL$ needs the upstream gradient $d\ell$, which arrives in the backward pass, when the logits are
# long gone. We have two ways out.
#
# **Compute them again.** The backward loops over the chunks a second time. This always works, and the forward keeps
# nothing. But it takes four large matmuls, for $L$, $L$ again, $dX$ and $dW$, where plain PyTorch takes three.
#
# **Form the gradients early.** If the losses are summed or averaged, every token has the *same* $d\ell$, and all the
# gradients are proportional to it. So the forward can compute them for $d\ell = 1$ while it has the logits, and the
# backward only multiplies by the true value. That is three matmuls again. The price is to hold the gradients from the
# forward until the backward, and to have wasted them if no backward comes.
#
# With a separate $d\ell_t$ for each token, the early way fails: $dW$ has already mixed the tokens, and no factor can
# reweight them afterwards. So we form the gradients early for "mean" and "sum", and compute the logits again for
# "none".
#
# ## The cost
#
# This operator is *compute-bound*: it lies on the flat part of the [roofline](../1_triton/01_start_here.py). Each
# matmul takes $2\,TDV$ flops. For 16,384 tokens, 2,048 features and 128,256 classes:

# %%
gpu = lab.recorded("squared_relu_speed").machine
print(f"Three matmuls take {3 * 2 * 16384 * 2048 * 128256 / gpu.flops_per_second * 1e3:.1f} ms.")
print(f"The loss's three passes over the logits add {3 * 16384 * 128256 * 2 / gpu.bytes_per_second * 1e3:.1f} ms.")

# %% [markdown]
# We will not beat NVIDIA's library, cuBLAS, at a plain matmul, so the matmuls go to it through PyTorch. Our task is to
# keep it at full speed.
#
# That sets the size of a chunk. The running sum for $dW$ must be `float32`, or each chunk would round it again. For
# each element of $dW$, a chunk of $C$ tokens reads and writes 8 bytes, and does $2C$ flops. That is an arithmetic
# intensity of $C / 4$ flops a byte. The roof begins at about 250 flops a byte, so $C$ must be at least about a
# thousand. We take up to 4,096.
#
# In memory we then hold 1.05 GB of logits, 1.05 GB of $dW$ and 0.13 GB of $dX$, against 8.4 GB for the full logits and
# their gradient. A user can ask for more chunks with `num_chunks`, which shrinks the first of the three.
#
# ## The loop over chunks
#
# One function serves both ways. It always computes the losses. Given upstream gradients, it also computes those of
# $dX$, $dW$ and $db$ that the three flags in `formed` ask for, so a weight that is not being trained saves a whole
# matmul. The logits live in one buffer, which their gradient overwrites. `multiply` is PyTorch's matmul, with the
# ability to add 16-bit factors into a `float32` result.
#
# When the vocabulary is split among ranks, each has its own rows of $W$, and so of $dW$. But $dX = dL\, W$ is a sum
# over all the classes, so the ranks must add up their parts.


# %% tags=["ops"] module="losses.linear_cross_entropy"
TOKENS_IN_CHUNK = 4096


@operator
def chunked_losses(
    x: Tensor,
    w: Tensor,
    b: Tensor | None,
    target: Tensor,
    dlosses: Tensor | None,
    formed: Sequence[bool],
    dtype: torch.dtype,
    num_chunks: int | None,
    options: LossOptions,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    T, V, wide = x.shape[0], w.shape[0], accumulator_dtype(dtype)
    shapes = x.shape, w.shape, (V,)
    dx, dw, db = (allocate(x, shape, wide if want else None) for shape, want in zip(shapes, formed, strict=True))
    losses = x.new_empty(T, dtype=wide)
    if is_traced(x) or T == 0:
        return losses, dx, dw.zero_(), db.zero_()

    x, w, b, target = x.to(dtype), w.to(dtype), None if b is None else b.to(dtype), target.contiguous()
    C = cdiv(T, num_chunks or cdiv(T, TOKENS_IN_CHUNK))
    buffer, (wants_dx, wants_dw, wants_db) = x.new_empty(C, V), formed
    db.zero_()
    for start in range(0, T, C):
        chunk, logits = slice(start, start + C), buffer[: min(C, T - start)]
        multiply(x[chunk], w.T, plus=b, out=logits)
        summary = summarise(logits, target[chunk], options)
        losses[chunk] = losses_from(summary, target[chunk], options)[0]
        if dlosses is None:
            continue
        dlogits = logits
        write_gradient(logits, dlogits, target[chunk], summary, dlosses[chunk], options)
        if wants_dx:
            multiply(dlogits, w, out=dx[chunk])
        if wants_dw:
            multiply(dlogits.T, x[chunk], plus=dw if start else None, out=dw)
        if wants_db:
            db += dlogits.sum(0, dtype=wide)
    if wants_dx:
        sum_over_ranks(dx, options.group)
    return losses, dx, dw, db


# %% [markdown]
# Its backward computes the logits again: it is the same loop, now with the upstream gradients. Autograd rounds each
# result to its argument's dtype.


# %% tags=["ops"] module="losses.linear_cross_entropy"
@chunked_losses.backward(saving=["x", "w", "b", "target"], outputs=["losses"], by_products=["dx", "dw", "db"])
def recomputed_gradients(call: Call, dlosses: Tensor) -> dict[str, Tensor]:
    wanted = call.wants("x", "w", "b")
    inputs = call.x, call.w, call.b, call.target
    _, dx, dw, db = chunked_losses(*inputs, dlosses, wanted, call.dtype, call.num_chunks, call.options)
    return {"x": dx, "w": dw, "b": db}


# %% [markdown]
# ### The early way, and `float16`
#
# `float16` has so little range that numbers below $6 \cdot 10^{-5}$ begin to lose their digits, and most probabilities
# are smaller than that. Training in `float16` therefore multiplies the loss by a large *loss scale*, such as 65,536,
# which lifts all the gradients into range. But that scale is part of $d\ell$, and comes too late for us. So we apply a
# `boost` of our own in the forward pass, and divide it out in the backward, in `float32`.
#
# By the last chapter's formula, an entry of $dL$ is at most about $\alpha (1 + 2 \lambda\, \text{lse})$. We lift that
# to 16,384, a quarter of the largest `float16`, which keeps probabilities down to $10^{-8}$ in range. The early way is
# then the same loop, with the boost as every $d\ell$. It calls `.forward`, the plain function behind an operator.


# %% tags=["ops"] module="losses.linear_cross_entropy"
def boost(dtype: torch.dtype, options: LossOptions) -> float:
    largest_entry = max(abs(options.scale), 1e-4) * (1 + 2 * options.z_weight * 100)  # if lse is as large as 100
    return 16384 / largest_entry if dtype == torch.float16 else 1.0


@operator
def summed_loss(
    x: Tensor,
    w: Tensor,
    b: Tensor | None,
    target: Tensor,
    formed: Sequence[bool],
    dtype: torch.dtype,
    num_chunks: int | None,
    options: LossOptions,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    dlosses = x.new_full(target.shape, boost(dtype, options), dtype=accumulator_dtype(dtype))
    losses, dx, dw, db = chunked_losses.forward(x, w, b, target, dlosses, formed, dtype, num_chunks, options)
    return losses.sum(), dx, dw, db


# %% [markdown]
# The backward multiplies the early gradients by $d\ell$, divides out the boost, and rounds. In PyTorch that would be
# two steps, with another `float32` copy of $dW$ between them, so it gets a small kernel. It leaves the saved gradients
# as they are, and so the backward may run twice.
#
# The inputs are saved too, although the backward never reads them. Like all our operators, this one has no *second*
# derivative. Saving the inputs shows autograd that the gradients depend on them, so that asking for a second derivative
# raises an error. Otherwise it would silently be zero.


# %% tags=["ops"] module="losses.linear_cross_entropy"
@jit
def rescale_kernel(
    x_ptr: tl.tensor, factor_ptr: tl.tensor, y_ptr: tl.tensor, size: tl.int64, BLOCK: tl.constexpr
) -> None:
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + i, tl.load(x_ptr + i, mask=i < size) * tl.load(factor_ptr), mask=i < size)


@operator
def rescale(x: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    y = x.new_empty(x.shape, dtype=dtype)
    rescale_kernel[(cdiv(x.numel(), 2048),)](x.contiguous(), factor, y, x.numel(), BLOCK=2048)
    return y


@summed_loss.backward(saving=["x", "w", "b", "dx", "dw", "db"], outputs=["total"], by_products=["dx", "dw", "db"])
def rescale_gradients(call: Call, dtotal: Tensor) -> dict[str, Tensor]:
    factor = dtotal / boost(call.dtype, call.options)
    early = {"x": call.dx, "w": call.dw, "b": call.db}
    require_prepared(call.wanted <= set(itertools.compress(early, call.formed)))
    return {name: rescale(early[name], factor, getattr(call, name).dtype) for name in early if name in call.wanted}


# %% [markdown]
# The public function checks its arguments, and chooses the way. It also asks the runtime's `matmul_dtype` for the dtype
# of the matmuls. Under *autocast*, PyTorch keeps weights in `float32` and multiplies in 16 bits, and so do we. The
# gradients then go straight from their `float32` sums to the weights, and are never rounded to 16 bits.


# %% fold="The checks of the arguments" tags=["ops"] module="losses.linear_cross_entropy"
def require_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    require_tensor("x", x, "... D")
    require_tensor("weight", weight, "V D", device=x.device)
    if weight.shape[0] == 0 or weight.shape[1] != x.shape[-1]:
        raise ValueError(f"weight has shape {list(weight.shape)}; expected [V, {x.shape[-1]}], with V at least 1")
    if bias is not None:
        require_shape("bias", bias, weight.shape[:1], "to match weight", x.device)
    for name, tensor in {"weight": weight, "bias": bias}.items():
        if tensor is not None and matmul_dtype(tensor) != matmul_dtype(x):
            raise TypeError(f"{name} has dtype {tensor.dtype}; expected x's {x.dtype}, or autocast to join them")


def chunk_count(num_chunks: int | None) -> int | None:
    return None if num_chunks is None else require_integer("num_chunks", num_chunks, at_least=1)


# %% tags=["api"] module="losses.linear_cross_entropy"
def linear_cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    *,
    logit_softcapping: float | None = None,
    lse_square_scale: float = 0.0,
    num_chunks: int | None = None,
    reduction: str = "mean",
    process_group: Any = None,
) -> Tensor:
    """`cross_entropy` of the logits `x @ weight.T + bias`, which are made a chunk of tokens at a time.

    For "mean" and "sum" the forward pass already forms the gradients, so evaluate under `torch.no_grad()`.
    For "none" the backward pass makes the logits again, which takes a third longer.
    The options not listed here are those of `cross_entropy`.

    Args:
        x: `[..., D]` features.
        target: `[...]` labels.
        weight: `[V, D]`, in the dtype of `x` unless autocast is on. Its gradient is summed in float32.
        bias: `[V]`, or None. It is added before `logit_scale` applies.
        num_chunks: More chunks take less memory and more time. By default a chunk has at most 4,096 tokens.
        process_group: Rank r of this group holds rows `r · V` up to `(r + 1) · V` of the weight and the bias. Every
            rank passes the same `x` and labels, and gets the same loss and the whole gradient of `x`.

    Returns:
        The loss, in float32.
    """
    require_linear(x, weight, bias)
    require_labels(target, x)
    adjustments = label_smoothing, logit_scale, logit_softcapping, lse_square_scale
    options = loss_options(ignore_index, reduction, *adjustments, process_group)
    tensors = x.reshape(math.prod(x.shape[:-1]), x.shape[-1]), weight, bias, target.flatten()
    wanted = [wants_gradient(each) for each in tensors[:3]]
    settings = matmul_dtype(x), chunk_count(num_chunks), options
    if reduction != "none" and any(wanted):
        losses = summed_loss(*tensors, wanted, *settings)[0]  # already summed, so a mean has only to divide
    else:
        losses = chunked_losses(*tensors, None, [False] * 3, *settings)[0]
    return reduce_losses(losses, target, options.ignore_index, reduction)


class FusedLinearCrossEntropyLoss(nn.Module):
    """`linear_cross_entropy` as a module, whose options are its attributes.

    Call it as `module(x, target, weight, bias=None)`.
    """

    def __init__(
        self,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        logit_scale: float = 1.0,
        *,
        logit_softcapping: float | None = None,
        lse_square_scale: float = 0.0,
        num_chunks: int | None = None,
        reduction: str = "mean",
        process_group: Any = None,
    ) -> None:
        super().__init__()
        adjustments = label_smoothing, logit_scale, logit_softcapping, lse_square_scale
        loss_options(ignore_index, reduction, *adjustments, process_group)
        self.label_smoothing, self.logit_scale, self.logit_softcapping, self.lse_square_scale = adjustments
        self.ignore_index, self.reduction, self.process_group = ignore_index, reduction, process_group
        self.num_chunks = chunk_count(num_chunks)

    def forward(self, x: Tensor, target: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return linear_cross_entropy(x, target, weight, bias, num_chunks=self.num_chunks, **shared_options(self))


# %% [markdown]
# ## Checks
#
# The cases take both ways, with chunks that do not divide the tokens, and more chunks than tokens. The logits and their
# gradient are each rounded to 16 bits on the way, as in PyTorch, which `roundings` allows for.


# %% tags=["checks"] module="losses.linear_cross_entropy"
def head_inputs(T: int, D: int, V: int, dtype: torch.dtype = torch.float32, ignored: float = 0.2) -> dict[str, Any]:
    weight = lab.randn(V, D, dtype=dtype) / math.sqrt(D)
    return {"x": lab.randn(T, D, dtype=dtype), "target": lab.labels(V, T, ignored=ignored), "weight": weight}


@lab.check(
    *(lab.case(sizes=(10, 16, 50), reduction=each, num_chunks=3, **EVERY_OPTION) for each in ("mean", "sum", "none")),
    lab.case(sizes=(3, 7, 33), num_chunks=8),
    lab.case(sizes=(6, 32, 1000), dtype=torch.bfloat16),
    lab.case(sizes=(6, 32, 1000), dtype=torch.float16, reduction="sum", logit_scale=0.5),
    lab.full_size(sizes=(4099, 2048, 65536), dtype=torch.bfloat16),
    lab.full_size(sizes=(2048, 768, 50257), dtype=torch.bfloat16, reduction="none", num_chunks=3, **EVERY_OPTION),
    lab.full_size(sizes=(1024, 256, 262144), num_chunks=4),
)
def linear_cross_entropy_matches_reference(
    sizes: tuple[int, int, int], dtype: torch.dtype = torch.float32, **options: Any
) -> None:
    arguments: dict[str, Any] = head_inputs(*sizes, dtype) | {"bias": lab.randn(sizes[2], dtype=dtype)} | options
    lab.assert_matches_reference(linear_cross_entropy, linear_cross_entropy_ref, roundings=3, **arguments)


@lab.check(lab.case(reduction="mean"), lab.case(reduction="none"))
def linear_cross_entropy_passes_gradcheck(reduction: str) -> None:
    arguments = head_inputs(5, 3, 7, torch.float64) | {"bias": lab.randn(7, dtype=torch.float64)}
    lab.assert_gradcheck(linear_cross_entropy, **arguments, reduction=reduction, num_chunks=2, **EVERY_OPTION)


# %% [markdown]
# The next check is for `float16` under a loss scale. It looks at the rows of $dW$ whose class is nobody's label. They
# come from the small probabilities alone, so they are the ones that underflow, and also the ones that a missing softmax
# would leave at zero. A bias of 14 on the labels' classes pushes those probabilities far down.


# %% tags=["checks"] module="losses.linear_cross_entropy"
def assert_small_gradients_survive(function: Any, T: int, V: int) -> None:
    inputs = head_inputs(T, 16, V, torch.float16, ignored=0)
    inputs["bias"] = torch.zeros_like(inputs["weight"][:, 0]).index_fill(0, inputs["target"], 14)
    scale = torch.tensor(65536.0, device=lab.DEVICE)
    dw = lab.evaluate(function, inputs, [scale])["gradient of weight"]
    expected = lab.evaluate_exactly(linear_cross_entropy_ref, inputs, [scale])["gradient of weight"]
    unused = inputs["bias"] == 0
    lab.assert_close(dw[unused], expected[unused], dtype=torch.float16, tolerance=0.01, name="the small gradients")


@lab.check(lab.case(T=8, V=500), lab.full_size(T=2048, V=32000))
def linear_cross_entropy_survives_float16(T: int, V: int) -> None:
    assert_small_gradients_survive(linear_cross_entropy, T, V)


# %%
lab.run(
    linear_cross_entropy_matches_reference, linear_cross_entropy_passes_gradcheck, linear_cross_entropy_survives_float16
)

# %% [markdown]
# To see that the boost is needed, switch it off for a moment.

# %%
with mock.patch.dict(globals(), boost=lambda dtype, options: 1.0), lab.rejected():
    assert_small_gradients_survive(linear_cross_entropy, 8, 500)

# %% [markdown]
# The example for the contract takes both ways.


# %% tags=["checks"] module="losses.linear_cross_entropy"
@lab.example(linear_cross_entropy, linear_cross_entropy_ref, roundings=3)
def linear_cross_entropy_example(sample: lab.Sample) -> dict[str, Any]:
    D, V = sample.H * sample.D, 48
    head = {"weight": sample.parameter(V, D) / math.sqrt(D + 1), "bias": sample.choose(None, sample.parameter(V))}
    options = {"reduction": sample.choose("none", "sum", "mean"), "num_chunks": sample.choose(1, 3)}
    return {"x": sample.tokens(D), "target": sample.labels(V)} | head | options | sample.choose({}, EVERY_OPTION)


# %% [markdown]
# ## Performance
#
# Newer versions of PyTorch have a chunked `linear_cross_entropy` of their own, which joins the peers where it exists.
# The `float64` reference for the errors would not fit on the GPU, so it too goes by chunks, with activation
# checkpointing.


# %% tags=["checks"] module="losses.linear_cross_entropy"
def torch_head(x: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    return torch_cross_entropy(nn.functional.linear(x, weight), target)


def head_in_pieces(x: Tensor, target: Tensor, weight: Tensor) -> Any:
    pieces = zip(x.split(1024), target.split(1024), strict=True)
    return sum(len(y) * checkpoint(torch_head, x_c, y, weight, use_reentrant=False) for x_c, y in pieces) / len(x)


def head_peers() -> dict[str, Any]:
    peers = lab.installed_peer("fla.modules", "FusedLinearCrossEntropyLoss", lambda module, **each: module()(**each))
    liger = "liger_kernel.transformers.functional", "liger_fused_linear_cross_entropy"
    peers |= lab.installed_peer(*liger, lambda function, x, target, weight: function(x, weight, target))
    if function := getattr(nn.functional, "linear_cross_entropy", None):
        options = nn.LinearCrossEntropyOptions()
        peers["torch, chunked"] = lambda x, target, weight: function(x, weight, target, options=options)
    return peers | lab.torch_peers(torch_head)


@lab.benchmark(
    "Linear cross entropy, forward and backward, D 2048, V 128256",
    sizes=[1024, 4096, 16384],
    target=lab.NearPeer(1.05, "torch.compile", memory_ratio=0.6),
    variants={"an odd length": {"T": 16411}, "ten times the length": {"T": 163840}},
)
def linear_cross_entropy_speed(T: int = 16384) -> lab.Workload:
    versions = {f"{n} chunks": functools.partial(linear_cross_entropy, num_chunks=n) for n in (2, 8, 32)}
    again = {"logits again": lambda **inputs: linear_cross_entropy(**inputs, reduction="none").mean()}
    return lab.Workload(
        linear_cross_entropy,
        head_in_pieces,
        head_inputs(T, 2048, 128256, torch.bfloat16, ignored=0),
        least_bytes=2 * 2 * (T + 128256) * 2048,
        matrix_flops=3 * 2 * T * 2048 * 128256,
        backward=True,
        peers=head_peers(),
        alternatives=versions | again if T == 16384 else {},
    )


# %%
lab.show(linear_cross_entropy_speed, memory=True)

# %% [markdown]
# With thousands of tokens we reach about 80% in the first plot. The floor counts only the three matmuls, so the loss's
# passes over the logits explain much of the gap. With only a thousand tokens, `torch.compile` is ahead.
#
# In the plot of time against memory, the best place is the lower left. Our default of four chunks is level with
# `torch.compile`, which also makes three matmuls, and needs less than half its memory. Making the logits again adds a
# fourth matmul and saves nothing, so use "none" only when you need it.
#
# Past eight chunks, the memory stops falling. The peak has moved to the backward, where the `float32` sums and the
# rounded gradients exist side by side. The time still rises: 32 chunks have 512 tokens each, which is below the
# thousand that we worked out. Liger needs less memory than our `float32` sum for $dW$ alone, and has a larger error.
#
# Treat gaps of up to a tenth between these times as ties. They move by that much from one run to the next.
#
# ## Takeaways
#
# - A tensor that is only summed over need never exist whole.
# - A gradient that is proportional to one upstream number can be formed before that number is known.
# - Make chunks large enough to stay on the roof, and keep sums over chunks in `float32`.
#
# ## Exercises
#
# **1.** Why not cut the vocabulary into chunks instead of the tokens? Then $dW$ would need no running sum.
#
# <details markdown="1">
# <summary>Solution</summary>
#
# No probability is known until a token's whole row has been seen. So we would need one loop for the summaries, and a
# second for the gradients: four matmuls again. The running sum does move from $dW$ to the much smaller $dX$, which
# makes this the better choice when memory matters most.
#
# </details>
#
# **2.** Suppose that the loss is a weighted sum of the tokens' losses, with a weight for each sequence that is known
# before the forward pass. Use `chunked_losses` to get its gradients without making the logits twice.
#
# <details markdown="1">
# <summary>Solution</summary>
#
# The early way only needs to know each $d\ell_t$ up to a common factor, and here $d\ell_t$ is the weight of token $t$'s
# sequence. So give those weights to the loop as `dlosses`.
#
# </details>

# %% tags=["solution"]
# The solution to exercise 2, in code
inputs, weights = head_inputs(6, 4, 5), lab.randn(2).repeat_interleave(3)
tensors = inputs["x"], inputs["weight"], None, inputs["target"]
_, _, dW, _ = chunked_losses(*tensors, weights, [False, True, False], torch.float32, 2, LossOptions())
expected = lab.evaluate(linear_cross_entropy_ref, inputs | {"reduction": "none"}, [weights])
lab.assert_close(dW, expected["gradient of weight"])

# %% [markdown]
# **3.** Go further, and let no logit reach HBM. Write a kernel for the losses alone, with no bias or options. `x` is
# `[T, D]`, `w` is `[V, D]`, and `target` and `losses` are `[T]`. Each of the `cdiv(T, BT)` programs takes `BT` tokens,
# and makes their logits `BV` classes at a time. $D$ is a power of two.
#
# [`tl.dot(a, b, input_precision="ieee")`](../2_linear_attention/02_chunked_form.py) is the matmul of two tiles, in full
# `float32`, and `tl.trans` transposes one.


# %%
# The checker of exercise 3. Run it before the cell below.
@lab.exercise(hint="A padding class gets a logit of 0, which must not count. `tl.where` can pick out z_y.")
def losses_without_logits(kernel):
    T, D, V = 20, 32, 40
    for spread in (0.1, 10):
        x, w, target, losses = lab.randn(T, D), spread * lab.randn(V, D), lab.labels(V, T), lab.unwritten(T)
        kernel[(cdiv(T, 16),)](x, w, target, losses, T, V, D, BT=16, BV=16)
        expected = nn.functional.cross_entropy(x.double() @ w.double().T, target, reduction="none")
        lab.assert_close(losses, expected, dtype=torch.float32, name="losses")


# %% tags=["exercise"]
@jit
def my_head_kernel(x_ptr, w_ptr, target_ptr, losses_ptr, T, V, D: tl.constexpr, BT: tl.constexpr, BV: tl.constexpr):
    t, d = tl.program_id(0).to(tl.int64) * BT + tl.arange(0, BT), tl.arange(0, D)[None, :]
    # Load the tokens' features and labels. Start m, s and z_y, with a number for each token.
    # For each tile of classes: load those rows of w, make the logits, and merge them into the three.
    # Store lse - z_y.


losses_without_logits.attempt(my_head_kernel)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# It is the online log-sum-exp, with a matmul in place of its load. The price comes in the backward, which must make the
# logits again, and add up $dX$ or $dW$ across programs.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 3, in code
@jit
def head_kernel(x_ptr, w_ptr, target_ptr, losses_ptr, T, V, D: tl.constexpr, BT: tl.constexpr, BV: tl.constexpr):
    t, d = tl.program_id(0).to(tl.int64) * BT + tl.arange(0, BT), tl.arange(0, D)[None, :]
    x = tl.load(x_ptr + t[:, None] * D + d, mask=t[:, None] < T, other=0)
    y = tl.load(target_ptr + t, mask=t < T, other=0)
    m, s, z_y = tl.full([BT], -1e38, tl.float32), tl.zeros([BT], tl.float32), tl.zeros([BT], tl.float32)
    for done in range(0, V, BV):
        v = done + tl.arange(0, BV)
        w = tl.load(w_ptr + v[:, None] * D + d, mask=v[:, None] < V, other=0)
        z = tl.where(v[None, :] < V, tl.dot(x, tl.trans(w), input_precision="ieee"), float("-inf"))
        z_y += tl.sum(tl.where(v[None, :] == y[:, None], z, 0), axis=1)
        new_m = tl.maximum(m, tl.max(z, axis=1))
        m, s = new_m, s * tl.exp(m - new_m) + tl.sum(tl.exp(z - new_m[:, None]), axis=1)
    tl.store(losses_ptr + t, (m - z_y) + tl.log(s), mask=t < T)


losses_without_logits.verify(head_kernel)

# %% [markdown]
# ## Sources
#
# - The repository [efficient_cross_entropy](https://github.com/mgmalek/efficient_cross_entropy) describes chunking the
#   tokens, overwriting the logits, and forming the gradients in the forward pass. fla also works this way, and so does
#   [Liger](https://github.com/linkedin/Liger-Kernel), the code of Hsu and others, *Liger Kernel: Efficient Triton
#   Kernels for LLM Training*.
# - [Cut Cross-Entropy](https://github.com/apple/ml-cross-entropy) is the code of Wijmans and others, *Cut Your Losses
#   in Large-Vocabulary Language Models*. The third exercise is the idea of its forward pass.

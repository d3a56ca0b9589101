# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Cross entropy
#
# **Needs:** [The online log-sum-exp](05_log_sum_exp.py).
#
# Cross entropy is the loss that trains a language model, whether it is a transformer, Mamba-2 or RWKV-7. The last
# chapter reduced each row of logits to a summary of four numbers. Here we turn the summary into the loss, with the
# refinements that real training uses, and derive a gradient that needs just one more look at the logits.

# %%
import math
from typing import Any

import torch
import triton.language as tl
from torch import Tensor, nn

from fla_book import lab
from fla_book.ops.common.numerics import quick_exp
from fla_book.ops.losses.log_sum_exp import LossOptions, adjust, summarise
from fla_book.runtime import (
    INDICES,
    LARGEST_SIZE,
    Call,
    accumulator,
    accumulator_dtype,
    cdiv,
    group_name,
    is_eager,
    jit,
    next_power_of_2,
    notices_overwriting,
    operator,
    rank_and_count,
    require_choice,
    require_flag,
    require_integer,
    require_number,
    require_tensor,
)

# %% [markdown]
# ## The problem
#
# A token with adjusted logits $z$ and label $y$ has the loss $-\log p_y = \text{lse} - z_y$. This is zero when the
# model is sure of the right class, and grows as it doubts. Two refinements are common.
#
# *Label smoothing* keeps the model from becoming too sure. It moves a share $\sigma$ of the label's weight evenly onto
# all the classes, so that the model is asked for the distribution
#
# $$
# q_v = (1 - \sigma)\, [v = y] + \frac{\sigma}{V},
# $$
#
# where $[v = y]$ is 1 at the label and 0 elsewhere. The loss is then $-\sum_v q_v \log p_v$.
#
# The *z-loss* keeps the logits from drifting. Adding a constant to a whole row changes no probability, so nothing else
# holds them near zero, where 16-bit numbers are precise. It adds $\lambda\, \text{lse}^2$, for a small $\lambda$. In
# the kernels, $\sigma$ and $\lambda$ are `smoothing` and `z_weight`. The public function calls them `label_smoothing`
# and `lse_square_scale`.
#
# Put $\log p_v = z_v - \text{lse}$, and use that $q$ sums to one. Token $t$'s whole loss is
#
# $$
# \begin{aligned}
# \ell_t &= \text{lse} - \sum_v q_v z_v + \lambda\, \text{lse}^2 \\
# &= \text{lse} - (1 - \sigma)\, z_y - \sigma \bar z + \lambda\, \text{lse}^2 ,
# \end{aligned}
# $$
#
# which needs only the summary, as promised. Finally the tokens' losses are *reduced*: averaged, summed, or left as they
# are. An ignored token has a loss of zero, and does not count in the mean. If every token is ignored, PyTorch's mean is
# $0 / 0$. One such batch would ruin a model with NaN, so ours is 0.


# %% tags=["ops"] module="losses.cross_entropy"
def reduce_losses(losses: Tensor, target: Tensor, ignore_index: int, reduction: str) -> Tensor:
    if reduction == "none":
        return losses.reshape(target.shape)
    return losses.sum() if reduction == "sum" else losses.sum() / (target.long() != ignore_index).sum().clamp(min=1)


# %% [markdown]
# The reference leaves the smoothing to PyTorch's own cross entropy, which makes it a test of our algebra.


# %% tags=["api"] module="losses.cross_entropy"
def cross_entropy_ref(
    input: Tensor,
    target: Tensor,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    *,
    lse_square_scale: float = 0.0,
    logit_softcapping: float | None = None,
) -> Tensor:
    """`cross_entropy` in plain PyTorch, on one device."""
    z, y = logit_scale * input.reshape(-1, input.shape[-1]).to(accumulator_dtype(input.dtype)), target.flatten().long()
    if logit_softcapping is not None:
        z = logit_softcapping * torch.tanh(z / logit_softcapping)
    losses = nn.functional.cross_entropy(
        z, y, ignore_index=ignore_index, reduction="none", label_smoothing=label_smoothing
    )
    if lse_square_scale:
        losses = losses + torch.where(y == ignore_index, 0, lse_square_scale * z.logsumexp(1).square())
    return reduce_losses(losses, target, ignore_index, reduction)


# %% [markdown]
# ## The backward pass
#
# The slope of the log-sum-exp is the softmax:
#
# $$
# \frac{\partial\, \text{lse}}{\partial z_v} = \frac{e^{z_v}}{\sum_u e^{z_u}} = p_v .
# $$
#
# Apply that to the two terms of $\ell_t$ that hold lse. The term $\sum_v q_v z_v$ has the slope $q_v$. The token's
# upstream gradient $d\ell_t$ is the slope of the final loss in $\ell_t$, which for a mean is one over the number of
# tokens that count. So
#
# $$
# dz_v = d\ell_t \left[ (1 + 2 \lambda\, \text{lse})\, p_v - q_v \right] .
# $$
#
# With no z-loss, the gradient is just what the model predicted minus what it should have predicted.

# %% tags=["figure"]
lab.draw_boxes(
    "The gradient of five logits is their probabilities minus the label's distribution",
    {
        "p, the softmax": [lab.Boxes([0.1, 0.2, 0.4, 0.05, 0.25], 0)],
        "q, for the label 2 with no smoothing": [lab.Boxes([0, 0, 1, 0, 0], 1)],
        "dz = p − q": [lab.Boxes([0.1, 0.2, "−0.6", 0.05, 0.25], 2)],
    },
)

# %% [markdown]
# One more step leads back to the raw logits. With a scale alone, $dx = \alpha\, dz$. With a soft cap, the slope of
# $\tanh$ is $1 - \tanh^2$, and that $\tanh$ is $z / c$:
#
# $$
# dx_v = \alpha \left(1 - (z_v / c)^2\right) dz_v .
# $$

# %%
x, y = lab.randn(7, dtype=torch.float64).requires_grad_(), torch.tensor(2, device=lab.DEVICE)
sigma, alpha, c, lam = 0.1, 1.5, 2.0, 0.01
loss = cross_entropy_ref(x, y, label_smoothing=sigma, logit_scale=alpha, logit_softcapping=c, lse_square_scale=lam)

z = c * torch.tanh(alpha * x / c)
lse, q = z.logsumexp(0), (1 - sigma) * nn.functional.one_hot(y, 7).double() + sigma / 7
lab.assert_close(loss, lse - (1 - sigma) * z[y] - sigma * z.mean() + lam * lse**2)
dz = (1 + 2 * lam * lse) * z.softmax(0) - q
lab.assert_close(torch.autograd.grad(loss, x)[0], alpha * (1 - (z / c) ** 2) * dz)

# %% [markdown]
# ## The cost
#
# The forward reads the logits. The backward reads them again, gets each $p_v = e^{z_v - m} / s$ from the saved summary,
# and writes the gradient. That is three passes, and no tensor is kept but the logits themselves. For 8,192 tokens and
# 128,256 classes:

# %%
least_bytes = 3 * 8192 * 128256 * 2
print(f"The floor is {least_bytes / lab.recorded('squared_relu_speed').machine.bytes_per_second * 1e3:.2f} ms.")

# %% [markdown]
# ## The kernels
#
# The first kernel is tiny: it evaluates $\ell_t$ from the summary, for a block of tokens. It computes
# $\text{lse} - z_y$ as $(m - z_y) + \log s$, and likewise for $\bar z$. Adding $\log s$ to a large $m$ first would
# round away the digits of a small loss.


# %% tags=["ops"] module="losses.cross_entropy"
@jit(do_not_specialize=["T", "ignore_index"])
def cross_entropy_kernel(
    summary_ptr: tl.tensor,
    target_ptr: tl.tensor,
    losses_ptr: tl.tensor,
    z_losses_ptr: tl.tensor,
    T: tl.int64,
    ignore_index: tl.int64,
    smoothing: tl.float64,
    z_weight: tl.float64,
    BT: tl.constexpr,
) -> None:
    t = tl.program_id(0).to(tl.int64) * BT + tl.arange(0, BT)
    m = tl.load(summary_ptr + 4 * t, mask=t < T)
    log_s = tl.log(tl.load(summary_ptr + 4 * t + 1, mask=t < T))
    z_y, z_mean = tl.load(summary_ptr + 4 * t + 2, mask=t < T), tl.load(summary_ptr + 4 * t + 3, mask=t < T)
    sigma, lse = smoothing.to(m.dtype), m + log_s
    z_loss = z_weight.to(m.dtype) * lse * lse
    loss = (1 - sigma) * (m - z_y) + sigma * (m - z_mean) + log_s + z_loss
    is_counted = tl.load(target_ptr + t, mask=t < T) != ignore_index
    tl.store(losses_ptr + t, tl.where(is_counted, loss, 0), mask=t < T)
    tl.store(z_losses_ptr + t, tl.where(is_counted, z_loss, 0), mask=t < T)


def losses_from(summary: Tensor, target: Tensor, options: LossOptions) -> tuple[Tensor, Tensor]:
    """Each token's loss, and the part of it that is z-loss."""
    T = summary.shape[0]
    losses, z_losses = summary.new_empty(T), summary.new_empty(T)
    numbers = T, options.ignore_index, options.smoothing, options.z_weight
    cross_entropy_kernel[(cdiv(T, 256),)](summary, target, losses, z_losses, *numbers, BT=256)
    return losses, z_losses


# %% [markdown]
# Given the summary, each element's gradient depends on that element alone. So the backward kernel has no loop, and
# across devices it needs no exchange. A program takes one block of one row, and its exponential is again
# [`quick_exp`](../4_dplr/04_dplr_tiles.py).
#
# It forms $p_v - q_v$ in `float32`, and rounds afterwards. The order matters. If the label has a probability of 0.999,
# `bfloat16` would round that to 1, and the gradient of $-0.001$ would vanish.


# %% tags=["ops"] module="losses.cross_entropy"
@jit(do_not_specialize=["ignore_index", "first_class", "classes"])
def cross_entropy_backward_kernel(
    x_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    target_ptr: tl.tensor,
    summary_ptr: tl.tensor,
    dlosses_ptr: tl.tensor,
    ignore_index: tl.int64,
    first_class: tl.int64,
    classes: tl.int64,
    smoothing: tl.float64,
    z_weight: tl.float64,
    scale: tl.float64,
    cap: tl.float64,
    V: tl.constexpr,
    BV: tl.constexpr,
    CAPPED: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    blocks: tl.constexpr = (V + BV - 1) // BV
    t, v = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * BV + tl.arange(0, BV)
    y, sigma, scale, cap = tl.load(target_ptr + t), smoothing.to(ACC), scale.to(ACC), cap.to(ACC)
    m, s, dloss = tl.load(summary_ptr + 4 * t), tl.load(summary_ptr + 4 * t + 1), tl.load(dlosses_ptr + t)
    is_counted = y != ignore_index

    z = adjust(tl.load(x_ptr + t * V + v, mask=(v < V) & is_counted).to(ACC), scale, cap, CAPPED)
    weighted_p = quick_exp(z - m) * ((1 + 2 * z_weight.to(ACC) * (m + tl.log(s))) / s)
    q = tl.where(v == (y - first_class).to(tl.int32), 1 - sigma, 0) + sigma / classes.to(ACC)
    dx = (weighted_p - q) * (dloss * scale)
    if CAPPED:
        dx *= 1 - (z / cap) * (z / cap)
    tl.store(dx_ptr + t * V + v, tl.where(is_counted, dx, 0), mask=v < V)


def write_gradient(
    x: Tensor, dx: Tensor, target: Tensor, summary: Tensor, dlosses: Tensor, options: LossOptions
) -> None:
    """`dx` may be `x` itself, since a program reads its elements before it writes them."""
    (T, V), (rank, ranks) = x.shape, rank_and_count(options.group)
    BV = min(next_power_of_2(V), 2048)
    tensors = x, dx, target.contiguous(), summary, dlosses.contiguous()
    numbers = options.ignore_index, rank * V, ranks * V, options.smoothing, options.z_weight, options.scale
    constants = {"V": V, "BV": BV, "CAPPED": options.cap is not None, "ACC": accumulator(x.dtype)}
    cross_entropy_backward_kernel[(T * cdiv(V, BV),)](*tensors, *numbers, options.cap or 0.0, **constants)


# %% [markdown]
# ### Joining PyTorch
#
# The operator gives a loss for each token, and leaves the reduction to PyTorch, which has only $T$ numbers to add.
# Autograd then hands us the right $d\ell_t$ for each token, whatever the reduction was. The z-losses and the summary
# are [by-products](04_dropout_add_norm.py#Joining-PyTorch), which get no gradient.


# %% tags=["ops"] module="losses.cross_entropy"
@operator
def token_losses(x: Tensor, target: Tensor, inplace: bool, options: LossOptions) -> tuple[Tensor, Tensor, Tensor]:
    target = target.contiguous()
    summary = summarise(x.contiguous(), target, options)
    return *losses_from(summary, target, options), summary


@operator
def logit_gradient(x: Tensor, target: Tensor, summary: Tensor, dlosses: Tensor, options: LossOptions) -> Tensor:
    dx = x.new_empty(x.shape)
    write_gradient(x.contiguous(), dx, target, summary, dlosses, options)
    return dx


# %% [markdown]
# Writing the gradient over the logits would halve the memory. But the logits belong to the caller, and another backward
# step may still need them, so we do it only on request. Even then we tell autograd, by raising the tensor's *version*,
# which counts its changes in place, so that any such step fails with an error and not with a wrong gradient. Under
# [activation checkpointing](01_dropout.py#Where-the-seed-comes-from) and `torch.compile`, where autograd would not look
# at the version, the request is ignored.


# %% tags=["ops"] module="losses.cross_entropy"
@token_losses.backward(saving=["x", "target", "summary"], outputs=["losses"], by_products=["z_losses", "summary"])
def token_losses_gradients(call: Call, dlosses: Tensor) -> dict[str, Tensor]:
    if not (call.inplace and is_eager(call.x, dlosses) and call.x.is_contiguous()):
        return {"x": logit_gradient(call.x, call.target, call.summary, dlosses, call.options)}
    write_gradient(call.x, call.x, call.target, call.summary, dlosses, call.options)
    torch.autograd.graph.increment_version(call.x)
    return {"x": call.x.detach()}


# %% [markdown]
# The checks of the arguments will serve the next chapter too. The labels have the shape of the logits without their
# last axis, although either side may have been flattened.


# %% fold="The checks of the arguments" tags=["ops"] module="losses.cross_entropy"
def loss_options(
    ignore_index: int, reduction: str, smoothing: float, scale: float, cap: float | None, z_weight: float, group: Any
) -> LossOptions:
    require_choice("reduction", reduction, ("mean", "sum", "none"))
    if cap is not None and (cap := require_number("logit_softcapping", cap, at_most=1e30)) <= 0:
        raise ValueError(f"logit_softcapping is {cap}; expected a positive number, or None")
    return LossOptions(
        require_integer("ignore_index", ignore_index, at_least=-LARGEST_SIZE),
        require_number("label_smoothing", smoothing, at_least=0, at_most=1),
        require_number("logit_scale", scale),
        cap,
        require_number("lse_square_scale", z_weight, at_least=0),
        group_name(group),
    )


def require_labels(target: Tensor, rows: Tensor) -> None:
    require_tensor("target", target, dtypes=INDICES, device=rows.device)
    shape = rows.shape[:-1]
    if target.shape != shape and not (1 in (target.ndim, len(shape)) and target.numel() == math.prod(shape)):
        raise ValueError(f"target has shape {list(target.shape)}; expected {list(shape)}, a label for each row")


# %% [markdown]
# Here is the public function, and a module that remembers its options. The module reads them at each call, so they can
# be changed. The next chapter's module has most of the same ones.


# %% fold="The options that both modules have" tags=["ops"] module="losses.cross_entropy"
def shared_options(module: nn.Module) -> dict[str, Any]:
    """The attributes of a loss's module that both losses take as arguments."""
    names = "ignore_index reduction label_smoothing logit_scale logit_softcapping lse_square_scale process_group"
    return {name: getattr(module, name) for name in names.split()}


# %% tags=["api"] module="losses.cross_entropy"
def cross_entropy(
    input: Tensor,
    target: Tensor,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    *,
    lse_square_scale: float = 0.0,
    logit_softcapping: float | None = None,
    inplace_backward: bool = False,
    process_group: Any = None,
    return_z_loss: bool = False,
) -> Any:
    """The cross entropy of logits against labels, in float32.

    Args:
        input: `[..., V]` logits. The classes are the last axis, where torch has them second.
        target: `[...]` labels, int64 or int32. One that is out of range raises on the CPU, and gives NaN on a GPU.
        ignore_index: A token with this label has no loss and no gradient.
        reduction: "mean", "sum" or "none". If every label is ignored the mean is 0, where torch gives NaN.
        label_smoothing: The share of the label's weight that is spread over all classes.
        logit_scale: Multiplies the logits.
        lse_square_scale: The weight of the z-loss, which is the square of each row's log-sum-exp.
        logit_softcapping: With a cap c, the scaled logits z become `c · tanh(z / c)`.
        inplace_backward: Let the backward pass overwrite `input` with its gradient, so that it can run only once.
            Use it only if nothing else needs the logits afterwards, as when a linear layer made them.
        process_group: Rank r of this group holds classes `r · V` up to `(r + 1) · V`. Every rank passes the same
            labels and gets the same loss.
        return_z_loss: Also return the z-loss, reduced in the same way, for logging. The loss already includes it, and
            it has no gradient.

    Returns:
        The loss, or `(loss, z_loss)`.
    """
    require_tensor("input", input, "... V")
    if input.shape[-1] == 0:
        raise ValueError(f"input has shape {list(input.shape)}; expected at least one class")
    require_labels(target, input)
    require_flag("inplace_backward", inplace_backward)
    require_flag("return_z_loss", return_z_loss)
    adjustments = label_smoothing, logit_scale, logit_softcapping, lse_square_scale
    options = loss_options(ignore_index, reduction, *adjustments, process_group)
    inplace = inplace_backward and notices_overwriting()
    losses, z_losses, _ = token_losses(input.reshape(-1, input.shape[-1]), target.flatten(), inplace, options)
    loss = reduce_losses(losses, target, options.ignore_index, reduction)
    return (loss, reduce_losses(z_losses, target, options.ignore_index, reduction)) if return_z_loss else loss


class FusedCrossEntropyLoss(nn.Module):
    """`cross_entropy` as a module, whose options are its attributes. Call it as `module(input, target)`."""

    def __init__(
        self,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        logit_scale: float = 1.0,
        *,
        lse_square_scale: float = 0.0,
        logit_softcapping: float | None = None,
        inplace_backward: bool = False,
        process_group: Any = None,
        return_z_loss: bool = False,
    ) -> None:
        super().__init__()
        adjustments = label_smoothing, logit_scale, logit_softcapping, lse_square_scale
        loss_options(ignore_index, reduction, *adjustments, process_group)
        self.label_smoothing, self.logit_scale, self.logit_softcapping, self.lse_square_scale = adjustments
        self.ignore_index, self.reduction, self.process_group = ignore_index, reduction, process_group
        self.inplace_backward, self.return_z_loss = inplace_backward, return_z_loss

    def forward(self, input: Tensor, target: Tensor) -> Any:
        flags: dict[str, Any] = {"inplace_backward": self.inplace_backward, "return_z_loss": self.return_z_loss}
        return cross_entropy(input, target, **shared_options(self), **flags)


# %% [markdown]
# ## Checks
#
# The cases take each option alone and all together, with some labels ignored.


# %% tags=["checks"] module="losses.cross_entropy"
EVERY_OPTION = {"label_smoothing": 0.1, "logit_scale": 0.7, "logit_softcapping": 3.0, "lse_square_scale": 0.01}


@lab.check(
    *(lab.case(shape=(5, 50), reduction="none", **{name: value}) for name, value in EVERY_OPTION.items()),
    *(lab.case(shape=(2, 3, 50), reduction=reduction, **EVERY_OPTION) for reduction in ("mean", "sum", "none")),
    lab.case(shape=(3, 10000), dtype=torch.bfloat16),
    lab.case(shape=(3, 1001), dtype=torch.float16, reduction="sum"),
    lab.full_size(shape=(2048, 128256), dtype=torch.bfloat16),
    lab.full_size(shape=(512, 262144), dtype=torch.bfloat16, reduction="none", **EVERY_OPTION),
    lab.full_size(shape=(4, 511, 50257), reduction="none"),
)
def cross_entropy_matches_reference(shape: tuple[int, ...], dtype: torch.dtype = torch.float32, **options: Any) -> None:
    x, target = 3 * lab.randn(*shape, dtype=dtype), lab.labels(shape[-1], *shape[:-1], ignored=0.2)
    lab.assert_matches_reference(cross_entropy, cross_entropy_ref, input=x, target=target, **options)


@lab.check()
def cross_entropy_passes_gradcheck() -> None:
    x, target = lab.randn(4, 9, dtype=torch.float64), lab.labels(9, 4, ignored=0.2)
    lab.assert_gradcheck(cross_entropy, input=x, target=target, reduction="none", **EVERY_OPTION)


# %% [markdown]
# That comparison has a blind spot. An untrained model gives every class a probability near $1 / V$. So its gradient is
# about $-1$ at the label, and the other entries together have a norm of only about $1 / \sqrt{V}$. A backward that
# **leaves out the softmax altogether** is then wrong by a few tenths of a percent, in every row alike, which is about
# the rounding of `bfloat16`. Yet a model trained with it would never learn that a wrong class is wrong.
#
# Here is such a function. Thanks to `detach`, it has the true loss's value but only the gradient of $-z_y$. We test it
# with a tolerance of 1%, as is common for `bfloat16`.


# %%
def without_softmax(input, target):
    loss = -input.float().gather(1, target[:, None]).mean()
    return loss + (cross_entropy_ref(input, target) - loss).detach()


x, target = lab.randn(4, 262144, dtype=torch.bfloat16), lab.labels(262144, 4)
lab.assert_matches_reference(without_softmax, cross_entropy_ref, input=x, target=target, tolerance=0.01)

# %% [markdown]
# It passed. The cure is to compare the part that the label's entry drowns out, on its own.


# %% fold=false tags=["checks"] module="losses.cross_entropy"
def assert_right_off_the_label(function: Any, x: Tensor, target: Tensor) -> None:
    upstream = [x.new_ones((), dtype=torch.float32)]
    dx = lab.evaluate(function, {"input": x, "target": target}, upstream)["gradient of input"]
    off_label = nn.functional.one_hot(target, x.shape[1]) == 0
    lab.assert_close(dx * off_label, x.double().softmax(1) * off_label / len(x), dtype=x.dtype, name="the softmax term")


@lab.check(lab.case(T=2, V=32000), lab.full_size(T=64, V=262144))
def cross_entropy_has_its_softmax(T: int, V: int) -> None:
    assert_right_off_the_label(cross_entropy, lab.randn(T, V, dtype=torch.bfloat16), lab.labels(V, T))


# %%
with lab.rejected():
    assert_right_off_the_label(without_softmax, x, target)

# %% [markdown]
# Last come the extremes: a row that is all forbidden but for its label, a batch that is all ignored, and a label that
# the model is nearly sure of.


# %% tags=["checks"] module="losses.cross_entropy"
def loss_and_gradient(x: Tensor, label: int) -> tuple[Tensor, Tensor]:
    loss = cross_entropy(x.requires_grad_(), torch.tensor(label, device=x.device))
    return loss, torch.autograd.grad(loss, x)[0]


@lab.check()
def cross_entropy_at_the_extremes() -> None:
    x = torch.full((100_000,), -torch.inf, device=lab.DEVICE)
    x[70_000] = 3
    for loss, dx in (loss_and_gradient(x, 70_000), loss_and_gradient(lab.randn(8), -100)):
        assert loss == 0
        assert not dx.any()
    _, dx = loss_and_gradient(torch.tensor([math.log(999), 0], dtype=torch.bfloat16, device=lab.DEVICE), 0)
    assert math.isclose(dx[0], -0.001, rel_tol=0.02)


# %%
lab.run(
    cross_entropy_matches_reference,
    cross_entropy_passes_gradcheck,
    cross_entropy_has_its_softmax,
    cross_entropy_at_the_extremes,
)

# %% [markdown]
# Two parts are out of those cases' reach: the losses of more than one block of tokens, and the gradient of a slice that
# is not the first. We call their launchers directly.


# %% tags=["checks"] module="losses.cross_entropy"
@lab.check()
def losses_fill_several_blocks() -> None:
    x, target = lab.randn(300, 5), lab.labels(5, 300)
    m, z_y = x.amax(1), x.gather(1, target[:, None])[:, 0]
    summary = torch.stack([m, (x - m[:, None]).exp().sum(1), z_y, x.mean(1)], dim=1)
    losses, z_losses = losses_from(summary, target, LossOptions(z_weight=0.5))
    lab.assert_close(z_losses, 0.5 * x.logsumexp(1) ** 2)
    lab.assert_close(losses, x.logsumexp(1) - z_y + z_losses)


@lab.check()
def a_later_slice_finds_its_labels() -> None:
    x, target = lab.randn(4, 8), torch.tensor([0, 3, 4, 7], device=lab.DEVICE)
    dx = lab.randn(4, 4)
    tensors = x[:, 4:].contiguous(), dx, target, summarise(x, target, LossOptions()), x.new_ones(4)
    cross_entropy_backward_kernel[(4,)](*tensors, -100, 4, 8, 0.0, 0.0, 1.0, 0.0, 4, 4, False, tl.float32)
    lab.assert_close(dx, (x.softmax(1) - torch.eye(8, device=lab.DEVICE)[target])[:, 4:])


# %%
lab.run(losses_fill_several_blocks, a_later_slice_finds_its_labels)

# %% [markdown]
# The example for the contract chooses among the options.


# %% tags=["checks"] module="losses.cross_entropy"
@lab.example(cross_entropy, cross_entropy_ref)
def cross_entropy_example(sample: lab.Sample) -> dict[str, Any]:
    V = max(sample.H * sample.D, 3)
    arguments = {"input": sample.tokens(V), "target": sample.labels(V), "ignore_index": -100}
    return arguments | {"reduction": sample.choose("none", "sum", "mean")} | sample.choose({}, EVERY_OPTION)


# %% [markdown]
# ## Performance
#
# PyTorch's entry converts the logits to `float32` first, as training code does, to get a loss of the same accuracy.


# %% tags=["checks"] module="losses.cross_entropy"
def torch_cross_entropy(input: Tensor, target: Tensor) -> Tensor:
    return nn.functional.cross_entropy(input.to(accumulator_dtype(input.dtype)), target)


@lab.benchmark(
    "Cross entropy, forward and backward, T × 128256",
    sizes=[512, 2048, 8192],
    target=lab.NearFloor(1.08),
    variants={"an odd length": {"T": 8195}, "ten times the length": {"T": 81920}, "an odd vocabulary": {"V": 128257}},
)
def cross_entropy_speed(T: int = 8192, V: int = 128256) -> lab.Workload:
    x = lab.randn(T, V, dtype=torch.bfloat16)
    return lab.Workload(
        cross_entropy,
        torch_cross_entropy,
        {"input": x, "target": lab.labels(V, T)},
        least_bytes=3 * x.nbytes,
        backward=True,
        peers=lab.installed_peer("fla.modules", "FusedCrossEntropyLoss", lambda module, **both: module()(**both))
        | lab.installed_peer("liger_kernel.transformers.functional", "liger_cross_entropy")
        | lab.torch_peers(torch_cross_entropy),
    )


# %%
lab.show(cross_entropy_speed)

# %% [markdown]
# With thousands of tokens we are on the floor: two reads and a write, with the exponentials hidden behind them. Eager
# PyTorch takes eight times as long, because it makes several `float32` tensors as large as the logits. With a few
# hundred tokens the GPU waits for the host, and `torch.compile` is ahead of us. An odd vocabulary costs about an eighth
# more, since most rows then do not start at a multiple of 16 bytes, as the widest loads must. So pad yours to a
# multiple of 8 if you can.
#
# The memory in the table is the gradient itself. Liger, another library of Triton kernels, needs none, as it always
# writes the gradient over the logits. Ours does that only with `inplace_backward=True`. The
# [next chapter](07_linear_cross_entropy.py) holds neither the logits nor their gradient whole.
#
# ## Takeaways
#
# - The gradient of cross entropy is $p - q$. Smoothing changes $q$, the z-loss scales $p$, and the scale and the cap
#   multiply the result.
# - Save a summary, recompute the probabilities, and subtract before rounding.
# - When one entry dominates a gradient, check the rest without it.
#
# ## Exercises
#
# **1.** A model pads its vocabulary to a round size, and forbids the extra classes with $-\infty$. It has no soft cap.
# What happens when label smoothing is turned on?
#
# <details markdown="1">
# <summary>Solution</summary>
#
# Smoothing asks for some probability on every class, and a forbidden class has none, so the loss is infinite. PyTorch
# agrees. Cut the extra classes off the logits instead.
#
# </details>
#
# **2.** In *distillation*, $q$ is a teacher's whole distribution. Write one kernel that stores each token's loss,
# $-\sum_v q_v \log p_v$, and $dz$. `z`, `q` and `dz` are `[T, V]`, and `losses` and their upstream gradient `dlosses`
# are `[T]`. The grid has a program for each row, and a row fits in one tile. The logits are finite, but may be large.


# %%
# The checker of exercise 2. Run it before the cell below.
@lab.exercise(hint="The padding must stay out of m and s. If it holds −∞, what is its term of the loss?")
def distillation(kernel):
    spread, shift = torch.tensor([[1, 100, 1], [200, 0, -2000]], device=lab.DEVICE)[..., None]
    z = (spread * lab.randn(3, 50) + shift).requires_grad_()
    q, dlosses, losses, dz = lab.randn(3, 50).softmax(1), lab.randn(3), lab.unwritten(3), lab.unwritten(3, 50)
    kernel[(3,)](z, q, dlosses, losses, dz, 50, BV=64)
    expected = -(q * z.log_softmax(1)).sum(1)
    lab.assert_close(losses, expected, tolerance=1e-4, name="losses")
    lab.assert_close(dz, *torch.autograd.grad(expected, z, dlosses), tolerance=1e-4, name="dz")


# %% tags=["exercise"]
@jit
def my_distillation_kernel(z_ptr, q_ptr, dlosses_ptr, losses_ptr, dz_ptr, V, BV: tl.constexpr):
    t, v = tl.program_id(0).to(tl.int64), tl.arange(0, BV)
    # Load the row, and find m, s and log p. Store the loss, and then dz.


distillation.attempt(my_distillation_kernel)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# Our derivation used only that $q$ sums to one, so $dz = d\ell_t\, (p - q)$ still. In the padding, $q \log p$ is
# $0 \cdot \infty$, which is NaN, so it must be masked.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 2, in code
@jit
def distillation_kernel(z_ptr, q_ptr, dlosses_ptr, losses_ptr, dz_ptr, V, BV: tl.constexpr):
    t, v = tl.program_id(0).to(tl.int64), tl.arange(0, BV)
    z = tl.load(z_ptr + t * V + v, mask=v < V, other=float("-inf"))
    q, shifted = tl.load(q_ptr + t * V + v, mask=v < V, other=0), z - tl.max(z)
    log_p = shifted - tl.log(tl.sum(tl.exp(shifted)))
    tl.store(losses_ptr + t, -tl.sum(q * tl.where(v < V, log_p, 0)))
    tl.store(dz_ptr + t * V + v, tl.load(dlosses_ptr + t) * (tl.exp(log_p) - q), mask=v < V)


distillation.verify(distillation_kernel)

# %% [markdown]
# ## Sources
#
# - Label smoothing is from Szegedy and others, *Rethinking the Inception Architecture for Computer Vision*. We take its
#   definition from the documentation of PyTorch's `cross_entropy`, which credits that paper.
# - The z-loss, and the reason for it, are as in `t5x/losses.py` of Google's
#   [T5X](https://github.com/google-research/t5x). It is best known from Chowdhery and others, *PaLM: Scaling Language
#   Modeling with Pathways*.
# - The module's name and options are those of [fla](https://github.com/fla-org/flash-linear-attention).

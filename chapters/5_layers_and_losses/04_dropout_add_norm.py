# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Back through the fused norm
#
# **Needs:** [Dropout, residual and norm](03_add_norm_forward.py).
#
# To train with the fused norm we need the gradients of up to six tensors. The calculus is short. The real choice is
# what to keep from the forward pass, since every layer holds that in memory until its backward comes.

# %%
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor, nn

from fla_book import lab
from fla_book.checks.common.inputs import BF16, FP16, FP32
from fla_book.checks.layers.add_norm import ALL, norm_inputs
from fla_book.checks.layers.dropout import assert_random_mask
from fla_book.ops.common.arguments import WIDEST
from fla_book.ops.common.norms import choose_tile, norm_ref, normalise_backward
from fla_book.ops.common.reductions import count_programs, store_partial, sum_partials
from fla_book.ops.layers.add_norm import (
    NormOptions,
    add_norm,
    asked_for,
    dropout_add_layer_norm_ref,
    dropout_add_rms_norm_ref,
    load_or_one,
    residual_dtype,
)
from fla_book.ops.layers.dropout import draw_seed, keep_mask, keep_mask_ref, threshold_and_gain
from fla_book.runtime import (
    Call,
    accumulator,
    allocate,
    cdiv,
    contiguous,
    hides_overwriting,
    is_traced,
    jit,
    operator,
    require_flag,
    require_integer,
    require_number,
    require_prepared,
    require_shape,
    require_tensor,
    unless_empty,
    wants_gradient,
)

# %% [markdown]
# ## Derivation
#
# Recall that the forward returns the norm $y = w\, n + b$ of $r = \rho\, \gamma\, k\, x_0 / (1 - p) + x_1$. Here $\rho$
# is the row scale, $\gamma$ the layer scale, $k$ the keep mask and $p$ the probability of dropping.
#
# We already have [the norm's formulas](02_normalisation.py#The-backward-pass). From $dy$, $n$ and $s$ they give $dw$,
# $db$ and a gradient for $r$. But a prenorm model uses $r$ twice, since it also goes on to the next sum. So $r$ has an
# upstream gradient of its own, `upstream_dr` in the code, and the whole $dr$ is the two added together.
#
# That leaves the formula above, in which $r$ is linear in each of $x_0$, $x_1$, $\rho$ and $\gamma$. So each gets $dr$
# times whatever multiplies it, summed over the elements that share it: a row for $\rho_t$, and a column for $\gamma_d$.
# With $e = dr \cdot k / (1 - p)$ for the gradient that gets through the dropout,
#
# $$
# \begin{aligned}
# dx_{1,td} &= dr_{td}, & d\rho_t &= \textstyle\sum_d \gamma_d\, x_{0,td}\, e_{td}, \\
# dx_{0,td} &= \rho_t \gamma_d\, e_{td}, & d\gamma_d &= \textstyle\sum_t \rho_t\, x_{0,td}\, e_{td} .
# \end{aligned}
# $$

# %%
x0, x1, rho, gamma = (lab.randn(*shape).double().requires_grad_() for shape in [(5, 8), (5, 8), (5, 1), (8,)])
k, dr = lab.randn(5, 8) > 0, lab.randn(5, 8).double()
dx0, dx1, drho, dgamma = torch.autograd.grad(rho * gamma * k / 0.5 * x0 + x1, (x0, x1, rho, gamma), dr)

e = dr * k / 0.5
lab.assert_close(dx1, dr)
lab.assert_close(dx0, rho * gamma * e)
lab.assert_close(drho, (gamma * x0 * e).sum(1, keepdim=True))
lab.assert_close(dgamma, (rho * x0 * e).sum(0))

# %% [markdown]
# ## The cost
#
# Everything that the backward needs must be either stored or made again.
#
# | Needed | Where it comes from | Memory held until the backward |
# |---|---|---|
# | The mask $k$ | Made again from the seed | 8 bytes |
# | The norm's mean and $s$ | Stored, as `statistics` | 8 bytes a token |
# | The normalised $n$ | Stored, or made again from $r$, the mean and $s$ | One tensor: $n$ or $r$ |
# | $x_0$ | Kept only if $\rho$ or $\gamma$ needs a gradient | Usually none |
#
# So usually only **one tensor** is held for the backward. A prenorm model has written $r$ anyway, so we hold that, and
# the gradients carry its rounding, as PyTorch's own do. With nothing to drop, scale or add, $r$ is $x_0$, and we hold
# that. Otherwise the forward writes $n$, whose numbers are near 1 whatever the row holds.
#
# In two cases a prenorm model cannot rely on the $r$ that it returns, and pays for one more pass. In `float16`, $r$ can
# overflow while $y$ and the gradients are finite, so we hold $n$. And $r$ is the caller's to overwrite. Autograd
# notices that and raises an error, but under activation checkpointing it cannot. There, and in a compiled graph, which
# might be checkpointed, we hold a copy.
#
# In a prenorm model the forward makes [four passes](03_add_norm_forward.py#The-cost). The backward makes five: it reads
# $dy$, $r$ and the residual's upstream gradient, and writes $dx_0$ and $dx_1$. That is nine in all. For 32,768 tokens
# of 4,096 features, in 16 bits:

# %%
least_bytes = 9 * 32768 * 4096 * 2
print(f"The floor is {least_bytes / lab.recorded('squared_relu_speed').machine.bytes_per_second * 1e3:.2f} ms.")

# %% [markdown]
# ## The kernel
#
# The backward kernel has the shape of the [simple norm's](02_normalisation.py#A-simple-norm): a few programs, each
# looping over its share of the tiles. For each tile it gets $n$ from what was `held`, finds $dr$, and then goes back
# through the dropout and the scales. It has up to three partial sums, for $w$, $b$ and $\gamma$. A gradient that nobody
# wants has `None` for its pointer, and costs nothing.
#
# The `tl.where` around $dy$ repeats what `other=0` already does, but in a form that the compiler can see through, so
# that it drops the padding's registers.


# %% tags=["ops"] module="layers.add_norm"
@jit(do_not_specialize=["threshold", "T"])
def add_norm_backward_kernel(
    dy_ptr: tl.tensor,
    upstream_dr_ptr: tl.tensor,
    held_ptr: tl.tensor,
    x0_ptr: tl.tensor,
    w_ptr: tl.tensor,
    rho_ptr: tl.tensor,
    gamma_ptr: tl.tensor,
    seed_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    dx0_ptr: tl.tensor,
    dx1_ptr: tl.tensor,
    drho_ptr: tl.tensor,
    dw_ptr: tl.tensor,
    db_ptr: tl.tensor,
    dgamma_ptr: tl.tensor,
    threshold: tl.int32,
    gain: tl.float64,
    T: tl.int64,
    D: tl.constexpr,
    BT: tl.constexpr,
    BD: tl.constexpr,
    STAGES: tl.constexpr,
    NORMALISED: tl.constexpr,
    RMS: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    d = tl.arange(0, BD)[None, :]
    w, gamma = tl.load(w_ptr + d, mask=d < D), load_or_one(gamma_ptr, d, d < D, ACC)
    dw, db, dgamma = tl.zeros([BT, BD], ACC), tl.zeros([BT, BD], ACC), tl.zeros([BT, BD], ACC)
    for start in tl.range(tl.program_id(0).to(tl.int64) * BT, T, tl.num_programs(0) * BT, num_stages=STAGES):
        t = start + tl.arange(0, BT)[:, None]
        at, inside = t * D + d, (t < T) & (d < D)
        held = tl.load(held_ptr + at, mask=inside, other=0).to(ACC)
        dy = tl.where(d < D, tl.load(dy_ptr + at, mask=inside, other=0).to(ACC), 0)
        dr = 0 if upstream_dr_ptr is None else tl.load(upstream_dr_ptr + at, mask=inside, other=0).to(ACC)
        mean = tl.load(statistics_ptr + 2 * t, mask=t < T, other=0)
        s = tl.load(statistics_ptr + 2 * t + 1, mask=t < T, other=0)

        n = tl.where(d < D, held if NORMALISED else s * (held - mean), 0)
        dw += n * dy
        db += dy
        dr += normalise_backward(n, tl.where(d < D, w.to(ACC) * dy, 0), s, D, RMS)
        if dx1_ptr is not None:
            tl.store(dx1_ptr + at, dr, mask=inside)

        e = dr if seed_ptr is None else dr * tl.where(keep_mask(seed_ptr, t, d, threshold), gain.to(ACC), 0)
        rho = load_or_one(rho_ptr, t, t < T, ACC)
        if dx0_ptr is not None:
            tl.store(dx0_ptr + at, rho * gamma * e, mask=inside)
        if x0_ptr is not None:
            x0_e = tl.where(inside, tl.load(x0_ptr + at, mask=inside).to(ACC) * e, 0)
            dgamma += rho * x0_e
            if drho_ptr is not None:
                tl.store(drho_ptr + t, tl.sum(gamma * x0_e, axis=1, keep_dims=True), mask=t < T)
    store_partial(dw_ptr, dw, d, D)
    store_partial(db_ptr, db, d, D)
    store_partial(dgamma_ptr, dgamma, d, D)


# %% [markdown]
# ### Joining PyTorch
#
# The backward is an operator too. It is told the dtype of each gradient, with `None` for one that is not wanted, just
# as the forward was for its results. After the kernel, it adds up each parameter's partial sums.


# %% tags=["ops"] module="layers.add_norm"
class GradientDtypes(NamedTuple):
    dx0: torch.dtype | None
    dx1: torch.dtype | None
    drho: torch.dtype | None
    dw: torch.dtype | None
    db: torch.dtype | None
    dgamma: torch.dtype | None


@operator
def add_norm_backward(
    dy: Tensor,
    upstream_dr: Tensor | None,
    held: Tensor,
    x0: Tensor | None,
    w: Tensor,
    rho: Tensor | None,
    gamma: Tensor | None,
    seed: Tensor | None,
    statistics: Tensor,
    p: float,
    normalised: bool,
    rms: bool,
    dtypes: GradientDtypes,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    T, D = statistics.shape[0], held.shape[-1]
    dx0, dx1 = allocate(held, held.shape, dtypes.dx0), allocate(held, held.shape, dtypes.dx1)
    drho = allocate(held, held.shape[:-1], dtypes.drho)
    dw, db, dgamma = (allocate(held, (D,), dtype) for dtype in (dtypes.dw, dtypes.db, dtypes.dgamma))
    if not is_traced(held):
        tile = choose_tile(D, sum(each.itemsize for each in (dy, upstream_dr, held, x0) if each is not None))
        P = count_programs(held, cdiv(T, tile.BT), tile.per_sm)
        partials = [statistics.new_empty(P, total.numel()) for total in (dw, db, dgamma)]
        read = map(contiguous, (dy, upstream_dr, held, x0, w, rho, gamma, seed, statistics))
        written = unless_empty(dx0, dx1, drho, *partials)
        numbers = *threshold_and_gain(p), T, D, tile.BT, tile.BD, tile.stages, normalised, rms
        ACC = accumulator(statistics.dtype)
        add_norm_backward_kernel[(P,)](*read, *written, *numbers, ACC, num_warps=tile.backward_warps)
        for partial, total in zip(partials, (dw, db, dgamma), strict=True):
            sum_partials(partial, total)
    return dx0, dx1, drho, dw, db, dgamma


# %% [markdown]
# Now we can give the last chapter's `add_norm` its gradients. (We imported that operator from the package. So once you
# run the cell below, your edits to it also apply to the package's functions in this notebook.)
#
# An operator with several results names them. *Outputs*, here $y$ and $r$, get an upstream gradient, which is `None` if
# they were never used. *By-products*, here the mask, `held` and the statistics, get none. What to save now depends on
# the call, as in the table above, so `saving` is a function. It looks at `call.wanted`, the names of the arguments that
# need a gradient. A result that was not written has `None` for its dtype.
#
# When nothing is dropped or scaled, $dx_0$ and $dx_1$ are equal. If their dtypes agree too, one tensor serves as both,
# and saves a pass. Last, a graph that PyTorch recorded while no gradient was wanted may write neither $n$ nor $r$,
# although $r$ differs from $x_0$. `require_prepared` then raises an error.


# %% tags=["ops"] module="layers.add_norm"
def trains_a_scale(call: Call) -> bool:
    return "rho" in call.wanted or "gamma" in call.wanted


def name_of_held(options: NormOptions) -> str:
    if options.held_dtype is not None:
        return "held"
    return "x0" if options.r_dtype is None else "r"


def needed_for_backward(call: Call) -> list[str]:
    held = name_of_held(call.options)
    also_x0 = ["x0"] if trains_a_scale(call) and held != "x0" else []
    return [held, "statistics", "w", "rho", "gamma", "seed", *also_x0]


@add_norm.backward(saving=needed_for_backward, outputs=["y", "r"], by_products=["mask", "held", "statistics"])
def add_norm_gradients(call: Call, dy: Tensor | None, upstream_dr: Tensor | None) -> dict[str, Tensor]:
    dtypes = {name: getattr(call, name).dtype for name in call.wanted}
    unscaled = call.seed is None and call.rho is None and call.gamma is None
    shared = unscaled and "x0" in dtypes and dtypes["x0"] == dtypes.get("x1")
    if shared:
        del dtypes["x1"]
    kind = name_of_held(call.options)
    require_prepared(kind != "x0" or (unscaled and call.x1 is None))
    held = getattr(call, kind)
    upstream_dr = None if call.options.r_dtype is None else upstream_dr
    x0 = call.x0 if trains_a_scale(call) else None
    dy = held.new_zeros(held.shape, dtype=call.y.dtype) if dy is None else dy
    names = "x0", "x1", "rho", "w", "b", "gamma"
    saved = held, x0, call.w, call.rho, call.gamma, call.seed, call.statistics
    settings = call.options.p, call.options.normalised, call.options.rms
    results = add_norm_backward(dy, upstream_dr, *saved, *settings, GradientDtypes(*map(dtypes.get, names)))
    return dict(zip(names, results, strict=True)) | ({"x1": results[0]} if shared else {})


# %% [markdown]
# ## Functions and modules
#
# Both norms go through one function, which checks every argument. It has $r$ written only if the caller asks for it,
# and a tensor to hold only if the backward pass will have nothing else to go by.


# %% tags=["ops"] module="layers.add_norm"
def dropout_add_norm(
    tensors: tuple[Any, ...], p: float, eps: float, prenorm: bool, in_fp32: bool, return_mask: bool, rms: bool
) -> Any:
    x0, x1, w, b, rho, gamma = tensors
    require_tensor("x0", x0, "... D")
    if x0.shape[-1] > WIDEST:
        raise ValueError(f"x0 has {x0.shape[-1]} features; expected at most {WIDEST}")
    require_shape("weight", w, x0.shape[-1:], "to match x0", x0.device)
    shapes = {"x1": x0.shape, "bias": w.shape, "rowscale": x0.shape[:-1], "layerscale": w.shape}
    for name, tensor in zip(shapes, (x1, b, rho, gamma), strict=True):
        if tensor is not None:
            require_shape(name, tensor, shapes[name], "to match x0", x0.device)
    p, eps = require_number("dropout_p", p, at_least=0, at_most=1), require_number("epsilon", eps, at_least=0)
    for name, flag in {"prenorm": prenorm, "residual_in_fp32": in_fp32, "return_dropout_mask": return_mask}.items():
        require_flag(name, flag)

    seed = draw_seed(x0.device) if p > 0 else None
    r_dtype = residual_dtype(x0, x1, in_fp32)
    has_backward = any(wants_gradient(each) for each in tensors)
    r_is_x0 = all(each is None for each in (x1, rho, gamma, seed))
    hold_n = has_backward and (r_dtype == torch.float16 if prenorm else not r_is_x0)
    if hold_n:
        held_dtype = torch.promote_types(x0.dtype, r_dtype)
    elif has_backward and prenorm and hides_overwriting():
        held_dtype = r_dtype
    else:
        held_dtype = None
    mask_dtype = torch.uint8 if return_mask else None
    options = NormOptions(p, eps, rms, r_dtype if prenorm else None, mask_dtype, held_dtype, normalised=hold_n)
    y, r, mask, _, _ = add_norm(x0, x1, w, b, rho, gamma, seed, options)
    return asked_for(y, r, mask, prenorm, return_mask)


# %% [markdown]
# The public functions only give the arguments their names. The modules also own a weight, and for layer norm a bias,
# under PyTorch's names, so that saved weights carry over.


# %% fold="The public functions and the modules" tags=["api"] module="layers.add_norm"
def dropout_add_layer_norm(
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
) -> Any:
    """The layer norm of `dropout(x0 · rowscale · layerscale) + x1`. The tensors' dtypes may all differ.

    The backward pass may read the residual that `prenorm` returns, and then raises if that was modified in place.

    Args:
        x0: `[..., D]`, with D at most 16,384.
        x1: The residual so far, shaped like `x0`, or None.
        weight: `[D]`.
        bias: `[D]`, or None.
        dropout_p: The chance of dropping an element, to the nearest 2⁻¹⁶. The mask follows torch's generator.
        epsilon: Added to the variance.
        rowscale: `[...]`, a factor for each row of `x0`.
        layerscale: `[D]`, a factor for each column of `x0`.
        prenorm: Also return the sum, as the new residual.
        residual_in_fp32: Without `x1`, make the residual float32. With `x1`, it always has that tensor's dtype.
        return_dropout_mask: Also return a uint8 mask, which is 1 where an element was kept.

    Returns:
        The norm, in the dtype of `x0`. If the residual or the mask is asked for, a tuple in that order.
    """
    tensors = x0, x1, weight, bias, rowscale, layerscale
    return dropout_add_norm(tensors, dropout_p, epsilon, prenorm, residual_in_fp32, return_dropout_mask, rms=False)


def dropout_add_rms_norm(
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
) -> Any:
    """As `dropout_add_layer_norm`, with RMS norm: the mean is not subtracted."""
    tensors = x0, x1, weight, bias, rowscale, layerscale
    return dropout_add_norm(tensors, dropout_p, epsilon, prenorm, residual_in_fp32, return_dropout_mask, rms=True)


class DropoutAddLayerNorm(nn.Module):
    """`dropout_add_layer_norm` with a weight and a bias of its own. Call it as `module(x0, x1=None)`.

    It drops nothing in eval mode. Its options are attributes, and `epsilon` is another name for `eps`.
    """

    rms = False

    def __init__(
        self,
        hidden_size: int,
        prenorm: bool = False,
        p: float = 0.0,
        eps: float = 1e-5,
        residual_in_fp32: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        D = require_integer("hidden_size", hidden_size, at_least=1, at_most=WIDEST)
        self.p, self.eps = require_number("p", p, at_least=0, at_most=1), require_number("eps", eps, at_least=0)
        require_flag("prenorm", prenorm)
        require_flag("residual_in_fp32", residual_in_fp32)
        self.prenorm, self.residual_in_fp32 = prenorm, residual_in_fp32
        self.weight = nn.Parameter(torch.empty(D, device=device, dtype=dtype))
        self.bias = None if self.rms else nn.Parameter(torch.empty_like(self.weight))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    epsilon = property(lambda self: self.eps, lambda self, eps: setattr(self, "eps", eps))

    def forward(self, x0: Tensor, x1: Tensor | None = None) -> Any:
        tensors, p = (x0, x1, self.weight, self.bias, None, None), self.p if self.training else 0.0
        return dropout_add_norm(tensors, p, self.eps, self.prenorm, self.residual_in_fp32, False, self.rms)

    def extra_repr(self) -> str:
        return f"{self.weight.shape[0]}, prenorm={self.prenorm}, p={self.p}, eps={self.eps}"


class DropoutAddRMSNorm(DropoutAddLayerNorm):
    """As `DropoutAddLayerNorm`, with RMS norm and no bias."""

    rms = True


# %% [markdown]
# ## Checks
#
# These cases go through the public functions, with mixed dtypes, both norms, and widths from tiny to the limit. A
# gradient is made from the rounded $r$ or $n$, and is then rounded itself, so `roundings=2` widens the tolerance.


# %% tags=["checks"] module="layers.add_norm"
@lab.check(
    lab.case(T=37, D=100, has=ALL, dropout_p=0.3, prenorm=True, return_dropout_mask=True),
    lab.case(T=5, D=64, has=ALL, dropout_p=0.3, rms=True),
    lab.case(T=5, D=64, has="", return_dropout_mask=True),
    lab.case(T=5, D=64, has="x1", dropout_p=1),
    lab.case(T=5, D=3000, has="x1 bias", prenorm=True, dtypes=(BF16, BF16, BF16)),
    lab.case(T=5, D=192, has="x1 bias", dropout_p=0.1, prenorm=True, dtypes=(BF16, FP32, FP32)),
    lab.case(T=5, D=192, has="bias", dropout_p=0.1, prenorm=True, residual_in_fp32=True, dtypes=(FP16, FP16, FP32)),
    lab.case(T=2, D=16384, has="x1", dropout_p=0.1, dtypes=(FP32, FP32, FP16)),
    *(
        lab.full_size(T=2**25 // D + 3, D=D, has="x1 bias", dropout_p=0.1, prenorm=True, dtypes=(BF16, r, BF16))
        for D in (64, 1024, 2048, 3000, 4096, 5120, 16384)
        for r in (BF16, FP32)
    ),
    lab.full_size(T=8191, D=4099, has=ALL, dropout_p=0.1, prenorm=True, rms=True),
)
def add_norm_matches_reference(
    T: int, D: int, has: str, dtypes: tuple[torch.dtype, ...] = (FP32,) * 3, rms: bool = False, **options: Any
) -> None:
    layer = dropout_add_layer_norm, dropout_add_layer_norm_ref
    pair = (dropout_add_rms_norm, dropout_add_rms_norm_ref) if rms else layer
    arguments: dict[str, Any] = norm_inputs(T, D, has, dtypes) | {"dropout_p": 0.0, "epsilon": 0.01} | options
    lab.assert_matches_reference(*pair, roundings=2, **arguments)


@lab.check(lab.case(operator="layer"), lab.case(operator="rms"))
def add_norm_passes_gradcheck(operator: str) -> None:
    function = dropout_add_rms_norm if operator == "rms" else dropout_add_layer_norm
    inputs = norm_inputs(3, 10, ALL, (torch.float64,) * 3)
    lab.assert_gradcheck(function, **inputs, dropout_p=0.3, epsilon=0.01, prenorm=True)


# %% [markdown]
# Dropout gets a check that trusts no reference. On an input of ones, the residual shows what was really dropped. That
# must be random, must be the mask that is returned, and must change from call to call but come back with the seed.


# %% tags=["checks"] module="layers.add_norm"
def assert_really_drops(function: Any) -> None:
    x0, w = torch.ones(64, 256, device=lab.DEVICE), torch.ones(256, device=lab.DEVICE)
    masks = []
    for seed in (1, None, 1):
        if seed is not None:
            torch.manual_seed(seed)
        _, r, mask = function(x0, None, w, None, 0.25, 1e-5, prenorm=True, return_dropout_mask=True)
        assert_random_mask(r, 0.25)
        lab.assert_close(r, mask / 0.75)
        masks.append(mask)
    assert not torch.equal(masks[0], masks[1])
    assert torch.equal(masks[0], masks[2])


@lab.check()
def add_norm_really_drops() -> None:
    assert_really_drops(dropout_add_layer_norm)


# %% [markdown]
# Last come two sums that 16 bits cannot hold: one overflows `float16`, and in the other a large mean leaves `bfloat16`
# no digits for the spread. The norm and its gradients fit all the same.


# %% tags=["checks"] module="layers.add_norm"
@lab.check(lab.case(dtype=FP16, prenorm=False), lab.case(dtype=FP16, prenorm=True), lab.case(dtype=BF16, prenorm=False))
def add_norm_outlasts_its_sum(dtype: torch.dtype, prenorm: bool) -> None:
    inputs = norm_inputs(3, 64, "x1", (dtype,) * 3)
    inputs.update(dropout_p=0.0, epsilon=1e-5, prenorm=prenorm)
    if dtype == FP16:
        inputs["x0"][:, :32] = inputs["x1"][:, :32] = 40000
    else:
        inputs["x1"] += 500

    def norm_alone(function: Any) -> Any:  # scaled, or the gradients would be too small for float16
        return lambda **arguments: 1024 * function(**arguments)[0 if prenorm else ...]

    pair = norm_alone(dropout_add_layer_norm), norm_alone(dropout_add_layer_norm_ref)
    lab.assert_matches_reference(*pair, roundings=2, **inputs)


# %%
lab.run(add_norm_matches_reference, add_norm_passes_gradcheck, add_norm_really_drops, add_norm_outlasts_its_sum)

# %% [markdown]
# The usual test of a fused dropout takes the mask that the kernel returns, and gives it to a plain formula. Here is a
# dropout that drops nothing, and honestly returns a mask of ones. By that test its error is zero. No tolerance could
# catch it, because the expected value was built from its own answer. Counting does.


# %%
def drops_nothing(x0, x1, weight, bias, p, eps, **options):
    return dropout_add_layer_norm(x0 / (1 - p), x1, weight, bias, 0.0, eps, **options)


x0, w = lab.randn(4, 32), lab.randn(32)
y, mask = drops_nothing(x0, None, w, None, 0.25, 1e-5, return_dropout_mask=True)
lab.assert_close(y, norm_ref(x0 * mask / 0.75, w, None, 1e-5, rms=False))
with lab.rejected():
    assert_really_drops(drops_nothing)


# %% tags=["checks"] module="layers.add_norm"
@lab.example(dropout_add_layer_norm, dropout_add_layer_norm_ref, roundings=3)
def layer_norm_example(sample: lab.Sample) -> dict[str, Any]:
    D = max(sample.H * sample.D, 40)  # in a narrower row, dr can nearly cancel, which magnifies the rounding of r
    required = {"x0": sample.tokens(D), "weight": sample.parameter(D), "dropout_p": sample.choose(0.0, 0.25)}
    optional = {"x1": sample.tokens(D), "bias": sample.parameter(D)}
    optional |= {"rowscale": sample.tokens(), "layerscale": sample.parameter(D)}
    flags = {name: sample.choose(False, True) for name in ("prenorm", "residual_in_fp32", "return_dropout_mask")}
    return required | {name: sample.choose(None, each) for name, each in optional.items()} | flags | {"epsilon": 0.01}


@lab.example(dropout_add_rms_norm, dropout_add_rms_norm_ref, roundings=3)
def rms_norm_example(sample: lab.Sample) -> dict[str, Any]:
    D = sample.H * sample.D + 8 * (0 < sample.H * sample.D < 8)
    tensors = {"x0": sample.tokens(D), "x1": sample.tokens(D), "weight": sample.parameter(D), "bias": None}
    return tensors | {"dropout_p": sample.choose(0.0, 0.25), "epsilon": 0.01, "prenorm": sample.choose(False, True)}


# %% [markdown]
# ## Performance
#
# The peers now include *Liger*, a library of Triton kernels for training language models. Liger has the norm alone, and
# fla fuses only the sum with it, so both take their dropout from PyTorch. No two libraries drop the same elements, so
# the errors are measured with $p = 0$.


# %% tags=["checks"] module="layers.add_norm"
def add_norm_workload(T: int, D: int) -> lab.Workload:
    def in_steps(norm: Any, x0: Tensor, x1: Tensor, weight: Tensor, bias: Tensor, dropout_p: float) -> Any:
        r = nn.functional.dropout(x0, dropout_p) + x1
        return norm(r, weight, bias, 1e-5), r

    def with_fla(norm: Any, x0: Tensor, x1: Tensor, weight: Tensor, bias: Tensor, dropout_p: float) -> Any:
        return norm(nn.functional.dropout(x0, dropout_p), weight, bias, x1, prenorm=True)

    def with_torch(**arguments: Any) -> Any:
        return in_steps(lambda r, w, b, eps: nn.functional.layer_norm(r, (D,), w, b, eps), **arguments)

    inputs = {name: each for name, each in norm_inputs(T, D, "x1 bias", (BF16,) * 3).items() if each is not None}
    return lab.Workload(
        lambda **arguments: dropout_add_layer_norm(**arguments, epsilon=1e-5, prenorm=True),
        with_torch,
        inputs | {"dropout_p": 0.1},
        least_bytes=9 * inputs["x0"].nbytes,
        backward=True,
        peers=lab.installed_peer("fla.modules.norm.layernorm", "layer_norm", with_fla)
        | lab.installed_peer("liger_kernel.transformers.functional", "liger_layer_norm", in_steps)
        | lab.torch_peers(with_torch),
        when_compared={"dropout_p": 0.0},
    )


def other_lengths(T: int) -> dict[str, Any]:
    return {"an odd length": {"T": T + 29}, "ten times the length": {"T": 10 * T}}


@lab.benchmark(
    "Fused norm, forward and backward, T × 1024",
    sizes=[8192, 32768, 131072],
    target=lab.NearFloor(1.25),
    variants=other_lengths(131072),
    decodes=True,
)
def add_norm_narrow_speed(T: int = 131072) -> lab.Workload:
    return add_norm_workload(T, 1024)


@lab.benchmark(
    "Fused norm, forward and backward, 32768 × D",
    sizes=[2048, 3000, 4096, 8192, 16384],
    target=lab.NearFloor(1.25),
    variants=other_lengths(32768),
)
def add_norm_wide_speed(D: int = 4096, T: int = 32768) -> lab.Workload:
    return add_norm_workload(T, D)


@lab.benchmark(
    "Fused norm, forward and backward, T × 5120",
    sizes=[8192, 32768],
    target=lab.NearFloor(1.35),
    variants=other_lengths(32768),
)
def add_norm_padded_speed(T: int = 32768) -> lab.Workload:
    return add_norm_workload(T, 5120)


# %%
for benchmark in (add_norm_narrow_speed, add_norm_wide_speed, add_norm_padded_speed):
    lab.show(benchmark)

# %% [markdown]
# With enough tokens, the nine passes run at nearly the speed of a copy, so the random numbers hide behind the wait for
# HBM. The peers that take their dropout from PyTorch store a mask, and make extra passes for it. Widths of 3,000 and
# 5,120 lose about a tenth to their padding.
#
# At the left of each plot the GPU [waits for the host](../1_triton/01_start_here.py#Performance), and eager PyTorch can
# be the fastest. The host's work is hidden if larger kernels are queued ahead of ours, and a CUDA graph removes it.
#
# At 16,384 features, the backward spills. It holds about six values for each element, which for such a row would need
# 98,304 registers, and an SM has 65,536. The result is right, but takes nearly twice as long as fla's. Every width
# above 8,192 uses that tile. The cure would be to visit a row in pieces, twice: once to find the two means in the
# norm's formula, $\langle dn \rangle$ and $\langle n\, dn \rangle$, and once to apply them.
#
# ## Takeaways
#
# - For each value that the backward needs, decide whether to store it or make it again, and know the memory it holds.
# - A tensor that is used twice gets the sum of two gradients. Adding them in the kernel costs just one more read.
# - A test that builds its expected value from the kernel's own answer cannot see that answer being wrong.
#
# ## Exercises
#
# **1.** Write a prenorm backward that holds only $r$ and the seed, and no statistics. It has an RMS norm with no
# weight, and no scales. The tensors are `[T, D]`, and the grid has a program for each row. Store $dx_0$ and $dx_1$.


# %%
# The checker of exercise 1. Run it before the cell below.
@lab.exercise(hint="Two gradients reach r. Only dx0 goes back through the dropout.")
def backward_from_residual(kernel):
    x0, x1, dy, upstream_dr = (lab.randn(5, 20).requires_grad_() for _ in range(4))
    seed, dx0, dx1 = draw_seed(lab.DEVICE), lab.unwritten(5, 20), lab.unwritten(5, 20)
    r = x0 * keep_mask_ref(seed, 5, 20, 0.25) / 0.75 + x1
    kernel[(5,)](r, dy, upstream_dr, seed, dx0, dx1, *threshold_and_gain(0.25), 0.1, 20, BD=32)
    expected = torch.autograd.grad((norm_ref(r, 1, None, 0.1, rms=True), r), (x0, x1), (dy, upstream_dr))
    lab.assert_close(dx1, expected[1], name="dx1")
    lab.assert_close(dx0, expected[0], name="dx0")


# %% tags=["exercise"]
@jit
def my_lean_kernel(r_ptr, dy_ptr, dr_ptr, seed_ptr, dx0_ptr, dx1_ptr, threshold, gain, eps, D, BD: tl.constexpr):
    t, d = tl.program_id(0).to(tl.int64), tl.arange(0, BD)
    # Make s and n again from r. Find the whole dr: dr_ptr has its upstream part. Get the mask from keep_mask.


backward_from_residual.attempt(my_lean_kernel)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# Making $s$ again costs one more sum along the row, and no pass.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 1, in code
@jit
def lean_kernel(r_ptr, dy_ptr, dr_ptr, seed_ptr, dx0_ptr, dx1_ptr, threshold, gain, eps, D, BD: tl.constexpr):
    t, d = tl.program_id(0).to(tl.int64), tl.arange(0, BD)
    r, dy = tl.load(r_ptr + t * D + d, mask=d < D, other=0), tl.load(dy_ptr + t * D + d, mask=d < D, other=0)
    s = 1 / tl.sqrt(tl.sum(r * r) / D + eps)
    dr = s * (dy - s * r * tl.sum(s * r * dy) / D) + tl.load(dr_ptr + t * D + d, mask=d < D, other=0)
    tl.store(dx1_ptr + t * D + d, dr, mask=d < D)
    tl.store(dx0_ptr + t * D + d, dr * tl.where(keep_mask(seed_ptr, t, d, threshold), gain, 0), mask=d < D)


backward_from_residual.verify(lean_kernel)

# %% [markdown]
# ## Sources
#
# - The functions and modules take their names and arguments from Tri Dao's
#   [layer norm extension](https://github.com/Dao-AILab/flash-attention/tree/main/csrc/layer_norm).
# - [Liger](https://github.com/linkedin/Liger-Kernel) is the code of Hsu and others, *Liger Kernel: Efficient Triton
#   Kernels for LLM Training*.

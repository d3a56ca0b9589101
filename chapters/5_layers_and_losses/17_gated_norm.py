# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # The gated RMS norm
#
# **Needs:** [A norm and an output gate](16_norm_and_gate.py).
#
# We have the formulas for a norm and a gate in either order, and a way to read the gate where it lies. This chapter
# makes `rms_norm_gated` of them: one kernel for each direction, which serves Gated DeltaNet and Mamba-2 alike.

# %%
import math
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor, nn

from fla_book import lab
from fla_book.checks.common.inputs import BF16, FP16, FP32
from fla_book.ops.common.arguments import WIDEST
from fla_book.ops.common.memory import load, store_if_wanted
from fla_book.ops.common.norms import PREFETCH_BYTES, Tile, choose_tile, norm_ref, normalise, normalise_backward
from fla_book.ops.common.reductions import store_partial, sum_partials
from fla_book.ops.common.strips import strip_grid
from fla_book.ops.layers.add_norm import load_or_one, residual_dtype
from fla_book.ops.layers.gated_norm import gate_row, locate_gate, rms_norm_gated_ref
from fla_book.runtime import (
    Call,
    accumulator,
    accumulator_dtype,
    allocate_gradients,
    cdiv,
    contiguous,
    is_traced,
    jit,
    operator,
    recorded_launches,
    require_choice,
    require_flag,
    require_integer,
    require_number,
    require_shape,
    require_tensor,
    unless_empty,
)

# %% [markdown]
# ## The shipped kernels
#
# From here on, $D$ is the width that is normalised, and a row of the tensors has $G$ such groups. In Gated DeltaNet a
# row is one head, and $G = 1$. In Mamba-2 a row is a whole token. A program takes the same group from each of `BT`
# rows, so they all have the same part of the weight. The group changes fastest from one program to the next, so that
# programs which run together read neighbouring memory.
#
# Every row of the tile loads the weight for itself, through `tl.broadcast_to`. That looks wasteful, but the loads come
# from the GPU's cache. Loaded as a single row, the weight would be spread over the threads in another way than the
# tile, and parts of the backward would be computed twice, once for each way. For heads of 128 that takes 127 registers
# in place of 79.
#
# `activate` returns the slope as well. The forward does not use it, and the compiler drops it there. The
# [other norm's](03_add_norm_forward.py#The-kernel) `load_or_one` takes an absent weight as 1.


# %% tags=["ops"] module="layers.gated_norm"
@jit
def activate(g: tl.tensor, SWISH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    sigma = tl.sigmoid(g)
    a = g * sigma if SWISH else sigma
    slope = sigma + a * (1 - sigma) if SWISH else sigma * (1 - sigma)
    return a, slope


@jit(do_not_specialize=["rows", "steps"])
def gated_norm_kernel(
    x_ptr: tl.tensor,
    g_ptr: tl.tensor,
    w_ptr: tl.tensor,
    b_ptr: tl.tensor,
    y_ptr: tl.tensor,
    eps: tl.float64,
    rows: tl.int64,
    steps: tl.int64,
    ALIGN: tl.constexpr,
    H: tl.constexpr,
    G: tl.constexpr,
    D: tl.constexpr,
    BT: tl.constexpr,
    BD: tl.constexpr,
    SWISH: tl.constexpr,
    GATE_FIRST: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    program, d = tl.program_id(0).to(tl.int64), tl.arange(0, BD)[None, :]
    row, column = program // G * BT + tl.arange(0, BT)[:, None], tl.broadcast_to(program % G * D + d, (BT, BD))
    at, inside = row * G * D + column, (row < rows) & (d < D)
    x = load(x_ptr, at, inside, ACC)
    g = load(g_ptr, gate_row(row, steps, ALIGN, H, G * D) + column, inside, ACC)
    w = load_or_one(w_ptr, column, d < D, ACC)
    b = 0 if b_ptr is None else load(b_ptr, column, d < D, ACC)

    a, _ = activate(g, SWISH)
    n, _, _ = normalise(x * a if GATE_FIRST else x, d < D, eps, D, RMS=True)
    z = w * n + b
    tl.store(y_ptr + at, z if GATE_FIRST else z * a, mask=inside)


# %% [markdown]
# The backward is [the last chapter's table](16_norm_and_gate.py#Derivation). Each program loops over its share of the
# tiles, and keeps [partial sums](02_normalisation.py#The-gradient-of-a-parameter) for $dw$ and $db$. With $P$ programs
# for each group, they store $P \cdot G$ rows of $D$ numbers. Since the group changes fastest, that same memory is $P$
# rows of the whole width, which is just what `sum_partials` adds up.
#
# A row beyond the last is all zeros. With $\varepsilon = 0$ its $n$ would be $0 \cdot \infty$, so we keep it out of
# $dw$.


# %% tags=["ops"] module="layers.gated_norm"
@jit(do_not_specialize=["rows", "steps"])
def gated_norm_backward_kernel(
    x_ptr: tl.tensor,
    g_ptr: tl.tensor,
    w_ptr: tl.tensor,
    b_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    dg_ptr: tl.tensor,
    dw_ptr: tl.tensor,
    db_ptr: tl.tensor,
    eps: tl.float64,
    rows: tl.int64,
    steps: tl.int64,
    ALIGN: tl.constexpr,
    H: tl.constexpr,
    G: tl.constexpr,
    D: tl.constexpr,
    BT: tl.constexpr,
    BD: tl.constexpr,
    STAGES: tl.constexpr,
    SWISH: tl.constexpr,
    GATE_FIRST: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    program, d = tl.program_id(0).to(tl.int64), tl.arange(0, BD)[None, :]
    column = tl.broadcast_to(program % G * D + d, (BT, BD))
    w = load_or_one(w_ptr, column, d < D, ACC)
    b = 0 if b_ptr is None else load(b_ptr, column, d < D, ACC)
    dw, db = tl.zeros([BT, BD], ACC), tl.zeros([BT, BD], ACC)
    for start in tl.range(program // G * BT, rows, tl.num_programs(0) // G * BT, num_stages=STAGES):
        row = start + tl.arange(0, BT)[:, None]
        at, inside = row * G * D + column, (row < rows) & (d < D)
        x = load(x_ptr, at, inside, ACC)
        g = load(g_ptr, gate_row(row, steps, ALIGN, H, G * D) + column, inside, ACC)
        dy = load(dy_ptr, at, inside, ACC)

        a, slope = activate(g, SWISH)
        n, _, s = normalise(x * a if GATE_FIRST else x, d < D, eps, D, RMS=True)
        dz = tl.where(d < D, dy if GATE_FIRST else a * dy, 0)
        dr = normalise_backward(n, w * dz, s, D, RMS=True)
        store_if_wanted(dx_ptr, at, a * dr if GATE_FIRST else dr, inside)
        store_if_wanted(dg_ptr, at, slope * (x * dr if GATE_FIRST else (w * n + b) * dy), inside)
        dw += tl.where(row < rows, n, 0) * dz
        db += dz
    store_partial(dw_ptr, dw, d, D)
    store_partial(db_ptr, db, d, D)


# %% [markdown]
# ### Choosing the tile
#
# We timed about thirty tiles on an H100 with Triton 3.6, and the [plain norm's](02_normalisation.py#Choosing-the-tile)
# were within 1% of the best wherever we tried them, but for one: for a row of 5,120, a second stage cut 0.73 ms to 0.63
# ms. For heads of 128, the plain norm's tile has 8 rows, and the backward has three stages and three programs for each
# SM. That backward took 0.465 ms, and a copy of as many bytes 0.454 ms. With one stage it took 0.531 ms, and with twice
# the programs 0.480 ms. So we take as many stages as fit in `PREFETCH_BYTES` of shared memory, up to three. We also
# take at least four warps, since this backward holds more values for each element.


# %% tags=["ops"] module="layers.gated_norm"
def gated_tile(D: int, bytes_per_element: int = 1) -> Tile:
    tile = choose_tile(D)
    stages = min(3, 1 + PREFETCH_BYTES // (tile.BT * tile.BD * bytes_per_element))
    return tile._replace(backward_warps=max(tile.backward_warps, 4), stages=stages)


# %% [markdown]
# ### Joining PyTorch
#
# The options travel as a `NamedTuple`, and the backward gets the same one.


# %% tags=["ops"] module="layers.gated_norm"
class GateOptions(NamedTuple):
    eps: float
    swish: bool
    gate_first: bool
    group_size: int | None
    y_dtype: torch.dtype


def rows_and_groups(x: Tensor, group_size: int | None) -> tuple[int, int, int]:
    """The number of rows, G and D."""
    rows, width = math.prod(x.shape[:-1]), x.shape[-1]
    return (rows, 1, width) if group_size is None else (rows, width // group_size, group_size)


@operator
def gated_norm(x: Tensor, g: Tensor, w: Tensor | None, b: Tensor | None, options: GateOptions) -> Tensor:
    y = x.new_empty(x.shape, dtype=options.y_dtype)
    if not is_traced(x):
        rows, G, D = rows_and_groups(x, options.group_size)
        g, layout = locate_gate(g)
        tile = gated_tile(D)
        pointers = x.contiguous(), g, contiguous(w), contiguous(b), y
        sizes = rows, *layout, G, D, tile.BT, tile.BD
        modes = options.swish, options.gate_first, accumulator(x.dtype)
        grid = (cdiv(rows, tile.BT) * G,)
        gated_norm_kernel[grid](*pointers, options.eps, *sizes, *modes, num_warps=tile.forward_warps)
    return y


# %% [markdown]
# The backward allocates only the gradients that are wanted. $dg$ is contiguous, whatever the strides of $g$.
# `strip_grid`, from [the six mixes](08_mixing.py), shares the programs among the groups. It rounds $P$ down, since a
# few programs more than the GPU holds would run afterwards, nearly alone.


# %% tags=["ops"] module="layers.gated_norm"
@operator
def gated_norm_backward(
    x: Tensor, g: Tensor, w: Tensor | None, b: Tensor | None, dy: Tensor, wanted: list[bool], options: GateOptions
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    dx, dg, dw, db = allocate_gradients((x, g, w, b), wanted)
    if not is_traced(x):
        rows, G, D = rows_and_groups(x, options.group_size)
        tile = gated_tile(D, x.itemsize + g.itemsize + dy.itemsize)
        P, _ = strip_grid(x, cdiv(rows, tile.BT), G, tile.per_sm)
        partials = [x.new_empty(P, total.numel(), dtype=accumulator_dtype(x.dtype)) for total in (dw, db)]
        g, layout = locate_gate(g)
        read = x.contiguous(), g, contiguous(w), contiguous(b), dy.contiguous()
        written = unless_empty(dx, dg, *partials)
        sizes = rows, *layout, G, D, tile.BT, tile.BD, tile.stages
        modes = options.swish, options.gate_first, accumulator(x.dtype)
        gated_norm_backward_kernel[(P * G,)](
            *read, *written, options.eps, *sizes, *modes, num_warps=tile.backward_warps
        )
        for partial, total in zip(partials, (dw, db), strict=True):
            sum_partials(partial, total)
    return dx, dg, dw, db


@gated_norm.backward(saving=["x", "g", "w", "b"])
def gated_norm_gradients(call: Call, dy: Tensor) -> dict[str, Tensor]:
    names = "x", "g", "w", "b"
    x, g, w, b = call.values(*names)
    return dict(zip(names, gated_norm_backward(x, g, w, b, dy, call.wants(*names), call.options), strict=True))


# %% [markdown]
# ## The function and the module
#
# The checks of the arguments hold no surprises.

# %% tags=["ops"] module="layers.gated_norm"
ACTIVATIONS = ("swish", "silu", "sigmoid")


def require_groups(name: str, width: int, group_size: Any) -> int | None:
    """Returns `group_size`, as a Python integer or None."""
    if group_size is None:
        if width > WIDEST:
            raise ValueError(f"{name} gives rows of {width} features; expected at most {WIDEST}, or a group_size")
        return None
    size = require_integer("group_size", group_size, at_least=1, at_most=WIDEST)
    if width % size:
        raise ValueError(f"group_size is {size}; expected a divisor of the {width} features of a row")
    return size


def require_gated_tensors(x: Tensor, g: Tensor, weight: Any, bias: Any, residual: Any) -> None:
    require_tensor("x", x, "... D")
    require_shape("g", g, x.shape, "like x", x.device)
    optional = ("weight", weight, x.shape[-1:]), ("bias", bias, x.shape[-1:]), ("residual", residual, x.shape)
    for name, tensor, shape in optional:
        if tensor is not None:
            require_shape(name, tensor, shape, "to match x", x.device)


# %% [markdown]
# Gated DeltaNet and its kin pass no residual to this norm, so it does not earn a place in the kernels. PyTorch adds it,
# in `float32` so that the sum is not rounded, and autograd takes care of its gradient. The operator's $x$ may then have
# a wider dtype than the caller's, so it is told that of $y$.


# %% tags=["api"] module="layers.gated_norm"
def rms_norm_gated(
    x: Tensor,
    g: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    activation: str = "swish",
    residual: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    eps: float = 1e-6,
    *,
    group_size: int | None = None,
    norm_before_gate: bool = True,
) -> Any:
    """`(rms_norm(x) · weight + bias) · act(g)`, over the last axis. The tensors' dtypes may all differ.

    Args:
        x: `[..., width]`. The width is at most 16,384, unless `group_size` is given.
        g: Shaped like `x`. Columns of a wider tensor are not copied, even if they are viewed as `[B, T, H, D]`.
        weight: `[width]`, or None.
        bias: `[width]`, or None.
        activation: "swish", its other name "silu", or "sigmoid".
        residual: Shaped like `x`, and added to it first. PyTorch makes that sum, so it takes passes of its own.
        prenorm: Also return that sum, or a copy of `x` if there is no `residual`.
        residual_in_fp32: Without `residual`, make that copy float32. A sum always has the dtype of `residual`.
        eps: Added to the mean square.
        group_size: Normalise each run of this many features alone. It must divide the width, and be at most 16,384.
        norm_before_gate: If False, compute `rms_norm(x · act(g)) · weight + bias`, as Mamba-2 does.

    Returns:
        A tensor with the shape and dtype of `x`. With `prenorm`, a tuple of that and the sum.
    """
    require_gated_tensors(x, g, weight, bias, residual)
    require_choice("activation", activation, ACTIVATIONS)
    require_flag("prenorm", prenorm)
    require_flag("residual_in_fp32", residual_in_fp32)
    require_flag("norm_before_gate", norm_before_gate)
    eps, group_size = require_number("eps", eps, at_least=0), require_groups("x", x.shape[-1], group_size)

    wide = accumulator_dtype(x.dtype)
    total = x if residual is None else x.to(wide) + residual.to(wide)
    options = GateOptions(eps, activation != "sigmoid", not norm_before_gate, group_size, y_dtype=x.dtype)
    y = gated_norm(total, g, weight, bias, options)
    return (y, total.to(residual_dtype(x, residual, residual_in_fp32), copy=True)) if prenorm else y


# %% [markdown]
# The module owns the weight, under the name that it has in fla, in Mamba's library and in `transformers`. So their
# checkpoints load. Its default $\varepsilon$ is ten times the function's, as in fla.


# %% fold="The module" tags=["api"] module="layers.gated_norm"
class FusedRMSNormGated(nn.Module):
    """`rms_norm_gated` with a weight of its own, unless `elementwise_affine` is False, and no bias.

    Call it as `module(x, g, residual=None, prenorm=False, residual_in_fp32=False)`. Its options are attributes.
    """

    def __init__(
        self,
        hidden_size: int,
        elementwise_affine: bool = True,
        eps: float = 1e-5,
        activation: str = "swish",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        group_size: int | None = None,
        norm_before_gate: bool = True,
    ) -> None:
        super().__init__()
        require_flag("elementwise_affine", elementwise_affine)
        require_flag("norm_before_gate", norm_before_gate)
        require_choice("activation", activation, ACTIVATIONS)
        self.hidden_size = require_integer("hidden_size", hidden_size, at_least=1)
        self.group_size = require_groups("hidden_size", self.hidden_size, group_size)
        self.eps = require_number("eps", eps, at_least=0)
        self.elementwise_affine = elementwise_affine
        self.activation = activation
        self.norm_before_gate = norm_before_gate
        weight = torch.empty(self.hidden_size, device=device, dtype=dtype)
        self.weight = nn.Parameter(weight) if elementwise_affine else None
        self.bias: nn.Parameter | None = None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.ones_(self.weight)

    def forward(
        self,
        x: Tensor,
        g: Tensor,
        residual: Tensor | None = None,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
    ) -> Any:
        require_tensor("x", x, "... D")
        if x.shape[-1] != self.hidden_size:
            raise ValueError(f"x has {x.shape[-1]} features; expected {self.hidden_size}, the module's hidden_size")
        arguments = x, g, self.weight, self.bias, self.activation, residual, prenorm, residual_in_fp32, self.eps
        return rms_norm_gated(*arguments, group_size=self.group_size, norm_before_gate=self.norm_before_gate)

    def extra_repr(self) -> str:
        names = "elementwise_affine", "eps", "activation", "group_size", "norm_before_gate"
        return ", ".join([str(self.hidden_size), *(f"{name}={getattr(self, name)!r}" for name in names)])


# %% [markdown]
# ## Checks
#
# The small cases cover both orders and activations, groups, padding, absent parameters and mixed dtypes. A case with
# `spare` columns takes its gate from a wider tensor, whose other columns hold NaN, so a wrong address cannot pass. The
# full-size cases run every tile in both orders, and strides of every alignment.


# %% fold="The inputs and the cases of the checks" tags=["checks"] module="layers.gated_norm"
def gated_inputs(
    shape: tuple[int, ...], has: str = "weight", spare: int = 0, dtypes: tuple[torch.dtype, ...] = (FP32,) * 3
) -> dict[str, Any]:
    """`shape` is `[B, T, ...]`. `dtypes` are those of x, of g, and of the tensors that it `has`."""
    x_dtype, g_dtype, other_dtype = dtypes
    channels = math.prod(shape[2:])
    projection = lab.randn(*shape[:2], channels + spare, dtype=g_dtype)
    projection[..., channels:] = torch.nan
    inputs = {"x": lab.randn(*shape, dtype=x_dtype), "g": projection[..., :channels].view(shape)}
    shapes = {"weight": shape[-1:], "bias": shape[-1:], "residual": shape}
    present = {name: lab.randn(*shapes[name], dtype=other_dtype) for name in has.split()}
    return {"weight": None, "bias": None} | inputs | present


HALVES = BF16, BF16, BF16
MAMBA: dict[str, Any] = {"norm_before_gate": False}
GATED_CASES = (
    lab.case(shape=(2, 7, 3, 100), has="weight bias", spare=5),
    lab.case(shape=(1, 5, 2, 64), activation="sigmoid", eps=0.0),
    lab.case(shape=(1, 5, 2, 64), has="bias", activation="silu", dtypes=(FP16, FP32, BF16)),
    lab.case(shape=(2, 19, 300), has="weight bias", spare=8, group_size=100, **MAMBA),
    lab.case(shape=(1, 3, 2, 96), spare=2, group_size=32, activation="sigmoid", dtypes=HALVES),
    lab.case(shape=(1, 3, 5120), activation="sigmoid", dtypes=HALVES, **MAMBA),
    lab.case(shape=(1, 2, 32768), group_size=16384, **MAMBA),
    lab.case(shape=(1, 5, 64), has="weight residual", prenorm=True, dtypes=(BF16, BF16, FP32)),
    lab.case(shape=(1, 5, 64), has="weight residual", dtypes=HALVES, **MAMBA),
    lab.case(shape=(1, 5, 64), has="", prenorm=True, residual_in_fp32=True, dtypes=HALVES, roundings=2),
    *(lab.full_size(shape=(2, 2049, 30, 192), spare=spare, dtypes=HALVES) for spare in (0, 1, 2, 4, 8)),
    lab.full_size(shape=(1, 8191, 32, 128), activation="sigmoid", dtypes=(FP16, FP16, FP32)),
    lab.full_size(shape=(1, 8191, 32, 128), has="weight bias", spare=8192),
    lab.full_size(shape=(1, 4099, 8192), spare=10368, group_size=1024, dtypes=HALVES, **MAMBA),
    *(
        lab.full_size(shape=(1, 2**25 // D + 3, D), dtypes=HALVES, norm_before_gate=norm_before_gate)
        for D in (128, 1024, 2048, 4096, 5120, 8192, 16384)
        for norm_before_gate in (False, True)
    ),
    *(lab.full_size(shape=(1, 2051, D), has="weight bias") for D in (4096, 5120)),
)


# %% tags=["checks"] module="layers.gated_norm"
@lab.check(*GATED_CASES)
def gated_norm_matches_reference(
    shape: tuple[int, ...],
    has: str = "weight",
    spare: int = 0,
    dtypes: tuple[torch.dtype, ...] = (FP32,) * 3,
    **options: Any,
) -> None:
    arguments: dict[str, Any] = gated_inputs(shape, has, spare, dtypes) | {"eps": 0.1} | options
    lab.assert_matches_reference(rms_norm_gated, rms_norm_gated_ref, **arguments)


@lab.check(lab.case(), lab.case(activation="sigmoid"), lab.case(group_size=3, **MAMBA))
def gated_norm_passes_gradcheck(**options: Any) -> None:
    inputs = gated_inputs((1, 3, 2, 6), "weight bias", dtypes=(torch.float64,) * 3)
    lab.assert_gradcheck(rms_norm_gated, **inputs, eps=0.1, **options)


# %% [markdown]
# No comparison of values can show a needless copy, so one check asks whether the kernels got the gate's own memory.


# %% tags=["checks"] module="layers.gated_norm"
@lab.check(lab.case(shape=(2, 3, 4, 16)), lab.case(shape=(2, 3, 64)))
def gated_norm_reads_the_gate_in_place(shape: tuple[int, ...]) -> None:
    inputs = gated_inputs(shape, spare=24)
    with recorded_launches() as launches:
        lab.evaluate(rms_norm_gated, inputs, [lab.randn(*shape)])
    forward, backward, *_ = launches
    assert forward.args[1].data_ptr() == backward.args[1].data_ptr() == inputs["g"].data_ptr()


# %%
lab.run(gated_norm_matches_reference, gated_norm_passes_gradcheck, gated_norm_reads_the_gate_in_place)

# %% [markdown]
# A plausible mistake is to give swish the slope $\sigma$, as if the sigmoid in $g\, \sigma(g)$ were a constant. The
# output is right, and so are the gradients of $x$ and $w$. Only a check of *every* gradient sees it.


# %%
def swish_with_constant_sigmoid(x, g, weight, bias):
    return norm_ref(x, weight, bias, 1e-6, rms=True) * g * g.detach().sigmoid()


inputs = gated_inputs((1, 5, 2, 64))
lab.assert_close(swish_with_constant_sigmoid(**inputs), rms_norm_gated_ref(**inputs))
with lab.rejected():
    lab.assert_matches_reference(swish_with_constant_sigmoid, rms_norm_gated_ref, **inputs)

# %% [markdown]
# The contract's example chooses among the options.


# %% tags=["checks"] module="layers.gated_norm"
@lab.example(rms_norm_gated, rms_norm_gated_ref, roundings=2)
def gated_norm_example(sample: lab.Sample) -> dict[str, Any]:
    H, D = sample.H, sample.D
    x, g = sample.tokens(H, D), sample.tokens(H + sample.choose(0, 1), D)[:, :, :H]
    arguments: dict[str, Any] = {"x": x, "g": g, "eps": 0.5}
    if sample.choose(False, True):
        arguments |= {"x": x.flatten(2), "g": g.flatten(2), "group_size": sample.choose(None, max(D, 1))}
    row = arguments["x"].shape[-1]
    arguments |= {name: sample.choose(None, sample.parameter(row)) for name in ("weight", "bias")}
    arguments |= {"activation": sample.choose(*ACTIVATIONS), "norm_before_gate": sample.choose(False, True)}
    if H * D < 1000:  # PyTorch makes the sum, which for the largest samples would fill the memory
        arguments["residual"] = sample.choose(None, sample.tokens(*arguments["x"].shape[2:]))
        arguments |= {name: sample.choose(False, True) for name in ("prenorm", "residual_in_fp32")}
    return arguments


# %% [markdown]
# ## Performance
#
# The workload is that of Gated DeltaNet in Qwen3.5, with 32 heads of 128. One variant takes the gate from a projection
# three times as wide. Another runs Mamba-2's order on the same tensors, in four groups.


# %% tags=["checks"] module="layers.gated_norm"
@lab.benchmark(
    "Gated RMS norm, forward and backward, T × 32 × 128",
    sizes=[2048, 8192, 32768, 131072],
    target=lab.NearFloor(1.06),
    variants={
        "a sliced gate": {"spare": 8192},
        "Mamba-2's order and groups": {"spare": 8192, "mamba": True},
        "an odd length": {"T": 32768 + 29},
        "ten times the length": {"T": 327680},
    },
    decodes=True,
)
def gated_norm_speed(T: int = 32768, spare: int = 0, mamba: bool = False) -> lab.Workload:
    inputs = gated_inputs((1, T, 4096) if mamba else (1, T, 32, 128), spare=spare, dtypes=HALVES)
    inputs |= MAMBA | {"group_size": 1024} if mamba else {}
    peers = lab.installed_peer("fla.modules.norm.fused_norm_gate", "rms_norm_gated")
    peers |= lab.torch_peers(rms_norm_gated_ref)
    return lab.Workload(rms_norm_gated, rms_norm_gated_ref, inputs, 8 * inputs["x"].nbytes, backward=True, peers=peers)


# %%
lab.show(gated_norm_speed)

# %% [markdown]
# At 32,768 tokens we take 1.02 times the floor. fla and `torch.compile` are close behind, since a row of 128 is an easy
# case. Rows of 4,096 ran as fast. Wider ones have room for fewer stages, and at 5,120 the backward took 1.4 times as
# long as a copy. From 8,192 on it can spill, as the [other fused norm's](04_dropout_add_norm.py#Performance) does. With
# few tokens, the GPU [waits for the host](../1_triton/01_start_here.py#Performance).
#
# ## Takeaways
#
# - Give a program one group, and all its rows share one part of the weight, and one partial sum of its gradient.
# - An option that is rarely used need not be in the kernels. PyTorch can add a residual, and differentiate it too.
# - Check what values cannot show. A needless copy gives the right answer.
#
# ## Exercises
#
# **1.** Write a kernel for $dw$ alone, in Mamba-2's order, with swish. `x`, `g` and `dy` are contiguous `float32`
# tensors of shape `[T, G * D]`, where $D$ is a power of two. The grid is `(P * G,)`. Each program takes one group of
# every $P$-th row, a row at a time. Fill `partial`, of shape `[P, G * D]`, so that its rows add up to $dw$.


# %%
# The checker of exercise 1. Run it before the cell below.
@lab.exercise(hint="The norm sees x times a, and its dz is dy itself. tl.num_programs(0) // G is P.")
def weight_by_groups(kernel):
    T, G, D, P = 7, 2, 16, 4
    (x, g, dy), w, partial = lab.randn(3, T, G * D), lab.randn(G * D).requires_grad_(), lab.unwritten(P, G * D)
    kernel[(P * G,)](x, g, dy, partial, 0.1, T, G, D)
    y = rms_norm_gated_ref(x, g, w, None, eps=0.1, group_size=D, norm_before_gate=False)
    lab.assert_close(partial.sum(0), torch.autograd.grad(y, w, dy)[0], name="dw")


# %% tags=["exercise"]
@jit
def my_weight_kernel(x_ptr, g_ptr, dy_ptr, partial_ptr, eps, T, G: tl.constexpr, D: tl.constexpr):
    program, d = tl.program_id(0).to(tl.int64), tl.arange(0, D)
    # 1. Find this program's group, and its first row.
    # 2. For each of its rows, make n again, and add to a sum.
    # 3. Store the sum.


weight_by_groups.attempt(my_weight_kernel)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# $dw$ is the sum of $n\, dy$, so the kernel never reads $w$. If the group changes fastest, a program's place in
# `partial` is simply its number times $D$.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 1, in code
@jit
def weight_kernel(x_ptr, g_ptr, dy_ptr, partial_ptr, eps, T, G: tl.constexpr, D: tl.constexpr):
    program, d = tl.program_id(0).to(tl.int64), tl.arange(0, D)
    dw = tl.zeros([D], tl.float32)
    for row in range(program // G, T, tl.num_programs(0) // G):
        at = (row * G + program % G) * D + d
        g = tl.load(g_ptr + at)
        r = tl.load(x_ptr + at) * g * tl.sigmoid(g)
        dw += r / tl.sqrt(tl.sum(r * r) / D + eps) * tl.load(dy_ptr + at)
    tl.store(partial_ptr + program * D + d, dw)


weight_by_groups.verify(weight_kernel)

# %% [markdown]
# ## Sources
#
# - The names and arguments are those of `fla/modules/norm/fused_norm_gate.py` in
#   [fla](https://github.com/fla-org/flash-linear-attention).
# - `group_size` and `norm_before_gate` are from Mamba's
#   [gated norm](https://github.com/state-spaces/mamba/blob/main/mamba_ssm/ops/triton/layernorm_gated.py).

# Extracted from chapters/32_preparation.py. Edit there, and run `fla-book extract`.
"""Between the maps and the recurrence: references, kernels and operators."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fla_book.ops.keys_and_gates import gate_sizes, head_tile
from fla_book.ops.local_cumsum import slot_and_channels
from fla_book.ops.mixing import allocate_partials, stages_for, strip_grid
from fla_book.ops.normalisation import normalise, normalise_backward, store_partial, sum_partials
from fla_book.ops.row_norms import l2norm_ref, load, store_if_wanted
from fla_book.ops.states import require_heads
from fla_book.runtime import (
    Call,
    accumulator,
    accumulator_dtype,
    all_contiguous,
    allocate,
    allocate_gradients,
    cdiv,
    is_traced,
    jit,
    operator,
    require_number,
    require_shape,
    unless_empty,
)
from fla_book.runtime.stand_ins import tl

LARGEST_DECAY = math.exp(-0.5)


def prepare_rwkv7_ref(
    k: Tensor, zw: Tensor, za: Tensor, w0: Tensor, a0: Tensor, k_k: Tensor, k_a: Tensor, eps: float = 1e-24
) -> tuple[Tensor, ...]:
    """`prepare_rwkv7` in plain PyTorch."""
    dtype = k.dtype
    k, zw, za = (each.to(accumulator_dtype(dtype)) for each in (k, zw, za))
    w, alpha, kappa = -LARGEST_DECAY * (zw + w0).sigmoid(), (za + a0).sigmoid(), l2norm_ref(k * k_k, eps)
    return tuple(each.to(dtype) for each in (w, k * (1 + (alpha - 1) * k_a), -kappa, kappa * alpha))


@jit
def load_all(ptrs: tl.tuple, at: tl.tensor, inside: tl.tensor, ACC: tl.constexpr) -> tl.tuple:
    tiles: tl.tuple = ()
    for j in tl.static_range(len(ptrs)):
        tiles += (load(ptrs[j], at, inside, ACC),)
    return tiles


@jit
def store_all(ptrs: tl.tuple, at: tl.tensor, tiles: tl.tuple, inside: tl.tensor) -> None:
    for j in tl.static_range(len(tiles)):
        store_if_wanted(ptrs[j], at, tiles[j], inside)


@jit
def store_partials(ptr: tl.tensor, at: tl.tensor, sums: tl.tuple, inside: tl.tensor, D: tl.constexpr) -> None:
    """This program's partial sums for several rows of D numbers, side by side."""
    for j in tl.static_range(len(sums)):
        store_partial(ptr, sums[j][None, :, :], tl.where(inside, j * D + at, len(sums) * D)[None, :, :], len(sums) * D)


@jit
def preparation_kernel(
    input_ptrs: tl.tuple,
    row_ptrs: tl.tuple,
    output_ptrs: tl.tuple,
    eps: tl.float64,
    largest: tl.float64,
    H: tl.constexpr,
    K: tl.constexpr,
    BH: tl.constexpr,
    BK: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    t, h = slot_and_channels(H, BH)
    row, inside = head_tile(0, h, H, K, BK)
    k, zw, za = load_all(input_ptrs, t * H * K + row, inside, ACC)
    w0, alpha0, nu, mu = load_all(row_ptrs, row, inside, ACC)
    w, alpha = -largest.to(ACC) * tl.sigmoid(zw + w0), tl.sigmoid(za + alpha0)
    kappa, _, _ = normalise(k * nu, inside, eps, D=1, RMS=True)
    store_all(output_ptrs, t * H * K + row, (w, k * (1 + (alpha - 1) * mu), -kappa, kappa * alpha), inside)


@jit(do_not_specialize=["T"])
def preparation_backward_kernel(
    input_ptrs: tl.tuple,
    row_ptrs: tl.tuple,
    upstream_ptrs: tl.tuple,
    gradient_ptrs: tl.tuple,
    partials_ptr: tl.tensor,
    eps: tl.float64,
    largest: tl.float64,
    T: tl.int64,
    H: tl.constexpr,
    K: tl.constexpr,
    BH: tl.constexpr,
    BK: tl.constexpr,
    STAGES: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    row, inside = head_tile(0, tl.program_id(1).to(tl.int64) * BH + tl.arange(0, BH), H, K, BK)
    w0, alpha0, nu, mu = load_all(row_ptrs, row, inside, ACC)
    zero = tl.zeros([BH, BK], ACC)
    dw0, dalpha0, dnu, dmu = zero, zero, zero, zero
    for t in tl.range(tl.program_id(0).to(tl.int64), T, tl.num_programs(0), num_stages=STAGES):
        k, zw, za = load_all(input_ptrs, t * H * K + row, inside, ACC)
        dw, dk_new, da, db = load_all(upstream_ptrs, t * H * K + row, inside, ACC)
        sigma, alpha = tl.sigmoid(zw + w0), tl.sigmoid(za + alpha0)
        kappa, _mean, s = normalise(k * nu, inside, eps, D=1, RMS=True)
        dp = normalise_backward(kappa, alpha * db - da, s, D=1, RMS=True)
        dk = nu * dp + (1 + (alpha - 1) * mu) * dk_new
        dzw = -largest.to(ACC) * sigma * (1 - sigma) * dw
        dza = alpha * (1 - alpha) * (kappa * db + k * mu * dk_new)
        store_all(gradient_ptrs, t * H * K + row, (dk, dzw, dza), inside)
        dw0, dalpha0, dnu, dmu = dw0 + dzw, dalpha0 + dza, dnu + k * dp, dmu + k * (alpha - 1) * dk_new
    store_partials(partials_ptr, row, (dw0, dalpha0, dnu, dmu), inside, H * K)


def launch_by_heads(
    kernel: Any, inputs: Sequence[Tensor], rows: Sequence[Tensor], outputs: Any, *numbers: float
) -> None:
    if not is_traced(x := inputs[0]):
        T, H, K, _, BH, BK, _ = gate_sizes(x, x)
        pointers = all_contiguous(inputs), all_contiguous(rows), outputs
        kernel[(T * cdiv(H, BH),)](*pointers, *numbers, H, K, BH, BK, accumulator(x.dtype))


def launch_back_by_heads(
    kernel: Any,
    saved: Sequence[Tensor],
    rows: Sequence[Tensor],
    upstream: Sequence[Tensor],
    gradients: Sequence[Tensor],
    wants_rows: bool,
    *numbers: float,
) -> Tensor:
    x, widest = saved[0], functools.reduce(torch.promote_types, [each.dtype for each in rows])
    drows = allocate(x, (len(rows), *rows[0].shape), widest if wants_rows else None)
    if not is_traced(x):
        T, H, K, _, BH, BK, _ = gate_sizes(x, x)
        grid = strip_grid(x, T, cdiv(H, BH), per_multiprocessor=2)
        partials = allocate_partials(drows, grid[0])
        pointers = (
            *map(all_contiguous, (saved, rows, upstream)),
            tuple(unless_empty(*gradients)),
            *unless_empty(partials),
        )
        kernel[grid](*pointers, *numbers, T, H, K, BH, BK, stages_for(*saved), accumulator(x.dtype))
        sum_partials(partials, drows)
    return drows


def require_heads_and_rows(tensors: dict[str, Tensor], rows: dict[str, Tensor]) -> None:
    name, x = next(iter(tensors.items()))
    require_heads(name, x, "... H K")
    for other, tensor in tensors.items():
        require_shape(other, tensor, x.shape, f"like {name}", x.device)
    for other, tensor in rows.items():
        require_shape(other, tensor, x.shape[-2:], "one number for each feature of each head", x.device)


@operator
def prepare(
    k: Tensor, zw: Tensor, za: Tensor, w0: Tensor, a0: Tensor, k_k: Tensor, k_a: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    w, k_new, a, b = outputs = tuple(k.new_empty(k.shape) for _ in range(4))
    launch_by_heads(preparation_kernel, (k, zw, za), (w0, a0, k_k, k_a), outputs, eps, LARGEST_DECAY)
    return w, k_new, a, b


@operator
def prepare_backward(
    k: Tensor,
    zw: Tensor,
    za: Tensor,
    w0: Tensor,
    a0: Tensor,
    k_k: Tensor,
    k_a: Tensor,
    dw: Tensor,
    dk_new: Tensor,
    da: Tensor,
    db: Tensor,
    eps: float,
    wanted: list[bool],
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    dk, dzw, dza = gradients = allocate_gradients([k, zw, za], wanted[:3])
    tensors = (k, zw, za), (w0, a0, k_k, k_a), (dw, dk_new, da, db), gradients
    return (
        dk,
        dzw,
        dza,
        launch_back_by_heads(preparation_backward_kernel, *tensors, any(wanted[3:]), eps, LARGEST_DECAY),
    )


PREPARE_NAMES = ("k", "zw", "za"), ("w0", "a0", "k_k", "k_a")
PREPARE_INPUTS = PREPARE_NAMES[0] + PREPARE_NAMES[1]


@prepare.backward(saving=PREPARE_INPUTS, outputs=["w", "k_new", "a", "b"])
def prepare_gradients(call: Call, *upstream: Tensor | None) -> dict[str, Tensor]:
    filled = [torch.zeros_like(call.k) if each is None else each for each in upstream]
    arguments: Any = *call.values(*PREPARE_INPUTS), *filled, call.eps, call.wants(*PREPARE_INPUTS)
    *gradients, drows = prepare_backward(*arguments)
    return dict(zip(PREPARE_INPUTS, [*gradients, *drows.unbind()], strict=False))


def prepare_rwkv7(
    k: Tensor, zw: Tensor, za: Tensor, w0: Tensor, a0: Tensor, k_k: Tensor, k_a: Tensor, eps: float = 1e-24
) -> tuple[Tensor, ...]:
    """The `w`, `k`, `a` and `b` that `chunk_rwkv7` takes, from what RWKV-7's linear maps give.

    With `rate = sigmoid(za + a0)` and `kk = l2norm(k · k_k, eps)`, they are `−exp(−0.5) · sigmoid(zw + w0)`,
    `k · (1 + (rate − 1) · k_a)`, `−kk` and `kk · rate`.

    Args:
        k: `[..., H, K]`, with K at most 256.
        zw: The decay's logit, shaped like `k`. So is the rate's, `za`.
        w0: `[H, K]`. So are `a0`, `k_k` and `k_a`.
        eps: Added to the square of a key's length. The default agrees with `torch.nn.functional.normalize`. As
            there, a key of zero has a huge gradient, which overflows float16.

    Returns:
        Four tensors with the shape and dtype of `k`.
    """
    require_heads_and_rows({"k": k, "zw": zw, "za": za}, {"w0": w0, "a0": a0, "k_k": k_k, "k_a": k_a})
    return prepare(k, zw, za, w0, a0, k_k, k_a, require_number("eps", eps, at_least=0))


def blend_values_ref(v: Tensor, v_first: Tensor, z: Tensor, v0: Tensor) -> Tensor:
    """`blend_values` in plain PyTorch."""
    wide = accumulator_dtype(v.dtype)
    return (v + (z.to(wide) + v0).sigmoid() * (v_first.to(wide) - v)).to(v.dtype)


@jit
def blend_kernel(
    input_ptrs: tl.tuple,
    row_ptrs: tl.tuple,
    y_ptr: tl.tensor,
    H: tl.constexpr,
    K: tl.constexpr,
    BH: tl.constexpr,
    BK: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    t, h = slot_and_channels(H, BH)
    row, inside = head_tile(0, h, H, K, BK)
    v, v_first, z = load_all(input_ptrs, t * H * K + row, inside, ACC)
    m = tl.sigmoid(z + load(row_ptrs[0], row, inside, ACC))
    tl.store(y_ptr + t * H * K + row, v + m * (v_first - v), mask=inside)


@jit(do_not_specialize=["T"])
def blend_backward_kernel(
    saved_ptrs: tl.tuple,
    row_ptrs: tl.tuple,
    upstream_ptrs: tl.tuple,
    gradient_ptrs: tl.tuple,
    partials_ptr: tl.tensor,
    T: tl.int64,
    H: tl.constexpr,
    K: tl.constexpr,
    BH: tl.constexpr,
    BK: tl.constexpr,
    STAGES: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    row, inside = head_tile(0, tl.program_id(1).to(tl.int64) * BH + tl.arange(0, BH), H, K, BK)
    v0, dv0 = load(row_ptrs[0], row, inside, ACC), tl.zeros([BH, BK], ACC)
    for t in tl.range(tl.program_id(0).to(tl.int64), T, tl.num_programs(0), num_stages=STAGES):
        v, v_first, z, dy = load_all(saved_ptrs + upstream_ptrs, t * H * K + row, inside, ACC)
        m = tl.sigmoid(z + v0)
        dz = m * (1 - m) * (v_first - v) * dy
        store_all(gradient_ptrs, t * H * K + row, ((1 - m) * dy, m * dy, dz), inside)
        dv0 += dz
    store_partials(partials_ptr, row, (dv0,), inside, H * K)


@operator
def blend(v: Tensor, v_first: Tensor, z: Tensor, v0: Tensor) -> Tensor:
    y = v.new_empty(v.shape)
    launch_by_heads(blend_kernel, (v, v_first, z), (v0,), y)
    return y


@operator
def blend_backward(
    v: Tensor, v_first: Tensor, z: Tensor, v0: Tensor, dy: Tensor, wanted: list[bool]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    dv, dv_first, dz = gradients = allocate_gradients([v, v_first, z], wanted[:3])
    return (
        dv,
        dv_first,
        dz,
        launch_back_by_heads(blend_backward_kernel, (v, v_first, z), (v0,), (dy,), gradients, wanted[3]),
    )


@blend.backward(saving=["v", "v_first", "z", "v0"])
def blend_gradients(call: Call, dy: Tensor) -> dict[str, Tensor]:
    names = "v", "v_first", "z", "v0"
    *gradients, drows = blend_backward(call.v, call.v_first, call.z, call.v0, dy, call.wants(*names))
    return dict(zip(names, [*gradients, *drows.unbind()], strict=False))


def blend_values(v: Tensor, v_first: Tensor, z: Tensor, v0: Tensor) -> Tensor:
    """RWKV-7's value residual: `v + sigmoid(z + v0) · (v_first − v)`.

    Args:
        v: `[..., H, K]`, with K at most 256.
        v_first: The first layer's values, shaped like `v`. So is the logit `z`.
        v0: `[H, K]`.

    Returns:
        A tensor with the shape and dtype of `v`.
    """
    require_heads_and_rows({"v": v, "v_first": v_first, "z": z}, {"v0": v0})
    return blend(v, v_first, z, v0)

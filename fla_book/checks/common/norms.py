# Extracted from chapters/5_layers_and_losses/02_normalisation.py. Edit there, and run `fla-book extract`.
"""For checks and benchmarks. The layer norm and RMS norm of a tile's rows, and the tiles for them."""

import torch
from torch import Tensor

from fla_book import lab
from fla_book.ops.common.norms import norm_ref, normalise, normalise_backward
from fla_book.ops.common.reductions import count_programs, store_partial, sum_partials
from fla_book.runtime import Call, accumulator, accumulator_dtype, jit, next_power_of_2, operator
from fla_book.runtime.stand_ins import tl


@jit
def simple_norm_kernel(
    r_ptr: tl.tensor,
    w_ptr: tl.tensor,
    y_ptr: tl.tensor,
    eps: tl.float64,
    D: tl.constexpr,
    BD: tl.constexpr,
    RMS: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    t, d = tl.program_id(0).to(tl.int64), tl.arange(0, BD)[None, :]
    r = tl.load(r_ptr + t * D + d, mask=d < D, other=0).to(ACC)
    n, _, _ = normalise(r, d < D, eps, D, RMS)
    tl.store(y_ptr + t * D + d, n * tl.load(w_ptr + d, mask=d < D).to(ACC), mask=d < D)


@jit
def simple_norm_backward_kernel(
    r_ptr: tl.tensor,
    w_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    dr_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    eps: tl.float64,
    T: tl.int64,
    D: tl.constexpr,
    BD: tl.constexpr,
    RMS: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    program, d = tl.program_id(0).to(tl.int64), tl.arange(0, BD)[None, :]
    w = tl.load(w_ptr + d, mask=d < D, other=0).to(ACC)
    dw = tl.zeros([1, BD], ACC)
    for t in range(program, T, tl.num_programs(0)):
        r = tl.load(r_ptr + t * D + d, mask=d < D, other=0).to(ACC)
        dy = tl.load(dy_ptr + t * D + d, mask=d < D, other=0).to(ACC)
        n, _, s = normalise(r, d < D, eps, D, RMS)
        dw += n * dy
        tl.store(dr_ptr + t * D + d, normalise_backward(n, w * dy, s, D, RMS), mask=d < D)
    store_partial(partials_ptr, dw, d, D)


@operator
def simple_norm(r: Tensor, w: Tensor, eps: float, rms: bool) -> Tensor:
    y, (T, D) = torch.empty_like(r), r.shape
    simple_norm_kernel[(T,)](r, w, y, eps, D, next_power_of_2(D), rms, accumulator(r.dtype))
    return y


@simple_norm.backward(saving=["r", "w"])
def simple_norm_gradients(call: Call, dy: Tensor) -> dict[str, Tensor]:
    r, (T, D) = call.r, dy.shape
    P = count_programs(r, T, per_sm=4)
    dr, partials = torch.empty_like(r), r.new_empty(P, D, dtype=accumulator_dtype(r.dtype))
    sizes = T, D, next_power_of_2(D), call.rms, accumulator(r.dtype)
    simple_norm_backward_kernel[(P,)](r, call.w, dy.contiguous(), dr, partials, call.eps, *sizes)
    return {"r": dr, "w": sum_partials(partials, torch.empty_like(call.w))}


def norm_without_bias(r: Tensor, w: Tensor, eps: float, rms: bool) -> Tensor:
    return norm_ref(r, w, None, eps, rms)


@lab.check(
    lab.case(T=11, D=100, rms=False),
    lab.case(T=11, D=100, rms=True),
    lab.case(T=3, D=64, rms=False, offset=100),
    lab.case(T=3, D=300, rms=False, dtype=torch.bfloat16),
    lab.full_size(T=8192, D=3000, rms=False),
)
def simple_norm_matches_reference(
    T: int, D: int, rms: bool, offset: float = 0, dtype: torch.dtype = torch.float32
) -> None:
    r, w = offset + lab.randn(T, D, dtype=dtype), lab.randn(D, dtype=dtype)
    lab.assert_matches_reference(simple_norm, norm_without_bias, r=r, w=w, eps=0.1, rms=rms)


@lab.check(lab.case(rms=False), lab.case(rms=True))
def simple_norm_passes_gradcheck(rms: bool) -> None:
    r, w = lab.randn(6, 5, dtype=torch.float64), lab.randn(5, dtype=torch.float64)
    lab.assert_gradcheck(simple_norm, r=r, w=w, eps=0.1, rms=rms)


@lab.check(lab.case(P=0, D=3), lab.case(P=300, D=20), lab.full_size(P=1056, D=5120), lab.full_size(P=9, D=300_000))
def partial_sums_add_up(P: int, D: int) -> None:
    partials = lab.randn(P, D)
    lab.assert_close(sum_partials(partials, lab.randn(D)), partials.double().sum(0), dtype=torch.float32)

# Extracted from chapters/6_models/03_rwkv7_decoding.py. Edit there, and run `fla-book extract`.
"""Several matrices times their vectors, in one launch."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

from fla_book.ops.common.memory import load
from fla_book.ops.layers.squared_relu import squared_relu
from fla_book.runtime import accumulator, cdiv, jit, next_power_of_2
from fla_book.runtime.stand_ins import tl


@jit
def rows_times_vector(
    row_ptrs: tl.tensor,
    exists: tl.tensor,
    x_ptr: tl.tensor,
    D: tl.constexpr,
    STRIDE: tl.constexpr,
    BD: tl.constexpr,
    ACC: tl.constexpr,
) -> tl.tensor:
    products = tl.zeros([row_ptrs.shape[0], BD], ACC)
    for start in tl.static_range(0, D, BD):
        d = start + tl.arange(0, BD)[None, :].to(tl.int64)
        x = load(x_ptr, d, d < D, ACC)
        products += x * load(row_ptrs[:, None], d * STRIDE, exists[:, None] & (d < D), ACC)
    return tl.sum(products, axis=1)


@jit
def gemv_kernel(
    x_ptrs: tl.tuple,
    weight_ptrs: tl.tuple,
    y_ptrs: tl.tuple,
    B: tl.constexpr,
    D: tl.constexpr,
    M: tl.constexpr,
    M_STRIDES: tl.constexpr,
    D_STRIDES: tl.constexpr,
    SQUARED_RELU: tl.constexpr,
    BM: tl.constexpr,
    BD: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    b, block = program % B, program // B
    for j in tl.static_range(len(weight_ptrs)):
        if (block >= 0) & (block * BM < M[j]):
            m = block * BM + tl.arange(0, BM)
            row_ptrs = weight_ptrs[j] + m * M_STRIDES[j]
            y = rows_times_vector(row_ptrs, m < M[j], x_ptrs[j] + b * D, D, D_STRIDES[j], BD, ACC)
            if SQUARED_RELU:
                y = tl.where(y < 0, 0, y * y)
            tl.store(y_ptrs[j] + b * M[j] + m, y, mask=m < M[j])
        block -= (M[j] + BM - 1) // BM


GEMV_ROWS, GEMV_WARPS, MOST_SEQUENCES_FOR_GEMV = 4, 4, 2


class Map(NamedTuple):
    x: Tensor  # [B, D], and contiguous
    weight: Tensor  # [M, D]


def by_gemv(*maps: Map, with_squared_relu: bool = False) -> Sequence[Tensor]:
    xs, weights = zip(*maps, strict=True)
    (B, D), M = xs[0].shape, tuple(len(each) for each in weights)
    ys = tuple(xs[0].new_empty(B, size) for size in M)
    strides = zip(*(each.stride() for each in weights), strict=True)
    BD = min(next_power_of_2(D), 256 * GEMV_WARPS)  # eight neighbouring weights for each thread
    grid = (B * sum(cdiv(size, GEMV_ROWS) for size in M),)
    constants = B, D, M, *strides, with_squared_relu, GEMV_ROWS, BD, accumulator(xs[0].dtype)
    gemv_kernel[grid](xs, weights, ys, *constants, num_warps=GEMV_WARPS)
    return ys


def by_matmuls(*maps: Map, with_squared_relu: bool = False) -> Sequence[Tensor]:
    ys = [nn.functional.linear(each.x, each.weight) for each in maps]
    return [squared_relu(y) for y in ys] if with_squared_relu else ys

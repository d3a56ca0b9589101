# Extracted from chapters/6_models/03_rwkv7_decoding.py. Edit there, and run `fla-book extract`.
"""Several matrices times their vectors, in one launch."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

from fla_book.ops.common.memory import load
from fla_book.ops.layers.squared_relu import squared_relu
from fla_book.runtime import accumulator, cdiv, jit, matmul_dtype, next_power_of_2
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
    n, tile = program % B, program // B
    for j in tl.static_range(len(weight_ptrs)):
        if (tile >= 0) & (tile * BM < M[j]):
            m = tile * BM + tl.arange(0, BM)
            row_ptrs = weight_ptrs[j] + m * M_STRIDES[j]
            y = rows_times_vector(row_ptrs, m < M[j], x_ptrs[j] + n * D, D, D_STRIDES[j], BD, ACC)
            if SQUARED_RELU:
                y = tl.where(y < 0, 0, y * y)
            tl.store(y_ptrs[j] + n * M[j] + m, y, mask=m < M[j])
        tile -= (M[j] + BM - 1) // BM


class Map(NamedTuple):
    x: Tensor  # [B, D], and contiguous
    weight: Tensor  # [M, D]


def by_gemv(*maps: Map, with_squared_relu: bool = False) -> Sequence[Tensor]:
    xs, weights = zip(*maps, strict=True)
    (B, D), M = xs[0].shape, tuple(len(each) for each in weights)
    ys = tuple(xs[0].new_empty(B, size, dtype=matmul_dtype(xs[0])) for size in M)
    m_strides, d_strides = zip(*(each.stride() for each in weights), strict=True)
    BM, BD = 4, min(next_power_of_2(D), 1024)  # each of 128 threads loads eight neighbouring weights
    grid, ACC = (B * sum(cdiv(size, BM) for size in M),), accumulator(xs[0].dtype)
    gemv_kernel[grid](xs, weights, ys, B, D, M, m_strides, d_strides, with_squared_relu, BM, BD, ACC, num_warps=4)
    return ys


def by_matmuls(*maps: Map, with_squared_relu: bool = False) -> Sequence[Tensor]:
    ys = [nn.functional.linear(each.x, each.weight) for each in maps]
    return [squared_relu(y) for y in ys] if with_squared_relu else ys

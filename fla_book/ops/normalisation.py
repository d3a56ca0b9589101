# Extracted from chapters/08_normalisation.py. Edit there, and run `fla-book extract`.
"""Normalisation: references, kernels and operators."""

from typing import NamedTuple

from torch import Tensor

from fla_book.ops.global_cumsum import sum_rows
from fla_book.runtime import accumulator, cdiv, jit, multiprocessors, next_power_of_2
from fla_book.runtime.stand_ins import tl


def norm_ref(r: Tensor, w: Tensor, b: Tensor | None, eps: float, rms: bool) -> Tensor:
    c = r if rms else r - r.mean(-1, keepdim=True)
    n = c * (c.square().mean(-1, keepdim=True) + eps).rsqrt()
    return w * n if b is None else w * n + b


@jit
def row_mean(tile: tl.tensor, D: tl.constexpr) -> tl.tensor:
    return tl.sum(tile, axis=1, keep_dims=True) / D


@jit
def normalise(
    r: tl.tensor, in_row: tl.tensor, eps: tl.tensor, D: tl.constexpr, RMS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    mean = tl.zeros([r.shape[0], 1], r.dtype) if RMS else row_mean(r, D)
    c = tl.where(in_row, r - mean, 0)
    s = 1 / tl.sqrt(row_mean(c * c, D) + eps.to(r.dtype))
    return s * c, mean, s


@jit
def normalise_backward(n: tl.tensor, dn: tl.tensor, s: tl.tensor, D: tl.constexpr, RMS: tl.constexpr) -> tl.tensor:
    dr = dn - n * row_mean(n * dn, D)
    if not RMS:
        dr -= row_mean(dn, D)
    return s * dr


@jit
def store_partial(partials_ptr: tl.tensor, sums: tl.tensor, d: tl.tensor, D: tl.constexpr) -> None:
    if partials_ptr is not None:
        row = tl.program_id(0).to(tl.int64)
        tl.store(partials_ptr + row * D + d, tl.sum(sums, axis=0, keep_dims=True), mask=d < D)


def count_programs(x: Tensor, tiles: int, per_multiprocessor: int) -> int:
    return min(tiles, per_multiprocessor * multiprocessors(x))


@jit(do_not_specialize=["P"])
def sum_partials_kernel(
    partials_ptr: tl.tensor, total_ptr: tl.tensor, P: tl.int64, D: tl.constexpr, BD: tl.constexpr, ACC: tl.constexpr
) -> None:
    d = tl.program_id(0).to(tl.int64) * BD + tl.arange(0, BD)
    tl.store(total_ptr + d, sum_rows(partials_ptr, 0, P, d, D, 4096 // BD, ACC), mask=d < D)


def sum_partials(partials: Tensor, total: Tensor) -> Tensor:
    """Write the sum of `[P, D]` partial sums to the `[D]` tensor `total`, with the same bits on every run."""
    P, D = partials.shape
    BD = min(max(16, next_power_of_2(D) // 32), 128)
    sum_partials_kernel[(cdiv(D, BD),)](partials, total, P, D, BD, accumulator(partials.dtype))
    return total


PREFETCH_BYTES = 48 * 1024

# Elements in a tile; warps forward; then warps, stages and programs for each multiprocessor backward.
TILES = (
    (1024, 4, 4, 3, 3),
    (2048, 4, 2, 3, 2),
    (4096, 8, 8, 3, 1),
    (8192, 8, 8, 1, 1),
    (16384, 16, 16, 1, 1),
)


class Tile(NamedTuple):
    BT: int
    BD: int
    forward_warps: int
    backward_warps: int
    stages: int
    per_multiprocessor: int


def choose_tile(D: int, bytes_per_element: int = 1) -> Tile:
    """`bytes_per_element` counts all the tensors that the backward reads."""
    BD = next_power_of_2(D)
    size, forward_warps, backward_warps, stages, programs = next(row for row in TILES if row[0] >= BD)
    stages = min(stages, 1 + PREFETCH_BYTES // (size * bytes_per_element))
    return Tile(size // BD, BD, forward_warps, backward_warps, stages, programs)

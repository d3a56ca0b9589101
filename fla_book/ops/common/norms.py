# Extracted from chapters/5_layers_and_losses/02_normalisation.py. Edit there, and run `fla-book extract`.
"""The layer norm and RMS norm of a tile's rows, and the tiles for them."""

from typing import NamedTuple

from torch import Tensor

from fla_book.runtime import jit, next_power_of_2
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


PREFETCH_BYTES = 48 * 1024

# Elements in a tile; warps forward; then warps, stages and programs for each SM backward.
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
    per_sm: int


def choose_tile(D: int, bytes_per_element: int = 1) -> Tile:
    """`bytes_per_element` counts all the tensors that the backward reads."""
    BD = next_power_of_2(D)
    size, forward_warps, backward_warps, stages, programs = next(row for row in TILES if row[0] >= BD)
    stages = min(stages, 1 + PREFETCH_BYTES // (size * bytes_per_element))
    return Tile(size // BD, BD, forward_warps, backward_warps, stages, programs)

# Extracted from chapters/5_layers_and_losses/08_mixing.py. Edit there, and run `fla-book extract`.
"""Tiles and grids for elementwise kernels that have a parameter for each feature."""

from torch import Tensor

from fla_book.ops.common.reductions import count_programs
from fla_book.runtime import accumulator_dtype, next_power_of_2

TILE = 1024


def strip_tile(D: int, elements: int = TILE) -> tuple[int, int]:
    BD = min(next_power_of_2(D), TILE)
    return elements // BD, BD


def strip_grid(x: Tensor, tiles: int, strips: int, per_sm: int = 3) -> tuple[int, int]:
    """P programs for each strip: as many in all as the GPU holds at once."""
    return max(count_programs(x, tiles * strips, per_sm) // max(strips, 1), 1), strips


def stages_for(*tensors: Tensor) -> int:
    return 1 + 4 // max(each.itemsize for each in tensors)


def allocate_partials(total: Tensor, P: int) -> Tensor:
    return total.new_empty(P, total.numel(), dtype=accumulator_dtype(total.dtype))

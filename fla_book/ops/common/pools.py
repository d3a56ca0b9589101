# Extracted from chapters/2_linear_attention/10_gla_operators.py. Edit there, and run `fla-book extract`.
"""A server's pool of states, whose rows are updated in place."""

from typing import Any, NamedTuple

from torch import Tensor

from fla_book.runtime import INDICES, check_indices, jit, require_tensor
from fla_book.runtime.stand_ins import tl


class Pool(NamedTuple):
    indices: Any
    rows: Any
    stride: Any  # from one row to the next


def open_pool(states: Tensor, indices: Tensor, name: str = "state_indices") -> Pool:
    check_indices(name, indices, states.shape[0])
    return Pool(indices.contiguous(), states.shape[0], states.stride(0))


@jit
def pool_row(pool: Pool, n: tl.tensor) -> tl.tensor:
    """Sequence n's. It is negative for padding, and for an index beyond the pool."""
    row = tl.load(pool.indices + n).to(tl.int64)
    return tl.where(row < pool.rows, row, -1)


@jit
def clear_rows(
    ptr: tl.tensor, at: tl.tensor, inside: tl.tensor, first: tl.tensor, stop: tl.tensor, WIDTH: tl.constexpr
) -> None:
    if ptr is not None:
        for token in range(first, stop):
            tl.store(ptr + tl.cast(token, tl.int64) * WIDTH + at, 0, mask=inside)


def require_pool(
    pool: Any, indices: Any, N: int, row: Any, like: Tensor, names: tuple[str, str] = ("state_pool", "state_indices")
) -> None:
    """For N sequences, each of which has a state of the shape `row`."""
    pool_name, indices_name = names
    require_tensor(pool_name, pool, device=like.device)
    require_tensor(indices_name, indices, dtypes=INDICES, device=like.device)
    if pool.shape[1:] != row:
        raise ValueError(f"{pool_name} has shape {list(pool.shape)}; expected rows of shape {list(row)}")
    if indices.shape != (N,):
        raise ValueError(f"{indices_name} has shape {list(indices.shape)}; expected [{N}], an index for each sequence")
    if not (pool.is_contiguous() or (pool[0].is_contiguous() and pool.stride(0) >= pool[0].numel())):
        raise ValueError(f"{pool_name} has strides {list(pool.stride())}; expected contiguous rows that do not overlap")


def has_pool(pool: Tensor | None, indices: Tensor | None, initial: Tensor | None) -> bool:
    if pool is None and indices is None:
        return False
    if initial is not None:
        raise ValueError("initial_state is given with state_pool or state_indices; expected one or the other")
    return True

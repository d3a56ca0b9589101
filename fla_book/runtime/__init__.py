"""What every operator stands on: launching on a CPU or GPU, registration with PyTorch, and argument checks."""

from fla_book.runtime.arguments import (
    COPYABLE,
    FLOATS,
    INDICES,
    LARGEST_SIZE,
    require_choice,
    require_cu_seqlens,
    require_flag,
    require_integer,
    require_number,
    require_number_or_none,
    require_sequences,
    require_shape,
    require_tensor,
)
from fla_book.runtime.contents import check_bounds, check_labels, may_read, read_lengths, set_debug, unknown_size
from fla_book.runtime.host import (
    accumulator,
    accumulator_dtype,
    allocate,
    allocate_gradients,
    cdiv,
    contiguous,
    multiprocessors,
    next_power_of_2,
    unless_empty,
)
from fla_book.runtime.kernel import is_traced, jit, recorded_launches
from fla_book.runtime.modes import is_eager, notices_overwriting, require_prepared, wants_gradient
from fla_book.runtime.products import multiply
from fla_book.runtime.ranks import gather_ranks, group_name, rank_and_count, sum_over_ranks
from fla_book.runtime.registration import Call, operator

__all__ = [
    "COPYABLE",
    "Call",
    "FLOATS",
    "INDICES",
    "LARGEST_SIZE",
    "accumulator",
    "accumulator_dtype",
    "allocate",
    "allocate_gradients",
    "cdiv",
    "check_bounds",
    "check_labels",
    "contiguous",
    "gather_ranks",
    "group_name",
    "is_eager",
    "is_traced",
    "jit",
    "may_read",
    "multiply",
    "multiprocessors",
    "next_power_of_2",
    "notices_overwriting",
    "operator",
    "rank_and_count",
    "read_lengths",
    "recorded_launches",
    "require_choice",
    "require_cu_seqlens",
    "require_flag",
    "require_integer",
    "require_number",
    "require_number_or_none",
    "require_prepared",
    "require_sequences",
    "require_shape",
    "require_tensor",
    "set_debug",
    "sum_over_ranks",
    "unknown_size",
    "unless_empty",
    "wants_gradient",
]

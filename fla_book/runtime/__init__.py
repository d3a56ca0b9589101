"""What every operator stands on: launching on a CPU or GPU, registration with PyTorch, and argument checks."""

from fla_book.runtime.ahead import compile_ahead
from fla_book.runtime.arguments import (
    COPYABLE,
    FLOATS,
    INDICES,
    LARGEST_SIZE,
    require_choice,
    require_cu_seqlens,
    require_flag,
    require_flags,
    require_integer,
    require_number,
    require_sequences,
    require_shape,
    require_tensor,
)
from fla_book.runtime.contents import (
    check_bounds,
    check_indices,
    check_labels,
    may_read,
    read_lengths,
    set_debug,
    unknown_size,
)
from fla_book.runtime.drafts import StrPath, drafts_of, write_files
from fla_book.runtime.halos import with_halo
from fla_book.runtime.host import (
    accumulator,
    accumulator_dtype,
    all_contiguous,
    allocate,
    allocate_gradients,
    architecture,
    cdiv,
    contiguous,
    count_sms,
    in_dtype_of,
    next_power_of_2,
    unless_empty,
)
from fla_book.runtime.in_place import pool_operator
from fla_book.runtime.kernel import has_data, is_traced, jit, recorded_launches
from fla_book.runtime.matmuls import multiply
from fla_book.runtime.modes import (
    hides_overwriting,
    is_eager,
    matmul_dtype,
    notices_overwriting,
    require_prepared,
    wants_gradient,
)
from fla_book.runtime.ranks import gather_ranks, group_name, rank_and_count, sum_over_ranks
from fla_book.runtime.registration import Call, operator
from fla_book.runtime.slices import group_of, sliced
from fla_book.runtime.storage import load_safely, save_atomically
from fla_book.runtime.streams import fetch, side_by_side
from fla_book.runtime.support import kernel_obstacle
from fla_book.runtime.wide_heads import LARGEST_HEAD, by_narrow_heads, count_parts, join_heads, share_among, split_heads

__all__ = [
    "COPYABLE",
    "FLOATS",
    "INDICES",
    "LARGEST_HEAD",
    "LARGEST_SIZE",
    "Call",
    "StrPath",
    "accumulator",
    "accumulator_dtype",
    "all_contiguous",
    "allocate",
    "allocate_gradients",
    "architecture",
    "by_narrow_heads",
    "cdiv",
    "check_bounds",
    "check_indices",
    "check_labels",
    "compile_ahead",
    "contiguous",
    "count_parts",
    "count_sms",
    "drafts_of",
    "fetch",
    "gather_ranks",
    "group_name",
    "group_of",
    "has_data",
    "hides_overwriting",
    "in_dtype_of",
    "is_eager",
    "is_traced",
    "jit",
    "join_heads",
    "kernel_obstacle",
    "load_safely",
    "matmul_dtype",
    "may_read",
    "multiply",
    "next_power_of_2",
    "notices_overwriting",
    "operator",
    "pool_operator",
    "rank_and_count",
    "read_lengths",
    "recorded_launches",
    "require_choice",
    "require_cu_seqlens",
    "require_flag",
    "require_flags",
    "require_integer",
    "require_number",
    "require_prepared",
    "require_sequences",
    "require_shape",
    "require_tensor",
    "save_atomically",
    "set_debug",
    "share_among",
    "side_by_side",
    "sliced",
    "split_heads",
    "sum_over_ranks",
    "unknown_size",
    "unless_empty",
    "wants_gradient",
    "with_halo",
    "write_files",
]

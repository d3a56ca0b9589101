# Extracted from chapters/4_dplr/04_segments.py. Edit there, and run `fla-book extract`.
"""For checks and benchmarks. Cutting long sequences into segments that run side by side, for any rule."""

import functools
from typing import Any

from fla_book import lab
from fla_book.checks.common.inputs import BF16
from fla_book.checks.recurrences.dplr.forward import dplr_forward, dplr_inputs, dplr_workload, rwkv7_speed_inputs
from fla_book.checks.recurrences.linear.forward import assert_outputs_match
from fla_book.ops.recurrences.dplr.reference import chunk_rwkv7_ref
from fla_book.ops.recurrences.segments import carry_in_stretches, cut

segmented_forward = functools.partial(dplr_forward, carry=carry_in_stretches)


@lab.check(
    lab.case(shape=(2, 40, 1, 8, 5), segment=16),
    lab.case(shape=(1, 32, 2, 6, 4), segment=16),
    lab.case(shape=(1, 70, 1, 12, 4), segment=32, lengths=[0, 3, 65, 0, 2], initial_state=None),
    lab.full_size(shape=(1, 32768, 16, 64, 64), dtype=BF16, lower_bound=-0.61, segment=None),
    lab.full_size(shape=(1, 20000, 2, 64, 64), lengths=[15000, 0, 5000], segment=None),
)
def segments_match_reference(segment: int | None, **options: Any) -> None:
    assert_outputs_match(functools.partial(segmented_forward, segment=segment), chunk_rwkv7_ref, dplr_inputs(**options))


@lab.check()
def segments_leave_the_tail_out() -> None:
    assert cut(lab.randn(1, 40, 1, 1), lab.bounds_of([20]), 16).tolist() == [0, 16, 20, 20]


@lab.benchmark("The DPLR rule, forward, B × 32,768 × 4 × 64", sizes=[1, 2, 4, 8, 12, 16, 32, 64])
def stretch_speed(B: int = 4) -> lab.Workload:
    alternatives: Any = {"whole": dplr_forward, "always cut": functools.partial(segmented_forward, segment=2048)}
    return dplr_workload(segmented_forward, rwkv7_speed_inputs(B, 32768, H=4), alternatives=alternatives)

# Extracted from chapters/2_linear_attention/05_segments.py. Edit there, and run `fla-book extract`.
"""For checks and benchmarks. Plans: cutting long sequences into segments that run side by side, and joining them."""

import functools
from typing import Any

from torch import Tensor

from fla_book import lab
from fla_book.checks.recurrences.linear.forward import assert_outputs_match, attention_inputs, by_chunks, linear_chunk
from fla_book.checks.recurrences.linear.forward import speed_inputs
from fla_book.ops.recurrences.arguments import default_scale
from fla_book.ops.recurrences.driver import Chain, Outputs, plan_chunks, run_chunks
from fla_book.ops.recurrences.linear.forward import LinearInputs, linear_chain
from fla_book.ops.recurrences.linear.reference import chunk_simple_gla_ref
from fla_book.ops.recurrences.segments import Plan, cut
from fla_book.ops.recurrences.states import allocate_outputs
from fla_book.runtime import unless_empty


def run_forward(chain: Chain, segment: int | None = None, **options: Any) -> tuple[Tensor, Tensor | None]:
    """The output and the final state of any chain. It takes the states and bounds of `chunk_simple_gla`."""
    cu_seqlens = options.get("cu_seqlens")
    o, final = allocate_outputs(chain.inputs.k, chain.inputs.v, cu_seqlens, options.get("output_final_state", False))
    into = Outputs(*unless_empty(o, final))
    run_chunks(chain, plan_chunks(chain, cu_seqlens, segment), initial=options.get("initial_state"), into=into)
    return o, into.final


def segmented_forward(q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, **options: Any) -> Any:
    return run_forward(linear_chain(LinearInputs(q, k, v, g), default_scale(None, k.shape[3])), **options)


@lab.check(
    lab.case(shape=(2, 70, 1, 8, 5), segment=32),
    lab.case(shape=(1, 64, 2, 6, 4), segment=32),
    lab.case(shape=(2, 40, 2, 70, 18), segment=16),
    lab.case(shape=(1, 50, 1, 70, 4), segment=16, lengths=[0, 3, 47]),
    lab.case(shape=(1, 20, 1, 70, 4), segment=16, initial_state=None),
    lab.case(shape=(1, 135, 1, 12, 4), segment=64, lengths=[0, 3, 130, 0, 2]),
    lab.full_size(shape=(1, 20000, 2, 64, 64), lengths=[15000, 0, 5000], segment=None),
)
def segments_match_reference(segment: int | None, shape: Any, lengths: Any = None, **changes: Any) -> None:
    function = functools.partial(segmented_forward, segment=segment)
    assert_outputs_match(function, chunk_simple_gla_ref, attention_inputs(shape, lengths=lengths) | changes)


@lab.check()
def segments_leave_the_tail_out() -> None:
    bounds: Any = cut(Plan(lab.randn(1, 40, 1, 1), lab.bounds_of([20])), 16).cu_seqlens
    assert bounds.tolist() == [0, 16, 20, 20]


BATCHES = [1, 2, 4, 8, 12, 16, 32, 64]


def whole_or_cut(function: Any) -> dict[str, Any]:
    return {"whole": functools.partial(function, segment=0), "always cut": functools.partial(function, segment=2048)}


@lab.benchmark("Linear attention with a decay, forward, B × 32,768 × 2 × 128", sizes=BATCHES)
def linear_segments_speed(B: int = 4) -> lab.Workload:
    inputs = speed_inputs(32768, packed=False, gated=True, B=B, H=2)
    reference, alternatives = functools.partial(by_chunks, linear_chunk), whole_or_cut(segmented_forward)
    return lab.Workload(segmented_forward, reference, inputs, 4 * inputs["v"].nbytes, alternatives=alternatives)

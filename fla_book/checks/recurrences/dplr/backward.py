# Extracted from chapters/4_dplr/06_dplr_backward.py. Edit there, and run `fla-book extract`.
"""For checks and benchmarks. The DPLR rule's chunked backward pass."""

import functools
from typing import Any

import torch
from torch import Tensor

from fla_book import lab
from fla_book.checks.common.inputs import BF16, FP16
from fla_book.checks.recurrences.dplr.forward import DPLR_DECAYS, by_steps, dplr_inputs, dplr_workload
from fla_book.checks.recurrences.dplr.forward import rwkv7_speed_inputs
from fla_book.checks.recurrences.linear.backward import assert_gradients_match
from fla_book.checks.recurrences.linear.forward import with_decays
from fla_book.ops.recurrences.dplr.backward import dplr
from fla_book.ops.recurrences.dplr.forward import Dplr, limit_and_hint
from fla_book.ops.recurrences.dplr.reference import chunk_rwkv7_ref


def with_options(r: Tensor, w: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, **others: Any) -> Any:
    """`chunk_rwkv7`, which also takes the fields of `Dplr`."""
    keep_final = others.get("output_final_state", False)
    options = Dplr(1.0, *limit_and_hint(others.get("lower_bound")), keep_final, saving=True)
    options = options._replace(**{name: others[name] for name in Dplr._fields if name in others})
    o, final, *_ = dplr(r, k, v, a, b, w, others.get("initial_state"), others.get("cu_seqlens"), options)
    return o, final if keep_final else None


@lab.check(
    lab.case(shape=(2, 20, 1, 20, 7), scale=0.3),
    lab.case(shape=(1, 70, 1, 64, 64), dtype=BF16, lower_bound=-0.61),
    lab.case(shape=(2, 35, 1, 8, 3), segment=16),
    lab.case(shape=(1, 40, 1, 64, 64), dtype=BF16, lower_bound=-0.61, segment=32),
    lab.case(shape=(1, 20, 2, 6, 4), lengths=[17, 0, 3]),
    lab.case(shape=(1, 38, 1, 6, 4), lengths=[0, 3, 33, 0, 2], segment=16),
)
def dplr_matches_reference(segment: int = 0, **options: Any) -> None:
    assert_gradients_match(functools.partial(with_options, segment=segment), chunk_rwkv7_ref, dplr_inputs(**options))


@lab.check(*(lab.case(kind=kind) for kind in range(len(DPLR_DECAYS))))
def dplr_takes_any_decay(kind: int) -> None:
    inputs = with_decays(dplr_inputs((1, 32, 1, 8, 5)), DPLR_DECAYS[kind], "w")
    assert_gradients_match(with_options, chunk_rwkv7_ref, inputs)


def assert_wholes_match(function: Any, inputs: dict[str, Any], tolerance: float) -> None:
    upstream = [torch.randn_like(inputs[name]) for name in ("v", "initial_state")]
    results = lab.evaluate(function, inputs, upstream)
    for name, exact in lab.evaluate_exactly(chunk_rwkv7_ref, inputs, upstream).items():
        lab.assert_close(results[name].double().flatten(), exact.flatten(), tolerance=tolerance, name=name)


@lab.check(
    *((lab.case if kind in (3, 5) else lab.full_size)(kind=kind) for kind in range(len(DPLR_DECAYS))),
    lab.case(kind=3, dtype=FP16),
)
def tuned_tiles_take_any_decay(kind: int, dtype: torch.dtype = BF16) -> None:
    inputs = with_decays(dplr_inputs((1, 64, 1, 64, 64), dtype), DPLR_DECAYS[kind], "w")
    assert_wholes_match(with_options, inputs, 2 * lab.TOLERANCES[dtype])


@lab.check(lab.case(K=16), lab.case(K=64))
def a_large_token_spares_the_others(K: int) -> None:
    inputs = with_decays(dplr_inputs((1, 32, 1, K, K), FP16), (-0.5,), "w")
    upstream = [torch.randn_like(inputs[name]) for name in ("v", "initial_state")]
    for each in (inputs["r"], inputs["k"], inputs["v"], upstream[0]):
        each[:, 0] *= 30
    ours = lab.evaluate(with_options, inputs, upstream)["gradient of w"]
    exact = lab.evaluate_exactly(chunk_rwkv7_ref, inputs, upstream)["gradient of w"]
    tolerance = 2 * lab.TOLERANCES[FP16] + 30**3 * 2**-23  # that token's terms cancel only to float32's last place
    lab.assert_close(ours.double().flatten(), exact.flatten(), tolerance=tolerance, name="dw")


@lab.check(lab.case(strength=1), lab.case(strength=20))
def dplr_passes_gradcheck(strength: float) -> None:
    inputs = dplr_inputs((1, 18, 1, 3, 2), torch.float64)
    lab.assert_gradcheck(with_options, **inputs | {"w": strength * inputs["w"]})


@lab.benchmark("The DPLR rule, forward and backward, 8 × T × 64 × 64", sizes=[256, 1024, 4096])
def dplr_backward_speed(T: int = 4096) -> lab.Workload:
    ladder: Any = {
        "token by token": by_steps,
        "by halves": functools.partial(with_options, limit=1.0, hinted=False),
        "+ one split": functools.partial(with_options, hinted=False),
    }
    return dplr_workload(with_options, rwkv7_speed_inputs(8, T), backward=True, alternatives=ladder)

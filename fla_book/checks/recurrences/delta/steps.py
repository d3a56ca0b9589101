# Extracted from chapters/3_delta_rules/04_conditioning.py. Edit there, and run `fla-book extract`.
"""For checks and benchmarks. Finding the ill-conditioned chunks, and taking them token by token."""

from typing import Any

import torch
from torch import Tensor

from fla_book import lab
from fla_book.checks.common.inputs import BF16, FP32
from fla_book.checks.recurrences.triangular.conditioning import PATTERNS, chunk_of_patterns
from fla_book.ops.recurrences.delta.factors import FACTORS, GAIN
from fla_book.ops.recurrences.delta.gates import DeltaInputs
from fla_book.ops.recurrences.delta.reference import chunk_gated_delta_rule_ref
from fla_book.ops.recurrences.delta.steps import delta_fwd_steps, next_ill_conditioned, nth_chunk
from fla_book.ops.recurrences.delta.wy import Delta, Prepared, allocate_wy, prepare_chunks, prepared_from
from fla_book.ops.recurrences.driver import Outputs
from fla_book.ops.recurrences.windows import span_of
from fla_book.runtime import jit
from fla_book.runtime.stand_ins import tl


@jit
def all_by_steps_kernel(
    prepared: tl.tuple, outputs: tl.tuple, T: tl.int32, H: tl.constexpr, K: tl.constexpr, C: tl.constexpr
) -> None:
    h, j = tl.program_id(0), tl.arange(0, K)
    span, St = span_of(0 * T, T, C), tl.zeros([K, K], tl.float32)
    for count in range(tl.cdiv(T, C)):
        St = delta_fwd_steps(St, prepared, outputs, nth_chunk(span, count, False), h, j, H, H, K, K)


def two_keys_in_turn(T: int, H: int, dtype: torch.dtype, beta: Any, g: Any = None) -> tuple[DeltaInputs, Prepared]:
    q, k = lab.randn(1, T, 1, 16, dtype=dtype), lab.randn(1, 2, 1, 16, dtype=dtype).repeat(1, T // 2, 1, 1)
    inputs = DeltaInputs(q, k, lab.randn(1, T, H, 16, dtype=dtype), g, beta)
    prepared = prepared_from(inputs, *allocate_wy(k, inputs.v))
    prepare_chunks(inputs, prepared, None, Delta(1.0, normalise=True))
    return inputs, prepared


@lab.check(lab.case(T=300, H=1, dtype=BF16, fades=False), lab.case(T=40, H=2, dtype=FP32, fades=True))
def steps_do_not_magnify(T: int, H: int, dtype: torch.dtype, fades: bool) -> None:
    g = -lab.randn(1, T, H).sigmoid() if fades else None
    inputs, prepared = two_keys_in_turn(T, H, dtype, torch.full((1, T, H), 2.0, device=lab.DEVICE), g)
    o = torch.empty_like(inputs.v)
    all_by_steps_kernel[(H,)](prepared, Outputs(o), T, H, 16, prepared.X.shape[3])
    arguments = inputs._asdict() | {"scale": 1.0, "use_qk_l2norm_in_kernel": True}
    (exact,) = lab.evaluate_exactly(chunk_gated_delta_rule_ref, arguments, None).values()
    lab.assert_close(o, exact, dtype=dtype)


@jit
def search_kernel(factors_ptr: tl.tensor, found_ptr: tl.tensor, T: tl.int32, REVERSE: tl.constexpr) -> None:
    done = tl.program_id(0)
    tl.store(found_ptr + done, next_ill_conditioned(factors_ptr, span_of(0 * T, T, 32), done, 0, 1, REVERSE))


@lab.check(lab.case(reverse=False, expected=[1, 1, 2, 5, 5]), lab.case(reverse=True, expected=[2, 2, 2, 3, 5]))
def the_search_finds_the_next(reverse: bool, expected: list[int]) -> None:
    beta = torch.tensor([1.49, 2, 2, 1, 1], device=lab.DEVICE).repeat_interleave(32)[:150].view(1, 150, 1)
    _, prepared = two_keys_in_turn(150, 1, BF16, beta)
    found = torch.empty(5, dtype=torch.int32, device=lab.DEVICE)
    search_kernel[(5,)](prepared.factors, found, 150, reverse)
    assert found.tolist() == expected


def gains_of_a_chunk(inputs: DeltaInputs, normalise: bool = True) -> Tensor:
    """One for each head."""
    prepared = prepared_from(inputs, *allocate_wy(inputs.k, inputs.v))
    prepare_chunks(inputs, prepared, None, Delta(1.0, normalise))
    return prepared.factors.view(inputs.v.shape[2], FACTORS.value, 32)[:, GAIN.value, 0]


@lab.check(lab.case(normalise=True), lab.case(normalise=False))
def kept_errors_are_found(normalise: bool) -> None:
    k, beta, g = chunk_of_patterns()
    k, v = k.to(BF16), lab.randn(1, 32, 10, 16, dtype=BF16)
    if not normalise:
        beta = beta / k.float().square().sum(3).repeat_interleave(5, dim=2)
    gains = gains_of_a_chunk(DeltaInputs(k, k, v, g, beta), normalise)
    assert (gains > 4).tolist() == [each.is_ill for each in PATTERNS]


@lab.check()
def the_last_of_many_heads_is_found() -> None:
    k, v = lab.randn(1, 32, 1, 64, dtype=BF16), lab.randn(1, 32, 17, 16, dtype=BF16)
    beta = torch.ones(1, 32, 17, device=lab.DEVICE)
    beta[..., -1] = 2
    gains = gains_of_a_chunk(DeltaInputs(k, k, v, None, beta))
    assert gains.isinf().tolist() == [False] * 16 + [True]


@lab.check()
def a_repeated_key_erases_only_once() -> None:
    k, beta = torch.eye(32, 64, device=lab.DEVICE), torch.full((1, 32, 1), 2.0, device=lab.DEVICE)
    k[7::8], beta[:, 7::8] = 0, 1
    k[7::8] = k.sum(0)
    k, v = k.to(BF16).view(1, 32, 1, 64), lab.randn(1, 32, 1, 16, dtype=BF16)
    assert gains_of_a_chunk(DeltaInputs(k, k, v, None, beta)).isinf()

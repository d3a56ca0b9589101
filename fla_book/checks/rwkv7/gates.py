# Extracted from chapters/5_layers_and_losses/12_rwkv7_gates.py. Edit there, and run `fla-book extract`.
"""For checks and benchmarks. The decay, the keys and the rate, from their logits."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fla_book import lab
from fla_book.checks.common.inputs import BF16, FP16, FP32
from fla_book.checks.rwkv7.mixing import VARIANTS, workload_of
from fla_book.ops.common.l2norm import l2norm
from fla_book.ops.rwkv7.gates import GATES_NAMES, LARGEST_DECAY, prepare_rwkv7, prepare_rwkv7_ref
from fla_book.ops.rwkv7.key_update import fused_k_rwkv7
from fla_book.ops.rwkv7.value_residual import blend_values, blend_values_ref

BLEND_NAMES = ("v", "v_first", "z"), ("v0",)
HEAD_CASES = (
    lab.case(shape=(2, 4, 3, 20), dtype=FP32, row_dtype=FP32),
    lab.case(shape=(3, 7, 256), dtype=BF16, row_dtype=FP32),
    lab.case(shape=(7, 2, 64), dtype=FP16, row_dtype=FP16, spread=4),
    lab.full_size(shape=(8, 4096, 12, 64), dtype=BF16, row_dtype=BF16),
    lab.full_size(shape=(3, 1001, 40, 64), dtype=BF16, row_dtype=FP32, spread=4),
    lab.full_size(shape=(65537, 3, 100), dtype=FP32, row_dtype=FP32),
)


def head_inputs(
    names: Any, shape: Sequence[int], dtype: torch.dtype, row_dtype: torch.dtype, spread: float = 1
) -> dict[str, Any]:
    of_tokens, of_rows = names
    tensors = {name: spread * lab.randn(*shape, dtype=dtype) for name in of_tokens}
    return tensors | {name: lab.randn(*shape[-2:], dtype=row_dtype) for name in of_rows}


@lab.check(*HEAD_CASES)
def gates_match_reference(**case: Any) -> None:
    lab.assert_matches_reference(prepare_rwkv7, prepare_rwkv7_ref, **head_inputs(GATES_NAMES, **case))
    lab.assert_matches_reference(blend_values, blend_values_ref, **head_inputs(BLEND_NAMES, **case))


@lab.check()
def gates_pass_gradcheck() -> None:
    lab.assert_gradcheck(prepare_rwkv7, **head_inputs(GATES_NAMES, (3, 2, 5), torch.float64, torch.float64))
    lab.assert_gradcheck(blend_values, **head_inputs(BLEND_NAMES, (3, 2, 5), torch.float64, torch.float64))


@lab.check(lab.case(size=1e-5), lab.case(size=0))
def short_keys_are_normalised(size: float, eps: float = 1e-24) -> None:
    inputs = head_inputs(GATES_NAMES, (3, 2, 16), FP32, FP32)
    inputs["k"] *= size
    _, _, a, _ = prepare_rwkv7(**inputs, eps=eps)
    lab.assert_close(-a, torch.nn.functional.normalize(inputs["k"] * inputs["k_k"], dim=-1))


def head_sample(names: Any, sample: lab.Sample) -> dict[str, Any]:
    of_tokens, of_rows = names
    tensors = {name: sample.tokens(sample.H, sample.D) for name in of_tokens}
    return tensors | {name: sample.parameter(sample.H, sample.D) for name in of_rows}


@lab.example(prepare_rwkv7, prepare_rwkv7_ref)
def gates_example(sample: lab.Sample) -> dict[str, Any]:
    return head_sample(GATES_NAMES, sample) | {"eps": 0.5}


@lab.example(blend_values, blend_values_ref)
def blend_example(sample: lab.Sample) -> dict[str, Any]:
    return head_sample(BLEND_NAMES, sample)


SIZES = [1024, 4096, 16384]


def gates_by_steps(k: Tensor, zw: Tensor, za: Tensor, w0: Tensor, a0: Tensor, k_k: Tensor, k_a: Tensor) -> Any:
    w, alpha, kappa = -LARGEST_DECAY * (zw + w0).sigmoid(), (za + a0).sigmoid(), l2norm(k * k_k, 1e-24)
    return w, fused_k_rwkv7(k.flatten(-2), alpha.flatten(-2), k_a.flatten()).view_as(k), -kappa, kappa * alpha


def blend_by_steps(v: Tensor, v_first: Tensor, z: Tensor, v0: Tensor) -> Tensor:
    return torch.lerp(v, v_first, (z + v0).sigmoid())


def head_workload(function: Any, reference: Any, by_steps: Any, names: Any, T: int, passes: int) -> lab.Workload:
    inputs = head_inputs(names, (32, T, 12, 64), BF16, BF16)
    compiled = {"torch.compile": torch.compile(reference, dynamic=False)}
    return workload_of(function, reference, inputs, passes, compiled, alternatives={"step by step": by_steps})


@lab.benchmark("RWKV-7's gates, forward and backward, 32 × T × 12 × 64", sizes=SIZES, variants=VARIANTS, decodes=True)
def prepare_speed(T: int = 4096) -> lab.Workload:
    return head_workload(prepare_rwkv7, prepare_rwkv7_ref, gates_by_steps, GATES_NAMES, T, 17)


@lab.benchmark("Value residual, forward and backward, 32 × T × 12 × 64", sizes=SIZES, variants=VARIANTS, decodes=True)
def blend_speed(T: int = 4096) -> lab.Workload:
    return head_workload(blend_values, blend_values_ref, blend_by_steps, BLEND_NAMES, T, 11)

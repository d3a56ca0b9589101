# Extracted from chapters/5_layers_and_losses/13_gated_group_norm.py. Edit there, and run `fla-book extract`.
"""For checks and benchmarks. The gated group norm."""

from typing import Any

import torch
from torch import Tensor, nn

from fla_book import lab
from fla_book.checks.common.inputs import FP32
from fla_book.checks.rwkv7.gates import HEAD_CASES, SIZES, head_inputs, head_sample, head_workload
from fla_book.checks.rwkv7.mixing import VARIANTS
from fla_book.ops.layers.add_norm import dropout_add_layer_norm
from fla_book.ops.rwkv7.group_norm import GROUP_NORM_NAMES, finish_rwkv7, finish_rwkv7_ref
from fla_book.ops.rwkv7.output_gate import gate_output_correction


@lab.check(*HEAD_CASES, lab.case(shape=(3, 2, 2), dtype=FP32, row_dtype=FP32, spread=0.03))
def group_norm_matches_reference(**case: Any) -> None:
    lab.assert_matches_reference(finish_rwkv7, finish_rwkv7_ref, **head_inputs(GROUP_NORM_NAMES, **case))


@lab.check()
def group_norm_passes_gradcheck() -> None:
    lab.assert_gradcheck(finish_rwkv7, **head_inputs(GROUP_NORM_NAMES, (3, 2, 5), torch.float64, torch.float64))


@lab.check()
def group_norm_matches_its_steps(eps: float = 64e-5) -> None:
    o, r, k, v, g, rho, gamma, beta = head_inputs(GROUP_NORM_NAMES, (1, 3, 2, 16), FP32, FP32).values()
    normed = nn.functional.group_norm(0.02 * o.view(3, 32), 2, gamma.flatten(), beta.flatten(), eps).view_as(o)
    lab.assert_close(
        finish_rwkv7(0.02 * o, r, k, v, g, rho, gamma, beta), gate_output_correction(normed, r, k, rho, v, g)
    )


@lab.example(finish_rwkv7, finish_rwkv7_ref)
def group_norm_example(sample: lab.Sample) -> dict[str, Any]:
    return head_sample(GROUP_NORM_NAMES, sample) | {"eps": 0.5}


def group_norm_by_steps(
    o: Tensor, r: Tensor, k: Tensor, v: Tensor, g: Tensor, r_k: Tensor, weight: Tensor, bias: Tensor, eps: float = 64e-5
) -> Tensor:
    n = dropout_add_layer_norm(o, None, o.new_ones(o.shape[-1]), None, 0.0, eps)
    return gate_output_correction(torch.addcmul(bias, n, weight), r, k, r_k, v, g)


@lab.benchmark("Gated group norm, forward and backward, 32 × T × 12 × 64", sizes=SIZES, variants=VARIANTS, decodes=True)
def finish_speed(T: int = 4096) -> lab.Workload:
    return head_workload(finish_rwkv7, finish_rwkv7_ref, group_norm_by_steps, GROUP_NORM_NAMES, T, 17)

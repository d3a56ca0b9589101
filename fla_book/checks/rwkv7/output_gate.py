# Extracted from chapters/5_layers_and_losses/09_keys_and_gates.py. Edit there, and run `fla-book extract`.
"""For checks and benchmarks. The output gate."""

from typing import Any

import torch

from fla_book import lab
from fla_book.checks.common.inputs import BF16, FP16, FP32
from fla_book.checks.rwkv7.mixing import SIZES, VARIANTS, workload_of
from fla_book.ops.rwkv7.key_update import fused_k_rwkv7, k_update_ref
from fla_book.ops.rwkv7.output_gate import gate_output_correction, gate_output_correction_ref


def key_inputs(shape: tuple[int, ...], dtype: torch.dtype) -> dict[str, Any]:
    k, a = lab.randn(*shape, dtype=dtype), lab.randn(*shape, dtype=dtype).sigmoid()
    return {"k": k, "a": a, "ka": lab.randn(shape[-1], dtype=dtype)}


def gate_inputs(shape: tuple[int, ...], dtype: torch.dtype) -> dict[str, Any]:
    B, T, H, K, V = shape
    key, joined = (B, T, H, K), (B, T, H * V)
    shapes = {"o": joined, "r": key, "k": key, "r_k": (H, K), "v": (B, T, H, V), "g": joined}
    return {name: lab.randn(*each, dtype=dtype) for name, each in shapes.items()}


@lab.check(
    lab.case(shape=(2, 37, 100), dtype=FP32),
    lab.case(shape=(1, 5, 1100), dtype=BF16),
    lab.full_size(shape=(8, 4096, 4096), dtype=BF16),
    lab.full_size(shape=(2, 65540, 101), dtype=FP32),
)
def key_update_matches_reference(shape: tuple[int, ...], dtype: torch.dtype) -> None:
    lab.assert_matches_reference(fused_k_rwkv7, k_update_ref, **key_inputs(shape, dtype))


@lab.check(
    lab.case(shape=(2, 5, 3, 20, 7), dtype=FP32),
    lab.case(shape=(1, 3, 7, 64, 256), dtype=BF16),
    lab.full_size(shape=(8, 4096, 64, 64, 64), dtype=BF16),
    lab.full_size(shape=(1, 65537, 2, 8, 8), dtype=FP32),
    lab.full_size(shape=(3, 1001, 12, 256, 100), dtype=FP16),
)
def gate_matches_reference(shape: tuple[int, ...], dtype: torch.dtype) -> None:
    lab.assert_matches_reference(gate_output_correction, gate_output_correction_ref, **gate_inputs(shape, dtype))


@lab.check()
def keys_and_gates_pass_gradcheck() -> None:
    lab.assert_gradcheck(fused_k_rwkv7, **key_inputs((2, 3, 5), torch.float64))
    lab.assert_gradcheck(gate_output_correction, **gate_inputs((1, 3, 2, 5, 3), torch.float64))


@lab.example(fused_k_rwkv7, k_update_ref)
def key_update_example(sample: lab.Sample) -> dict[str, Any]:
    D = sample.H * sample.D
    return {"k": sample.tokens(D), "a": sample.tokens(D), "ka": sample.parameter(*sample.choose((D,), (1, 1, D)))}


@lab.example(gate_output_correction, gate_output_correction_ref)
def gate_example(sample: lab.Sample) -> dict[str, Any]:
    H, V, K = sample.H, sample.D, sample.choose(sample.D, sample.D // 2 + 1)
    o, g = (sample.tokens(*sample.choose((H * V,), (H, V))) for _ in range(2))
    r, k, v = sample.tokens(H, K), sample.tokens(H, K), sample.tokens(H, V)
    return {"o": o, "r": r, "k": k, "r_k": sample.parameter(H, K), "v": v, "g": g}


@lab.benchmark(
    "Key update, forward and backward, 8 × T × 4096",
    sizes=SIZES,
    target=lab.NearFloor(1.12),
    variants=VARIANTS,
    decodes=True,
)
def key_update_speed(T: int = 4096) -> lab.Workload:
    peers = lab.installed_peer("fla.ops.rwkv7.fused_k_update", "fused_k_rwkv7") | lab.torch_peers(k_update_ref)
    return workload_of(fused_k_rwkv7, k_update_ref, key_inputs((8, T, 4096), BF16), passes=8, peers=peers)


@lab.benchmark(
    "Gate, forward and backward, 8 × T × 64 × 64",
    sizes=SIZES,
    target=lab.NearFloor(1.1),
    variants=VARIANTS,
    decodes=True,
)
def gate_speed(T: int = 4096) -> lab.Workload:
    inputs = gate_inputs((8, T, 64, 64, 64), BF16)
    fla = lab.installed_peer("fla.ops.rwkv7.gate_output_correction", "gate_output_correction")
    peers = fla | lab.torch_peers(gate_output_correction_ref)
    return workload_of(gate_output_correction, gate_output_correction_ref, inputs, passes=17, peers=peers)

# Extracted from chapters/4_dplr/01_dplr_recurrent.py. Edit there, and run `fla-book extract`.
"""For checks and benchmarks. The DPLR rule's forward pass, token by token."""

import functools
from typing import Any

import torch
from torch import Tensor

from fla_book import lab
from fla_book.checks.common.inputs import BF16, FP16, FP32
from fla_book.checks.recurrences.linear.forward import assert_outputs_match
from fla_book.ops.common.l2norm import l2norm_ref
from fla_book.ops.common.varlen import count_sequences
from fla_book.ops.recurrences.dplr.recurrent import Recurrent, Tuning, checked_recurrent, run_recurrent
from fla_book.ops.recurrences.dplr.reference import fused_mul_recurrent_rwkv7_ref
from fla_book.ops.recurrences.states import own_states
from fla_book.runtime import accumulator_dtype


def rwkv7_inputs(
    shape: tuple[int, ...], dtype: torch.dtype = FP32, lengths: list[int] | None = None, slowest: float = 1e-3
) -> dict[str, Any]:
    """The arguments of `fused_mul_recurrent_rwkv7`, for a shape of B, T, H, K, V."""
    B, T, H, K, V = shape
    r, w, k, kk, alpha = (lab.randn(B, T, H, K, dtype=dtype) for _ in range(5))
    v, cu_seqlens = lab.sequences((B, T, H, V), dtype, lengths)
    w = -0.6065 * w.sigmoid() * slowest ** torch.linspace(0, 1, K, dtype=dtype, device=lab.DEVICE)
    S = lab.randn(count_sequences(v, cu_seqlens), H, K, V, dtype=accumulator_dtype(dtype))
    tensors = {"r": r, "w": w, "k": k, "v": v, "kk": l2norm_ref(kk), "a": alpha.uniform_()}
    return tensors | {"initial_state": S, "output_final_state": True, "cu_seqlens": cu_seqlens}


def rwkv7_forward(r: Tensor, w: Tensor, k: Tensor, v: Tensor, kk: Tensor, a: Tensor, **options: Any) -> Any:
    """`fused_mul_recurrent_rwkv7`, so far without a backward pass."""
    keys = {"r": r, "k": k, "kk": kk, "a": a, "w": w}
    initial, cu_seqlens = options.get("initial_state"), options.get("cu_seqlens")
    asked = Recurrent(1.0, True, options.get("reverse", False), options.get("output_final_state", False))
    checked = checked_recurrent(keys, v, initial, cu_seqlens, asked)
    states = own_states(k, v, initial, cu_seqlens, checked.keep_final, v_first=False)
    o, final = run_recurrent(tuple(keys.values()), v, states, cu_seqlens, checked, options.get("tuning")), states.final
    return o, final if checked.keep_final else None


@lab.check(
    lab.case(shape=(2, 40, 2, 20, 7)),
    lab.case(shape=(3, 1, 2, 64, 64), dtype=BF16),
    lab.case(shape=(1, 9, 1, 256, 20), dtype=FP16, reverse=True),
    lab.case(shape=(1, 40, 2, 8, 12), lengths=[0, 16, 24, 0], reverse=True),
    lab.case(shape=(1, 3, 2, 8, 12), lengths=[0, 2, 1], initial_state=None),
    lab.full_size(shape=(8, 4096, 64, 64, 64), dtype=BF16),
    lab.full_size(shape=(256, 1, 64, 64, 64), dtype=BF16),
    *(
        lab.full_size(shape=(9, T, 3, K, V))
        for T in (1, 300)
        for K, V in [(16, 16), (128, 128), (256, 256), (100, 201)]
    ),
)
def recurrent_matches_reference(
    shape: tuple[int, ...], dtype: torch.dtype = FP32, lengths: list[int] | None = None, **changes: Any
) -> None:
    inputs = rwkv7_inputs(shape, dtype, lengths) | changes
    assert_outputs_match(rwkv7_forward, fused_mul_recurrent_rwkv7_ref, inputs, rounds_operands=False)


SIMPLER = {
    "four warps": Tuning(elements=4096, warps=4, stages=1),
    "one warp": Tuning(elements=2048, warps=1, stages=1),
    "pipelined": Tuning(elements=2048, warps=1, stages=4),
}


def recurrent_workload(inputs: dict[str, Any], states: int) -> lab.Workload:
    return lab.Workload(
        rwkv7_forward,
        fused_mul_recurrent_rwkv7_ref,
        inputs,
        least_bytes=7 * inputs["v"].nbytes + states,
        peers=lab.installed_peer("fla.ops.rwkv7.fused_recurrent", "fused_mul_recurrent_rwkv7"),
        alternatives={name: functools.partial(rwkv7_forward, tuning=each) for name, each in SIMPLER.items()},
    )


@lab.benchmark(
    "One decoding step, B × 1 × 64 × 64", sizes=[4, 16, 64, 256, 1024, 2560], target=lab.NearFloor(1.05), decodes=True
)
def decoding_speed(B: int = 256) -> lab.Workload:
    inputs = rwkv7_inputs((B, 1, 64, 64, 64), BF16, slowest=1)
    return recurrent_workload(inputs, 2 * inputs["initial_state"].nbytes)


@lab.benchmark(
    "The recurrence, forward, B × 4096 × 64 × 64",
    sizes=[1, 2, 4, 8, 16, 32],
    target=lab.FasterThan(2, "fla"),
    variants={"packed sequences": {"packed": True}, "an odd length": {"T": 4099}, "ten times the length": {"T": 40960}},
)
def walk_speed(B: int = 8, T: int = 4096, packed: bool = False) -> lab.Workload:
    shape, lengths = ((1, B * T, 64, 64, 64), lab.mixed_lengths(B * T)) if packed else ((B, T, 64, 64, 64), None)
    inputs = rwkv7_inputs(shape, BF16, lengths, slowest=1) | {"initial_state": None, "output_final_state": False}
    return recurrent_workload(inputs, 0)

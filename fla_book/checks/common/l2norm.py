# Extracted from chapters/1_triton/07_l2_norm.py. Edit there, and run `fla-book extract`.
"""For checks and benchmarks. The l2 norm."""

from typing import Any

import torch

from fla_book import lab
from fla_book.checks.common.inputs import BF16, FP16, FP32
from fla_book.ops.common.l2norm import l2norm, l2norm_ref


@lab.check(
    lab.case(shape=(2, 9, 3, 50), dtype=FP32, size=1),
    lab.case(shape=(3, 64), dtype=FP32, size=0),
    lab.case(shape=(3, 64), dtype=FP32, size=1e-4),
    lab.case(shape=(3, 64), dtype=FP16, size=300),
    lab.full_size(shape=(8, 4096, 64, 64), dtype=BF16, size=1),
    lab.full_size(shape=(99, 16384), dtype=FP32, size=1),
)
def l2norm_matches_reference(shape: tuple[int, ...], dtype: torch.dtype, size: float) -> None:
    lab.assert_matches_reference(l2norm, l2norm_ref, x=size * lab.randn(*shape, dtype=dtype))


@lab.check()
def l2norm_passes_gradcheck() -> None:
    lab.assert_gradcheck(l2norm, x=lab.randn(3, 5, dtype=torch.float64))


@lab.example(l2norm, l2norm_ref)
def l2norm_example(sample: lab.Sample) -> dict[str, Any]:
    return {"x": sample.tokens(sample.H, sample.D), "eps": 0.5}


@lab.benchmark(
    "l2norm, forward and backward, 8 × T × 64 × 64",
    sizes=[256, 1024, 4096, 16384],
    variants={"an odd length": {"T": 4099}, "ten times the length": {"T": 40960}},
    decodes=True,
)
def l2norm_speed(T: int = 4096) -> lab.Workload:
    x = lab.randn(8, T, 64, 64, dtype=BF16)
    peers = lab.installed_peer("fla.modules.norm.l2norm", "l2norm") | lab.torch_peers(l2norm_ref)
    return lab.Workload(l2norm, l2norm_ref, {"x": x}, least_bytes=5 * x.nbytes, backward=True, peers=peers)

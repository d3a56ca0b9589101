# Extracted from chapters/1_triton/05_global_cumsum.py. Edit there, and run `fla-book extract`.
"""For checks and benchmarks. Cumulative sums over whole sequences."""

import math
from typing import Any

import torch
from torch import Tensor

from fla_book import lab
from fla_book.checks.sequences.local_cumsum import assert_small_suffix_survives
from fla_book.ops.sequences.global_cumsum import chunk_global_cumsum, chunk_global_cumsum_ref, plan
from fla_book.ops.sequences.local_cumsum import chunk_local_cumsum


def sum_as_one_chunk(s: Tensor) -> Tensor:
    return chunk_local_cumsum(s, chunk_size=s.shape[1])


@lab.check(
    lab.case(shape=(2, 300, 3), cut=False),
    lab.case(shape=(1, 40, 2, 20), cut=False, lengths=[16, 24, 0, 0], dtype=torch.float16, output_dtype=None),
    lab.case(shape=(2, 3100, 32), cut=True, scale=-0.3),
    lab.case(shape=(1, 2100, 5, 7), cut=True, dtype=torch.bfloat16),
    lab.case(shape=(1, 5200, 32), cut=True, lengths=[1025, 0, 1024, 2128, 1023]),
    lab.full_size(shape=(8, 4096, 32, 128), cut=False),
    lab.full_size(shape=(9, 1001, 31, 125), cut=False, dtype=torch.bfloat16),
    lab.full_size(shape=(1, 32768, 32, 128), cut=False, lengths=[1, 20000, 0, 12767], dtype=torch.bfloat16),
    lab.full_size(shape=(1, 131072, 4, 64), cut=True),
    lab.full_size(shape=(4, 262144, 32), cut=True),
    lab.full_size(shape=(1, 1000003, 1), cut=True, lengths=[3, 900000, 100000]),
)
def global_cumsum_matches_reference(
    shape: tuple[int, ...],
    cut: bool,
    dtype: torch.dtype = torch.float32,
    lengths: list[int] | None = None,
    **options: Any,
) -> None:
    s, cu_seqlens = lab.sequences(shape, dtype, lengths)
    assert (plan(shape[0], shape[1], math.prod(shape[2:]), s.itemsize)[0] < shape[1]) == cut
    for reverse in (False, True):
        lab.assert_matches_reference(
            chunk_global_cumsum, chunk_global_cumsum_ref, s=s, reverse=reverse, cu_seqlens=cu_seqlens, **options
        )


@lab.check(lab.case(reverse=False), lab.case(reverse=True))
def global_cumsum_passes_gradcheck(reverse: bool) -> None:
    s, cu_seqlens = lab.sequences((1, 700, 17), torch.float64, [600, 100])
    lab.assert_gradcheck(chunk_global_cumsum, s=s, reverse=reverse, scale=0.1, cu_seqlens=cu_seqlens, output_dtype=None)


@lab.check(lab.case(ones=32), lab.case(ones=3000))
def global_cumsum_does_not_cancel(ones: int) -> None:
    assert_small_suffix_survives(lambda s: chunk_global_cumsum(s, reverse=True), ones, channels=32)


@lab.check()
def carry_keeps_small_totals() -> None:
    s = torch.full((1, 1024, 32), 3 / 128, device=lab.DEVICE)
    s[:, 0] = 1e8  # beside which float32 counts in eights, while a tile adds only three
    assert (chunk_global_cumsum(s)[:, -1].double() - s.double().sum(1)).abs().max() <= 9


@lab.example(chunk_global_cumsum, chunk_global_cumsum_ref)
def global_cumsum_example(sample: lab.Sample) -> dict[str, Any]:
    return {
        "s": sample.tokens(*sample.choose((sample.H, sample.D), (sample.H * sample.D,))),
        "reverse": sample.choose(False, True),
        "cu_seqlens": sample.cu_seqlens(),
        "scale": sample.choose(None, 0.3),
        "output_dtype": sample.choose(None, torch.promote_types(sample.dtype, torch.float32)),
    }


def global_workload(shape: tuple[int, ...], packed: bool) -> lab.Workload:
    s, cu_seqlens = lab.batch(shape, torch.float32, packed)
    return lab.Workload(
        chunk_global_cumsum,
        chunk_global_cumsum_ref,
        {"s": s, "cu_seqlens": cu_seqlens} if packed else {"s": s},
        least_bytes=2 * s.nbytes,
        peers=lab.installed_peer("fla.ops.utils", "chunk_global_cumsum") | lab.torch_peers(lambda s: s.cumsum(1)),
        alternatives={"one chunk": sum_as_one_chunk},
    )


@lab.benchmark(
    "Global sum, long: 1 × T × 4 × 64",
    sizes=[2048, 8192, 32768, 131072, 1310720],
    target=lab.FasterThan(6),
    variants={"packed sequences": {"packed": True}, "an odd length": {"T": 131101}},
)
def global_cumsum_long_speed(T: int = 131072, packed: bool = False) -> lab.Workload:
    return global_workload((1, T, 4, 64), packed)


@lab.benchmark(
    "Global sum, scalar: 4 × T × 32",
    sizes=[4096, 16384, 65536, 262144, 2621440],
    target=lab.FasterThan(6),
    variants={"packed sequences": {"packed": True}, "an odd length": {"T": 262147}},
)
def global_cumsum_scalar_speed(T: int = 262144, packed: bool = False) -> lab.Workload:
    return global_workload((4, T, 32), packed)


@lab.benchmark(
    "Global sum, wide: 8 × T × 32 × 128",
    sizes=[256, 1024, 4096, 16384, 40960],
    target=lab.NearFloor(1.1),
    variants={"packed sequences": {"packed": True}, "an odd length": {"T": 4099}},
)
def global_cumsum_wide_speed(T: int = 4096, packed: bool = False) -> lab.Workload:
    return global_workload((8, T, 32, 128), packed)

# Extracted from chapters/1_triton/04_local_cumsum.py. Edit there, and run `fla-book extract`.
"""For checks and benchmarks. Cumulative sums within chunks."""

import math
from typing import Any

import torch
from torch import Tensor

from fla_book import lab
from fla_book.ops.common.memory import slot_and_channels
from fla_book.ops.common.varlen import count_slots, find_chunk
from fla_book.ops.sequences.local_cumsum import chunk_local_cumsum, chunk_local_cumsum_ref, local_cumsum
from fla_book.runtime import cdiv, jit
from fla_book.runtime.stand_ins import tl


@jit
def token_by_token_kernel(
    x_ptr: tl.tensor, y_ptr: tl.tensor, N: tl.int64, T: tl.int64, C: tl.int64, M: tl.constexpr, BM: tl.constexpr
) -> None:
    slot, m = slot_and_channels(M, BM)
    _, _, start, end = find_chunk(slot, None, N, T, C)
    carry = tl.zeros([BM], tl.float32)
    for t in range(start, end):
        carry += tl.load(x_ptr + t * M + m, mask=m < M)
        tl.store(y_ptr + t * M + m, carry, mask=m < M)


def sum_token_by_token(g: Tensor, chunk_size: int) -> Tensor:
    y, M = g.new_empty(g.shape, dtype=torch.float32), math.prod(g.shape[2:])
    grid = (count_slots(g, None, chunk_size) * cdiv(M, 128),)
    token_by_token_kernel[grid](g, y, g.shape[0], g.shape[1], chunk_size, M, BM=128)
    return y


@lab.check(
    lab.case(shape=(2, 70, 3), C=16),
    lab.case(shape=(1, 150, 2, 70), C=100, scale=-0.3),
    lab.case(shape=(2, 5, 1), C=1),
    lab.case(shape=(1, 90, 2, 8), C=32, dtype=torch.bfloat16),
    lab.case(shape=(1, 90, 2, 8), C=32, dtype=torch.float16, output_dtype=None),
    lab.case(shape=(1, 256, 4), C=64, lengths=[128, 0, 128]),
    lab.case(shape=(1, 40, 2, 3), C=16, lengths=[0, 17, 23, 0, 0]),
    lab.full_size(shape=(8, 4096, 32, 128), C=64, dtype=torch.bfloat16),
    lab.full_size(shape=(1, 9000, 5, 100), C=128, lengths=[1, 4999, 0, 4000], dtype=torch.float16),
    lab.full_size(shape=(10923, 32, 6), C=16),
)
def local_cumsum_matches_reference(
    shape: tuple[int, ...], C: int, dtype: torch.dtype = torch.float32, lengths: list[int] | None = None, **options: Any
) -> None:
    g, cu_seqlens = lab.sequences(shape, dtype, lengths)
    arguments = {"g": g, "chunk_size": C, "cu_seqlens": cu_seqlens, **options}
    for reverse in (False, True):
        lab.assert_matches_reference(chunk_local_cumsum, chunk_local_cumsum_ref, reverse=reverse, **arguments)


@lab.check(lab.case(reverse=False), lab.case(reverse=True))
def local_cumsum_passes_gradcheck(reverse: bool) -> None:
    g, cu_seqlens = lab.sequences((1, 11, 2), torch.float64, [5, 6])
    lab.assert_gradcheck(
        chunk_local_cumsum, g=g, chunk_size=4, reverse=reverse, scale=0.1, cu_seqlens=cu_seqlens, output_dtype=None
    )


def assert_small_suffix_survives(reversed_sum: Any, ones: int = 32, channels: int = 1) -> None:
    x = torch.tensor([1e8] * 32 + [1.0] * ones, device=lab.DEVICE).view(1, -1, 1).expand(1, -1, channels)
    countdown = torch.arange(float(ones), 0, -1, device=lab.DEVICE)
    lab.assert_close(reversed_sum(x)[0, 32:, 0], countdown, tolerance=0)


@lab.check()
def local_cumsum_does_not_cancel() -> None:
    assert_small_suffix_survives(lambda x: chunk_local_cumsum(x, 64, reverse=True))


@lab.example(chunk_local_cumsum, chunk_local_cumsum_ref)
def local_cumsum_example(sample: lab.Sample) -> dict[str, Any]:
    return {
        "g": sample.tokens(*sample.choose((sample.H, sample.D), (sample.H * sample.D,))),
        "chunk_size": sample.choose(7, 64, 300),
        "reverse": sample.choose(False, True),
        "scale": sample.choose(None, 0.3),
        "cu_seqlens": sample.cu_seqlens(),
        "output_dtype": sample.choose(None, torch.promote_types(sample.dtype, torch.float32)),
    }


def sum_by_reshaping(g: Tensor, chunk_size: int) -> Tensor:
    return g.unflatten(1, (-1, chunk_size)).cumsum(2, dtype=torch.float32).flatten(1, 2)


@lab.benchmark(
    "Local cumulative sum, 8 × T × 32 × 128",
    sizes=[256, 1024, 4096, 16384, 40960],
    target=lab.NearFloor(1.1),
    variants={"packed sequences": {"packed": True}, "an odd length": {"T": 4099}},
)
def local_cumsum_speed(T: int = 4096, packed: bool = False) -> lab.Workload:
    g, cu_seqlens = lab.batch((8, T, 32, 128), torch.bfloat16, packed)
    return lab.Workload(
        chunk_local_cumsum,
        chunk_local_cumsum_ref,
        {"g": g, "chunk_size": 64} | ({"cu_seqlens": cu_seqlens} if packed else {}),
        least_bytes=6 * g.numel(),
        peers=lab.installed_peer("fla.ops.utils", "chunk_local_cumsum") | lab.torch_peers(sum_by_reshaping),
        alternatives={
            "token by token": sum_token_by_token,
            "four warps": lambda g, chunk_size: local_cumsum(g, None, chunk_size, False, 1.0, torch.float32, 4),
        },
    )

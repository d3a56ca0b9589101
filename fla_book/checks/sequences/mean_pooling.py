# Extracted from chapters/1_triton/06_mean_pooling.py. Edit there, and run `fla-book extract`.
"""For checks and benchmarks. The mean of each chunk."""

from typing import Any

import torch
from torch import Tensor

from fla_book import lab
from fla_book.ops.sequences.mean_pooling import first_rows, launch_pooling, mean_pooling, mean_pooling_ref, pool


@lab.check(
    lab.case(shape=(2, 70, 3), C=16),
    lab.case(shape=(2, 9, 2, 3), C=50),
    lab.case(shape=(1, 23, 3, 400), C=10, dtype=torch.bfloat16),
    lab.case(shape=(1, 256, 2, 8), C=64, lengths=[128, 0, 128], dtype=torch.float16),
    lab.case(shape=(1, 40, 2, 3), C=16, lengths=[0, 17, 23, 0, 0]),
    lab.case(shape=(1, 21, 2), C=4, lengths=[9, *[0] * 256, 12]),
    lab.full_size(shape=(8, 8192, 32, 128), C=64, dtype=torch.bfloat16),
    lab.full_size(shape=(1, 44850, 5, 100), C=48, lengths=range(300)),
)
def mean_pooling_matches_reference(
    shape: tuple[int, ...], C: int, dtype: torch.dtype = torch.float32, lengths: list[int] | None = None
) -> None:
    x, cu_seqlens = lab.sequences(shape, dtype, lengths)
    lab.assert_matches_reference(mean_pooling, mean_pooling_ref, x=x, chunk_size=C, cu_seqlens=cu_seqlens)


@lab.check(lab.case(lengths=None), lab.case(lengths=[5, 0, 6]))
def mean_pooling_passes_gradcheck(lengths: list[int] | None) -> None:
    x, cu_seqlens = lab.sequences((1, 11, 2, 2), torch.float64, lengths)
    lab.assert_gradcheck(mean_pooling, x=x, chunk_size=4, cu_seqlens=cu_seqlens)


@lab.check()
def pooling_keeps_to_its_rows() -> None:
    x, cu_seqlens = lab.sequences((1, 6, 3), lengths=[6, 0])
    y, rows = torch.empty_like(x[:, :2]), first_rows(cu_seqlens, 4)
    launch_pooling(x, y, cu_seqlens, rows, 4, 64, backward=False)
    lab.assert_close(y, mean_pooling_ref(x, 4))
    launch_pooling(x, y, cu_seqlens, lab.bounds_of([99, 0])[1:], 4, 64, backward=False)  # the interpreter would refuse


@lab.example(mean_pooling, mean_pooling_ref, reads_bounds=lambda arguments: arguments["cu_seqlens"] is not None)
def mean_pooling_example(sample: lab.Sample) -> dict[str, Any]:
    x = sample.tokens(*sample.choose((sample.H, sample.D), (sample.H * sample.D,)))
    return {"x": x, "chunk_size": sample.choose(7, 64, 300), "cu_seqlens": sample.cu_seqlens()}


def pool_by_reshaping(x: Tensor, chunk_size: int) -> Tensor:
    return x.unflatten(1, (-1, chunk_size)).mean(2)


@lab.benchmark(
    "Mean pooling, forward and backward, 8 × T × 32 × 128",
    sizes=[512, 2048, 8192, 32768, 81920],
    target=lab.NearFloor(1.07),
    variants={"packed sequences": {"packed": True}, "an odd length": {"T": 8195}},
)
def mean_pooling_speed(T: int = 8192, packed: bool = False) -> lab.Workload:
    x, cu_seqlens = lab.batch((8, T, 32, 128), torch.bfloat16, packed)
    return lab.Workload(
        mean_pooling,
        mean_pooling_ref,
        {"x": x, "chunk_size": 64} | ({"cu_seqlens": cu_seqlens} if packed else {}),
        least_bytes=2 * (x.nbytes + x.nbytes // 64),
        backward=True,
        peers=lab.installed_peer("fla.ops.utils", "mean_pooling") | lab.torch_peers(pool_by_reshaping),
        alternatives={"64 channels": lambda x, chunk_size: pool(x, None, chunk_size, 64)},
    )

# Extracted from chapters/5_layers_and_losses/10_token_shift.py. Edit there, and run `fla-book extract`.
"""For checks and benchmarks. The token shift."""

from typing import Any

import torch
from torch import Tensor

from fla_book import lab
from fla_book.checks.common.inputs import BF16, FP16, FP32, in_pieces
from fla_book.ops.common.varlen import count_sequences
from fla_book.ops.layers.token_shift import token_shift, token_shift_ref


def shift_inputs(shape: tuple[int, ...], dtype: torch.dtype, lengths: list[int] | None) -> dict[str, Any]:
    x, cu_seqlens = lab.sequences(shape, dtype, lengths)
    return {"x": x, "cu_seqlens": cu_seqlens, "cache": lab.randn(count_sequences(x, cu_seqlens), shape[2], dtype=dtype)}


@lab.check(
    lab.case(shape=(2, 70, 100)),
    lab.case(shape=(2, 0, 5)),
    lab.case(shape=(3, 1, 1100), dtype=BF16),
    lab.case(shape=(1, 256, 64), lengths=[128, 0, 128], dtype=FP16),
    lab.case(shape=(1, 40, 600), lengths=[0, 16, 1, 23, 0, 0]),
    lab.case(shape=(1, 40, 600), lengths=[17, 0, 23], cache=None),
    lab.full_size(shape=(8, 4096, 4096), dtype=BF16),
    lab.full_size(shape=(2, 65540, 3)),
    lab.full_size(shape=(1, 44850, 768), lengths=range(300)),
)
def shift_matches_reference(
    shape: tuple[int, ...], dtype: torch.dtype = FP32, lengths: list[int] | None = None, **changes: Any
) -> None:
    inputs = shift_inputs(shape, dtype, lengths) | changes
    lab.assert_matches_reference(token_shift, token_shift_ref, **inputs, output_cache=True)


@lab.check(lab.case(lengths=None), lab.case(lengths=[5, 0, 6]))
def shift_passes_gradcheck(lengths: list[int] | None) -> None:
    lab.assert_gradcheck(token_shift, **shift_inputs((1, 11, 3), torch.float64, lengths), output_cache=True)


@lab.check()
def shift_streams() -> None:
    streamed, inputs = in_pieces(token_shift, [4, 1, 0, 6], ["x"], "cache"), shift_inputs((2, 11, 8), FP32, None)
    lab.assert_matches_reference(streamed, token_shift_ref, **inputs, output_cache=True)


@lab.example(token_shift, token_shift_ref)
def shift_example(sample: lab.Sample) -> dict[str, Any]:
    D = sample.H * sample.D
    cache = sample.choose(None, sample.per_sequence(D), sample.per_sequence(1, D))
    options = {"cu_seqlens": sample.cu_seqlens(), "cache": cache, "output_cache": sample.choose(False, True)}
    return {"x": sample.tokens(D)} | options


def shift_by_padding(x: Tensor) -> Tensor:
    return torch.nn.functional.pad(x, (0, 0, 1, -1)) - x


@lab.benchmark(
    "Token shift, forward and backward, 8 × T × 4096",
    sizes=[256, 1024, 4096, 16384, 40960],
    variants={"packed sequences": {"packed": True}, "an odd length": {"T": 4099}},
    decodes=True,
)
def shift_speed(T: int = 4096, packed: bool = False) -> lab.Workload:
    x, cu_seqlens = lab.batch((8, T, 4096), BF16, packed)
    return lab.Workload(
        token_shift,
        token_shift_ref,
        {"x": x} | ({"cu_seqlens": cu_seqlens} if packed else {}),
        least_bytes=4 * x.nbytes,
        backward=True,
        peers=lab.installed_peer("fla.modules.token_shift", "token_shift") | lab.torch_peers(shift_by_padding),
    )

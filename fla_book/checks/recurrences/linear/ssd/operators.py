# Extracted from chapters/2_linear_attention/15_mamba2_operators.py. Edit there, and run `fla-book extract`.
"""For checks and benchmarks. The chunked operators of Mamba-2 and of linear attention."""

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fla_book import lab
from fla_book.checks.common.inputs import BF16, FP16, FP32, in_pieces
from fla_book.checks.recurrences.linear.backward import assert_gradients_match, attention_example, linear_attention
from fla_book.checks.recurrences.linear.forward import DECAYS, attention_inputs, by_chunks, linear_chunk, speed_inputs
from fla_book.checks.recurrences.linear.forward import with_decays
from fla_book.checks.recurrences.linear.ssd.reference import mamba_inputs
from fla_book.ops.recurrences.linear.reference import chunk_simple_gla_ref
from fla_book.ops.recurrences.linear.ssd.factors import Ssd, SsdInputs
from fla_book.ops.recurrences.linear.ssd.operators import chunk_simple_gla, mamba_chunk_scan_combined, ssd
from fla_book.ops.recurrences.linear.ssd.reference import for_each_head, mamba_chunk_scan_combined_ref

EVERYTHING = "DP z initial_states seq_idx"


@lab.check(
    lab.case(shape=(2, 36, 3, 5, 1, 7), has=EVERYTHING, dt_limit=(0.05, 0.3)),
    lab.case(shape=(1, 40, 2, 18, 2, 40), lengths=[0, 33, 3], has="D initial_states seq_idx"),
    lab.case(shape=(1, 70, 6, 80, 1, 128), dtype=BF16),
    lab.case(shape=(1, 20, 18, 16, 1, 16), dtype=FP16, has="z", dt_softplus=False, return_final_states=False),
    lab.case(shape=(1, 40, 6, 16, 1, 16), dtype=FP16, has="initial_states"),
    lab.full_size(shape=(1, 2100, 32, 64, 2, 128), dtype=BF16, has="D", return_final_states=False),
    lab.full_size(shape=(1, 400, 32, 64, 2, 128), dtype=BF16, has=EVERYTHING, lengths=[130, 0, 270]),
    lab.full_size(shape=(1, 8200, 8, 64, 1, 128), dtype=BF16),
    *(lab.full_size(shape=(2, 200, 24, P, 2, N), dtype=BF16) for P in (64, 80, 128, 256) for N in (64, 128, 256)),
    lab.full_size(shape=(2, 200, 24, 64, 1, 64), dtype=FP16, has="D z initial_states"),
    *(lab.full_size(shape=(2, 200, 24, P, 1, N), dtype=FP16) for P, N in ((64, 128), (128, 64), (128, 128))),
)
def mamba2_matches_reference(
    shape: tuple[int, ...],
    dtype: torch.dtype = FP32,
    lengths: list[int] | None = None,
    has: str = "D initial_states",
    **changes: Any,
) -> None:
    inputs = mamba_inputs(shape, dtype, lengths, has) | changes
    if not inputs["dt_softplus"]:
        inputs["dt_bias"] = None
    assert_gradients_match(mamba_chunk_scan_combined, mamba_chunk_scan_combined_ref, inputs)


@lab.check(
    lab.case(A=-5, odd_step=0),
    lab.case(A=-27, odd_step=30),
    lab.case(A=-math.inf, odd_step=30),
    lab.case(A=-math.inf, odd_step=0),
)
def mamba2_takes_any_decay(A: float, odd_step: float) -> None:
    inputs = mamba_inputs((1, 40, 2, 5, 1, 7))
    inputs.update(dt_softplus=False, dt_bias=None, dt_limit=(-math.inf, 99))
    inputs["A"].fill_(A)
    inputs["dt"].fill_(1)[:, 2::5] = odd_step
    assert_gradients_match(mamba_chunk_scan_combined, mamba_chunk_scan_combined_ref, inputs)


@lab.check()
def a_step_on_its_limit_has_a_gradient() -> None:
    inputs = mamba_inputs((1, 40, 2, 5, 1, 7))
    inputs.update(dt_softplus=False, dt_bias=None, dt_limit=(0, 1))
    inputs["dt"].fill_(1)[:, ::2] = 0
    assert_gradients_match(mamba_chunk_scan_combined, mamba_chunk_scan_combined_ref, inputs)


@lab.check()
def mamba2_streams() -> None:
    streamed = in_pieces(mamba_chunk_scan_combined, [33, 1, 0, 6], ["x", "dt", "B", "C"], "initial_states")
    assert_gradients_match(streamed, mamba_chunk_scan_combined_ref, mamba_inputs((1, 40, 2, 5, 1, 7)))


def grouped_inputs(shape: tuple[int, ...], group: int, **options: Any) -> dict[str, Any]:
    inputs = attention_inputs(shape, **options)
    return inputs | {name: inputs[name][:, :, : shape[2] // group] for name in ("q", "k")}


@lab.check(
    lab.case(shape=(1, 40, 4, 8, 5), decays=DECAYS[3], lengths=[0, 37, 3]),
    lab.case(shape=(1, 5, 2, 3, 258), decays=None),
    lab.full_size(shape=(2, 200, 16, 128, 128), decays=DECAYS[4], dtype=BF16),
)
def grouped_linear_matches_reference(shape: tuple[int, ...], decays: Any, **options: Any) -> None:
    inputs = grouped_inputs(shape, group=2, **options)
    inputs = inputs | {"g": None} if decays is None else with_decays(inputs, decays)
    assert_gradients_match(chunk_simple_gla, chunk_simple_gla_ref, inputs)


@lab.check()
def ssd_runs_in_segments() -> None:
    def in_segments(q: Tensor, k: Tensor, v: Tensor, g: Tensor, initial_state: Tensor, **others: Any) -> Any:
        return ssd(*SsdInputs(q, k, v, g), initial_state, others["cu_seqlens"], Ssd(8**-0.5, True, segment=32))[:2]

    assert_gradients_match(in_segments, chunk_simple_gla_ref, grouped_inputs((2, 40, 2, 8, 5), group=2))


@lab.example(chunk_simple_gla, chunk_simple_gla_ref, roundings=4, chunkwise=True)
def linear_example(sample: lab.Sample) -> dict[str, Any]:
    arguments = attention_example(sample, group=sample.choose(1, 1, 2) if sample.H < 32 else 1)
    return arguments | {"g": sample.choose(None, arguments["g"])}


@lab.example(mamba_chunk_scan_combined, mamba_chunk_scan_combined_ref, roundings=4, chunkwise=True)
def mamba2_example(sample: lab.Sample) -> dict[str, Any]:
    is_narrow = sample.dtype.itemsize == 2  # then a few heads' or features' sums could all cancel by chance
    group, size = 8 if is_narrow else sample.choose(1, 2), max(sample.D, 16) if is_narrow and sample.D else sample.D
    G, H = (sample.H, group * sample.H) if sample.H < 16 else (sample.H // 8, sample.H)
    N, P = sample.choose((size, size), (size, size // 2 + 1), (size // 2, size)) if sample.H < 32 else (size, size)
    arguments: dict[str, Any] = {"x": sample.tokens(H, P), "dt": sample.tokens(H)}
    arguments |= {"A": sample.adjusted(sample.parameter(H), lambda x: -x.sigmoid() / 4), "chunk_size": 256}
    arguments |= {"B": sample.tokens(G, N), "C": sample.tokens(G, N), "dt_softplus": sample.choose(True, True, False)}
    optional = {
        "D": sample.choose(sample.parameter(H), sample.parameter(H, P)),
        "z": sample.tokens(H, P),
        "dt_bias": sample.parameter(H),
        "initial_states": sample.per_sequence(H, P, N),
        "seq_idx": (sample.tokens() > 1.5).cumsum(1),
    }
    arguments |= {name: sample.choose(None, value) for name, value in optional.items()}
    arguments |= {"dt_limit": sample.choose((0.0, math.inf), (0.1, 2.0)), "cu_seqlens": sample.cu_seqlens()}
    return arguments | {"return_final_states": sample.choose(False, True)}


def mamba2_by_matrices(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, **others: Any) -> Tensor:
    def chunk(S: Tensor, x: Tensor, step: Tensor, B: Tensor, C: Tensor) -> tuple[Tensor, Tensor]:
        x, step, B, C = (each.transpose(1, 2) for each in (x, step, for_each_head(B, len(A)), for_each_head(C, len(A))))
        o, S = linear_chunk(S, C, B, step * x, step * A[:, None, None])
        return (o + D[:, None, None] * x).transpose(1, 2), S

    step = nn.functional.softplus(dt + others["dt_bias"])[..., None]
    S, outputs = x.new_zeros(B.shape[3], x.shape[3]), []
    for pieces in zip(*(each.split(256, dim=1) for each in (x, step, B, C)), strict=True):
        y, S = checkpoint(chunk, S, *pieces, use_reentrant=False)
        outputs.append(y)
    return torch.cat(outputs, dim=1)


@lab.check()
def mamba2_matrices_match_reference() -> None:
    inputs = mamba_inputs((1, 260, 4, 3, 2, 5), torch.float64, has="D")
    lab.assert_close(mamba2_by_matrices(**inputs), mamba_chunk_scan_combined_ref(**inputs)[0])


def mamba2_workload(
    backward: bool, T: int, packed: bool = False, has: str = "D", dtype: torch.dtype = BF16, H: int = 128, G: int = 8
) -> lab.Workload:
    inputs = mamba_inputs((1, T, H, 64, G, 128), dtype, lab.mixed_lengths(T) if packed else None, has)
    steps = 10 ** (-1 - 2 * torch.rand(H, device=lab.DEVICE))
    inputs |= {"A": -1 - 15 * torch.rand_like(steps), "dt_bias": steps.expm1().log(), "return_final_states": False}
    x, keys = inputs["x"].nbytes, sum(inputs[name].nbytes for name in ("B", "C", "dt"))
    gate = x if "z" in inputs else 0
    least_bytes = 5 * x + 3 * (keys + gate) if backward else 2 * x + keys + gate
    peers = lab.installed_peer("mamba_ssm.ops.triton.ssd_combined", "mamba_chunk_scan_combined")
    return lab.Workload(mamba_chunk_scan_combined, mamba2_by_matrices, inputs, least_bytes, 0, backward, peers)


MAMBA_VARIANTS: Any = {
    "packed sequences": {"packed": True},
    "documents by seq_idx": {"has": "D seq_idx"},
    "a gate": {"has": "D z"},
    "float16": {"dtype": FP16},
    "24 heads in one group": {"H": 24, "G": 1},
    "an odd length": {"T": 32768 + 29},
    "ten times the length": {"T": 327680},
}


@lab.benchmark(
    "Mamba-2, forward, 1 × T × 128 × 64",
    sizes=[2048, 8192, 32768],
    target=lab.FasterThan(2.5, "mamba_ssm"),
    variants=MAMBA_VARIANTS,
)
def mamba2_forward_speed(T: int = 32768, **variant: Any) -> lab.Workload:
    return mamba2_workload(False, T, **variant)


@lab.benchmark(
    "Mamba-2, forward and backward, 1 × T × 128 × 64",
    sizes=[2048, 8192, 32768],
    target=lab.FasterThan(2.2, "mamba_ssm", memory_ratio=1),
    variants=MAMBA_VARIANTS,
)
def mamba2_speed(T: int = 32768, **variant: Any) -> lab.Workload:
    return mamba2_workload(True, T, **variant)


@lab.experiment("Mamba-2 on the oldest Triton")
def mamba2_on_the_oldest() -> dict[str, Any]:
    return lab.headlines(mamba2_forward_speed, mamba2_speed)


def with_copied_keys(function: Any, q: Tensor, k: Tensor, v: Tensor, g: Tensor) -> Any:
    return function(for_each_head(q, v.shape[2]), for_each_head(k, v.shape[2]), v, g)


@lab.benchmark(
    "Linear attention with a decay and 4 heads of keys, forward and backward, 8 × T × 16 × 128",
    sizes=[1024, 4096],
    variants={"no groups": {"G": 16}},
)
def grouped_linear_speed(T: int = 4096, G: int = 4) -> lab.Workload:
    inputs = speed_inputs(T, packed=False, gated=True)
    inputs |= {name: inputs[name][:, :, :G].contiguous() for name in ("q", "k")}
    reference = functools.partial(with_copied_keys, functools.partial(by_chunks, linear_chunk))
    others = {"three runs, on copies of the keys": functools.partial(with_copied_keys, linear_attention)}
    least_bytes = 5 * inputs["v"].nbytes + 6 * inputs["k"].nbytes
    return lab.Workload(chunk_simple_gla, reference, inputs, least_bytes, backward=True, alternatives=others)

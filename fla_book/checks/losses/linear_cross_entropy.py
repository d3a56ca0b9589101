# Extracted from chapters/5_layers_and_losses/07_linear_cross_entropy.py. Edit there, and run `fla-book extract`.
"""For checks and benchmarks. Cross entropy fused with the head's matmul."""

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fla_book import lab
from fla_book.checks.losses.cross_entropy import EVERY_OPTION, torch_cross_entropy
from fla_book.ops.losses.linear_cross_entropy import linear_cross_entropy, linear_cross_entropy_ref


def head_inputs(T: int, D: int, V: int, dtype: torch.dtype = torch.float32, ignored: float = 0.2) -> dict[str, Any]:
    weight = lab.randn(V, D, dtype=dtype) / math.sqrt(D)
    return {"x": lab.randn(T, D, dtype=dtype), "target": lab.labels(V, T, ignored=ignored), "weight": weight}


@lab.check(
    *(lab.case(sizes=(10, 16, 50), reduction=each, num_chunks=3, **EVERY_OPTION) for each in ("mean", "sum", "none")),
    lab.case(sizes=(3, 7, 33), num_chunks=8),
    lab.case(sizes=(6, 32, 1000), dtype=torch.bfloat16),
    lab.case(sizes=(6, 32, 1000), dtype=torch.float16, reduction="sum", logit_scale=0.5),
    lab.full_size(sizes=(4099, 2048, 65536), dtype=torch.bfloat16),
    lab.full_size(sizes=(2048, 768, 50257), dtype=torch.bfloat16, reduction="none", num_chunks=3, **EVERY_OPTION),
    lab.full_size(sizes=(1024, 256, 262144), num_chunks=4),
)
def linear_cross_entropy_matches_reference(
    sizes: tuple[int, int, int], dtype: torch.dtype = torch.float32, **options: Any
) -> None:
    arguments: dict[str, Any] = head_inputs(*sizes, dtype) | {"bias": lab.randn(sizes[2], dtype=dtype)} | options
    lab.assert_matches_reference(linear_cross_entropy, linear_cross_entropy_ref, roundings=3, **arguments)


@lab.check(lab.case(reduction="mean"), lab.case(reduction="none"))
def linear_cross_entropy_passes_gradcheck(reduction: str) -> None:
    arguments = head_inputs(5, 3, 7, torch.float64) | {"bias": lab.randn(7, dtype=torch.float64)}
    lab.assert_gradcheck(linear_cross_entropy, **arguments, reduction=reduction, num_chunks=2, **EVERY_OPTION)


def assert_small_gradients_survive(function: Any, T: int, V: int) -> None:
    inputs = head_inputs(T, 16, V, torch.float16, ignored=0)
    inputs["bias"] = torch.zeros_like(inputs["weight"][:, 0]).index_fill(0, inputs["target"], 14)
    scale = torch.tensor(65536.0, device=lab.DEVICE)
    dw = lab.evaluate(function, inputs, [scale])["gradient of weight"]
    expected = lab.evaluate_exactly(linear_cross_entropy_ref, inputs, [scale])["gradient of weight"]
    unused = inputs["bias"] == 0
    lab.assert_close(dw[unused], expected[unused], dtype=torch.float16, tolerance=0.01, name="the small gradients")


@lab.check(lab.case(T=8, V=500), lab.full_size(T=2048, V=32000))
def linear_cross_entropy_survives_float16(T: int, V: int) -> None:
    assert_small_gradients_survive(linear_cross_entropy, T, V)


@lab.example(linear_cross_entropy, linear_cross_entropy_ref, roundings=3)
def linear_cross_entropy_example(sample: lab.Sample) -> dict[str, Any]:
    D, V = sample.H * sample.D, 48
    head = {"weight": sample.parameter(V, D) / math.sqrt(D + 1), "bias": sample.choose(None, sample.parameter(V))}
    options = {"reduction": sample.choose("none", "sum", "mean"), "num_chunks": sample.choose(1, 3)}
    return {"x": sample.tokens(D), "target": sample.labels(V)} | head | options | sample.choose({}, EVERY_OPTION)


def torch_head(x: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    return torch_cross_entropy(nn.functional.linear(x, weight), target)


def head_in_pieces(x: Tensor, target: Tensor, weight: Tensor) -> Any:
    pieces = zip(x.split(1024), target.split(1024), strict=True)
    return sum(len(y) * checkpoint(torch_head, x_c, y, weight, use_reentrant=False) for x_c, y in pieces) / len(x)


def head_peers() -> dict[str, Any]:
    peers = lab.installed_peer("fla.modules", "FusedLinearCrossEntropyLoss", lambda module, **each: module()(**each))
    liger = "liger_kernel.transformers.functional", "liger_fused_linear_cross_entropy"
    peers |= lab.installed_peer(*liger, lambda function, x, target, weight: function(x, weight, target))
    if function := getattr(nn.functional, "linear_cross_entropy", None):
        options = nn.LinearCrossEntropyOptions()
        peers["torch, chunked"] = lambda x, target, weight: function(x, weight, target, options=options)
    return peers | lab.torch_peers(torch_head)


@lab.benchmark(
    "Linear cross entropy, forward and backward, D 2048, V 128256",
    sizes=[1024, 4096, 16384],
    target=lab.NearPeer(1.05, "torch.compile", memory_ratio=0.6),
    variants={"an odd length": {"T": 16411}, "ten times the length": {"T": 163840}},
)
def linear_cross_entropy_speed(T: int = 16384) -> lab.Workload:
    versions = {f"{n} chunks": functools.partial(linear_cross_entropy, num_chunks=n) for n in (2, 8, 32)}
    again = {"logits again": lambda **inputs: linear_cross_entropy(**inputs, reduction="none").mean()}
    return lab.Workload(
        linear_cross_entropy,
        head_in_pieces,
        head_inputs(T, 2048, 128256, torch.bfloat16, ignored=0),
        least_bytes=2 * 2 * (T + 128256) * 2048,
        matrix_flops=3 * 2 * T * 2048 * 128256,
        backward=True,
        peers=head_peers(),
        alternatives=versions | again if T == 16384 else {},
    )

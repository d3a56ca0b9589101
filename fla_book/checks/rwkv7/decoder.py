# Extracted from chapters/6_models/03_rwkv7_decoding.py. Edit there, and run `fla-book extract`.
"""For checks and benchmarks. Choosing a step of decoding, and replaying it from a CUDA graph."""

import copy
import functools
from typing import Any

import torch
from torch import Tensor

from fla_book import lab
from fla_book.checks.common.inputs import BF16, FP32
from fla_book.checks.rwkv7.language_model import random_model
from fla_book.ops.rwkv7.block import State
from fla_book.ops.rwkv7.decoder import Decoder, Step, fused_step, step_by_calling
from fla_book.ops.rwkv7.gemv import by_gemv, by_matmuls
from fla_book.ops.rwkv7.language_model import LanguageModel


def tensors_of(state: State) -> list[Tensor]:
    return [each for layer in state for each in layer]


@lab.check(
    lab.case(sizes=(50, 10, 2, 5), B=1, inner=(3, 5, 2, 70, 11)),
    lab.case(sizes=(50, 32, 2, 16), B=2, gemv=False, zero_key=True),
    lab.full_size(sizes=(65536, 768, 2, 64), B=1, dtype=BF16),
    lab.full_size(sizes=(256, 2560, 2, 64), B=2, dtype=BF16),
    lab.full_size(sizes=(256, 768, 2, 64), B=64, gemv=False, dtype=BF16),
    lab.full_size(sizes=(256, 256, 2, 128), B=1, dtype=torch.float16),
)
def decoder_matches_reference(
    sizes: Any,
    B: int,
    gemv: bool = True,
    dtype: torch.dtype = FP32,
    inner: Any = None,
    zero_key: bool = False,
    step: Any = fused_step,
) -> None:
    (V, D, layers, K), multiply = sizes, by_gemv if gemv else by_matmuls
    kind = functools.partial(LanguageModel, inner_widths=inner)
    model, tokens = random_model(V, D, layers, K, dtype, kind).requires_grad_(False), lab.labels(V, B, 5)
    if zero_key:
        model.blocks[1].att.k_k[..., :K] = 0  # a key with no length, which only the epsilon saves
    model.kernels = False  # for the reference; a step that is given to the decoder ignores it
    start, limit = model(tokens[:, :3])[1], 8 * lab.TOLERANCES[dtype]
    expected, expected_state = copy.deepcopy(model).double()(tokens[:, 3:], start)
    decoder = Decoder(model, start, tokens.is_cuda, functools.partial(step, multiply=multiply))
    for t in range(2):
        lab.assert_close(decoder(tokens[:, 3 + t, None]), expected[:, t], dtype=dtype, tolerance=limit, name="logits")
    for ours, right in zip(tensors_of(decoder.state), tensors_of(expected_state), strict=True):
        lab.assert_close(ours.flatten(1), right.flatten(1), dtype=ours.dtype, tolerance=limit, name="state")


def decoding_step(model: LanguageModel, start: State, use_graph: bool, step: Step | None = None) -> Any:
    @functools.cache
    def decoder() -> Decoder:
        """It is made in the first call, so that the time of that call includes compiling and recording."""
        return Decoder(model, start, use_graph, step)

    def take_step(tokens: Tensor, restart: bool) -> Tensor:
        if restart:
            torch._foreach_copy_(tensors_of(decoder().state), tensors_of(start))
        return decoder()(tokens)

    return take_step


def decoding_workload(model: LanguageModel, B: int) -> lab.Workload:
    plain, tokens = copy.copy(model.requires_grad_(False)), lab.labels(model.vocab_size, B, 1)
    plain.kernels = False
    _, state = plain(tokens)
    _, state = plain(tokens, state)
    wide_state = [(x.double(), S.double(), y.double()) for x, S, y in state]
    weight_bytes = sum(each.nbytes for name, each in model.named_parameters() if name != "emb.weight")
    return lab.Workload(
        decoding_step(model, state, use_graph=True),
        decoding_step(copy.deepcopy(plain).double(), wide_state, use_graph=False),
        {"tokens": lab.labels(model.vocab_size, B, 1), "restart": False},
        least_bytes=weight_bytes + 2 * sum(each.nbytes for each in tensors_of(state)),
        peers={"eager": decoding_step(plain, state, use_graph=False)},
        alternatives={
            "no graph": decoding_step(model, state, use_graph=False),
            "not fused": decoding_step(model, state, use_graph=True, step=step_by_calling),
            "no GEMV": decoding_step(model, state, True, functools.partial(fused_step, multiply=by_matmuls)),
        },
        when_compared={"restart": True},
    )


@lab.benchmark("RWKV-7 0.1B, one token for each of B sequences", sizes=[1, 8, 64, 512], target=lab.NearFloor(5))
def generation_speed(B: int = 1) -> lab.Workload:
    return decoding_workload(random_model(65536, 768, 12, 64, BF16), B)


@lab.benchmark("RWKV-7 2.9B, one token for each of B sequences", sizes=[1, 16], target=lab.NearFloor(1.6))
def large_generation_speed(B: int = 1) -> lab.Workload:
    return decoding_workload(random_model(65536, 2560, 32, 64, BF16), B)

# Extracted from chapters/6_models/01_block.py. Edit there, and run `fla-book extract`.
"""For checks and benchmarks. The block, and its initial weights."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from fla_book import lab
from fla_book.checks.common.inputs import BF16, FP32
from fla_book.ops.common.varlen import count_sequences
from fla_book.ops.recurrences.dplr.reference import fused_recurrent_rwkv7_ref
from fla_book.ops.rwkv7.block import KERNELS, PLAIN, Block, InnerWidths, Parts, initialise_block, recur_plainly
from fla_book.ops.rwkv7.gates import prepare_rwkv7_ref


@torch.no_grad()
def randomised(module: Any) -> Any:
    """Noise in every weight, scaled so that activations stay near 1."""
    for name, weight in module.named_parameters():
        inputs = weight.shape[-1] if name.endswith(".weight") else weight.shape[0]
        is_matrix = weight.ndim == 2 and not name.endswith(("r_k", "emb.weight"))
        weight += torch.randn_like(weight) * (0.5 / math.sqrt(inputs) if is_matrix else 0.2)
    return module


def with_weights(module: Any, weights: dict[str, Tensor]) -> Any:
    """Put these tensors in the parameters' places, so that a module can be checked like a function of them."""
    for name, weight in weights.items():
        owner, _, own_name = name.rpartition(".")
        module.get_submodule(owner)._parameters[own_name] = weight
    return module


def block_inputs(shape: tuple[int, ...], dtype: torch.dtype, lengths: list[int] | None) -> tuple[Block, dict[str, Any]]:
    B, T, H, K = shape
    block = Block(H * K, K, InnerWidths(8, 12, 4, 16, 3 * H * K), is_first=False)
    x, cu_seqlens = lab.sequences((B, T, H * K), dtype, lengths)
    initialise_block(block, 1, 2)
    N, weights = count_sequences(x, cu_seqlens), dict(randomised(block).to(lab.DEVICE, dtype).named_parameters())
    tensors = {
        "x": x,
        "residual": torch.randn_like(x),
        "v_first": lab.randn(*shape, dtype=dtype),
        "S": lab.randn(N, H, K, K),
    }
    caches = {name: lab.randn(N, H * K, dtype=dtype) for name in ("time_cache", "channel_cache")}
    return block, tensors | caches | weights | {"cu_seqlens": cu_seqlens}


def run_block(block: Block, parts: Parts, **inputs: Any) -> tuple[Tensor, ...]:
    x, residual, v_first, cu_seqlens = map(inputs.pop, ["x", "residual", "v_first", "cu_seqlens"])
    state = tuple(map(inputs.pop, ["time_cache", "S", "channel_cache"]))
    x, residual, _, state = with_weights(block, inputs)(parts, x, residual, v_first, state, cu_seqlens)
    return x, residual, *state


@lab.check(
    lab.case(shape=(1, 19, 2, 16), lengths=[17, 0, 2]),
    lab.case(shape=(2, 1, 2, 16)),
    lab.full_size(shape=(2, 300, 4, 64), dtype=BF16),
)
def block_matches_reference(
    shape: tuple[int, ...], dtype: torch.dtype = FP32, lengths: list[int] | None = None, parts: Parts = KERNELS
) -> None:
    block, inputs = block_inputs(shape, dtype, lengths)
    ours, plain = (functools.partial(run_block, block, each) for each in (parts, PLAIN))
    lab.assert_matches_reference(ours, plain, roundings=16, **inputs)


@lab.check(lab.case(B=2, lengths=None), lab.case(B=1, lengths=[33, 0, 37]), lab.case(B=1, lengths=[0, 64, 1, 5, 0]))
def plain_chunks_match_reference(B: int, lengths: list[int] | None) -> None:
    (r, cu_seqlens), N = lab.sequences((B, 70, 2, 8), FP32, lengths), len(lengths or range(B))
    w, k, a, b = prepare_rwkv7_ref(*lab.randn(3, *r.shape), *lab.randn(4, 2, 8))
    inputs: Any = {"r": r, "w": w, "k": k, "v": torch.randn_like(r), "a": a, "b": b, "S": lab.randn(N, 2, 8, 8)}

    def by_tokens(S: Tensor, **others: Any) -> Any:
        return fused_recurrent_rwkv7_ref(**others, scale=1.0, initial_state=S)

    lab.assert_matches_reference(recur_plainly, by_tokens, **inputs, cu_seqlens=cu_seqlens)

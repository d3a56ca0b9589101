# Extracted from chapters/6_models/02_language_model.py. Edit there, and run `fla-book extract`.
"""For checks and benchmarks. The language model and its loss."""

import copy
import dataclasses
import functools
import importlib.util
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fla_book import lab
from fla_book.checks.common.inputs import BF16, FP32
from fla_book.checks.rwkv7.block import randomised, with_weights
from fla_book.checks.rwkv7.gates import blend_by_steps, gates_by_steps
from fla_book.checks.rwkv7.group_norm import group_norm_by_steps
from fla_book.lab.compare import relative_errors
from fla_book.ops.rwkv7.block import KERNELS, PLAIN, Parts
from fla_book.ops.rwkv7.language_model import LanguageModel


def random_model(
    V: int = 50, D: int = 32, layers: int = 2, K: int = 16, dtype: torch.dtype = FP32, kind: Any = LanguageModel
) -> Any:
    with torch.device(lab.DEVICE):
        return randomised(kind(V, D, layers, K)).to(dtype)


def loss_in_pieces(x: Tensor, targets: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    pieces = zip(x.flatten(0, 1).split(4096), targets.flatten().split(4096), strict=True)
    losses = [checkpoint(PLAIN.loss, *piece, weight, bias, reduction="sum", use_reentrant=False) for piece in pieces]
    return torch.stack(losses).sum() / (targets != -100).sum()


def loss_function(model: LanguageModel, parts: Parts, checkpointing: bool = False) -> Any:
    """The loss as a function of the tokens and all the weights."""
    model = copy.deepcopy(model)
    model.parts, model.checkpointing = parts, checkpointing

    def loss(tokens: Tensor, targets: Tensor, cu_seqlens: Tensor | None, **weights: Tensor) -> Tensor:
        return with_weights(model, weights).loss(tokens, targets, cu_seqlens)

    return loss


def reference_loss(model: LanguageModel) -> Any:
    return loss_function(model, dataclasses.replace(PLAIN, loss=loss_in_pieces), checkpointing=True)


def model_inputs(model: LanguageModel, B: int, T: int, lengths: Sequence[int] | None = None) -> dict[str, Any]:
    tokens, targets = lab.labels(model.vocab_size, B, T), lab.labels(model.vocab_size, B, T)
    weights = {name: each.detach() for name, each in model.named_parameters()}
    return {"tokens": tokens, "targets": targets, "cu_seqlens": lengths and lab.bounds_of(lengths)} | weights


@lab.check(
    lab.case(sizes=(50, 32, 2, 16), B=1, T=18),
    lab.case(sizes=(50, 32, 2, 16), B=1, T=12, lengths=[5, 0, 7], autocast=True, checkpointing=True),
    lab.full_size(sizes=(256, 256, 4, 64), B=32, T=256, autocast=True),
    lab.full_size(sizes=(65536, 768, 2, 64), B=8, T=4096, dtype=BF16),
    lab.full_size(sizes=(65536, 768, 2, 64), B=1, T=8200, lengths=[4097, 0, 1, 4102], autocast=True),
)
def model_matches_reference(
    sizes: Any, dtype: torch.dtype = FP32, autocast: bool = False, checkpointing: bool = False, **batch: Any
) -> None:
    model = random_model(*sizes).to(dtype)
    for block in model.blocks if autocast or dtype == BF16 else []:
        block.att.ln_x.eps = 1.0
    ours, inputs = loss_function(model, KERNELS, checkpointing), model_inputs(model, **batch)
    with torch.autocast(lab.DEVICE.type, BF16, enabled=autocast):
        lab.assert_matches_reference(ours, reference_loss(model), roundings=16, **inputs)


@lab.check(lab.case(D=32, K=16, T=6, dtype=FP32), lab.full_size(D=768, K=64, T=300, dtype=BF16))
def model_continues_a_prompt(D: int, K: int, T: int, dtype: torch.dtype, keep: Any = lambda state: state) -> None:
    model, tokens = random_model(D=D, K=K, dtype=dtype).requires_grad_(False), lab.labels(50, 1, T + 2)
    pieces, state = [], None
    for piece in tokens.split([T, 1, 1], dim=1):
        logits, state = model(piece, state and keep(state))
        pieces.append(logits)
    lab.assert_close(torch.cat(pieces, dim=1), model(tokens)[0], tolerance=8 * lab.TOLERANCES[dtype])


@lab.check(
    lab.case(D=16, K=16, lengths=[4, 0, 1], dtype=FP32), lab.full_size(D=768, K=64, lengths=[700, 0, 1, 33], dtype=BF16)
)
def packed_sequences_run_as_if_apart(D: int, K: int, lengths: list[int], dtype: torch.dtype) -> None:
    model, tokens = random_model(D=D, K=K, dtype=dtype).requires_grad_(False), lab.labels(50, 1, sum(lengths))
    (logits, state), limit = model(tokens, None, lab.bounds_of(lengths)), 8 * lab.TOLERANCES[dtype]
    each_logits, each_state = zip(*map(model, tokens.split(lengths, dim=1)), strict=True)
    lab.assert_close(logits, torch.cat(each_logits, dim=1), tolerance=limit)
    for i, packed in enumerate(state[-1]):
        lab.assert_close(packed.flatten(1), torch.cat([each[-1][i] for each in each_state]).flatten(1), tolerance=limit)


BY_STEPS = dataclasses.replace(KERNELS, prepare=gates_by_steps, blend=blend_by_steps, finish=group_norm_by_steps)


def in_flas_layout(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    words = {"emb": "embeddings", "blocks": "layers", "ln0": "pre_norm", "ln1": "attn_norm", "ln2": "ffn_norm"}
    words |= {"ln_x": "g_norm", "ln_out": "norm", "att": "attn"}
    maps = {"receptance": "r_proj", "key": "k_proj", "value": "v_proj", "output": "o_proj"}
    ends = {"0": "2.bias", "1": "0.weight", "2": "2.weight"}
    maps |= {f"{x}{n}": f"{x}_lora.lora.{end}" for x in "wavg" for n, end in ends.items()}
    renamed = {"lm_head.weight": weights.pop("head.weight")}
    for name, weight in weights.items():
        theirs = words | maps if ".att." in name else words
        if name[-1] in "12":  # a low-rank matrix
            weight = weight.T
        elif weight.ndim == 3 and ".att.x_" not in name:  # a row, but not a mix
            weight = weight.flatten()
        renamed["model." + ".".join(theirs.get(word, word) for word in name.split("."))] = weight
    return renamed


def flas_model(model: LanguageModel) -> dict[str, Any]:
    if not (importlib.util.find_spec("fla") and importlib.util.find_spec("fla.models")):
        return {}
    models, inner = importlib.import_module("fla.models"), model.inner_widths
    sizes = {"vocab_size": model.vocab_size, "hidden_size": model.width, "num_hidden_layers": model.layers}
    ranks = {f"{name}_low_rank_dim": size for name, size in zip(["decay", "a", "v", "gate"], inner, strict=False)}
    with torch.device("meta"):
        peer = models.RWKV7ForCausalLM(models.RWKV7Config(**sizes, **ranks))
    for theirs, ours in zip(peer.model.layers, model.blocks, strict=True):
        theirs.attn.g_norm.eps = ours.att.ln_x.eps  # type: ignore[union-attr]

    def loss(tokens: Tensor, targets: Tensor, cu_seqlens: None, **weights: Tensor) -> Tensor:
        return with_weights(peer, in_flas_layout(weights))(tokens, shift_labels=targets).loss

    return {"fla": loss}


def in_a_graph(loss: Any) -> Any:
    """The first call records the forward and the backward as CUDA graphs, and every call replays them."""
    recorded: list[Any] = []

    def replay(tokens: Tensor, targets: Tensor, cu_seqlens: Tensor | None, **weights: Tensor) -> Tensor:
        def by_position(tokens: Tensor, targets: Tensor, *tensors: Tensor) -> Tensor:
            return loss(tokens, targets, cu_seqlens, **dict(zip(weights, tensors, strict=True)))

        inputs = tokens, targets, *weights.values()
        if not recorded:
            recorded.append(torch.cuda.make_graphed_callables(by_position, inputs))
        return recorded[0](*inputs)

    return replay


@lab.benchmark(
    "RWKV-7 model, forward and backward, 8 × T tokens",
    sizes=[1024, 2048, 4096],
    target=lab.FasterThan(2, "fla", memory_ratio=0.7),
    variants={
        "packed sequences": {"packed": True},
        "an odd length": {"T": 4099},
        "one row of ten times the length": {"B": 1, "T": 40960},
    },
)
def model_speed(T: int = 4096, B: int = 8, packed: bool = False) -> lab.Workload:
    model = random_model(65536, 768, 12, 64, BF16)
    inputs = model_inputs(model, 1, B * T, lab.mixed_lengths(B * T)) if packed else model_inputs(model, B, T)
    multiplied = sum(each.numel() for name, each in model.named_parameters() if each.ndim == 2 and name != "emb.weight")
    return lab.Workload(
        loss_function(model, KERNELS),
        reference_loss(model),
        inputs,
        least_bytes=0,
        matrix_flops=6 * B * T * multiplied,
        backward=True,
        peers=flas_model(model),
        alternatives={
            "in a CUDA graph": in_a_graph(loss_function(model, KERNELS)),
            "before fusing": loss_function(model, BY_STEPS),
            "checkpointing": loss_function(model, KERNELS, True),
        },
    )


def worst_errors(seed: int, eps: float) -> dict[str, float]:
    torch.manual_seed(seed)
    model = random_model(65536, 768, 12, 64, BF16)
    for block in model.blocks:
        block.att.ln_x.eps = eps
    inputs, upstream = model_inputs(model, 8, 1024), [torch.ones((), device=lab.DEVICE)]
    exact, worst = lab.evaluate_exactly(reference_loss(model), inputs, upstream), {}
    for name, loss in {"fla_book": loss_function(model, KERNELS), **flas_model(model)}.items():
        results = lab.evaluate(loss, inputs, upstream)
        worst[name] = round(max(relative_errors(results[key], exact[key])[0] for key in exact), 4)
    return worst


@lab.experiment("The worst gradient's error, in eight draws")
def model_errors() -> dict[str, Any]:
    return {f"{eps:g}": [worst_errors(seed, eps) for seed in range(8)] for eps in (64e-5, 1.0)}


KINDS = (
    ("matrix products", ("nvjet", "gemm", "cutlass", "cublas")),
    ("PyTorch's small steps", ("at::", "Memcpy", "Memset")),
    ("the recurrence", ("dplr", "segment")),
    ("keys, values, gate", ("gate", "blend", "key_update", "l2norm")),
    ("shifts and mixes", ("shift", "mix")),
    ("squared ReLU", ("square",)),
    ("norms", ("norm",)),
    ("cross entropy", ("log_sum_exp", "cross_entropy", "rescale")),
    ("other", ("",)),
)


def profile_by_kind(step: Any) -> dict[str, float]:
    step()  # the first call compiles
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        step()
        torch.cuda.synchronize()
    ms = dict.fromkeys(dict(KINDS), 0.0)
    for event in profiler.key_averages():
        kind = next(kind for kind, words in KINDS if any(word in event.key for word in words))
        ms[kind] += event.self_device_time_total / 1e3
    return {kind: round(total, 2) for kind, total in ms.items()}


@lab.experiment("Where a training step's time goes, in ms")
def step_profile() -> dict[str, Any]:
    model = random_model(65536, 768, 12, 64, BF16)
    inputs, upstream = model_inputs(model, 8, 4096), [torch.ones((), device=lab.DEVICE)]
    losses = {"before": loss_function(model, BY_STEPS), "after": loss_function(model, KERNELS)}
    return {
        name: profile_by_kind(functools.partial(lab.evaluate, loss, inputs, upstream)) for name, loss in losses.items()
    }

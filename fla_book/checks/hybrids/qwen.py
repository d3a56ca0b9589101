# Extracted from chapters/6_models/08_hybrids.py. Edit there, and run `fla-book extract`.
"""For checks and benchmarks. Timing and fine-tuning Qwen3.5, with our kernels and without."""

import contextlib
import copy
import functools
import gc
import importlib
import inspect
import re
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from fla_book import lab
from fla_book.integrations.transformers import use_kernels
from fla_book.ops.layers.causal_conv import causal_conv1d
from fla_book.ops.layers.gated_norm import rms_norm_gated
from fla_book.ops.losses.linear_cross_entropy import linear_cross_entropy
from fla_book.ops.recurrences.delta.chunk import chunk_gated_delta_rule
from fla_book.ops.rwkv7.training import bigram_entropy, has_bfloat16, share_of_peak


def qwen_code() -> Any:
    return importlib.import_module("transformers.models.qwen3_5.modeling_qwen3_5")


def qwen(dtype: torch.dtype = torch.float32, **sizes: Any) -> Any:
    import transformers

    torch.manual_seed(0)
    config = transformers.Qwen3_5TextConfig(tie_word_embeddings=True, use_cache=False, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).train()


def sizes_of(width: int, head: int) -> dict[str, Any]:
    """Four layers, that read and write bytes."""
    model = {"vocab_size": 256, "hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": 4}
    attention = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": head}
    heads = {"linear_num_key_heads": width // head, "linear_num_value_heads": 2 * width // head}
    return model | attention | heads | {"linear_key_head_dim": head, "linear_value_head_dim": head}


@contextlib.contextmanager
def in_plain_pytorch() -> Iterator[None]:
    code, names = qwen_code(), ("causal_conv1d_fn", "torch_chunk_gated_delta_rule")
    with mock.patch.multiple(code, **{name: unwrapped(getattr(code, name)) for name in names}):
        yield


def unwrapped(function: Any) -> Any:
    """With the package `kernels` installed, each such function is hidden inside an `nn.Module`."""
    if isinstance(function, torch.nn.Module):
        function = inspect.getclosurevars(type(function).forward).nonlocals["func"]
    return inspect.unwrap(function)


def real_sizes() -> dict[str, int]:
    model = {"vocab_size": 248320, "hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24}
    attention = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256}
    heads = {"linear_num_key_heads": 16, "linear_num_value_heads": 16}
    return model | attention | heads | {"linear_key_head_dim": 128, "linear_value_head_dim": 128}


def measure_step(model: Any, tokens: Tensor) -> dict[str, Any]:
    def step() -> float:
        model.zero_grad()
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        return loss.item()  # which waits for all of it

    def milliseconds() -> float:
        began = time.perf_counter()
        step()
        return 1e3 * (time.perf_counter() - began)

    loss, _ = step(), step()  # to compile, tune and fill the allocator's cache
    torch.cuda.reset_peak_memory_stats()
    ms, peak = statistics.median(milliseconds() for _ in range(5)), torch.cuda.max_memory_allocated()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        step()
    kernels: dict[str, float] = {}
    for event in profiler.key_averages():
        if event.self_device_time_total:
            kernels[event.key[:100]] = round(kernels.get(event.key[:100], 0) + event.self_device_time_total / 1e3, 3)
    return {"ms": round(ms, 1), "peak bytes": peak, "loss": round(loss, 4), "kernels": kernels}


def with_fla_and_liger(model: Any) -> None:
    importlib.import_module("fla.ops.gated_delta_rule")  # transformers would hide a failure, and fall back on PyTorch
    importlib.import_module("liger_kernel.transformers").apply_liger_kernel_to_qwen3_5(model=model)


def with_our_kernels(model: Any) -> None:
    liger = importlib.import_module("liger_kernel.transformers")
    liger.apply_liger_kernel_to_qwen3_5(model=model, rope=False, fused_linear_cross_entropy=False)
    use_kernels(model, fused_loss=True)


def measure_with(equip: Callable[[Any], None], T: int, sizes: dict[str, int]) -> dict[str, Any]:
    gc.collect()  # a patched model refers to itself, so the last one may still hold its memory
    with torch.device(lab.DEVICE):
        model, tokens = qwen(torch.bfloat16, **sizes), torch.randint(sizes["vocab_size"], (1, T))
    with mock.patch.dict(vars(qwen_code())):  # Liger changes the file's names, and this restores them
        equip(model)
        return measure_step(model, tokens)


def setting() -> dict[str, Any]:
    """Naming the operators ties a record to their code, so that it shows when they have changed."""
    operators = causal_conv1d, chunk_gated_delta_rule, rms_norm_gated, linear_cross_entropy
    version = importlib.import_module("transformers").__version__
    return {"transformers": version, "operators": [each.__name__ for each in operators]}


@lab.experiment("Qwen3.5 0.8B in transformers, forward and backward, 1 × 16,384")
def hybrid_step() -> dict[str, Any]:
    contenders = {"fla with Liger": with_fla_and_liger, "fla_book": with_our_kernels}
    return setting() | {"steps": {name: measure_with(each, 16384, real_sizes()) for name, each in contenders.items()}}


def code_and_prose(shortest: int) -> tuple[list[bytes], list[bytes]]:
    paragraphs = [each for each in re.split(rb"\n#?\n", lab.book_text()) if len(each) >= shortest]
    prose = [each for each in paragraphs if all(line.startswith(b"#") for line in each.splitlines())]
    return [each for each in paragraphs if b"\n#" not in each and not each.startswith(b"#")], prose


def draw_documents(paragraphs: list[bytes], longest: int, step: int) -> list[Tensor]:
    """At most 16 documents, with `8 * longest` bytes in all. No paragraph may be shorter than half of `longest`."""
    documents, room = [], 8 * longest
    for index in np.random.default_rng(step).integers(len(paragraphs), size=16):
        if room:
            documents.append(torch.tensor(list(paragraphs[index][: min(longest, room)])))
            room -= len(documents[-1])
    return documents


def packed(documents: list[Tensor], longest: int) -> dict[str, Tensor]:
    tokens, positions = torch.cat(documents)[None], torch.cat([torch.arange(len(each)) for each in documents])[None]
    return {"input_ids": tokens, "position_ids": positions, "labels": tokens.masked_fill(positions == 0, -100)}


def padded(documents: list[Tensor], longest: int) -> dict[str, Tensor]:
    labels = torch.full((16, longest), -100)
    for row, each in zip(labels, documents, strict=False):
        row[: len(each)] = each
    return {"input_ids": labels.clamp(min=0), "labels": labels}


def loss_of(model: Any, is_swapped: bool, longest: int, paragraphs: list[bytes], step: int) -> Tensor:
    batch = (packed if is_swapped else padded)(draw_documents(paragraphs, longest, step), longest)
    with torch.autocast("cuda", torch.bfloat16, enabled=is_swapped and has_bfloat16(lab.DEVICE)):
        return model(**{name: each.to(lab.DEVICE) for name, each in batch.items()}).loss


def fit(model: Any, is_swapped: bool, paragraphs: list[bytes], longest: int, steps: int) -> dict[str, Any]:
    optimiser, cut = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.99)), len(paragraphs) * 9 // 10
    loss_on_text = functools.partial(loss_of, model, is_swapped, longest)
    curves: dict[str, Any] = {"training": [], "held out": []}
    for step in range(steps):
        optimiser.param_groups[0]["lr"] = 1e-3 * share_of_peak(step, steps)
        loss = loss_on_text(paragraphs[:cut], step)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        curves["training"].append([step, round(loss.item(), 4)])
        if (steps - step) % 30 == 1:
            with torch.no_grad():
                held_out = statistics.mean(loss_on_text(paragraphs[cut:], each).item() for each in range(4))
            curves["held out"].append([step + 1, round(held_out, 4)])
    return curves


def fine_tune_both(sizes: dict[str, Any], longest: int, steps: int) -> dict[str, Any]:
    (code, prose), plain = code_and_prose(longest // 2), qwen(**sizes).to(lab.DEVICE)
    swapped = copy.deepcopy(plain)
    use_kernels(swapped, fused_loss=True)
    fit(swapped, True, code, longest, steps)
    plain.load_state_dict(swapped.state_dict())
    runs = {"kernels, packed": fit(swapped, True, prose, longest, steps)}
    with in_plain_pytorch():
        runs = {"plain, padded": fit(plain, False, prose, longest, steps)} | runs
    entropy = bigram_entropy(torch.frombuffer(bytearray(b"".join(prose)), dtype=torch.uint8))
    return {"runs": runs, "bigram entropy": round(entropy, 4)}


@lab.experiment("Fine-tuning a small Qwen3.5 on the book's prose, with the kernels and without")
def hybrid_fine_tune() -> dict[str, Any]:
    return setting() | fine_tune_both(sizes_of(width=256, head=128), longest=256, steps=120)

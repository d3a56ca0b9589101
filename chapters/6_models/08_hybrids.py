# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Hybrids in transformers
#
# **Needs:** [Gated DeltaNet's whole layer](../5_layers_and_losses/18_gated_deltanet_layer.py);
# [Linear cross entropy](../5_layers_and_losses/07_linear_cross_entropy.py); [Training](05_training.py).
#
# Most people meet these layers inside a model that someone else wrote. A *hybrid*, such as Qwen3.5, has a recurrence in
# most of its layers, and softmax attention in the rest. The library transformers defines many of them. In this
# chapter we take one apart, put our kernels into it, and see what that does to a training step.
#
# You need transformers 5.17 or later. We download nothing: every model here is built from a configuration, with random
# weights. A pretrained one has the same layers, though we have not tested one.

# %%
import contextlib
import copy
import functools
import gc
import importlib
import inspect
import re
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from IPython.display import Markdown
from torch import Tensor

from fla_book import lab
from fla_book.integrations.transformers import use_kernels
from fla_book.lab.reports import table
from fla_book.ops.layers.causal_conv import causal_conv1d
from fla_book.ops.layers.gated_norm import rms_norm_gated
from fla_book.ops.losses.linear_cross_entropy import linear_cross_entropy
from fla_book.ops.recurrences.delta.chunk import chunk_gated_delta_rule
from fla_book.ops.rwkv7.training import bigram_entropy, has_bfloat16, share_of_peak
from fla_book.runtime import jit, recorded_launches

warnings.filterwarnings("ignore", "IProgress")  # transformers' progress bars ask for widgets, which we do not need

# %% [markdown]
# ## A small hybrid
#
# In Qwen3.5, three layers of every four are Gated DeltaNet. Each layer then has an MLP, as in any transformer.

# %% tags=["figure"]
lab.draw_boxes(
    "Eight layers of a hybrid. Every fourth is softmax attention, and the others are Gated DeltaNet",
    {"Δ is Gated DeltaNet, A is attention": [lab.Boxes("ΔΔΔ", 0), lab.Boxes("A", 1)] * 2},
)

# %% [markdown]
# transformers runs the rule with fla's kernels if it finds them, and the convolution with those of a package called
# `causal-conv1d`, which has to be compiled. Failing those, it uses plain PyTorch. That is the reference that we want,
# so `in_plain_pytorch` picks it, whatever you have installed.


# %% tags=["checks"] module="hybrids.qwen"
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


# %% fold="Choosing transformers' plain code" tags=["checks"] module="hybrids.qwen"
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


# %% [markdown]
# Here is the first layer of a tiny one. transformers starts with small weights, and with much faster decays than we
# did. A fault would hardly show, so we change both.

# %%
plain = qwen(initializer_range=0.2, **sizes_of(width=16, head=16)).to(lab.DEVICE)
for each in plain.model.layers[:3]:
    each.linear_attn.A_log.data.fill_(-3)
layer = plain.model.layers[0].linear_attn
for name, weight in layer.named_parameters():
    print(f"{name:20}{list(weight.shape)}")

# %% [markdown]
# We know all of these. `in_proj_z` makes the norm's gate, `in_proj_b` the logits of $\beta$, and `in_proj_a` those of
# the decay. This layer has one head of $q$, one of $k$ and two of $v$, each of 16. Between the projections and
# `out_proj` lie our three operators. To be sure, we write the layer again with its own weights, and compare.


# %%
def layer_by_hand(layer, x):
    mixed, _ = causal_conv1d(layer.in_proj_qkv(x), layer.conv1d.weight[:, 0], activation="silu")
    q, k, v = mixed.unflatten(2, (-1, 16)).split([1, 1, 2], dim=2)
    in_kernel = {"use_qk_l2norm_in_kernel": True, "use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True}
    decay = {"A_log": layer.A_log, "dt_bias": layer.dt_bias}
    o, _ = chunk_gated_delta_rule(q, k, v, layer.in_proj_a(x), layer.in_proj_b(x), **decay, **in_kernel)
    normed = rms_norm_gated(o, layer.in_proj_z(x).view_as(o), layer.norm.weight, None, eps=layer.norm.variance_epsilon)
    return layer.out_proj(normed.flatten(2))


CLOSE = 2e-3 if lab.DEVICE.type == "cuda" else 1e-4  # on a GPU, PyTorch's convolution may round to tf32
x = lab.randn(1, 20, 16)
with in_plain_pytorch():
    lab.assert_close(layer_by_hand(layer, x), layer(x), tolerance=CLOSE)

# %% [markdown]
# ## Swapping the kernels in
#
# transformers' layers call plain functions, with names like `causal_conv1d_fn`. The easy way in is to overwrite those
# names in their Python file, as `in_plain_pytorch` does for a moment. But that changes every model in the process,
# such as one that you keep to compare with. And the layer would still form its gates in PyTorch, in several small
# launches, before it called us.
#
# So this book's `use_kernels` gives each Gated DeltaNet layer of one model a new `forward`, much like ours above. It
# keeps the parameters and their names, so checkpoints and optimisers notice nothing. It still *calls* each projection
# and the norm, and does not just read their weights. So [hooks and adapters](01_block.py#Two-sets-of-parts) still run.

# %%
swapped = copy.deepcopy(plain)
print(use_kernels(swapped, fused_loss=True))

# %% [markdown]
# Other models with a short convolution, such as LFM2 and Mamba-2, have other things around it. We need not write those
# again. Such a layer runs a copy of its own `forward`, in which the names of the convolution and of
# [Mamba-2's scan](../2_linear_attention/15_mamba2_operators.py) mean our kernels.
#
# The last part to replace is the loss. Qwen3.5 has 248,320 tokens in its vocabulary, so the logits of 16,384 tokens are
# 16 GB in `float32`, and the backward pass holds several such tensors. With `fused_loss=True`, a call that has `labels`
# goes to `linear_cross_entropy`, and returns no logits. A trainer that adds up several batches' gradients passes
# `num_items_in_batch`, the number of targets in them all, and the loss's sum is then divided by that.
#
# Now the check. The loss and every gradient must be the plain model's, and our kernels must really have run.


# %%
def loss_and_gradients(model, **batch):
    loss = model(**batch).loss
    return loss, *torch.autograd.grad(loss, list(model.parameters()))


text = torch.tensor([list(b"One text. And another.")], device=lab.DEVICE)
with recorded_launches() as launches:
    found = loss_and_gradients(swapped, input_ids=text, labels=text)
with in_plain_pytorch():
    for actual, expected in zip(found, loss_and_gradients(plain, input_ids=text, labels=text), strict=True):
        lab.assert_close(actual.flatten(), expected.flatten(), tolerance=10 * CLOSE)
print(*dict.fromkeys(each.kernel.__name__ for each in launches), sep="\n")

# %% [markdown]
# ## Packed documents
#
# Padding wastes work, so trainers pack several documents into a row. transformers has three ways to say where they
# begin. Here they are, for documents of 3, 2 and 4 tokens. The last is our `cu_seqlens`, under another name.

# %% tags=["figure"]
lab.draw_boxes(
    "Three documents, described by each token's position, by each token's document, and by their bounds",
    {
        "position_ids": [lab.Boxes("012", 0), lab.Boxes("01", 1), lab.Boxes("0123", 2)],
        "seq_idx": [lab.Boxes("000", 0), lab.Boxes("11", 1), lab.Boxes("2222", 2)],
        "cu_seq_lens_q": [lab.Boxes("0359")],
    },
)

# %% [markdown]
# The trouble is that each kind of layer listens to a different one. PyTorch's attention gets a mask made from
# `position_ids`, if there is no cache and no `attention_mask`. fla's rule reads `cu_seq_lens_q`, and the compiled
# convolution reads `seq_idx`. The plain rule and convolution cannot use any of them. `DataCollatorWithFlattening`,
# which packs a batch for transformers' trainer, gives only the first by default. Then the second document starts from
# the first one's state, and nothing raises. We call that a *leak*. Here the plain model gets two documents in a row.
# The second's logits should be those that it gets alone, and they are not.

# %%
positions = torch.tensor([[*range(10), *range(12)]], device=lab.DEVICE)
with in_plain_pytorch():
    second_alone = plain(text[:, 10:]).logits
    with lab.rejected():
        lab.assert_close(plain(text, position_ids=positions).logits[:, 10:], second_alone, tolerance=CLOSE)

# %% [markdown]
# A swapped model finds the documents once, before its first layer, and then describes them in all three ways. They go
# down to the layers as arguments. Had we stored them on the model, a layer that activation checkpointing runs again
# might read the next batch's.

# %%
ways = {
    "position_ids": positions,
    "seq_idx": (positions == 0).cumsum(1) - 1,
    "cu_seq_lens_q": lab.bounds_of([10, 12]),
}
for name, description in ways.items():
    lab.assert_close(swapped(text, **{name: description}).logits[:, 10:], second_alone, tolerance=5 * CLOSE)

# %% [markdown]
# To count the documents, the host must wait for the GPU. We wait once, before the first layer. Waiting in every layer
# would stop the host from running ahead.
#
# Packed input raises if any part might leak: a recurrence that we left, or an attention that we have not checked. The
# error names it.
#
# ## The cost
#
# Now the smallest real size, Qwen3.5 0.8B, on one sequence of 16,384 tokens.


# %% tags=["checks"] module="hybrids.qwen"
def real_sizes() -> dict[str, int]:
    model = {"vocab_size": 248320, "hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24}
    attention = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256}
    heads = {"linear_num_key_heads": 16, "linear_num_value_heads": 16}
    return model | attention | heads | {"linear_key_head_dim": 128, "linear_value_head_dim": 128}


# %% [markdown]
# [As in RWKV-7](02_language_model.py#The-cost), each weight of a matrix costs a token six flops. Attention has two
# matmuls forward and five back, since it makes its scores again. Each covers half of the $T^2$ pairs, so a head of size
# $D$ takes $7 T^2 D$ flops. Between its projections, a Gated DeltaNet layer is bound by memory. Here `qkv` is three
# times the size of $v$, so the layer moves at least five tensors of that size forward, and nine back.

# %%
with torch.device("meta"):
    matrices = sum(each.numel() for each in qwen(**real_sizes()).parameters() if each.ndim == 2)
gpu, T = lab.recorded("deltanet_layer_speed").machine, 16384
floors = {
    "matmuls with weights": 6 * matrices * T / gpu.flops_per_second,
    "6 layers of attention": 6 * 8 * 7 * T**2 * 256 / gpu.flops_per_second,
    "18 of Gated DeltaNet": 18 * 14 * T * 16 * 128 * 2 / gpu.bytes_per_second,
}
print(f"On an {gpu.card}, at least:", *(f"{1e3 * each:4.0f} ms for {name}" for name, each in floors.items()), sep="\n")

# %% [markdown]
# At their floor, those 18 layers would take a few percent of the step. But
# [our kernels take several times that floor](../5_layers_and_losses/18_gated_deltanet_layer.py), and fla's over twice
# as long as ours. That gap is ours to win, and so is the loss. The other matmuls and the attention are not.
#
# ## A step, before and after
#
# The logits alone would fill much of the GPU. So "before" is the usual remedy: fla for the rule, and
# [Liger](https://github.com/linkedin/Liger-Kernel), with its defaults, for the loss, the plain norms, the MLP's
# activation and the rotary embedding, which gives attention its positions. `causal-conv1d` is not installed, so the
# convolution is PyTorch's. "After" keeps Liger's norms and MLP. It has our convolution, rule, gated norm and loss, and
# PyTorch's rotary embedding. We time a forward and backward pass, and then profile one.


# %% fold="How a step is measured" tags=["checks"] module="hybrids.qwen"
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


# %% tags=["checks"] module="hybrids.qwen"
@lab.experiment("Qwen3.5 0.8B in transformers, forward and backward, 1 × 16,384")
def hybrid_step() -> dict[str, Any]:
    contenders = {"fla with Liger": with_fla_and_liger, "fla_book": with_our_kernels}
    return setting() | {"steps": {name: measure_with(each, 16384, real_sizes()) for name, each in contenders.items()}}


# %%
steps = lab.findings(hybrid_step)["steps"]  # on a GPU with fla and Liger, add measure=True to run it yourself
before, after = steps.values()
rows = [
    (
        name,
        f"{each['ms']:.0f}",
        f"{before['ms'] / each['ms']:.2f}",
        f"{each['peak bytes'] / 1e9:.1f}",
        str(each["loss"]),
    )
    for name, each in steps.items()
]
Markdown(table(("Kernels", "Step, ms", "Speed-up", "Peak memory with the weights, GB", "Loss"), rows))

# %% [markdown]
# The step takes about half the time, in four fifths of the memory, and the loss is the same.
#
# A library that falls back in silence makes a weak peer. The profile names every kernel that ran, so we can check who
# did the work. Then we add up the times by kind.


# %% tags=["figure"]
def ran(step, word):
    return any(word in kernel for kernel in step["kernels"])


for word in ("chunk_gated_delta_rule", "liger_cross_entropy"):
    assert (ran(before, word), ran(after, word)) == (True, False), word
for word in ("delta_rule_bwd_states", "causal_conv_kernel", "gated_norm_kernel", "log_sum_exp"):
    assert (ran(before, word), ran(after, word)) == (False, True), word

GROUPS = {
    "attention": "sdpa|flash|fmha",
    "the convolution": "causal_conv|conv_depthwise|convolve|conv2d|wgrad|dgrad|fprop|nchw",
    "matmuls": "nvjet|gemm|cutlass|cublas",
    "PyTorch's small steps": "at::|Memcpy|Memset",
    "the rule": "delta_rule|chunk_|l2norm|solve_tril|recompute_w|wy_repr|segment|join_|for_kernel",
    "the loss": "cross_entropy|log_sum_exp|rescale|element_mul",
    "fused norms, MLPs and others": "",
}


def by_group(step):
    ms = dict.fromkeys(GROUPS, 0.0)
    for kernel, its_ms in step["kernels"].items():
        ms[next(group for group, pattern in GROUPS.items() if re.search(pattern, kernel))] += its_ms
    return ms


lab.plot_bars(
    "One step of Qwen3.5 0.8B, by kind of kernel", "ms", {name: by_group(each) for name, each in steps.items()}
)

# %% [markdown]
# Before the swap, "PyTorch's small steps" include the gated norm, the gates, the convolution's SiLU, and the copies
# between its `[B, D, T]` layout and the rule's. After it, those are all inside our kernels, or gone. That is half of
# the whole gain. A third is in the matmuls of the loss. Liger takes few tokens at a time when the vocabulary is this
# much larger than the width, and each such matmul goes over the whole head again. The convolution gives a sixth, and
# the rule itself little: with 16 heads on one sequence, its chains leave most of the GPU idle. What remains is
# mostly matmuls, near their floor, and attention, at about twice its own.
#
# ## Fine-tuning on packed text
#
# One step can agree while a run drifts. So we end as [we did with RWKV-7](05_training.py#A-run-on-a-GPU), with two runs
# from one start. Having no pretrained model, we make our own: a small hybrid first learns this book's code. Then we
# [fine-tune](07_fine_tuning.py) it on the book's prose, with each paragraph as a document.


# %% fold="Drawing documents from the book" tags=["checks"] module="hybrids.qwen"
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


# %% [markdown]
# The swapped model gets each batch packed into one row, with only `position_ids` to mark the documents. transformers
# shifts the labels by one, so a document's last token would be asked for the next one's first. A label of −100 there
# means that it is not asked. The plain model cannot keep packed documents apart, so it gets a row for each, padded on
# the right. Both then have the same targets, so we first check that they have the same loss.


# %% tags=["checks"] module="hybrids.qwen"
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


# %%
_, prose = code_and_prose(shortest=3)
with in_plain_pytorch():
    by_rows = loss_of(plain, False, 6, prose, step=0)
lab.assert_close(loss_of(swapped, True, 6, prose, step=0), by_rows, tolerance=10 * CLOSE)

# %% [markdown]
# The real run has a width of 256, heads of 128, and 2,048 bytes in a batch. The plain model works in `float32`, as a
# reference should. The swapped one works in `bfloat16`, under autocast.


# %% tags=["checks"] module="hybrids.qwen"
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


# %%
tuned = lab.findings(hybrid_fine_tune)
curves = torch.tensor([run["training"] for run in tuned["runs"].values()])[:, :, 1]
gap = (curves[1] / curves[0] - 1).abs().max().item()
assert gap < 0.01, gap
print(f"At no step do the training losses differ by more than {gap:.2%}.")
lab.plot_losses("Fine-tuning on this book's prose", tuned["runs"], tuned["bigram entropy"])

# %% [markdown]
# The two curves lie on one another, though one run is packed, in `bfloat16`, and never forms its logits.
#
# ## Your turn
#
# ```python
# import fla_book, transformers
#
# model = transformers.AutoModelForCausalLM.from_pretrained("Qwen/Qwen3.5-0.8B", dtype="bfloat16").cuda()
# print(fla_book.use_kernels(model, fused_loss=True))
# ```
#
# Then train or generate as before. Read what it prints: it says what was left, and whether you may pack.
#
# ## Takeaways
#
# - Change one model, and not its class. Call its submodules, so that hooks and adapters still run.
# - Every part that looks back in time needs the bounds, attention included. Where one cannot take them, raise.
# - Read the profile, to be sure that a peer ran its own kernels.
# - Before you trust a test of packing, see it fail on a model that leaks.
#
# ## Exercises
#
# **1.** Suppose that the convolution and the attention keep two documents apart, but the rule does not. With the decays
# that transformers starts from, a test of the logits may hardly notice. Why?
#
# <details markdown="1">
# <summary>Solution</summary>
#
# Qwen3.5 starts `dt_bias` at 1, and `exp(A_log)` at up to 16. So a typical head's decay is about
# $-8 \operatorname{softplus}(1) \approx -10$ at each token, and its state keeps $e^{-10}$ of what it held. Almost
# nothing crosses the boundary until training has slowed the decays.
#
# </details>
#
# **2.** Write a kernel that turns `cu_seqlens` into the other two descriptions: each token's position in its document,
# and its document's number. It has a program for each document, which writes `BT` tokens at a time. A document may be
# empty. Why does this direction need no wait for the GPU, when the opposite one does?


# %%
# The checker of exercise 2. Run it before the cell below.
@lab.exercise(hint="Load the document's two bounds, loop from one to the other, and mask the last tile.")
def describes_documents(kernel):
    lengths = [5, 0, 37, 1]
    ours = [torch.full((sum(lengths),), -1, dtype=torch.int32, device=lab.DEVICE) for _ in range(2)]
    kernel[(len(lengths),)](lab.bounds_of(lengths), *ours, BT=16)
    right = [[t for n in lengths for t in range(n)], [i for i, n in enumerate(lengths) for _ in range(n)]]
    for label, answer, values in zip(("positions", "numbers"), ours, right, strict=True):
        lab.assert_close(answer, answer.new_tensor(values), name=label)


# %% tags=["exercise"]
@jit
def my_describe_kernel(cu_seqlens_ptr, positions_ptr, numbers_ptr, BT: tl.constexpr):
    n = tl.program_id(0)
    # Load the bounds of document n.
    # For each tile of its tokens, store their positions, and n.


describes_documents.attempt(my_describe_kernel)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# Both results have a number for each token, and the host knows how many tokens there are. In the opposite direction the
# result has a number for each document. The host must allocate it, and only the GPU knows how many those are.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 2, in code
@jit
def describe_kernel(cu_seqlens_ptr, positions_ptr, numbers_ptr, BT: tl.constexpr):
    n = tl.program_id(0)
    start, end = tl.load(cu_seqlens_ptr + n), tl.load(cu_seqlens_ptr + n + 1)
    for first in range(start, end, BT):
        t = first + tl.arange(0, BT)
        tl.store(positions_ptr + t, t - start, mask=t < end)
        tl.store(numbers_ptr + t, n, mask=t < end)


describes_documents.verify(describe_kernel)

# %% [markdown]
# ## Sources
#
# - The model is `models/qwen3_5/modeling_qwen3_5.py` in [transformers](https://github.com/huggingface/transformers).
#   Its rule for packed positions is in `masking_utils.py`, and its shift of the labels in `loss/loss_utils.py`.
# - The peers are [fla](https://github.com/fla-org/flash-linear-attention) and
#   [Liger](https://github.com/linkedin/Liger-Kernel), whose `monkey_patch.py` shows the way of changing a whole file.

# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # The language model
#
# **Needs:** [Linear cross entropy](../5_layers_and_losses/07_linear_cross_entropy.py);
# [RWKV-7's block, piece by piece](01_block.py).
#
# A language model reads tokens, and after each one says how likely every possible next token is. Ours is an embedding,
# a stack of blocks, a norm, and the *head*, the linear map that makes the logits. In this chapter we build it and check
# it whole. Then we count what a training step should cost, and measure it.

# %%
import copy
import dataclasses
import functools
import importlib.util
import math
from collections.abc import Sequence
from typing import Any

import torch
from IPython.display import Markdown
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fla_book import lab
from fla_book.checks.common.inputs import BF16, FP32
from fla_book.checks.rwkv7.block import randomised, with_weights
from fla_book.checks.rwkv7.gates import blend_by_steps, gates_by_steps
from fla_book.checks.rwkv7.group_norm import group_norm_by_steps
from fla_book.lab.compare import relative_errors
from fla_book.lab.reports import table
from fla_book.ops.common.arguments import WIDEST
from fla_book.ops.common.varlen import count_sequences, with_zero_tail
from fla_book.ops.rwkv7.block import (
    KERNELS,
    PLAIN,
    Block,
    InnerWidths,
    Parts,
    State,
    add_norm,
    fill_orthogonally,
    initialise_block,
    usual_inner_widths,
)
from fla_book.runtime import (
    FLOATS,
    INDICES,
    LARGEST_HEAD,
    check_bounds,
    compile_ahead,
    may_read,
    operator,
    require_cu_seqlens,
    require_flag,
    require_integer,
    require_number,
    require_sequences,
    require_shape,
    require_tensor,
)
from fla_book.runtime.modes import is_transformed
from fla_book.runtime.modules import is_intercepted, is_plain_module, runs_only_stock_code
from fla_book.runtime.weights import fill_from_whole

# %% [markdown]
# ## The model

# %% tags=["figure"]
lab.draw_flow(
    "Tokens are embedded and pass through the blocks; the head gives either logits or, with targets, the loss",
    [
        [lab.Step("emb: look up a row for each token", 0, 12, inputs={6: "tokens"})],
        [lab.Step("the first block", 0, 12, 3, {6: "x"})],
        [lab.Step("the other blocks", 0, 12, 3, {2: "x", 6: "residual", 10: "v_first"})],
        [lab.Step("ln_out: add and normalise", 0, 12, 2, {2: "x", 6: "residual"})],
        [
            lab.Step("head: the logits", 0, 5.7, inputs={3: "features"}),
            lab.Step("or linear_cross_entropy", 6.3, 12, 0, {9: "features"}),
        ],
    ],
)

# %% [markdown]
# The model's state is a list with each block's three tensors. It has the same size after one token as after a million.
# A state from another model or another batch would fail somewhere deep inside, so we check it at the door, along with
# the tokens. The tokens' values are checked only where the host
# [`may_read`](../5_layers_and_losses/05_log_sum_exp.py#Across-devices) them without waiting. Under `vmap` it may not
# read one sample's, so we unwrap them, and check all the samples at once.
#
# The kernels check `cu_seqlens` themselves. For the plain model we do it in an `operator`, which sees real bounds even
# under `torch.compile` and `vmap`. It returns them, or a compiler would drop it as unused.


# %% fold="The checks of the state and the tokens" tags=["ops"] module="rwkv7.language_model"
def require_state(state: Any, layers: int, N: int, H: int, K: int, device: torch.device) -> None:
    if not isinstance(state, list | tuple):
        raise TypeError(f"state is of type {type(state).__name__}; expected the list that the model returned")
    if len(state) != layers or not all(isinstance(each, list | tuple) and len(each) == 3 for each in state):
        raise ValueError(f"state has {len(state)} entries; expected three tensors for each of {layers} layers")
    for layer, tensors in enumerate(state):
        for i, shape in enumerate([(N, H * K), (N, H, K, K), (N, H * K)]):
            require_shape(f"state[{layer}][{i}]", tensors[i], shape, "to match the model and the tokens", device)


def require_in_vocabulary(name: str, tokens: Tensor, vocab_size: int) -> None:
    if len(stray := tokens[(tokens < 0) | (tokens >= vocab_size)]):
        raise ValueError(f"{name} holds {int(stray[0])}; expected tokens from 0 to {vocab_size - 1}")


def check_tokens(name: str, tokens: Tensor, vocab_size: int, may_be_ignored: bool = False) -> None:
    if not torch.compiler.is_compiling() and may_read(tokens := torch.func.debug_unwrap(tokens)):
        require_in_vocabulary(name, tokens[tokens != -100] if may_be_ignored else tokens, vocab_size)


@operator
def checked_bounds(cu_seqlens: Tensor, T: int) -> Tensor:
    check_bounds(cu_seqlens, total=T)
    return cu_seqlens.clone(memory_format=torch.contiguous_format)


# %% [markdown]
# `cu_seqlens` may end before $T$, when a batch is padded to a fixed size. The tokens after its end, the
# [tail](../1_triton/02_packed_sequences.py#Clearing-the-tail), belong to no sequence. The shift and the recurrence pass
# them over, and every other step takes one token at a time, so they cannot reach a real one. That leaves the model's
# two ends. We read each as token 0, whatever it holds, and we blank its features and its target. The zeros come from
# the references' `with_zero_tail`. The comparison is made on the device, so the host does not wait.
#
# A training step launches some 30 different kernels. Triton compiles each when it is first launched, on one core, so
# the first step would take half a minute. If we knew all the launches beforehand, every core could help. The runtime's
# `compile_ahead` finds them by running a function on *fake* tensors, which have a shape and a device but no memory, so
# that a launch is only written down. It does so once, and only on a GPU. The function that we give it trains a twin of
# the model. Two layers are enough, since every block after the first is alike. A hook for all modules, or a patch to a
# class, would reach the twin too and be shown its fake tensors, so with one of those we do without. The twin is built
# on the `meta` device, where a tensor has a shape and no contents, so that it is never initialised.


# %% tags=["ops"] module="rwkv7.language_model"
def train_a_twin(sizes: tuple[int, int, int, InnerWidths], a_weight: Tensor, *batch: Any) -> None:
    V, D, K, inner_widths = sizes
    with torch.device("meta"):
        twin = LanguageModel(V, D, 2, K, inner_widths=inner_widths)
    if runs_only_stock_code(twin):
        weights = {name: a_weight.new_empty(each.shape) for name, each in twin.state_dict().items()}
        twin.load_state_dict(weights, assign=True)
        twin.loss(*batch).backward()


# %% [markdown]
# To train, we need the loss and not the logits, and
# [linear cross entropy](../5_layers_and_losses/07_linear_cross_entropy.py) gives it without ever holding them all. It
# would be natural to give that a method of its own. But PyTorch's wrappers, which compile a model or spread it over
# several GPUs, take hold only when the model is *called*. So `forward` does both jobs, and `loss` merely calls the
# model. A head that is not [plain](01_block.py#Two-sets-of-parts) must be called too, and then the logits are held
# after all.
#
# The option `checkpointing` is activation checkpointing: a block holds only its inputs, and runs a second time in the
# backward to get the rest. This is the [same trade](../4_dplr/02_dplr_recurrent_backward.py#Getting-the-states-back) of
# time for memory that the recurrence made. The second run must take the same path as the first, even if a hook has been
# removed in between. So a block with a hook inside is told to call all its modules. `torch.func` cannot run anything a
# second time, so under it the blocks hold all that they need.


# %% tags=["ops"] module="rwkv7.language_model"
def run_checkpointed(block: nn.Module, parts: Parts, *inputs: Any) -> Any:
    if not torch.compiler.is_compiling():
        if is_transformed():
            return block(parts, *inputs)
        if any(is_intercepted(each) for each in block.modules() if each is not block):
            parts = dataclasses.replace(parts, calls_every_module=True)
    return checkpoint(block, parts, *inputs, use_reentrant=False)


class LanguageModel(nn.Module):
    def __init__(
        self,
        vocab_size: int,
        width: int,
        layers: int,
        head_size: int = 64,
        *,
        kernels: bool = True,
        checkpointing: bool = False,
        inner_widths: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        self.vocab_size = V = require_integer("vocab_size", vocab_size, at_least=1)
        self.width = D = require_integer("width", width, at_least=1, at_most=WIDEST)
        self.head_size = K = require_integer("head_size", head_size, at_least=1, at_most=LARGEST_HEAD)
        self.layers = require_integer("layers", layers, at_least=1)
        if D % K:
            raise ValueError(f"width is {D}; expected a multiple of head_size, which is {K}")
        inner = usual_inner_widths(D) if inner_widths is None else inner_widths
        if not isinstance(inner, list | tuple) or len(inner) != 5:
            raise ValueError(f"inner_widths is {inner!r}; expected five sizes, for {', '.join(InnerWidths._fields)}")
        self.inner_widths = InnerWidths(*(require_integer("inner_widths", each, at_least=1) for each in inner))
        require_flag("checkpointing", checkpointing)
        self.kernels, self.checkpointing = kernels, checkpointing

        self.emb = nn.Embedding(V, D)
        self.blocks = nn.ModuleList(Block(D, K, self.inner_widths, layer == 0) for layer in range(layers))
        self.ln_out, self.head = nn.LayerNorm(D), nn.Linear(D, V, bias=False)
        if not self.emb.weight.is_meta:
            self.reset_parameters()

    @property
    def kernels(self) -> bool:
        return self.parts != PLAIN

    @kernels.setter
    def kernels(self, kernels: bool) -> None:
        require_flag("kernels", kernels)
        self.parts = KERNELS if kernels else PLAIN

    def reset_parameters(self) -> None:
        """Give every weight its published initial value. Under `fully_shard`, every rank must call this."""
        with torch.no_grad():
            embeddings = self.emb.weight
            whole = torch.empty(embeddings.shape, dtype=embeddings.dtype, device=embeddings.device)
            fill_from_whole(embeddings, whole.uniform_(-1e-4, 1e-4))
            for layer, block in enumerate(self.blocks):
                initialise_block(block, layer, self.layers)
            self.ln_out.reset_parameters()
            fill_orthogonally(self.head.weight, 0.5 * math.sqrt(max(self.vocab_size / self.width, 1)))

    def parameter_groups(self, lr: float, weight_decay: float = 0.1) -> list[dict[str, Any]]:
        """The published groups, for an optimiser such as AdamW.

        Only the full-rank matrices get weight decay, and `w0` learns twice as fast as the rest.
        """
        lr = require_number("lr", lr, at_least=0)
        weight_decay = require_number("weight_decay", weight_decay, at_least=0)
        others: dict[str, Any] = {"params": [], "lr": lr, "weight_decay": 0.0}
        matrices: dict[str, Any] = {"params": [], "lr": lr, "weight_decay": weight_decay}
        faster: dict[str, Any] = {"params": [], "lr": 2 * lr, "weight_decay": 0.0}
        for name, weight in self.named_parameters():
            is_large = name.endswith(".weight") and weight.ndim == 2
            group = faster if name.endswith(".w0") else matrices if is_large else others
            group["params"].append(weight)
        return [others, matrices, faster]

    def features(
        self, tokens: Tensor, state: State | None = None, cu_seqlens: Tensor | None = None
    ) -> tuple[Tensor, State]:
        """As `forward`, but stopping before the head, with `[B, T, width]` features in place of the logits."""
        device = self.emb.weight.device if is_plain_module(self.emb, nn.Embedding) else None  # a hook may move either
        require_tensor("tokens", tokens, "B T", dtypes=INDICES, device=device)
        require_flag("checkpointing", self.checkpointing)
        if cu_seqlens is not None:
            require_cu_seqlens(cu_seqlens, tokens.device)
            if not self.kernels:
                cu_seqlens = checked_bounds(cu_seqlens, tokens.shape[1])
        tokens = with_zero_tail(tokens, cu_seqlens)
        check_tokens("tokens", tokens, self.vocab_size)
        x, residual, v_first, new_state = self.emb(tokens), None, None, []
        require_sequences("tokens", x, cu_seqlens)
        if state is not None:
            N, K = count_sequences(x, cu_seqlens), self.head_size
            require_state(state, len(self.blocks), N, self.width // K, K, x.device)

        for layer, block in enumerate(self.blocks):
            arguments = self.parts, x, residual, v_first, state and state[layer], cu_seqlens
            results = run_checkpointed(block, *arguments) if self.checkpointing else block(*arguments)
            x, residual, v_first, block_state = results
            new_state.append(block_state)
        return with_zero_tail(add_norm(self.parts, self.ln_out, x, residual), cu_seqlens), new_state

    def forward(
        self,
        tokens: Tensor,
        state: State | None = None,
        cu_seqlens: Tensor | None = None,
        *,
        targets: Tensor | None = None,
    ) -> tuple[Tensor, State]:
        """Read the tokens, and predict what follows each.

        Args:
            tokens: `[B, T]`, int32 or int64.
            state: What an earlier call returned, to go on from there. It is not modified. None starts afresh.
            cu_seqlens: The `[N + 1]` bounds of packed sequences. B is then 1. Any tokens after the last bound are
                padding: they affect nothing, their logits are zero, and their targets are not counted.
            targets: Return `loss` in place of the logits. Under `DistributedDataParallel`, train with this.

        Returns:
            The `[B, T, vocab_size]` logits, and the state. For each layer, that has three tensors with a row for each
                sequence: `[N, width]`, `[N, H, head_size, head_size]` and `[N, width]`.
        """
        is_training = targets is not None and self.kernels and torch.is_grad_enabled()
        if is_training and (weight := next(self.parameters())).dtype in FLOATS:
            sizes = self.vocab_size, self.width, self.head_size, self.inner_widths
            compile_ahead(train_a_twin, sizes, weight, tokens, targets, cu_seqlens)
        x, state = self.features(tokens, state, cu_seqlens)
        head = self.head
        is_plain = self.parts.may_fuse(head, nn.Linear)
        if targets is None:
            keeps_zeros = is_plain and head.bias is None
            return head(x) if keeps_zeros else with_zero_tail(head(x), cu_seqlens), state

        require_tensor("targets", targets, dtypes=INDICES, device=tokens.device)
        if targets.shape != tokens.shape:
            raise ValueError(f"targets has shape {list(targets.shape)}; expected {list(tokens.shape)}, like tokens")
        if cu_seqlens is not None:
            is_padding = torch.arange(targets.shape[1], device=targets.device) >= cu_seqlens[-1]
            targets = torch.where(is_padding, -100, targets)
        check_tokens("targets", targets, self.vocab_size, may_be_ignored=True)
        if is_plain:
            return self.parts.loss(x, targets, head.weight, head.bias), state
        return self.parts.loss_of_logits(head(x), targets), state

    def loss(self, tokens: Tensor, targets: Tensor, cu_seqlens: Tensor | None = None) -> Tensor:
        """The mean cross entropy, in nats. `targets[b, t]` is what follows `tokens[b, t]`, or −100 for nothing."""
        require_tensor("targets", targets, dtypes=INDICES)
        return self(tokens, None, cu_seqlens, targets=targets)[0]


# %% [markdown]
# The embeddings start tiny, and `ln0` scales them up. So one small step of the optimiser moves a token far, and the
# model soon leaves its random start behind. We come back to `parameter_groups` when we [train](05_training.py). Here is
# a toy model, running through the real kernels. It knows nothing yet, so its loss is near that of a guess among 50
# tokens, which is $\ln 50$. A loss in natural logarithms is said to be in *nats*.

# %%
model, tokens = LanguageModel(50, 32, 2, 16).to(lab.DEVICE), lab.labels(50, 1, 13)
print(f"Loss {model.loss(tokens[:, :-1], tokens[:, 1:]).item():.2f}, against {math.log(50):.2f} for a guess")
print("A layer's state:", [list(each.shape) for each in model(tokens)[1][0]])

# %% [markdown]
# ## Checks
#
# First, the kernels must give the plain model's loss and every one of its gradients. The full-size cases have the
# shapes that we are about to time and to train, since each shape compiles to other code. For them, the `float64` model
# has to save memory: it checkpoints its blocks, and makes its logits a piece at a time.
#
# In 16 bits there is a snag. Now and then the recurrence's output for one head is nearly zero, and
# [its group norm](../5_layers_and_losses/13_gated_group_norm.py) then magnifies every rounding error by up to
# $1 / \sqrt\varepsilon = 40$. A few such tokens can move a gradient by a tenth or more, in the plain model just as in
# ours. A tolerance that wide would hide faults, so the 16-bit cases raise that norm's $\varepsilon$ to 1.


# %% tags=["checks"] module="rwkv7.language_model"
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


# %% [markdown]
# Next, the state must hold all that matters of the past. We read a prompt with the chunked kernel and go on token by
# token with the recurrent one, and must get the logits of a single pass. Likewise a packed batch must equal its
# sequences run apart, in their states too.


# %% tags=["checks"] module="rwkv7.language_model"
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


# %%
lab.run(model_matches_reference, model_continues_a_prompt, packed_sequences_run_as_if_apart)

# %% [markdown]
# It is easy to think of $S$ as the whole state, and to forget the caches. The model would still write, a little worse.

# %%
with lab.rejected():
    model_continues_a_prompt.function(16, 16, 3, FP32, keep=lambda state: [(0 * x, S, 0 * y) for x, S, y in state])

# %% [markdown]
# ## The cost
#
# Take the smallest published model: 12 layers, a width of 768 and a vocabulary of $V$ = 65,536. A step has 8 × 4,096
# tokens. Each weight of a matrix costs a token two flops forward, and four backward. A block has $12.75\, D^2$ such
# weights, as the last chapter's first exercise found, and the head has $V D$. The embedding is only looked up.
#
# Between the matmuls come our own kernels, whose passes we counted in their chapters. A
# [fused norm](../5_layers_and_losses/04_dropout_add_norm.py#The-cost) makes eight in place of nine, since with no
# dropout its two input gradients are one tensor. Channel mixing's inner tensor is four times as wide, so a pass over it
# counts as four. Where two operators read one tensor, autograd makes three more to add its gradients. That happens to
# the input of time mixing, to $r$, $k$ and $v$, and to `v_first`.

# %%
gpu, T, D, V, layers = lab.recorded("model_speed").machine, 8 * 4096, 768, 65536, 12
passes = {
    "two norms": 2 * 8,
    "shift and mixes": 4 + 17,
    "gates and value residual": 17 + 11,
    "recurrence": 39,
    "gated group norm": 17,
    "channel mixing": 5 + 4 * 5,
    "adding gradients": 5 * 3,
}
one_pass = T * D * 2 / gpu.bytes_per_second * 1e3
print(f"The blocks' matmuls: {6 * T * layers * 12.75 * D**2 / gpu.flops_per_second * 1e3:.0f} ms")
print(f"The head's matmuls: {6 * T * V * D / gpu.flops_per_second * 1e3:.0f} ms")
print(f"{sum(passes.values())} passes in each block: {layers * sum(passes.values()) * one_pass:.0f} ms")

# %% [markdown]
# So in a model this narrow, moving the activations takes longer than multiplying by the blocks' weights. The matmuls
# grow with $D^2$ and the passes with $D$, so our kernels matter most to small models.
#
# ## Performance
#
# We time the loss and all the gradients, in `bfloat16`. The peer is fla's `RWKV7ForCausalLM` with its default settings,
# apart from taking our sizes. It is given our weights, under its own names, so its error can be measured too. "Before
# fusing" has the step-by-step versions of the gates, the value residual and the gated group norm. The floor counts only
# the matmuls. `in_a_graph` shows how to take the host out of a step whose shapes never change.

# %% tags=["checks"] module="rwkv7.language_model"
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


# %%
lab.show(model_speed, memory=True)

# %% [markdown]
# At the full size, our step is 1.75 times as fast as fla's, in about two thirds of its memory. Fusing the steps
# around the recurrence saved about a sixth of our time. Checkpointing cuts the memory to a seventh.
#
# The plot shows the floor over the time, so a curve that halves with $T$ means that the time has not changed. Most do
# so on the left, where we are timing the host. It needs about 100 ms to launch our step, which is as long as the GPU
# takes at the full size. fla needs about 160. Checkpointing runs each forward twice, so the host takes longer than the
# GPU even at the full size.
#
# The CUDA graph takes the host out. At a quarter of the tokens it is nearly four times as fast, and at the full size it
# gains only 3%. So for a model this small, use a graph or keep the batches large. The graph holds its activations from
# one call to the next, which is why the table sees no memory for it.
#
# ### How much the errors mean
#
# In the table our error is 0.25, and fla's 0.09. Each is the largest among some 400 gradients, with the model's real
# $\varepsilon$ of 0.00064. So they show the snag that we met in the checks. Is ours the worse model, or was it unlucky?
# We draw the weights and the tokens eight times, with $T$ = 1,024. Then we do the same with $\varepsilon = 1$, where no
# token is magnified.


# %% fold="The worst gradient of each draw" tags=["checks"] module="rwkv7.language_model"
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


# %% tags=["figure"]
def error_table(found):
    rows = []
    for eps, draws in found.items():
        rows += [(eps, name, *(f"{draw[name]:.3f}" for draw in draws)) for name in draws[0]]
    return Markdown(table(("ε", "Model", *"12345678"), rows, words=[1]))


lab.show_findings(model_errors, error_table)

# %% [markdown]
# With the real $\varepsilon$, the error varies threefold from draw to draw, and either model may be the worse one. None
# of these gaps is as wide as the table's, but one token can make such a gap. In the table's draw, three quarters of the
# squared error in our embeddings' gradient lies in one row, that of a sequence's first token. A first token's state
# holds one key, so its output is $(r \cdot k)\, v$, which is nearly zero whenever that one dot product is.
#
# With $\varepsilon = 1$ the errors are steady, and ours is about a tenth below fla's. So do not rank two models by one
# draw. Nor do such errors seem to harm learning: [a run with the kernels](05_training.py#A-run-on-a-GPU) keeps to the
# plain model's curve.
#
# ### Where the time goes
#
# PyTorch's profiler gives the name and the time of each kernel that the GPU ran. We sort them into kinds by their
# names.

# %% tags=["checks"] module="rwkv7.language_model"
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


# %%
lab.plot_bars("One step, before and after fusing", "ms", lab.findings(step_profile))

# %% [markdown]
# Fusing took away about five sixths of PyTorch's small steps, and added little to our own kernels. Most of those take
# about what their passes predicted. A pass in all twelve blocks is 0.2 ms, so the 17 + 11 + 17 passes of "keys, values,
# gate" should take about 9 ms, and they do. But the recurrence takes about twice its count, where
# [in its own benchmark](../4_dplr/06_dplr_backward.py) it took about 1.4 times. It takes each head's chunks in turn,
# and this batch has just 96 heads for 132 SMs. The matmuls take about a quarter longer than at the GPU's best rate, and
# the count left out the cross entropy's passes over the logits.
#
# Nearly half of the step is now matmuls, which no fusing can remove. The target, twice fla's speed, needs a CUDA graph
# and 9 ms less on the GPU. What is left to fuse gives about half of that. Timed alone, a Triton matmul that applies the
# squared ReLU before it stores its tile would save 2.5 ms of the step, and one kernel for the shift and the mixes 1.8
# ms. The book has neither. Cutting the recurrence into segments would add 6 ms.
#
# ## Takeaways
#
# - Whatever a wrapper must see has to go through `forward`.
# - A model with a state owes two more proofs: that pieces equal the whole, and that packed sequences equal separate
#   ones.
# - Count a model as you would a kernel, in flops and passes, and let a profile say where the count is off.
#
# ## Exercises
#
# **1.** How much memory would this step's logits take? Compare that with what the table says the whole step takes.
#
# <details markdown="1">
# <summary>Solution</summary>
#
# 32,768 × 65,536 numbers of two bytes are 4.3 GB, and their gradient is as much again. Together that is about two
# fifths of what the whole step takes now.
#
# </details>
#
# **2.** A text is too long for one step. Show how to train on it in pieces, with the memory of one piece.
#
# <details markdown="1">
# <summary>Solution</summary>
#
# Hand each piece the state of the one before, but detach it, so that the backward stops there. The losses are exact.
# The gradients lack only what a piece could have done for later ones.
#
# </details>

# %% tags=["solution"]
# The solution to exercise 2, in code
model, text, state, losses = random_model(), lab.labels(50, 1, 41), None, []
model.kernels = False
for tokens, targets in zip(text[:, :-1].split(20, dim=1), text[:, 1:].split(20, dim=1), strict=True):
    loss, state = model(tokens, state, targets=targets)
    (loss / 2).backward()  # each piece has half of the targets
    state, losses = [[each.detach() for each in layer] for layer in state], [*losses, loss]
lab.assert_close(sum(losses) / 2, model.loss(text[:, :-1], text[:, 1:]))

# %% [markdown]
# ## Sources
#
# - The initial values and the optimiser's groups are those of the
#   [training code](https://github.com/BlinkDL/RWKV-LM/tree/main/RWKV-v7/train_temp) in RWKV-LM. That code and
#   [fla's model](https://github.com/fla-org/flash-linear-attention) also add a small pull on each token's largest logit
#   to the gradient. Ours is the plain cross entropy.
# - Activation checkpointing is the method of Tianqi Chen, Bing Xu, Chiyuan Zhang and Carlos Guestrin,
#   [Training Deep Nets with Sublinear Memory Cost](https://arxiv.org/abs/1604.06174).

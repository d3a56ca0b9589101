# Extracted from chapters/6_models/02_language_model.py. Edit there, and run `fla-book extract`.
"""The language model and its loss."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fla_book.ops.common.arguments import WIDEST
from fla_book.ops.common.varlen import count_sequences, with_zero_tail
from fla_book.ops.rwkv7.block import KERNELS, PLAIN, Block, InnerWidths, Parts, State, add_norm, fill_orthogonally
from fla_book.ops.rwkv7.block import initialise_block, usual_inner_widths
from fla_book.runtime import FLOATS, INDICES, LARGEST_HEAD, check_bounds, compile_ahead, may_read, operator
from fla_book.runtime import require_cu_seqlens, require_flag, require_integer, require_number, require_sequences
from fla_book.runtime import require_shape, require_tensor
from fla_book.runtime.modes import is_transformed
from fla_book.runtime.modules import is_intercepted, is_plain_module, runs_only_stock_code
from fla_book.runtime.weights import fill_from_whole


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


def train_a_twin(sizes: tuple[int, int, int, InnerWidths], a_weight: Tensor, *batch: Any) -> None:
    V, D, K, inner_widths = sizes
    with torch.device("meta"):
        twin = LanguageModel(V, D, 2, K, inner_widths=inner_widths)
    if runs_only_stock_code(twin):
        weights = {name: a_weight.new_empty(each.shape) for name, each in twin.state_dict().items()}
        twin.load_state_dict(weights, assign=True)
        twin.loss(*batch).backward()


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

# Extracted from chapters/35_language_model.py. Edit there, and run `fla-book extract`.
"""The language model: references, kernels and operators."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fla_book.ops.block import (
    KERNELS,
    PLAIN,
    Block,
    InnerWidths,
    add_norm,
    fill_orthogonally,
    initialise_block,
    matrix_of,
    usual_inner_widths,
)
from fla_book.ops.finding_chunks import count_sequences
from fla_book.ops.normalisation import WIDEST
from fla_book.runtime import (
    INDICES,
    LARGEST_HEAD,
    check_bounds,
    compile_ahead,
    may_read,
    require_flag,
    require_integer,
    require_number,
    require_sequences,
    require_shape,
    require_tensor,
)

State = list[tuple[Tensor, Tensor, Tensor]]


def require_state(state: Any, N: int, blocks: nn.ModuleList, device: torch.device) -> None:
    if not isinstance(state, list | tuple):
        raise TypeError(f"state is of type {type(state).__name__}; expected the list that the model returned")
    if len(state) != len(blocks) or not all(isinstance(each, list | tuple) and len(each) == 3 for each in state):
        raise ValueError(f"state has {len(state)} entries; expected three tensors for each of {len(blocks)} layers")
    H, K = blocks[0].get_parameter("att.r_k").shape
    for layer, tensors in enumerate(state):
        for i, shape in enumerate([(N, H * K), (N, H, K, K), (N, H * K)]):
            require_shape(f"state[{layer}][{i}]", tensors[i], shape, "to match the model and the tokens", device)


def require_in_vocabulary(name: str, tokens: Tensor, vocab_size: int) -> None:
    if len(stray := tokens[(tokens < 0) | (tokens >= vocab_size)]):
        raise ValueError(f"{name} holds {int(stray[0])}; expected tokens from 0 to {vocab_size - 1}")


def train_a_twin(sizes: tuple[int, InnerWidths], embedding: Tensor, *batch: Any) -> None:
    (V, D), (K, inner_widths) = embedding.shape, sizes
    with torch.device("meta"):
        twin = LanguageModel(V, D, 2, K, inner_widths=inner_widths)
    weights = {name: embedding.new_empty(each.shape) for name, each in twin.state_dict().items()}
    twin.load_state_dict(weights, assign=True)
    twin.loss(*batch).backward()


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
        """Give every weight its published initial value."""
        with torch.no_grad():
            self.emb.weight.uniform_(-1e-4, 1e-4)
            for layer, block in enumerate(self.blocks):
                initialise_block(block, layer, self.layers)
            self.ln_out.reset_parameters()
            fill_orthogonally(self.head.weight, 0.5 * math.sqrt(max(self.vocab_size / self.width, 1)))

    def parameter_groups(self, lr: float, weight_decay: float = 0.1) -> list[dict[str, Any]]:
        """The published groups, for an optimiser such as AdamW.

        Only the full-rank matrices get weight decay, and `w0` learns twice as fast as the rest.
        """
        lr, weight_decay = (
            require_number("lr", lr, at_least=0),
            require_number("weight_decay", weight_decay, at_least=0),
        )
        settings = (lr, 0.0), (lr, weight_decay), (2 * lr, 0.0)
        groups: list[dict[str, Any]] = [{"params": [], "lr": rate, "weight_decay": decay} for rate, decay in settings]
        for name, weight in self.named_parameters():
            is_large = name.endswith(".weight") and weight.ndim == 2
            groups[2 if name.endswith(".w0") else int(is_large)]["params"].append(weight)
        return groups

    def features(
        self, tokens: Tensor, state: State | None = None, cu_seqlens: Tensor | None = None
    ) -> tuple[Tensor, State]:
        """As `forward`, but stopping before the head, with `[B, T, width]` features in place of the logits."""
        require_tensor("tokens", tokens, "B T", dtypes=INDICES, device=self.emb.weight.device)
        require_flag("checkpointing", self.checkpointing)
        if not torch.compiler.is_compiling() and may_read(tokens):
            require_in_vocabulary("tokens", tokens, self.vocab_size)
        x, residual, v_first, new_state = self.emb(tokens), None, None, []
        require_sequences("tokens", x, cu_seqlens)
        if not self.kernels:
            check_bounds(cu_seqlens, total=tokens.shape[1])
        if state is not None:
            require_state(state, count_sequences(x, cu_seqlens), self.blocks, x.device)

        for layer, block in enumerate(self.blocks):
            arguments = self.parts, x, residual, v_first, state and state[layer], cu_seqlens
            results = checkpoint(block, *arguments, use_reentrant=False) if self.checkpointing else block(*arguments)
            x, residual, v_first, block_state = results
            new_state.append(block_state)
        return add_norm(self.parts, self.ln_out, x, residual), new_state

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
            cu_seqlens: The `[N + 1]` bounds of packed sequences. B is then 1.
            targets: Return `loss` in place of the logits. Under `DistributedDataParallel`, train with this.

        Returns:
            The `[B, T, vocab_size]` logits, and the state. For each layer, that has three tensors with a row for each
                sequence: `[N, width]`, `[N, H, head_size, head_size]` and `[N, width]`.
        """
        if targets is not None and self.kernels and torch.is_grad_enabled():
            sizes = self.head_size, self.inner_widths
            compile_ahead(train_a_twin, sizes, self.emb.weight, tokens, targets, cu_seqlens)
        x, state = self.features(tokens, state, cu_seqlens)
        if targets is None:
            return self.head(x), state
        require_tensor("targets", targets, dtypes=INDICES, device=tokens.device)
        if targets.shape != tokens.shape:
            raise ValueError(f"targets has shape {list(targets.shape)}; expected {list(tokens.shape)}, like tokens")
        if not torch.compiler.is_compiling() and may_read(targets):
            require_in_vocabulary("targets", targets[targets != -100], self.vocab_size)
        return self.parts.loss(x, targets, matrix_of("head", self.head)), state

    def loss(self, tokens: Tensor, targets: Tensor, cu_seqlens: Tensor | None = None) -> Tensor:
        """The mean cross entropy, in nats. `targets[b, t]` is what follows `tokens[b, t]`, or −100 for nothing."""
        require_tensor("targets", targets, dtypes=INDICES)
        return self(tokens, None, cu_seqlens, targets=targets)[0]

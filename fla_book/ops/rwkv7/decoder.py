# Extracted from chapters/6_models/03_rwkv7_decoding.py. Edit there, and run `fla-book extract`.
"""Choosing a step of decoding, and replaying it from a CUDA graph."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fla_book.ops.rwkv7.block import KERNELS, Block, InnerWidths, State, add_norm
from fla_book.ops.rwkv7.fused_step import Multiply, held_by_a_head, step_blocks
from fla_book.ops.rwkv7.gemv import by_gemv, by_matmuls
from fla_book.runtime.modes import is_transformed
from fla_book.runtime.modules import has_plain_weights, is_stock_function, runs_only_stock_code


def fused_step(model: Any, tokens: Tensor, state: State, multiply: Multiply) -> Tensor:
    x = add_norm(KERNELS, model.blocks[0].ln0, model.emb(tokens), None)
    x, residual = step_blocks(model.blocks, x[:, 0].contiguous(), state, multiply)
    return model.head(add_norm(KERNELS, model.ln_out, x[:, None], residual[:, None]))[:, 0]


def step_by_calling(model: Any, tokens: Tensor, state: State) -> Tensor:
    logits, new_state = model(tokens, state)
    for i in range(3):  # one launch copies this tensor of every layer
        torch._foreach_copy_([layer[i] for layer in state], [layer[i] for layer in new_state])
    return logits[:, 0]


def outline(block: nn.Module) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, module in block.named_modules(remove_duplicate=False):
        weights = {own: (each.shape, each.layout) for own, each in module._parameters.items() if each is not None}
        found[name] = type(module), weights, has_plain_weights(module), getattr(module, "num_groups", None)
    return found


@functools.cache
def usual_outline(D: int, K: int, inner: InnerWidths, is_first: bool) -> dict[str, Any]:
    with torch.device("meta"):
        return outline(Block(D, K, inner, is_first))


def is_as_made(model: Any) -> bool:
    if model.parts != KERNELS or not runs_only_stock_code(model) or not is_stock_function(model.features):
        return False
    sizes = model.width, model.head_size, model.inner_widths
    return len(model.blocks) > 0 and all(
        outline(block) == usual_outline(*sizes, layer == 0) and is_stock_function(block.att.finish)
        for layer, block in enumerate(model.blocks)
    )


Step = Callable[[Any, Tensor, State], Tensor]
MOST_HELD, MOST_HELD_BY_MANY, MANY_HEADS = 2**16, 2**15, 1024
MOST_FEATURES_FOR_GEMV = 8192


def choose_step(model: Any, tokens: Tensor) -> Step:
    if torch.compiler.is_compiling() or is_transformed():  # our three kernels are not registered with PyTorch
        return step_by_calling
    features, K = len(tokens) * model.width, model.head_size
    most_held = MOST_HELD_BY_MANY if features // K > MANY_HEADS else MOST_HELD
    if held_by_a_head(K, model.inner_widths[:4]) > most_held or not is_as_made(model):
        return step_by_calling
    suits_gemv = tokens.is_cuda and features <= MOST_FEATURES_FOR_GEMV
    return functools.partial(fused_step, multiply=by_gemv if suits_gemv else by_matmuls)


def copy_of(state: State) -> State:
    dense = functools.partial(torch.clone, memory_format=torch.contiguous_format)
    return [(dense(time_cache), dense(S), dense(channel_cache)) for time_cache, S, channel_cache in state]


class Decoder(nn.Module):
    """Takes `[B, 1]` tokens to `[B, V]` logits, and keeps the state. The next call may overwrite the logits."""

    def __init__(self, model: nn.Module, state: State, use_graph: bool, step: Step | None = None) -> None:
        super().__init__()
        with torch.inference_mode(False), torch.no_grad():  # so that the buffers can be overwritten in any mode
            self.model, self.state = model, copy_of(state)
            self.tokens = state[0][0].new_zeros(len(state[0][0]), 1, dtype=torch.int64)
        self.fixed_step = step
        self.graph = self.capture() if use_graph else None

    def step(self, state: State) -> Tensor:
        step = self.fixed_step or choose_step(self.model, self.tokens)  # anew, as the model may have been changed
        return step(self.model, self.tokens, state)

    def capture(self) -> torch.cuda.CUDAGraph:
        # Autocast's cached copies of the weights could be freed while the graph still reads them.
        uncached = torch.autocast("cuda", enabled=torch.is_autocast_enabled("cuda"), cache_enabled=False)
        with torch.no_grad(), uncached, torch.cuda.device(self.tokens.device):
            self.step(copy_of(self.state))
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
                self.logits = self.step(self.state)
        return graph

    def forward(self, tokens: Tensor) -> Tensor:
        with torch.no_grad():
            self.tokens.copy_(tokens)
            if self.graph is None:
                return self.step(self.state)
        self.graph.replay()
        return self.logits

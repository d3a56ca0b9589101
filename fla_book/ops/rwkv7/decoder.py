# Extracted from chapters/6_models/03_rwkv7_decoding.py. Edit there, and run `fla-book extract`.
"""A step of decoding, replayed from a CUDA graph."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from fla_book.ops.rwkv7.fused_step import fused_step, may_fuse_step
from fla_book.ops.rwkv7.gemv import MOST_SEQUENCES_FOR_GEMV, by_gemv, by_matmuls
from fla_book.ops.rwkv7.language_model import LanguageModel, State

Step = Callable[[LanguageModel, Tensor, State], Tensor]


def step_by_calling(model: LanguageModel, tokens: Tensor, state: State) -> Tensor:
    logits, new_state = model(tokens, state)
    for old, new in zip(zip(*state, strict=True), zip(*new_state, strict=True), strict=True):
        torch._foreach_copy_(old, new)  # one launch for all the layers
    return logits[:, 0]


def choose_step(model: LanguageModel, tokens: Tensor) -> Step:
    if not may_fuse_step(model):
        return step_by_calling
    suits_gemv = tokens.is_cuda and len(tokens) <= MOST_SEQUENCES_FOR_GEMV
    return functools.partial(fused_step, multiply=by_gemv if suits_gemv else by_matmuls)


def copy_of(state: State) -> State:
    dense = functools.partial(torch.clone, memory_format=torch.contiguous_format)
    return [(dense(time_cache), dense(S), dense(channel_cache)) for time_cache, S, channel_cache in state]


class Decoder(nn.Module):
    """Takes `[B, 1]` tokens to `[B, V]` logits, and keeps the state. The next call may overwrite the logits."""

    def __init__(self, model: LanguageModel, state: State, use_graph: bool, step: Step | None = None) -> None:
        super().__init__()
        with torch.inference_mode(False), torch.no_grad():  # so that the buffers can be overwritten in any mode
            self.model, self.state = model, copy_of(state)
            self.tokens = state[0][0].new_zeros(len(state[0][0]), 1, dtype=torch.int64)
        self.step = step or choose_step(model, self.tokens)
        self.graph = self.capture() if use_graph else None

    def capture(self) -> torch.cuda.CUDAGraph:
        # Autocast's cached copies of the weights could be freed while the graph still reads them.
        uncached = torch.autocast("cuda", enabled=torch.is_autocast_enabled("cuda"), cache_enabled=False)
        with torch.no_grad(), uncached, torch.cuda.device(self.tokens.device):
            self.step(self.model, self.tokens, copy_of(self.state))
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
                self.logits = self.step(self.model, self.tokens, self.state)
        return graph

    def forward(self, tokens: Tensor) -> Tensor:
        with torch.no_grad():
            self.tokens.copy_(tokens)
            if self.graph is None:
                return self.step(self.model, self.tokens, self.state)
        self.graph.replay()
        return self.logits

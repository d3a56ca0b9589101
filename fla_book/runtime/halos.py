"""Context parallelism for an operator whose state is its last W inputs: each rank sends those to the ranks after it."""

from typing import Any

import torch
from torch import Tensor

from fla_book.runtime.host import accumulator_dtype
from fla_book.runtime.kernel import is_traced
from fla_book.runtime.modes import is_eager
from fla_book.runtime.ranks import gather_ranks, rank_and_count, sum_over_ranks
from fla_book.runtime.registration import Call, operator
from fla_book.runtime.slices import Slicing, sequence_before, to_device


def _unpacked_indices(rank: int, T: int, W: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """They are made on the device, so that a CUDA graph can hold them."""
    sent = torch.arange(T - W, T, device=device)
    if T >= W:
        return sent, torch.arange(rank * W, (rank + 1) * W, device=device)
    earlier = torch.arange(rank * T - W, rank * T, device=device)  # the negative ones are in the state
    heard = (earlier // T + 2) * W - T + earlier % T
    return sent.clamp(min=0), torch.where(earlier < 0, earlier + W, heard)


@operator
def halo_indices(like: Tensor, whole: Tensor | None, T: int, W: int, group: str) -> tuple[Tensor, Tensor]:
    """The W tokens that this rank sends, and the W rows that it takes from its state followed by all that was sent.

    A slice may be shorter than W, so those rows can come from several ranks.
    """
    if is_traced(like):
        return like.new_empty(W, dtype=torch.int64), like.new_empty(W, dtype=torch.int64)
    rank, _ = rank_and_count(group)
    if whole is None:
        return _unpacked_indices(rank, T, W, like.device)
    bounds = whole.tolist()

    def before_tail(rank: int) -> int:
        return min(max(bounds[-1] - rank * T, 0), T)

    sent = [max(t, 0) for t in range(before_tail(rank) - W, before_tail(rank))]
    n = sequence_before(bounds, rank * T)
    stop = min(bounds[n + 1], rank * T)
    earlier = [divmod(token, T) for token in range(max(bounds[n], stop - W), stop)]
    heard = [(sender + 2) * W - before_tail(sender) + t for sender, t in earlier]
    return to_device(sent, like), to_device([*range(W), *heard][-W:], like)


class LastTokens(torch.autograd.Function):
    """`x` for one use, and its tokens at `at`.

    Plain indexing would add a gradient of the size of `x`, nearly all zeros, which costs as much as the convolution.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, at: Tensor) -> tuple[Tensor, Tensor]:
        return x.view_as(x), x.index_select(1, at)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Any) -> None:
        ctx.save_for_backward(inputs[1])

    @staticmethod
    def backward(ctx: Any, dx: Tensor, dtokens: Tensor) -> tuple[Tensor, None]:
        (at,) = ctx.saved_tensors
        if not is_eager(dx, dtokens):
            return dx.index_add(1, at, dtokens), None
        return dx.index_add_(1, at, dtokens), None  # that one use made dx, so nobody else holds it


@operator
def gather_halos(tokens: Tensor, group: str) -> Tensor:
    return gather_ranks(tokens, group)


@operator
def gather_halos_backward(dhalos: Tensor, group: str) -> Tensor:
    total = dhalos.clone(memory_format=torch.contiguous_format)
    sum_over_ranks(total, group)
    return total[rank_and_count(group)[0]].clone()


@gather_halos.backward()
def gather_halos_gradients(call: Call, dhalos: Tensor) -> dict[str, Tensor]:
    return {"tokens": gather_halos_backward(dhalos, call.group)}


def with_halo(x: Tensor, states: Tensor | None, N: int, W: int, slicing: Slicing) -> tuple[Tensor, Tensor]:
    """`x`, to be passed to just one operator, and the `[N, D, W]` states with which its sequences enter the slice."""
    (B, T, D), wide = x.shape, accumulator_dtype(x.dtype)
    states = x.new_zeros(N, D, W, dtype=wide) if states is None else states.to(wide)
    if T == 0:
        return x, states
    sent_at, taken_at = halo_indices(torch.empty(0, device=x.device), slicing.whole, T, W, slicing.group)
    x, sent = LastTokens.apply(x, sent_at)
    heard = gather_halos(sent.to(wide), slicing.group).permute(1, 3, 0, 2).flatten(2)
    entering = torch.arange(B, device=x.device)
    halo = torch.cat([states.index_select(0, entering), heard], dim=2).index_select(2, taken_at)
    return x, states.index_copy(0, entering, halo)

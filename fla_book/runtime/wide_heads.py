"""Values of any width, as several narrower heads that share their keys.

No operator here mixes a value's features with each other, so the parts of a head can be computed apart.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fla_book.runtime.host import cdiv

LARGEST_HEAD = 256


def count_parts(v: Tensor) -> int:
    """How many heads each of this `[..., H, V]` tensor's becomes."""
    return cdiv(v.shape[-1], LARGEST_HEAD)


def share_among(parts: int, x: Tensor, dim: int) -> Tensor:
    """A copy of each head for each of its parts. In float16 a part's gradient could overflow where their sum fits."""
    return (x.float() if x.dtype == torch.float16 else x).repeat_interleave(parts, dim=dim)


def split_heads(x: Tensor, parts: int) -> Tensor:
    """From `[..., H, V]` to `[..., H · parts, V / parts]`, with zeros added if `parts` does not divide V."""
    width = cdiv(x.shape[-1], parts)
    if missing := parts * width - x.shape[-1]:
        x = torch.nn.functional.pad(x, (0, missing))
    return x.unflatten(-1, (parts, width)).flatten(-3, -2)


def join_heads(x: Tensor, parts: int, V: int) -> Tensor:
    """The inverse of `split_heads`."""
    whole = x.unflatten(-2, (x.shape[-2] // parts, parts)).flatten(-2)
    return whole[..., :V].contiguous()


def _split_states(S: Tensor, parts: int) -> Tensor:
    return split_heads(S.transpose(1, 2), parts).transpose(1, 2)


def _join_states(S: Tensor, parts: int, V: int) -> Tensor:
    return join_heads(S.transpose(1, 2), parts, V).transpose(1, 2).contiguous()


def by_narrow_heads(
    recurrence: Callable[..., Sequence[Tensor]], keys: Sequence[Any], v: Tensor, initial: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The output and the final state of `recurrence(*keys, v, initial)`, which is given only values that fit a tile.

    `keys` are all the `[B, T, H, ...]` tensors that a head's parts share. Any of them may be None.
    """
    V = v.shape[-1]
    if V <= LARGEST_HEAD:
        o, final, *_ = recurrence(*keys, v, initial)
        return o, final
    parts = count_parts(v)
    shared = [None if each is None else share_among(parts, each, dim=2) for each in keys]
    narrow_v = split_heads(v.float() if v.dtype == torch.float16 else v, parts)  # or the keys would be rounded back
    narrow_initial = None if initial is None else _split_states(initial, parts)
    o, final, *_ = recurrence(*shared, narrow_v, narrow_initial)
    is_kept = final.ndim == 4  # an operator returns an empty tensor for a state that nobody wants
    return join_heads(o, parts, V).to(v.dtype), _join_states(final, parts, V) if is_kept else final

# Extracted from chapters/06_states.py. Edit there, and run `fla-book extract`.
"""Linear attention, token by token: references, kernels and operators."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fla_book.ops.finding_chunks import count_sequences, join_pieces, split_sequences, with_zero_tail
from fla_book.runtime import (
    LARGEST_HEAD,
    accumulator_dtype,
    allocate,
    jit,
    require_number,
    require_sequences,
    require_shape,
    require_tensor,
)
from fla_book.runtime.stand_ins import tl


def linear_steps(v: Tensor, q: Tensor, k: Tensor, g: Tensor, S: Tensor) -> tuple[Tensor, Tensor]:
    tokens = zip(*(each.unbind(1) for each in (q, k, v, g)), strict=True)
    outputs = []
    for q_t, k_t, v_t, g_t in tokens:
        S = g_t[..., None, None].exp() * S + k_t[..., None] * v_t[..., None, :]
        outputs.append((q_t[..., None] * S).sum(-2))
    return torch.stack(outputs, dim=1) if outputs else v, S


def starting_state(k: Tensor, v: Tensor, initial_state: Tensor | None, cu_seqlens: Tensor | None) -> Tensor:
    wide = accumulator_dtype(v.dtype)
    shape = count_sequences(v, cu_seqlens), v.shape[2], k.shape[3], v.shape[3]
    return v.new_zeros(shape, dtype=wide) if initial_state is None else initial_state.to(wide, copy=True)


def each_sequence(
    function: Callable[..., tuple[Tensor, Tensor]], tensors: Sequence[Tensor], state: Tensor, cu_seqlens: Tensor | None
) -> tuple[Tensor, Tensor]:
    """`function(*tensors, state)` returns an output shaped like `tensors[0]`, and the new state."""
    if cu_seqlens is None:
        return function(*tensors, state)
    if len(state) == 0:
        return with_zero_tail(tensors[0], cu_seqlens), state
    pieces = [split_sequences(each, cu_seqlens) for each in tensors]
    outputs, states = zip(*map(function, *pieces, state.split(1)), strict=True)
    return join_pieces(outputs, tensors[0].shape[1]), torch.cat(states)


def default_scale(scale: float | None, K: int) -> float:
    return max(K, 1) ** -0.5 if scale is None else require_number("scale", scale)


def require_heads(name: str, value: Tensor, layout: str, device: torch.device | None = None) -> None:
    require_tensor(name, value, layout, device=device)
    if value.shape[-1] > LARGEST_HEAD:
        raise ValueError(f"{name} has heads of {value.shape[-1]} features; expected at most {LARGEST_HEAD}")


def require_recurrence(
    keys: dict[str, Tensor], v: Tensor, initial_state: Tensor | None, cu_seqlens: Tensor | None, grouped: bool = False
) -> None:
    """If `grouped`, several heads of v may share one of the keys, as the delta rule will allow."""
    (query, q), *others = keys.items()
    require_heads(query, q, "B T H K")
    require_sequences(query, q, cu_seqlens)
    for name, tensor in others:
        require_shape(name, tensor, q.shape, f"like {query}", q.device)
    require_tensor("v", v, "B T H V", device=q.device)
    (B, T, H, K), V = q.shape, v.shape[3]
    if grouped and H > 0 and v.shape[2] > 0:
        if v.shape[2] % H:
            raise ValueError(f"v has {v.shape[2]} heads; expected a multiple of {query}'s {H}")
        H = v.shape[2]
    require_shape("v", v, (B, T, H, V), f"to match {query}", q.device)
    if initial_state is not None:
        shape = count_sequences(q, cu_seqlens), H, K, V
        require_shape("initial_state", initial_state, shape, "which is [N, H, K, V]", q.device)


def chunk_simple_gla_ref(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_simple_gla` in plain PyTorch, one token at a time."""
    S = starting_state(k, v, initial_state, cu_seqlens)
    g = v.new_zeros(v.shape[:3]) if g is None else g
    o, S = each_sequence(linear_steps, [each.to(S.dtype) for each in (v, q, k, g)], S, cu_seqlens)
    return (default_scale(scale, k.shape[3]) * o).to(v.dtype), S if output_final_state else None


@jit
def state_tile(head: tl.tensor, i: tl.tensor, j: tl.tensor, K: tl.constexpr, V: tl.constexpr) -> Any:
    return (head * K + i[:, None]) * V + j[None, :], (i[:, None] < K) & (j[None, :] < V)


def allocate_outputs(k: Tensor, v: Tensor, cu_seqlens: Tensor | None, keep_final: bool) -> tuple[Tensor, Tensor]:
    shape = count_sequences(v, cu_seqlens), v.shape[2], k.shape[3], v.shape[3]
    return v.new_empty(v.shape), allocate(v, shape, accumulator_dtype(v.dtype) if keep_final else None)


def states_or_none(states: Tensor | None, v: Tensor) -> tuple[Tensor, int]:
    """A pointer that a kernel can always load from, and how many sequences' states lie there."""
    return (
        (v.new_empty(0, dtype=accumulator_dtype(v.dtype)), 0) if states is None else (states.contiguous(), len(states))
    )


def upstream_of(v: Tensor, do: Tensor | None, dfinal: Tensor | None, keep_final: bool) -> tuple[Tensor, Tensor | None]:
    """Autograd gives None for a result that was not used. The kernels can do without `dfinal`, but not without `do`."""
    return torch.zeros_like(v) if do is None else do, dfinal if keep_final else None

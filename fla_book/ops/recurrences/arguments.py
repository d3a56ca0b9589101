# Extracted from chapters/2_linear_attention/03_states.py, chapters/2_linear_attention/07_linear_attention_backward.py.
# Edit there, and run `fla-book extract`.
"""The checks of a recurrence's arguments."""

from torch import Tensor

from fla_book.ops.common.arguments import require_heads
from fla_book.ops.common.varlen import count_sequences
from fla_book.runtime import require_flag, require_number, require_sequences, require_shape, require_tensor


def default_scale(scale: float | None, K: int) -> float:
    return max(K, 1) ** -0.5 if scale is None else require_number("scale", scale)


def require_recurrence(
    keys: dict[str, Tensor],
    v: Tensor,
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
    grouped: bool = False,
    v_first: bool = False,
) -> None:
    """If `grouped`, several heads of v may share one of the keys, as later chapters allow."""
    (query, q), *others = keys.items()
    require_heads(query, q, "B T H K")
    if cu_seqlens is not None:
        require_sequences(query, q, cu_seqlens)
    shape, device = q.shape, q.device
    for name, tensor in others:
        require_shape(name, tensor, shape, f"like {query}", device)
    require_tensor("v", v, "B T H V", device=device)
    (B, T, H, K), (_, _, heads, V) = shape, v.shape
    if grouped and H > 0 and heads > 0:
        if heads % H:
            raise ValueError(f"v has {heads} heads; expected a multiple of {query}'s {H}")
        H = heads
    require_shape("v", v, (B, T, H, V), f"to match {query}", device)
    require_flag("state_v_first", v_first)
    if initial_state is not None:
        N = count_sequences(q, cu_seqlens)
        sizes, layout = ((N, H, V, K), "which is [N, H, V, K]") if v_first else ((N, H, K, V), "which is [N, H, K, V]")
        require_shape("initial_state", initial_state, sizes, layout, device)


def require_scalars(v: Tensor, **scalars: Tensor) -> None:
    B, T, H, _ = v.shape
    for name, tensor in scalars.items():
        require_shape(name, tensor, (B, T, H), "one number for each token and head of v", v.device)

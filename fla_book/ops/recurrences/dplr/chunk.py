# Extracted from chapters/4_dplr/07_chunk_rwkv7.py. Edit there, and run `fla-book extract`.
"""The DPLR rule's chunked operators."""

import math
from typing import Any

import torch
from torch import Tensor

from fla_book.ops.recurrences.arguments import default_scale, require_recurrence
from fla_book.ops.recurrences.dplr.backward import dplr
from fla_book.ops.recurrences.dplr.forward import Dplr, limit_and_hint
from fla_book.ops.recurrences.states import returned_state, turned
from fla_book.runtime import by_narrow_heads, group_of, require_flag, require_number, sliced, wants_gradient


def checked_dplr(
    keys: dict[str, Tensor],
    v: Tensor,
    initial: Tensor | None,
    cu_seqlens: Tensor | None,
    scale: float | None,
    keep_final: bool,
    lower_bound: float | None,
    v_first: bool,
    group: str | None,
) -> tuple[Tensor, Tensor | None]:
    """`keys` are q, k, a, b and w, under the caller's names."""
    require_recurrence(keys, v, initial, cu_seqlens, v_first=v_first)
    require_flag("output_final_state", keep_final)
    if lower_bound is not None and not (isinstance(lower_bound, float) and lower_bound == -math.inf):
        lower_bound = require_number("lower_bound", lower_bound, at_most=0)
    shared = list(keys.values())
    saving = any(map(wants_gradient, (*shared, v, initial)))
    hint = None if v.dtype == torch.float64 else lower_bound  # hinted float64 can crash Triton 3.6's assembler
    options = Dplr(default_scale(scale, shared[0].shape[3]), *limit_and_hint(hint), keep_final, saving, group=group)

    def recurrence(q: Tensor, k: Tensor, a: Tensor, b: Tensor, w: Tensor, v: Tensor, initial: Tensor | None) -> Any:
        q, k, a, b = (each.to(v.dtype) for each in (q, k, a, b))
        return dplr(q, k, v, a, b, w, initial, cu_seqlens, options)

    o, final = by_narrow_heads(recurrence, shared, v, turned(initial, v_first))
    return o, returned_state(final, keep_final, v_first)


@sliced("v")
def chunk_dplr_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    gk: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    process_group: Any = None,
) -> tuple[Tensor, Tensor | None]:
    """The DPLR rule, by chunks: for each token `S ← diag(exp gk) S + b (aᵀS) + k vᵀ`, and then `o = scale · qᵀS`.

    Args:
        q: `[B, T, H, K]`, with K at most 256. So are `k`, `a` and `b`. All four are rounded to the dtype of `v`.
        v: `[B, T, H, V]`.
        gk: Shaped like `q`: the natural logarithm of the decay factor, from 0 to −inf. It keeps its own dtype.
        scale: None means `K ** -0.5`.
        initial_state: `[N, H, K, V]`. None stands for zeros.
        output_final_state: Return the state after each sequence. For an empty one, that is its initial state.
        cu_seqlens: The `[N + 1]` bounds of packed sequences. B is then 1.
        lower_bound: A promise that no decay is below this. From −1 up it saves time. If the promise is broken, each
            result is still right, or else NaN.
        state_v_first: Both states are `[N, H, V, K]`.
        process_group: Each of its ranks passes an equal slice of the T axis, in order. `cu_seqlens` and both states
            describe the whole.

    Returns:
        The output, like `v`, and the final state or None. The state is float32, or float64 if `v` is.
    """
    keys = {"q": q, "k": k, "a": a, "b": b, "gk": gk}
    options = scale, output_final_state, lower_bound, state_v_first, group_of(process_group)
    return checked_dplr(keys, v, initial_state, cu_seqlens, *options)


@sliced("v")
def chunk_rwkv7(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    scale: float | None = 1.0,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    process_group: Any = None,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_dplr_delta_rule(r, k, v, a, b, w, ...)`, with a default scale of 1.

    In an RWKV-7 model, `a` is `-kk`, `b` is `kk` times the rate, and `w` is the logarithm of the decay factor. That
    is never below −0.607, so pass `lower_bound=-0.61`.
    """
    keys = {"r": r, "k": k, "a": a, "b": b, "w": w}
    options = scale, output_final_state, lower_bound, state_v_first, group_of(process_group)
    return checked_dplr(keys, v, initial_state, cu_seqlens, *options)

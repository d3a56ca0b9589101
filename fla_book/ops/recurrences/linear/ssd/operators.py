# Extracted from chapters/2_linear_attention/15_mamba2_operators.py. Edit there, and run `fla-book extract`.
"""The chunked operators of Mamba-2 and of linear attention."""

import math
from typing import Any

import torch
from torch import Tensor

from fla_book.ops.common.arguments import require_heads
from fla_book.ops.common.varlen import clear_tail, count_sequences
from fla_book.ops.recurrences.arguments import default_scale, require_recurrence, require_scalars
from fla_book.ops.recurrences.driver import Outputs, allocate_entering, from_entering, run_chunks
from fla_book.ops.recurrences.linear.backward import Linear, by_three_runs
from fla_book.ops.recurrences.linear.forward import LinearInputs
from fla_book.ops.recurrences.linear.ssd.backward import allocate_summed, run_group_gradients, run_ssd_chains
from fla_book.ops.recurrences.linear.ssd.backward import run_step_gradients
from fla_book.ops.recurrences.linear.ssd.chain import prepare_ssd
from fla_book.ops.recurrences.linear.ssd.factors import Ssd, SsdInputs, as_kernels_read
from fla_book.ops.recurrences.linear.ssd.reference import find_restarts
from fla_book.ops.recurrences.states import allocate_outputs, returned_state, turned, upstream_of
from fla_book.ops.recurrences.windows import with_windows
from fla_book.runtime import INDICES, Call, allocate_gradients, check_bounds, gather_ranks, group_of, is_traced
from fla_book.runtime import operator, rank_and_count, require_flag, require_integer, require_number, require_sequences
from fla_book.runtime import require_shape, require_tensor, sliced, unless_empty


@operator
def ssd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    A: Tensor | None,
    dt_bias: Tensor | None,
    skip: Tensor | None,
    gate: Tensor | None,
    restarts: Tensor | None,
    initial: Tensor | None,
    cu_seqlens: Tensor | None,
    options: Ssd,
) -> tuple[Tensor, Tensor, Tensor]:
    check_bounds(cu_seqlens, total=v.shape[1])
    o, final = allocate_outputs(k, v, cu_seqlens, options.keep_final)
    entering = allocate_entering(k, v, initial, options.group)
    if not is_traced(v):
        inputs = as_kernels_read(SsdInputs(q, k, v, g, A, dt_bias, skip, gate, restarts))
        chain, plan = prepare_ssd(inputs, cu_seqlens, options)
        run_chunks(chain, plan, initial=initial, into=Outputs(*unless_empty(o, final)), entering=entering)
        clear_tail(cu_seqlens, o)
    return o, final, entering


@operator
def ssd_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    A: Tensor | None,
    dt_bias: Tensor | None,
    skip: Tensor | None,
    gate: Tensor | None,
    restarts: Tensor | None,
    initial: Tensor | None,
    cu_seqlens: Tensor | None,
    dy: Tensor,
    dfinal: Tensor | None,
    wanted: list[bool],
    options: Ssd,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    results: Any = tuple(allocate_gradients([q, k, v, g, A, dt_bias, skip, gate, initial], wanted))
    if is_traced(v):
        return results
    *places, dinitial = unless_empty(*results)
    gradients = SsdInputs._make([*places, None])
    inputs = as_kernels_read(SsdInputs(q, k, v, g, A, dt_bias, skip, gate, restarts))
    chain, plan = prepare_ssd(inputs, cu_seqlens, options)
    dy, into = with_windows(dy.contiguous()), Outputs(o=gradients.v, final=dinitial)
    if all(each is None for each in gradients._replace(v=None, gate=None)):  # type: ignore[arg-type]
        run_ssd_chains(chain, plan, initial, dy, dfinal, into, states=None, dgate=gradients.gate)
    else:
        summed = allocate_summed(chain, plan, dy, gradients)
        into = into._replace(states=summed.dstates)
        do = run_ssd_chains(chain, plan, initial, dy, dfinal, into, states=summed.states, dgate=gradients.gate)
        run_group_gradients(chain, plan, summed._replace(do=do), gradients)
        if summed.shares is not None:
            run_step_gradients(inputs, chain.inputs.tables, summed.shares, gradients, plan, options)
    dq, dk, dv, dg, *_, dgate, _ = results
    clear_tail(cu_seqlens, dq, dk, dv, dg, dgate)
    return results


SSD_VARIABLES = "q", "k", "v", "g", "A", "dt_bias", "skip", "gate", "initial"
SSD_SAVED = *SsdInputs._fields, "initial", "cu_seqlens"


@ssd.backward(saving=[*SSD_SAVED, "entering"], outputs=["o", "final"], by_products=["entering"])
def ssd_gradients(call: Call, dy: Tensor | None, dfinal: Tensor | None) -> dict[str, Tensor]:
    upstream = upstream_of(call.v, dy, dfinal, call.options.keep_final)
    arguments: Any = *from_entering(call).values(*SSD_SAVED), *upstream, call.wants(*SSD_VARIABLES), call.options
    return dict(zip(SSD_VARIABLES, ssd_backward(*arguments), strict=True))


def require_groups_of(B: Tensor, x: Tensor) -> None:
    """`x` ends in `[H, P]`, and `B` in `[G, N]`."""
    H, G = x.shape[-2], B.shape[-2]
    if (H % G if G and H else H + G) != 0:
        raise ValueError(f"B has {G} groups; expected a divisor of x's {H} heads")


def require_limits(dt_limit: Any) -> tuple[float, float]:
    if not isinstance(dt_limit, tuple | list) or len(dt_limit) != 2:
        raise TypeError(f"dt_limit is {dt_limit!r}; expected two numbers, the shortest step and the longest")
    shortest, longest = (
        each if isinstance(each, float) and abs(each) == math.inf else require_number("dt_limit", each)
        for each in dt_limit
    )
    if shortest > longest:
        raise ValueError(f"dt_limit is {dt_limit!r}; expected the shortest step first")
    return shortest, longest


def require_scan(inputs: SsdInputs, seq_idx: Tensor | None, initial: Tensor | None, cu_seqlens: Tensor | None) -> None:
    C, B, x, dt, A, dt_bias, D, z, _ = inputs
    require_tensor("x", x, "B T H P")
    require_sequences("x", x, cu_seqlens)
    H, P = x.shape[2:]
    require_shape("dt", dt, x.shape[:3], "one number for each token and head of x", x.device)
    require_shape("A", A, (H,), "one number for each head", x.device)
    require_heads("B", B, "B T G N", x.device)
    require_shape("B", B, (*x.shape[:2], *B.shape[2:]), "to match x", x.device)
    require_shape("C", C, B.shape, "like B", x.device)
    require_groups_of(B, x)
    if D is not None:
        require_shape("D", D, (H,), "one number for each head, or for each of its features", x.device, also=(H, P))
    if z is not None:
        require_shape("z", z, x.shape, "like x", x.device)
    if dt_bias is not None:
        require_shape("dt_bias", dt_bias, (H,), "one number for each head", x.device)
    if initial is not None:
        shape = count_sequences(x, cu_seqlens), H, P, B.shape[3]
        require_shape("initial_states", initial, shape, "which is [sequences, H, P, N]", x.device)
    if seq_idx is not None:
        require_tensor("seq_idx", seq_idx, "B T", dtypes=INDICES, device=x.device)
        if seq_idx.shape != x.shape[:2]:
            raise ValueError(f"seq_idx has shape {list(seq_idx.shape)}; expected {list(x.shape[:2])}, to match x")


@operator
def restarts_in_slice(seq_idx: Tensor, cu_seqlens: Tensor | None, group: str) -> Tensor:
    (rank, _), lasts = rank_and_count(group), gather_ranks(seq_idx[:, -1:], group)
    if rank == 0:
        restarts = find_restarts(seq_idx, cu_seqlens)
    else:
        beginnings = None if cu_seqlens is None else cu_seqlens[1:] + 1  # the first sequence began on another rank
        restarts = find_restarts(torch.cat([lasts[rank - 1], seq_idx], dim=1), beginnings)[:, 1:]
    return restarts.clone(memory_format=torch.contiguous_format)


@sliced("x", initial="initial_states", keep_final="return_final_states")
def mamba_chunk_scan_combined(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    *,
    process_group: Any = None,
) -> Any:
    """Mamba-2's scan, by chunks: for each token `S ← exp(Δ A) S + Δ x Bᵀ`, and then `y = (S C + D x) · silu(z)`.

    `x`, `B`, `C` and `z` may be slices of projections, and are then read with no copy.

    Args:
        x: `[B, T, H, P]`.
        dt: `[B, T, H]`. The step size Δ is `dt + dt_bias`, through the softplus if asked, and then clamped.
        A: `[H]`, from 0 to −inf.
        B: `[B, T, G, N]`, with N at most 256. So is `C`. Both are rounded to the dtype of `x`.
            Each of the G groups serves `H / G` neighbouring heads.
        chunk_size: It has no effect.
        D: `[H]` or `[H, P]`. None stands for zeros.
        z: Shaped like `x`. None means no gate.
        dt_bias: `[H]`. None stands for zeros.
        initial_states: `[sequences, H, P, N]`, with one for each row, or each sequence of `cu_seqlens`.
            None stands for zeros.
        seq_idx: `[B, T]` integers. The state is emptied wherever they change. Without `cu_seqlens`, that includes a
            row's first token unless its number is 0.
        cu_seqlens: The bounds of packed sequences. The batch then has one row.
        dt_softplus: Apply the softplus.
        dt_limit: The shortest step and the longest.
        return_final_states: Also return the state after each row, or each sequence of `cu_seqlens`.
        process_group: Each of its ranks passes an equal slice of the T axis, in order. `cu_seqlens` and both states
            describe the whole.

    Returns:
        The output, like `x`, or a tuple of that and the final states. Those are float32, or float64 if `x` is.
    """
    require_scan(SsdInputs(C, B, x, dt, A, dt_bias, D, z), seq_idx, initial_states, cu_seqlens)
    require_integer("chunk_size", chunk_size, at_least=1)
    require_flag("dt_softplus", dt_softplus)
    require_flag("return_final_states", return_final_states)
    options = Ssd(1.0, return_final_states, dt_softplus, *require_limits(dt_limit), group=group_of(process_group))
    if seq_idx is not None and options.group is not None:
        restarts: Tensor | None = restarts_in_slice(seq_idx, cu_seqlens, options.group)
    else:
        restarts = None if seq_idx is None else find_restarts(seq_idx, cu_seqlens)
    inputs = SsdInputs(C.to(x.dtype), B.to(x.dtype), x, dt, A, dt_bias, D, z, restarts)
    y, final, _ = ssd(*inputs, turned(initial_states, True), cu_seqlens, options)
    return (y, returned_state(final, True, v_first=True)) if return_final_states else y


@sliced("v")
def chunk_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    process_group: Any = None,
) -> tuple[Tensor, Tensor | None]:
    """Linear attention, by chunks: for each token `S ← exp(g) S + k vᵀ`, and then `o = scale · qᵀS`.

    Args:
        q: `[B, T, H / group, K]`, with K at most 256. So is `k`. Both are rounded to the dtype of `v`.
            Each head serves a group of neighbouring heads of `v`, which is often just one.
        v: `[B, T, H, V]`.
        g: `[B, T, H]`, the natural logarithm of the decay factor, from 0 to −inf. None means no decay.
        scale: None means `K ** -0.5`.
        initial_state: `[N, H, K, V]`. None stands for zeros.
        output_final_state: Return the state after each sequence. For an empty one, that is its initial state.
        state_v_first: Both states are `[N, H, V, K]`.
        cu_seqlens: The `[N + 1]` bounds of packed sequences. B is then 1.
        process_group: Each of its ranks passes an equal slice of the T axis, in order. `cu_seqlens` and both states
            describe the whole.

    Returns:
        The output, like `v`, and the final state or None. The state is float32, or float64 if `v` is.
    """
    require_recurrence({"q": q, "k": k}, v, initial_state, cu_seqlens, grouped=True, v_first=state_v_first)
    if g is not None:
        require_scalars(v, g=g)
    require_flag("output_final_state", output_final_state)
    scale, initial = default_scale(scale, q.shape[3]), turned(initial_state, state_v_first)
    ranks = group_of(process_group)
    if k.shape[2] == v.shape[2]:
        options = Linear(scale, output_final_state, group=ranks)
        o, final = by_three_runs(LinearInputs(q, k, v, g), initial, cu_seqlens, options)
    else:
        inputs = SsdInputs(q.to(v.dtype), k.to(v.dtype), v, g)
        o, final, _ = ssd(*inputs, initial, cu_seqlens, Ssd(scale, output_final_state, group=ranks))
    return o, returned_state(final, output_final_state, state_v_first)

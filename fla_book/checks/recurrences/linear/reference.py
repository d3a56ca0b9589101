# Extracted from chapters/2_linear_attention/01_recurrent_form.py. Edit there, and run `fla-book extract`.
"""For checks and benchmarks. Linear attention in plain PyTorch."""

from typing import Any

from torch import Tensor

from fla_book import lab
from fla_book.checks.common.inputs import FP32, in_pieces
from fla_book.ops.common.memory import load, slot_and_channels
from fla_book.ops.common.varlen import clear_tail, count_sequences, sequence_bounds
from fla_book.ops.recurrences.arguments import default_scale, require_recurrence
from fla_book.ops.recurrences.linear.reference import chunk_simple_gla_ref
from fla_book.ops.recurrences.states import allocate_outputs, state_tile, states_or_none
from fla_book.runtime import (
    accumulator,
    all_contiguous,
    cdiv,
    check_bounds,
    contiguous,
    jit,
    next_power_of_2,
    require_shape,
)
from fla_book.runtime.stand_ins import tl


@jit(do_not_specialize=["given", "T"])
def linear_recurrent_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    g_ptr: tl.tensor,
    initial_ptr: tl.tensor,
    o_ptr: tl.tensor,
    final_ptr: tl.tensor,
    cu_seqlens: tl.tensor,
    scale: tl.float64,
    given: tl.int64,
    T: tl.int64,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    head, j = slot_and_channels(V, BV)
    n, h, i = head // H, head % H, tl.arange(0, BK)
    first, stop = sequence_bounds(cu_seqlens, n, T)
    state, inside = state_tile(head, i, j, K, V)
    S = load(initial_ptr, state, inside & (n < given), ACC)
    for step in range(0, stop - first):
        place = (first + step) * H + h
        q = load(q_ptr, place * K + i, i < K, ACC)
        k = load(k_ptr, place * K + i, i < K, ACC)
        v = load(v_ptr, place * V + j, j < V, ACC)
        g = tl.load(g_ptr + place).to(ACC)

        S = tl.exp(g) * S + k[:, None] * v[None, :]
        tl.store(o_ptr + place * V + j, scale.to(ACC) * tl.sum(q[:, None] * S, axis=0), mask=j < V)
    tl.store(final_ptr + state, S, mask=inside)


def linear_recurrent(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, initial_state: Tensor | None = None, cu_seqlens: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    require_recurrence({"q": q, "k": k}, v, initial_state, cu_seqlens)
    require_shape("g", g, v.shape[:3], "one number for each token and head of v", v.device)
    T = v.shape[1]
    check_bounds(cu_seqlens, total=T)
    o, final = allocate_outputs(k, v, cu_seqlens, keep_final=True)
    initial, given = states_or_none(initial_state, v)
    N, H, K, V = final.shape
    pointers = *all_contiguous((q, k, v, g)), initial, o, final, contiguous(cu_seqlens)
    linear_recurrent_kernel[(N * H * cdiv(V, 16),)](
        *pointers, default_scale(None, K), given, T, H, K, V, BK=next_power_of_2(K), BV=16, ACC=accumulator(v.dtype)
    )
    clear_tail(cu_seqlens, o)
    return o, final


def assert_steps_match(function: Any, lengths: list[int] | None = None, **changes: Any) -> None:
    B, T, H, K, V = 2 if lengths is None else 1, 9, 2, 6, 20
    q, k = lab.randn(2, B, T, H, K)
    v, cu_seqlens = lab.sequences((B, T, H, V), FP32, lengths)
    g = -lab.randn(B, T, H).sigmoid() / 8
    S = lab.randn(count_sequences(v, cu_seqlens), H, K, V)
    inputs = {"q": q, "k": k, "v": v, "g": g, "initial_state": S, "cu_seqlens": cu_seqlens} | changes
    o, final = function(**inputs)
    exact = lab.evaluate_exactly(chunk_simple_gla_ref, inputs | {"output_final_state": True}, None)
    exact_o, exact_final = exact.values()
    lab.assert_close(o, exact_o, dtype=FP32, name="o")
    lab.assert_close(final, exact_final, dtype=FP32, name="the final state")


@lab.check(lab.case(lengths=None), lab.case(lengths=[4, 0, 5]), lab.case(lengths=[4, 5], initial_state=None))
def linear_recurrent_matches_reference(lengths: list[int] | None, **changes: Any) -> None:
    assert_steps_match(linear_recurrent, lengths, **changes)


@lab.check()
def linear_recurrent_streams() -> None:
    assert_steps_match(in_pieces(linear_recurrent, [5, 1, 0, 3], ["q", "k", "v", "g"], "initial_state"))

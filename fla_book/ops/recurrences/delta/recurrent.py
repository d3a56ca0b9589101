# Extracted from chapters/3_delta_rules/09_delta_decoding.py. Edit there, and run `fla-book extract`.
"""The delta rules token by token, for decoding."""

from typing import Any

from torch import Tensor

from fla_book.ops.common.memory import load, slot_and_channels, store_if_wanted
from fla_book.ops.common.pools import has_pool
from fla_book.ops.common.varlen import clear_tail, count_sequences, sequence_bounds
from fla_book.ops.recurrences.delta.chunk import DELTA_INPUTS, DeltaFlags, call_delta, checked_delta, delta_gradients
from fla_book.ops.recurrences.delta.gates import DeltaInputs, load_gates
from fla_book.ops.recurrences.delta.reference import chunk_delta_rule_ref, chunk_gated_delta_rule_ref
from fla_book.ops.recurrences.delta.wy import NORM_EPS, Delta, for_kernels, group_size
from fla_book.ops.recurrences.driver import Outputs
from fla_book.ops.recurrences.states import StepStates, into_pool, leave_state, own_states, pooled_states
from fla_book.ops.recurrences.states import require_state_pool, state_tile
from fla_book.ops.recurrences.windows import token_stride
from fla_book.runtime import Call, accumulator, cdiv, check_bounds, contiguous, in_dtype_of, is_traced, jit
from fla_book.runtime import next_power_of_2, operator, pool_operator, unless_empty
from fla_book.runtime.stand_ins import tl


@jit(do_not_specialize=["given", "T"])
def delta_rule_recurrent_kernel(
    inputs: tl.tuple,
    strides: tl.tuple,
    initial_ptr: tl.tensor,
    outputs: tl.tuple,
    pool: tl.tuple,
    cu_seqlens: tl.tensor,
    scale: tl.float64,
    given: tl.int64,
    T: tl.int64,
    GROUP: tl.constexpr,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    EPS: tl.constexpr,
    TOP: tl.constexpr,
    V_FIRST: tl.constexpr,
    ACC: tl.constexpr,
) -> None:
    q_stride, k_stride, v_stride = strides
    head, j = slot_and_channels(V, BV)
    n, h, i = head // H, head % H, tl.arange(0, BK)
    first, stop = sequence_bounds(cu_seqlens, n, T)
    state, inside = state_tile(head, i, j, K, V)
    if V_FIRST:
        state = (head * V + j[None, :]) * K + i[:, None]
    if pool is not None:
        state, inside, stop = into_pool(pool, (state, inside), outputs.o, head, j, first, stop, H, K, V)
    S = load(initial_ptr, state, inside & (n < given), ACC)
    for token in tl.range(first, stop, num_stages=3):
        t = tl.cast(token, tl.int64)
        q = load(inputs.q, t * q_stride + h // GROUP * K + i, i < K, ACC)
        k = load(inputs.k, t * k_stride + h // GROUP * K + i, i < K, ACC)
        v = load(inputs.v, t * v_stride + h * V + j, j < V, ACC)
        gates = load_gates(inputs, t, h, h < H, H, TOP, ACC)
        if EPS is not None:
            q, k = q / tl.sqrt(tl.sum(q * q) + EPS), k / tl.sqrt(tl.sum(k * k) + EPS)
        if inputs.g is not None:
            S *= tl.exp(gates.g)

        u = gates.beta * (v - tl.sum(k[:, None] * S, axis=0))
        S += k[:, None] * u[None, :]
        store_if_wanted(outputs.o, (t * H + h) * V + j, scale.to(ACC) * tl.sum(q[:, None] * S, axis=0), j < V)
    leave_state(outputs.final, pool, state, S, inside)


def run_delta_steps(inputs: DeltaInputs, states: StepStates, cu_seqlens: Tensor | None, options: Delta) -> Tensor:
    k, v = inputs.k, inputs.v
    N, (B, T, H, V), K = count_sequences(v, cu_seqlens), v.shape, k.shape[3]
    check_bounds(cu_seqlens, total=T)
    o = v.new_empty(B, T, H, V)
    if not is_traced(v):
        inputs, BK = for_kernels(inputs), next_power_of_2(K)
        warps = 2 if states.pool is None else 4  # a program first waits for its row's index, so let it do more
        BV, strides = min(next_power_of_2(V), 2048 * warps // BK), tuple(map(token_stride, inputs[:3]))
        outputs = Outputs(*unless_empty(o, states.final))
        pointers = inputs, strides, states.initial, outputs, states.pool, contiguous(cu_seqlens)
        sizes = group_size(k, v), H, K, V, BK, BV
        choices = NORM_EPS if options.normalise else None, options.beta_top, options.v_first, accumulator(v.dtype)
        grid = (N * H * cdiv(V, BV),)
        delta_rule_recurrent_kernel[grid](*pointers, options.scale, states.given, T, *sizes, *choices, num_warps=warps)
        clear_tail(cu_seqlens, o)
    return o


@operator
def delta_by_steps(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    initial: Tensor | None,
    cu_seqlens: Tensor | None,
    options: Delta,
) -> tuple[Tensor, Tensor]:
    states = own_states(k, v, initial, cu_seqlens, options.keep_final, options.v_first)
    return run_delta_steps(DeltaInputs(q, k, v, g, beta, A_log, dt_bias), states, cu_seqlens, options), states.final


@pool_operator
def delta_in_pool(
    inputs: list[Tensor | None], pool: Tensor, indices: Tensor, cu_seqlens: Tensor | None, options: Delta
) -> Tensor:
    return run_delta_steps(DeltaInputs._make(inputs), pooled_states(pool, indices), cu_seqlens, options)


@delta_by_steps.backward(saving=[*DELTA_INPUTS, "cu_seqlens"], outputs=["o", "final"])
def step_gradients(call: Call, do: Tensor | None, dfinal: Tensor | None) -> Any:
    return delta_gradients(call, [None, None, None], do, dfinal)


def checked_delta_steps(
    inputs: DeltaInputs, scale: float | None, states: Any, cu_seqlens: Tensor | None, flags: DeltaFlags
) -> tuple[Tensor, Tensor | None]:
    (q, k, v, *gates), (initial, pool, indices) = inputs, states
    options = checked_delta(inputs, scale, initial, cu_seqlens, flags)
    if not has_pool(pool, indices, initial):
        return call_delta(delta_by_steps, inputs, initial, cu_seqlens, options)
    require_state_pool(pool, indices, k, v, cu_seqlens, options.v_first)
    return delta_in_pool([*in_dtype_of(v, q, k), v, *gates], pool, indices, cu_seqlens, options), None


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    g: Tensor | None,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    state_pool: Tensor | None = None,
    state_indices: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_gated_delta_rule` one token at a time, for decoding. Its backward pass is the chunked one.

    With `state_pool` in place of `initial_state`, sequence n starts from its row `state_indices[n]`, and overwrites
    it. A negative index marks padding. The call then returns no state, and has no gradient.
    """
    inputs = DeltaInputs(q, k, v, g, beta, A_log, dt_bias)
    flags = DeltaFlags(
        output_final_state,
        use_qk_l2norm_in_kernel,
        state_v_first,
        use_gate_in_kernel,
        use_beta_sigmoid_in_kernel,
        allow_neg_eigval,
    )
    states = initial_state, state_pool, state_indices
    return checked_delta_steps(inputs, scale, states, cu_seqlens, flags)


def fused_recurrent_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    use_qk_l2norm_in_kernel: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    state_pool: Tensor | None = None,
    state_indices: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`fused_recurrent_gated_delta_rule` with no decay."""
    flags = DeltaFlags(output_final_state, use_qk_l2norm_in_kernel, state_v_first)
    states = initial_state, state_pool, state_indices
    return checked_delta_steps(DeltaInputs(q, k, v, None, beta), scale, states, cu_seqlens, flags)


def fused_recurrent_gated_delta_rule_ref(
    q: Tensor, k: Tensor, v: Tensor, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    """`fused_recurrent_gated_delta_rule` in plain PyTorch."""
    return chunk_gated_delta_rule_ref(q, k, v, **kwargs)


def fused_recurrent_delta_rule_ref(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    """`fused_recurrent_delta_rule` in plain PyTorch."""
    return chunk_delta_rule_ref(*args, **kwargs)

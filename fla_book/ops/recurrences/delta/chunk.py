# Extracted from chapters/3_delta_rules/08_gated_deltanet.py. Edit there, and run `fla-book extract`.
"""The delta rules' chunked operators."""

from typing import Any, NamedTuple

from torch import Tensor

from fla_book.ops.common.varlen import clear_tail
from fla_book.ops.recurrences.arguments import default_scale, require_recurrence, require_scalars
from fla_book.ops.recurrences.delta.backward import reversed_chain, run_both_chains
from fla_book.ops.recurrences.delta.forward import delta_chain, plan_delta, run_delta, turned_copy
from fla_book.ops.recurrences.delta.gates import DeltaInputs
from fla_book.ops.recurrences.delta.gradients import run_input_gradients
from fla_book.ops.recurrences.delta.wy import Delta, allocate_wy, for_kernels, prepare_chunks, prepared_from
from fla_book.ops.recurrences.driver import Outputs, from_entering, run_chunks
from fla_book.ops.recurrences.states import turned, upstream_of
from fla_book.ops.recurrences.windows import with_windows
from fla_book.runtime import Call, allocate_gradients, by_narrow_heads, count_parts, group_of, in_dtype_of, is_traced
from fla_book.runtime import operator, require_flags, require_shape, share_among, sliced, unless_empty


@operator
def delta_by_chunks(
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
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    return run_delta(DeltaInputs(q, k, v, g, beta, A_log, dt_bias), initial, cu_seqlens, options)


@operator
def delta_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    initial: Tensor | None,
    cu_seqlens: Tensor | None,
    X: Tensor | None,
    W: Tensor | None,
    factors: Tensor | None,
    do: Tensor,
    dfinal: Tensor | None,
    wanted: list[bool],
    options: Delta,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    inputs = DeltaInputs(q, k, v, g, beta, A_log, dt_bias)
    initial, dfinal = turned(initial, options.v_first), turned(dfinal, options.v_first)
    wants_q, wants_k, wants_v, *wants_gates, wants_initial = wanted
    needs_states = wants_q or wants_k or any(wants_gates)
    made = [needs_states, needs_states, wants_v, *wants_gates, wants_initial]
    dq, dk, dv, dg, dbeta, dA_log, ddt_bias, dinitial = allocate_gradients([*inputs, initial], made)
    if not is_traced(v):
        inputs, do = for_kernels(inputs), with_windows(do.contiguous())
        if X is None or W is None or factors is None:
            prepared = prepared_from(inputs, *allocate_wy(k, v))
            prepare_chunks(inputs, prepared, cu_seqlens, options)
        else:
            prepared = prepared_from(inputs, X, W, factors)
        forward = delta_chain(prepared)
        plan = plan_delta(forward, cu_seqlens, options.segment, most_programs=16, group=options.group)
        into = Outputs(*unless_empty(dv, dinitial))
        if needs_states:
            kept = run_both_chains(forward, plan, initial, do, dfinal, into)
            gradients = DeltaInputs._make([dq, dk, dv, *unless_empty(dg, dbeta, dA_log, ddt_bias)])
            run_input_gradients(inputs, prepared, kept, gradients, plan, options)
        else:
            run_chunks(reversed_chain(forward, do), plan, initial=dfinal, into=into)
        clear_tail(cu_seqlens, dq, dk, dv, dg, dbeta)
    return dq, dk, dv, dg, dbeta, dA_log, ddt_bias, turned_copy(dinitial) if options.v_first else dinitial


DELTA_INPUTS = *DeltaInputs._fields, "initial"
WY_RESULTS = "X", "W", "factors"


def delta_gradients(call: Call, saved: list[Any], do: Tensor | None, dfinal: Tensor | None) -> dict[str, Tensor]:
    upstream = upstream_of(call.v, do, dfinal, call.options.keep_final)
    inputs = call.values(*DELTA_INPUTS, "cu_seqlens")
    arguments: Any = *inputs, *saved, *upstream, call.wants(*DELTA_INPUTS), call.options
    return dict(zip(DELTA_INPUTS, delta_backward(*arguments), strict=True))


@delta_by_chunks.backward(
    saving=[*DELTA_INPUTS, "cu_seqlens", *WY_RESULTS, "entering"],
    outputs=["o", "final"],
    by_products=[*WY_RESULTS, "entering"],
)
def chunk_gradients(call: Call, do: Tensor | None, dfinal: Tensor | None) -> dict[str, Tensor]:
    return delta_gradients(from_entering(call, call.options.v_first), call.values(*WY_RESULTS), do, dfinal)


class DeltaFlags(NamedTuple):
    output_final_state: bool
    use_qk_l2norm_in_kernel: bool
    state_v_first: bool
    use_gate_in_kernel: bool = False
    use_beta_sigmoid_in_kernel: bool = False
    allow_neg_eigval: bool = False


def require_gates(inputs: DeltaInputs, flags: DeltaFlags) -> None:
    require_scalars(inputs.v, beta=inputs.beta)
    if inputs.g is not None:
        require_scalars(inputs.v, g=inputs.g)
    if flags.use_gate_in_kernel and (inputs.g is None or inputs.A_log is None):
        raise ValueError("use_gate_in_kernel is True; expected both g and A_log to be tensors")
    if flags.allow_neg_eigval and not flags.use_beta_sigmoid_in_kernel:
        raise ValueError("allow_neg_eigval is True; expected use_beta_sigmoid_in_kernel=True with it")
    for name, parameter in (("A_log", inputs.A_log), ("dt_bias", inputs.dt_bias)):
        if parameter is not None:
            require_shape(name, parameter, inputs.v.shape[2:3], "one number for each head of v", inputs.v.device)
            if not flags.use_gate_in_kernel:
                raise ValueError(f"{name} is given; expected use_gate_in_kernel=True with it")


def checked_delta(
    inputs: DeltaInputs,
    scale: float | None,
    initial: Tensor | None,
    cu_seqlens: Tensor | None,
    flags: DeltaFlags,
    group: str | None = None,
) -> Delta:
    require_flags(flags)
    v_first = flags.state_v_first
    require_recurrence({"q": inputs.q, "k": inputs.k}, inputs.v, initial, cu_seqlens, grouped=True, v_first=v_first)
    require_gates(inputs, flags)
    beta_top = 2 if flags.allow_neg_eigval else 1 if flags.use_beta_sigmoid_in_kernel else 0
    scale = default_scale(scale, inputs.q.shape[3])
    return Delta(scale, flags.use_qk_l2norm_in_kernel, flags.output_final_state, beta_top, v_first, group=group)


def call_delta(
    forward: Any, inputs: DeltaInputs, initial: Tensor | None, cu_seqlens: Tensor | None, options: Delta
) -> tuple[Tensor, Tensor | None]:
    q, k, v, g, beta, A_log, dt_bias = inputs
    parts, v_first = count_parts(v), options.v_first
    if parts <= 1:
        o, final, *_ = forward(*in_dtype_of(v, q, k), *inputs[2:], initial, cu_seqlens, options)
        return o, final if options.keep_final else None
    parameters = [None if each is None else share_among(parts, each, 0) for each in (A_log, dt_bias)]

    def recurrence(g: Tensor | None, beta: Tensor, part: Tensor, start: Tensor | None) -> Any:
        keys = in_dtype_of(part, q, k)
        o, final, *_ = forward(*keys, part, g, beta, *parameters, turned(start, v_first), cu_seqlens, options)
        return o, turned(final, v_first)

    o, final = by_narrow_heads(recurrence, (g, beta), v, turned(initial, v_first))
    return o, turned(final, v_first).contiguous() if options.keep_final else None


@sliced("v")
def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    process_group: Any = None,
) -> tuple[Tensor, Tensor | None]:
    """By chunks: for each token `S ← exp(g) S`, then `S ← S + beta k (v − Sᵀk)ᵀ`, and then `o = scale · qᵀS`.

    `q`, `k` and `v` may be slices of one projection, and are then read with no copy.

    Args:
        q: `[B, T, H / group, K]`, with K at most 256. So is `k`. Both are rounded to the dtype of `v`.
            Each head serves a group of neighbouring heads of `v`, which is often just one.
        v: `[B, T, H, V]`.
        g: `[B, T, H]`, the natural logarithm of the decay factor, from 0 to −inf. None means no decay.
        beta: `[B, T, H]`. The rule is stable if `beta · ‖k‖²` is from 0 to 2.
        scale: None means `K ** -0.5`.
        initial_state: `[N, H, K, V]`. None stands for zeros.
        output_final_state: Return the state after each sequence. For an empty one, that is its initial state.
        use_qk_l2norm_in_kernel: Apply `l2norm` to `q` and `k`. The unit vectors are not rounded.
        use_gate_in_kernel: The decay is `−exp(A_log) · softplus(g + dt_bias)`.
        A_log: `[H]`, for `use_gate_in_kernel`.
        dt_bias: `[H]`, for `use_gate_in_kernel`. None stands for zeros.
        use_beta_sigmoid_in_kernel: The rate is `sigmoid(beta)`.
        allow_neg_eigval: It is twice that.
        state_v_first: Both states are `[N, H, V, K]`.
        cu_seqlens: The `[N + 1]` bounds of packed sequences. B is then 1.
        process_group: Each of its ranks passes an equal slice of the T axis, in order. `cu_seqlens` and both states
            describe the whole.

    Returns:
        The output, like `v`, and the final state or None. The state is float32, or float64 if `v` is.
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
    options = checked_delta(inputs, scale, initial_state, cu_seqlens, flags, group_of(process_group))
    return call_delta(delta_by_chunks, inputs, initial_state, cu_seqlens, options)


@sliced("v")
def chunk_delta_rule(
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
    process_group: Any = None,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_gated_delta_rule` with no decay."""
    flags = DeltaFlags(output_final_state, use_qk_l2norm_in_kernel, state_v_first)
    inputs = DeltaInputs(q, k, v, None, beta)
    options = checked_delta(inputs, scale, initial_state, cu_seqlens, flags, group_of(process_group))
    return call_delta(delta_by_chunks, inputs, initial_state, cu_seqlens, options)

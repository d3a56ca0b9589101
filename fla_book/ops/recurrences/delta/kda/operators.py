# Extracted from chapters/3_delta_rules/13_kda_operators.py. Edit there, and run `fla-book extract`.
"""KDA's operators, by chunks and token by token."""

from typing import Any, NamedTuple

from torch import Tensor

from fla_book.ops.common.memory import load, slot_and_channels
from fla_book.ops.common.pools import has_pool
from fla_book.ops.common.varlen import clear_tail, count_sequences, sequence_bounds
from fla_book.ops.recurrences.arguments import default_scale, require_recurrence, require_scalars
from fla_book.ops.recurrences.delta.gates import DeltaInputs
from fla_book.ops.recurrences.delta.kda.backward import kda_backward
from fla_book.ops.recurrences.delta.kda.chain import kda_by_tokens, run_kda
from fla_book.ops.recurrences.delta.kda.reference import chunk_kda_ref
from fla_book.ops.recurrences.delta.kda.wy import Kda, kda_tensors
from fla_book.ops.recurrences.delta.wy import NORM_EPS, group_size
from fla_book.ops.recurrences.driver import Outputs, from_entering
from fla_book.ops.recurrences.halves import require_decays
from fla_book.ops.recurrences.states import StepStates, into_pool, leave_state, own_states, pooled_states
from fla_book.ops.recurrences.states import require_state_pool, returned_state, state_tile, turned, upstream_of
from fla_book.ops.recurrences.windows import span_of
from fla_book.runtime import Call, accumulator, cdiv, check_bounds, contiguous, group_of, in_dtype_of, is_traced, jit
from fla_book.runtime import next_power_of_2, operator, pool_operator, require_flags, require_number, require_shape
from fla_book.runtime import sliced, unless_empty
from fla_book.runtime.stand_ins import tl


@operator
def kda_by_chunks(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    initial: Tensor | None,
    cu_seqlens: Tensor | None,
    options: Kda,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    return run_kda(DeltaInputs(q, k, v, g, beta, A_log, dt_bias), initial, cu_seqlens, options)


KDA_INPUTS = *DeltaInputs._fields, "initial"
KDA_RESULTS = "fq", "fk", "zk", "X", "W", "tau", "factors"


def kda_gradients(call: Call, saved: list[Any], do: Tensor | None, dfinal: Tensor | None) -> dict[str, Tensor]:
    v_first = call.options.v_first
    upstream = upstream_of(call.v, do, turned(dfinal, v_first), call.options.keep_final)
    inputs = *call.values(*DeltaInputs._fields), turned(call.initial, v_first), call.cu_seqlens
    arguments: Any = *inputs, *saved, *upstream, call.wants(*KDA_INPUTS), call.options
    *gradients, dinitial = kda_backward(*arguments)
    return dict(zip(KDA_INPUTS, [*gradients, turned(dinitial, v_first)], strict=True))


@kda_by_chunks.backward(
    saving=[*KDA_INPUTS, "cu_seqlens", *KDA_RESULTS, "entering"],
    outputs=["o", "final"],
    by_products=[*KDA_RESULTS, "entering"],
)
def kda_chunk_gradients(call: Call, do: Tensor | None, dfinal: Tensor | None) -> dict[str, Tensor]:
    return kda_gradients(from_entering(call), call.values(*KDA_RESULTS), do, dfinal)


@jit(do_not_specialize=["given", "T"])
def kda_recurrent_kernel(
    tensors: tl.tuple,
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
    V_FIRST: tl.constexpr,
    ACC: tl.constexpr,
    EPS: tl.constexpr,
    TOP: tl.constexpr,
    LOWER: tl.constexpr,
) -> None:
    head, j = slot_and_channels(V, BV)
    n, h, i = head // H, head % H, tl.arange(0, BK)
    first, stop = sequence_bounds(cu_seqlens, n, T)
    state, inside = state_tile(head, j, i, V, K)
    if not V_FIRST:
        state = (head * K + i[None, :]) * V + j[:, None]
    if pool is not None:
        state, inside, stop = into_pool(pool, (state, inside), outputs.o, head, j, first, stop, H, K, V)
    St, span = load(initial_ptr, state, inside & (n < given), ACC), span_of(first, stop, 1)
    St = kda_by_tokens(St, tensors, outputs, span, h, j, scale, EPS, TOP, LOWER, GROUP, H, K, V, STAGES=3)
    leave_state(outputs.final, pool, state, St, inside)


def run_kda_steps(inputs: DeltaInputs, states: StepStates, cu_seqlens: Tensor | None, options: Kda) -> Tensor:
    k, v = inputs.k, inputs.v
    N, (B, T, H, V), K = count_sequences(v, cu_seqlens), v.shape, k.shape[3]
    check_bounds(cu_seqlens, total=T)
    o = v.new_empty(B, T, H, V)
    if not is_traced(v):
        outputs, BK = Outputs(*unless_empty(o, states.final)), next_power_of_2(K)
        BV = min(next_power_of_2(V), 4096 // BK)
        pointers = kda_tensors(inputs), states.initial, outputs, states.pool, contiguous(cu_seqlens)
        sizes = group_size(k, v), H, K, V, BK, BV
        gates = NORM_EPS if options.normalise else None, options.beta_top, options.lower_bound
        choices = options.v_first, accumulator(v.dtype), *gates
        grid = (N * H * cdiv(V, BV),)
        kda_recurrent_kernel[grid](*pointers, options.scale, states.given, T, *sizes, *choices, num_warps=2)
        clear_tail(cu_seqlens, o)
    return o


@operator
def kda_by_steps(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    initial: Tensor | None,
    cu_seqlens: Tensor | None,
    options: Kda,
) -> tuple[Tensor, Tensor]:
    states = own_states(k, v, initial, cu_seqlens, options.keep_final, options.v_first)
    return run_kda_steps(DeltaInputs(q, k, v, g, beta, A_log, dt_bias), states, cu_seqlens, options), states.final


@pool_operator
def kda_in_pool(
    inputs: list[Tensor | None], pool: Tensor, indices: Tensor, cu_seqlens: Tensor | None, options: Kda
) -> Tensor:
    return run_kda_steps(DeltaInputs._make(inputs), pooled_states(pool, indices), cu_seqlens, options)


@kda_by_steps.backward(saving=[*KDA_INPUTS, "cu_seqlens"], outputs=["o", "final"])
def kda_step_gradients(call: Call, do: Tensor | None, dfinal: Tensor | None) -> dict[str, Tensor]:
    return kda_gradients(call, [None] * len(KDA_RESULTS), do, dfinal)


class KdaFlags(NamedTuple):
    output_final_state: bool
    use_qk_l2norm_in_kernel: bool
    use_gate_in_kernel: bool
    use_beta_sigmoid_in_kernel: bool
    allow_neg_eigval: bool
    state_v_first: bool


def require_kda_gates(inputs: Any, lower_bound: float | None, flags: KdaFlags) -> None:
    _, k, v, g, beta, A_log, dt_bias = inputs
    require_decays("g", g, k, v)
    require_scalars(v, beta=beta)
    if flags.allow_neg_eigval and not flags.use_beta_sigmoid_in_kernel:
        raise ValueError("allow_neg_eigval is True; expected use_beta_sigmoid_in_kernel=True with it")
    for name, parameter in (("A_log", A_log), ("dt_bias", dt_bias)):
        if parameter is not None and not flags.use_gate_in_kernel:
            raise ValueError(f"{name} is given; expected use_gate_in_kernel=True with it")
    _, _, H, K = g.shape
    if A_log is not None:
        require_shape("A_log", A_log, (H,), "one number for each head of v", v.device, also=(1, 1, H, 1))
    if dt_bias is not None:
        require_shape("dt_bias", dt_bias, (H * K,), "one number for each head and feature of g", v.device, also=(H, K))
    if lower_bound is not None and require_number("lower_bound", lower_bound) >= 0:
        raise ValueError(f"lower_bound is {lower_bound}; expected a number below 0")


def checked_kda(
    inputs: DeltaInputs,
    scale: float | None,
    initial: Tensor | None,
    cu_seqlens: Tensor | None,
    lower_bound: float | None,
    flags: KdaFlags,
    group: str | None = None,
) -> tuple[Any, Kda]:
    """The inputs as the operators take them, and the options."""
    require_flags(flags)
    q, k, v, g, beta, A_log, dt_bias = inputs
    require_recurrence({"q": q, "k": k}, v, initial, cu_seqlens, grouped=True, v_first=flags.state_v_first)
    require_kda_gates(inputs, lower_bound, flags)
    if flags.use_gate_in_kernel and A_log is None:
        A_log = v.new_zeros(v.shape[2])
    A_log, dt_bias = None if A_log is None else A_log.flatten(), None if dt_bias is None else dt_bias.flatten()
    is_bounded = flags.use_gate_in_kernel and lower_bound is not None
    options = Kda(
        default_scale(scale, q.shape[3]),
        normalise=flags.use_qk_l2norm_in_kernel,
        keep_final=flags.output_final_state,
        beta_top=2 if flags.allow_neg_eigval else 1 if flags.use_beta_sigmoid_in_kernel else 0,
        lower_bound=require_number("lower_bound", lower_bound) if is_bounded else None,
        group=group,
    )
    return (*in_dtype_of(v, q, k), v, g, beta, A_log, dt_bias), options


@sliced("v")
def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    process_group: Any = None,
) -> tuple[Tensor, Tensor | None]:
    """Kimi Delta Attention, by chunks: `S ← diag(exp g) S`, then `S ← S + beta k (v − Sᵀk)ᵀ`, and `o = scale · qᵀS`.

    `q`, `k` and `v` may be slices of one projection, and are then read with no copy.

    Args:
        q: `[B, T, H / group, K]`, with K at most 256. So is `k`. Both are rounded to the dtype of `v`.
            Each head serves a group of neighbouring heads of `v`, which is often just one.
        v: `[B, T, H, V]`.
        g: `[B, T, H, K]`, the natural logarithms of the decay factors, from 0 to −inf.
        beta: `[B, T, H]`. The rule is stable if `beta · ‖k‖²` is from 0 to 2.
        scale: None means `K ** -0.5`.
        initial_state: `[N, H, K, V]`. None stands for zeros.
        output_final_state: Return the state after each sequence. For an empty one, that is its initial state.
        use_qk_l2norm_in_kernel: Apply `l2norm` to `q` and `k`.
        use_gate_in_kernel: The decay is `−exp(A_log) · softplus(g + dt_bias)`.
        A_log: `[H]` or `[1, 1, H, 1]`, for `use_gate_in_kernel`. None stands for zeros.
        dt_bias: `[H · K]` or `[H, K]`, for `use_gate_in_kernel`. None stands for zeros.
        lower_bound: A negative number. The gate is then `lower_bound · sigmoid(exp(A_log) · (g + dt_bias))`.
            Without `use_gate_in_kernel` there is no gate, and it has no effect.
        use_beta_sigmoid_in_kernel: The rate is `sigmoid(beta)`.
        allow_neg_eigval: It is twice that.
        state_v_first: Both states are `[N, H, V, K]`.
        cu_seqlens: The `[N + 1]` bounds of packed sequences. B is then 1.
        process_group: Each of its ranks passes an equal slice of the T axis, in order. `cu_seqlens` and both states
            describe the whole.

    Returns:
        The output, like `v`, and the final state or None. The state is float32, or float64 if `v` is.
    """
    gates = use_gate_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval
    flags = KdaFlags(output_final_state, use_qk_l2norm_in_kernel, *gates, state_v_first)
    given = DeltaInputs(q, k, v, g, beta, A_log, dt_bias)
    inputs, options = checked_kda(given, scale, initial_state, cu_seqlens, lower_bound, flags, group_of(process_group))
    arguments: Any = *inputs, turned(initial_state, state_v_first), cu_seqlens, options
    o, final, *_ = kda_by_chunks(*arguments)
    return o, returned_state(final, output_final_state, state_v_first)


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    state_pool: Tensor | None = None,
    state_indices: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_kda` one token at a time, for decoding. Its backward pass is the chunked one.

    With `state_pool` in place of `initial_state`, sequence n starts from its row `state_indices[n]`, and overwrites
    it. A negative index marks padding. The call then returns no state, and has no gradient.
    """
    gates = use_gate_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval
    flags = KdaFlags(output_final_state, use_qk_l2norm_in_kernel, *gates, state_v_first)
    given = DeltaInputs(q, k, v, g, beta, A_log, dt_bias)
    inputs, options = checked_kda(given, scale, initial_state, cu_seqlens, lower_bound, flags)
    options = options._replace(v_first=True) if state_v_first else options
    if has_pool(state_pool, state_indices, initial_state):
        require_state_pool(state_pool, state_indices, k, v, cu_seqlens, state_v_first)
        return kda_in_pool(list(inputs), state_pool, state_indices, cu_seqlens, options), None
    arguments: Any = *inputs, initial_state, cu_seqlens, options
    o, final = kda_by_steps(*arguments)
    return o, final if output_final_state else None


def fused_recurrent_kda_ref(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    """`fused_recurrent_kda` in plain PyTorch."""
    return chunk_kda_ref(q, k, v, g, beta, **kwargs)
